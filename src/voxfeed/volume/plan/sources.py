"""The first step of a plan: the voxels of a Reader, for the windows that the kernels cannot read by themselves."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import numpy as np

from voxfeed import kernels
from voxfeed.formats.reader import Header, Reader, SparseReader, naming_errors
from voxfeed.io.chunks import Chunk, ChunkCache
from voxfeed.io.raw import RAW_SCRATCH, RawLayout
from voxfeed.kernels import rows
from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.util.windows import Shape, Window, overlap, relative, size_of, tiles
from voxfeed.volume.plan.workspace import Workspace, staging_bytes

_PIECE = struct.Struct(f"={rows.PIECE_WORDS}q")
_SEEMS_FULL, _ASK_EVERY = 256, 16


class Target(Protocol):
    """Where a window of a source is to go, through any flip, turn, cast and gain."""

    window: Window

    def copy(self, pieces: list[bytes]) -> None:
        """Takes what the pieces have of the window. Threads may share this."""

    def as_stored(self) -> np.ndarray | None:
        """The array itself, if it is contiguous and takes the values as they are."""


def piece(array: np.ndarray, window: Window) -> bytes:
    """An array that holds this window, or a single value that fills it. It must live until it has been copied."""
    c, z, y, x = window
    ends = c.start, z.start, y.start, x.start, c.stop, z.stop, y.stop, x.stop
    return _PIECE.pack(rows.address(array), *(array.strides or (0, 0, 0, 0)), *ends)


class HeldReader(Reader):
    """A volume that exists only in a chunk cache, in memory or spilled."""

    def __init__(self, name: str, chunks: ChunkCache, chunk: Chunk, dtype: np.dtype) -> None:
        self.name, self.header = name, Header(chunk.shape, dtype)
        self._chunks, self.chunk = chunks, chunk

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._chunks.read(self.chunk, window, out)


class Source:
    """`key` is equal for sources that have equal voxels."""

    is_remote = False
    _stored_in_a_row = 0

    def __init__(self, reader: Reader, key: Hashable) -> None:
        self.reader, self.key = reader, key
        header = reader.header
        self.shape, self.dtype = tuple(header.shape), np.dtype(header.dtype)
        self.grain = tuple(map(min, header.unit, header.shape)) if header.unit else None

    @property
    def layout(self) -> RawLayout | None:
        direct = self.reader._direct
        return direct if isinstance(direct, RawLayout) and kernels.pread.AVAILABLE else None

    @property
    def kept_as(self) -> Hashable:
        """What the chunk cache calls all of it, where it has it: as one decoded unit, or as maps of its files."""
        if self.grain:
            return (self.key, 0, 0, 0, 0) if self.grain == self.shape else None
        return self.reader.chunk if isinstance(self.reader, HeldReader) else (self.key, "maps")

    def direct(self) -> tuple[int, Shape]:
        """The address of its raw layout, and the address and strides of its array. Zeros for what it lacks."""
        direct = self.reader._direct
        if isinstance(direct, np.ndarray):
            return 0, (rows.address(direct), *direct.strides)
        return rows.address(layout.words) if (layout := self.layout) else 0, (0,) * 5

    def unit_key(self, unit: Window) -> Hashable:
        return (self.key, unit[0].start, unit[1].start, unit[2].start, unit[3].start)

    @functools.cached_property
    def unit_bytes(self) -> int:
        return math.prod(self.grain) * self.dtype.itemsize if self.grain else 0

    def decode(self, unit: Window, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            shape = size_of(unit)
            out = fresh_bytes(math.prod(shape) * self.dtype.itemsize).view(self.dtype).reshape(shape)
        with naming_errors(self.reader.name):
            self.reader.fill(unit, out)
        return out

    @functools.cached_property
    def decode_bytes(self) -> int:
        return self.unit_bytes + self.reader.header.scratch if self.grain else 0

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        """The most that reading a window of this size allocates, decoding aside."""
        if self.grain and self.grain != self.shape:
            return 0
        staged = borrowed_bytes(min(math.prod(size) * self.dtype.itemsize, self._staging_bytes(tile_bytes)))
        return staged + (0 if self.grain else max(self.reader.header.scratch, RAW_SCRATCH if self.reader.files else 0))

    def read(self, target: Target, work: Workspace) -> None:
        if not self.grain:
            with naming_errors(self.reader.name):
                self._read_tiles(target.window, self.reader.fill, target, work)
            return
        keys = iter(self.unit_keys(target.window))
        if (value := self._blank(first := next(keys), target.window, work)) is not None:
            target.copy([piece(value, target.window)])
        else:
            self._read_units(itertools.chain([first], keys), target, work)

    def units(self, window: Window) -> Iterable[Window]:
        """Those that a window touches."""
        assert self.grain
        axes = [
            [slice(start, min(start + n, length)) for start in range(s.start - s.start % n, s.stop, n)]
            for s, n, length in zip(window, self.grain, self.shape, strict=True)
        ]
        return itertools.product(*axes)

    def unit_keys(self, window: Window) -> Iterable[Hashable]:
        assert self.grain
        starts = [range(s.start - s.start % n, s.stop, n) for s, n in zip(window, self.grain, strict=True)]
        return itertools.product([self.key], *starts)

    def _blank(self, first: Hashable, window: Window, work: Workspace) -> np.ndarray | None:
        """The value of all its voxels, if none of them is stored. A store that seems full is seldom asked."""
        if not (isinstance(self.reader, SparseReader) and work.chunks.lacks(first)):
            return None
        self._stored_in_a_row += 1
        if self._stored_in_a_row > _SEEMS_FULL and self._stored_in_a_row % _ASK_EVERY:
            return None
        if (value := self.reader.blank_value(window)) is None:
            return None
        self._stored_in_a_row = 0
        return np.array(value, self.dtype)

    def _read_tiles(
        self, window: Window, fill: Callable[[Window, np.ndarray], None], target: Target, work: Workspace
    ) -> None:
        if window == target.window and (out := target.as_stored()) is not None:
            fill(window, out)
            return
        most = max(1, self._staging_bytes(work.tile_bytes) // self.dtype.itemsize)
        buffer = borrow(min(most, math.prod(size_of(window))) * self.dtype.itemsize)
        for tile in tiles(window, most):
            fill(tile, values := np.ndarray(size_of(tile), self.dtype, buffer))
            target.copy([piece(values, tile)])
        give_back(buffer)

    def _read_units(self, keys: Iterable[Any], target: Target, work: Workspace) -> None:
        """Pins a tile's worth of them at a time, so that one call copies them all."""
        chunks, remaining, count = work.chunks, iter(keys), max(1, work.tile_bytes // self.unit_bytes)
        pinned: list[Chunk] = []
        try:
            while some := list(itertools.islice(remaining, count)):
                found = chunks.pin_decoded(some)
                pinned += filter(None, found)
                pieces = [
                    (chunk and chunk.piece) or self._piece_of(key, chunk, pinned, target, work)
                    for key, chunk in zip(some, found, strict=True)
                ]
                if any(pieces):
                    target.copy(pieces)
                chunks.unpin(pinned)
        except KeyboardInterrupt:
            chunks.start_over()
            raise
        finally:
            chunks.unpin(pinned)

    def _piece_of(self, key: Any, chunk: Chunk | None, pinned: list[Chunk], target: Target, work: Workspace) -> bytes:
        """Of a unit in the cache, which joins `pinned`. Any other is copied at once, and has none."""
        assert self.grain
        unit = tuple([slice(at, min(at + n, end)) for at, n, end in zip(key[1:], self.grain, self.shape, strict=True)])
        if chunk is None:
            if (value := self._blank(key, unit, work)) is not None:
                target.copy([piece(value, unit)])
                return b""
            if key == work.key_in_hand or (chunk := work.chunks.pin(key, self, unit)) is None:
                self._read_uncached(key, unit, target, work)
                return b""
            pinned.append(chunk)
        if chunk.array is None:
            self._read_spilled(chunk, unit, target, work)
            return b""
        chunk.piece = piece(chunk.array, unit)
        return chunk.piece

    def _read_uncached(self, key: Hashable, unit: Window, target: Target, work: Workspace) -> None:
        if key != work.key_in_hand and unit == target.window and (out := target.as_stored()) is not None:
            work.empty_hand()
            self.decode(unit, out)
        else:
            target.copy([piece(work.unit_in_hand(key, self, unit), unit)])

    def _read_spilled(self, chunk: Chunk, unit: Window, target: Target, work: Workspace) -> None:
        def fill(tile: Window, out: np.ndarray) -> None:
            work.chunks.read(chunk, relative(tile, unit), out)

        self._read_tiles(overlap(unit, target.window) or unit, fill, target, work)

    def _staging_bytes(self, tile_bytes: int) -> int:
        return staging_bytes(tile_bytes)
