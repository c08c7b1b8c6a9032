"""The pipeline for a voxfeed Dataset: open the volumes, make lazy samples, reserve the batch, and render into it."""

import functools
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voxfeed.batching.collate import Layout
from voxfeed.batching.unstacked import Unstacked
from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.stage import SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.expanding import ExpandingStage, UnbatchStage
from voxfeed.datasets.stages.user_code import Calls
from voxfeed.errors import Cancelled
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.pipelines.base import Job, Pipeline, SkipPolicy, UserCalls, batch_of
from voxfeed.loading.pipelines.blocks import Blocks
from voxfeed.loading.pipelines.runner import CountingRunner, Scope, scratch_for
from voxfeed.loading.report import READING, SCRATCH, Stats
from voxfeed.memory.budget import Reservation
from voxfeed.memory.buffers import capacity
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.warning import once_among
from voxfeed.volume.plan.workspace import Workspace
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.values import check_delivered_labels

_MOST_GROUPS_AHEAD = 16
_MOST_SAMPLES_PLANNED = 16384
_MOST_SAMPLES_AHEAD, _BUDGET_A_SAMPLE_AHEAD = 4096, 256 * KIB  # for large blocks. Their plans are not counted
_SAMPLES_FORETOLD = 512  # to the chunk cache: knowing more would save it few decodes
_QUICK_SECONDS = 0.002  # a sample that is planned in less waits for no disk, so more threads would only take turns
_LEAST_SHARE = MIB  # of a batch that needs no decoding: handing over less costs more than rendering it


