"""HDF5, and what is built on it: MATLAB 7.3, NeXus and NetCDF-4.

`key=` picks a dataset; a file with one image needs none. Contiguous data is read by window, chunked data by chunk,
with small chunks taken together. External links and virtual datasets are followed. Axes are in h5py's order (the
reverse of MATLAB's), named by dimension labels or an `axes` or `axistags` attribute if there are any. The spacing is
`element_size_um`, or comes from the extents of an Imaris file. No descriptor or lock is held between reads.

Limits: a chunk may be 2 GiB. gzip, LZF and szip are decoded; Blosc, zstd, LZ4 and others need hdf5plugin. Attributes
such as NetCDF's `scale_factor` are not applied. Needs h5py.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.formats import imaris
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.axis_names import letters_of
from voxfeed.formats.hdf5_chunks import Chunks, collector_paused, has_plain_type, load_filters
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.formats.length_units import unit_meta
from voxfeed.formats.reader import GridReader, Header, Options, Reader, Source, naming_errors
from voxfeed.formats.stored import Part, StoredArray
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.io.files import File
from voxfeed.memory.sizes import MIB
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.threads import overlapped
from voxfeed.util.windows import Window

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MINC_IMAGE = "minc-2.0/image/0/image"
_LARGEST_MATRIX = 4
_INDIRECT_UNIT = 4 * MIB

_Geometry = tuple[tuple[float, ...], np.ndarray | None, str | None]  # spacing, affine and unit
_UNKNOWN: _Geometry = ((1.0, 1.0, 1.0), None, None)


class Hdf5Reader(GridReader):
    _tag = Tag("Hdf5Reader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if source.file is None or not _has_signature(source.file, source.head):
            return None
        with _opened(source.file) as handle:
            dataset = _select(source.name, handle, options.key)
            if source.file.is_remote and dataset.id.fileno != handle.id.fileno:
                raise _in_other_files(source.name)
            return cls(source.name, source.file, dataset, options)

    def __init__(self, name: str, file: File, dataset: Any, options: Options) -> None:
        self.name = name
        holder = file if file.is_remote else File.at(dataset.file.filename)  # another, behind an external link
        sources = _source_files(name, holder, dataset)
        self.files = tuple(dict.fromkeys((file, holder, *sources)))
        dtype = value_dtype(name, dataset.dtype)
        extent = imaris.extent_of(name, dataset)
        self._axes = axes = Axes.of(name, extent.size if extent else dataset.shape, options.axes or _letters(dataset))
        is_plain = not sources and axes.stored_shape == dataset.shape and has_plain_type(dataset)
        self._data: StoredArray | Chunks | _Indirect
        if dataset.chunks:
            properties = dataset.id.get_create_plist()
            filters = [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]
            load_filters(name, filters)
            self._data = Chunks(holder, dataset, filters)
            unit = grouped(axes.unit(dataset.chunks), axes.shape, dtype.itemsize)
            scratch = 3 * chunk_bytes(name, dataset.chunks, dtype.itemsize)
        elif is_plain and dataset.id.get_storage_size() and dataset.id.get_offset():
            part = Part(holder, dataset.id.get_offset())
            self._data = StoredArray(name, axes, dtype if dtype.itemsize == 1 else dataset.dtype, "raw", [part])
            unit, scratch, self._direct = None, self._data.scratch, self._data.layout
        else:
            self._data = _Indirect(holder, dataset.name)
            unit = grouped((1, 1, 1, 1), axes.shape, dtype.itemsize, _INDIRECT_UNIT)
            scratch = 3 * math.prod(unit) * dtype.itemsize
        spacing, affine, length_unit = _within(extent, axes) if extent else _element_size(dataset, axes)
        meta = {"format": "hdf5", "key": dataset.name, "chunks": dataset.chunks, **unit_meta(length_unit)}
        meta |= axes.meta()
        self.header = Header(axes.shape, dtype, axes.planar, spacing, affine, meta, unit, scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        if isinstance(self._data, StoredArray):
            self._data.fill(window, out)
        else:
            self._read(self._axes.pieces(window, out))

    def fill_channels(self, numbers: list[int], space: Window, out: np.ndarray) -> None:
        chunk = self.header.meta["chunks"] or self._axes.stored_shape
        self._read(self._axes.picked_pieces(numbers, space, chunk, out))

    def _read(self, pieces: Iterable[tuple[Window, np.ndarray]]) -> None:
        assert not isinstance(self._data, StoredArray)
        try:
            with naming_errors(self.name):
                for stored, target in pieces:
                    self._data.read(stored, target)
        finally:
            for file in self.files:
                if not file.is_remote:  # there each answer is checked
                    file.check()


class _Indirect:
    """Data that only HDF5 can locate: virtual, external, compact, never written, or of an unusual type."""

    def __init__(self, file: File, key: str) -> None:
        self._file, self._key = file, key

    def read(self, window: Window, out: np.ndarray) -> None:
        with _opened(self._file) as handle:
            out[...] = handle[self._key][window]


def _has_signature(file: File, head: bytes) -> bool:
    """It lies at 0, or after a user block of 512 bytes times a power of two."""
    offsets = [0, *(1 << power for power in range(9, file.size.bit_length()))]
    if any(head.startswith(_SIGNATURE, offset) for offset in offsets):
        return True
    if file.is_remote:
        return _SIGNATURE in overlapped(lambda at: file.read(at, len(_SIGNATURE)), offsets)
    with file.open(buffering=0) as stream:
        return any(stream.seek(at) and stream.read(len(_SIGNATURE)) == _SIGNATURE for at in offsets if at >= len(head))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    h5py = require("h5py", file.path)
    if file.is_remote:
        with collector_paused(), file.open() as stream, h5py.File(stream, "r") as handle:
            yield handle
        return
    try:
        handle = h5py.File(file.path, "r", locking=False)
    except OSError:  # if this process has the file open already, HDF5 insists on the same locking
        handle = h5py.File(file.path, "r")
    with handle:
        if handle.mode != "r":
            raise ReadError(f"{file.path}: is open for writing. Close it first, or give vf.open the h5py dataset.")
        yield handle


def _select(name: str, handle: Any, key: str | int | None) -> Any:
    import h5py

    if key is None and _MINC_IMAGE in handle:
        raise ReadError(
            f"{name}: is a MINC file, whose scaling and geometry are not read. Convert it with mnc2nii, or pass "
            f"key={_MINC_IMAGE!r} for the stored numbers."
        )
    node = handle.get(imaris.FULL_SIZE, handle) if key is None else handle.get(str(key))
    if node is None:
        raise no_such_key(name, key, _images(handle))
    if isinstance(node, h5py.Dataset):
        return node
    if len(keys := _images(node)) != 1:
        raise choose_a_key(name, [os.path.join(node.name, key).lstrip("/") for key in keys])
    return node[keys[0]]


def _images(group: Any) -> list[str]:
    """The paths of datasets that look like images. Tables of a few numbers, such as an affine, count last."""
    import h5py

    paths: list[str] = []
    group.id.links.visit(lambda path: paths.append(path.decode("utf-8", "surrogateescape")))
    found: dict[Any, tuple[str, bool]] = {}
    for path in paths:
        node = None if path.startswith("#") else group.get(path)  # MATLAB keeps its internals under #refs#
        if isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf" and len(node.shape or ()) >= 2:
            minor = sum(n > 1 for n in node.shape) < 2 or (node.ndim == 2 and max(node.shape) <= _LARGEST_MATRIX)
            found.setdefault(node.id, (path, minor))  # links to one dataset count once
    return [path for path, minor in found.values() if not minor] or [path for path, _ in found.values()]


def _in_other_files(name: str) -> ReadError:
    return ReadError(f"{name}: its data is in other files, which are not followed on a server. Open those instead.")


def _source_files(name: str, holder: File, dataset: Any) -> list[File]:
    """The files behind a virtual or external dataset. HDF5 would give fill values for one that is missing."""
    if holder.is_remote and (dataset.is_virtual or dataset.external):
        raise _in_other_files(name)
    if not dataset.is_virtual:
        return [File.at(path) for path, _, _ in dataset.external or ()]
    files = []
    for path, key in dict.fromkeys((source.file_name, source.dset_name) for source in dataset.virtual_sources()):
        places = (os.path.join(os.path.dirname(holder.path), path), path)
        found = holder.path if path == "." else next(filter(os.path.isfile, places), None)
        if found is None:
            raise MissingFileError(f"{name}: its virtual dataset needs {path!r}, which is missing. Put it beside it.")
        with _opened(file := File.at(found)) as handle:
            if key not in handle:
                raise ReadError(f"{name}: its virtual dataset needs {key!r} in {path!r}, which is missing. Restore it.")
        files.append(file)
    return files


def _letters(dataset: Any) -> str | None:
    def text(value: Any) -> Any:
        return value.decode("utf-8", "replace") if isinstance(value, bytes) else value

    namings = [text(dataset.attrs.get("axes")), [text(label) for label in dataset.attrs.get("DIMENSION_LABELS", ())]]
    with contextlib.suppress(KeyError, TypeError, ValueError):  # ilastik's
        namings.append([axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]])
    return next(filter(None, (letters_of(names, dataset.ndim) for names in namings)), None)


def _within(extent: imaris.Extent, axes: Axes) -> _Geometry:
    if not (extent.low and extent.high):
        return _UNKNOWN
    sizes = np.subtract(extent.high, extent.low) / extent.size
    steps = [step or 1.0 for step in axes.spatial(sizes.tolist(), 1.0)]
    affine = np.diag([*steps[::-1], 1.0])
    affine[:3, 3] = axes.spatial((extent.low + sizes / 2).tolist(), 0.0)[::-1]
    return tuple(map(abs, steps)), affine, extent.unit


def _element_size(dataset: Any, axes: Axes) -> _Geometry:
    sizes = np.ravel(dataset.attrs.get("element_size_um", ()))
    if sizes.dtype.kind not in "iuf" or len(sizes) < 2:
        return _UNKNOWN
    steps = [float(str(size)) if 0 < size < math.inf else 1.0 for size in sizes]  # float32 0.15 stays 0.15
    return axes.spatial(steps, 1.0) if len(steps) == dataset.ndim > 3 else tuple([1.0, *steps][-3:]), None, "um"
