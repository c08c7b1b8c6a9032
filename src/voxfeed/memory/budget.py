"""The count of bytes held, by use, against a limit."""

import threading
import time
from collections import Counter
from collections.abc import Callable


class Budget:
    """Its lock also guards everything that holds its bytes, so that counts and holdings change together.

    Count only with the lock held. `changed` is notified when bytes may have come free.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.used = 0
        self.by_use: Counter[str] = Counter()
        self.peak = 0
        self.peak_by_use: dict[str, int] = {}
        # Each frees one thing that is cheap to lose and returns True, or has nothing to free. Tried in order.
        self.evictors: list[Callable[[], bool]] = []
        self.evictable = 0

    def is_lock_available(self, within: float = 0.0) -> bool:
        """For finalizers, which the collector may call inside the lock. If True, this thread does not hold it.

        They then take it by `with`. A bare `acquire` would keep it for good if Ctrl-C came as it returned.
        """
        deadline = time.monotonic() + within
        while self.lock.locked():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0005)
        return True

    @property
    def free(self) -> int:
        return self.limit - self.used

    @property
    def obtainable(self) -> int:
        """What would be free if everything evictable were evicted."""
        return self.limit - self.used + self.evictable

    def make_room(self, nbytes: int) -> None:
        while self.free < nbytes and any(evict() for evict in self.evictors):
            pass

    def take(self, nbytes: int, use: str) -> None:
        """Counts the bytes whether or not they fit, evicting first. `peak` records any overshoot."""
        self.make_room(nbytes)
        self.used += nbytes
        self.by_use[use] += nbytes
        if self.used > self.peak:
            self.peak, self.peak_by_use = self.used, dict(self.by_use)

    def give_back(self, nbytes: int, use: str) -> None:
        self.used -= nbytes
        self.by_use[use] -= nbytes
