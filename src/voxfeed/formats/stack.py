"""A folder, glob or list of 2D files, of any format, as one volume."""

import contextlib
import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.numbering import check_numbering, name_pattern
from voxfeed.formats.planes import PlanesReader
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.sources import asking_once, file_source, unreadable
from voxfeed.io.files import any_remote
from voxfeed.io.listing import natural_key, some_names
from voxfeed.io.paths import is_url
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.util.tags import Tag
from voxfeed.util.threads import overlapped
from voxfeed.util.windows import Window, cells, size_of, whole

Recognise = Callable[[Source, Options], Reader | None]

_NOTES = {
    *(".txt", ".md", ".rst", ".log", ".pdf", ".doc", ".docx", ".rtf", ".html", ".htm"),
    *(".json", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".csv", ".tsv", ".xls", ".xlsx", ".ods"),
    *(".py", ".ipynb", ".sh", ".md5", ".sha256", ".tfw", ".pgw", ".jgw", ".prj", ".ovr", ".ome", ".zip", ".tgz"),
}
IMAGE_SUFFIXES = {
    ".tif",
    ".tiff",
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".webp",
    ".npy",
    ".npz",
    ".nii",
    ".dcm",
    ".fits",
}
_LEAVE_OUT = "Remove it, or pick the slices with a glob or a list."


def open_stack(source: Source, options: Options, recognise: Recognise) -> Reader | None:
    """Returns None if none of the files is an image."""
    paths = [path for path in source.paths if source.listed or not is_note(path)]
    if not source.folder and (described := _one_image(paths, options, recognise)):
        return described
    found = _images(source, paths, options, recognise)
    if not found:
        return None
    slices = [reader for _, reader in found]
    if volumes := [path for path, reader in found if reader.header.shape[1] > 1]:
        if len(found) == 1:
            return slices[0]
        raise ReadError(
            f"{source.name}: holds {len(found)} images, and they are not all 2D slices: 3D are {some_names(volumes)}. "
            "Open one file, join several as channels with vf.concat, or make a dataset of them with vf.from_files."
        )
    if not source.listed:
        _require_alike(source.name, found, "kinds of image", lambda header: header.meta.get("format", "unnamed"))
    _require_alike(source.name, found, "sizes", lambda header: f"(C, Y, X) = {header.shape[:1] + header.shape[2:]}")
    _require_alike(source.name, found, "dtypes", lambda header: header.dtype)
    if not source.listed:
        check_numbering(source.name, [path for path, _ in found], options.allow_uneven)
    return _stacked(source.name, slices)


def is_note(path: str) -> bool:
    return _suffix(path) in _NOTES or path.lower().endswith(".tar.gz")


def _suffix(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def _one_image(paths: list[str], options: Options, recognise: Recognise) -> Reader | None:
    """The image that the first file describes, if it spans exactly these files, as an OME set may."""
    if len(paths) > 1 and paths == sorted(paths, key=natural_key):
        with contextlib.suppress(ReadError):  # if the fault is the file's own, it comes up again
            reader = recognise(file_source(paths[0]), options)
            if reader and sorted(file.path for file in reader.files) == sorted(paths):
                return reader
    return None


def _images(source: Source, paths: list[str], options: Options, recognise: Recognise) -> list[tuple[str, Reader]]:
    found: list[tuple[str, Reader]] = []
    unknown: list[str] = []
    partners: set[str] = set()

    def opened(path: str) -> Reader | None:
        # A glob or a list picks files, so none of them may bring in the rest of its set.
        found = file_source(path)
        return recognise(found if source.folder else dataclasses.replace(found, listed=True), options)

    def opened_apart(path: str) -> Reader | None:
        with asking_once(path):
            return opened(path)

    ahead = dict(zip(paths, overlapped(opened_apart, paths), strict=True)) if paths and is_url(paths[0]) else {}
    for path in paths:
        if path in partners:
            continue
        reader = ahead[path] if ahead else opened(path)
        if reader is None:
            unknown.append(path)
        else:
            found.append((path, reader))
            partners.update(file.path for file in reader.files if file.path != path)
    suffixes = IMAGE_SUFFIXES | {_suffix(path) for path, _ in found} - {""}
    patterns = {(name_pattern(path), _suffix(path)) for path, _ in found}
    for path in unknown:
        like_a_slice = _suffix(path) in suffixes or (name_pattern(path), _suffix(path)) in patterns
        if path not in partners and (source.listed or like_a_slice):
            raise unreadable(file_source(path))
    return found


def _require_alike(name: str, found: list[tuple[str, Reader]], what: str, trait: Callable[[Header], object]) -> None:
    traits = [trait(reader.header) for _, reader in found]
    usual = Counter(traits).most_common(1)[0][0]
    if odd := [at for at, own in enumerate(traits) if own != usual]:
        others = f" (also unlike it: {some_names(found[at][0] for at in odd[1:])})" if odd[1:] else ""
        raise ReadError(
            f"{name}: its slices are of different {what}: {os.path.basename(found[odd[0]][0])} is {traits[odd[0]]} "
            f"and {os.path.basename(found[traits.index(usual)][0])} is {usual}{others}. {_LEAVE_OUT}"
        )


def _stacked(name: str, slices: list[Reader]) -> Reader:
    first = slices[0].header
    shape = (first.shape[0], len(slices), *first.shape[2:])
    header = Header(shape, first.dtype, spacing=first.spacing, meta=first.meta)
    raw = [reader for reader in slices if isinstance(reader, PlanesReader)]
    if len(raw) == len(slices) and len({reader.stored for reader in raw}) == 1:
        places = [reader.places[channel] for channel in range(shape[0]) for reader in raw]
        return PlanesReader(name, header, places, raw[0].stored)
    return StackReader(name, header, slices)


class StackReader(Reader):
    """Slices that each have a reader of their own."""

    _tag = Tag("StackReader")

    def __init__(self, name: str, header: Header, slices: list[Reader]) -> None:
        self.name, self._slices = name, slices
        self.files = tuple(dict.fromkeys(file for reader in slices for file in reader.files))
        self._is_remote = any_remote(self.files)
        units = {reader.header.unit for reader in slices if reader.header.unit}
        scratch = max(reader.header.scratch for reader in slices)
        if len(units) > 1:
            scratch += borrowed_bytes(max(map(math.prod, units)) * header.dtype.itemsize)
            units = {slices[0].header.shape}
        self.header = dataclasses.replace(header, unit=units.pop() if units else None, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        channels, depth, *area = window

        def fill_slice(z: int) -> None:
            self._fill_slice(self._slices[depth.start + z], channels, area, out[:, z : z + 1])

        if self._is_remote:
            overlapped(fill_slice, range(out.shape[1]))
        else:
            for z in range(out.shape[1]):
                fill_slice(z)

    def _fill_slice(self, reader: Reader, channels: slice, area: list[slice], out: np.ndarray) -> None:
        unit = reader.header.unit
        if unit and unit != self.header.unit:
            for part in cells(whole(out.shape), unit):
                buffer = borrow(out[part].nbytes)
                reader.fill(part, decoded := np.ndarray(size_of(part), out.dtype, buffer))
                out[part] = decoded
                give_back(buffer)
                del buffer, decoded
        elif out.flags.c_contiguous:
            reader.fill((channels, slice(0, 1), *area), out)
        else:
            for at, channel in enumerate(range(channels.start, channels.stop)):
                reader.fill((slice(channel, channel + 1), slice(0, 1), *area), out[at : at + 1])
