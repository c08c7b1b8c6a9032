"""Keeps the loaders' threads still while the process forks, as it does for torch's own DataLoader.

A child has only the forking thread. Any lock that another thread held at that moment stays locked there for good: that
of a module being imported, of Numba's compiler, of a cached property, of a decoder.
"""

import os
import sys
import threading
import time
import weakref
from typing import Protocol

_LONGEST_WAIT_SECONDS = 30.0  # enough to compile a kernel


class Threads(Protocol):
    def stand_still(self, deadline: float) -> bool:
        """If True, `carry_on` must follow."""

    def carry_on(self) -> None: ...


_watched: set[weakref.ref[Threads]] = set()
_still: dict[int, list[Threads]] = {}  # by the thread that is forking
_modules_seen = 0


def watch(threads: Threads) -> None:
    _watched.add(weakref.ref(threads, _watched.discard))
    go_first()


def go_first() -> None:
    """The latest hook runs first. That of a library imported since would take a lock that the threads may yet need."""
    global _modules_seen
    if len(sys.modules) > _modules_seen and hasattr(os, "register_at_fork"):
        _modules_seen = len(sys.modules)
        os.register_at_fork(before=_stand_still)


def _stand_still() -> None:
    if threading.get_ident() in _still:
        return
    still = _still[threading.get_ident()] = []
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    for reference in _watched.copy():
        if (threads := reference()) and threads.stand_still(deadline):
            still.append(threads)


def _carry_on() -> None:
    for threads in _still.pop(threading.get_ident(), ()):
        threads.carry_on()


def _leave_to_parent() -> None:
    _watched.clear()
    _still.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_carry_on, after_in_child=_leave_to_parent)
