"""A Source on a server, whose windows are fetched by many requests at once.

Requests for raw planes are declared as scratch. For units, scratch covers one request, and each further one takes
its bytes from the budget while it is under way: most units are found in the cache, which reserving all would empty.
"""

import contextlib
from collections.abc import Hashable, Iterator

from voxfeed.formats.reader import Reader
from voxfeed.io.files import LONGEST_READ_AHEAD
from voxfeed.memory.budget import Budget, Reservation
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.threads import MOST_AT_ONCE, allowing, overlapped
from voxfeed.util.windows import Shape, size_of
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
        keys = list(self.unit_keys(target.window))
        present, absent = list[Hashable](), list[Hashable]()
        for key in keys:
            (present if len(keys) == 1 or work.chunks.is_decoded(key) else absent).append(key)
        with allowing(1):
            self._read_units(present, target, work)
        if not absent:
            return
        room, step = _Room(work, self._buffers + self.decode_bytes), self.reader._units_at_once

        def fetch(run: list[Hashable]) -> None:
            while run:
                with room.for_some(len(run)) as (own, count), allowing(1):
                    self._read_units(run[:count], target, own, count)
                del run[:count]

        overlapped(fetch, [absent[at : at + step] for at in range(0, len(absent), step)], step)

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
    def for_some(self, wanted: int) -> Iterator[tuple[Workspace, int]]:
        """Waits for room for one request, and adds as many more as leave the cache room for their units."""
        budget, work = self._budget, self._work
        with Reservation(budget, _USE) as taken, contextlib.ExitStack() as until:
            with budget.changed:
                budget.changed.wait_for(lambda: self._is_scratch_free or self._affordable(budget.obtainable))
                if in_scratch := self._is_scratch_free:
                    self._is_scratch_free = False
                    until.callback(self._free_scratch)
                count = max(1, min(wanted, in_scratch + self._affordable(budget.obtainable // 2)))
                taken.resize((count - in_scratch) * self._nbytes)
            yield work if in_scratch else Workspace(work.chunks, work.tile_bytes), count

    def _free_scratch(self) -> None:
        with self._budget.changed:
            self._is_scratch_free = True
            self._budget.changed.notify_all()

    def _affordable(self, nbytes: int) -> int:
        left = int(self._budget.limit * _SHARE_FOR_UNITS) - self._budget.by_use[_USE]
        return max(0, min(nbytes, left) // self._nbytes)
