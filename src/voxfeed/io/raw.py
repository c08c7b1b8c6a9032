"""Windows of uncompressed data, read by offset."""

import itertools
import math
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np

from voxfeed import kernels
from voxfeed.io.files import File, any_remote
from voxfeed.kernels import rows
from voxfeed.memory.sizes import KIB
from voxfeed.util.collecting import on_collection
from voxfeed.util.windows import Shape, Window, size_of

RAW_SCRATCH = 64 * KIB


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
        self._blocks = np.array([(numbers[file], at) for file, at in zip(files, offsets, strict=True)], np.int64)

    def layout(self, depth: int) -> "RawLayout | None":
        """As an array whose channels have so many planes each."""
        return self._table.layout(self._blocks, (depth, 1), (0, 0, self._row_bytes, self._dtype.itemsize), self._dtype)

    def interleaved_layout(self, lags: Sequence[int], pixel_bytes: int, dtype: np.dtype) -> "RawLayout | None":
        """As an array with a channel for each of `lags`, which is where its value lies within a pixel."""
        depth = len(self._blocks) // len(lags)
        blocks = self._blocks + np.outer(np.repeat(lags, depth), (0, 1))
        return self._table.layout(blocks, (depth, 1), (0, 0, self._row_bytes, pixel_bytes), dtype)

    def read(self, planes: slice | np.ndarray, lines: slice, columns: slice, out: np.ndarray) -> None:
        """Fills a C-contiguous array of the native dtype."""
        blocks = self._blocks[planes] + [0, lines.start * self._row_bytes + columns.start * self._dtype.itemsize]
        out_bytes = out.reshape(len(blocks), lines.stop - lines.start, -1).view(np.uint8)
        self._table.read_rows(blocks, self._row_bytes, out_bytes)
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

    def layout(self, arranged: Callable[[Shape], Shape | None] = tuple) -> "RawLayout | None":
        """`arranged` gives the strides along (C, Z, Y, X) from those of the stored axes, if there are such."""
        strides = arranged(tuple(self._strides[1:]))
        return self._table.layout(np.array([[0, self._offset]]), (0, 0), strides, self._dtype) if strides else None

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
        self._table.read_rows(np.multiply.outer(offsets, [0, 1]), self._strides[row_axis], out_bytes)
        _make_native(out, self._dtype)


def _make_native(out: np.ndarray, stored: np.dtype) -> None:
    if not stored.isnative:
        flat = out.reshape(-1)
        np.copyto(flat, flat.view(stored))  # unlike byteswap, this releases the GIL


class RawLayout:
    """Where a (C, Z, Y, X) array lies in local files, in native byte order, so that the engine can read it itself."""

    __slots__ = ("_block_steps", "_blocks", "_strides", "table", "words")

    def __init__(self, table: "_FileTable", blocks: np.ndarray, block_steps: Shape, strides: Shape) -> None:
        """`kernels/rows.py` says what these mean."""
        self.table, self._blocks, self._block_steps, self._strides = table, blocks, block_steps, strides
        described = *table.addresses, rows.address(blocks), *block_steps, *strides
        self.words = np.array(described, np.int64)

    def __reduce__(self) -> tuple:
        return RawLayout, (self.table, self._blocks, self._block_steps, self._strides)

    def picked(self, channels: Sequence[int]) -> "RawLayout":
        count = self._block_steps[0]  # of a channel's blocks; 0 if all channels share one
        starts = np.array(channels)[:, None]
        blocks = self._blocks[starts * count + np.arange(count or 1)]
        blocks[..., 1] += starts * self._strides[0]
        return RawLayout(self.table, blocks.reshape(-1, 2), (count or 1, self._block_steps[1]), (0, *self._strides[1:]))

    def leading_files(self, most_bytes: int, most_files: int) -> list[File]:
        """As many of its files as fit."""
        totals = itertools.accumulate(file.size for file in self.table.files[:most_files])
        return [file for file, total in zip(self.table.files, totals, strict=False) if total <= most_bytes]

    def mapped(self, files: list[File]) -> np.ndarray:
        """Lasting maps of its leading files, as the kernel takes them. They end with the array."""
        maps = np.zeros(1 + len(self.table.files), np.int64)
        maps[0] = kernels.guard.state[kernels.guard.FAULTS]
        made: list[tuple[int, int]] = []
        on_collection(maps, kernels.pread.unmap, made)
        for number, file in enumerate(files, 1):
            if start := kernels.pread.map_file(file.path, file.size, file.modified_ns):
                made.append((start, file.size))
                maps[number] = start
        return maps


