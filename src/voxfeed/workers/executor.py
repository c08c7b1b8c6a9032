"""Chooses where the user's code runs, and runs it there: in forked or clean workers, on threads, or in the caller."""

import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from voxfeed.datasets.seeding import globals_restored, own_generators
from voxfeed.errors import UsageError, VoxfeedWarning, WorkerError
from voxfeed.memory.sizes import MIB, format_size
from voxfeed.util import compat
from voxfeed.util.introspect import reachable
from voxfeed.workers import obstacles
from voxfeed.workers.growth import Gauge, LeakProbe
from voxfeed.workers.package import UserCode
from voxfeed.workers.pickling import NotPortable
from voxfeed.workers.pool import ProcessPool, allocate_freely
from voxfeed.workers.process import Allocate, ForkFailed

_FORK, _CLEAN = "fork", "clean"
_LEAST_GROWTH = 16 * MIB
_LEAST_OVERSHOOT = 32 * MIB  # importing a library takes as much


class UserCodeExecutor:
    """Runs `function(code, argument)` for any number of threads. `start` and `stop` belong to the caller's thread.

    `place` is "processes", "threads" or "caller", and `reason` says why the code is not where it would be by choice.
    `count` workers share a memory budget of `limit` bytes; `were_asked_for` says that the user gave that number.
    `on_call(step, seconds, peak_bytes)` hears of each call.
    """

    def __init__(
        self,
        code: Any,
        dataset: Any = None,
        *,
        count: int,
        limit: int,
        workers: str = "auto",
        were_asked_for: bool = True,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], object] | None = None,
        timeout: float = 0,
        on_call: Callable[[str, float, int], object] = lambda *_: None,
    ) -> None:
        self.count = count
        self.place, self.reason = "caller" if not count else "processes" if workers == "auto" else workers, ""
        self.is_started = False
        self._code = UserCode(code, dataset, worker_init_fn)
        self._workers, self._method = workers, obstacles.start_method_of(multiprocessing_context)
        self._were_asked_for = were_asked_for or self._method is not None
        self._limit, self._timeout, self._on_call = limit, timeout, on_call
        self._pool: ProcessPool | None = None
        self._abandoned: weakref.WeakSet[ProcessPool] = weakref.WeakSet()  # whose calls are made again elsewhere
        self._ways_left: list[str] = []
        self._obstacles: list[str] = []  # met since `start`
        self._fork_fault: str | None = None  # met in any pass, so that it is met once
        self._fatal: WorkerError | None = None  # what the caller's thread would not survive
        self._replaced = 0
        self._generators: list[Any] = []
        self._needs_init = False
        self._probes: dict[str, LeakProbe] = {}
        self._warned: set[Any] = set()

    @property
    def workers_replaced(self) -> int:
        return self._replaced + (self._pool.replaced if self._pool else 0)

    def start(self, seed: int) -> None:
        """Takes the code as it is now. Worker `i` is seeded as torch would seed it, from `seed + i`."""
        self._code, self._needs_init = self._code._replace(seed=seed), True
        if self.count and self._workers in ("auto", "processes"):
            self._obstacles, self._fatal = [], None
            self._ways_left = self._ways()
            self._move_to(self._next_pool())
        elif self.place == "caller":
            self._generators = own_generators(self._code.code)
        else:
            with self._as_worker():
                pass
        self.is_started = True

    def stop(self) -> None:
        pool, self._pool, self.is_started = self._pool, None, False
        if pool is not None:
            pool.close()
            self._replaced += pool.replaced

    def run(
        self,
        function: Callable[[Any, Any], Any],
        argument: Callable[[str], Any],
        *,
        step: str,
        in_caller: Callable[[Callable[[], Any]], Any] = lambda task: task(),
        away: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        allocate: Allocate = allocate_freely,
        samples: int = 1,
        **where: Any,
    ) -> tuple[Any, int | None]:
        """`function(code, argument(place))`, and how far a worker process grew during it, if it ran in one.

        `in_caller(task)` has the caller's thread run a task, and `away()` is entered while this thread is in the user's
        code or waits for it. The other arguments are those of `ProcessPool.call`. If the code moves to another place
        during the call, `allocate` may be called again, and the earlier arrays are not used.
        """
        while self.place == "processes":
            if (pool := self._pool) is None:
                raise WorkerError("The workers were closed before this call could start.")
            try:
                with away():
                    reply = pool.call(
                        function, argument("processes"), allocate=allocate, step=step, samples=samples, **where
                    )
            except Exception as error:
                if not (pool in self._abandoned or _is_obstacle(error, pool)):
                    raise
                if not in_caller(functools.partial(self._get_round, pool, error)):
                    raise
            else:
                self._note(step, reply.seconds, reply.peak_bytes)
                return reply.value, reply.peak_bytes

        def call() -> Any:
            started = time.perf_counter()
            try:
                return function(self._code.code, argument(self.place))
            finally:
                self._on_call(step, time.perf_counter() - started, 0)

        if self.place == "caller":
            return in_caller(functools.partial(self._run_here, call, step, samples)), None
        with away():
            return call(), None

    def _ways(self) -> list[str]:
        """The ways of starting workers that may suit the code, best first."""
        reached = list(reachable(self._code))
        if reason := obstacles.device_use(reached):
            self._obstacles.append(reason)
            return []
        if self._fork_fault:
            self._obstacles.append(self._fork_fault)
            return [_CLEAN]
        if not obstacles.torch_would_fork(self._method):
            return [_CLEAN]
        if self._method or not (breakers := obstacles.fork_breakers(reached)):
            return [_FORK, _CLEAN]
        # Code that cannot be sent, and is not seen to use them, is still better forked than run in the caller's thread.
        return [_CLEAN] if any(breakers.values()) else [_CLEAN, _FORK]

    def _next_pool(self) -> ProcessPool | None:
        """None for the caller's thread."""
        growth_limit = max(self._limit // (2 * self.count), _LEAST_GROWTH)
        while self._ways_left:
            fork = self._ways_left.pop(0) == _FORK
            try:
                return ProcessPool(self._code, self.count, fork=fork, timeout=self._timeout, growth_limit=growth_limit)
            except NotPortable as error:
                self._meet(error)
        if self._fatal is not None:
            raise self._fatal
        if self._workers == "processes":
            reason = "; and ".join(self._obstacles)
            raise UsageError(f'workers="processes" cannot be kept, since {reason}. Use workers="auto".')
        return None

    def _meet(self, error: NotPortable) -> None:
        self._obstacles.append(str(error))
        if error.anywhere:
            self._ways_left = []

    def _move_to(self, pool: ProcessPool | None) -> None:
        reason = "; and ".join(self._obstacles)
        if pool is None:
            self._generators = own_generators(self._code.code)
            self.place, self.reason, self._pool = "caller", reason, None
            if self._were_asked_for:
                self._warn(
                    "caller",
                    f"Your code runs in your own thread, not in {self.count} workers, since {reason}. That is slower, "
                    "and what it changes in place stays changed. Make such objects on first use, move a model to "
                    ".map_batch, or pass num_workers=0.",
                )
            return
        self._pool, self.place, self.reason = pool, "processes", ""
        if reason and pool.is_forked:
            loaded = ", ".join(obstacles.fork_breakers([]))
            advice = 'Make such objects on first use, or pass multiprocessing_context="fork".'
            self._warn(_FORK, f"Workers are forked although {loaded} may break in a fork, since {reason}. {advice}")
        elif reason:
            advice = 'Pass multiprocessing_context="spawn" to start them so at once.'
            self._warn(_CLEAN, f"Workers are started clean, since {reason}. {advice}")

    def _get_round(self, pool: ProcessPool, error: Exception) -> bool:
        """Moves the code to the next place after a failed call. False if the failure stands."""
        if pool is not self._pool or pool.holds_state:
            return pool in self._abandoned
        fault = None
        if isinstance(error, NotPortable):
            self._meet(error)
        elif isinstance(error, ForkFailed):
            fault = f"a forked worker failed on its first call ({str(error).partition('. ')[0].rstrip('.')})"
            self._obstacles.append(fault)
            self._fatal = error if error.may_be_innocent or pool.has_succeeded else None
        else:  # each clean worker would start a CUDA context of its own, which only insisting on processes is worth
            self._meet(NotPortable(f"it uses CUDA ({error})", anywhere=self._workers != "processes"))
        following = self._next_pool()
        self._abandoned.add(pool)
        if not pool.give_up():
            self._abandoned.discard(pool)
            return False
        self._replaced += pool.replaced
        self._fork_fault = self._fork_fault or fault
        self._move_to(following)
        return True

    def _run_here(self, call: Callable[[], Any], step: str, samples: int) -> Any:
        if step not in self._probes:
            self._probes[step] = LeakProbe(self._gauge, max(self._limit // 2, _LEAST_GROWTH))
        self._gauge.start()
        with globals_restored(self._generators), self._as_worker():
            result, leak = self._probes[step].run(call, step, samples)
        self._note(step, 0.0, self._gauge.peak())
        if leak:
            self._warn(
                ("leak", step),
                f"This process has grown by {format_size(leak.total)}, and {step} keeps about "
                f"{format_size(leak.bytes_per_sample)} a sample. The memory budget is {format_size(self._limit)}, and "
                "only a worker process can be replaced to keep it. Look for a list or a cache that keeps something "
                "from each sample; if it is meant to, raise memory.",
            )
        return result

    @functools.cached_property
    def _gauge(self) -> Gauge:
        return Gauge(resets_peak=False)

    def _note(self, step: str, seconds: float, peak_bytes: int) -> None:
        self._on_call(step, seconds, peak_bytes)
        if peak_bytes > max(self._limit, _LEAST_OVERSHOOT):
            self._warn(
                ("overshoot", step),
                f"One call of {step} took {format_size(peak_bytes)}, which passes the memory budget of "
                f"{format_size(self._limit)}. What your code allocates cannot be refused: raise memory, or lower "
                "batch_size or what the code holds at once.",
            )

    def _warn(self, topic: Any, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, VoxfeedWarning, stacklevel=2)

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Code written for workers finds one, the only one, and `worker_init_fn` has run."""
        if not self.count or self._workers == "caller":
            yield
            return
        _, dataset, worker_init_fn, seed = self._code
        before = torch.utils.data.get_worker_info()
        compat.set_worker_info(compat.worker_info(0, 1, seed, dataset))
        try:
            if self._needs_init and worker_init_fn is not None:
                worker_init_fn(0)
            self._needs_init = False
            yield
        finally:
            compat.set_worker_info(before)


def _is_obstacle(error: Exception, pool: ProcessPool) -> bool:
    """Whether the call might succeed in another place."""
    if isinstance(error, ForkFailed):
        return not (error.may_be_innocent and pool.has_succeeded)
    return isinstance(error, NotPortable) or (pool.is_forked and obstacles.is_cuda_in_a_fork(error))
