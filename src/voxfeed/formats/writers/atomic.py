"""Puts a finished file or store in place, or leaves everything as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from voxfeed.errors import WriteError

_STORE_MARKERS = {"zarr.json", ".zgroup", ".zarray"}


@contextlib.contextmanager
def replacing(path: str, store: bool) -> Iterator[Path]:
    """A path to write to, in a hidden folder beside `path`. Writers may keep scratch files in that folder."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the new data
    _check_replaceable(target, store)
    new_parents = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".voxfeed-saving-", dir=target.parent))
        new, old = work / os.path.basename(path), work / "old"
        try:
            yield new
            if not store:
                _finish_file(new, target)
            elif target.exists():
                _check_replaceable(target, store)
                os.rename(target, old)  # a rename cannot replace a folder
            os.replace(new, target)
        finally:
            if old.exists() and not target.exists():
                os.rename(old, target)
            shutil.rmtree(work, ignore_errors=True)
    except BaseException:
        for parent in new_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


def _finish_file(new: Path, target: Path) -> None:
    with open(new, "r+b") as stream:
        os.fsync(stream.fileno())  # or a crash could leave the new name on an empty file
    with contextlib.suppress(OSError):
        shutil.copymode(target, new)


def _check_replaceable(target: Path, store: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        if store or not target.is_file():
            raise WriteError("something of another kind is already there. Remove it, or choose another path.")
        return
    entries = set(os.listdir(target))
    if not store or (entries and not entries & _STORE_MARKERS):
        raise WriteError("a folder is already there, and only a Zarr store is replaced by one. Choose another path.")
