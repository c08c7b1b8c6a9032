"""The count of bytes held against a limit. Whoever holds some has a `Reservation`; nothing else moves the count."""

import threading
from collections import defaultdict
from collections.abc import Callable

from voxfeed.util import compat


class Budget:
    """Its lock also guards the caches that hold its bytes, so that counts and contents change together.

    `changed` is notified when bytes may have come free.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.used = 0
        self.evictable = 0  # of those
        self.by_use: defaultdict[str, int] = defaultdict(int)
        self.peak = 0
        self.peak_by_use: dict[str, int] = {}
        # Each frees one thing that is cheap to lose and returns True, or has nothing to free. Tried in order.
        self.evictors: list[Callable[[], bool]] = []

    @property
    def obtainable(self) -> int:
        """What would be free if everything evictable were evicted."""
        return self.limit - self.used + self.evictable

    def unless_busy(self, function: Callable[[], object], within: float = 0.0) -> None:
        """Calls a function under the lock, if that is free. For finalizers, which the collector may run anywhere."""
        if compat.is_held_by_this_thread(self.lock):
            return
        try:
            if self.lock.acquire(timeout=within):
                function()
        finally:
            try:  # noqa: SIM105  Ctrl-C can come at any call, so there is none before this one
                self.lock.release()
            except RuntimeError:
                pass


class Reservation:
    """Bytes that are counted for one use. As a context manager, it is released at the end of the block.

    Growing evicts what it must and never waits: the budget's `peak` records any overshoot. A scheduler is what waits
    for room. Bytes that are `evictable` count as obtainable, and their owner adds a way to free them to `evictors`.
    """

    __slots__ = ("_budget", "_evictable", "_use", "nbytes")

    def __init__(self, budget: Budget, use: str, *, evictable: bool = False) -> None:
        self._budget, self._use, self._evictable = budget, use, evictable
        self.nbytes = 0

    def resize(self, nbytes: int) -> None:
        with self._budget.lock:
            self.add(nbytes - self.nbytes)

    def add(self, nbytes: int) -> None:
        """Resizes by so many bytes, which may be negative."""
        budget = self._budget
        with budget.lock:
            if nbytes > 0:
                while budget.used + nbytes > budget.limit and any(evict() for evict in budget.evictors):
                    pass
            self._count(nbytes)
            if budget.used > budget.peak:
                budget.peak, budget.peak_by_use = budget.used, dict(budget.by_use)
            if nbytes < 0 and not self._evictable:
                budget.changed.notify_all()

    def transfer(self, to: "Reservation", nbytes: int) -> None:
        """Adds `nbytes` to another, out of this one as far as that goes. Nobody else can take them in between."""
        with self._budget.lock:
            moved = nbytes if nbytes < self.nbytes else self.nbytes
            self._count(-moved)
            to._count(moved)
            if nbytes > moved:
                to.add(nbytes - moved)

    def release(self) -> None:
        if self.nbytes:
            self.resize(0)

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _count(self, nbytes: int) -> None:
        """It makes no call, so Ctrl-C cannot leave it half done."""
        budget = self._budget
        self.nbytes += nbytes
        budget.used += nbytes
        budget.by_use[self._use] += nbytes
        budget.evictable += nbytes * self._evictable
