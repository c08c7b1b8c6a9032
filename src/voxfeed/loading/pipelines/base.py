"""What all pipelines share: the window of batches in the making, the skip policy, and calls of the user's code."""

import abc
import bisect
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from voxfeed.batching.device import Transfer
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.stage import SeedKey
from voxfeed.errors import Cancelled, MemoryBudgetError, WorkerError
from voxfeed.loading.batch_sampler import BatchIndices, Stream
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.report import BATCHES, USER_CODE, Stats
from voxfeed.loading.scheduler import Scheduler
from voxfeed.memory.budget import Reservation
from voxfeed.memory.sizes import MIB, format_size
from voxfeed.util.once import Once
from voxfeed.workers import UserCodeExecutor

_BATCHES_ON_DEVICE = 2  # the others wait in the host's memory
_MOST_TRIES = 10
_FIRST_GUESS = 512 * MIB  # for a call of the user's code


class Job:
    """One batch in the making. Its number counts all of a pipeline's batches, and so runs on across epochs."""

    def __init__(self, batch_number: int, plan: BatchIndices, scheduler: Scheduler) -> None:
        self.batch_number, self.plan = batch_number, plan
        self.reserved = Reservation(scheduler.budget, BATCHES)  # until it is handed over
        self.is_done = False
        self.error: BaseException | None = None
        self.batch: Any = None
        self.shapes: Any = None
        self.skipped: list[tuple[Any, str]] = []  # samples, with why


class Pipeline(abc.ABC):
    """Makes `depth` batches of its `stream` ahead, and hands them over in order. A subclass says how one is made."""

    def __init__(self, config: LoaderConfig, stats: Stats, threads: int, depth: int) -> None:
        self.config, self.stats = config, stats
        self.scheduler = Scheduler(config.memory, threads)
        self.scheduler.chunks.counts, self.scheduler.chunks.counts_requests = stats.chunks, True
        self.stream = Stream(iter(()))
        self.jobs: deque[Job] = deque()  # in delivery order
        self.of_pass = Once()  # what all samples of a pass share
        # The user's collate_fn gets its samples on the CPU, and the iterator moves its result.
        self._to_device = Transfer() if config.collates_late else Transfer(config.device, config.pin_memory)
        self._depth, self._begun = depth, 0
        self._handing_over = threading.Lock()

    @abc.abstractmethod
    def _make(self, job: Any) -> None:
        """Fills in the job's batch, or raises what stands in its place. It runs as a task of the scheduler."""

    def _new_job(self, batch_number: int, plan: BatchIndices) -> Job:
        """May start the work that the batch shares with others."""
        return Job(batch_number, plan, self.scheduler)

    def _begin(self, job: Any, when: Callable[[], bool] | None = None) -> None:
        self.scheduler.submit(job.batch_number, functools.partial(self._run, job), when)

    def _looks_further(self) -> bool:
        """Whether jobs are wanted beyond the depth, for the sake of their shared work."""
        return False

    def _let_go(self, job: Any) -> None:  # noqa: B027
        """Frees what the job needed to make its batch."""

    def take(self) -> Job:
        """Waits, in the main thread, for the stream's next batch, and stops counting its bytes."""
        scheduler = self.scheduler
        self._top_up()
        job = self.jobs[0]
        scheduler.serve_until(lambda: job.is_done)
        with self._handing_over:
            self.jobs.popleft()
            self.stream.undelivered.popleft()
            self._begun -= 1
            scheduler.head += 1
            for following in itertools.islice(self.jobs, _BATCHES_ON_DEVICE):
                if following.is_done:
                    self._start_copy(following)
        job.reserved.release()
        scheduler.notify()
        self.stats.note_peak(scheduler.budget)
        if scheduler.threads:
            self._top_up()
        return job

    def close(self) -> None:
        self.scheduler.close()
        self.stats.note_peak(self.scheduler.budget)
        self.jobs.clear()
        self.of_pass.clear()

    def _top_up(self) -> None:
        jobs = self.jobs
        while (len(jobs) < self._depth or self._looks_further()) and (plan := self.stream.at(len(jobs))):
            if jobs and plan.draw.epoch > jobs[0].plan.draw.epoch + 1:
                break
            jobs.append(self._new_job(self.scheduler.head + len(jobs), plan))
        while self._begun < min(self._depth, len(jobs)):
            self._begin(jobs[self._begun])
            self._begun += 1

    def _run(self, job: Job) -> None:
        try:
            self._make(job)
            job.batch = self._to_device.pin(job.batch)
        except (Cancelled, KeyboardInterrupt):
            raise
        except BaseException as error:
            job.error = error
        self._let_go(job)
        with self._handing_over:
            if job.batch_number < self.scheduler.head + _BATCHES_ON_DEVICE:
                self._start_copy(job)
            job.is_done = True

    def _start_copy(self, job: Job) -> None:
        """It only queues the copy of a pinned batch, and so is quick."""
        if job.error is None:
            try:
                job.batch = self._to_device.start(job.batch)
            except Exception as error:
                job.error = error


