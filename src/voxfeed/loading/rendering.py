"""The engine for a voxfeed Dataset: open the volumes, plan the samples, take a slot, render into it.

Planning and rendering each run on several lanes, which take the batch's samples one by one.
"""

import bisect
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed.batching.collate import Layout
from voxfeed.batching.device import Transfer
from voxfeed.batching.unstacked import Unstacked
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.runner import render_into
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.errors import Cancelled
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.loading.engine import BATCHES, MOST_TRIES, Engine, Job, Settings, can_skip
from voxfeed.loading.groups import Group, Groups
from voxfeed.loading.holdings import Holdings
from voxfeed.loading.runner import READING, SCRATCH, CountingRunner, Site
from voxfeed.memory.buffers import capacity
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.workspace import Workspace


class _Job(Job):
    def __init__(self, rank: int, plan: BatchIndices, groups: list[Group]) -> None:
        super().__init__(rank, plan)
        count = len(plan.indices)
        self.groups = groups  # for each sample, or empty
        self.indices = list(plan.indices)
        self.tries = [0] * count
        self.samples: list[Any] = [None] * count
        self.holdings = Holdings()
        self.todo = deque(range(count))
        self.failures: dict[int, BaseException] = {}
        self.lanes = 0
        self.unopened = 0
        self.is_ready = False  # planned, and yet to ask for its slot
        self.assembly: Any = None
        self.tile_bytes = self.scratch = 0


