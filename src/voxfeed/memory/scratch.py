"""A decoder's temporary memory, kept out of malloc's arenas.

Each thread has an arena, which keeps what the thread frees. With many threads that is many times the budget.
"""

import collections
import contextvars
import functools
import mmap
import os
import queue
import threading
import weakref
from collections.abc import Callable

import numpy as np

from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.collecting import on_collection

_SMALLEST, _LARGEST = 32 * KIB, 4 * MIB
_WORTH_A_THREAD = 512 * KIB
# By powers of two, 20 MiB at most. They spare the page faults, which cost as much as decoding a small picture.
_spares: dict[int, collections.deque[np.ndarray]] = {
    size: collections.deque(maxlen=min(8, _LARGEST // size))
    for size in [1 << bits for bits in range(_SMALLEST.bit_length() - 1, _LARGEST.bit_length())]
}


def borrowed_bytes(nbytes: int) -> int:
    """What `borrow` takes for so many bytes."""
    return 1 << (nbytes - 1).bit_length() if _SMALLEST <= nbytes <= _LARGEST else nbytes


def borrow(nbytes: int) -> np.ndarray:
    """A dirty uint8 array that may be longer than asked. It need not be given back."""
    if not _SMALLEST <= nbytes <= _LARGEST:
        return fresh_bytes(nbytes)
    size = 1 << (nbytes - 1).bit_length()
    try:
        return _spares[size].pop()
    except IndexError:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


def give_back(buffer: np.ndarray) -> None:
    """Nothing may use it, or a view of it, afterwards."""
    if (spares := _spares.get(len(buffer))) is not None:
        spares.append(buffer)


def call_allocating(nbytes: int, function: Callable[[], object]) -> None:
    """Calls a library that takes `nbytes` from malloc itself.

    If that is much, it runs on the decoding thread that last made a call of about this size. So only as many arenas
    grow as there are calls at once, which the budget limits.
    """
    if nbytes < _WORTH_A_THREAD or threading.current_thread() is threading.main_thread():
        function()
        return
    if (pool := getattr(_own, "pool", None)) is None:
        pool = _own.pool = _pools.setdefault(os.getpid(), _Pool())
    idle = pool.idle[nbytes.bit_length() // 2]
    try:
        decoder = idle.pop()
    except IndexError:
        decoder = _Decoder()
    error = decoder.call(functools.partial(contextvars.copy_context().run, function))
    idle.append(decoder)
    if error:
        try:
            raise error
        finally:
            del error  # or its traceback would hold the caller's buffers in a cycle


class _Decoder:
    """A thread that makes one call at a time."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="voxfeed-decode", daemon=True).start()

    def call(self, function: Callable[[], object] | None) -> BaseException | None:
        """Gives what the function raised. None ends the thread."""
        self._calls.put(function)
        return self._errors.get()

    def _serve(self) -> None:
        while function := self._calls.get():
            errors: list[BaseException | None] = [None]
            try:
                function()
            except BaseException as error:
                errors[0] = error
            del function  # it holds buffers
            self._errors.put(errors.pop())
        self._errors.put(None)


class _Pool:
    """Each thread that has used it holds it, so its decoders end with the last of those."""

    def __init__(self) -> None:
        self.idle: dict[int, list[_Decoder]] = collections.defaultdict(list)
        on_collection(self, _end, self.idle, os.getpid())


def _end(idle: dict[int, list[_Decoder]], process: int) -> None:
    if process == os.getpid():  # a fork has none of the threads
        for decoder in [decoder for decoders in idle.values() for decoder in decoders]:
            decoder.call(None)


_own = threading.local()
_pools: weakref.WeakValueDictionary[int, _Pool] = weakref.WeakValueDictionary()
