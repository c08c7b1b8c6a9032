"""A decoder's temporary memory, kept out of malloc's arenas.

Each thread has an arena, which keeps what the thread frees. With many threads that is many times the budget.
"""

import collections
import contextvars
import mmap
import threading
from collections.abc import Callable

import numpy as np

from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.sizes import KIB, MIB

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

    If that is much, a thread is started for the call. It inherits the arena of one that has ended, so only as many
    arenas grow as there are calls at once, which the budget limits.
    """
    if nbytes < _WORTH_A_THREAD or threading.current_thread() is threading.main_thread():
        function()
        return
    errors: list[BaseException] = []

    def call() -> None:
        try:
            function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[call], name="voxfeed-decode", daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
