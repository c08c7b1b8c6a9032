"""Messages over a socket: a header, a pickle, and raw buffers that the receiver finds room for."""

import array
import contextlib
import enum
import selectors
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.memory.sizes import GIB, KIB, MIB

_HEADER = struct.Struct("=BIQQd")  # kind, buffers, pickled bytes, peak bytes, seconds
_READ_AHEAD = 64 * KIB
# For one system call. Windows takes one part, and it and macOS refuse 2 GiB.
_MOST_PARTS, _MOST_BYTES = 512 if hasattr(socket.socket, "sendmsg") else 1, GIB
# Without it, a trainer that has reset SIGPIPE would die of writing to a dead worker.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Kind(enum.IntEnum):
    # From the trainer
    PRELOAD = 0
    LOAD = 1
    INITIALIZE = 2
    CALL = 3
    # From a worker, to end a request
    RESULT = 5
    FAILURE = 6
    REFUSED = 7
    GROWN = 8
    # From a worker, during a request
    OUTPUT = 9
    WARNING = 10
    LOG = 11


class Message(NamedTuple):
    kind: int
    payload: Any
    sizes: list[int]
    peak_bytes: int
    seconds: float


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """They have no path, whose length would be limited. On Windows they are TCP."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


class Channel:
    """One end of a connection. A closed peer shows as EOFError or OSError.

    A small message takes one system call each way, since each call may have to win the GIL back from a training loop.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = memoryview(b"")

    def send(
        self,
        kind: Kind,
        payload: bytes = b"",
        buffers: Sequence[np.ndarray] = (),
        peak_bytes: int = 0,
        seconds: float = 0,
    ) -> None:
        header = _HEADER.pack(kind, len(buffers), len(payload), peak_bytes, seconds)
        _move([header + array.array("Q", map(len, buffers)).tobytes(), payload, *buffers], self._write)

    def receive(self, deadline: float | None = None) -> Message:
        """The next message, whose buffers must then be taken by `fill` or `discard`."""
        if deadline is not None and not self._unread:
            with _Selector() as selector:
                selector.register(self._socket, selectors.EVENT_READ)
                while not selector.select(min(deadline - time.monotonic(), 3600)):
                    if time.monotonic() >= deadline:
                        raise TimeoutError
        kind, count, length, peak_bytes, seconds = _HEADER.unpack(self._take(_HEADER.size))
        sizes = list(struct.unpack(f"={count}Q", self._take(8 * count))) if count else []
        return Message(kind, self._take(length), sizes, peak_bytes, seconds)

    def fill(self, buffers: Sequence[Any]) -> None:
        _move(buffers, self._read)

    def discard(self, count: int) -> None:
        scratch = memoryview(bytearray(min(count, MIB)))
        self.fill([scratch[: count - start] for start in range(0, count, MIB)])

    def _take(self, count: int) -> memoryview:
        if count and not self._unread:
            self._unread = memoryview(self._socket.recv(_READ_AHEAD))
        if len(self._unread) >= count:
            taken, self._unread = self._unread[:count], self._unread[count:]
        else:
            self.fill([taken := memoryview(bytearray(count))])
        return taken

    def _write(self, parts: list[memoryview]) -> int:
        return self._socket.sendmsg(parts, (), _NO_SIGNAL) if parts[1:] else self._socket.send(parts[0], _NO_SIGNAL)

    def _read(self, parts: list[memoryview]) -> int:
        if count := min(len(self._unread), len(parts[0])):
            parts[0][:count], self._unread = self._unread[:count], self._unread[count:]
            return count
        if parts[1:]:
            return self._socket.recvmsg_into(parts, 0, socket.MSG_WAITALL)[0]
        return self._socket.recv_into(parts[0], 0, socket.MSG_WAITALL)


def _move(buffers: Sequence[Any], transfer: Callable[[list[memoryview]], int]) -> None:
    """Calls `transfer`, which gives the number of bytes that it has moved, until all are."""
    parts = [memoryview(buffer) for buffer in reversed(buffers) if len(buffer)]
    while parts:
        some, room = list[memoryview](), _MOST_BYTES
        while room and len(some) < min(len(parts), _MOST_PARTS):
            some.append(parts[-1 - len(some)][:room])
            room -= len(some[-1])
        if not (count := transfer(some)):
            raise EOFError
        while parts and count >= len(parts[-1]):
            count -= len(parts.pop())
        if count:
            parts[-1] = parts[-1][count:]
