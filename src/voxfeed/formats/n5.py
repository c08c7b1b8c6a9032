"""N5 folders, as Fiji, BigDataViewer, Paintera and OpenOrganelle write them. Read by block; an absent one is 0.

N5 lists X first, so axes come in the reverse of its order. A group of `s0`, `s1` and so on is a pyramid.
"""

import io
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.axis_names import letters_of
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.formats.length_units import common_unit, unit_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.formats.zarr import ZarrReader
from voxfeed.formats.zarr_chunks import ChunkFiles, Layout
from voxfeed.formats.zarr_codecs import Chunk, sizes
from voxfeed.formats.zarr_tree import files_in, load_json
from voxfeed.io import paths
from voxfeed.io.listing import visible_folders
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window

_ATTRIBUTES = "attributes.json"
_LEVEL = re.compile(r"s\d+")
_CODECS = {"raw": [], "gzip": ["gzip"], "bzip2": ["bz2"], "xz": ["lzma"], "blosc": ["blosc"], "zstd": ["zstd"]}
_DEEPEST_SEARCH, _MOST_LISTED = 6, 50


class N5Reader(ZarrReader):
    """A Zarr array in all but its metadata, the names of its blocks and the header of each."""

    _tag = Tag("N5Reader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not (root := source.folder) or not _is_n5(root, source.paths):
            return None
        if paths.is_url(root):
            raise ReadError(
                f"{source.name}: an N5 store is not read from a server. Download it, or open it with tensorstore and "
                "give vf.open the result."
            )
        image = _select(source.name, root, options.key)
        levels = _levels(image)
        if options.level >= len(levels):
            raise ReadError(f"{source.name}: has no level={options.level}. Its levels are 0 to {len(levels) - 1}.")
        return cls(source.name, levels[options.level], len(levels), options)

    def __init__(self, name: str, location: str, levels: int, options: Options) -> None:
        is_level = _LEVEL.fullmatch(os.path.basename(location))
        self.name, self.files = name, tuple(files_in(location, _ATTRIBUTES))
        self.files += tuple(files_in(os.path.dirname(location), _ATTRIBUTES) if is_level else ())
        own, group = [*map(load_json, self.files), {}][:2]
        shape = tuple(own["dimensions"][::-1])
        block = sizes(own["blockSize"][::-1], len(shape))
        dtype = value_dtype(name, np.dtype(own["dataType"]))
        nbytes = chunk_bytes(name, block, dtype.itemsize)
        cell = _Block(block, range(len(block)), dtype.newbyteorder(">"), _steps(name, own))
        self.fill_value = dtype.type(0)
        self._array = _BlockFiles(location, Layout(shape, self.fill_value, cell, "", "/"), self.files[0])
        names = own.get("transform", {}).get("axes") or (own.get("axes") or group.get("axes") or [])[::-1]
        self._axes = axes = Axes.of(name, shape, options.axes or letters_of(names, len(shape)))
        spacing, affine, length = _geometry(own, group, axes)
        meta = {"format": "n5", "chunks": block, "levels": levels} | unit_meta(length) | axes.meta()
        unit = grouped(axes.unit(block), axes.shape, dtype.itemsize)
        self.header = Header(axes.shape, dtype, axes.planar, spacing, affine, meta, unit, cell.scratch + nbytes // 8)


class _Block(Chunk):
    """It starts with its own size, since writers differ in whether they cut it short at the array's edge."""

    def __init__(self, shape: Shape, order: range, dtype: np.dtype, steps: list[str]) -> None:
        super().__init__(shape, order, dtype, steps)
        self._encoding = (order, dtype, steps)

    def read(self, stream: io.FileIO, start: int, size: int, part: Window, out: np.ndarray) -> None:
        mode, rank, *lengths = struct.unpack(f">HH{len(part)}I", stream.read(skip := 4 + 4 * len(part)))
        shape = tuple(lengths[::-1])
        fits = all(s.stop <= n <= most for s, n, most in zip(part, shape, self.shape, strict=True))
        if mode or rank != len(shape) or not fits:
            raise ValueError(f"it has mode {mode} and the size {lengths}, which is not that of a block of voxels there")
        chunk = self if shape == self.shape else Chunk(shape, *self._encoding)
        Chunk.read(chunk, stream, skip, size - skip, part, out)


class _BlockFiles(ChunkFiles):
    def _path_of(self, at: Shape) -> str:
        return super()._path_of(at[::-1])

    def _listed(self) -> Iterator[Shape]:
        return (at[::-1] for at in super()._listed())


def _attributes(location: str) -> dict[str, Any]:
    return next(map(load_json, files_in(location, _ATTRIBUTES)), {})


def _is_array(location: str) -> bool:
    return {"dimensions", "blockSize", "dataType"} <= set(_attributes(location))


def _is_n5(folder: str, files: tuple[str, ...]) -> bool:
    """A group needs no attributes of its own, and a folder of slices may have a file of that name."""
    names = [os.path.basename(path) for path in files]
    if names not in ([], [_ATTRIBUTES]):
        return False
    is_inside = any(part.lower().endswith(".n5") for part in re.split(r"[/\\]", folder))
    if not names and (is_inside or paths.is_url(folder)):
        return is_inside
    return is_inside or "n5" in _attributes(folder) or bool(_levels(folder))


def _levels(location: str) -> list[str]:
    """The arrays of an image, largest first. None if it is another kind of group."""
    if _is_array(location):
        return [location]
    levels: list[str] = []
    while _is_array(level := paths.join(location, f"s{len(levels)}")):
        levels.append(level)
    return levels


def _images(location: str, depth: int = _DEEPEST_SEARCH) -> Iterator[str]:
    if _levels(location):
        yield location
    elif depth:
        for folder in sorted(visible_folders(location)):
            yield from _images(os.path.join(location, os.path.basename(folder)), depth - 1)


def _select(name: str, root: str, key: str | int | None) -> str:
    def keys_under(location: str) -> list[str]:
        images = zip(range(_MOST_LISTED), _images(location), strict=False)
        return [os.path.relpath(image, root).replace(os.sep, "/") for _, image in images]

    parts = [] if key is None else str(key).strip("/").split("/")
    if ".." in parts or not os.path.isdir(location := os.path.join(root, *parts)):
        raise no_such_key(name, key, [found for found in keys_under(root) if found != "."])
    if len(keys := keys_under(location)) != 1:
        raise choose_a_key(name, keys)
    return os.path.normpath(os.path.join(root, keys[0]))


def _steps(name: str, attributes: dict[str, Any]) -> list[str]:
    compression = attributes.get("compression") or {"type": attributes.get("compressionType", "raw")}
    if (kind := compression["type"]) not in _CODECS:
        raise ReadError(f"{name}: its compression, {kind!r}, cannot be decoded. Save it with gzip, blosc or zstd.")
    return ["zlib"] if compression.get("useZlib") else _CODECS[kind]


def _geometry(
    own: dict[str, Any], group: dict[str, Any], axes: Axes
) -> tuple[tuple[float, ...], np.ndarray | None, str | None]:
    """The spacing, affine and unit, in the three ways that programs write them. All lists here start with X."""
    rank, shift = len(axes.stored_shape), None
    factors = own.get("downsamplingFactors") or [1] * rank
    if "scale" in (transform := own.get("transform", {})):  # OpenOrganelle's, with X last
        steps, shift, units = (transform.get(field, [])[::-1] for field in ("scale", "translate", "units"))
    elif given := own.get("pixelResolution") or group.get("pixelResolution"):  # n5-viewer's, for the full size
        given = given if isinstance(given, dict) else {"dimensions": given}
        steps = [step * factor for step, factor in zip(given["dimensions"], factors, strict=False)]
        units = [given.get("unit")] * rank
    elif "resolution" in own:  # Paintera's and Neuroglancer's
        steps, shift, units = own["resolution"], own.get("offset"), own.get("units") or []
    else:
        steps = [step * factor for step, factor in zip(group.get("resolution", ()), factors, strict=False)]
        units = group.get("units") or []

    def xyz(numbers: Any, missing: Any) -> list[Any]:
        """A list may leave out the axes that are not space."""
        if len(numbers) == rank:
            return list(axes.spatial(numbers[::-1], missing))[::-1]
        return [*numbers, missing][:3] if len(numbers) == 3 - axes.planar else [missing] * 3

    if not steps:
        return (1.0, 1.0, 1.0), None, None
    unit, scales = common_unit(xyz(units, None))
    affine = np.diag([*np.multiply(xyz(steps, 1.0), scales), 1.0])
    affine[:3, 3] = np.multiply(xyz(shift or [], 0.0), scales)
    return tuple(np.abs(affine.diagonal()[2::-1]).tolist()), affine if shift else None, unit
