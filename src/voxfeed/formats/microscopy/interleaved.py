"""Raw planes whose rows may be padded, and whose pixels may lie between those of other channels."""

import dataclasses
import itertools

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.planes import PlanesReader
from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.io.raw import RAW_SCRATCH, RawPlanes
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, relative, size_of, tiles

_PIECE_BYTES = 512 * KIB


def raw_reader(file: File, header: Header, offsets: np.ndarray, row_bytes: int, pixel_bytes: int) -> Reader:
    """`offsets` is (C, Z), and locates the first value of each plane. Values are little-endian."""
    stored, (height, width) = header.dtype.newbyteorder("<"), header.shape[2:]
    if not (stored.itemsize <= pixel_bytes <= 4 * KIB and 0 < width * pixel_bytes <= row_bytes and height > 0):
        raise ReadError(
            f"{file.path}: its {height} rows of {row_bytes} bytes cannot each hold {width} pixels of {pixel_bytes}. "
            "If it is damaged, copy it again."
        )
    if row_bytes == width * stored.itemsize:
        return PlanesReader(file.path, header, [(file, offset) for offset in offsets.ravel().tolist()], stored)
    return InterleavedReader(file, header, offsets, row_bytes, pixel_bytes)


class InterleavedReader(Reader):
    _tag = Tag("InterleavedReader")

    def __init__(self, file: File, header: Header, offsets: np.ndarray, row_bytes: int, pixel_bytes: int) -> None:
        self.name, self.files = file.path, (file,)
        self.header = dataclasses.replace(header, scratch=RAW_SCRATCH + borrowed_bytes(_PIECE_BYTES))
        self._stored, self._pixel_bytes = header.dtype.newbyteorder("<"), pixel_bytes
        # Channels that share their pixels are read once, from the first of them.
        starts = offsets.copy()
        order = np.argsort(offsets[:, 0], kind="stable").tolist()
        for before, channel in itertools.pairwise(order):
            lags = offsets[channel] - starts[before]
            if (lags == lags[0]).all() and lags[0] + self._stored.itemsize <= pixel_bytes:
                starts[channel] = starts[before]
        self._lags = (offsets - starts)[:, 0].tolist()
        self._firsts = starts[:, 0].tolist()
        self._numbers = np.arange(starts.size).reshape(starts.shape)
        shape = (header.shape[2], row_bytes)
        self._planes = RawPlanes([file] * starts.size, starts.ravel().tolist(), shape, np.dtype(np.uint8))
        self._direct = self._planes.interleaved_layout(self._lags, pixel_bytes, self._stored)

    def fill(self, window: Window, out: np.ndarray) -> None:
        sharing: dict[int, list[int]] = {}
        for channel in range(window[0].start, window[0].stop):
            sharing.setdefault(self._firsts[channel], []).append(channel)
        step, space = self._pixel_bytes, window[1:]
        for tile in tiles(space, _PIECE_BYTES // step):
            size = size_of(tile)
            buffer = borrow(size[0] * size[1] * size[2] * step)
            pixels = np.ndarray((*size, step), np.uint8, buffer)
            columns, part = slice(tile[2].start * step, tile[2].stop * step), relative(tile, space)
            for channels in sharing.values():
                self._planes.read(self._numbers[channels[0], tile[0]], tile[1], columns, pixels)
                for channel in channels:
                    values = np.ndarray(size, self._stored, buffer, self._lags[channel], pixels.strides[:3])
                    out[channel - window[0].start][part] = values
            give_back(buffer)
