"""The engine for a torch Dataset: one call of the user's code makes and collates a whole batch."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import default_convert

from voxfeed.batching.collate import collate
from voxfeed.batching.device import Transfer
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.seeding import generator_states, own_generators, seed_generators, seed_globals
from voxfeed.datasets.stages.user_code import name_of
from voxfeed.errors import Cancelled
from voxfeed.formats.array import is_tensor
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.loading.engine import BATCHES, MOST_TRIES, Engine, Job, Settings, can_skip, substitute
from voxfeed.loading.hosting import USE, ScheduledCalls
from voxfeed.loading.runner import over_budget
from voxfeed.loading.scheduler import Grant, Scheduler
from voxfeed.loading.tally import Tally
from voxfeed.memory.buffers import capacity, fresh_bytes
from voxfeed.memory.sizes import MIB
from voxfeed.util.tree import leaves

# A larger spare would lie idle while the next batch is made in a worker, to save a few percent of its time.
_LARGEST_REUSED = 32 * MIB

Fetched = tuple[Any, Any, list[tuple[Any, str]]]  # the batch, its shapes, and the samples skipped with why


@dataclass
class Fetcher:
    """The user's dataset and how to collate it. It travels to the workers."""

    dataset: Any
    settings: Settings
    batch_size: int = 1
    drop_last: bool = False
    _generators: dict[int, list[Any]] = field(default_factory=dict)  # by process: those to seed for each sample
    _left_alone: list[Any] = field(default_factory=list)  # those that worker_init_fn has seeded
    _iterator: Iterator[Any] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": {}, "_left_alone": [], "_iterator": None}

    def initialize(self, worker_init_fn: Callable[[int], object], worker: int) -> None:
        """If that seeds anything, the global generators and those that it seeds run on from there, as under torch."""
        code = [self.dataset, self.settings.collate_fn]
        before = generator_states(code)
        worker_init_fn(worker)
        self._left_alone = [each for each, state in generator_states(code).items() if before.get(each) != state]

    def _seed(self, number: int, place: str, *, own_too: bool = True) -> None:
        """Threads share the generators, and the caller's are put back after each call."""
        if place == "threads":
            return
        left_alone = self._left_alone if place == "processes" else []
        if own_too and os.getpid() not in self._generators:
            found = own_generators([self.dataset, self.settings.collate_fn])
            self._generators[os.getpid()] = [generator for generator in found if generator not in left_alone]
        (seed_generators if left_alone else seed_globals)(number, self._generators[os.getpid()] if own_too else ())

    def fetch(self, plan: BatchIndices, place: str) -> Fetched:
        indices, skipped = list(plan.indices), list[tuple[Any, str]]()
        if self.settings.is_batched and getattr(self.dataset, "__getitems__", None):
            try:
                self._seed(plan.draw_of(0).number(repr(indices)), place)
                return *self._collated(self.dataset.__getitems__(indices), indices), skipped
            except Exception as error:
                if not (self.settings.skips and can_skip(error)):
                    name_origin(error, f"while loading samples {indices}")
                    raise
        samples = []
        for position, original in enumerate(plan.indices):
            draw = plan.draw_of(position)
            for tries in itertools.count(1):
                index = indices[position]
                self._seed(draw.number(original, tries), place)
                try:
                    samples.append(self.dataset[index])
                    break
                except Exception as error:
                    if not (self.settings.skips and can_skip(error)) or tries == MOST_TRIES:
                        gave_up = f'; on_error="skip" gave up after {tries} samples in a row failed' * (tries > 1)
                        name_origin(error, f"in {name_of(self.dataset)}, while loading sample {index}{gave_up}")
                        raise
                    skipped.append((index, f"{type(error).__name__}: {error}"))
                    indices[position] = substitute(draw, original, tries, plan.stand_ins or range(len(self.dataset)))
        return *self._collated(samples, indices), skipped

    def fetch_next(self, plan: BatchIndices, place: str) -> Fetched | None:
        """An iterable dataset's next batch, or None at its end. The plan holds the worker and its turn."""
        worker, turn = plan.indices
        if worker and place != "processes":
            return None  # outside processes there is one iterator
        self._seed(plan.draw.number(worker, turn), place, own_too=False)  # workers may share a shuffle on purpose
        try:
            if not turn:
                self._iterator = iter(self.dataset)
            samples = list(itertools.islice(self._iterator or (), self.batch_size))
        except Exception as error:
            name_origin(error, f"in {name_of(self.dataset)}, for batch {turn} of worker {worker}")
            raise
        if len(samples) < self.batch_size:
            self._iterator = None
            if not samples or self.drop_last:
                return None
        first = turn * self.batch_size
        return *self._collated(samples, range(first, first + len(samples))), []

    def _collated(self, samples: Any, indices: Any) -> tuple[Any, Any]:
        settings = self.settings
        if not settings.is_batched:
            return (settings.collate_fn or default_convert)(samples[0]), None
        if settings.collate_fn is not None:
            return settings.collate_fn(samples), None
        return collate(samples, indices, settings.rules, shapes=settings.wants_shapes)


