"""The runner that stages get inside a loader: everything that they hold or allocate is counted."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from voxfeed.batching.reads import Reads
from voxfeed.datasets.opening import kinds_of
from voxfeed.datasets.runner import Runner, array_behind, detached, render_into, whole_reads
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages.user_code import Calls
from voxfeed.formats.array import ArrayReader, is_tensor
from voxfeed.io.chunks import Chunk, ChunkCache
from voxfeed.loading.pipelines.base import over_budget
from voxfeed.loading.report import READING, SCRATCH, USER_CODE
from voxfeed.loading.scheduler import Scheduler
from voxfeed.memory.budget import Reservation
from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.sizes import KIB, format_size
from voxfeed.util.once import Once
from voxfeed.util.tree import leaves, replaced
from voxfeed.util.windows import Shape, Window, size_of, whole
from voxfeed.volume.plan.execute import fill, working_bytes
from voxfeed.volume.plan.measurement import is_measured, measure
from voxfeed.volume.plan.sources import HeldReader, Source
from voxfeed.volume.plan.steps import from_source
from voxfeed.volume.plan.workspace import LARGEST_TILE, Workspace
from voxfeed.volume.room import reading_in
from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume, counted_reads

if TYPE_CHECKING:
    from voxfeed.loading.pipelines.volumes import VolumePipeline

T = TypeVar("T")
_WORTH_SPILLING = 16 * KIB


def scratch_for(
    scheduler: Scheduler, reads: list[tuple[Volume, Shape]] | Reads, nbytes: int, what: str
) -> tuple[int, int]:
    """The tile size and scratch with which to read beside `nbytes`. Refuses what the budget could never hold."""
    limit, chunks = scheduler.budget.limit, scheduler.chunks

    def needs(sized: list[tuple[Volume, Shape]]) -> list[int]:
        return [working_bytes(volume._plan, size, tile_bytes, chunks) for volume, size in sized]

    for share in (16, 256):
        tile_bytes = min(max((limit - nbytes) // share, 4 * KIB), LARGEST_TILE)
        scratch = reads.scratch(tile_bytes, chunks) if isinstance(reads, Reads) else max(needs(reads), default=0)
        if nbytes + scratch <= limit:
            return tile_bytes, scratch
    sized = whole_reads(reads.volumes) if isinstance(reads, Reads) else reads
    reading = f" and {format_size(scratch)} to read {sized[np.argmax(needs(sized))][0]._name}" if scratch else ""
    raise over_budget(f"{what} ({format_size(nbytes)}){reading}" if nbytes else reading[5:], nbytes + scratch, limit)


def renderer(scheduler: Scheduler, tile_bytes: int) -> Callable[..., np.ndarray]:
    """One thread's `render(volume, out=None)`."""
    return functools.partial(render_into, Workspace(scheduler.chunks, tile_bytes))


