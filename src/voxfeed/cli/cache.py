"""voxfeed cache: showing and clearing the DICOM index and the caches of datasets."""

import contextlib
import os
import re
import time
from typing import Any

from voxfeed.cli import terminal
from voxfeed.datasets import cache as caching
from voxfeed.datasets.wording import printable
from voxfeed.errors import MissingFileError, WriteError
from voxfeed.memory.folders import cache_folder
from voxfeed.memory.sizes import format_size

# The folder may be shared with other things, so only names of voxfeed's making count.
_INDEX_NAME = re.compile(r"[0-9a-f]{32}\.v[0-9]+(\.[0-9]+-[0-9]+\.partial)?")
Row = dict[str, Any]


def run(folders: list[str], clear: bool, as_json: bool) -> None:
    """Without `folders`, voxfeed's own folder: the index, and the caches that were given no directory."""
    for folder in folders:
        if not os.path.isdir(os.path.expanduser(folder)):
            raise MissingFileError(f"{folder}: no such folder. Give a directory that was passed to Dataset.cache.")
    folders = list(dict.fromkeys(os.path.realpath(os.path.expanduser(folder)) for folder in folders))
    before = rows = _rows(folders)
    if clear:
        for entry in [] if folders else _index_files():
            with contextlib.suppress(OSError):
                os.unlink(entry.path)
        for chosen in folders or [str(caching.default_folder())]:
            caching.clear(chosen)
        rows = _rows(folders)
    freed = max(0, _total(before) - _total(rows))
    if stuck := [row["path"] for row in rows if clear and row["bytes"] and not row["in_use"]]:
        raise WriteError(f"{stuck[0]}: cannot be cleared. Check its permissions. {format_size(freed)} were freed.")
    places = folders or [os.path.abspath(cache_folder())]
    if as_json:
        terminal.print_json({"folders": places, "caches": rows, "bytes": _total(rows), "freed_bytes": freed})
        return
    if clear:
        terminal.say(f"Freed {format_size(freed)}.")
    terminal.say(f"{', '.join(map(printable, places))}: {format_size(_total(rows))}", "bold")
    if rows:
        terminal.table(map(_cells, rows), ("what", "entries", "size", "last used", "folder"))
    if not clear and not folders:
        terminal.say("`voxfeed cache clear` empties it. For a cache with a directory of its own, add that directory.")


def _total(rows: list[Row]) -> int:
    return sum(row["bytes"] for row in rows)


def _cells(row: Row) -> tuple[str, ...]:
    used = "in use" if row["in_use"] else time.strftime("%Y-%m-%d", time.localtime(row["last_used"]))
    name = os.path.basename(row["path"])
    return row["description"][:200], f"{row['entries']:,}", format_size(row["bytes"]), used, name


def _index_files() -> list[os.DirEntry[str]]:
    try:
        with os.scandir(cache_folder() / "dicom") as entries:
            return [e for e in entries if _INDEX_NAME.fullmatch(e.name) and e.is_file(follow_symlinks=False)]
    except OSError:
        return []


def _rows(folders: list[str]) -> list[Row]:
    found = [
        ("dataset", usage) for folder in folders or [str(caching.default_folder())] for usage in caching.usage(folder)
    ]
    statuses = []
    for entry in [] if folders else _index_files():
        with contextlib.suppress(OSError):  # another process may be replacing it
            statuses.append(entry.stat())
    if statuses:
        nbytes, used = sum(s.st_size for s in statuses), max(max(s.st_atime, s.st_mtime) for s in statuses)
        found.insert(
            0, ("dicom", caching.Usage(cache_folder() / "dicom", "DICOM index", len(statuses), nbytes, used, False))
        )
    return [
        {
            "kind": kind,
            "path": os.path.abspath(usage.path),
            "description": usage.description,
            "entries": usage.entries,
            "bytes": usage.nbytes,
            "last_used": usage.last_used,
            "in_use": usage.in_use,
        }
        for kind, usage in found
    ]
