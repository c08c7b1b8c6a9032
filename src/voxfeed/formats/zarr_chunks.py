"""A Zarr array's layout, and the files in which a local one keeps its chunks."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.formats.axes import value_dtype
from voxfeed.formats.zarr_codecs import Chunk, Shard, named, parts_by_cell, sizes, v3_cell
from voxfeed.formats.zarr_tree import Image, files_in
from voxfeed.io import paths
from voxfeed.io.files import File, are_absent, decode_at_once, naming_os_errors, read_at_once
from voxfeed.memory.scratch import borrow, give_back
from voxfeed.util.windows import Shape, Window

_Part = tuple[str, Window, np.ndarray]  # a file, a window of its chunk, and the array to fill

_DOTTED = re.compile(r"\d+(\.\d+)+")
_NUMBER = re.compile(r"0|[1-9][0-9]*")
_NESTED_OME_VERSIONS = ("0.2", "0.3")
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value", "codecs"),
    *("attributes", "dimension_names"),
}


def with_separator(image: Image) -> dict[str, Any]:
    """The array's metadata. Stores nested their chunks before v2 could say so, and would read as blank."""
    metadata, location = image.array.metadata, image.array.location
    if metadata.get("zarr_format") == 3 or metadata.get("dimension_separator"):
        return metadata
    if paths.is_url(location):
        is_nested = bool(image.group and image.group.multiscale.get("version") in _NESTED_OME_VERSIONS)
        unexpected = ("." if is_nested else "/").join("0" * len(metadata["shape"]))
        is_nested ^= bool(files_in(location, unexpected))
    else:
        is_nested = _has_only_nested_chunks(location)
    return metadata | {"dimension_separator": "/" if is_nested else "."}


def _has_only_nested_chunks(folder: str) -> bool:
    has_nested = False
    with naming_os_errors(folder), os.scandir(folder) as entries:
        for entry in entries:
            if _DOTTED.fullmatch(entry.name):
                return False
            has_nested |= entry.name.isdigit() and entry.is_dir()
    return has_nested


class Layout(NamedTuple):
    """Each key, which is `prefix` and numbers joined by `separator`, holds a `cell`. Absent ones are `blank`."""

    shape: Shape
    blank: np.generic
    cell: Chunk | Shard
    prefix: str
    separator: str


def layout_of(name: str, metadata: dict[str, Any]) -> Layout:
    """`metadata` has its separator."""
    try:
        layout = (_v3_layout if metadata.get("zarr_format") == 3 else _v2_layout)(name, metadata)
        if layout.separator not in (".", "/"):
            raise ValueError(f"{layout.separator!r} is no separator")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing or not known" if isinstance(error, KeyError) else error
        raise ReadError(
            f"{name}: voxfeed cannot decode this array ({cause}). Where zarr can, use vf.open(zarr.open(path))."
        ) from error
    return layout


def _v2_layout(name: str, metadata: dict[str, Any]) -> Layout:
    if metadata["zarr_format"] != 2 or metadata.get("filters"):
        raise ValueError("it has filters" if metadata.get("filters") else "it is neither Zarr v2 nor v3")
    shape, given = tuple(metadata["shape"]), metadata["dtype"]
    stored = np.dtype(given if isinstance(given, str) else [tuple(field) for field in given])
    order = {"C": range(len(shape)), "F": range(len(shape))[::-1]}[metadata["order"]]
    steps = [metadata["compressor"]["id"]] if metadata.get("compressor") else []
    blank = _fill_value(metadata.get("fill_value"), value_dtype(name, stored))
    chunk = Chunk(sizes(metadata["chunks"], len(shape)), order, blank.dtype if stored.kind == "b" else stored, steps)
    return Layout(shape, blank, chunk, "", metadata["dimension_separator"])


def _v3_layout(name: str, metadata: dict[str, Any]) -> Layout:
    for field, value in metadata.items():
        if (
            value
            and field not in _V3_FIELDS
            and not (isinstance(value, dict) and value.get("must_understand") is False)
        ):
            raise ValueError(f"{field!r} is not known")
    shape = tuple(metadata["shape"])
    (grid, grid_settings), (scheme, settings) = named(metadata["chunk_grid"]), named(metadata["chunk_key_encoding"])
    if grid != "regular":
        raise ValueError(f"its chunk grid is {grid!r}")
    separator = settings.get("separator", {"default": "/", "v2": "."}[scheme])
    blank = _fill_value(metadata["fill_value"], value_dtype(name, np.dtype(named(metadata["data_type"])[0])))
    cell = v3_cell(sizes(grid_settings["chunk_shape"], len(shape)), metadata["codecs"], blank)
    return Layout(shape, blank, cell, "" if scheme == "v2" else f"c{separator}", separator)


def _fill_value(given: Any, dtype: np.dtype) -> np.generic:
    if isinstance(given, str) and given.startswith("0x"):  # the bits of a float
        return np.array(int(given, 16), f"u{dtype.itemsize}").view(dtype).flat[0]
    return dtype.type((float if dtype.kind == "f" else int)(given or 0))


