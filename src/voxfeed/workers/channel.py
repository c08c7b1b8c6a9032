"""Messages over a Unix socket: a header, a pickle, and raw buffers that the receiver finds room for."""

import array
import contextlib
import enum
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.memory.sizes import KIB, MIB

_HEADER = struct.Struct("=BIQQd")  # kind, buffers, pickled bytes, peak bytes, seconds
_READ_AHEAD = 64 * KIB
_SOCKET_BUFFER = 1 * MIB
_MOST_PARTS = 512  # for one system call
_MOST_DESCRIPTORS = 4
# Without it, a trainer that has reset SIGPIPE would die of writing to a dead worker.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Kind(enum.IntEnum):
    # From the trainer
    FORK = 0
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
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return pair


class Channel:
    """One end of a connection. A closed peer shows as EOFError or OSError.

    A small message takes one system call each way, since each call may have to win the GIL back from a training loop.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: list[int] = []
        self._unread = memoryview(b"")
        self._ancillary_size = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)

    def send(
        self,
        kind: Kind,
        payload: bytes = b"",
        buffers: Sequence[np.ndarray] = (),
        *,
        descriptors: Sequence[int] = (),
        peak_bytes: int = 0,
        seconds: float = 0.0,
    ) -> None:
        header = _HEADER.pack(kind, len(buffers), len(payload), peak_bytes, seconds)
        if buffers:
            header += array.array("Q", map(len, buffers)).tobytes()
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        parts: list[Any] = [header, payload, *buffers]
        first = 0
        while first < len(parts):
            first = _advance(parts, first, self.socket.sendmsg(parts[first : first + _MOST_PARTS], rights, _NO_SIGNAL))
            rights = []

    def receive(self, deadline: float | None = None) -> Message:
        """The next message, whose buffers must then be taken by `fill` or `discard`."""
        if deadline is not None and not self._unread:
            waiter = select.poll()
            waiter.register(self.socket, select.POLLIN)
            while not waiter.poll(min(max(deadline - time.monotonic(), 0), 3600) * 1000):
                if time.monotonic() >= deadline:
                    raise TimeoutError
        kind, count, length, peak_bytes, seconds = _HEADER.unpack(self._take(_HEADER.size))
        sizes = list(struct.unpack(f"={count}Q", self._take(8 * count))) if count else []
        return Message(kind, self._take(length), sizes, peak_bytes, seconds)

    def fill(self, buffers: Sequence[Any]) -> None:
        parts = [memoryview(buffer) for buffer in buffers]
        first = _advance(parts, 0, 0)
        while first < len(parts):
            if self._unread:
                count = min(len(self._unread), len(parts[first]))
                parts[first][:count], self._unread = self._unread[:count], self._unread[count:]
            elif not (count := self.socket.recvmsg_into(parts[first : first + _MOST_PARTS], 0, socket.MSG_WAITALL)[0]):
                raise EOFError
            first = _advance(parts, first, count)

    def discard(self, count: int) -> None:
        scratch = memoryview(bytearray(min(count, MIB)))
        for start in range(0, count, MIB):
            self.fill([scratch[: count - start]])

    def _take(self, count: int) -> memoryview:
        if count and not self._unread:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_AHEAD, self._ancillary_size)
            for _, _, rights in ancillary:
                self.descriptors += array.array("i", rights)
            self._unread = memoryview(data)
        if len(self._unread) >= count:
            taken, self._unread = self._unread[:count], self._unread[count:]
        else:
            taken = memoryview(bytearray(count))
            self.fill([taken])
        return taken


def _advance(parts: list[Any], first: int, count: int) -> int:
    """Step over `count` bytes of `parts[first:]`, and give the index of the first part with bytes left."""
    while first < len(parts) and count >= len(parts[first]):
        count -= len(parts[first])
        first += 1
    if count:
        parts[first] = memoryview(parts[first])[count:]
    return first
