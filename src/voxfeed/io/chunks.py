"""The cache of decoded units and of lasting maps, which all threads share and the budget counts.

A unit is in one of two states. An idle one is evicted whenever bytes are wanted: the oldest of those that are not
expected again, or else the one whose next use is furthest off. A held one belongs to an open volume: it is never lost,
but can be spilled to the scratch file and read from there by window.
"""

import bisect
import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Protocol

import numpy as np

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

    def decode(self, unit: Window) -> np.ndarray: ...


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
        self._idle: dict[Chunk, int] = {}  # each with the serial of its entry in the heap
        self._heap: list[tuple[float, int, Chunk]] = []  # by next use, the furthest first
        self._serial = itertools.count()
        self._uses: dict[Hashable, list[int]] = {}  # by key: the batches that are expected to read it, in order
        self._expected: dict[int, list[Hashable]] = {}  # the same, by batch
        self._map_count = self._different_bytes = self._most_beside = 0
        self._declined: deque[Hashable] = deque(maxlen=32)
        self._held: dict[Chunk, None] = {}  # those in memory
        self._spill = SpillFile()
        budget.evictors.insert(0, self._evict)

    def pin(self, key: Hashable, source: Decoder, unit: Window) -> Chunk | None:
        """A unit that stays until `unpin`, decoded once however many threads ask. None if there is no room for it."""
        with self.budget.lock:
            chunk, new = self._find_or_begin(key, source, unit)
            if chunk is None:
                return None
            self._change(chunk, readers=1)
        if new:
            try:
                self._finish(chunk, source, unit)
            except BaseException:
                self._done_reading(chunk)
                raise
        return chunk

    def pin_decoded(self, keys: list[Hashable]) -> list[Chunk | None]:
        """Pins those that are in memory, for little more than the cost of one."""
        with self.budget.lock:
            found, idle, nbytes = list(map(self._chunks.get, keys)), self._idle, 0
            for number, chunk in enumerate(found):
                if chunk is None or chunk.array is None:
                    found[number] = None
                    continue
                chunk.readers += 1
                if chunk in idle:
                    del idle[chunk]
                    nbytes += chunk.nbytes
            self._evictable.transfer(self._in_use, nbytes)
            self.counts["hits"] += len(found) - found.count(None)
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

    def expect(self, uses: Iterable[tuple[Hashable, int]]) -> None:
        """Says that these units will be read for the batches of these numbers, until `done` is called for each."""
        with self.budget.lock:
            for key, number in uses:
                bisect.insort(numbers := self._uses.setdefault(key, []), number)
                self._expected.setdefault(number, []).append(key)
                if numbers[0] == number and (chunk := self._chunks.get(key)) in self._idle:
                    self._rank(chunk)

    def done(self, number: int, head: int) -> None:
        """That batch has been read, and so have all before `head`."""
        with self.budget.lock:
            for past in [each for each in self._expected if each == number or each < head]:
                for key in self._expected.pop(past):
                    self._uses[key].remove(past)
                    if not self._uses[key]:
                        del self._uses[key]
                    if (chunk := self._chunks.get(key)) in self._idle:
                        self._rank(chunk)

    def unpin(self, chunks: list[Chunk]) -> None:
        """Empties the list."""
        if not chunks:
            return
        with self.budget.lock:
            nbytes = 0
            while chunks:
                chunk = chunks.pop()
                if chunk.readers == 1 and chunk.offset is None and not chunk.holders and self._is_kept(chunk):
                    chunk.readers, nbytes = 0, nbytes + chunk.nbytes
                    self._rank(chunk)
                else:
                    self._change(chunk, readers=-1)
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
            chunk = self._find(key)
            if chunk is not None:
                self._change(chunk, holders=1)
            return chunk

    def hold(self, key: Hashable, source: Decoder, unit: Window, paid: Reservation) -> Chunk:
        """Decodes a unit and holds it. Its bytes come out of `paid`."""
        with self.budget.lock:
            chunk, new = self._find_or_begin(key, source, unit, paid)
            assert chunk is not None
            self._change(chunk, holders=1)
        if new:
            try:
                self._finish(chunk, source, unit)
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
            for chunk in [c for c in self._idle if isinstance(c.key, tuple) and c.key[0] == source_key]:
                self._drop_idle(chunk)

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
            self._heap.clear()
            self._in_use.release()
            self._evictable.release()
            self.budget.changed.notify_all()

    def _find(self, key: Hashable) -> Chunk | None:
        while (chunk := self._chunks.get(key)) is not None:
            if chunk.array is not None or chunk.offset is not None:
                self.counts["hits"] += 1
                break
            self.budget.changed.wait()
        return chunk

    def _find_or_begin(
        self, key: Hashable, source: Decoder, unit: Window, paid: Reservation | None = None
    ) -> tuple[Chunk | None, bool]:
        if (chunk := self._find(key)) is not None:
            return chunk, False
        self.counts["decodes"] += 1
        shape = size_of(unit)
        nbytes = math.prod(shape) * source.dtype.itemsize
        if self.counts_requests:
            self._count_repeat(hash(key), nbytes)
        if paid is not None:
            paid.transfer(self._in_use, nbytes)
        elif self._keeps_oversize or self._admits(key, nbytes, shape == source.shape):
            self._in_use.add(nbytes)
        else:
            return None, False
        chunk = self._chunks[key] = Chunk(key, shape, nbytes)
        return chunk, True

    def _admits(self, key: Hashable, nbytes: int, is_whole_file: bool) -> bool:
        """An epoch reads each small file once, so by age each would go just before its next use.

        So such a file takes only room that nothing else has needed, unless it was asked for a moment ago.
        """
        budget, own = self.budget, self._in_use.nbytes + self._evictable.nbytes
        self._most_beside = max(self._most_beside, budget.used - own)
        is_full = own + nbytes + self._most_beside > budget.limit
        if is_full and is_whole_file and nbytes <= _SMALL_FILE and key not in self._declined:
            self._declined.append(key)
            return False
        return budget.obtainable >= nbytes

    def _count_repeat(self, name: int, nbytes: int) -> None:
        """Also finds the most bytes of different units that an epoch has decoded, as "wanted bytes"."""
        if name in self.decoded_before:
            self.counts["repeats"] += 1
        elif len(self.decoded_before) < _MOST_REMEMBERED:
            self._different_bytes = nbytes + (self._different_bytes if self.decoded_before else 0)
            self.decoded_before.add(name)
            self.counts["wanted bytes"] = max(self.counts["wanted bytes"], self._different_bytes)

    def _finish(self, chunk: Chunk, source: Decoder, unit: Window) -> None:
        array = None
        try:
            array = source.decode(unit)
        finally:
            with self.budget.lock:
                chunk.array = array
                if array is None:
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
        if chunk in self._idle:
            del self._idle[chunk]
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
            self._rank(chunk)
            self._in_use.transfer(self._evictable, chunk.nbytes)
        else:
            self._discard(chunk)

    def _is_kept(self, chunk: Chunk) -> bool:
        """Once nobody uses it. After closing, nothing would evict it."""
        return chunk.array is not None and chunk.key is not None and not self.is_closed

    def _rank(self, chunk: Chunk) -> None:
        """Makes it idle, or moves it among those that are. Its former entry stays in the heap, and is passed over."""
        if len(self._heap) > 4 * len(self._idle) + 64:
            self._heap = sorted([entry for entry in self._heap if self._idle.get(entry[2]) == entry[1]])
        uses, serial = self._uses.get(chunk.key), next(self._serial)
        heapq.heappush(self._heap, (-uses[0] if uses else -math.inf, serial, chunk))
        self._idle[chunk] = serial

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

    def _drop_idle(self, chunk: Chunk) -> None:
        del self._idle[chunk]
        self._chunks.pop(chunk.key, None)
        chunk.array, self._map_count = None, self._map_count - chunk.maps
        self._evictable.add(-chunk.nbytes)

    def _evict(self) -> bool:
        while self._heap:
            _, serial, chunk = heapq.heappop(self._heap)
            if self._idle.get(chunk) == serial:
                self._drop_idle(chunk)
                return True
        return False
