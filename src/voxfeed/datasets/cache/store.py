"""Loading and saving entries, within a size cap, beside other threads and processes."""

import contextlib
import errno
import hashlib
import math
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from voxfeed.datasets.cache import shelves
from voxfeed.datasets.cache.entry import FORMAT, Damaged, Draft, read_entry
from voxfeed.datasets.cache.ledger import Ledger
from voxfeed.datasets.cache.shelves import ENTRY, PART, Stored, removed
from voxfeed.datasets.cache.stamps import source_stamps
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.wording import warn
from voxfeed.errors import VoxfeedError
from voxfeed.memory.sizes import format_size

MISSING: Any = object()
_LOW_WATER = 0.9  # evicting somewhat further saves doing so again for the very next entry
_SAMPLED = 16  # of the entries of a full cache, to see whether many are long unused
_RETRY_SECONDS = 60.0
_LONG_UNUSED_SECONDS = 7 * 86_400


class Store:
    """One folder, as one `.cache` sees it."""

    def __init__(self, folder: str, max_size: int | None) -> None:
        self.folder, self.max_size = folder, max_size
        self._tidied: set[str] = set()
        self._warned: set[str] = set()
        self._has_checked = False
        self._refusal = (math.inf, 0.0)  # the size that found no room, and until when that stands

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Store, (self.folder, self.max_size)

    def shelf(self, recipe: str) -> "Shelf":
        path = os.path.join(self.folder, f"voxfeed-v{FORMAT}-{recipe}")
        if path not in self._tidied:
            self._tidied.add(path)
            self._has_checked, self._refusal = False, (math.inf, 0.0)
            self._tidy(path)
        return Shelf(self, path)

    def may_take(self, nbytes: float = math.inf) -> bool:
        """False for a while after an entry no larger than this found no room."""
        return nbytes < self._refusal[0] or time.monotonic() >= self._refusal[1]

    def refuse(self, nbytes: int, cause: str) -> None:
        self._refusal = (nbytes, time.monotonic() + _RETRY_SECONDS)
        self.warn_once("room", f"{cause}. Samples that are not in it are computed each time.")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(f"The cache in {self.folder} {message}")

    def reserve(self, path: str, nbytes: int) -> bool:
        """Makes a file of this size, if the cap allows."""
        if self.max_size is None:
            _create(path, nbytes)
            return True
        room = self.max_size - Ledger.SIZE - nbytes
        if room < 0:
            return False
        with Ledger(self.folder) as ledger:
            if ledger.total > room or not ledger.is_known or not self._has_checked:
                ledger.check()
                self._has_checked = True
            if ledger.total > room:
                self._evict(ledger, room * _LOW_WATER)
            if fits := ledger.total <= room:
                _create(path, nbytes)
                ledger.add(path, nbytes)
            return fits

    def _evict(self, ledger: Ledger, target: float) -> None:
        """Empties shelves that nobody holds, the longest unused first."""
        contents = {}
        for shelf in shelves.shelves_in(self.folder):
            with shelves.unused(shelf) as is_unused:
                if is_unused and (files := shelves.stored_in(shelf)):
                    contents[shelf] = sorted(files)
        for shelf in sorted(contents, key=lambda shelf: contents[shelf][-1]):
            if ledger.total <= target:
                break
            with shelves.unused(shelf, drops_empty=True) as is_unused:
                for file in contents[shelf] if is_unused else ():
                    if ledger.total > target:
                        ledger.remove(file)

    def _tidy(self, shelf: str) -> None:
        """Before its first use: what a crash left, and under a cap, what is long unused or lies beyond it."""
        with shelves.unused(shelf) as is_unused:
            paths = shelves.files_in(shelf) if is_unused else []
            paths = [path for path in paths if not (path.endswith(PART) and removed(path))]
            if paths and self.max_size is not None:
                with contextlib.suppress(OSError), Ledger(self.folder) as ledger:
                    ledger.check()
                    self._has_checked = True
                    _trim(paths, ledger, self.max_size - Ledger.SIZE)


class Shelf:
    """The entries of one recipe. None is evicted while this, or a Volume that it gave, is alive."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self.path, self._prefix = store, path, os.path.join(path, "")
        self._lease = shelves.lease(path)

    def has(self, name: str) -> bool:
        return os.path.exists(self._prefix + name + ENTRY)

    def is_writable(self) -> bool:
        """As far as can be told without trying."""
        if self._store.may_take() and not os.access(self._prefix, os.W_OK):
            self._store.refuse(0, "cannot be written. Give .cache a folder that can")
        return self._store.may_take()

    def load(self, name: str, is_right: Callable[[Any, dict[str, Any]], bool]) -> Any:
        """The sample, or MISSING. An entry is removed if it is damaged, outdated, or not right by its header."""
        path = self._prefix + name + ENTRY
        try:
            with open(path, "rb", buffering=0) as stream:
                with contextlib.suppress(Damaged):
                    sample, header = read_entry(stream, self._lease)
                    is_current = all(_state(source) == state for source, state in header["depends"].items())
                    if is_current and is_right(sample, header):
                        return sample
                status = os.fstat(stream.fileno())
            if os.path.samestat(status, os.stat(path)):  # once it is closed, since Windows removes no open file
                removed(path)
        except OSError:
            pass
        return MISSING

    def save(self, name: str, sample: Any, depends: list[str], notes: dict[str, Any], runner: Runner) -> bool:
        """`depends` lists files that the name does not cover. The first writer wins, so readers are not disturbed."""
        draft = Draft(sample, {"depends": {source: _state(source) for source in depends}, **notes})
        store, part = self._store, f"{self._prefix}{name}.{secrets.token_hex(8)}{PART}"
        if not store.may_take(draft.nbytes):
            return False
        try:
            if not os.path.isdir(self._prefix):  # removed by hand meanwhile
                self._lease = shelves.lease(self._prefix)
            if not store.reserve(part, draft.nbytes):
                store.refuse(draft.nbytes, f"has reached its max_size of {format_size(store.max_size or 0)}")
                return False
            draft.write(part, runner)
            _publish(part, self._prefix + name + ENTRY)
        except OSError as error:
            if isinstance(error, VoxfeedError):  # a source's fault, not the cache's
                raise
            size = draft.nbytes if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else 0
            store.refuse(size, f"cannot be written ({error.strerror or error}). Make room, or give another folder")
            return False
        finally:
            removed(part)
        return True


def _trim(paths: list[str], ledger: Ledger, cap: int) -> None:
    if ledger.total <= cap * _LOW_WATER:
        return
    some = paths[:: math.ceil(len(paths) / _SAMPLED)]
    if ledger.total <= cap and not any(map(_is_long_unused, shelves.stored(some))):
        return
    files = sorted(shelves.stored(paths))
    others = ledger.total - sum(file.nbytes for file in files)
    for file in files:
        if ledger.total - others > cap * (_LOW_WATER if _is_long_unused(file) else 1):
            ledger.remove(file)


def _is_long_unused(file: Stored) -> bool:
    return time.time() - file.used > _LONG_UNUSED_SECONDS


def _state(source: str) -> str:
    return hashlib.blake2b(ascii(source_stamps(source)).encode(), digest_size=16).hexdigest()


def _create(path: str, nbytes: int) -> None:
    with open(path, "xb") as stream:
        stream.truncate(nbytes)


def _publish(part: str, path: str) -> None:
    try:
        os.link(part, path)
    except OSError:  # another writer was first, or this file system has no links
        if not os.path.exists(path):
            os.replace(part, path)
