"""From a TIFF's pages to (C, Z, Y, X)."""

import contextlib
import dataclasses
import functools
import math
import os
import threading
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats import saved_geometry
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.axis_names import warn_of_channels_last
from voxfeed.formats.channels import Colours, with_channels
from voxfeed.formats.planes import PlanesReader
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.sources import asking_once
from voxfeed.formats.tiff import describe
from voxfeed.formats.tiff.calibration import Curve, Line, calibrated, calibration_of
from voxfeed.formats.tiff.directory import PageLike, lone_directory
from voxfeed.formats.tiff.pages import CodedPages, raw_places
from voxfeed.formats.tiff.series import SIGNATURES, Choice, Image, Level, chosen_image, is_lone_page
from voxfeed.io.files import File, LatestStream
from voxfeed.io.raw import RAW_SCRATCH, RawPlanes
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window, relative, size_of, tiles

_INTERLEAVED_BYTES = 256 * KIB
_one_remote_parse = threading.Lock()  # or each request for the first window would fetch the directories
# tifffile takes most of a millisecond for a file, so slices whose tags are equal share what it made of the first.
_lone_pages = Memo(2 * MIB)
_PARSED_BYTES = 32 * KIB


class _Described(NamedTuple):
    level: Level
    axes: Axes
    header: Header
    colours: Colours | None
    calibration: Line | Curve | None


