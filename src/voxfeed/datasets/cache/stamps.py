"""The state of files and arrays, in a form that is cheap to find and to compare."""

import glob
import itertools
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np
from isal import isal_zlib

from voxfeed.errors import MissingFileError
from voxfeed.io import paths
from voxfeed.io.listing import is_clutter
from voxfeed.memory.sizes import MIB

SHELF_NAME = re.compile(r"voxfeed-v\d+-[0-9a-f]{32}")
ZARR_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
MOST_GUESSED = 20_000

Stamp = tuple[str, int, int]


def source_stamps(source: str) -> list[Stamp]:
    """Path, size and modification time of a file, of all files under a folder, or of all that a glob matches."""
    if paths.is_url(source):
        from voxfeed.datasets.cache.remote_stamps import remote_stamps

        try:
            return remote_stamps(source)
        except MissingFileError:  # an optional field
            return []
    path = os.path.abspath(os.path.expanduser(source))
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        matches = _matches(path) if glob.has_magic(path) else []
        return [stamp for match in matches for stamp in source_stamps(match)]
    if stat.S_ISDIR(status.st_mode):
        return sorted(filter(None, _under(path)))
    return [(path, status.st_size, status.st_mtime_ns)]


def guessed_stamps(text: str, folders: bool) -> list[Stamp]:
    """As `source_stamps`, for a text that may be a path. A folder that is too large to list often gives nothing."""
    try:
        status = os.stat(path := os.path.expanduser(text))
    except (OSError, ValueError):
        return []
    if stat.S_ISREG(status.st_mode):
        return [(os.path.abspath(path), status.st_size, status.st_mtime_ns)]
    if not (folders and stat.S_ISDIR(status.st_mode)):
        return []
    found = list(itertools.islice(_under(os.path.abspath(path)), MOST_GUESSED))
    return sorted(filter(None, found)) if len(found) < MOST_GUESSED else []


def dependency(path: str) -> str:
    """What a reader's file stands for: itself, or the folder of a Zarr array, whose chunks the reader does not list."""
    return paths.join(path, "..") if os.path.basename(paths.split_mark(path)[0]) in ZARR_FILES[:2] else path


def checksums(array: Any) -> list[int]:
    """A CRC for each MiB of the array in C order. It runs at the speed of memory, which a hash does not."""
    if array.flags.c_contiguous:
        data = array.reshape(-1).view(np.uint8) if array.nbytes else b""
        return [isal_zlib.crc32(data[start : start + MIB]) for start in range(0, len(data), MIB)]
    flags: Any = ["external_loop", "buffered", "zerosize_ok"], ["readonly", "contig"]
    pieces: Any = np.nditer(array, flags[0], flags[1], order="C", buffersize=MIB // array.itemsize)
    return [isal_zlib.crc32(piece.view(np.uint8)) for piece in pieces]


def _matches(pattern: str) -> list[str]:
    root = os.path.dirname(pattern)
    # Brackets in a folder that exists are part of its name. On Windows, even the drive may be missing.
    while not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    found = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return sorted(path for match in found if os.path.exists(path := os.path.join(root, match)))


def _under(folder: str) -> Iterator[Stamp | None]:
    """None for each entry that is no file, so that a caller can bound the search."""
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError:
        return
    for entry in entries:
        if (is_clutter(entry.name) and entry.name not in ZARR_FILES) or SHELF_NAME.fullmatch(entry.name):
            continue
        try:
            status = entry.stat()
        except OSError:
            continue
        if stat.S_ISDIR(status.st_mode):
            yield None
            yield from _under(entry.path)
        else:
            yield entry.path, status.st_size, status.st_mtime_ns
