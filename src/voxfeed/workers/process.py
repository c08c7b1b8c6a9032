"""The trainer's side of one worker."""

import contextlib
import os
import pickle
import signal
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from voxfeed.errors import UsageError, WorkerError
from voxfeed.workers import failures, relay
from voxfeed.workers.channel import Channel, Kind, Message
from voxfeed.workers.launcher import EXIT_STATUS, fork_worker
from voxfeed.workers.package import Package
from voxfeed.workers.pickling import NotPortable

T = TypeVar("T")
Allocate = Callable[[list[int]], Sequence[np.ndarray]]

_SECONDS_TO_LEARN_STATUS = 2.0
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


class WorkerProcess:
    """Used by one thread at a time, except for `kill`."""

    def __init__(self, number: int, pool_size: int, timeout: float, modules: list[str]) -> None:
        self.number = number
        self.pid: int | None = None
        self.package_serial: int | None = None
        self.replaceable = True
        self.broken = False
        self._pool_size = pool_size
        self._timeout = timeout
        self._server, connection, self._leash = fork_worker(modules)
        self._channel = Channel(connection)
        self._killed = False
        self._warning_as_error: Exception | None = None
        self.close = weakref.finalize(self, _close, connection, self._leash)
        self.close.atexit = False

    def load(self, package: Package, label: str) -> None:
        """Starting and importing take as long as they take; only the user's worker_init_fn is held to the timeout."""
        if self.pid is None:
            self.pid = pickle.loads(self._talk(label, self._channel.receive).payload)
            self._server.has_answered = True
        descriptor = package.open()
        self.package_serial, self.replaceable = None, True
        try:
            self._expect_result(self._talk(label, self._ask, Kind.LOAD, b"", (), 0, [descriptor]))
        finally:
            os.close(descriptor)
        place = pickle.dumps((self.number, self._pool_size))
        label = f"worker_init_fn, before {label}"
        self._expect_result(self._talk(label, self._ask, Kind.INITIALIZE, place, (), self._timeout))
        self.package_serial = package.serial

    def call(self, payload: bytes, buffers: list[np.ndarray], allocate: Allocate, label: str) -> Reply:
        answer = self._talk(label, self._ask, Kind.CALL, payload, buffers, self._timeout)
        try:
            self._expect_result(answer)
            homes = allocate(list(answer.sizes))
            if [(home.shape, home.dtype) for home in homes] != [((size,), np.uint8) for size in answer.sizes]:
                raise UsageError(f"allocate must give one flat uint8 array for each of the sizes {answer.sizes}.")
        except BaseException:
            with contextlib.suppress(WorkerError):
                self._talk(label, self._channel.discard, sum(answer.sizes))
            raise
        if homes or self._killed:
            self._talk(label, self._channel.fill, homes)
        try:
            value = pickle.loads(answer.payload, buffers=homes)
        except Exception as error:
            raise WorkerError(
                f"The result of {label} cannot be unpickled ({type(error).__name__}: {error})."
            ) from error
        return Reply(value, answer.peak_bytes, answer.seconds, len(answer.payload))

    def drop_package(self) -> None:
        self.package_serial, self.replaceable = None, True
        with contextlib.suppress(OSError):  # the next call reports it
            self._channel.send(Kind.DROP)

    def kill(self) -> None:
        """Safe from any thread: it wakes a call under way, and closes no descriptor that the call is using."""
        if self._killed:
            return
        self._killed = True
        with contextlib.suppress(OSError):
            if self.pid and self._server.process.poll() is not None and not self._has_hung_up():
                os.kill(self.pid, signal.SIGKILL)  # its server has died
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds: float) -> int | None:
        """The exit code, or minus the signal; None if it is not known in time."""
        if not self._server.has_answered:
            return None
        try:
            self._leash.settimeout(max(seconds, 0))
            status = self._leash.recv(EXIT_STATUS.size, socket.MSG_PEEK)
        except OSError:
            return None
        return EXIT_STATUS.unpack(status)[0] if status else None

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
        while (message := self._channel.receive(deadline)).kind >= Kind.OUTPUT:
            self._warning_as_error = relay.show(message) or self._warning_as_error
            if deadline and time.monotonic() > deadline:
                raise TimeoutError
        return message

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
        try:
            if self._killed:
                raise EOFError
            outcome = exchange(*arguments)
        except TimeoutError:
            raise WorkerError(
                f"Worker {self.number} (pid {self.pid}) timed out after {self._timeout:g} seconds on {label}, and was "
                "stopped. Raise timeout, or pass timeout=0 to wait for ever."
            ) from None
        except (EOFError, OSError):
            raise WorkerError(self._explain_end(label)) from None
        self.broken = False
        return outcome

    def _explain_end(self, label: str) -> str:
        if self._killed:
            return f"The workers were closed during {label}."
        if self.pid is None:
            return (
                f"A worker process could not start for {label}; its error output has the cause. "
                'workers="threads" runs without worker processes.'
            )
        who, status = f"Worker {self.number} (pid {self.pid})", self.wait(_SECONDS_TO_LEARN_STATUS)
        if status is None:
            return f"{who} ended unexpectedly during {label}."
        if status >= 0:
            return f"{who} exited unexpectedly with exit code {status} during {label}."
        name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
        return f"{who} was killed by {name} (signal {-status}) during {label}.{_SIGNAL_ADVICE.get(name, '')}"


def _close(*sockets: socket.socket) -> None:
    for each in sockets:
        each.close()
