"""Keeps the loaders' threads still while the process forks, as it does for torch's own DataLoader.

A child has only the forking thread. Any lock that another thread held at that moment stays locked there for good: that
of a module being imported, of Numba's compiler, of a cached property, of a decoder.
"""

import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from voxfeed.loading.scheduler import Scheduler

_LONGEST_WAIT_SECONDS = 30.0  # enough to compile a kernel

_schedulers: "set[weakref.ref[Scheduler]]" = set()
_still: "dict[int, list[Scheduler]]" = {}  # by the thread that is forking
_modules_seen = 0


def watch(scheduler: "Scheduler") -> None:
    _schedulers.add(weakref.ref(scheduler, _schedulers.discard))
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
    for reference in _schedulers.copy():
        if (scheduler := reference()) and scheduler.stand_still(deadline):
            still.append(scheduler)


def _carry_on() -> None:
    for scheduler in _still.pop(threading.get_ident(), ()):
        scheduler.carry_on()


def _leave_to_parent() -> None:
    _schedulers.clear()
    _still.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_carry_on, after_in_child=_leave_to_parent)
