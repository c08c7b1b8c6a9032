"""A cache's folder holds a shelf for each recipe, and a shelf holds an entry for each sample.

Whoever uses a shelf holds a shared lock on it, and only a shelf that nobody holds loses sound entries. Only files
whose names, and whose folder's name, are of voxfeed's making are ever removed.
"""

import contextlib
import os
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from voxfeed.datasets.cache.entry import read_header
from voxfeed.datasets.cache.stamps import SHELF_NAME
from voxfeed.memory.folders import cache_folder

ENTRY, PART = ".entry", ".part"
LEDGER = ".voxfeed-size"
_LOCK = ".lock"
_OWN_FILE = re.compile(r"[0-9a-f]{32}(\.entry|\.[0-9a-f]{16}\.part)")


class Usage(NamedTuple):
    """What one recipe keeps on disk. `last_used` is a Unix time, and may lag by a day."""

    path: Path
    description: str
    entries: int
    nbytes: int
    last_used: float
    in_use: bool


class Stored(NamedTuple):
    used: float
    nbytes: int
    path: str


class Lock:
    """A lock on a file, held until `release` or until nothing refers to it. A process that dies lets go."""

    def __init__(self, path: str) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if not os.path.exists(path):
                raise error
            self.descriptor = os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, self.descriptor)

    def release(self) -> None:
        """Closing alone would leave the lock with a child that was forked meanwhile, for as long as that lives."""
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self._close()

    def take(self, *, alone: bool, wait: bool = True) -> bool:
        """False if others hold it, or the file system has no locks."""
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            return False
        return True


def default_folder() -> Path:
    return cache_folder() / "datasets"


def usage(folder: str | os.PathLike[str] | None = None) -> list[Usage]:
    """The caches in a folder that was given to `.cache`, or in the default one. The latest used comes first."""
    found = []
    for shelf in shelves_in(_chosen(folder)):
        files = stored_in(shelf)
        entries = [file for file in files if file.path.endswith(ENTRY)]
        # Reading the entry that was used last does not make any other look fresh.
        about = str(read_header(max(entries).path).get("about", "")) if entries else ""
        with unused(shelf) as is_unused:
            sizes = (len(entries), sum(file.nbytes for file in files))
            found.append(Usage(Path(shelf), about, *sizes, max(files).used if files else 0.0, not is_unused))
    return sorted(found, key=lambda each: -each.last_used)


def clear(folder: str | os.PathLike[str] | None = None) -> int:
    """Removes the caches that `usage` lists, except those in use, and returns the bytes freed. Other files stay."""
    freed, folder = 0, _chosen(folder)
    for shelf in shelves_in(folder):
        with unused(shelf) as is_unused:
            if is_unused or sys.platform == "win32":
                freed += sum(file.nbytes for file in stored_in(shelf) if removed(file.path))
                remove_if_empty(shelf)
    if not shelves_in(folder):
        removed(os.path.join(folder, LEDGER))
    return freed


def shelves_in(folder: str) -> list[str]:
    return sorted(e.path for e in _listing(folder) if SHELF_NAME.fullmatch(e.name) and e.is_dir(follow_symlinks=False))


def stored_in(shelf: str, suffix: str = "") -> list[Stored]:
    files = []
    for entry in _listing(shelf):
        if entry.name.endswith(suffix) and _OWN_FILE.fullmatch(entry.name):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                files.append(Stored(max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    return files


def lease(shelf: str) -> Lock | None:
    """Makes the shelf, and keeps its entries there. None if the folder cannot be written and has no such shelf."""
    for _ in range(100):
        try:
            try:
                lock = Lock(os.path.join(shelf, _LOCK))
            except FileNotFoundError:
                os.makedirs(shelf, exist_ok=True)
                continue
            lock.take(alone=False)
            if os.fstat(lock.descriptor).st_nlink:  # or else it was cleared meanwhile
                return lock
        except OSError:
            break
    return None


@contextlib.contextmanager
def unused(shelf: str) -> Iterator[bool]:
    """Whether nobody holds the shelf. If so, nobody can until the block ends."""
    try:
        lock = Lock(os.path.join(shelf, _LOCK))
    except OSError:
        yield False
        return
    try:
        yield lock.take(alone=True, wait=False) and os.fstat(lock.descriptor).st_nlink > 0
    finally:
        lock.release()


def remove_if_empty(shelf: str) -> None:
    with contextlib.suppress(OSError):
        if os.listdir(shelf) == [_LOCK]:
            os.unlink(os.path.join(shelf, _LOCK))
            os.rmdir(shelf)


def removed(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def _chosen(folder: str | os.PathLike[str] | None) -> str:
    return os.path.abspath(os.path.expanduser(default_folder() if folder is None else folder))


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