class RenderingEngine(Engine):
    def __init__(
        self, stage: Stage, site: Site, settings: Settings, groups: Groups, to_device: Transfer, depth: int
    ) -> None:
        super().__init__(site.scheduler, site.tally, to_device, depth, groups.ahead)
        self._stage, self._site, self._settings, self._groups = stage, site, settings, groups
        self._without_slot: list[_Job] = []  # in delivery order
        self.scheduler.drop_one = self._drop_latest

    def close(self) -> None:
        self._without_slot.clear()
        for job in list(self.jobs):  # breaks the cycles, so that memory and scratch go without the collector
            assert isinstance(job, _Job)
            for group in list(job.groups):
                group.when_open.clear()
        super().close()

    def _plan(self, rank: int, plan: BatchIndices) -> Job:
        groups, new = self._groups.join(rank, plan)
        job = _Job(rank, plan, groups)
        job.new_groups = new
        return job

    def _begin(self, job: _Job) -> None:
        """Plans the samples that are to do, once their volumes are open."""
        bisect.insort(self._without_slot, job, key=lambda other: other.rank)
        unopened = {group for group in job.groups if not group.is_open}
        job.unopened = len(unopened) + 1
        for group in unopened:
            group.when_open.append(functools.partial(self._count_opened, job))
        self._count_opened(job)

    def _count_opened(self, job: _Job) -> None:
        job.unopened -= 1
        if not job.unopened:
            job.lanes = max(1, min(self.scheduler.lanes, len(job.todo)))
            for _ in range(job.lanes):
                self.scheduler.submit(job.rank, functools.partial(self._plan_samples, job))

    def _drain(self, job: _Job, work: Callable[[int], None]) -> None:
        while True:
            self.scheduler.check_open()
            try:
                position = job.todo.popleft()
            except IndexError:
                return
            try:
                work(position)
            except (Cancelled, KeyboardInterrupt):
                raise
            except BaseException as error:
                job.failures[position] = error

    def _plan_samples(self, job: _Job) -> None:
        self._drain(job, functools.partial(self._plan_sample, job))
        with self.scheduler.lock:
            job.lanes -= 1
            if not job.lanes:
                job.is_ready = True
                self._grant_next()

    def _plan_sample(self, job: _Job, position: int) -> None:
        while True:
            index, draw = job.indices[position], job.plan.draw_of(position)
            group = job.groups[position] if job.groups else None
            if job.tries[position]:
                draw = SeedKey(draw.seed, draw.epoch, draw.number(job.plan.indices[position]))
            try:
                if group is not None and group.cut is not None and not job.tries[position]:
                    job.samples[position] = group.cut[index]
                else:
                    runner = CountingRunner(self._site, job.rank, (group or job).holdings, job.holdings)
                    job.samples[position] = self._stage.make(index, draw, runner)
                return
            except Exception as error:
                if not self._replace(job, position, error):
                    raise

    def _replace(self, job: _Job, position: int, error: BaseException) -> bool:
        """Puts another sample in the place of one that failed, if that is allowed."""
        if not self._settings.skips or not can_skip(error):
            return False
        job.tries[position] += 1
        if job.tries[position] >= MOST_TRIES:
            name_origin(error, f'on_error="skip" gave up after {MOST_TRIES} samples in a row failed')
            return False
        job.skipped.append((job.indices[position], f"{type(error).__name__}: {error}"))
        original, draw = job.plan.indices[position], job.plan.draw_of(position)
        job.indices[position] = self._groups.stand_in(draw, original, job.tries[position], job.plan.stand_ins)
        return True

    def _grant_next(self) -> None:
        """Slots are granted one at a time, in delivery order. Called with the lock held."""
        for job in self._without_slot[:1]:
            if job.is_ready:
                job.is_ready = False
                self.scheduler.submit(job.rank, functools.partial(self._render_first, job))

    def _render_first(self, job: _Job) -> None:
        try:
            try:
                if job.failures:
                    raise self._first_failure(job)
                layout, buffers = self._take_slot(job)
            finally:
                with self.scheduler.lock:
                    self._without_slot = [other for other in self._without_slot if other is not job]
                    self._grant_next()
                    self.scheduler.announce()
            try:
                job.assembly = layout.bind(buffers)
            except Exception:
                with self.scheduler.lock:
                    self.scheduler.budget.give_back(job.scratch, SCRATCH)
                raise
        except (Cancelled, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._conclude(job, error)
            return
        del layout, buffers
        with self.scheduler.lock:
            job.todo.extend(range(len(job.indices)))
            job.lanes = 1
            for _ in range(min(self.scheduler.lanes, len(job.indices)) - 1 if job.nbytes else 0):
                self.scheduler.submit(job.rank, functools.partial(self._render_too, job))
        self._render(job)

    def _take_slot(self, job: _Job) -> tuple[Any, list[np.ndarray]]:
        """Takes the batch's bytes and one lane's scratch at once."""
        scheduler, settings = self.scheduler, self._settings
        stacks = settings.is_batched and settings.collate_fn is None
        layout = Layout(job.samples, job.indices, settings.rules) if stacks else Unstacked(job.samples)
        nbytes = sum(map(capacity, layout.sizes))
        reads = [(volume, volume._node.shape) for volume in volumes_in(job.samples)]
        listed = ", ".join(map(str, job.indices[:8])) + ", ..." * (len(job.indices) > 8)
        job.tile_bytes, job.scratch = self._site.scratch_for(reads, nbytes, f"the batch of sample {listed}")
        with scheduler.lock:
            scheduler.headroom = nbytes
            scheduler.await_room(
                job.rank,
                lambda: nbytes + job.scratch,
                reuses=lambda: scheduler.buffers.has_spares_for(layout.sizes),
                in_turn=lambda: self._without_slot[:1] == [job],  # an earlier batch may come back meanwhile
            )
            buffers = scheduler.buffers.lend(layout.sizes, BATCHES)
            job.nbytes = nbytes
            scheduler.budget.take(job.scratch, SCRATCH)
        return layout, buffers

    def _render_too(self, job: _Job) -> None:
        with self.scheduler.lock:
            if not (job.assembly and job.todo and self.scheduler.has_room(job.rank, job.scratch)):
                return
            self.scheduler.budget.take(job.scratch, SCRATCH)
            job.lanes += 1
        self._render(job)

    def _render(self, job: _Job) -> None:
        render = functools.partial(render_into, Workspace(self.scheduler.chunks, job.tile_bytes))
        with self.tally.timing(READING):
            self._drain(job, functools.partial(job.assembly.write, render=render))
        del render
        with self.scheduler.lock:
            self.scheduler.budget.give_back(job.scratch, SCRATCH)
            job.lanes -= 1
            if job.lanes:
                return
            assembly, job.assembly = job.assembly, None
        if not job.failures:
            job.batch, job.shapes = assembly.batch, assembly.shapes if self._settings.wants_shapes else None
            self._conclude(job, None)
            return
        del assembly
        self._render_again(job)

    def _render_again(self, job: _Job) -> None:
        """After a read has failed. A stand-in may have another shape, so the batch is laid out afresh."""
        for position in sorted(job.failures):
            if self._replace(job, position, job.failures[position]):
                del job.failures[position]
                job.todo.append(position)
        with self.scheduler.lock:
            self._begin_again(job)

    def _drop_latest(self) -> bool:
        """For a stand-in that needs more room than later batches have left. Called with the lock held."""
        job = next((job for job in list(self.jobs)[:0:-1] if job.is_done and job.nbytes), None)
        if not isinstance(job, _Job):
            return False
        job.is_done, job.batch, job.shapes, job.error = False, None, None, None
        job.samples = [None] * len(job.indices)
        job.todo.extend(range(len(job.indices)))
        self._begin_again(job)  # it has left its groups, and so opens its volumes for itself
        return True

    def _begin_again(self, job: _Job) -> None:
        self.scheduler.budget.give_back(job.nbytes, BATCHES)
        job.nbytes = 0
        self._begin(job)

    def _first_failure(self, job: _Job) -> BaseException:
        position = min(job.failures)
        name_origin(job.failures[position], f"while loading sample {job.indices[position]}")
        return job.failures[position]

    def _conclude(self, job: _Job, error: BaseException | None) -> None:
        job.samples.clear()
        job.failures.clear()
        job.holdings.release(self.scheduler)
        self._groups.leave(job.groups)
        self._finish(job, error)
