"""The way in to tensorstore, which writes Zarr, with the guard against forks.

tensorstore aborts a child that uses it after a fork of a process in which its threads have started.
"""

import os
from types import ModuleType
from typing import Any

from voxfeed.errors import ReadError
from voxfeed.util.extras import require

_started_in: int | None = None


def create(name: str, location: str, metadata: dict[str, Any]) -> Any:
    """A new Zarr v2 array."""
    tensorstore = started(name)
    # Nothing sees the store until it is renamed, so each chunk need not be flushed to disk on its own.
    context = tensorstore.Context({"file_io_sync": False})
    return tensorstore.open(_spec(location, metadata), create=True, context=context).result()


def _spec(location: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {
        "driver": "zarr3" if metadata.get("zarr_format") == 3 else "zarr",
        "metadata": metadata,
        "kvstore": {"driver": "file", "path": os.path.join(location, "")},
    }


def has_started() -> bool:
    """Whether a fork of this process could no longer use tensorstore."""
    return _started_in is not None


def started(name: str) -> ModuleType:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise ReadError(
            f"{name}: Zarr cannot be written in a process forked from one that has written any. "
            'Use vf.DataLoader, or give torch\'s DataLoader multiprocessing_context="spawn".'
        )
    _started_in = os.getpid()
    return require("tensorstore", name)
