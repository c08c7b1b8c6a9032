"""A fixed number of workers, lent to the threads that call them."""

import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed.errors import VoxfeedWarning, WorkerError
from voxfeed.memory.sizes import GIB, format_size
from voxfeed.workers.launcher import ForkServer
from voxfeed.workers.package import Package, UserCode
from voxfeed.workers.pickling import NotPortable, dumps
from voxfeed.workers.process import Allocate, Outgrown, Reply, WorkerProcess

_SECONDS_TO_END = 1.0
_pools: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()


def allocate_freely(sizes: list[int]) -> list[np.ndarray]:
    return [np.empty(size, np.uint8) for size in sizes]


class ProcessPool:
    """`size` workers for `code` as it is now, forked or started clean. Raises NotPortable if they cannot be.

    A call may take `timeout` seconds (0: any time), and a worker may grow by `growth_limit` bytes before a fresh one
    takes its place. `replaced` counts those.
    """

    def __init__(self, code: UserCode, size: int, *, fork: bool, timeout: float = 0, growth_limit: float = GIB) -> None:
        self.size, self.is_forked, self.timeout, self.growth_limit = size, fork, timeout, growth_limit
        self.replaced = 0
        self.has_succeeded = False
        self.holds_state = False  # a call that is not `replaceable` has ended well, so there is no starting over
        self._closed = False
        self._warned_steps: set[str] = set()
        self._lock = threading.RLock()  # taken directly, since Ctrl-C can come half way through entering a Condition
        self._changed = threading.Condition(self._lock)
        self._processes: list[WorkerProcess | None] = [None] * size
        self._idle = list(reversed(range(size)))  # the last is taken first: its caches are the warmest
        try:
            self._source = ForkServer(code) if fork else Package(code)
            self._release_code = weakref.finalize(self, self._source.close)
            _pools.add(self)
            for number in range(size):
                self._process(number)
        except (OSError, WorkerError) as error:
            raise NotPortable(f"worker processes could not start ({error.__cause__ or error})") from error

    def call(
        self,
        function: Callable[[Any, Any], Any],
        argument: Any,
        *,
        allocate: Allocate = allocate_freely,
        label: str = "a call",
        step: str = "the dataset",
        worker: int | None = None,
        samples: int = 1,
        replaceable: bool = True,
    ) -> Reply:
        """Run `function(code, argument)` in an idle worker, or in number `worker`, and wait for the result.

        `allocate(sizes)` is called once, if there is a result, and gives the uint8 arrays that will hold its large
        arrays. `label` names the call in errors; `step` and `samples` account for growth. A call that is not
        `replaceable` leaves state in its worker, which is then never replaced.
        """
        number = self._acquire(worker, label)
        try:
            while True:
                with self._lock:
                    self._refuse_if_closed(label)
                    process = self._process(number)
                process.replaceable &= replaceable
                request = function, argument, step, samples, self.growth_limit if process.replaceable else None
                try:
                    payload, buffers = dumps(request, self._source.route)
                except Exception as error:
                    reason = f"the input of {label} cannot be pickled ({type(error).__name__}: {error})"
                    raise NotPortable(reason, anywhere=True) from error
                try:
                    reply = process.call(payload, buffers, allocate, label, lambda: not self.holds_state)
                except Outgrown as growth:
                    self._retire(process, *growth.args)
                    continue
                with self._lock:
                    self._refuse_if_closed(label)
                    self.has_succeeded = True
                    self.holds_state |= not replaceable
                return reply
        finally:
            self._release(number)

    def give_up(self) -> bool:
        """Closes the pool, unless that would lose what its workers hold."""
        with self._lock:
            if not self.holds_state:
                self.close()
            return self._closed

    def close(self) -> None:
        """End the workers. Calls under way raise WorkerError at once.

        Each has a moment to end by itself, since one that is killed may keep a lock or leave a file half written.
        """
        with self._lock:
            self._closed = True
            processes = [process for process in self._processes if process]
            idle = [process for process in processes if process.number in self._idle]
            self._processes = [None if process in idle else process for process in self._processes]
            for end in (WorkerProcess.hang_up, WorkerProcess.kill):
                for process in processes:
                    end(process)
                deadline = time.monotonic() + _SECONDS_TO_END
                for process in processes:
                    process.wait(deadline - time.monotonic())
            for process in idle:
                process.close()
            self._release_code()
            self._changed.notify_all()

    def _process(self, number: int) -> WorkerProcess:
        if (process := self._processes[number]) is None:
            try:
                process = WorkerProcess(number, self.size, self.timeout, self._source)
            except OSError as error:
                raise WorkerError(
                    f'A worker process could not start ({error}). Lower num_workers, or pass workers="threads".'
                ) from error
            self._processes[number] = process
        return process

    def _refuse_if_closed(self, label: str) -> None:
        if self._closed:
            raise WorkerError(f"The workers were closed before {label} could run.")

    def _acquire(self, worker: int | None, label: str) -> int:
        with self._lock:
            while not (self._closed or (self._idle if worker is None else worker in self._idle)):
                self._changed.wait()
            self._refuse_if_closed(label)
            return self._idle.pop(-1 if worker is None else self._idle.index(worker))

    def _release(self, number: int) -> None:
        with self._lock:
            if (process := self._processes[number]) and (process.broken or self._closed):
                self._discard(process)
            self._idle.append(number)
            self._changed.notify_all()

    def _discard(self, process: WorkerProcess) -> None:
        self._processes[process.number] = None
        process.kill()
        process.close()

    def _retire(self, process: WorkerProcess, step: str, bytes_per_sample: float, total: int) -> None:
        process.hang_up()
        process.wait(_SECONDS_TO_END)
        with self._lock:
            self._discard(process)
            self.replaced += 1
            is_news = step not in self._warned_steps
            self._warned_steps.add(step)
        if is_news:
            warnings.warn(
                f"A worker grew by {format_size(total)}, about {format_size(bytes_per_sample)} a sample, in {step}. "
                "Workers that keep growing are replaced, and no sample is lost or repeated. Look for a list or a "
                "cache that keeps something from each sample; if it is meant to, raise memory.",
                VoxfeedWarning,
                stacklevel=3,
            )


def _leave_workers_to_parent() -> None:
    for pool in _pools:
        for process in filter(None, pool._processes):
            with contextlib.suppress(OSError):
                process.close()
        pool._processes, pool._closed, pool._lock = [], True, threading.RLock()
        pool._changed = threading.Condition(pool._lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_workers_to_parent)