class _Group:
    """A run of samples that share work, such as one volume's patches. It is opened once an epoch, ahead of need."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.has_blocks = True  # until its stage gives none
        self.users = 1  # jobs that are yet to render, and 1 while more may come
        self.is_open = False
        self.cut: dict[int, Any] | None = None  # its samples, where only those are kept


class _Job(Job):
    def __init__(self, batch_number: int, plan: BatchIndices, pipeline: "VolumePipeline") -> None:
        super().__init__(batch_number, plan, pipeline.scheduler)
        self.places = SkipPolicy(plan, pipeline.stage, pipeline.config.skips, pipeline.starts)
        self.skipped = self.places.skipped
        self.groups: dict[int, _Group] = {}  # by number
        self.scope = Scope(pipeline.scheduler)  # for what no group shares
        self.samples: list[Any] = []  # lazy
        self.patches: list[int] = []  # for a sample that stands for a block: which of them this is
        self.is_claimed = False  # by a thread that plans it in blocks
        self.planned: Any = None  # then what that gave
        self.failures: dict[int, BaseException] = {}  # by position


class VolumePipeline(Pipeline):
    """`starts` says where each group's samples start. `calls` is the user's code, as `user_calls` has it."""

    def __init__(
        self,
        config: LoaderConfig,
        stats: Stats,
        threads: int,
        starts: np.ndarray | None,
        user_calls: UserCalls | None,
        calls: list[Calls],
    ) -> None:
        # A batch is shared out among the threads, so a few batches keep many of them busy.
        batches = max(config.prefetch_factor, math.ceil(config.prefetch_factor * threads / (config.batch_size or 1)))
        # A thread that calls the user's code mostly waits for it, and must not keep batches from being rendered.
        super().__init__(config, stats, 2 * threads if calls else threads, batches + 1 if threads else 1)
        self.stage: Stage = config.dataset._stage
        self.starts, self.user_calls, self.calls = starts, user_calls, calls
        self.read_by_step: dict[str, int] = {}  # the most bytes that the last call of each lazy function held
        self.scheduler.drop_one = self._drop_latest
        self._without_room: set[int] = set()  # the numbers of batches that are begun, and yet to be reserved

        count = 1 if starts is None else len(starts) - 1
        self._groups_at_once = min(count, count if config.mix == "all" else int(config.mix)) if config.shuffle else 1
        ahead = max(threads + 1, min(self._groups_at_once + 1, _MOST_GROUPS_AHEAD))
        self._groups_ahead = ahead if threads and starts is not None else 0
        self._first_uses: deque[int] = deque()  # for each group that is coming, the number of its first batch
        self._groups: dict[int, _Group] = {}  # those that later jobs may use
        self._draw: SeedKey | None = None  # of those
        self._counting_users = threading.Lock()

        are_windows = _are_windows(self.stage)
        self._may_cut = are_windows and config.has_own_order  # each sample is then used at most once
        # Saying where a window lies is Python alone, which more threads would only take turns at.
        waits = threads > config.num_workers or any(isinstance(stage, CacheStage) for stage in self.stage.walk())
        self._plans_alone = are_windows and not waits
        self._seconds_a_sample = math.inf  # that the latest took to plan
        self._blocks = Blocks(self.scheduler.chunks)
        self._last_claimed = -1  # the batch that was last taken on to be planned
        self._sees_ahead = self._plans_alone and config.has_own_order
        self._samples_ahead = min(config.memory // _BUDGET_A_SAMPLE_AHEAD, _MOST_SAMPLES_AHEAD) * self._sees_ahead

    # One batch

    def _begin(self, job: _Job, when: Any = None) -> None:
        self._without_room.add(job.batch_number)
        super()._begin(job, when=lambda: all(group.is_open for group in job.groups.values()))

    def _make(self, job: _Job) -> None:
        todo = self._take_planned(job)
        while True:
            if todo:
                is_python = self._plans_alone or self._seconds_a_sample < _QUICK_SECONDS
                shares = [todo] if is_python else [[position] for position in todo]
                self.scheduler.share_out(functools.partial(self._make_lazy_samples, job), shares)
            if job.failures:
                raise _named_failure(job, min(job.failures))
            self._render(job)
            if not job.failures:
                return
            # A read has failed. Its stand-in may have another shape, so the batch is laid out and reserved afresh.
            self._without_room.add(job.batch_number)
            todo = sorted(job.failures)
            for position in todo:
                if not job.places.replace(position, job.failures[position]):
                    raise _named_failure(job, position)
            job.failures.clear()
            job.reserved.release()

    def _take_planned(self, job: _Job) -> Sequence[int]:
        """Takes the samples that blocks have, and returns the places of the others."""
        count = len(job.plan.indices)
        if self._plans_alone and job.groups:
            self._plan_ahead(job, _SAMPLES_FORETOLD // count if self._blocks.reads_chunks else 0)
            self.scheduler.wait_until(lambda: job.planned is not None)
        (job.samples, job.patches), job.planned = job.planned or ([None] * count, [0] * count), ()
        return [position for position, sample in enumerate(job.samples) if sample is None]

    def _plan_ahead(self, job: _Job, foretold: int) -> None:
        """Plans the next run of batches that no thread has taken on, if it starts at most so many after this one."""
        if job.is_claimed and (not foretold or self._last_claimed >= job.batch_number + foretold):
            return
        run: list[_Job] = []
        with self._counting_users:
            coming: list[Any] = list(self.jobs)
            self.scheduler.check_open()  # closing empties that list
            for later in itertools.dropwhile(lambda each: each.is_claimed, coming[coming.index(job) :]):
                is_wanted = len(run) * len(job.plan.indices) < self._blocks.size
                is_wanted &= bool(run) or later.batch_number <= job.batch_number + foretold
                is_ready = not run or later.plan.draw == run[0].plan.draw
                is_ready &= all(group.is_open for group in later.groups.values())
                if later.is_claimed or not (is_wanted and is_ready):
                    break
                later.is_claimed, self._last_claimed = True, later.batch_number
                run.append(later)
        if not run:
            return
        groups = {number: group for later in run for number, group in later.groups.items()}
        make = functools.partial(self._make_block, job, run[0].plan.draw, groups)
        planned: Iterable[Any] = itertools.repeat(())
        try:
            planned = self._blocks.plan([later.plan for later in run], run[0].batch_number, make)
        finally:
            for later, its_own in zip(run, planned, strict=False):
                later.planned = its_own
            self.scheduler.notify()
        if self._blocks.reads_chunks and self._sees_ahead:
            self._samples_ahead = max(self._samples_ahead, 2 * _SAMPLES_FORETOLD)

    def _make_block(
        self, job: _Job, draw: SeedKey, groups: dict[int, _Group], number: int, indices: list[int]
    ) -> SampleBlock | None:
        """After a failure each sample meets its error again when it is made alone, and reports it in its turn."""
        group, block = groups[number], None
        if group.has_blocks and not group.cut:
            try:
                block = self.stage.make_block(indices, draw, CountingRunner(self, group.scope, job.scope))
            except Cancelled:
                raise
            except Exception:
                pass
        group.has_blocks = block is not None
        return block

    def _make_lazy_samples(self, job: _Job, shares: Iterable[Sequence[int]]) -> None:
        plan, places = job.plan, job.places
        for share in shares:
            started = time.perf_counter()
            for position in share:
                group = job.groups[plan.groups[position]] if plan.groups and job.groups else None
                runner, job.patches[position] = CountingRunner(self, (group or job).scope, job.scope), 0
                while True:
                    index, draw = places.indices[position], plan.draw_of(position) if plan.repeats else plan.draw
                    try:
                        if places.failed[position]:
                            draw = SeedKey(draw.seed, draw.epoch, draw.number(plan.indices[position]))
                        elif group and group.cut:
                            job.samples[position] = group.cut[index]
                            break
                        job.samples[position] = self.stage.deliver(index, draw, runner)
                        break
                    except (Cancelled, KeyboardInterrupt):
                        raise
                    except BaseException as error:
                        if not places.replace(position, error):
                            job.failures[position] = error
                            break
            if not self.calls:
                self._seconds_a_sample = (time.perf_counter() - started) / len(share)

    def _render(self, job: _Job) -> None:
        scheduler, config, indices = self.scheduler, self.config, job.places.indices
        layout: Unstacked | Layout
        if config.collates_late:
            layout = Unstacked(job.samples, job.patches)
        else:
            layout = Layout(job.samples, indices, config.rules, patches=job.patches)
        nbytes = sum(map(capacity, layout.sizes))
        self.stats.batch_bytes += nbytes
        tile_bytes, extra = scratch_for(scheduler, layout.reads, nbytes, batch_of(indices))
        scheduler.wait_until(lambda: min(self._without_room) == job.batch_number)
        with Reservation(scheduler.budget, SCRATCH) as scratch:
            buffers = scheduler.reserve_batch(job.reserved, layout.sizes, scratch, extra)
            self._without_room.discard(job.batch_number)
            scheduler.notify()
            assembly = layout.bind(buffers)
            count = max(
                1, min(scheduler.threads, len(indices), nbytes if layout.reads.jobs.decodes else nbytes // _LEAST_SHARE)
            )
            shares = [range(len(indices) * n // count, len(indices) * (n + 1) // count) for n in range(count)]
            render = functools.partial(self._render_shares, job, assembly, tile_bytes)
            scheduler.share_out(render, shares, extra)
        if not job.failures:
            job.batch, job.shapes = assembly.batch, assembly.shapes if config.return_shapes else None
            with once_among(self.stage.warned):
                check_delivered_labels(job.samples[0], job.batch)

    def _render_shares(self, job: _Job, assembly: Any, tile_bytes: int, shares: Iterable[range]) -> None:
        """One thread's part of a batch, written straight into its buffers."""
        work = Workspace(self.scheduler.chunks, tile_bytes)
        with self.stats.timing(READING):
            for share in shares:
                job.failures.update(assembly.write(share, work))

    def _let_go(self, job: _Job) -> None:
        self._without_room.discard(job.batch_number)
        groups, job.groups = job.groups, {}
        job.samples.clear()
        job.failures.clear()
        job.scope.release()
        self.scheduler.chunks.done(job.batch_number, self.scheduler.head)
        self._leave(groups.values())

    def _drop_latest(self) -> bool:
        """For a stand-in that needs more room than later batches have left. All else is waiting meanwhile."""
        job = next((job for job in list(self.jobs)[:0:-1] if job.is_done and job.reserved.nbytes), None)
        if not isinstance(job, _Job):
            return False
        job.is_done, job.batch, job.shapes, job.error = False, None, None, None
        job.reserved.release()
        self._begin(job)  # it has left its groups, and so opens its volumes for itself
        return True

    # Groups

    def _looks_further(self) -> bool:
        while self._first_uses and self._first_uses[0] < self.scheduler.head:
            self._first_uses.popleft()
        planned = len(self.jobs) * len(self.jobs[-1].plan.indices)
        return planned < self._samples_ahead or (
            len(self._first_uses) < self._groups_ahead and planned < _MOST_SAMPLES_PLANNED
        )

    def _new_job(self, batch_number: int, plan: BatchIndices) -> Job:
        job = _Job(batch_number, plan, self)
        if plan.draw != self._draw or not plan.number:
            earlier, self._groups, self._draw = self._groups, {}, plan.draw
            self._leave(earlier.values())
            self.scheduler.chunks.decoded_before.clear()
        for number in dict.fromkeys(plan.groups or ()):
            if number not in self._groups:
                self._groups[number] = group = _Group(Scope(self.scheduler))
                self._first_uses.append(batch_number)
                index = plan.indices[plan.groups.index(number)]  # type: ignore[union-attr]
                self.scheduler.submit(batch_number, functools.partial(self._open, group, number, index, plan.draw))
            job.groups[number] = self._groups[number]
        with self._counting_users:
            for group in job.groups.values():
                group.users += 1
        self._leave([self._groups.pop(number) for number in plan.closes if number in self._groups])
        return job

    def _leave(self, groups: Iterable[_Group]) -> None:
        for group in groups:
            with self._counting_users:
                group.users -= 1
                is_last = not group.users
            if is_last:
                group.cut = None
                group.scope.release()

    def _open(self, group: _Group, number: int, index: int, draw: SeedKey) -> None:
        try:
            self.stage.open_group(index, draw, CountingRunner(self, group.scope))
            if self._may_cut and group.scope.nbytes * self._groups_at_once > 0.75 * self.config.memory:
                self._cut(group, number, draw)
        except (Cancelled, KeyboardInterrupt):
            raise
        except BaseException:
            pass  # each of the group's samples meets the error again, and reports it in its turn
        group.is_open = True

    def _cut(self, group: _Group, number: int, draw: SeedKey) -> None:
        """Keeps the group's samples in place of its volumes, if they are smaller."""
        assert self.starts is not None
        indices = range(*self.starts[number : number + 2].tolist())
        kept, before = Scope(self.scheduler), group.scope
        try:
            cut: dict[int, Any] = {}
            for index in indices:
                sample = self.stage.deliver(index, draw, CountingRunner(self, before))
                nbytes = sum(volume.nbytes for volume in volumes_in(sample))
                if not cut and not 0 < nbytes * len(indices) < before.nbytes - before.loose.nbytes:
                    return
                cut[index] = CountingRunner(self, kept).materialised(sample)
            before.loose.transfer(kept.loose, before.loose.nbytes)  # the samples still refer to those arrays
            group.cut, group.scope, kept = cut, kept, before
            self.stats.cut_volumes += 1
        finally:
            kept.release()


def _named_failure(job: _Job, position: int) -> BaseException:
    name_origin(job.failures[position], f"while loading sample {job.places.indices[position]}")
    return job.failures[position]


def _are_windows(stage: Stage) -> bool:
    """Whether its samples are windows of what their group shares, whose size is known before they are made."""
    if isinstance(stage, ExpandingStage):
        return not isinstance(stage, UnbatchStage)
    return not stage.runs_user_code and bool(stage.parents) and all(map(_are_windows, stage.parents))
