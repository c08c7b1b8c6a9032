"""Windows of uncompressed data, read by offset.

No memory map outlasts a read: the pages of a lasting one pile up in RSS, and touching it after its file has shrunk
gives SIGBUS or zeros.
"""

import itertools
import math
import os
import time
from collections.abc import Sequence

import numpy as np

from voxfeed import kernels
from voxfeed.io.files import File, any_remote
from voxfeed.memory.sizes import KIB
from voxfeed.util.windows import Shape, Window, size_of

RAW_SCRATCH = 64 * KIB
# Copying a gap of this size costs about as much as the system call that would skip it.
_SMALL_GAP = 2 * KIB


class RawPlanes:
    """Planes of equal shape, each stored row by row at some offset of some file."""

    def __init__(self, files: Sequence[File], offsets: Sequence[int], shape: Shape, dtype: np.dtype) -> None:
        """`files[i]` and `offsets[i]` locate plane `i`. `dtype` has the byte order of the files."""
        self._dtype = dtype = np.dtype(dtype)
        self._row_bytes = shape[1] * dtype.itemsize
        for file, offset in zip(files, offsets, strict=True):
            file.require(int(offset) + shape[0] * self._row_bytes)
        numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
        self._table = _FileTable(tuple(numbers))
        self._plane_files = np.array([numbers[file] for file in files], np.int64)
        self._offsets = np.array(offsets, np.int64)

    def read(self, planes: slice | np.ndarray, rows: slice, columns: slice, out: np.ndarray) -> None:
        """Fills a C-contiguous array of the native dtype."""
        offsets = self._offsets[planes] + (rows.start * self._row_bytes + columns.start * self._dtype.itemsize)
        out_bytes = out.reshape(len(offsets), rows.stop - rows.start, -1).view(np.uint8)
        self._table.read_rows(self._plane_files[planes], offsets, self._row_bytes, out_bytes)
        _make_native(out, self._dtype)


class RawArray:
    """A C-ordered array of any rank, stored from some offset of one file."""

    def __init__(self, file: File, offset: int, shape: Shape, dtype: np.dtype) -> None:
        """`dtype` has the byte order of the file."""
        self._dtype = dtype = np.dtype(dtype)
        file.require(offset + math.prod(shape) * dtype.itemsize)
        self._table = _FileTable((file,))
        self._offset = offset
        self._shape = (1, *shape)
        self._strides = [math.prod(self._shape[axis + 1 :]) * dtype.itemsize for axis in range(len(self._shape))]

    def read(self, window: Window, out: np.ndarray) -> None:
        """Fills a C-contiguous array of the native dtype."""
        window = (slice(0, 1), *window)
        size = size_of(window)
        # A row is the longest run that is contiguous in the file.
        row_axis = len(size) - 2
        while row_axis > 0 and size[row_axis + 1] == self._shape[row_axis + 1]:
            row_axis -= 1
        start = self._offset + sum([s.start * stride for s, stride in zip(window, self._strides, strict=True)])
        offsets = np.array([start], np.int64)
        for count, stride in zip(size[:row_axis], self._strides, strict=False):
            if count > 1:
                offsets = np.add.outer(offsets, np.arange(0, count * stride, stride)).ravel()
        out_bytes = out.reshape(len(offsets), size[row_axis], -1).view(np.uint8)
        self._table.read_rows(np.zeros(len(offsets), np.int64), offsets, self._strides[row_axis], out_bytes)
        _make_native(out, self._dtype)


def _make_native(out: np.ndarray, stored: np.dtype) -> None:
    if not stored.isnative:
        flat = out.reshape(-1)
        np.copyto(flat, flat.view(stored))  # unlike byteswap, this releases the GIL


class _QuickerWay:
    """Picks between the kernel's two ways of reading rows by timing them.

    Either can be twice as quick as the other. It depends on the processor, the file system and the page cache.
    """

    _FEWEST_ROWS = 256
    _RETRY_EVERY = 32

    def __init__(self) -> None:
        self._seconds_a_row = {False: 0.0, True: 0.0}
        self._reads = 0

    def is_mapped(self, stride: int, shape: Shape) -> bool:
        if stride == shape[2] or shape[0] * shape[1] < self._FEWEST_ROWS or shape[2] > kernels.pread.WIDEST_MAPPED_ROW:
            return False
        self._reads += 1
        return (self._seconds_a_row[True] < self._seconds_a_row[False]) != (self._reads % self._RETRY_EVERY == 0)

    def record(self, mapped: bool, stride: int, shape: Shape, seconds: float) -> None:
        if stride != shape[2] and (rows := shape[0] * shape[1]) >= self._FEWEST_ROWS:
            # One slow read may be only a wait for the disk or the GIL, so the estimate rises slowly.
            self._seconds_a_row[mapped] = min(seconds / rows, 1.1 * self._seconds_a_row[mapped] or math.inf)


class _FileTable:
    """Files, in the form that the kernel takes."""

    def __init__(self, files: tuple[File, ...]) -> None:
        self._files, self._is_remote = files, any_remote(files)
        self._way = _QuickerWay()
        paths = [os.fsencode(file.path) + b"\0" for file in files]
        starts = itertools.accumulate(map(len, paths), initial=0)
        self._paths = np.frombuffer(b"".join(paths), np.uint8)
        self._rows = np.array([(at, f.size, f.modified_ns) for at, f in zip(starts, files, strict=False)], np.int64)

    def __reduce__(self) -> tuple[type, tuple[tuple[File, ...]]]:
        return _FileTable, (self._files,)

    def read_rows(self, plane_files: np.ndarray, offsets: np.ndarray, stride: int, out: np.ndarray) -> None:
        if self._is_remote:
            from voxfeed.io.remote.rows import read_rows

            files = [self._files[number] for number in plane_files]
            if all(file.is_remote for file in files):
                read_rows(files, offsets.tolist(), stride, out)
                return
        elif kernels.pread.AVAILABLE:
            band_bytes = RAW_SCRATCH if stride - out.shape[2] <= _SMALL_GAP else 0
            for mapped in (True, False) if self._way.is_mapped(stride, out.shape) else (False,):
                started = time.perf_counter()
                if kernels.pread.read_rows(
                    self._paths, self._rows, plane_files, offsets, stride, band_bytes, mapped, out
                ):
                    self._way.record(mapped, stride, out.shape, time.perf_counter() - started)
                    return
                self._way.record(mapped, stride, out.shape, math.inf)
        # This path also finds out what went wrong when the kernel fails.
        for number, planes in itertools.groupby(range(len(offsets)), key=lambda plane: plane_files[plane]):
            self._read_portably(self._files[number], [(int(offsets[p]), out[p]) for p in planes], stride)

    @staticmethod
    def _read_portably(file: File, planes: list[tuple[int, np.ndarray]], stride: int) -> None:
        rows_a_band = RAW_SCRATCH // stride
        band = np.empty((rows_a_band, stride), np.uint8)
        with file.open(buffering=0) as stream:
            for offset, out in planes:
                rows, width = out.shape
                if width == stride:
                    file.read_exactly(stream, offset, out)
                elif rows_a_band < 2:
                    for row in range(rows):
                        file.read_exactly(stream, offset + row * stride, out[row])
                else:
                    for first in range(0, rows, rows_a_band):
                        count = min(rows_a_band, rows - first)
                        needed = band.reshape(-1)[: (count - 1) * stride + width]
                        file.read_exactly(stream, offset + first * stride, needed)
                        out[first : first + count] = band[:count, :width]
