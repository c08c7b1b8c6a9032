"""A statistic of a node, computed when first needed and then remembered."""

import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window, size_of, tiles, whole
from voxfeed.volume.node import FLOAT32, Node, fill_as
from voxfeed.volume.statistics import Percentiles, Statistic
from voxfeed.volume.workspace import Workspace

# Fixed, so that sums are rounded alike under any budget.
_BLOCK_VOXELS = 1 << 18
_remembered = Memo(8 * MIB)


class Scope(NamedTuple):
    """Which voxels count together."""

    per_channel: bool = True
    per_slice: bool = False
    nonzero: bool = False


class Measurement:
    def __init__(self, node: Node, statistic: Statistic, scope: Scope, volume_key: Hashable | None) -> None:
        """`volume_key` identifies the node's voxels, or is None where they will not be seen again."""
        self.node, self.statistic, self.scope = node, statistic, scope
        self._key = None if volume_key is None else (volume_key, statistic, scope)
        self._values: np.ndarray | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork can copy a lock that is held
        self.dtype = FLOAT32 if np.can_cast(node.dtype, FLOAT32) else np.dtype(np.float64)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    @property
    def is_known(self) -> bool:
        if self._values is None and self._key is not None:
            self._values = _remembered.get(self._key)
        return self._values is not None

    def scratch(self, tile_bytes: int) -> int:
        if self.is_known:
            return 0
        largest = size_of(next(tiles(whole(self.node.shape), _BLOCK_VOXELS, self.node.grain)))
        block_bytes = min(math.prod(self.node.shape), _BLOCK_VOXELS) * (self.dtype.itemsize + 1)
        return block_bytes + self.statistic.scratch + self.node.scratch(largest, tile_bytes)

    def values(self, work: Workspace, rendered: np.ndarray | None = None) -> np.ndarray:
        """The statistic of each group: shape (C or 1, Z or 1, N). `rendered` is the whole node, if it is at hand."""
        if not self.is_known:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if not self.is_known:
                    self._values = self._compute(work, rendered)
                    _remembered.put(self._key, self._values, self._values.nbytes)
        assert self._values is not None
        return self._values

    def _compute(self, work: Workspace, rendered: np.ndarray | None) -> np.ndarray:
        node, scope = self.node, self.scope
        if self.statistic == Percentiles(0, 100) and node.dtype.kind in "iu" and not scope.nonzero and rendered is None:
            return self._integer_extremes(work)
        buffer = np.empty(min(math.prod(node.shape), _BLOCK_VOXELS), self.dtype)

        def block(tile: Window) -> np.ndarray:
            if rendered is not None and rendered[tile].flags.c_contiguous and not scope.nonzero:
                return rendered[tile].reshape(-1)
            flat = buffer[: math.prod(size_of(tile))]
            if rendered is None:
                fill_as(node, tile, flat.reshape(size_of(tile)), work)
            else:
                flat.reshape(size_of(tile))[...] = rendered[tile]
            if scope.nonzero:
                flat[flat == 0] = np.nan
            return flat

        def passes(group: Window) -> Callable[[], Iterator[np.ndarray]]:
            if math.prod(size_of(group)) <= _BLOCK_VOXELS:
                return functools.partial(iter, [block(group)])
            return lambda: map(block, tiles(group, _BLOCK_VOXELS, node.grain))

        every = whole(node.shape)
        channels = [slice(c, c + 1) for c in range(node.shape[0])] if scope.per_channel else [every[0]]
        slices = [slice(z, z + 1) for z in range(node.shape[1])] if scope.per_slice else [every[1]]
        return np.array([[self.statistic(passes((c, z, *every[2:]))) for z in slices] for c in channels], np.float64)

    def _integer_extremes(self, work: Workspace) -> np.ndarray:
        """Needs no cast and no order, so it takes several slices at a time, in no more bytes than a block."""
        node, scope = self.node, self.scope
        low, high = np.full(node.shape[:2], np.inf), np.full(node.shape[:2], -np.inf)
        for tile in tiles(whole(node.shape), _BLOCK_VOXELS * self.dtype.itemsize // node.dtype.itemsize, node.grain):
            values, planes = node.fetch(tile, work), tile[:2]
            low[planes] = np.minimum(low[planes], values.min(axis=(2, 3)))
            high[planes] = np.maximum(high[planes], values.max(axis=(2, 3)))
        merged = tuple(axis for axis, apart in enumerate((scope.per_channel, scope.per_slice)) if not apart)
        return np.stack([low.min(axis=merged, keepdims=True), high.max(axis=merged, keepdims=True)], axis=-1)
