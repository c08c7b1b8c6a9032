"""Keeps a window of batches in the making, and hands them over in order."""

import abc
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from voxfeed.batching.device import Transfer
from voxfeed.batching.ragged import Ragged
from voxfeed.datasets.stage import SeedKey
from voxfeed.errors import MemoryBudgetError, WorkerError
from voxfeed.loading.batch_sampler import BatchIndices, Stream
from voxfeed.loading.scheduler import Scheduler
from voxfeed.loading.tally import Tally

BATCHES = "batches"
MOST_TRIES = 10
_BATCHES_ON_DEVICE = 2  # the others wait in the host's memory
_MOST_SAMPLES_PLANNED = 16384


@dataclass(frozen=True)
class Settings:
    """How samples become a batch."""

    rules: Ragged
    collate_fn: Callable[[Any], Any] | None
    is_batched: bool
    wants_shapes: bool
    skips: bool


def substitute(draw: SeedKey, index: Any, attempt: int, choices: Sequence[Any]) -> Any:
    """Another of the choices, to stand in for one that failed. It follows from the seed, so every run agrees."""
    place = draw.number("substitute", repr(index), attempt) % max(len(choices) - 1, 1)
    return choices[-1] if repr(choices[place]) == repr(index) else choices[place]


def can_skip(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, MemoryBudgetError | WorkerError)


class Job:
    """One batch in the making. Its fields change under the scheduler's lock."""

    def __init__(self, rank: int, plan: BatchIndices) -> None:
        self.rank, self.plan = rank, plan
        self.is_done = False
        self.error: BaseException | None = None
        self.batch: Any = None
        self.shapes: Any = None
        self.nbytes = 0  # counted under BATCHES until it is handed over
        self.skipped: list[tuple[Any, str]] = []
        self.new_groups = 0


class Engine(abc.ABC):
    """`depth` batches are made ahead, and `groups_ahead` more volumes opened. Only the caller's thread calls this."""

    def __init__(
        self, scheduler: Scheduler, tally: Tally, to_device: Transfer, depth: int, groups_ahead: int = 0
    ) -> None:
        self.scheduler, self.tally = scheduler, tally
        self.stream = Stream(iter(()))
        self.jobs: deque[Job] = deque()
        self._to_device, self._depth, self._groups_ahead = to_device, depth, groups_ahead
        self._begun = 0
        self._groups_coming = 0
        scheduler.chunks.counts = tally.chunks

    @abc.abstractmethod
    def _plan(self, rank: int, plan: BatchIndices) -> Job:
        """Makes the job, and may start the work that it shares with others. Called with the lock held."""

    @abc.abstractmethod
    def _begin(self, job: Any) -> None:
        """Starts the job's own work. Called with the lock held."""

    def take(self) -> Job:
        """Waits for the stream's next batch, and stops counting its bytes."""
        scheduler = self.scheduler
        self._top_up()
        job = self.jobs[0]
        scheduler.wait(lambda: job.is_done)
        with scheduler.lock:
            self.jobs.popleft()
            self.stream.undelivered.popleft()
            self._begun -= 1
            self._groups_coming -= job.new_groups
            scheduler.head += 1
            scheduler.budget.give_back(job.nbytes, BATCHES)
            scheduler.announce()
            self.note_peak()
            for following in itertools.islice(self.jobs, _BATCHES_ON_DEVICE):
                self._start_copy(following)
        if scheduler.lanes:
            self._top_up()
        return job

    def note_peak(self) -> None:
        budget = self.scheduler.budget
        if budget.peak > self.tally.peak:
            self.tally.peak, self.tally.peak_by_use = budget.peak, budget.peak_by_use

    def close(self) -> None:
        self.scheduler.close()
        self.note_peak()
        self.jobs.clear()

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        """Called once for each job, without the lock."""
        if error is None:
            try:
                job.batch = self._to_device.pin(job.batch)
            except Exception as failure:
                error = failure
        with self.scheduler.lock:
            job.error, job.is_done = error, True
            if job.rank < self.scheduler.head + _BATCHES_ON_DEVICE:
                self._start_copy(job)
            self.scheduler.announce()

    def _start_copy(self, job: Job) -> None:
        """Called with the lock held, since it only queues the copy of a pinned batch."""
        if job.is_done and job.error is None:
            try:
                job.batch = self._to_device.start(job.batch)
            except Exception as error:
                job.error = error

    def _top_up(self) -> None:
        scheduler, jobs = self.scheduler, self.jobs
        while (len(jobs) < self._depth or self._looks_further()) and (plan := self.stream.at(len(jobs))):
            if jobs and plan.draw.epoch > jobs[0].plan.draw.epoch + 1:
                break
            with scheduler.lock:
                jobs.append(self._plan(scheduler.head + len(jobs), plan))
            self._groups_coming += jobs[-1].new_groups
        with scheduler.lock:
            while self._begun < min(self._depth, len(jobs)):
                self._begin(jobs[self._begun])
                self._begun += 1

    def _looks_further(self) -> bool:
        planned = len(self.jobs) * len(self.jobs[-1].plan.indices)
        return self._groups_coming < self._groups_ahead and planned < _MOST_SAMPLES_PLANNED
