"""Whether a source holds DICOM, and which files to look at."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from voxfeed.formats.dicom.elements import looks_like_dicom
from voxfeed.formats.reader import Source
from voxfeed.io.files import File
from voxfeed.io.listing import visible_files, visible_folders
from voxfeed.io.paths import is_url
from voxfeed.util.threads import overlapped

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_PICTURE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".npy", ".webp")
_NUMBERING = re.compile(r"[0-9](?:[0-9.]*[0-9])?")
_MOST_PROBED_NAMES = 16
_MOST_PROBED_FOLDERS = 64


def find_files(source: Source) -> tuple[File, ...]:
    """Every file of the source, nested ones included; none if it holds no DICOM."""
    if source.file:
        return (source.file,) if looks_like_dicom(source.head) else ()
    found = holds_dicom(source.paths)
    paths = list(source.paths)
    if source.folder and (found or sum([path.lower().endswith(_PICTURE_SUFFIXES) for path in paths[:64]]) < 2):
        nested = _nested_files(source.folder, {os.path.realpath(source.folder)})
        for inner in itertools.islice(nested, 0 if found else _MOST_PROBED_FOLDERS):
            paths += inner
            if found := holds_dicom(inner):
                break
        if found:
            paths += itertools.chain.from_iterable(nested)
    return _as_they_are(paths) if found else ()


def name_pattern(path: str) -> str:
    """What the names of one series' files have in common."""
    return _NUMBERING.sub("0", os.path.basename(path))


def holds_dicom(paths: Sequence[str]) -> bool:
    if paths and is_url(paths[0]):
        return any(overlapped(lambda url: looks_like_dicom(File.at(url).read(0, 1024)), set(_examples(paths))))
    return any(_is_dicom(path) for path in _examples(paths))


def _examples(paths: Sequence[str]) -> Iterator[str]:
    """The first, middle and last file, and one for each way of naming them."""
    yield from dict.fromkeys([*paths[:1], *paths[len(paths) // 2 :][:1], *paths[-1:]])
    patterns = {name_pattern(path): path for path in paths[:: 1 + len(paths) // 512]}
    yield from sorted(patterns.values(), key=lambda path: path.lower().endswith(_PICTURE_SUFFIXES))[:_MOST_PROBED_NAMES]


def _is_dicom(path: str) -> bool:
    try:
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            return False
        with open(path, "rb", buffering=0) as stream:
            return looks_like_dicom(stream.read(1024))
    except OSError:
        return False


def _nested_files(folder: str, seen: set[str]) -> Iterator[tuple[str, ...]]:
    for inner in visible_folders(folder):
        if (real := os.path.realpath(inner)) not in seen:  # links may form a loop
            seen.add(real)
            yield visible_files(inner)
            yield from _nested_files(inner, seen)


def _as_they_are(paths: list[str]) -> tuple[File, ...]:
    if is_url(paths[0]):
        return tuple(overlapped(File.at, paths))
    try:  # a warm open is little more than this loop, and File.at takes three times as long
        return tuple([File(path, (status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths])
    except OSError:
        return tuple(map(File.at, paths))