class _FileTable:
    """Files, in the form that the kernel takes."""

    __slots__ = ("_memory", "addresses", "files", "is_remote")

    def __init__(self, files: tuple[File, ...]) -> None:
        """One array holds three words of timings, then three for each file, and then their paths."""
        self.files, self.is_remote = files, any_remote(files)
        local = () if self.is_remote else files
        paths, text_start = [os.fsencode(file.path) + b"\0" for file in local], 24 * (1 + len(local))
        self._memory = np.zeros(text_start + sum(map(len, paths)), np.uint8)
        start = rows.address(self._memory)
        starts = itertools.accumulate(map(len, paths), initial=start + text_start)
        table = [word for file, at in zip(local, starts, strict=False) for word in (at, file.size, file.modified_ns)]
        self._memory.data[24:] = struct.pack(f"{len(table)}q", *table) + b"".join(paths)
        self.addresses = start + 24, start  # of the files, and of the timings

    def __reduce__(self) -> tuple[type, tuple[tuple[File, ...]]]:
        return _FileTable, (self.files,)

    def layout(self, blocks: np.ndarray, block_steps: Shape, strides: Shape, dtype: np.dtype) -> RawLayout | None:
        """None where the engine cannot read it, or not by rows."""
        is_by_rows = strides[3] <= 8 * dtype.itemsize
        usable = is_by_rows and dtype in rows.TYPES and not self.is_remote
        return RawLayout(self, blocks, block_steps, strides) if usable else None

    def read_rows(self, blocks: np.ndarray, stride: int, out: np.ndarray) -> None:
        """Fills the contiguous bytes `out[plane, row]`. Each plane has a block: a file's number and an offset."""
        plane_files, offsets = blocks.T
        if self.is_remote:
            from voxfeed.io.remote.rows import read_rows

            files = [self.files[number] for number in plane_files]
            if all(file.is_remote for file in files):
                read_rows(files, offsets.tolist(), stride, out)
                return
        elif kernels.pread.AVAILABLE:
            layout, row = RawLayout(self, blocks, (0, 1), (0, 0, stride, 1)), np.zeros(rows.ROW_WORDS, np.int64)
            row[rows.STOP : rows.OUT_TYPE] = 1, *out.shape, rows.address(out), 0, out[0].size, out.shape[2], 1
            row[rows.NUMBERS], row[rows.THEN] = rows.address(layout.words), kernels.copy.copy.address("uint8")
            kernels.guard.prepare()
            if not kernels.pread.read_raw(rows.address(row)):
                return
        # This path also finds out what went wrong when the kernel fails.
        for number, planes in itertools.groupby(range(len(offsets)), key=lambda plane: plane_files[plane]):
            self._read_portably(self.files[number], [(int(offsets[p]), out[p]) for p in planes], stride)

    @staticmethod
    def _read_portably(file: File, planes: list[tuple[int, np.ndarray]], stride: int) -> None:
        rows_a_band = RAW_SCRATCH // stride
        band = np.empty((rows_a_band, stride), np.uint8)
        with file.open(buffering=0) as stream:
            for offset, out in planes:
                count, width = out.shape
                if width == stride:
                    file.read_exactly(stream, offset, out)
                elif rows_a_band < 2:
                    for row in range(count):
                        file.read_exactly(stream, offset + row * stride, out[row])
                else:
                    for first in range(0, count, rows_a_band):
                        some = min(rows_a_band, count - first)
                        needed = band.reshape(-1)[: (some - 1) * stride + width]
                        file.read_exactly(stream, offset + first * stride, needed)
                        out[first : first + some] = band[:some, :width]
