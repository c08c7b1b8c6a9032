"""Every use of tensorstore: how stores are addressed, a bounded set of open arrays, and the guard against forks."""

import functools
import os
from types import ModuleType
from typing import Any

from voxfeed.errors import ReadError
from voxfeed.formats.files import File
from voxfeed.formats.reader import require

_OPEN_ARRAYS = 256
_used_by: int | None = None  # the process that started tensorstore's threads


def kvstore(location: str) -> dict[str, Any]:
    """The spec of the key-value store at a location."""
    return {"driver": "file", "path": os.path.join(location, "")}


def library(name: str) -> ModuleType:
    global _used_by
    if _used_by not in (None, os.getpid()):
        raise ReadError(
            f"{name}: Zarr cannot be used in a process forked from one that has used it, as tensorstore would abort. "
            'Use vf.DataLoader, or give torch\'s DataLoader multiprocessing_context="spawn".'
        )
    module = require("tensorstore", name)
    _used_by = os.getpid()
    return module


def array(name: str, location: str, driver: str, metadata: File) -> Any:
    """The open array whose metadata is that file, as it was when first seen."""
    return _open(library(name), location, driver, metadata)


def create(name: str, location: str, metadata: dict[str, Any]) -> Any:
    """A new Zarr v2 array."""
    tensorstore = library(name)
    spec = {"driver": "zarr", "kvstore": kvstore(location), "metadata": metadata}
    # Nothing sees the store until it is renamed, so each chunk need not be flushed to disk on its own.
    return tensorstore.open(spec, create=True, context=tensorstore.Context({"file_io_sync": False})).result()


@functools.lru_cache(_OPEN_ARRAYS)
def _open(tensorstore: ModuleType, location: str, driver: str, metadata: File) -> Any:
    spec = {"driver": driver, "kvstore": kvstore(location)}
    return tensorstore.open(spec, open=True, read=True, write=False, context=_context(tensorstore)).result()


@functools.cache
def _context(tensorstore: ModuleType) -> Any:
    return tensorstore.Context({"cache_pool": {"total_bytes_limit": 0}})  # voxfeed's chunk cache decides what is kept
