"""A Source on a server, whose windows are fetched by many requests at once.

Requests for raw planes are declared as scratch. For units, scratch covers one request, and each further one takes
its bytes from the budget while it is under way: most units are found in the cache, which reserving all would empty.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Generator, Hashable, Iterator

from voxfeed.formats.reader import BackgroundReader, Reader
from voxfeed.io.chunks import ChunkCache
from voxfeed.io.files import LONGEST_READ_AHEAD
from voxfeed.memory.budget import Budget, Reservation
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.threads import MOST_AT_ONCE, allowing, overlapped
from voxfeed.util.windows import Shape, Window, size_of
from voxfeed.volume.plan.sources import Source, Target
from voxfeed.volume.plan.workspace import Workspace

_USE = "requests under way"
_CONNECTION_BYTES = 512 * KIB
_TILES_FOR_PLANES = 8  # the scratch that the requests for one raw window may take, in tiles
_SHARE_FOR_UNITS = 1 / 3
_BUDGET_OUTSIDE_A_LOADER = 256 * MIB


class RemoteSource(Source):
    is_remote = True

    def __init__(self, reader: Reader, key: Hashable) -> None:
        super().__init__(reader, key)
        largest = max(file.size for file in reader.files)
        self._buffers = min(largest, _CONNECTION_BYTES) + min(largest, 2 * self.unit_bytes, LONGEST_READ_AHEAD)

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        more = 0 if self.grain else self._planes_at_once(size, tile_bytes) - 1
        return super().scratch(size, tile_bytes) + self._buffers + more * (self._buffers + self.reader.header.scratch)

    def read(self, target: Target, work: Workspace) -> None:
        if not self.grain:
            with allowing(self._planes_at_once(size_of(target.window), work.tile_bytes)):
                super().read(target, work)
            return
        units = list(self.units(target.window))
        present, absent = list[Window](), list[Window]()
        for unit in units:
            (present if len(units) == 1 or work.chunks.is_decoded(self.unit_key(unit)) else absent).append(unit)
        with allowing(1):
            self._read_units(map(self.unit_key, present), target, work)
        if not absent:
            return
        room = _Room(work, self._buffers + self.decode_bytes)
        if isinstance(self.reader, BackgroundReader):
            with contextlib.closing(self._begun_ahead(self.reader, absent, room, work.chunks)) as ready:
                for unit in ready:
                    self._read_units([self.unit_key(unit)], target, work)
            return

        def fetch(unit: Window) -> None:
            with room.for_one() as own, allowing(1):
                self._read_units([self.unit_key(unit)], target, own)

        overlapped(fetch, absent)

    def _begun_ahead(
        self, reader: BackgroundReader, units: list[Window], room: "_Room", chunks: ChunkCache
    ) -> Generator[Window, None, None]:
        """Each unit, once it has been begun, and as many of the next as there is room for."""
        begun: deque[contextlib.ExitStack] = deque()
        try:
            for at, unit in enumerate(units):
                for later in units[at + len(begun) : at + MOST_AT_ONCE]:
                    until = contextlib.ExitStack()
                    if begun and not room.take_for_one(until):  # the first is in the window's own scratch
                        break
                    begun.append(until)
                    reader.begin(later, functools.partial(chunks.lacks, self.unit_key(later)), until)
                with begun.popleft():
                    yield unit
        finally:
            for until in begun:
                until.close()

    def _staging_bytes(self, tile_bytes: int) -> int:
        """Raw tiles are fetched one after another, so they are as large as they may be."""
        return tile_bytes

    def _planes_at_once(self, size: Shape, tile_bytes: int) -> int:
        wanted = size[0] * size[1] * (1 + size[2] * self.shape[3] * self.dtype.itemsize // (4 * MIB))
        affordable = _TILES_FOR_PLANES * tile_bytes // max(1, self._buffers + self.reader.header.scratch)
        return max(1, min(wanted, affordable, MOST_AT_ONCE))


class _Room:
    """Memory for one window's requests. Its own scratch always comes free, so no request waits for another task."""

    def __init__(self, work: Workspace, nbytes: int) -> None:
        self._work, self._nbytes, self._is_scratch_free = work, nbytes, True
        self._budget = work.chunks.budget if work.chunks.counts_requests else Budget(_BUDGET_OUTSIDE_A_LOADER)

    @contextlib.contextmanager
    def for_one(self) -> Iterator[Workspace]:
        budget, work = self._budget, self._work
        with contextlib.ExitStack() as until:
            with budget.changed:
                budget.changed.wait_for(lambda: self._is_scratch_free or self.take_for_one(until))
                if in_scratch := self._is_scratch_free:
                    self._is_scratch_free = False
                    until.callback(self._free_scratch)
            yield work if in_scratch else Workspace(work.chunks, work.tile_bytes)

    def take_for_one(self, until: contextlib.ExitStack) -> bool:
        """From the budget, if that needs no wait."""
        with self._budget.lock:
            if can_take := self._can_take():
                until.enter_context(Reservation(self._budget, _USE)).resize(self._nbytes)
        return can_take

    def _free_scratch(self) -> None:
        with self._budget.changed:
            self._is_scratch_free = True
            self._budget.changed.notify_all()

    def _can_take(self) -> bool:
        budget = self._budget
        return self._nbytes <= min(budget.obtainable, budget.limit * _SHARE_FOR_UNITS - budget.by_use[_USE])
