"""The way in to tensorstore: how stores are addressed, a bounded set of open arrays, and the guard against forks.

tensorstore aborts a child that uses it after a fork of a process in which its threads have started. Describing an
array starts none, so a process that has only opened stores can still fork.
"""

import functools
import json
import os
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.io.files import File
from voxfeed.util.extras import require

if TYPE_CHECKING:
    from voxfeed.io.remote.stores import RemoteArray

_OPEN_ARRAYS = 256
_started_in: int | None = None


class ArrayAt(NamedTuple):
    """A Zarr array, as it was when its metadata was first seen."""

    location: str
    metadata: str  # as JSON


def describe(name: str, metadata: dict[str, Any]) -> Any:
    """A `tensorstore.Spec` with the shape, dtype and chunk layout."""
    return require("tensorstore", name).Spec(_spec(os.sep, _for_decoding(metadata)))


def array_at(name: str, location: str, metadata: dict[str, Any], file: File) -> "ArrayAt | RemoteArray":
    metadata = _for_decoding(metadata)
    if file.is_remote:
        from voxfeed.io.remote.stores import RemoteArray

        return RemoteArray(name, location, metadata, file)
    return ArrayAt(location, json.dumps(metadata))


def read_into(name: str, array: "ArrayAt | RemoteArray", window: tuple[slice, ...], out: np.ndarray) -> None:
    """Decodes straight into `out`, which may be strided."""
    tensorstore = started(name)
    if not isinstance(array, ArrayAt):
        array.read_into(tensorstore, window, out)
        return
    part = _open(tensorstore, array)[window].translate_to[0]
    target = out.view(bool) if part.dtype.name == "bool" else out
    tensorstore.array(target, context=_context(tensorstore), copy=False, write=True).write(part).result()


def create(name: str, location: str, metadata: dict[str, Any]) -> Any:
    """A new Zarr v2 array."""
    tensorstore = started(name)
    # Nothing sees the store until it is renamed, so each chunk need not be flushed to disk on its own.
    context = tensorstore.Context({"file_io_sync": False})
    return tensorstore.open(_spec(location, metadata), create=True, context=context).result()


def _for_decoding(metadata: dict[str, Any]) -> dict[str, Any]:
    """Without what zarr writes, tensorstore refuses and decoding does not need: attributes may hold NaN."""
    kept = {field: value for field, value in metadata.items() if field != "attributes"}
    if isinstance(compressor := kept.get("compressor"), dict) and compressor.get("id") == "zstd":
        kept["compressor"] = {option: value for option, value in compressor.items() if option != "checksum"}
    return kept


def _spec(location: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {
        "driver": "zarr3" if metadata.get("zarr_format") == 3 else "zarr",
        "metadata": metadata,
        "kvstore": {"driver": "file", "path": os.path.join(location, "")},
    }


def started(name: str) -> ModuleType:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise ReadError(
            f"{name}: Zarr cannot be used in a process forked from one that has read or written it. "
            'Use vf.DataLoader, or give torch\'s DataLoader multiprocessing_context="spawn".'
        )
    _started_in = os.getpid()
    return require("tensorstore", name)


@functools.lru_cache(_OPEN_ARRAYS)
def _open(tensorstore: ModuleType, array: ArrayAt) -> Any:
    spec, context = _spec(array.location, json.loads(array.metadata)), _context(tensorstore)
    return tensorstore.open(spec, open=True, assume_metadata=True, read=True, write=False, context=context).result()


@functools.cache
def _context(tensorstore: ModuleType) -> Any:
    return tensorstore.Context({"cache_pool": {"total_bytes_limit": 0}})  # voxfeed's chunk cache decides what is kept
