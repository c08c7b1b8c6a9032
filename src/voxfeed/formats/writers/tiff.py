"""Uncompressed OME-TIFF, one page for each channel and slice, so that windows can be read back by offset."""

import json
import math
from pathlib import Path
from typing import Any

from voxfeed.errors import WriteError
from voxfeed.formats import saved_geometry
from voxfeed.formats.length_units import unit_of
from voxfeed.formats.reader import Header
from voxfeed.formats.writers.stream import Read, public_shape, write_array
from voxfeed.memory.sizes import GIB, KIB, MIB

_NOT_IN_OME = ("int64", "uint64", "float16")
_LARGEST_CLASSIC_TIFF = 4 * GIB - 32 * MIB
_STRIP_BYTES = 256 * KIB
_OME_UNITS = {"um": "\u00b5m", "angstrom": "\u00c5"}


def write(path: Path, header: Header, read: Read) -> None:
    import tifffile

    ome = header.dtype.name not in _NOT_IN_OME
    if not ome and ".ome.tif" in path.name.lower():
        raise WriteError(f"OME-TIFF has no {header.dtype} type. Save as plain .tif or as .ome.zarr, which keep it.")
    axes = "CYX" if header.planar else "CZYX"
    metadata: dict[str, Any] = {"axes": axes}
    metadata |= {f"PhysicalSize{a}": float(step) for a, step in zip("ZYX", header.spacing, strict=True) if a in axes}
    if ome and (unit := unit_of(header.meta)):
        metadata |= {f"PhysicalSize{a}Unit": _OME_UNITS.get(unit, unit) for a in axes[1:]}
    row_bytes = header.shape[3] * header.dtype.itemsize
    strip_rows = max(1, _STRIP_BYTES // row_bytes)
    page_bytes = header.shape[2] * row_bytes + 8 * math.ceil(header.shape[2] / strip_rows) + KIB
    with tifffile.TiffWriter(
        path, ome=ome, bigtiff=math.prod(header.shape[:2]) * page_bytes > _LARGEST_CLASSIC_TIFF
    ) as tiff:
        place = tiff.write(
            shape=public_shape(header),
            dtype=header.dtype,
            photometric="minisblack",
            rowsperstrip=strip_rows,
            metadata=metadata,
            extratags=[(saved_geometry.TIFF_TAG, "s", 0, json.dumps(saved_geometry.describe(header)), True)],
            returnoffset=True,
        )
    assert place is not None  # uncompressed pages are contiguous
    with open(path, "r+b") as stream:
        write_array(stream, place[0], header, read)
