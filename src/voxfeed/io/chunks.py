"""The cache of decoded units and of lasting maps, which all threads share and the budget counts.

A unit is in one of two states. An idle one is evicted whenever bytes are wanted. A held one belongs to an open volume:
it is never lost, but can be spilled to the scratch file and read from there by window.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable
from typing import Protocol

import numpy as np

from voxfeed.io.eviction import EvictionOrder
from voxfeed.io.raw import RawLayout
from voxfeed.memory.budget import Budget, Reservation
from voxfeed.memory.spill import SpillFile
from voxfeed.util.windows import Shape, Window, size_of

_USE = "decoded volumes and chunks"
_MOST_MAPS = 8192  # of the 65,530 that Linux allows a process
_SHARE_LEFT_BY_MAPS = 0.25
_MOST_REMEMBERED = 1 << 15
_SMALL_FILE = 4 << 20  # decoded


class Chunk:
    """A decoded block. Until it has an array or an offset in the scratch file, some thread is decoding it."""

    __slots__ = ("array", "holders", "key", "maps", "nbytes", "offset", "piece", "readers", "shape")

    def __init__(self, key: Hashable | None, shape: Shape, nbytes: int) -> None:
        self.key, self.shape, self.nbytes = key, shape, nbytes
        self.array: np.ndarray | None = None
        self.offset: int | None = None
        self.piece = b""  # where its array lies, in the form that the engine takes
        self.holders = 0
        self.readers = 0
        self.maps = 0  # if not 0, the array lists so many maps of files, and the bytes are theirs


class Decoder(Protocol):
    shape: Shape
    dtype: np.dtype

    def decode(self, units: list[Window]) -> list[np.ndarray]: ...


class ChunkCache:
    def __init__(self, budget: Budget, *, keeps_oversize: bool = False) -> None:
        """With `keeps_oversize`, a unit larger than the whole budget stays until the next one is decoded."""
        self.budget = budget
        self.counts: Counter[str] = Counter()
        self.counts_requests = False  # whether the budget is also for the remote units that are under way
        self.decoded_before: set[int] = set()  # hashes of keys, to count "repeats" by
        self.is_closed = False
        self._in_use, self._evictable = Reservation(budget, _USE), Reservation(budget, _USE, evictable=True)
        self._keeps_oversize = keeps_oversize
        self._chunks: dict[Hashable, Chunk] = {}
        self._order = EvictionOrder()
        self._idle = self._order.idle  # by key
        self._map_count = self._different_bytes = self._most_beside = 0
        self._declined: deque[Hashable] = deque(maxlen=32)
        self._held: dict[Chunk, None] = {}  # those in memory
        self._spill = SpillFile()
        budget.evictors.insert(0, self._evict)

    def pin_decoded(self, keys: list[Hashable]) -> list[Chunk | None]:
        """Pins those that are in memory, so that they stay until `unpin`."""
        with self.budget.lock:
            found, idle, nbytes = list(map(self._chunks.get, keys)), self._idle, 0
            for number, chunk in enumerate(found):
                if chunk is None or chunk.array is None:
                    found[number] = None
                    continue
                chunk.readers += 1
                if idle.pop(chunk.key, None) is not None:
                    nbytes += chunk.nbytes
            self._evictable.transfer(self._in_use, nbytes)
            self.counts["hits"] += len(found) - found.count(None)
        return found

    def pin(self, units: dict[Hashable, Window], source: Decoder, pinned: list[Chunk]) -> list[Chunk | None]:
        """Pins these units, and adds them to `pinned`. Each is decoded once, however many threads ask.

        One is None if there is no room for it, or another thread has failed at it.
        """
        new: dict[Chunk, Window] = {}
        with self.budget.lock:
            found = [self._chunks.get(key) for key in units]
            for chunk in filter(None, found):
                self._change(chunk, readers=1)
                pinned.append(chunk)
            self.counts["hits"] += (shared := len(found) - found.count(None))
            nbytes = 0
            for number, (key, unit) in enumerate(units.items()):
                if found[number] is None:
                    chunk = self._new_chunk(key, source, unit)
                    if self._keeps_oversize or self._admits(chunk, nbytes, source):
                        found[number] = self._chunks[key] = chunk
                        new[chunk], chunk.readers, nbytes = unit, 1, nbytes + chunk.nbytes
            pinned += new
            self._in_use.add(nbytes)
        self._decode(new, source)
        if shared:  # only now, so that no two threads wait for each other
            with self.budget.lock:
                return [chunk if chunk and self._awaited(chunk) else None for chunk in found]
        return found

    def lend(self, names: list[Hashable]) -> list[Chunk | None]:
        """Pins what is held or mapped of these, each a key or an adopted chunk."""
        lent: list[Chunk | None] = [None] * len(names)
        with self.budget.lock:
            for number, name in enumerate(names):
                chunk = name if isinstance(name, Chunk) and name in self._held else self._chunks.get(name)
                if chunk is not None and chunk.array is not None and (chunk.holders or chunk.maps):
                    self._change(chunk, readers=1)
                    lent[number] = chunk
        return lent

    def map(self, key: Hashable, layout: RawLayout) -> None:
        """Keeps maps of as many of its files as there is spare room for. They count in full, and are idle at once."""
        budget = self.budget
        with budget.lock:
            room = int(budget.limit * (1 - _SHARE_LEFT_BY_MAPS)) - budget.used
            if key in self._chunks or not (files := layout.leading_files(room, _MOST_MAPS - self._map_count)):
                return
            chunk = self._chunks[key] = Chunk(key, (), sum([file.size for file in files]))
            self._in_use.add(chunk.nbytes)
            chunk.maps, self._map_count = len(files), self._map_count + len(files)
        try:
            chunk.array = layout.mapped(files)
        finally:
            with budget.lock:
                if chunk.array is None:
                    self._in_use.add(-chunk.nbytes)
                self._change(chunk)

    def expect(self, keys: Collection[Hashable], number: int) -> None:
        """Says that these units will be read for the batch of this number, until `done` is called for it."""
        with self.budget.lock:
            self._order.expect(keys, number)

    def done(self, number: int, head: int) -> None:
        """That batch has been read, and so have all before `head`."""
        with self.budget.lock:
            self._order.done(number, head)

    def unpin(self, chunks: list[Chunk]) -> None:
        """Empties the list."""
        if not chunks:
            return
        with self.budget.lock:
            nbytes, keys = 0, []
            while chunks:
                chunk = chunks.pop()
                if chunk.readers == 1 and chunk.offset is None and not chunk.holders and self._is_kept(chunk):
                    chunk.readers, nbytes = 0, nbytes + chunk.nbytes
                    keys.append(chunk.key)
                else:
                    self._change(chunk, readers=-1)
            self._order.put(keys)
            self._in_use.transfer(self._evictable, nbytes)
            self.budget.changed.notify_all()

    def read(self, chunk: Chunk, part: Window, out: np.ndarray) -> None:
        """Copies part of a held chunk."""
        with self.budget.lock:
            self._change(chunk, readers=1)
        try:
            self._copy(chunk, part, out)
        finally:
            self._done_reading(chunk)

    def lacks(self, key: Hashable) -> bool:
        """Whether a unit is neither kept nor being decoded."""
        return key not in self._chunks

    def is_decoded(self, key: Hashable) -> bool:
        chunk = self._chunks.get(key)
        return chunk is not None and chunk.array is not None

    def is_held(self, key: Hashable) -> bool:
        chunk = self._chunks.get(key)
        return chunk is not None and chunk.holders > 0

    def hold_if_present(self, key: Hashable) -> Chunk | None:
        with self.budget.lock:
            while (chunk := self._chunks.get(key)) is not None:
                if self._awaited(chunk):
                    self.counts["hits"] += 1
                    self._change(chunk, holders=1)
                    break
            return chunk

    def hold(self, key: Hashable, source: Decoder, unit: Window, paid: Reservation) -> Chunk:
        """Decodes a unit and holds it. Its bytes come out of `paid`."""
        with self.budget.lock:
            if chunk := self.hold_if_present(key):
                return chunk
            chunk = self._chunks[key] = self._new_chunk(key, source, unit)
            paid.transfer(self._in_use, chunk.nbytes)
            self._change(chunk, holders=1)
        try:
            self._decode({chunk: unit}, source)
        except BaseException:
            self.let_go(chunk)
            raise
        return chunk

    def adopt(self, array: np.ndarray, paid: Reservation) -> Chunk:
        """Holds a C-contiguous (C, Z, Y, X) array that cannot be made again. Its bytes come out of `paid`."""
        chunk = Chunk(None, array.shape, array.nbytes)
        chunk.array = array
        with self.budget.lock:
            paid.transfer(self._in_use, chunk.nbytes)
            self._change(chunk, holders=1)
        return chunk

    def let_go(self, chunk: Chunk) -> None:
        with self.budget.lock:
            self._change(chunk, holders=-1)
            self.budget.changed.notify_all()

    def spill_one(self) -> bool:
        """Moves the held chunk that came last to disk. Call with the lock held; it is released while writing."""
        chunk = next((c for c in reversed(self._held) if c.array is not None and not c.readers), None)
        if chunk is None or chunk.array is None:
            return False
        self._change(chunk, readers=1)
        try:
            self.budget.lock.release()
            chunk.offset = self._spill.write(chunk.array)
        finally:
            self.budget.lock.acquire()
            self._change(chunk, readers=-1)
        self.counts["spills"] += 1
        self.counts["spilled bytes"] += chunk.nbytes
        return True

    def forget(self, source_key: Hashable) -> None:
        """Drops a source's idle chunks. Safe to call from a finalizer, where it must not wait for the lock."""

        def drop() -> None:
            for key in [key for key in self._idle if isinstance(key, tuple) and key[0] == source_key]:
                self._drop_idle(key)

        self.budget.unless_busy(drop)

    def close(self) -> None:
        """Drops what is idle, and unhooks from the budget so that the rest goes with the last reference."""
        with self.budget.lock:
            self.is_closed = True
            while self._evict():
                pass
            if self._evict in self.budget.evictors:
                self.budget.evictors.remove(self._evict)

    def start_over(self) -> None:
        """Ctrl-C can stop the counting half way. A loader then drops its cache, but the process's own lives on."""
        if not self._keeps_oversize:
            return
        with self.budget.lock:
            for chunk in self._chunks.values():  # other threads may yet finish with them, which must count for nothing
                chunk.key, chunk.nbytes = None, 0
            self._chunks.clear()
            self._idle.clear()
            self._in_use.release()
            self._evictable.release()
            self.budget.changed.notify_all()

    def _awaited(self, chunk: Chunk) -> bool:
        """Waits while another thread decodes it. False if it is gone."""
        while self._chunks.get(chunk.key) is chunk:
            if chunk.array is not None or chunk.offset is not None:
                return True
            self.budget.changed.wait()
        return False

    def _new_chunk(self, key: Hashable, source: Decoder, unit: Window) -> Chunk:
        self.counts["decodes"] += 1
        shape = size_of(unit)
        nbytes = math.prod(shape) * source.dtype.itemsize
        if self.counts_requests:
            self._count_repeat(hash(key), nbytes)
        return Chunk(key, shape, nbytes)

    def _admits(self, chunk: Chunk, beside: int, source: Decoder) -> bool:
        """An epoch reads each small file once, so by age each would go just before its next use.

        So such a file takes only room that nothing else has needed, unless it was asked for a moment ago.
        """
        budget, own = self.budget, self._in_use.nbytes + self._evictable.nbytes
        self._most_beside = max(self._most_beside, budget.used - own)
        is_full = own + chunk.nbytes + self._most_beside > budget.limit
        if is_full and chunk.shape == source.shape and chunk.nbytes <= _SMALL_FILE and chunk.key not in self._declined:
            self._declined.append(chunk.key)
            return False
        return budget.obtainable >= beside + chunk.nbytes

    def _count_repeat(self, name: int, nbytes: int) -> None:
        """Also finds the most bytes of different units that an epoch has decoded, as "wanted bytes"."""
        if name in self.decoded_before:
            self.counts["repeats"] += 1
        elif len(self.decoded_before) < _MOST_REMEMBERED:
            self._different_bytes = nbytes + (self._different_bytes if self.decoded_before else 0)
            self.decoded_before.add(name)
            self.counts["wanted bytes"] = max(self.counts["wanted bytes"], self._different_bytes)

    def _decode(self, new: dict[Chunk, Window], source: Decoder) -> None:
        """After a failure none of them is listed any longer."""
        if not new:
            return
        arrays: list[np.ndarray] = []
        try:
            arrays = source.decode(list(new.values()))
        finally:
            with self.budget.lock:
                for chunk, array in zip(new, arrays, strict=False):
                    chunk.array = array
                for chunk in () if arrays else new:
                    self._chunks.pop(chunk.key, None)
                    self._in_use.add(-chunk.nbytes)
                self.budget.changed.notify_all()

    def _copy(self, chunk: Chunk, part: Window, out: np.ndarray) -> None:
        if chunk.offset is None:
            assert chunk.array is not None
            out[...] = chunk.array[part]
        else:
            self._spill.read(chunk.offset, chunk.shape, part, out)

    def _done_reading(self, chunk: Chunk) -> None:
        with self.budget.lock:
            self._change(chunk, readers=-1)

    def _change(self, chunk: Chunk, holders: int = 0, readers: int = 0) -> None:
        """Counts users in or out, and puts the chunk where its new state belongs."""
        if not (chunk.holders or chunk.readers) and self._idle.pop(chunk.key, None) is not None:
            self._evictable.transfer(self._in_use, chunk.nbytes)
        chunk.holders += holders
        chunk.readers += readers
        if chunk.offset is not None and not chunk.readers:
            self._free_memory(chunk)
        if chunk.holders and chunk.offset is None:
            self._held.setdefault(chunk)
        else:
            self._held.pop(chunk, None)
        if chunk.holders or chunk.readers:
            return
        if self._is_kept(chunk):
            self._order.put([chunk.key])
            self._in_use.transfer(self._evictable, chunk.nbytes)
        else:
            self._discard(chunk)

    def _is_kept(self, chunk: Chunk) -> bool:
        """Once nobody uses it. After closing, nothing would evict it."""
        return chunk.array is not None and chunk.key is not None and not self.is_closed

    def _free_memory(self, chunk: Chunk) -> None:
        if chunk.array is not None:
            chunk.array = None
            self._in_use.add(-chunk.nbytes)

    def _discard(self, chunk: Chunk) -> None:
        if self._chunks.get(chunk.key) is chunk:  # first, since a listed chunk without voxels is waited for
            del self._chunks[chunk.key]
        self._free_memory(chunk)
        if chunk.offset is not None:
            self._spill.free(chunk.offset)
            chunk.offset = None

    def _drop_idle(self, key: Hashable) -> None:
        del self._idle[key]
        chunk = self._chunks.pop(key)
        chunk.array, self._map_count = None, self._map_count - chunk.maps
        self._evictable.add(-chunk.nbytes)

    def _evict(self) -> bool:
        if (key := self._order.first()) is not None:
            self._drop_idle(key)
        return key is not None
