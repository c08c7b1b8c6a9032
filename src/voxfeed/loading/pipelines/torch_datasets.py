"""The pipelines for torch's map-style and iterable Datasets: one call of the user's code makes a whole batch."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import default_convert

from voxfeed.batching.collate import collate
from voxfeed.batching.ragged import Ragged
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.seeding import generator_states, own_generators, seed_generators, seed_globals
from voxfeed.datasets.stages.user_code import name_of
from voxfeed.formats.array import is_tensor
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.pipelines.base import Job, Pipeline, SkipPolicy, UserCalls, batch_of, over_budget
from voxfeed.loading.report import Stats
from voxfeed.memory.buffers import capacity, fresh_bytes
from voxfeed.memory.sizes import MIB
from voxfeed.util.tree import leaves

# A larger spare would lie idle while the next batch is made in a worker, to save a few percent of its time.
_LARGEST_REUSED = 32 * MIB

END = object()  # in place of a batch, from a worker whose iterator has ended
Fetched = tuple[Any, Any, list[tuple[Any, str]]]  # the batch, its shapes, and the samples skipped with why


@dataclass
class Fetcher:
    """The user's dataset and how to collate it. It travels to the workers."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    rules: Ragged
    return_shapes: bool
    skips: bool
    is_batched: bool
    batch_size: int
    drop_last: bool
    _generators: dict[int, list[Any]] = field(default_factory=dict)  # by process: those to seed for each sample
    _left_alone: list[Any] = field(default_factory=list)  # those that worker_init_fn has seeded
    _iterator: Iterator[Any] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, config: LoaderConfig) -> "Fetcher":
        collating = config.collate_fn, config.rules, config.return_shapes
        return cls(
            config.dataset, *collating, config.skips, config.is_batched, config.batch_size or 1, config.drop_last
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": {}, "_left_alone": [], "_iterator": None}

    def initialize(self, worker_init_fn: Callable[[int], object], worker: int) -> None:
        """If that seeds anything, the global generators and those that it seeds run on from there, as under torch."""
        code = [self.dataset, self.collate_fn]
        before = generator_states(code)
        worker_init_fn(worker)
        self._left_alone = [each for each, state in generator_states(code).items() if before.get(each) != state]

    def _seed(self, number: int, place: str, *, own_too: bool = True) -> None:
        """Threads share the generators, and the caller's are put back after each call."""
        if place == "threads":
            return
        left_alone = self._left_alone if place == "processes" else []
        if own_too and os.getpid() not in self._generators:
            found = own_generators([self.dataset, self.collate_fn])
            self._generators[os.getpid()] = [generator for generator in found if generator not in left_alone]
        (seed_generators if left_alone else seed_globals)(number, self._generators[os.getpid()] if own_too else ())

    def fetch(self, plan: BatchIndices, place: str) -> Fetched:
        places = SkipPolicy(plan, self.dataset, self.skips)
        indices = places.indices
        if self.is_batched and getattr(self.dataset, "__getitems__", None):
            try:
                self._seed(plan.draw_of(0).number(repr(indices)), place)
                return *self._collated(self.dataset.__getitems__(indices), indices), []
            except Exception as error:
                if not places.allows(error):
                    name_origin(error, f"while loading samples {indices}")
                    raise
        samples: list[Any] = []
        while (position := len(samples)) < len(indices):
            self._seed(plan.draw_of(position).number(plan.indices[position], places.failed[position] + 1), place)
            try:
                samples.append(self.dataset[indices[position]])
            except Exception as error:
                if not places.replace(position, error):
                    name_origin(error, f"in {name_of(self.dataset)}, while loading sample {indices[position]}")
                    raise
        return *self._collated(samples, indices), places.skipped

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
        if not self.is_batched:
            return (self.collate_fn or default_convert)(samples[0]), None
        if self.collate_fn is not None:
            return self.collate_fn(samples), None
        return collate(samples, indices, self.rules, shapes=self.return_shapes)


def fetch(fetcher: Fetcher, request: tuple[BatchIndices, str]) -> Fetched:
    return fetcher.fetch(*request)


def fetch_next(fetcher: Fetcher, request: tuple[BatchIndices, str]) -> Fetched | None:
    return fetcher.fetch_next(*request)


class MapStylePipeline(Pipeline):
    """With `takes_turns`, workers do so as in torch, for code whose results depend on who runs it and in what order."""

    def __init__(self, config: LoaderConfig, stats: Stats, user_calls: UserCalls, *, takes_turns: bool = False) -> None:
        super().__init__(config, stats, config.num_workers, max(1, config.prefetch_factor * config.num_workers))
        self._user_calls, self._takes_turns = user_calls, takes_turns
        self._step = f"Dataset({name_of(config.dataset)})"
        self._latest: dict[int, Job] = {}  # by worker

    def _worker_for(self, plan: BatchIndices) -> int | None:
        """None for whichever is free."""
        return plan.number % self.config.num_workers if self._takes_turns else None

    def _call_for(self, plan: BatchIndices) -> tuple[Callable[..., Fetched | None], dict[str, Any]]:
        """What a worker runs, and what its pool is told of that."""
        return fetch, {"label": f"sample {', '.join(map(str, plan.indices))}", "samples": len(plan.indices)}

    def _begin(self, job: Job, when: Any = None) -> None:
        earlier = None
        if (worker := self._worker_for(job.plan)) is not None:
            earlier, self._latest[worker] = self._latest.get(worker), job
        super()._begin(job, when=lambda: earlier is None or earlier.is_done)

    def _make(self, job: Job) -> None:
        scheduler, plan = self.scheduler, job.plan

        def count_as_batch(nbytes: int) -> None:
            if nbytes > self.config.memory:
                raise over_budget(batch_of(plan.indices), nbytes, self.config.memory)
            call.transfer(job.reserved, call.nbytes)
            scheduler.headroom = nbytes

        def allocate(sizes: list[int]) -> list[np.ndarray]:
            count_as_batch(nbytes := sum(map(capacity, sizes)))
            if nbytes < _LARGEST_REUSED:
                return scheduler.buffers.lend(sizes, job.reserved)
            job.reserved.resize(nbytes)
            return [fresh_bytes(size) for size in sizes]

        function, about = self._call_for(plan)
        about |= {"step": self._step, "worker": self._worker_for(plan), "allocate": allocate}
        with self._user_calls.reserve(scheduler, self._step) as call:
            fetched, growth = self._user_calls.run(scheduler, function, lambda place: (plan, place), **about)
            job.batch, job.shapes, job.skipped = fetched or (END, None, [])
            if growth is None:  # it was made in this process, so nothing was allocated for it
                growth = sum(value.nbytes for value in leaves(job.batch) if _is_dense(value))
                count_as_batch(growth)
                job.reserved.resize(growth)
            self._user_calls.record(self._step, job.reserved.nbytes + growth)


class IterablePipeline(MapStylePipeline):
    """Each worker has its own iterator. In place of indices, a plan holds a worker and its turn."""

    def _worker_for(self, plan: BatchIndices) -> int | None:
        return plan.indices[0]

    def _call_for(self, plan: BatchIndices) -> tuple[Callable[..., Fetched | None], dict[str, Any]]:
        label = f"batch {plan.indices[1]} of worker {plan.indices[0]}"
        return fetch_next, {"label": label, "samples": self.config.batch_size or 1, "replaceable": False}


def _is_dense(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_sparse)
