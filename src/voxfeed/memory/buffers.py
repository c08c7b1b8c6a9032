"""Reuse of batch buffers, which spares the page faults of fresh memory."""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed.memory.budget import Budget, Reservation
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.collecting import on_collection

_WORTH_REUSING = 128 * KIB
_pools: "weakref.WeakSet[BufferPool]" = weakref.WeakSet()


def capacity(nbytes: int) -> int:
    """What a buffer for `nbytes` takes: up to 3% more, so that batches of nearly one size share buffers."""
    if nbytes < _WORTH_REUSING:
        return nbytes
    step = 1 << (nbytes.bit_length() - 6)
    return -(-nbytes // step) * step


class BufferPool:
    """Lends buffers, and takes one back only when nothing refers to any part of it any more."""

    def __init__(self, budget: Budget, most_spares: int = 16) -> None:
        self._budget = budget
        self._spares: list[mmap.mmap] = []
        self._most_spares = most_spares
        self._reserved = Reservation(budget, "spare buffers", evictable=True)
        budget.evictors.append(self._evict)
        _pools.add(self)

    def has_spares_for(self, sizes: Sequence[int]) -> bool:
        largest = capacity(max(sizes, default=0))
        return largest < _WORTH_REUSING or largest in map(len, self._spares)

    def lend(self, sizes: Sequence[int], counted: Reservation) -> list[np.ndarray]:
        """Dirty uint8 arrays. `counted` is resized to their `capacity`."""
        with self._budget.lock:
            spares = [self._take_spare(capacity(size)) for size in sizes]
            # Spares that did not fit make way, or batches of many sizes would pile them up.
            fresh = sum(n for n, spare in zip(sizes, spares, strict=True) if spare is None and n >= _WORTH_REUSING)
            while fresh > 0 and self._spares:
                fresh -= len(self._remove(0))
            counted.resize(sum(map(capacity, sizes)))
        return [self._lease(spare, size) for spare, size in zip(spares, sizes, strict=True)]

    def close(self) -> None:
        with self._budget.lock:
            self._most_spares = 0
            while self._evict():
                pass

    def _take_spare(self, nbytes: int) -> mmap.mmap | None:
        for position in reversed(range(len(self._spares))):
            if len(self._spares[position]) == nbytes:
                return self._remove(position)
        return None

    def _remove(self, position: int) -> mmap.mmap:
        spare = self._spares.pop(position)
        self._reserved.add(-len(spare))
        return spare

    def _evict(self) -> bool:
        return bool(self._spares) and self._remove(0) is not None

    def _lease(self, memory: mmap.mmap | None, nbytes: int) -> np.ndarray:
        if nbytes < _WORTH_REUSING:
            return np.empty(nbytes, np.uint8)
        if memory is None:
            memory = _allocate(capacity(nbytes))
        # Every view and tensor keeps this one owner alive, which a weak reference to an array would not see.
        owner: Any = _owner_type(len(memory)).from_buffer(memory)
        on_collection(owner, self._take_back, memory)
        return np.frombuffer(owner, np.uint8, nbytes)

    def _take_back(self, memory: mmap.mmap) -> None:
        def keep() -> None:
            if self._most_spares and self._budget.obtainable >= len(memory):
                if len(self._spares) >= self._most_spares:
                    self._evict()
                self._reserved.add(len(memory))
                self._spares.append(memory)
                self._budget.changed.notify_all()  # read-ahead that reuses a buffer needs no headroom

        if self._most_spares:
            self._budget.unless_busy(keep)


def _leave_spares_to_parent() -> None:
    """Or the child would keep the old pages of each one that the parent fills again."""
    for pool in _pools:
        pool._spares.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_spares_to_parent)


@functools.lru_cache(maxsize=256)
def _owner_type(nbytes: int) -> type[ctypes.Array]:
    return ctypes.c_uint8 * nbytes


def fresh_bytes(nbytes: int) -> np.ndarray:
    return np.frombuffer(_allocate(nbytes), np.uint8) if nbytes >= 4 * MIB else np.empty(nbytes, np.uint8)


def _allocate(nbytes: int) -> mmap.mmap:
    """Private memory that goes back to the system when freed, where malloc might keep it."""
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if nbytes >= 4 * MIB and hasattr(mmap, "MADV_HUGEPAGE"):
        try:
            memory.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # a kernel without huge pages
            return memory
    return memory
