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

from voxfeed.errors import UsageError, VoxfeedWarning, WorkerError
from voxfeed.memory.sizes import GIB, format_size
from voxfeed.workers.package import Package
from voxfeed.workers.pickling import NotPortable, dumps
from voxfeed.workers.process import Allocate, Outgrown, Reply, WorkerProcess

_SECONDS_TO_END = 1.0
_pools: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()


def allocate_freely(sizes: list[int]) -> list[np.ndarray]:
    return [np.empty(size, np.uint8) for size in sizes]


class ProcessPool:
    """`size` worker processes. A call may take `timeout` seconds (0: any time), and a worker may grow by
    `growth_limit` bytes (None: any amount) before a fresh one takes its place. `replaced` counts those."""

    _processes: list[WorkerProcess | None]
    _idle: list[int]

    def __init__(self, size: int, timeout: float = 0.0, growth_limit: float | None = GIB) -> None:
        if size < 1 or timeout < 0:
            raise UsageError(f"A pool needs a worker or more, and a timeout of 0 or more, not {size} and {timeout}.")
        self.size = size
        self.timeout = timeout
        self.growth_limit = growth_limit
        self.replaced = 0
        self._closed = False
        self._warned_steps: set[str] = set()
        self._modules: dict[str, None] = {}  # of the functions called, for the server to import once
        self._reset()
        _pools.add(self)

    def start(self) -> None:
        """Have the workers start, without waiting for them."""
        with self._lock:
            if not self._closed:
                for number in self._idle:
                    self._process(number)
                self._started = True

    def call(
        self,
        package: Package,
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
        arrays. `label` names the call in errors; `step` and `samples` account for growth. After a call that is not
        `replaceable`, its worker stays for as long as it has this package.
        """
        if worker is not None and not 0 <= worker < self.size:
            raise UsageError(f"There is no worker {worker} in a pool of {self.size}.")
        if (module := getattr(function, "__module__", None) or "").startswith("voxfeed."):
            self._modules[module] = None
        if not self._started:
            self.start()
        number = self._acquire(worker, label)
        try:
            while True:
                with self._lock:
                    self._refuse_if_closed(label)
                    process = self._process(number)
                if process.package_serial != package.serial:
                    package.holders.add(self)
                    process.load(package, label)
                process.replaceable &= replaceable
                request = function, argument, step, samples, self.growth_limit if process.replaceable else None
                try:
                    return process.call(*_dump_request(request, package, label), allocate, label)
                except Outgrown as growth:
                    self._retire(process, *growth.args)
        finally:
            self._release(number, package)

    def forget(self, package: Package) -> None:
        """Have idle workers let go of a closed package. Busy ones do when their call ends."""
        with self._lock:
            for number in self._idle:
                if (process := self._processes[number]) and process.package_serial == package.serial:
                    process.drop_package()

    def close(self) -> None:
        """End the workers now. Calls under way raise WorkerError."""
        with self._lock:
            self._closed = True
            processes = [process for process in self._processes if process]
            idle = [process for process in processes if process.number in self._idle]
            self._processes = [None if process in idle else process for process in self._processes]
            for process in processes:
                process.kill()
            deadline = time.monotonic() + _SECONDS_TO_END
            for process in processes:
                process.wait(deadline - time.monotonic())
            for process in idle:
                process.close()
            self._changed.notify_all()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # taken directly, since Ctrl-C can come half way through entering a Condition
        self._changed = threading.Condition(self._lock)
        self._processes = [None] * self.size
        self._idle = list(reversed(range(self.size)))  # the last is taken first: its caches are the warmest
        self._started = False

    def _process(self, number: int) -> WorkerProcess:
        process = self._processes[number] or WorkerProcess(number, self.size, self.timeout, list(self._modules))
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

    def _release(self, number: int, package: Package) -> None:
        with self._lock:
            if process := self._processes[number]:
                if process.broken or self._closed:
                    self._discard(process)
                elif package.closed and process.package_serial == package.serial:
                    process.drop_package()
            self._idle.append(number)
            self._changed.notify_all()

    def _discard(self, process: WorkerProcess) -> None:
        self._processes[process.number] = None
        process.kill()
        process.close()

    def _retire(self, process: WorkerProcess, step: str, bytes_per_sample: float, total: int) -> None:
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


def _dump_request(request: tuple, package: Package, label: str) -> tuple[bytes, list[np.ndarray]]:
    try:
        return dumps(request, package.route)
    except Exception as error:
        raise NotPortable(f"the input of {label} cannot be pickled ({type(error).__name__}: {error})") from error


def _leave_workers_to_parent() -> None:
    """In a forked child, a pool starts over with workers of its own."""
    for pool in _pools:
        for process in filter(None, pool._processes):
            with contextlib.suppress(OSError):
                process.close()
        pool._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_workers_to_parent)
