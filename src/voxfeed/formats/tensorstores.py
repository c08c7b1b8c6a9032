"""The way in to tensorstore, which reads Zarr on servers and writes it, with the guard against forks.

tensorstore aborts a child that uses it after a fork of a process in which its threads have started. Describing an
array starts none, so a process that has only opened stores can still fork.
"""

import os
from types import ModuleType
from typing import TYPE_CHECKING, Any

from voxfeed.errors import ReadError
from voxfeed.io.files import File
from voxfeed.util.extras import require

if TYPE_CHECKING:
    from voxfeed.io.remote.stores import RemoteArray

_started_in: int | None = None


def remote_array(name: str, location: str, metadata: dict[str, Any], file: File) -> "RemoteArray":
    from voxfeed.io.remote.stores import RemoteArray

    metadata = _for_decoding(metadata)
    try:
        require("tensorstore", name).Spec(_spec(os.sep, metadata))
    except ValueError as error:
        cause = str(error).partition(" [source locations")[0]
        raise ReadError(f"{name}: tensorstore cannot decode this array ({cause}). Download the store.") from error
    return RemoteArray(name, location, metadata, file)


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


def has_started() -> bool:
    """Whether a fork of this process could no longer use tensorstore."""
    return _started_in is not None


def started(name: str) -> ModuleType:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise ReadError(
            f"{name}: Zarr cannot be fetched or written in a process forked from one that has done either. "
            'Use vf.DataLoader, or give torch\'s DataLoader multiprocessing_context="spawn".'
        )
    _started_in = os.getpid()
    return require("tensorstore", name)
