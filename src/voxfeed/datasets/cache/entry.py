"""One sample in one file: a fixed prefix, a JSON header, the arrays, and then each Volume's raw voxels.

Header and arrays are checked at each load. Large voxels are read by window, so they are checked only if the file's
modification time is not the one that its writer gave it and noted in the prefix.
"""

import itertools
import json
import math
import os
import struct
import time
from collections.abc import Hashable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from voxfeed.datasets.cache.values import Packed, unpacked
from voxfeed.datasets.runner import Runner
from voxfeed.errors import MemoryBudgetError
from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.io.raw import RawArray
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Shape, Window, size_of, tiles, whole
from voxfeed.volume.plan.execute import fill
from voxfeed.volume.plan.sources import Source
from voxfeed.volume.plan.steps import Plan, from_source
from voxfeed.volume.volume import Volume

FORMAT = 1
_MAGIC = b"VOXFEED" + bytes([FORMAT])
_LAYOUT = struct.Struct("<8sQQQQII")
_ALIGNMENT = 16
_ALWAYS_CHECKED = 256 * KIB
_TILE_BYTES = (4 * MIB, 256 * KIB, 16 * KIB)
_MOST_BACKDATED_NS = 4 * 10**9
_DAY_NS = 86_400 * 10**9

_found_sound = Memo(4 * MIB)


class Damaged(Exception):
    """The file is not as its writer left it."""


class _Prefix(NamedTuple):
    magic: bytes
    header_bytes: int
    array_bytes: int
    voxel_bytes: int
    written_ns: int
    front_crc: int  # of header and arrays
    voxel_crc: int


class StoredVoxels(Reader):
    """Holds the lease that keeps its file from being evicted."""

    def __init__(self, name: str, file: File, offset: int, shape: Shape, dtype: np.dtype, lease: Any) -> None:
        self.name, self.files, self._lease = name, (file,), lease
        self.header = Header(shape, dtype.newbyteorder("="))
        self._raw = RawArray(file, offset, shape, dtype)
        self._direct = self._raw.layout()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lease": None}

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._raw.read(window, out)