class SkipPolicy:
    """Which sample fills each place of one batch. With on_error="skip", another stands in for one that fails.

    Stand-ins follow from the seed, so every run agrees. `starts` says where each volume's run of samples starts.
    """

    def __init__(self, plan: BatchIndices, dataset: Sized, skips: bool, starts: np.ndarray | None = None) -> None:
        self.indices = list(plan.indices)
        self.failed = [0] * len(plan.indices)  # samples so far, in each place
        self.skipped: list[tuple[Any, str]] = []
        self._plan, self._dataset, self._skips, self._starts = plan, dataset, skips, starts

    def allows(self, error: BaseException) -> bool:
        return self._skips and isinstance(error, Exception) and not isinstance(error, MemoryBudgetError | WorkerError)

    def replace(self, position: int, error: BaseException) -> bool:
        """Puts another sample in the place of one that has failed. False if the error stands."""
        if not self.allows(error):
            return False
        self.failed[position] += 1
        if self.failed[position] >= _MOST_TRIES:
            name_origin(error, f'on_error="skip" gave up after {_MOST_TRIES} samples in a row failed')
            return False
        plan = self._plan
        self.skipped.append((self.indices[position], f"{type(error).__name__}: {error}"))
        choices = plan.stand_ins or range(len(self._dataset))
        self.indices[position] = self._stand_in(plan.draw_of(position), plan.indices[position], position, choices)
        return True

    def _stand_in(self, draw: SeedKey, index: Any, position: int, choices: Sequence[Any]) -> Any:
        """The samples of one volume all get theirs from one other volume, which is then opened only once for them."""
        attempt = self.failed[position]
        if self._starts is None or len(own := self._run_of(index, choices)) == len(choices):
            place = draw.number("substitute", repr(index), attempt) % max(len(choices) - 1, 1)
            return choices[-1] if repr(choices[place]) == repr(index) else choices[place]
        place = draw._replace(repeat=0).number("other group", own.start, attempt) % (len(choices) - len(own))
        other = self._run_of(choices[place + len(own) * (place >= own.start)], choices)
        return choices[other[draw.number("stand-in", index, attempt) % len(other)]]

    def _run_of(self, index: int, choices: Sequence[int]) -> range:
        """The places among the choices, which ascend, of the samples of that one's volume."""
        assert self._starts is not None
        number = int(self._starts.searchsorted(index, side="right"))
        return range(*(bisect.bisect_left(choices, bound) for bound in self._starts[number - 1 : number + 1].tolist()))


class UserCalls:
    """Calls of the user's code from a scheduler's tasks, with room for what the latest calls took."""

    def __init__(self, executor: UserCodeExecutor, limit: int) -> None:
        self.executor, self._limit = executor, limit
        self.of_sending = Once(keep="results")  # for as long as the executor has this state of the code
        self._recent: dict[str, tuple[int, ...]] = {}  # bytes, by step

    def reserve(
        self, scheduler: Scheduler, step: str, given: int = 0, scratch: int = 0
    ) -> AbstractContextManager[Reservation]:
        """Room for a call whose input takes `given` bytes, and `scratch` to read."""

        def need() -> int:
            return min(given + max((scratch, *self._recent.get(step, ()))), self._limit)

        def at_once() -> int:
            """Until a call has been measured, a small budget admits just one."""
            count = self.executor.count
            return max(1, count if step in self._recent else min(count, self._limit // _FIRST_GUESS))

        return scheduler.reserve_call(need, USER_CODE, at_once)

    def run(
        self, scheduler: Scheduler, function: Callable[..., Any], argument: Callable[[str], Any], **how: Any
    ) -> tuple[Any, int | None]:
        """As `UserCodeExecutor.run`."""
        scheduler.check_open()
        return self.executor.run(function, argument, in_caller=scheduler.in_main_thread, away=scheduler.away, **how)

    def record(self, step: str, nbytes: int) -> None:
        self._recent[step] = (*self._recent.get(step, ())[-3:], nbytes)


def batch_of(indices: Sequence[Any]) -> str:
    return f"the batch of sample {', '.join(map(str, indices[:8]))}" + ", ..." * (len(indices) > 8)


def over_budget(what: str, need: int, limit: int) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"The loader needs {format_size(need)} ({need:,} bytes) at once, but its memory budget is {format_size(limit)} "
        f"({limit:,} bytes). That is {what}. Raise memory=, make batches or patches smaller, or store a large "
        "compressed file in a chunked or raw format."
    )