class Scope:
    """What a group, or a batch's samples that stand alone, share and hold until they are rendered."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.shared = Once()
        self.chunks: list[Chunk] = []  # which can be spilled
        self.loose = Reservation(scheduler.budget, USER_CODE)  # for arrays that cannot
        self._cache = scheduler.chunks

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in set(self.chunks)) + self.loose.nbytes

    def release(self) -> None:
        self.shared.clear()
        while self.chunks:
            self._cache.let_go(self.chunks.pop())
        self.loose.release()


class CountingRunner(Runner):
    """Works for one sample, in a task. What is shared goes to `group`, and the rest to the sample's `own`."""

    def __init__(self, pipeline: "VolumePipeline", group: Scope, own: Scope | None = None) -> None:
        self._pipeline, self._scheduler, self._stats = pipeline, pipeline.scheduler, pipeline.stats
        self._group, self._own = group, own or group

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._group.shared.get(key, lambda: self._for_the_group(make))

    def once_a_pass(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._pipeline.of_pass.get(key, lambda: self._for_the_group(make))

    def once_a_sending(self, key: Hashable, make: Callable[[], T]) -> T:
        assert self._pipeline.user_calls is not None
        return self._pipeline.user_calls.of_sending.get(key, lambda: self._for_the_group(make))

    def _for_the_group(self, make: Callable[[], T]) -> T:
        own, self._own = self._own, self._group
        try:
            return make()
        finally:
            self._own = own

    @contextlib.contextmanager
    def apart(self) -> Iterator[Runner]:
        scope = Scope(self._scheduler)
        try:
            yield CountingRunner(self._pipeline, scope)
        finally:
            scope.release()

    def keep_open(self, sample: Any) -> None:
        """Maps raw files, decodes those that must be decoded whole, and computes statistics, once for all windows."""
        for volume in volumes_in(sample):
            for source in volume._plan.sources():
                if source.grain == source.shape:
                    self._own.chunks.append(self._decoded(source))
                elif layout := source.layout:
                    self._scheduler.chunks.map(source.kept_as, layout)
            if not is_measured(volume._plan):
                with self.workspace([(volume, (1, 1, 1, 1))]) as work, self._stats.timing(READING):
                    measure(volume._plan, work)
            self._scheduler.check_open()

    def _decoded(self, source: Source) -> Chunk:
        scheduler, unit = self._scheduler, whole(source.shape)
        key, need = source.unit_key(unit), source.decode_bytes
        if chunk := scheduler.chunks.hold_if_present(key):
            return chunk
        if need > scheduler.budget.limit:
            raise over_budget(f"what decoding {source.reader.name} takes", need, scheduler.budget.limit)
        with scheduler.reserve(need, SCRATCH) as reserved, self._stats.timing(READING):
            return scheduler.chunks.hold(key, source, unit, reserved)

    @contextlib.contextmanager
    def workspace(self, reads: list[tuple[Volume, Shape]], nbytes: int = 0) -> Iterator[Workspace]:
        tile_bytes, scratch = scratch_for(self._scheduler, reads, nbytes, "the input of a step")
        with self._scheduler.reserve(nbytes + scratch, SCRATCH):
            yield Workspace(self._scheduler.chunks, tile_bytes)

    def in_caller(self, step: str, function: Callable[[], T]) -> T:
        def timed() -> T:
            with self._stats.timing(step):
                return function()

        return self._scheduler.in_main_thread(timed)

    @contextlib.contextmanager
    def reading(self, step: str) -> Iterator[Callable[[Any], Any]]:
        """The first read makes room for as much as the last call took, so that a call seldom waits while it holds."""
        scheduler, peaks, peak = self._scheduler, self._pipeline.read_by_step, 0
        arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

        def read(volume: Volume, window: Window, out: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
            nonlocal peak
            size = size_of(window)
            held = sum(array.nbytes for array in arrays.values()) + math.prod(size) * dtype.itemsize * (out is None)
            tile_bytes, scratch = scratch_for(scheduler, [(volume, size)], held, f"what {step} reads")
            if (peak := max(peak, held + scratch)) > reserved.nbytes:
                more = max(peak, peaks.get(step, 0)) - reserved.nbytes
                scheduler.reserve(more, USER_CODE).transfer(reserved, more)
            if out is None:
                out = np.empty(size, dtype)
                arrays[id(out)] = out
            if out.size:
                fill(volume._plan, window, out, Workspace(scheduler.chunks, tile_bytes))
            return out

        outer = counted_reads.set(read)
        try:
            with (
                Reservation(scheduler.budget, USER_CODE) as reserved,
                self._stats.timing(step),
                reading_in(self.workspace),
            ):
                yield lambda value: self._adopt(value, reserved)[0]
        finally:
            counted_reads.reset(outer)
            peaks[step] = peak

    def call(self, calls: Calls, index: int, draw: SeedKey, given: Any) -> Any:
        scheduler, user_calls, step = self._scheduler, self._pipeline.user_calls, repr(calls)
        assert user_calls is not None
        reads = whole_reads(given)
        given_bytes = sum(volume.nbytes for volume, _ in reads)
        self._stats.add_whole_read(step, given_bytes)
        tile_bytes, scratch = scratch_for(scheduler, reads, given_bytes, f"the input of {step}")
        with user_calls.reserve(scheduler, step, given_bytes, scratch) as reserved:
            with self._stats.timing(READING):
                arrays = rendered(given, renderer(scheduler, tile_bytes))
            request = (self._pipeline.calls.index(calls), index, draw, arrays, kinds_of(given))
            (sample, laps), growth = user_calls.run(
                scheduler,
                run_calls,
                lambda place: (*request, place),
                step=step,
                label=f"item {index}",
                allocate=lambda sizes: [fresh_bytes(size) for size in sizes],
            )
            del arrays
            self._stats.add_laps(step, laps)
            sample, nbytes = self._adopt(sample, reserved)
            user_calls.record(step, nbytes + (growth or 0))
        return sample

    def own(self, sample: T) -> T:
        return self._adopt(sample, Reservation(self._scheduler.budget, USER_CODE))[0]

    def set_aside(self, samples: T) -> T:
        own = self._own

        def park(value: Any) -> Any:
            array = _plain_array(value)
            if array is None or not _WORTH_SPILLING <= array.nbytes <= own.loose.nbytes:
                return value
            chunk = self._scheduler.chunks.adopt(np.ascontiguousarray(array).reshape(1, 1, 1, -1), own.loose)
            own.chunks.append(chunk)
            return _Parked(chunk, array.shape, array.dtype, array is not value)

        return replaced(samples, park)

    def taken_up(self, sample: T) -> T:
        scheduler = self._scheduler
        nbytes = sum(value.chunk.nbytes for value in leaves(sample) if isinstance(value, _Parked))
        if not nbytes:
            return sample
        scheduler.reserve(min(nbytes, scheduler.budget.limit), USER_CODE).transfer(self._own.loose, nbytes)
        return replaced(sample, lambda value: value.read(scheduler.chunks) if isinstance(value, _Parked) else value)

    def materialised(self, sample: T) -> T:
        """The sample with its volumes rendered and held, so that what they were cut from can go."""
        scheduler = self._scheduler

        def cut(volume: Any) -> Any:
            if not isinstance(volume, Volume):
                return volume
            tile_bytes, scratch = scratch_for(scheduler, whole_reads(volume), volume.nbytes, "one patch")
            with scheduler.reserve(volume.nbytes + scratch, SCRATCH) as reserved, self._stats.timing(READING):
                return self._held(volume, volume._with_z(renderer(scheduler, tile_bytes)(volume)), reserved)

        return replaced(sample, cut)

    def _adopt(self, sample: Any, paid: Reservation) -> tuple[Any, int]:
        """The sample with its arrays counted, out of `paid` as far as that goes, and their size."""
        arrays = {}  # (C, Z, Y, X), by the id of each volume that is just an array
        for volume in volumes_in(sample):
            if reader := array_behind(volume):
                stored = reader.as_stored()
                arrays[id(volume)] = volume._with_z(volume.read()) if stored is None else stored
        loose = sum(_loose_bytes(value) for value in leaves(sample) if id(value) not in arrays)
        paid.transfer(self._own.loose, loose)
        if arrays:
            sample = replaced(sample, lambda v: self._held(v, arrays[id(v)], paid) if id(v) in arrays else v)
        return sample, loose + sum(array.nbytes for array in arrays.values())

    def _held(self, volume: Volume, array: np.ndarray, paid: Reservation) -> Volume:
        chunks = self._scheduler.chunks
        self._own.chunks.append(chunk := chunks.adopt(array, paid))
        reader = HeldReader(volume._name, chunks, chunk, volume.dtype)
        return volume._but(plan=from_source(Source(reader, None)), key=None)


def run_calls(code: list[Calls], request: tuple[Any, ...]) -> Any:
    number, index, draw, arrays, kinds, place = request
    sample, laps = code[number].run(index, draw, arrays, kinds, seeded=place != "threads")
    return sample if place == "processes" else replaced(sample, detached), laps  # before the next call can start


@dataclasses.dataclass(frozen=True)
class _Parked:
    """A plain array or tensor that waits in the chunk cache."""

    chunk: Chunk
    shape: Shape
    dtype: np.dtype
    is_tensor: bool

    def read(self, chunks: ChunkCache) -> Any:
        array = np.empty(self.shape, self.dtype)
        chunks.read(self.chunk, whole(self.chunk.shape), array.reshape(self.chunk.shape))
        return torch.from_numpy(array) if self.is_tensor else array


def _plain_array(value: Any) -> np.ndarray | None:
    """The value's memory, if its numbers are all there is to it."""
    if type(value) is torch.Tensor and not vars(value):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # on a device, in a graph, sparse, or of a dtype that NumPy lacks
            return None
    return value if type(value) is np.ndarray and value.dtype.kind in "biufc" else None


def _loose_bytes(value: Any) -> int:
    if isinstance(value, Volume):
        arrays = [source for source in value._plan.sources() if isinstance(source.reader, ArrayReader)]
        return sum(math.prod(source.shape) * source.dtype.itemsize for source in arrays)
    if isinstance(value, bytes | bytearray):
        return len(value)
    return value.nbytes if isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_sparse) else 0
