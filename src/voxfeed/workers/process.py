"""The trainer's side of one worker."""

import contextlib
import math
import pickle
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

from voxfeed.errors import UsageError, WorkerError
from voxfeed.workers import failures, relay
from voxfeed.workers.channel import Channel, Kind, Message
from voxfeed.workers.launcher import Child, ForkServer
from voxfeed.workers.package import Package
from voxfeed.workers.pickling import NotPortable

T = TypeVar("T")
Allocate = Callable[[list[int]], Sequence[np.ndarray]]

_SECONDS_TO_LEARN_STATUS = 2.0
_SIGKILL = 9  # which Windows does not name
_SECONDS_TO_HANG = 10.0
_CPU_SECONDS_OF_WORK = 0.05  # less than this in that time is not work
_SIGNAL_ADVICE = {
    "SIGKILL": " The system does that when memory runs out: lower num_workers or memory.",
    "SIGSEGV": " A compiled library crashed; num_workers=0 runs the same code in this process.",
}


class Reply(NamedTuple):
    value: Any
    peak_bytes: int  # how far the worker's private memory rose during the call
    seconds: float  # spent in the worker, on the call itself


class Outgrown(Exception):
    """The worker declined a call, having grown past its limit. Holds the step, bytes a sample, and bytes in all."""


class ForkFailed(WorkerError):
    """A forked worker died or hung before it had answered a call, which a clean one may not."""

    may_be_innocent = False  # a timeout or the system ended it, as they might have ended any process


class _Hung(Exception):
    pass