class ChunkFiles:
    """The files of a local array. Windows are in the array's own axes."""

    def __init__(self, location: str, layout: Layout, store: File) -> None:
        """`store` is its metadata. If that is gone, chunks would read as fill values, and if new, wrongly."""
        self._location, self._layout, self._store = location, layout, store
        prefix = os.path.join(location, layout.prefix).replace("%", "%%")
        self._path = prefix + layout.separator.join(["%d"] * len(layout.shape))

    def _path_of(self, at: Shape) -> str:
        return self._path % at

    def read(self, pieces: list[tuple[Window, np.ndarray]]) -> None:
        """Fills an array, which may be strided, from each window."""
        cell, is_checked = self._layout.cell, False
        parts = [
            (self._path_of(at), part, out[target])
            for window, out in pieces
            for at, part, target in parts_by_cell(window, cell.shape)
        ]
        if not (parts := self._decode_at_once(parts)):
            return
        for path, part, out in parts:
            try:
                if not (is_checked := self._read_at_once(path, part, out)):
                    with io.FileIO(path) as stream:
                        cell.read(stream, 0, os.fstat(stream.fileno()).st_size, part, out)
            except Exception as error:
                if not (isinstance(error, FileNotFoundError) and are_absent([path])):
                    self._store.check()
                    raise unreadable(path, error) from error
                is_checked, out[...] = False, self._layout.blank
        if not is_checked:
            self._store.check()

    def _decode_at_once(self, parts: list[_Part]) -> list[_Part]:
        """Does whole chunks without the GIL. Gives back the other parts, and those with any fault."""
        cell = self._layout.cell
        if type(cell) is not Chunk or not cell.only_codec:
            return parts
        whole, others = list[_Part](), list[_Part]()
        for part in parts:
            (whole if cell.is_as_stored(part[2]) else others).append(part)
        if not whole:
            return others
        files, buffer = [(path, out) for path, _, out in whole], borrow(cell.most_bytes)
        filled = decode_at_once(cell.only_codec, files, buffer[: cell.most_bytes], self._store)
        give_back(buffer)
        return others + [part for part, is_filled in zip(whole, filled, strict=True) if not is_filled]

    def _read_at_once(self, path: str, part: Window, out: np.ndarray) -> bool:
        cell = self._layout.cell
        if type(cell) is not Chunk or not cell.is_compressed:
            return False
        buffer = borrow(cell.most_bytes)
        if (size := read_at_once(path, buffer, self._store)) >= 0:
            cell.decode(buffer[:size], part, out)
        give_back(buffer)
        return size >= 0

    def are_absent(self, window: Window) -> bool:
        spans = [range(s.start // n, -(-s.stop // n)) for s, n in zip(window, self._layout.cell.shape, strict=True)]
        return are_absent(map(self._path_of, itertools.product(*spans)))

    def stored_chunks(self) -> Iterator[Shape]:
        """The first voxel of each chunk that is stored, in a shard too."""
        cell, shape = self._layout.cell, self._layout.shape
        for at in self._listed():
            for inner in self._chunks_in(cell, self._path_of(at)) if isinstance(cell, Shard) else [(0,) * len(at)]:
                first = tuple([number * n + offset for number, n, offset in zip(at, cell.shape, inner, strict=True)])
                if all(map(int.__lt__, first, shape)):  # an array that was made smaller may have left chunks behind
                    yield first

    @staticmethod
    def _chunks_in(shard: Shard, path: str) -> list[Shape]:
        try:
            with io.FileIO(path) as stream:
                return list(shard.stored_chunks(stream, 0, os.fstat(stream.fileno()).st_size))
        except Exception as error:
            raise unreadable(path, error) from error

    def _listed(self) -> Iterator[Shape]:
        rank, prefix = len(self._layout.shape), self._layout.prefix
        if self._layout.separator == "/":
            yield from _numbered_paths(os.path.join(self._location, prefix), rank)
            return
        for name in _names_in(self._location):
            numbers = name[len(prefix) :].split(".")
            if name.startswith(prefix) and len(numbers) == rank and all(map(_NUMBER.fullmatch, numbers)):
                yield tuple(map(int, numbers))


def _numbered_paths(folder: str, depth: int) -> Iterator[Shape]:
    for name in filter(_NUMBER.fullmatch, _names_in(folder)):
        for rest in _numbered_paths(os.path.join(folder, name), depth - 1) if depth > 1 else [()]:
            yield (int(name), *rest)


def _names_in(folder: str) -> list[str]:
    with naming_os_errors(folder):
        return [] if are_absent([folder]) else os.listdir(folder)


def unreadable(path: str, error: Exception) -> ReadError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):  # a DataLad or git-annex clone is full of them
        return MissingFileError(
            f"{path}: this chunk is a link to a file that is not there. Fetch the store's content first, "
            "as with `datalad get`."
        )
    cause = getattr(error, "strerror", None) or error
    return ReadError(f"{path}: this chunk cannot be read ({cause}). If it is damaged or truncated, copy it again.")
