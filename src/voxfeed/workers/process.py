"""The trainer's side of one worker."""

import contextlib
import math
import os
import pickle
import signal
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

from voxfeed.errors import UsageError, WorkerError
from voxfeed.workers import failures, relay
from voxfeed.workers.channel import Channel, Kind, Message
from voxfeed.workers.launcher import ForkServer
from voxfeed.workers.package import Package
from voxfeed.workers.pickling import NotPortable
from voxfeed.workers.server import EXIT_STATUS

T = TypeVar("T")
Allocate = Callable[[list[int]], Sequence[np.ndarray]]

_SECONDS_TO_LEARN_STATUS = 2.0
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
    pickled_bytes: int  # the part of the result that lies outside the allocated buffers


class Outgrown(Exception):
    """The worker declined a call, having grown past its limit. Holds the step, bytes a sample, and bytes in all."""


class ForkFailed(WorkerError):
    """A forked worker died or hung before it had answered a call, which a clean one may not."""

    may_be_innocent = False  # a timeout or the system ended it, as they might have ended any process


class _Hung(Exception):
    pass


class WorkerProcess:
    """Used by one thread at a time, except for `hang_up` and `kill`. Without a package, it has inherited the code."""

    def __init__(
        self, number: int, pool_size: int, timeout: float, server: ForkServer, package: Package | None
    ) -> None:
        self.number = number
        self.pid: int | None = None
        self.replaceable = True
        self.broken = False
        self._pool_size, self._timeout, self._server, self._package = pool_size, timeout, server, package
        connection, self._leash = server.fork()
        self._channel = Channel(connection)
        self._is_ready = self._is_ended = self._is_orphan = False
        self._is_on_trial = package is None
        self._may_give_up: Callable[[], bool] = bool
        self._warning_as_error: Exception | None = None
        self.close = weakref.finalize(self, _close, connection, self._leash)
        self.close.atexit = False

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
        return Reply(value, answer.peak_bytes, answer.seconds, len(answer.payload))

    def hang_up(self) -> None:
        """Has it end after the call under way. That call is woken, and no descriptor that it is using is closed."""
        if not self._is_ended:
            self._is_ended = True
            with contextlib.suppress(OSError):
                self._is_orphan = bool(self.pid) and self._server.has_ended() and not self._has_hung_up()
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        self.hang_up()
        with contextlib.suppress(OSError):
            if self.pid and self._is_orphan:
                self._is_orphan = False
                os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float) -> int | None:
        """The exit code, or minus the signal; None if it is not known in time."""
        if self._server.is_clean and not self._server.has_answered:  # which takes seconds to start
            return None
        try:
            self._leash.settimeout(max(seconds, 0))
            status = self._leash.recv(EXIT_STATUS.size, socket.MSG_PEEK)
        except OSError:
            return None
        return EXIT_STATUS.unpack(status)[0] if status else None

    def _prepare(self, label: str) -> None:
        """Starting and importing take as long as they take; only the user's worker_init_fn is held to the timeout."""
        if self.pid is None:
            self.pid = pickle.loads(self._talk(label, self._receive, None).payload)
            self._server.has_answered = True
        if self._package is not None:
            self._expect_result(self._talk(label, self._load, self._package))
            self._package = None
        place = pickle.dumps((self.number, self._pool_size))
        label = f"worker_init_fn, before {label}"
        self._expect_result(self._talk(label, self._ask, Kind.INITIALIZE, place, (), self._timeout))
        self._is_ready = True

    def _load(self, package: Package) -> Message:
        if package.file.closed:
            raise EOFError
        return self._ask(Kind.LOAD, b"", (), 0, [package.file.fileno()])

    def _has_hung_up(self) -> bool:
        try:
            return not self._channel.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def _ask(
        self, kind: Kind, payload: bytes, buffers: Sequence[np.ndarray], timeout: float, descriptors: Sequence[int] = ()
    ) -> Message:
        self._channel.send(kind, payload, buffers, descriptors=descriptors)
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
            if not abs((total := _cpu_seconds(self.pid) if self.pid else 0.0) - worked) < _CPU_SECONDS_OF_WORK:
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
        who = f"Worker {self.number} (pid {self.pid})"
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
            status = self.wait(_SECONDS_TO_LEARN_STATUS)
            raise self._failure(self._explain_end(who, status, label), status == -signal.SIGKILL) from None
        self.broken = False
        return outcome

    def _failure(self, message: str, may_be_innocent: bool) -> WorkerError:
        if not self._is_on_trial:
            return WorkerError(message)
        error = ForkFailed(message)
        error.may_be_innocent = may_be_innocent
        return error

    def _explain_end(self, who: str, status: int | None, label: str) -> str:
        if self.pid is None:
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


def _cpu_seconds(pid: int) -> float:
    """With those of any program that it runs."""
    try:
        process = psutil.Process(pid)
        return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        return math.nan


def _close(*sockets: socket.socket) -> None:
    for each in sockets:
        each.close()
