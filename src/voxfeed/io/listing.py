"""Which names in a folder count, and in what order."""

import os
import re
from collections.abc import Iterable

from voxfeed.io.files import naming_os_errors
from voxfeed.io.paths import is_url

_NUMBER = re.compile(r"([0-9]+)")
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r"}


class Subfolder(str):
    """The name of a folder, in the listing of a bucket."""


def natural_key(text: str) -> tuple:
    """Sorts 2 before 10, and ignores case except to break ties."""
    parts = _NUMBER.split(text.casefold())
    return tuple([int(part) if position % 2 else part for position, part in enumerate(parts)]), text


def is_clutter(name: str) -> bool:
    """Whether a system or an editor, not the user, put a file or folder of this name there."""
    name = os.path.basename(name).lower()
    return name in _CLUTTER or name.startswith((".", "~$")) or name.endswith(("~", "zone.identifier"))


def visible_files(folder: str) -> tuple[str, ...]:
    """The paths of a folder's own files in natural order. A broken link is kept, so that it is reported."""
    if is_url(folder):
        return _in_bucket(folder, folders=False)
    with naming_os_errors(folder), os.scandir(folder) as entries:
        found = [entry for entry in entries if not is_clutter(entry.name) and not entry.is_dir()]
    return tuple([entry.path for entry in sorted(found, key=lambda entry: natural_key(entry.name))])


def visible_folders(folder: str) -> tuple[str, ...]:
    """The paths of the folders in a folder, in natural order."""
    if is_url(folder):
        return _in_bucket(folder, folders=True)
    with naming_os_errors(folder), os.scandir(folder) as entries:
        found = [entry.path for entry in entries if entry.is_dir() and not is_clutter(entry.name)]
    return tuple(sorted(found, key=natural_key))


def _in_bucket(folder: str, folders: bool) -> tuple[str, ...]:
    from voxfeed.io.remote.folders import names_in

    names = [name for name in names_in(folder) if isinstance(name, Subfolder) == folders]
    return tuple([f"{folder}/{name}" for name in sorted(names, key=natural_key)])


def some_names(paths: Iterable[str], most: int = 4) -> str:
    """The first few file names, for a message."""
    names = [os.path.basename(path) for path in paths]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
