"""The runner that stages get inside a loader: everything that they hold or allocate is counted."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from voxfeed.datasets.opening import kinds_of
from voxfeed.datasets.runner import Runner, detached, render_into, whole_reads
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages.user_code import Calls
from voxfeed.errors import Cancelled, MemoryBudgetError
from voxfeed.formats.chunks import Chunk
from voxfeed.loading.holdings import HeldReader, Holdings, Parked, loose_bytes, plain_array, voxel_arrays
from voxfeed.loading.hosting import USE, ScheduledCalls
from voxfeed.loading.scheduler import Scheduler
from voxfeed.loading.tally import Tally
from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.sizes import KIB, format_size
from voxfeed.util.tree import leaves, replaced
from voxfeed.util.windows import Shape, whole
from voxfeed.volume.node import Source
from voxfeed.volume.render import working_bytes
from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume
from voxfeed.volume.workspace import LARGEST_TILE, Workspace

T = TypeVar("T")
_WORTH_SPILLING = 16 * KIB
SCRATCH = "reads under way"
READING = "reading and built-in steps"


@dataclass(frozen=True)
class Site:
    """What all of a loader's runners share."""

    scheduler: Scheduler
    tally: Tally
    host: ScheduledCalls | None
    calls: list[Calls]  # as the host has them
    of_pass: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def scratch_for(self, reads: list[tuple[Volume, Shape]], nbytes: int, what: str) -> tuple[int, int]:
        """The tile size and scratch with which to read beside `nbytes`. Refuses what the budget could never hold."""
        limit, chunks = self.scheduler.budget.limit, self.scheduler.chunks
        for share in (16, 256):
            tile_bytes = min(max((limit - nbytes) // share, 4 * KIB), LARGEST_TILE)
            needs = [working_bytes(volume._node, size, tile_bytes, chunks) for volume, size in reads]
            if nbytes + max(needs, default=0) <= limit:
                return tile_bytes, max(needs, default=0)
        scratch = max(needs, default=0)
        reading = f" and {format_size(scratch)} to read {reads[needs.index(scratch)][0]._name}" if scratch else ""
        raise over_budget(
            f"{what} ({format_size(nbytes)}){reading}" if nbytes else reading[5:], nbytes + scratch, limit
        )


def over_budget(what: str, need: int, limit: int) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"The loader needs {format_size(need)} ({need:,} bytes) at once, but its memory budget is {format_size(limit)} "
        f"({limit:,} bytes). That is {what}. Raise memory=, make batches or patches smaller, or store a large "
        "compressed file in a chunked or raw format."
    )


class CountingRunner(Runner):
    """Works at one rank for one sample. What is shared goes to `group`, and the rest to the sample's `own`."""

    def __init__(self, site: Site, rank: int, group: Holdings, own: Holdings | None = None) -> None:
        self._site, self._scheduler, self._rank = site, site.scheduler, rank
        self._group, self._own = group, own or group

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._once(self._group.shared, key, make)

    def once_a_pass(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._once(self._site.of_pass, key, make)

    def once_a_sending(self, key: Hashable, make: Callable[[], T]) -> T:
        assert self._site.host is not None
        outcomes = self._site.host.of_sending
        try:
            return self._once(outcomes, key, make)
        except BaseException:  # this table outlives an engine, whose dropped work must not be awaited
            outcomes.pop(key, None)
            raise

    def _once(self, outcomes: dict[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
        mine: list[tuple[Any, BaseException | None]] = []
        outcome = outcomes.setdefault(key, mine)
        if outcome is mine:
            own, self._own = self._own, self._group
            try:
                outcome.append((make(), None))
            except (Cancelled, KeyboardInterrupt):
                raise
            except BaseException as error:
                outcome.append((error.__traceback__, error))
            finally:
                self._own = own
            with self._scheduler.lock:
                self._scheduler.announce()
        elif not outcome:
            with self._scheduler.lock:
                self._scheduler.block_until(lambda: bool(outcome))
        result, failure = outcome[0]
        if failure is not None:
            raise failure.with_traceback(result)  # or each sample that meets it would lengthen the traceback
        return result

    @contextlib.contextmanager
    def apart(self) -> Iterator[Runner]:
        holdings = Holdings()
        try:
            yield CountingRunner(self._site, self._rank, holdings)
        finally:
            holdings.release(self._scheduler)

    def keep_open(self, sample: Any) -> None:
        """Decodes each file that has to be decoded whole, and computes statistics, once for all its windows."""
        scheduler = self._scheduler
        for volume in volumes_in(sample):
            for source in volume._node.sources():
                if source.grain == source.shape:
                    self._own.chunks.append(self._hold(source))
            if not volume._node.is_measured:
                with self.workspace([(volume, (1, 1, 1, 1))]) as work, self._site.tally.timing(READING):
                    volume._node.measure(work)
            scheduler.check_open()

    def _hold(self, source: Source) -> Chunk:
        scheduler, unit = self._scheduler, whole(source.shape)
        key, need, scratch = source.unit_key(unit), source.decode_bytes, source.reader.header.scratch
        if chunk := scheduler.chunks.hold_if_present(key):
            return chunk
        if need > scheduler.budget.limit:
            raise over_budget(f"what decoding {source.reader.name} takes", need, scheduler.budget.limit)
        with self._scheduler.granted(self._rank, lambda: need, SCRATCH) as grant, self._site.tally.timing(READING):
            grant.nbytes = scratch
            return scheduler.chunks.hold(key, source.reader, unit, need - scratch, SCRATCH)

    @contextlib.contextmanager
    def workspace(self, reads: list[tuple[Volume, Shape]], nbytes: int = 0) -> Iterator[Workspace]:
        tile_bytes, scratch = self._site.scratch_for(reads, nbytes, "the input of a step")
        with self._scheduler.granted(self._rank, lambda: nbytes + scratch, SCRATCH):
            yield Workspace(self._scheduler.chunks, tile_bytes)

    def in_caller(self, step: str, function: Callable[[], T]) -> T:
        def timed() -> T:
            with self._site.tally.timing(step):
                return function()

        return self._scheduler.in_caller(self._rank, timed)

    def call(self, calls: Calls, index: int, draw: SeedKey, given: Any) -> Any:
        site, host, step = self._site, self._site.host, repr(calls)
        assert host is not None
        reads = whole_reads(given)
        given_bytes = sum(volume.nbytes for volume, _ in reads)
        tile_bytes, scratch = site.scratch_for(reads, given_bytes, f"the input of {step}")
        limit = self._scheduler.budget.limit

        def need() -> int:
            return min(given_bytes + max(scratch, host.expected_bytes(step)), limit)

        with self._scheduler.granted(self._rank, need, USE, functools.partial(host.calls_at_once, step)) as grant:
            with site.tally.timing(READING):
                arrays = rendered(given, functools.partial(render_into, Workspace(self._scheduler.chunks, tile_bytes)))
            request = (site.calls.index(calls), index, draw, arrays, kinds_of(given))
            (sample, laps), growth = host.run(
                self._scheduler,
                self._rank,
                run_calls,
                lambda place: (*request, place),
                step=step,
                label=f"item {index}",
                allocate=lambda sizes: [fresh_bytes(size) for size in sizes],
            )
            del arrays
            site.tally.add_laps(step, laps)
            arrays_of = voxel_arrays(sample)
            with self._scheduler.lock:
                self._scheduler.budget.give_back(grant.nbytes, USE)
                grant.nbytes = 0
                before = self._own.nbytes
                sample = self._adopt(sample, arrays_of)
                host.record(step, self._own.nbytes - before + (growth or 0))
        return sample

    def own(self, sample: T) -> T:
        arrays_of = voxel_arrays(sample)
        with self._scheduler.lock:
            return self._adopt(sample, arrays_of)

    def set_aside(self, samples: T) -> T:
        scheduler, own = self._scheduler, self._own

        def park(value: Any) -> Any:
            array = plain_array(value)
            if array is None or not _WORTH_SPILLING <= array.nbytes <= own.loose_bytes:
                return value
            stored = np.ascontiguousarray(array).reshape(1, 1, 1, -1)
            with scheduler.lock:
                scheduler.budget.give_back(array.nbytes, USE)
                own.loose_bytes -= array.nbytes
                own.chunks.append(chunk := scheduler.chunks.adopt(stored))
            return Parked(chunk, array.shape, array.dtype, array is not value)

        return replaced(samples, park)

    def taken_up(self, sample: T) -> T:
        scheduler = self._scheduler
        nbytes = sum(value.chunk.nbytes for value in leaves(sample) if isinstance(value, Parked))
        if not nbytes:
            return sample
        with scheduler.lock:
            scheduler.await_room(self._rank, lambda: min(nbytes, scheduler.budget.limit))
            scheduler.budget.take(nbytes, USE)
            self._own.loose_bytes += nbytes
        return replaced(sample, lambda value: value.read(scheduler.chunks) if isinstance(value, Parked) else value)

    def materialised(self, sample: T) -> T:
        """The sample with its volumes rendered and held, so that what they were cut from can go."""

        def cut(volume: Any) -> Any:
            if not isinstance(volume, Volume):
                return volume
            tile_bytes, scratch = self._site.scratch_for(whole_reads(volume), volume.nbytes, "one patch")
            with (
                self._scheduler.granted(self._rank, lambda: volume.nbytes + scratch, SCRATCH) as grant,
                self._site.tally.timing(READING),
            ):
                array = render_into(Workspace(self._scheduler.chunks, tile_bytes), volume)
                with self._scheduler.lock:
                    self._scheduler.budget.give_back(volume.nbytes, SCRATCH)
                    grant.nbytes = scratch
                    return self._held(volume, volume._with_z(array))

        return replaced(sample, cut)

    def _adopt(self, sample: Any, arrays_of: dict[int, np.ndarray]) -> Any:
        loose = sum(loose_bytes(value) for value in leaves(sample) if id(value) not in arrays_of)
        self._scheduler.budget.take(loose, USE)
        self._own.loose_bytes += loose
        if not arrays_of:
            return sample
        return replaced(sample, lambda v: self._held(v, arrays_of[id(v)]) if id(v) in arrays_of else v)

    def _held(self, volume: Volume, array: np.ndarray) -> Volume:
        chunks = self._scheduler.chunks
        self._own.chunks.append(chunk := chunks.adopt(array))
        reader = HeldReader(volume._name, chunks, chunk, volume.dtype)
        return dataclasses.replace(volume, _node=Source(reader, None), _key=None)


def run_calls(code: list[Calls], request: tuple[Any, ...]) -> Any:
    number, index, draw, arrays, kinds, place = request
    sample, laps = code[number].run(index, draw, arrays, kinds, seeded=place != "threads")
    return sample if place == "processes" else replaced(sample, detached), laps  # before the next call can start