def fetch(fetcher: Fetcher, request: tuple[BatchIndices, str]) -> Fetched:
    return fetcher.fetch(*request)


def fetch_next(fetcher: Fetcher, request: tuple[BatchIndices, str]) -> Fetched | None:
    return fetcher.fetch_next(*request)


class FetchingEngine(Engine):
    def __init__(
        self, scheduler: Scheduler, tally: Tally, to_device: Transfer, depth: int, host: ScheduledCalls, step: str
    ) -> None:
        super().__init__(scheduler, tally, to_device, depth)
        self._host, self._step = host, step

    def _plan(self, rank: int, plan: BatchIndices) -> Job:
        return Job(rank, plan)

    def _begin(self, job: Job) -> None:
        self.scheduler.submit(job.rank, functools.partial(self._run, job))

    def _call(self, job: Job, run: Callable[..., tuple[Any, int | None]]) -> tuple[Any, int | None]:
        plan = job.plan
        label = f"sample {', '.join(map(str, plan.indices))}"
        return run(fetch, label=label, samples=len(plan.indices), worker=self._worker_for(job))

    def _worker_for(self, job: Job) -> int | None:
        """None for whichever is free."""
        return None

    def _run(self, job: Job) -> None:
        need, at_once = (
            functools.partial(ask, self._step) for ask in (self._host.expected_bytes, self._host.calls_at_once)
        )
        try:
            with self.scheduler.granted(job.rank, need, USE, at_once) as grant:
                self._fetch(job, grant)
        except (Cancelled, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._finish(job, error)
        else:
            self._finish(job)

    def _fetch(self, job: Job, grant: Grant) -> None:
        scheduler, host, budget = self.scheduler, self._host, self.scheduler.budget

        def trade(nbytes: int) -> None:
            """Passes bytes from the call's grant to its batch. Called with the lock held."""
            if nbytes > budget.limit:
                listed = ", ".join(map(str, job.plan.indices[:8]))
                raise over_budget(f"the batch of sample {listed}", nbytes, budget.limit)
            budget.give_back(grant.nbytes, USE)
            budget.give_back(job.nbytes, BATCHES)  # of a try in workers that were given up
            grant.nbytes = 0
            job.nbytes = scheduler.headroom = nbytes

        def allocate(sizes: list[int]) -> list[np.ndarray]:
            with scheduler.lock:
                trade(sum(map(capacity, sizes)))
                if job.nbytes < _LARGEST_REUSED:
                    return scheduler.buffers.lend(sizes, BATCHES)
                budget.take(job.nbytes, BATCHES)
            return [fresh_bytes(size) for size in sizes]

        def run(function: Callable[..., Any], **where: Any) -> tuple[Any, int | None]:
            return host.run(
                scheduler,
                job.rank,
                function,
                lambda place: (job.plan, place),
                step=self._step,
                allocate=allocate,
                **where,
            )

        fetched, growth = self._call(job, run)
        job.batch, job.shapes, job.skipped = fetched or (END, None, [])
        with scheduler.lock:
            if growth is None:
                trade(sum(v.nbytes for v in leaves(job.batch) if isinstance(v, np.ndarray) or _is_dense(v)))
                budget.take(job.nbytes, BATCHES)
            host.record(self._step, job.nbytes + (job.nbytes if growth is None else growth))


END = object()  # in place of a batch, from a worker whose iterator has ended


def _is_dense(value: Any) -> bool:
    return is_tensor(value) and not value.is_sparse


class TurnTakingEngine(FetchingEngine):
    """Workers take turns, as in torch, for code whose results depend on which worker runs it and in what order."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._latest: dict[int | None, Job] = {}

    def _worker_for(self, job: Job) -> int | None:
        return job.plan.number % self._host.executor.count

    def _begin(self, job: Job) -> None:
        worker = self._worker_for(job)
        earlier, self._latest[worker] = self._latest.get(worker), job
        self.scheduler.submit(job.rank, functools.partial(self._run_after, earlier, job))

    def _run_after(self, earlier: Job | None, job: Job) -> None:
        with self.scheduler.lock:
            self.scheduler.block_until(lambda: earlier is None or earlier.is_done)
        self._run(job)


class IteratingEngine(TurnTakingEngine):
    """For an iterable dataset, of which each worker has its own iterator."""

    def __init__(self, batch_size: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch_size = batch_size

    def _worker_for(self, job: Job) -> int | None:
        return job.plan.indices[0]

    def _call(self, job: Job, run: Callable[..., tuple[Any, int | None]]) -> tuple[Any, int | None]:
        worker, turn = job.plan.indices
        label = f"batch {turn} of worker {worker}"
        return run(fetch_next, label=label, worker=worker, samples=self._batch_size, replaceable=False)