class TiffReader(Reader):
    """Any layout of pages. Plain raw planes are handed to the quicker PlanesReader instead."""

    _tag = Tag("TiffReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not source.file or not source.head.startswith(SIGNATURES):
            return None
        choice = Choice(source.file, options.series, options.level, alone=source.listed)
        is_ordinary = not source.file.is_remote and (options.series, options.level, options.axes) == (None, 0, None)
        directory = lone_directory(source.file, source.head) if is_ordinary else None
        if directory and (like := _lone_pages.get((directory.tags, options.channels))):
            level = Level([PageLike(like.level.pages[0], directory)], like.level.shape, like.level.axes)
            return _reader_of(choice, level, [source.file], like, options.channels)
        with chosen_image(choice) as image:
            described, page = _described(source.name, image, options), image.full
            reader = _reader_of(choice, image.level, _files_of(choice, image.level), described, options.channels)
            if directory and directory[1:3] == (page.dataoffsets, page.databytecounts) and is_lone_page(image):
                _lone_pages.put((directory.tags, options.channels), described, _PARSED_BYTES + 2 * directory.nbytes)
            return reader

    def __init__(self, choice: Choice, level: Level, axes: Axes, header: Header, files: list[File]) -> None:
        self.name, self.files = choice.file.path, tuple(dict.fromkeys(files))
        self._choice, self._axes = choice, axes
        self._grid = _Grid(axes.stored_shape, level.pages[0].keyframe.shaped)
        pages = _pages_of(level, files)
        self._pages: CodedPages | _RawPages | None = pages
        unit = axes.unit(self._grid.stored_chunk(pages.unit)) if pages.unit else None
        self.header = dataclasses.replace(header, unit=unit, scratch=pages.scratch + axes.scratch(header.dtype, unit))

    def __getstate__(self) -> dict[str, Any]:
        # The table of strips is large and the decoders cannot be pickled, so a copy finds them again.
        return self.__dict__ | {"_pages": None}

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._fill_units([window], [out])

    def _fill_units(self, units: list[Window], outs: list[np.ndarray]) -> None:
        with LatestStream() as stream:
            for unit, out in zip(units, outs, strict=True):
                self._axes.fill(unit, out, functools.partial(self._read, stream), decoded=bool(self.header.unit))

    def _read(self, stream: LatestStream, stored: Window, out: np.ndarray) -> None:
        if self._pages is None:
            with _one_remote_parse if self._choice.file.is_remote else contextlib.nullcontext():
                self._pages = _pages_again(self._choice, self.files)
        numbers, window = self._grid.locate(stored)
        self._pages.read(numbers, window, out.reshape(len(numbers), *size_of(window)), stream)


class _Grid:
    """Matches the axes of the stored array with the pages, and with the five axes of a page."""

    def __init__(self, stored_shape: Shape, page_shape: Shape) -> None:
        self._stored_shape = stored_shape
        long_axes = [axis for axis, n in enumerate(stored_shape) if n > 1]
        self._page_axes = [long_axes.pop() if n > 1 else None for n in reversed(page_shape)][::-1]
        self._outer_axes = long_axes

    def stored_chunk(self, page_chunk: Shape) -> list[int]:
        sizes = dict(zip(self._page_axes, page_chunk, strict=True))
        return [sizes.get(axis, 1) for axis in range(len(self._stored_shape))]

    def locate(self, stored: Window) -> tuple[np.ndarray, Window]:
        """The page numbers of a stored window, and its window in each of them."""
        numbers = np.zeros(1, np.int64)
        for axis in self._outer_axes:
            numbers = np.add.outer(numbers * self._stored_shape[axis], np.arange(stored[axis].start, stored[axis].stop))
        return numbers.ravel(), tuple([slice(0, 1) if axis is None else stored[axis] for axis in self._page_axes])


class _RawPages:
    """Raw pages whose samples are interleaved, or whose axes the user has renamed."""

    unit = None
    scratch = RAW_SCRATCH + 4 * _INTERLEAVED_BYTES

    def __init__(self, places: list[tuple[File, int]], page_shape: Shape, stored: np.dtype) -> None:
        *outer, rows, columns, self._samples = page_shape
        files, offsets = zip(*places, strict=True)
        self._planes = RawPlanes(files, offsets, (rows, columns * self._samples), stored)
        self._numbers = np.arange(len(places)).reshape(-1, *outer)

    def read(self, numbers: np.ndarray, window: Window, out: np.ndarray, _: LatestStream) -> None:
        planes = self._numbers[numbers, window[0], window[1]].ravel()
        pixels = (slice(0, len(planes)), *window[2:4])
        out = out.reshape(*size_of(pixels), -1)
        for tile in tiles(pixels, max(1, _INTERLEAVED_BYTES // (self._samples * out.itemsize))):
            buffer = np.empty((*size_of(tile), self._samples), out.dtype)
            columns = slice(tile[2].start * self._samples, tile[2].stop * self._samples)
            self._planes.read(planes[tile[0]], tile[1], columns, buffer)
            out[relative(tile, pixels)] = buffer[..., window[4]]


def _described(name: str, image: Image, options: Options) -> _Described:
    level, page = image.level, image.level.pages[0].keyframe
    if page.dtype is None:
        raise ReadError(f"{name}: its {page.bitspersample}-bit samples are of no known number type.")
    axes = Axes.of(name, level.shape, options.axes or describe.axis_letters(level))
    spacing, meta = describe.spacing_and_meta(image)
    if not set(axes.letters) & set("IQ"):  # which tifffile gives to axes that have no name
        meta |= axes.meta({"C": describe.channel_names(image)})
    header = Header(axes.shape, value_dtype(name, page.dtype), axes.planar, spacing, meta=meta)
    if not options.axes:
        header = saved_geometry.restore(name, header, page.tags.valueof(saved_geometry.TIFF_TAG))
        if describe.has_unnamed_axes(level):
            warn_of_channels_last(name, level.shape)
    is_picture = options.channels and axes.shape[0] == page.samplesperpixel and not options.axes
    calibration = calibration_of(image.tiff, page)
    colours = describe.colours(name, page) if is_picture and not isinstance(calibration, Line) else None
    return _Described(level, axes, header, colours, calibration)


def _reader_of(choice: Choice, level: Level, files: list[File], described: _Described, channels: int | None) -> Reader:
    reader = _stored_reader(choice, level, files, described.axes, described.header)
    return with_channels(calibrated(reader, described.calibration), channels, described.colours)


def _stored_reader(choice: Choice, level: Level, files: list[File], axes: Axes, header: Header) -> Reader:
    page = level.pages[0].keyframe
    long_letters = "".join(letter for letter, n in zip(axes.letters, level.shape, strict=True) if n > 1)
    in_planes = page.shaped[2:] == (*axes.shape[2:], 1) and long_letters.endswith("YX")
    if in_planes and (places := raw_places(level, files)):
        if "Z" in long_letters:
            numbers = np.arange(len(places)).reshape([n for n in level.shape if n > 1][:-2])
            places = [places[n] for n in np.moveaxis(numbers, long_letters.index("Z"), -1).ravel()]
        return PlanesReader(choice.file.path, header, places, _stored_dtype(page))
    return TiffReader(choice, level, axes, header, files)


def _files_of(choice: Choice, level: Level) -> list[File]:
    """The file of each page. All pages must be alike, which tifffile does not check across files."""
    first = level.pages[0].keyframe
    folder = os.path.dirname(choice.file.path)
    known = {os.path.realpath(choice.file.path): choice.file}
    files = []
    for page in level.pages:
        path = page.parent.filehandle.path
        if choice.file.is_remote:
            known[path] = choice.file
        elif path not in known:
            beside = os.path.join(folder, os.path.basename(path))
            same = os.path.exists(beside) and os.path.samefile(beside, path)
            known[path] = choice.file if os.path.samefile(path, choice.file.path) else File.at(beside if same else path)
        if (page.keyframe.shaped, page.keyframe.dtype) != (first.shaped, first.dtype):
            raise ReadError(
                f"{path}: has a page of {page.shape} {page.dtype} in an image of {first.shape} {first.dtype} pages. "
                "Restore the file that belongs there."
            )
        files.append(known[path])
    return files


def _stored_dtype(page: Any) -> np.dtype:
    return page.dtype.newbyteorder(page.parent.byteorder)


def _pages_of(level: Level, files: list[File]) -> CodedPages | _RawPages:
    page = level.pages[0].keyframe
    if places := raw_places(level, files):
        return _RawPages(places, page.shaped, _stored_dtype(page))
    if len(level.pages) * page.size != math.prod(level.shape):
        raise ReadError(f"{files[0].path}: the file is damaged: it locates too few of its pages. Copy it again.")
    return CodedPages(level, files)


@functools.lru_cache(maxsize=32)
def _pages_again(choice: Choice, files: tuple[File, ...]) -> CodedPages | _RawPages:
    for file in files:
        file.check()
    with asking_once(choice.file.path), chosen_image(choice) as image:
        return _pages_of(image.level, _files_of(choice, image.level))
