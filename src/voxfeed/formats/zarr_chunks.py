"""Where a Zarr array keeps its chunks."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxfeed.errors import MissingFileError
from voxfeed.formats.zarr_tree import Image, files_in
from voxfeed.io import paths
from voxfeed.io.files import naming_os_errors
from voxfeed.util.windows import Shape, Window

_DOTTED = re.compile(r"\d+(\.\d+)+")
_NESTED_OME_VERSIONS = ("0.2", "0.3")


def with_separator(image: Image, rank: int) -> dict[str, Any]:
    """The array's metadata. Stores nested their chunks before v2 could say so, and would read as blank."""
    metadata, location = image.array.metadata, image.array.location
    if metadata.get("zarr_format") == 3 or metadata.get("dimension_separator"):
        return metadata
    if paths.is_url(location):
        is_nested = bool(image.group and image.group.multiscale.get("version") in _NESTED_OME_VERSIONS)
        unexpected = ("." if is_nested else "/").join("0" * rank)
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


class ChunkFiles(NamedTuple):
    """The files of a local array, each of which holds a `cell`: a chunk, or a shard."""

    prefix: str
    separator: str
    cell: Shape

    @classmethod
    def of(cls, location: str, metadata: dict[str, Any], rank: int) -> "ChunkFiles | None":
        """None unless the layout is certain. `metadata` has its separator, and tensorstore has accepted it."""
        prefix = os.path.join(location, "")
        match metadata:
            case {"zarr_format": 2, "dimension_separator": separator, "chunks": cell}:
                pass
            case {
                "zarr_format": 3,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cell}},
                "chunk_key_encoding": {"name": "default" | "v2" as scheme} as encoding,
            }:
                separator = (encoding.get("configuration") or {}).get("separator", "." if scheme == "v2" else "/")
                prefix += "" if scheme == "v2" else f"c{separator}"
            case _:
                return None
        is_plain = len(cell) == rank and all(type(n) is int for n in cell)
        return cls(prefix, separator, tuple(cell)) if is_plain and not paths.is_url(location) else None

    def are_absent(self, stored: Window) -> bool:
        return all(map(_is_absent, self._paths(stored)))

    def refuse_broken_links(self, stored: Window) -> None:
        """tensorstore takes them for absent chunks, and a DataLad or git-annex clone is full of them."""
        for path in self._paths(stored):
            if os.path.islink(path) and not os.path.exists(path):
                raise MissingFileError(
                    f"{path}: this chunk is a link to a file that is not there. Fetch the store's content first, "
                    "as with `datalad get`."
                )

    def _paths(self, stored: Window) -> Iterator[str]:
        spans = [range(s.start // n, -(-s.stop // n)) for s, n in zip(stored, self.cell, strict=True)]
        return (self.prefix + self.separator.join(map(str, at)) for at in itertools.product(*spans))


def _is_absent(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:  # of any other fault, the read will tell
        return isinstance(error, FileNotFoundError)
    return False
