"""Zarr v2 and v3 folders, sharded or not, and OME-Zarr 0.1 to 0.5.

Read chunk by chunk (in a shard, by inner chunk), with small chunks taken together. A chunk that is absent holds the
fill value. `level=` picks a resolution. `key=` picks an array, an image of a bioformats2raw store or a plate, or labels
(`"labels/cells"` or `"cells"`); a group with one image needs none. Axes come from OME or the dimension names; time goes
to C. OME's scale and translation give the spacing and the affine, in the store's units (`meta["units"]`).

Limits: a chunk may be 2 GiB. Blosc, zstd, gzip, zlib and bzip2 are decoded; v2 filters and zipped stores are not.
A process that has read Zarr cannot do so again in a forked child. Needs tensorstore.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats import saved_geometry, tensorstores
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.axis_names import letters_of
from voxfeed.formats.reader import BackgroundReader, Header, Options, Reader, Source, SparseReader, naming_errors
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.formats.zarr_chunks import ChunkFiles, with_separator
from voxfeed.formats.zarr_tree import Image, Node, find_image, node_at
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_SHARD_INDEX_ENTRY_BYTES = 16


class ZarrReader(BackgroundReader, SparseReader):
    has_unlisted_files = True
    _tag = Tag("ZarrReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        root = node_at(source.folder) if source.folder else None
        return root and cls(source.name, find_image(source.name, root, options.key, options.level), options)

    def __init__(self, name: str, image: Image, options: Options) -> None:
        node = image.array
        self.name = name
        self.files = node.files + (image.group.files if image.group else ())
        spec = _describe(name, node)
        dtype = value_dtype(name, spec.dtype.numpy_dtype)
        self._axes = axes = Axes(name, spec.shape, options.axes or _letters(image, spec.rank))
        metadata = with_separator(image, spec.rank)
        self._array = tensorstores.array_at(name, node.location, metadata, node.files[0])
        self._chunk_files = ChunkFiles.of(node.location, metadata, spec.rank)
        self._fill_value = np.asarray(0 if spec.fill_value is None else spec.fill_value).astype(dtype).flat[0]

        chunk, shard = spec.chunk_layout.read_chunk.shape, spec.chunk_layout.write_chunk.shape
        unit = grouped(axes.unit(chunk), axes.shape, dtype.itemsize)
        chunks = math.ceil(math.prod(unit) / math.prod(map(min, chunk, axes.stored_shape)))
        # Each chunk of a unit may be in flight at once, as stored and as decoded.
        scratch = 2 * chunks * chunk_bytes(name, chunk, dtype.itemsize)
        scratch += 2 * chunk_bytes(name, (math.prod(shard) // math.prod(chunk),), _SHARD_INDEX_ENTRY_BYTES)

        spacing, affine = _geometry(name, image, axes)
        meta = {"format": "ome-zarr" if image.group else "zarr", "chunks": tuple(chunk)} | _ome_meta(image)
        self.header = Header(axes.shape, dtype, axes.planar, spacing, affine, meta, unit, scratch)
        saved = saved_geometry.restore(name, self.header, node.attributes.get(saved_geometry.ZARR_ATTRIBUTE))
        if saved.spacing[axes.planar :] == spacing[axes.planar :]:  # unless the scale has been edited since
            self.header = saved

    def begin(self, unit: Window, is_wanted: Callable[[], bool], until: contextlib.ExitStack) -> None:
        if not isinstance(self._array, tensorstores.ArrayAt):
            for stored in self._axes.stored_windows(unit):
                self._array.begin(tensorstores.started(self.name), stored, is_wanted, until)

    def blank_value(self, window: Window) -> np.generic | None:
        if not (self._chunk_files and all(map(self._chunk_files.are_absent, self._axes.stored_windows(window)))):
            return None
        self._require_the_store()
        return self._fill_value

    def fill(self, window: Window, out: np.ndarray) -> None:
        try:
            with naming_errors(self.name):
                for stored, target in self._axes.pieces(window, out):
                    if self._chunk_files:
                        self._chunk_files.refuse_broken_links(stored)
                    tensorstores.read_into(self.name, self._array, stored, target)
        finally:
            self._require_the_store()

    def _require_the_store(self) -> None:
        for file in self.files:  # a store that is gone would read as fill values
            if not file.is_remote:  # there the look overlaps the read
                file.check()


def _describe(name: str, node: Node) -> Any:
    try:
        return tensorstores.describe(name, node.metadata)
    except ValueError as error:
        cause = str(error).partition(" [source locations")[0]
        raise ReadError(
            f"{name}: tensorstore cannot decode this array ({cause}). Where zarr can, use vf.open(zarr.open(path))."
        ) from error


def _ome_axes(image: Image) -> list[dict[str, Any]]:
    axes = image.group.multiscale.get("axes", "tczyx") if image.group else []  # they were fixed until OME-Zarr 0.3
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]


def _letters(image: Image, rank: int) -> str | None:
    axes = _ome_axes(image)
    space = iter("ZYX"[-sum(axis.get("type") == "space" for axis in axes) :])
    namings = (
        [axis.get("name") for axis in axes],
        [next(space, "C") if axis.get("type") == "space" else "C" for axis in axes],
        image.array.metadata.get("dimension_names"),
        image.array.attributes.get("_ARRAY_DIMENSIONS"),
    )
    return next(filter(None, (letters_of(names, rank) for names in namings)), None)


def _ome_meta(image: Image) -> dict[str, Any]:
    if image.group is None:
        return {}
    units = {axis.get("name"): axis["unit"] for axis in _ome_axes(image) if "unit" in axis}
    return {"levels": len(image.group.multiscale["datasets"]), "units": units}


def _geometry(name: str, image: Image, axes: Axes) -> tuple[tuple[float, ...], np.ndarray | None]:
    holders = [image.group.multiscale["datasets"][image.level], image.group.multiscale] if image.group else []
    transforms = [transform for holder in holders for transform in holder.get("coordinateTransformations") or ()]
    if not transforms:
        return (1.0, 1.0, 1.0), None
    rank = len(axes.stored_shape)
    scale, shift = np.ones(rank), np.zeros(rank)
    for transform in transforms:
        factor, offset = transform.get("scale", [1] * rank), transform.get("translation", [0] * rank)
        if len(factor) != rank or len(offset) != rank:
            raise ReadError(f"{name}: its OME scale or translation does not have {rank} numbers, one an axis. Fix it.")
        scale, shift = scale * factor, shift * factor + offset
    steps = [step or 1.0 for step in axes.spatial(scale.tolist(), 1.0)]
    affine = np.diag([*steps[::-1], 1.0])
    affine[:3, 3] = axes.spatial(shift.tolist(), 0.0)[::-1]
    return tuple(map(abs, steps)), affine
