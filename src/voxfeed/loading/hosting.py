"""Where the user's code runs: in worker processes, on the loader's threads, or in the caller's thread."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch.utils.data._utils.worker as torch_worker

from voxfeed.datasets.seeding import globals_restored, own_generators
from voxfeed.errors import UsageError
from voxfeed.loading.scheduler import Scheduler
from voxfeed.loading.tally import Tally
from voxfeed.memory.sizes import MIB
from voxfeed.workers import NotPortable, Package, ProcessPool

USE = "the user's code"
_FIRST_GUESS = 512 * MIB


class Host:
    """`place` is "processes", "threads" or "caller". `reason` says why it is not where it would be by choice."""

    def __init__(
        self,
        code: Any,
        dataset: Any,
        *,
        workers: str,
        count: int,
        init: Callable[[int], None] | None,
        timeout: float,
        limit: int,
        tally: Tally,
    ) -> None:
        self._code, self._dataset, self._workers, self.count = code, dataset, workers, count
        self._init, self._timeout, self._limit, self._tally = init, timeout, limit, tally
        self.place, self.reason = "caller" if not count else "threads" if workers == "threads" else "processes", ""
        self.is_started = False
        self.replaced = 0
        self.of_sending: dict[Any, Any] = {}
        self._pool: ProcessPool | None = None
        self._package: Package | None = None
        self._generators: list[Any] = []
        self._seed, self._needs_init = 0, False
        self._recent: dict[str, deque[int]] = {}  # by step: the bytes that its latest calls took

    def start(self, seed: int) -> None:
        """Takes the code as it is now. Call in the caller's thread."""
        self._seed, self._needs_init = seed, True
        self.of_sending = {}
        self._generators = own_generators(self._code)
        if self.count and self._workers != "threads":
            try:
                self._package = Package(self._code, dataset=self._dataset, worker_init_fn=self._init, seed=seed)
            except NotPortable as error:
                self._fall_back(error)
            else:
                self.place, self.reason = "processes", ""
                self._pool = ProcessPool(self.count, self._timeout, max(self._limit // (2 * self.count), 16 * MIB))
        if self.place == "threads":
            with self._as_worker():
                pass
        self.is_started = True

    def stop(self) -> None:
        pool, package = self._pool, self._package
        self._pool, self._package, self.is_started = None, None, False
        if pool is not None and package is not None:
            pool.close()
            package.close()
            self.replaced += pool.replaced

    @property
    def workers_replaced(self) -> int:
        return self.replaced + (self._pool.replaced if self._pool else 0)

    def expected_bytes(self, step: str) -> int:
        """What a call will take, going by the latest ones."""
        return min(max(self._recent.get(step, [0])), self._limit)

    def calls_at_once(self, step: str) -> int:
        """Until a call has been measured, a small budget admits just one."""
        return max(1, self.count if step in self._recent else min(self.count, self._limit // _FIRST_GUESS))

    def record(self, step: str, nbytes: int) -> None:
        """Call with the scheduler's lock held."""
        self._recent.setdefault(step, deque(maxlen=4)).append(nbytes)

    def run(
        self,
        scheduler: Scheduler,
        rank: int,
        function: Callable[[Any, Any], Any],
        argument: Callable[[str], Any],
        *,
        step: str,
        allocate: Callable[[list[int]], list[np.ndarray]],
        **where: Any,
    ) -> tuple[Any, int | None]:
        """`function(code, argument(place))`, and how far a worker process grew during it, if it ran in one."""
        pool, package = self._pool, self._package
        scheduler.check_open()
        if self.place == "processes" and pool is not None and package is not None:
            try:
                with scheduler.away():
                    reply = pool.call(package, function, argument("processes"), allocate=allocate, step=step, **where)
            except NotPortable as error:
                self._fall_back(error)
            else:
                self._tally.add_time(step, reply.seconds)
                self._tally.largest_call = max(self._tally.largest_call, reply.peak_bytes)
                return reply.value, reply.peak_bytes

        def here() -> Any:
            started = time.perf_counter()
            try:
                return function(self._code, argument(self.place))
            finally:
                self._tally.add_time(step, time.perf_counter() - started)

        def undisturbing() -> Any:
            with globals_restored(self._generators), self._as_worker():
                return here()

        if self.place != "threads":
            return scheduler.in_caller(rank, undisturbing), None
        with scheduler.away():
            return here(), None

    def _fall_back(self, error: NotPortable) -> None:
        if self._workers == "processes":
            raise UsageError(f'workers="processes" cannot be kept, since {error}. Use workers="auto".') from error
        self.place, self.reason = "caller", str(error)

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Code written for workers finds one, the only one, and `worker_init_fn` has run."""
        if not self.count:
            yield
            return
        before = torch_worker._worker_info
        torch_worker._worker_info = torch_worker.WorkerInfo(id=0, num_workers=1, seed=self._seed, dataset=self._dataset)
        try:
            if self._needs_init and self._init is not None:
                self._init(0)
            self._needs_init = False
            yield
        finally:
            torch_worker._worker_info = before
