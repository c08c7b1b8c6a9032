"""A bounded table of small results that are worth remembering."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Memo:
    """Forgets the least recently used entries beyond `limit` bytes. Meant for module-level use, from any thread."""

    _ENTRY_BYTES = 1024  # a key, and the objects around a value

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._recover_from_fork)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._used = 0

    def _recover_from_fork(self) -> None:
        if self._lock.locked():
            self._reset()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._used = 0

    def get(self, key: Hashable | None) -> Any:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable | None, value: Any, nbytes: int) -> None:
        """A key of None marks a result that will not be asked for again."""
        if key is None:
            return
        nbytes += self._ENTRY_BYTES
        with self._lock:
            self._used += nbytes - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, nbytes)
            while self._used > self._limit:
                self._used -= self._entries.popitem(last=False)[1][1]
