"""A cache's folder holds a shelf for each recipe, and a shelf holds an entry for each sample.

Whoever uses a shelf holds a shared lock on it, and only a shelf that nobody holds loses sound entries. Only files
whose names, and whose folder's name, are of voxfeed's making are ever removed.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from voxfeed.datasets.cache.entry import read_header
from voxfeed.datasets.cache.stamps import SHELF_NAME
from voxfeed.io.locks import Lock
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
        with unused(shelf, drops_empty=True) as is_unused:
            if is_unused:
                freed += sum(file.nbytes for file in stored_in(shelf) if removed(file.path))
    if not shelves_in(folder):
        removed(os.path.join(folder, LEDGER))
    return freed


def shelves_in(folder: str) -> list[str]:
    return sorted(e.path for e in _listing(folder) if SHELF_NAME.fullmatch(e.name) and e.is_dir(follow_symlinks=False))


def files_in(shelf: str) -> list[str]:
    """Its entries, finished or not, found without asking for the status of any."""
    return [entry.path for entry in _listing(shelf) if _OWN_FILE.fullmatch(entry.name)]


def stored(paths: Iterable[str]) -> list[Stored]:
    files = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            files.append(Stored(max(status.st_atime, status.st_mtime), status.st_size, path))
    return files


def stored_in(shelf: str) -> list[Stored]:
    return stored(files_in(shelf))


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
def unused(shelf: str, *, drops_empty: bool = False) -> Iterator[bool]:
    """Whether nobody holds the shelf. If so, nobody can until the block ends, when it may be removed if empty."""
    try:
        lock = Lock(os.path.join(shelf, _LOCK))
    except OSError:
        yield False
        return
    try:
        yield (is_unused := lock.take(alone=True, wait=False) and os.fstat(lock.descriptor).st_nlink > 0)
        with contextlib.suppress(OSError):
            if is_unused and drops_empty and os.listdir(shelf) == [_LOCK]:
                lock.remove()
                os.rmdir(shelf)
    finally:
        lock.release()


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
