"""The first step of a plan: the voxels of a Reader, for the windows that the kernels cannot read by themselves."""

import functools
import itertools
import math
import operator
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
    _fill_value: np.ndarray | None = None  # of a sparse store

    def __init__(self, reader: Reader, key: Hashable) -> None:
        self.reader, self.key = reader, key
        header = reader.header
        self.shape, self.dtype = tuple(header.shape), np.dtype(header.dtype)
        self.grain = tuple(map(min, header.unit, header.shape)) if header.unit else None
        if isinstance(reader, SparseReader):
            self._fill_value = np.array(reader.fill_value, self.dtype)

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

    def decode(self, units: list[Window]) -> list[np.ndarray]:
        dtype = self.dtype
        outs = [np.ndarray(s, dtype, fresh_bytes(math.prod(s) * dtype.itemsize)) for s in map(size_of, units)]
        with naming_errors(self.reader.name):
            self.reader._fill_units(units, outs)
        return outs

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
        if work.chunks.lacks(first := next(keys)) and (value := self._blank(target.window)) is not None:
            target.copy([piece(value, target.window)])
        else:
            self._read_units(itertools.chain([first], keys), target, work)

    def unit_keys(self, window: Window) -> Iterable[Hashable]:
        assert self.grain
        starts = [range(s.start - s.start % n, s.stop, n) for s, n in zip(window, self.grain, strict=True)]
        return itertools.product([self.key], *starts)

    def _blank(self, window: Window) -> np.ndarray | None:
        """The value of all its voxels, if none of them is stored. A store that seems full is seldom asked."""
        if self._fill_value is None:
            return None
        self._stored_in_a_row += 1
        if self._stored_in_a_row > _SEEMS_FULL and self._stored_in_a_row % _ASK_EVERY:
            return None
        if self.reader.blank_value(window) is None:  # type: ignore[attr-defined]
            return None
        self._stored_in_a_row = 0
        return self._fill_value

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

    def _read_units(self, keys: Iterable[Any], target: Target, work: Workspace, least: int = 1) -> None:
        """Pins a tile's worth of them at a time, so that one call copies them all."""
        chunks, remaining, count = work.chunks, iter(keys), max(least, work.tile_bytes // self.unit_bytes)
        pinned: list[Chunk] = []
        try:
            while some := list(itertools.islice(remaining, count)):
                found = chunks.pin_decoded(some)
                pinned += filter(None, found)
                pieces = [chunk.piece or self._piece_of(chunk) for chunk in pinned]
                if len(pinned) < len(some):
                    missing = [key for key, chunk in zip(some, found, strict=True) if chunk is None]
                    pieces += self._decoded_pieces(missing, pinned, target, work)
                if pieces:
                    target.copy(pieces)
                chunks.unpin(pinned)
        except KeyboardInterrupt:
            chunks.start_over()
            raise
        finally:
            chunks.unpin(pinned)

    def _unit_at(self, key: Any) -> Window:
        assert self.grain
        return tuple(map(slice, key[1:], map(min, map(operator.add, key[1:], self.grain), self.shape)))

    def _piece_of(self, chunk: Chunk) -> bytes:
        assert chunk.array is not None
        chunk.piece = piece(chunk.array, self._unit_at(chunk.key))
        return chunk.piece

    def _decoded_pieces(self, keys: list[Any], pinned: list[Chunk], target: Target, work: Workspace) -> list[bytes]:
        """Of those that the cache takes, which join `pinned`. Any other is copied at once.

        They are decoded together, since Python runs several times as fast while its code is in the processor's cache.
        """
        units, pieces = {}, []
        for key in keys:
            unit = self._unit_at(key)
            if (value := self._blank(unit)) is not None:
                pieces.append(piece(value, unit))
            elif key == work.key_in_hand:
                self._read_uncached(key, unit, target, work)
            else:
                units[key] = unit
        for (key, unit), chunk in zip(units.items(), work.chunks.pin(units, self, pinned), strict=True):
            if chunk is None:
                self._read_uncached(key, unit, target, work)
            elif chunk.array is None:
                self._read_spilled(chunk, unit, target, work)
            else:
                chunk.piece = piece(chunk.array, unit)
                pieces.append(chunk.piece)
        return pieces

    def _read_uncached(self, key: Hashable, unit: Window, target: Target, work: Workspace) -> None:
        if key != work.key_in_hand and unit == target.window and (out := target.as_stored()) is not None:
            work.empty_hand()
            with naming_errors(self.reader.name):
                self.reader.fill(unit, out)
        else:
            target.copy([piece(work.unit_in_hand(key, self, unit), unit)])

    def _read_spilled(self, chunk: Chunk, unit: Window, target: Target, work: Workspace) -> None:
        def fill(tile: Window, out: np.ndarray) -> None:
            work.chunks.read(chunk, relative(tile, unit), out)

        self._read_tiles(overlap(unit, target.window) or unit, fill, target, work)

    def _staging_bytes(self, tile_bytes: int) -> int:
        return staging_bytes(tile_bytes)