class Draft:
    """An entry whose size is known, and whose voxels are yet to be read."""

    def __init__(self, sample: Any, notes: dict[str, Any]) -> None:
        self._packed = packed = Packed(sample)
        self._array_starts = _starts([len(array) for array in packed.arrays])
        self._voxel_starts = _starts([volume.nbytes for volume in packed.volumes])
        header = {
            "sample": packed.tree,
            "arrays": [[at, len(array)] for at, array in zip(self._array_starts, packed.arrays, strict=False)],
            "volumes": [
                [at, volume._plan.shape, volume.dtype.str]
                for at, volume in zip(self._voxel_starts, packed.volumes, strict=False)
            ],
        }
        text = json.dumps(header | notes, separators=(",", ":")).encode()
        self._header = text.ljust(_starts([len(text)])[-1])
        self._voxels_at = _LAYOUT.size + len(self._header) + self._array_starts[-1]
        self.nbytes = self._voxels_at + self._voxel_starts[-1]

    def write(self, path: str, runner: Runner) -> None:
        """Fills a file that has its full size already."""
        voxel_bytes = self._voxel_starts[-1]
        with open(path, "r+b") as stream:
            stream.seek(_LAYOUT.size)
            front_crc = 0
            for piece in (self._header, *self._packed.arrays):
                for part in (piece, bytes(-len(piece) % _ALIGNMENT)):
                    stream.write(part)  # type: ignore[arg-type]
                    front_crc = isal_zlib.crc32(part, front_crc)
            for start, volume in zip(self._voxel_starts, self._packed.volumes, strict=False):
                _write_voxels(stream, self._voxels_at + start, volume, runner)
            stream.seek(self._voxels_at)
            # A whole, even second in the past: any file system keeps it, and any later write changes it.
            written_ns = (int(time.time()) // 2 - 1) * 2 * 10**9
            sizes = (len(self._header), self._array_starts[-1], voxel_bytes)
            prefix = _LAYOUT.pack(_MAGIC, *sizes, written_ns, front_crc, _crc_of_rest(stream))
            stream.seek(0)
            stream.write(prefix)
            stream.flush()
            if voxel_bytes > _ALWAYS_CHECKED:
                os.fsync(stream.fileno())
        os.utime(path, ns=(time.time_ns(), written_ns))


def read_entry(stream: BinaryIO, lease: Any) -> tuple[Any, dict[str, Any]]:
    """The sample, with its Volumes unread, and the header, with a time by which it had been written."""
    status = os.fstat(stream.fileno())
    prefix = _read_prefix(stream, status.st_size)
    front = np.empty(prefix.header_bytes + prefix.array_bytes, np.uint8)
    filled = 0
    while filled < len(front) and (count := stream.readinto(front[filled:])):  # type: ignore[attr-defined]
        filled += count
    if isal_zlib.crc32(front) != prefix.front_crc:
        raise Damaged
    file = File(stream.name, status.st_size, status.st_mtime_ns)
    is_small = prefix.voxel_bytes <= _ALWAYS_CHECKED
    if prefix.voxel_bytes and (is_small or (file.modified_ns != prefix.written_ns and not _found_sound.get(file))):
        if _crc_of_rest(stream) != prefix.voxel_crc:
            raise Damaged
        _found_sound.put(None if is_small else file, True, 0)
    if time.time_ns() - status.st_atime_ns > _DAY_NS:
        _note_use(file)
    header = json.loads(front[: prefix.header_bytes].tobytes())
    header["written_by_ns"] = prefix.written_ns + _MOST_BACKDATED_NS
    data = front[prefix.header_bytes :]

    def voxels(number: int, name: str) -> tuple[Plan, Hashable]:
        start, shape, dtype = header["volumes"][number]
        reader = StoredVoxels(name, file, _LAYOUT.size + len(front) + start, tuple(shape), np.dtype(dtype), lease)
        key = f"{file.path}:{prefix.front_crc}:{prefix.voxel_crc}:{number}"
        return from_source(Source(reader, key)), key

    return unpacked(header["sample"], [data[at : at + size] for at, size in header["arrays"]], voxels), header


def read_header(path: str) -> dict[str, Any]:
    """Empty if the file is not a sound entry."""
    try:
        with open(path, "rb") as stream:
            return dict(json.loads(stream.read(_read_prefix(stream, os.path.getsize(path)).header_bytes)))
    except (OSError, Damaged, ValueError, TypeError):
        return {}


def _read_prefix(stream: BinaryIO, size: int) -> _Prefix:
    prefix = _Prefix(*_LAYOUT.unpack(stream.read(_LAYOUT.size).ljust(_LAYOUT.size, b"\xff")))
    if prefix.magic != _MAGIC or size != _LAYOUT.size + sum(prefix[1:4]):
        raise Damaged
    return prefix


def _note_use(file: File) -> None:
    """Eviction goes by access times, which some mounts do not keep."""
    try:
        os.utime(file.path, ns=(time.time_ns(), file.modified_ns))
    except OSError:
        return


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _crc_of_rest(stream: BinaryIO) -> int:
    crc = 0
    while block := stream.read(_ALWAYS_CHECKED):
        crc = isal_zlib.crc32(block, crc)
    return crc


def _write_voxels(stream: BinaryIO, offset: int, volume: Volume, runner: Runner) -> None:
    """In the largest tiles that the runner has room for."""
    plan, itemsize = volume._plan, volume.dtype.itemsize
    for tile_bytes in _TILE_BYTES if volume.nbytes else ():
        most = tile_bytes // itemsize
        largest = size_of(next(tiles(whole(plan.shape), most, plan.grain)))
        try:
            with runner.workspace([(volume, largest)], math.prod(largest) * itemsize) as work:
                buffer = np.empty(math.prod(largest), volume.dtype)
                for tile in tiles(whole(plan.shape), most, plan.grain):
                    values = buffer[: math.prod(size_of(tile))].reshape(size_of(tile))
                    fill(plan, tile, values, work)
                    for start, run in _runs(tile, plan.shape, values):
                        stream.seek(offset + start * itemsize)
                        stream.write(run.data)
            return
        except MemoryBudgetError:
            if tile_bytes == _TILE_BYTES[-1]:
                raise


def _runs(tile: Window, shape: Shape, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The parts of a tile that are contiguous in the whole, each with the position of its first voxel."""
    axis = max([axis for axis in range(len(shape)) if values.shape[axis] < shape[axis]], default=0)
    places = np.ix_(*[range(s.start, s.stop if n < axis else s.start + 1) for n, s in enumerate(tile)])
    starts = np.ravel_multi_index(places, shape).ravel()
    return zip(starts.tolist(), values.reshape(len(starts), -1), strict=True)
