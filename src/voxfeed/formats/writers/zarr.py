"""OME-Zarr 0.4 with one resolution level. It is Zarr v2, which more viewers read than v3."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from voxfeed.formats import saved_geometry, tensorstores
from voxfeed.formats.length_units import unit_meta, unit_of
from voxfeed.formats.reader import Header
from voxfeed.formats.writers.stream import WINDOW_BYTES, Read, ascending, public_shape, values, write_array
from voxfeed.io.files import File
from voxfeed.io.raw import RawArray
from voxfeed.util.windows import Shape, Window, size_of

_CHUNK_VOXELS = 64**3
_OME_UNITS = {"m": "meter", "mm": "millimeter", "um": "micrometer", "nm": "nanometer", "angstrom": "angstrom"}


def write(path: Path, header: Header, read: Read) -> None:
    chunk = _chunk(header.shape)
    metadata = {
        "shape": public_shape(header),
        "chunks": (1, *chunk[2:]) if header.planar else chunk,
        "dtype": header.dtype.str,
        "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1},
        "dimension_separator": "/",
        "fill_value": 0,
    }
    array = tensorstores.create(path.name, str(path / "0"), metadata)
    if _decodes_repeatedly(header, chunk):
        read = _staged(path.with_name("staged"), header, read)
    for window in ascending(header, chunk):
        stored = (window[0], *window[2:]) if header.planar else window
        array[stored].write(values(read, window, header.dtype).reshape(size_of(stored))).result()
    (path / "0" / ".zattrs").write_text(json.dumps({saved_geometry.ZARR_ATTRIBUTE: saved_geometry.describe(header)}))
    (path / ".zattrs").write_text(json.dumps(_ome_attributes(header), indent=2))
    (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))


def _chunk(shape: Shape) -> Shape:
    """As near a cube as the image allows."""
    chunk = [1, 1, 1]
    while math.prod(chunk) < _CHUNK_VOXELS and (short := [a for a in (2, 1, 0) if chunk[a] < shape[a + 1]]):
        axis = min(short, key=chunk.__getitem__)
        chunk[axis] = min(2 * chunk[axis], int(shape[axis + 1]))
    return (1, *chunk)


def _decodes_repeatedly(header: Header, chunk: Shape) -> bool:
    """Whether a window of chunks cuts across more of the source's units than a cache is likely to keep."""
    if header.unit is None:
        return False
    window = size_of(next(ascending(header, chunk)))
    units = math.prod(math.ceil(n / u) for n, u in zip(window, header.unit, strict=True))
    return units > 1 and units * math.prod(header.unit) * header.dtype.itemsize > 4 * WINDOW_BYTES


def _staged(path: Path, header: Header, read: Read) -> Read:
    with open(path, "wb") as stream:
        write_array(stream, 0, header, read)
    staged = RawArray(File.at(path), 0, header.shape, header.dtype)

    def read_staged(window: Window) -> np.ndarray:
        out = np.empty(size_of(window), header.dtype)
        staged.read(window, out)
        return out

    return read_staged


def _ome_attributes(header: Header) -> dict[str, Any]:
    names = "yx" if header.planar else "zyx"
    transforms = [{"type": "scale", "scale": [1.0, *map(float, header.spacing[-len(names) :])]}]
    if header.affine is not None:
        origin = header.affine[: len(names), 3][::-1].tolist()
        transforms.append({"type": "translation", "translation": [0.0, *origin]})
    space = {"type": "space", **unit_meta(_OME_UNITS.get(unit_of(header.meta) or ""))}
    image = {
        "version": "0.4",
        "axes": [{"name": "c", "type": "channel"}, *({"name": name, **space} for name in names)],
        "datasets": [{"path": "0", "coordinateTransformations": transforms}],
    }
    labels = header.meta.get("label_map") and header.dtype.kind in "iu"
    return {"multiscales": [image]} | ({"image-label": {"version": "0.4"}} if labels else {})
