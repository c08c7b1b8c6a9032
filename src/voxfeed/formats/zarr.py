"""Zarr v2 and v3 folders, sharded or not, and OME-Zarr 0.1 to 0.6.

Read chunk by chunk (in a shard, by inner chunk), with small chunks taken together. A chunk that is absent holds the
fill value. `level=` picks a resolution. `key=` picks an array, an image of a bioformats2raw store or a plate, or labels
(`"labels/cells"` or `"cells"`); a group with one image needs none. Axes come from OME or the dimension names; time goes
to C. OME's transformations give the spacing and the affine. `meta["units"]` has the store's own unit of each axis.

A chunk may be 2 GiB. v2 filters and zipped stores are not read.
"""

import math
import operator
from typing import TYPE_CHECKING

import numpy as np

from voxfeed.formats import saved_geometry, zarr_ome
from voxfeed.formats.axes import Axes
from voxfeed.formats.axis_names import warn_of_channels_last
from voxfeed.formats.reader import GridReader, Header, Options, Reader, Source, SparseReader
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.formats.zarr_chunks import ChunkFiles, layout_of, with_separator
from voxfeed.formats.zarr_tree import Image, find_image, node_at
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

if TYPE_CHECKING:
    from voxfeed.formats.zarr_remote import RemoteChunks

_SHARD_INDEX_ENTRY_BYTES = 16


class ZarrReader(SparseReader, GridReader):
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
        layout = layout_of(name, with_separator(image))
        self.fill_value, dtype = layout.blank, layout.blank.dtype
        letters = options.axes or zarr_ome.axis_letters(image, len(layout.shape))
        self._axes = axes = Axes.of(name, layout.shape, letters)
        if not letters:
            warn_of_channels_last(name, layout.shape)
        chunk = layout.cell.innermost
        unit = grouped(axes.unit(chunk), axes.shape, dtype.itemsize)
        decoded = chunk_bytes(name, chunk, dtype.itemsize)
        index = chunk_bytes(name, (math.prod(layout.cell.shape) // math.prod(chunk),), _SHARD_INDEX_ENTRY_BYTES)
        self._array: ChunkFiles | RemoteChunks
        if node.files[0].is_remote:
            from voxfeed.formats import zarr_remote

            self._array = zarr_remote.RemoteChunks(name, node.location, layout, node.files[0])  # type: ignore[arg-type]
            self._units_at_once = zarr_remote.UNITS_AT_ONCE
            # Each chunk of a unit may be in flight at once. Its pieces are joined, and later it is decoded.
            chunks = math.ceil(math.prod(unit) / math.prod(map(min, chunk, axes.stored_shape)))
            scratch = 2 * (chunks * decoded + index)
        else:
            self._array, scratch = ChunkFiles(node.location, layout, node.files[0]), layout.cell.scratch

        spacing, affine, meta, doubt = zarr_ome.geometry(name, image, axes)
        meta = {"format": "ome-zarr" if image.group else "zarr", "chunks": tuple(chunk)} | meta
        meta |= axes.meta({"C": zarr_ome.channel_names(image)})
        self.header = Header(axes.shape, dtype, axes.planar, spacing, affine, meta, unit, scratch, doubt)
        saved = saved_geometry.restore(name, self.header, node.attributes.get(saved_geometry.ZARR_ATTRIBUTE))
        if saved.spacing[axes.planar :] == spacing[axes.planar :]:  # unless the scale has been edited since
            self.header = saved

    def blank_value(self, window: Window) -> np.generic | None:
        array = self._array
        if not (isinstance(array, ChunkFiles) and all(map(array.are_absent, self._axes.stored_windows(window)))):
            return None
        self._require_the_store()
        return self.fill_value

    def stored_windows(self) -> list[Window] | None:
        if not isinstance(self._array, ChunkFiles):
            return None
        shape, unit = self.header.shape, self.header.unit or self.header.shape
        numbers = {tuple(map(operator.floordiv, self._axes.place(at), unit)) for at in self._array.stored_chunks()}
        self._require_the_store()
        return [
            tuple([slice(i * n, min(i * n + n, end)) for i, n, end in zip(at, unit, shape, strict=True)])
            for at in sorted(numbers)
        ]

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._array.read(self._axes.pieces(window, out))

    def _fill_units(self, units: list[Window], outs: list[np.ndarray]) -> None:
        self._array.read([piece for pieces in map(self._axes.pieces, units, outs) for piece in pieces])

    def fill_channels(self, numbers: list[int], space: Window, out: np.ndarray) -> None:
        for piece in self._axes.picked_pieces(numbers, space, self.header.meta["chunks"], out):
            self._array.read([piece])

    def _require_the_store(self) -> None:
        """One that is gone would seem empty."""
        self.files[0].check()
