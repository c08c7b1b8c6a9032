"""What one thread renders with: the chunk cache, a size for its tiles, and the unit in its hand."""

import os
from collections.abc import Hashable

import numpy as np

from voxfeed.formats.reader import Reader
from voxfeed.io.chunks import ChunkCache, Decoder
from voxfeed.memory.budget import Budget
from voxfeed.memory.sizes import MIB
from voxfeed.util.collecting import on_collection
from voxfeed.util.windows import Window

LARGEST_TILE = 8 * MIB
_COMMON_CACHE_BYTES = 256 * MIB


class Workspace:
    """`tile_bytes` bounds each temporary buffer. It changes speed and scratch, never a value."""

    def __init__(self, chunks: ChunkCache, tile_bytes: int = LARGEST_TILE) -> None:
        self.chunks = chunks
        self.tile_bytes = tile_bytes
        self.key_in_hand: Hashable = None
        self._in_hand: np.ndarray | None = None

    def unit_in_hand(self, key: Hashable, source: Decoder, unit: Window) -> np.ndarray:
        """A unit that the cache has no room for stays in hand, as scratch, until the next one."""
        if key != self.key_in_hand:
            self.empty_hand()
            self._in_hand, self.key_in_hand = source.decode([unit])[0], key
        assert self._in_hand is not None
        return self._in_hand

    def empty_hand(self) -> None:
        self.key_in_hand = self._in_hand = None


def staging_bytes(tile_bytes: int) -> int:
    """The size of a buffer that is written and at once read again, which should stay in the processor's cache."""
    return min(tile_bytes, 2 * MIB)


class _CommonCache:
    """Serves reads made outside a loader, so that reading a compressed file piece by piece decodes it once."""

    def __init__(self) -> None:
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self.chunks = ChunkCache(Budget(_COMMON_CACHE_BYTES), keeps_oversize=True)

    def forget_with(self, reader: Reader, key: Hashable) -> None:
        on_collection(reader, lambda: self.chunks.forget(key))


common_cache = _CommonCache()