class WorkerProcess:
    """Used by one thread at a time, except for `hang_up` and `kill`. `source` is a snapshot, or a package."""

    def __init__(self, number: int, pool_size: int, timeout: float, source: ForkServer | Package) -> None:
        self.number, self._pool_size, self._timeout = number, pool_size, timeout
        self.replaceable = True
        self.broken = False
        self._child = Child(source)
        self.close = self._child.close
        self._channel = Channel(self._child.connection)
        self._process: psutil.Process | None = None  # once it has answered
        self._is_ready = self._is_ended = False
        self._is_on_trial = isinstance(source, ForkServer)
        self._needs_load = not self._is_on_trial
        self._may_give_up: Callable[[], bool] = bool
        self._warning_as_error: Exception | None = None

    def call(
        self, payload: bytes, buffers: list[np.ndarray], allocate: Allocate, label: str, may_give_up: Callable[[], bool]
    ) -> Reply:
        """A forked worker's first call counts as hung if it does no work for a long time while `may_give_up()`."""
        self._may_give_up = may_give_up
        try:
            if not self._is_ready:
                self._prepare(label)
            answer = self._talk(label, self._ask, Kind.CALL, payload, buffers, self._timeout)
        finally:
            self._may_give_up = bool  # or it would keep the pool alive
        self._is_on_trial = False
        try:
            self._expect_result(answer)
            homes = allocate(list(answer.sizes))
            if [(home.shape, home.dtype) for home in homes] != [((size,), np.uint8) for size in answer.sizes]:
                raise UsageError(f"allocate must give one flat uint8 array for each of the sizes {answer.sizes}.")
        except BaseException:
            with contextlib.suppress(WorkerError):
                self._talk(label, self._channel.discard, sum(answer.sizes))
            raise
        if homes or self._is_ended:
            self._talk(label, self._channel.fill, homes)
        try:
            value = pickle.loads(answer.payload, buffers=homes)
        except Exception as error:
            raise WorkerError(
                f"The result of {label} cannot be unpickled ({type(error).__name__}: {error})."
            ) from error
        return Reply(value, answer.peak_bytes, answer.seconds)

    def hang_up(self) -> None:
        """Has it end after the call under way. That call is woken, and no descriptor that it is using is closed."""
        self._is_ended = True
        with contextlib.suppress(OSError):
            self._child.connection.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        self.hang_up()
        self._child.kill()
        with contextlib.suppress(psutil.Error):
            if self._process is not None and self._child.wait(0) is None:  # its server may be dead
                self._process.kill()

    def wait(self, seconds: float) -> int | None:
        """The exit code, or minus the signal; None if it is not known in time, or the worker has not even started."""
        return self._child.wait(seconds) if self._process else None

    def _prepare(self, label: str) -> None:
        """Starting and importing take as long as they take; only the user's worker_init_fn is held to the timeout."""
        if self._process is None:
            self._talk(label, self._greet)
        if self._needs_load:
            self._expect_result(self._talk(label, self._ask, Kind.LOAD, b"", (), 0))
            self._needs_load = False
        place = pickle.dumps((self.number, self._pool_size))
        label = f"worker_init_fn, before {label}"
        self._expect_result(self._talk(label, self._ask, Kind.INITIALIZE, place, (), self._timeout))
        self._is_ready = True

    def _greet(self) -> None:
        pid = pickle.loads(self._receive(None).payload)
        try:
            self._process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise ProcessLookupError from None

    def _ask(self, kind: Kind, payload: bytes, buffers: Sequence[np.ndarray], timeout: float) -> Message:
        self._channel.send(kind, payload, buffers)
        deadline = time.monotonic() + timeout if timeout else None
        while (message := self._receive(deadline)).kind >= Kind.OUTPUT:
            self._warning_as_error = relay.show(message) or self._warning_as_error
            if deadline and time.monotonic() > deadline:
                raise TimeoutError
        return message

    def _receive(self, deadline: float | None) -> Message:
        """A lock that another thread held at the fork is never released, and a thread pool has lost its threads."""
        worked, since = math.nan, time.monotonic()
        while self._is_on_trial and (look := time.monotonic() + _SECONDS_TO_HANG / 10) < (deadline or math.inf):
            with contextlib.suppress(TimeoutError):
                return self._channel.receive(look)
            if (
                not abs((total := _cpu_seconds(self._process) if self._process else 0.0) - worked)
                < _CPU_SECONDS_OF_WORK
            ):
                worked, since = total, look
            elif look - since > _SECONDS_TO_HANG and self._may_give_up():
                raise _Hung
        return self._channel.receive(deadline)

    def _expect_result(self, answer: Message) -> None:
        warning, self._warning_as_error = self._warning_as_error, None
        if answer.kind == Kind.RESULT:
            if warning:
                raise warning
        elif answer.kind == Kind.FAILURE:
            raise failures.unpack(answer.payload, self.number)
        elif answer.kind == Kind.GROWN:
            raise Outgrown(*pickle.loads(answer.payload))
        else:
            raise NotPortable(pickle.loads(answer.payload))

    def _talk(self, label: str, exchange: Callable[..., T], *arguments: Any) -> T:
        """An exchange that stops half way, even for Ctrl-C, leaves the worker unusable."""
        self.broken = True
        who = f"Worker {self.number} (pid {self._process and self._process.pid})"
        try:
            if self._is_ended:
                raise EOFError
            outcome = exchange(*arguments)
        except _Hung:
            raise ForkFailed(f"{who} did no work for {_SECONDS_TO_HANG:g} seconds on {label}.") from None
        except TimeoutError:
            raise self._failure(
                f"{who} timed out after {self._timeout:g} seconds on {label}, and was stopped. Raise timeout, or pass "
                "timeout=0 to wait for ever.",
                may_be_innocent=True,
            ) from None
        except (EOFError, OSError):
            if self._is_ended:
                raise WorkerError(f"The workers were closed during {label}.") from None
            status = self._child.wait(_SECONDS_TO_LEARN_STATUS)
            raise self._failure(self._explain_end(who, status, label), status == -_SIGKILL) from None
        self.broken = False
        return outcome

    def _failure(self, message: str, may_be_innocent: bool) -> WorkerError:
        if not self._is_on_trial:
            return WorkerError(message)
        error = ForkFailed(message)
        error.may_be_innocent = may_be_innocent
        return error

    def _explain_end(self, who: str, status: int | None, label: str) -> str:
        if self._process is None and (status or 0) >= 0:
            return (
                f"A worker process could not start for {label}; its error output has the cause. "
                'workers="threads" runs without worker processes.'
            )
        if status is None:
            return f"{who} ended unexpectedly during {label}."
        if status >= 0:
            return f"{who} exited unexpectedly with exit code {status} during {label}."
        name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
        return f"{who} was killed by {name} (signal {-status}) during {label}.{_SIGNAL_ADVICE.get(name, '')}"


def _cpu_seconds(process: psutil.Process) -> float:
    """With those of any program that it runs."""
    try:
        return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        return math.nan
