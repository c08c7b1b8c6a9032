"""What an Imaris file says of its HDF5 datasets, which are padded to whole chunks and hold no geometry themselves."""

import re
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.length_units import parse_length
from voxfeed.util.windows import Shape

FULL_SIZE = "DataSet/ResolutionLevel 0"
_IMAGE = re.compile(r"/DataSet(\d*)/ResolutionLevel (\d+)/TimePoint \d+/Channel \d+/Data")


class Extent(NamedTuple):
    """All (z, y, x). The box from `low` to `high` runs along the outer faces of the voxels, at every level."""

    size: Shape
    low: tuple[float, ...] | None
    high: tuple[float, ...] | None
    unit: str | None


def extent_of(name: str, dataset: Any) -> Extent | None:
    """None for any dataset but an Imaris image."""
    if dataset.ndim != 3 or not (path := _IMAGE.fullmatch(dataset.name)):
        return None
    info = dataset.file.get(f"DataSetInfo{path[1]}/Image")
    described = {} if info is None else info.attrs
    size = _numbers(dataset.parent.attrs, "ImageSizeZ", "ImageSizeY", "ImageSizeX")
    size = size or (path[2] == "0" and _numbers(described, "Z", "Y", "X")) or dataset.shape
    if not all(1 <= n <= stored for n, stored in zip(size, dataset.shape, strict=True)):
        raise ReadError(f"{name}: declares an image of {size} and stores {dataset.shape}. Export it again from Imaris.")
    low, high = (_numbers(described, f"{end}2", f"{end}1", f"{end}0") for end in ("ExtMin", "ExtMax"))
    if not (low and high):
        return Extent(tuple(map(int, size)), None, None, None)
    unit, factor = parse_length(_text(described.get("Unit", ""))) or (None, 1.0)
    return Extent(tuple(map(int, size)), tuple([factor * n for n in low]), tuple([factor * n for n in high]), unit)


def _text(value: Any) -> str:
    """Imaris stores text as an array of single characters."""
    parts = np.ravel(value).tolist()
    joined = b"".join([part if isinstance(part, bytes) else str(part).encode() for part in parts])
    return joined.decode("utf-8", "replace").replace("\ufffd", "u").strip("\0 ")  # a Latin-1 micro sign


def _numbers(attributes: Any, *names: str) -> tuple[float, ...] | None:
    try:
        numbers = tuple([float(_text(attributes[name]).replace(",", ".")) for name in names])
    except (KeyError, ValueError):
        return None
    return numbers if np.isfinite(numbers).all() else None
