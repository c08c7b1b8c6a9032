"""Chunks of an HDF5 dataset. h5py finds them; they are decoded outside its lock and the GIL, to a bounded size."""

import atexit
import contextlib
import functools
import gc
import io
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB
from voxfeed.util import compat
from voxfeed.util.extras import require
from voxfeed.util.windows import Window, cells, relative

DEFLATE, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000
_CHECKSUM_BYTES = 4
_OPEN_DATASETS = 32
_METADATA_CACHE_BYTES = 128 * KIB
_one_remote_call = threading.RLock()


class Chunks:
    def __init__(self, file: File, dataset: Any, filters: list[int]) -> None:
        self._file, self._key, self._chunk, self._dtype = file, dataset.name, dataset.chunks, dataset.dtype
        self._filters = filters
        # Versions of HDF5 differ on whether a chunk's address counts the user block.
        self._fetches = file.is_remote and not dataset.file.userblock_size
        self._decodes = set(filters) <= {DEFLATE, SHUFFLE, FLETCHER32, LZF} and has_plain_type(dataset)

    def read(self, window: Window, out: np.ndarray) -> None:
        """Fills `out`, which may be strided."""
        calling = collector_paused if self._file.is_remote else contextlib.nullcontext
        with calling():
            dataset = _open_dataset(self._file, self._key)
        for cell in cells(window, self._chunk):
            corner = tuple([s.start - s.start % n for s, n in zip(cell, self._chunk, strict=True)])
            if self._fetches and self._decodes:
                chunk = self._fetched_chunk(dataset, corner)
            else:
                with calling():
                    chunk = self._stored_chunk(dataset, corner)
            if chunk:
                inside = tuple([slice(s.start - c, s.stop - c) for s, c in zip(cell, corner, strict=True)])
                out[relative(cell, window)] = self._decode(*chunk)[inside]
            else:
                load_filters(self._file.path, self._filters)
                with calling():
                    out[relative(cell, window)] = dataset[cell]

    def _fetched_chunk(self, dataset: Any, corner: tuple[int, ...]) -> tuple[int, bytes] | None:
        """Outside h5py's lock, so that requests overlap."""
        with collector_paused():
            place = dataset.id.get_chunk_info_by_coord(corner)
        if place.byte_offset is None:
            return None
        self._file.require(place.byte_offset + place.size)
        return place.filter_mask, self._file.read(place.byte_offset, place.size)

    def _stored_chunk(self, dataset: Any, corner: tuple[int, ...]) -> tuple[int, bytes] | None:
        """None leaves the chunk to h5py, which gives the fill value if it was never written and raises otherwise."""
        try:
            return compat.read_hdf5_chunk(dataset, corner) if self._decodes else None
        except (RuntimeError, OSError, MemoryError):
            return None

    def _decode(self, skipped: int, data: Any) -> np.ndarray:
        import imagecodecs

        itemsize = self._dtype.itemsize
        nbytes = math.prod(self._chunk) * itemsize
        for position, kind in reversed(list(enumerate(self._filters))):
            if skipped >> position & 1:
                continue
            data = np.frombuffer(data, np.uint8)
            if kind == SHUFFLE:
                data = _unshuffled(data, itemsize)
            elif kind == FLETCHER32:
                data, stored = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:].tobytes()
                if imagecodecs.h5checksum_fletcher32(data) != int.from_bytes(stored, "little"):
                    raise self._damaged("fails its checksum")
            else:
                decode = imagecodecs.deflate_decode if kind == DEFLATE else imagecodecs.lzf_decode
                try:
                    data = decode(data, out=np.empty(nbytes + _CHECKSUM_BYTES, np.uint8).data)
                except RuntimeError as error:
                    raise self._damaged("is damaged, or inflates past its declared size") from error
        if len(data) != nbytes:
            raise self._damaged(f"has {len(data):,} bytes where {nbytes:,} are declared")
        return np.frombuffer(data, self._dtype).reshape(self._chunk)

    def _damaged(self, cause: str) -> ReadError:
        return ReadError(f"{self._file.path}: a chunk of {self._key!r} {cause}. Copy or download the file again.")


def _unshuffled(data: np.ndarray, itemsize: int) -> np.ndarray:
    count = len(data) // itemsize
    result = data.copy()  # bytes after the last whole value stay where they are
    for byte in range(itemsize):
        result[byte : count * itemsize : itemsize] = data[byte * count : (byte + 1) * count]
    return result


def has_plain_type(dataset: Any) -> bool:
    """Whether the stored bytes are those of the NumPy dtype. HDF5 also has 12-bit integers and floats of its own."""
    import h5py

    return dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For h5py calls that may wait for the network. Its thread would wait for h5py's lock to collect h5py's objects."""
    with _one_remote_call:
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()


def load_filters(name: str, filters: list[int]) -> None:
    h5py = require("h5py", name)
    if missing := [kind for kind in filters if not h5py.h5z.filter_avail(kind)]:
        try:
            import hdf5plugin  # noqa: F401  importing it registers Blosc, zstd, LZ4, bitshuffle and more
        except ImportError as error:
            raise ReadError(f"{name}: needs the HDF5 filter {missing[0]}. Run: pip install hdf5plugin") from error


@functools.lru_cache(_OPEN_DATASETS)
def _open_dataset(file: File, key: str) -> Any:
    handle = require("h5py", file.path).File(_Unheld(file), "r", rdcc_nbytes=0)
    config = handle.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    handle.id.set_mdc_config(config)
    return handle[key]


atexit.register(_open_dataset.cache_clear)  # HDF5 would call back into an interpreter that has ended


class _Unheld(io.RawIOBase):
    """A stream that holds no descriptor and no lock, so it survives a fork and never keeps a writer out."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._file.size - self._position)]
        if len(view):
            with self._file.open(buffering=0) as stream:
                self._file.read_exactly(stream, self._position, view)
        self._position += len(view)
        return len(view)
