"""The geometry that voxfeed stores in a file whose format has no place for it."""

import dataclasses
import json
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.length_units import unit_meta, unit_of
from voxfeed.formats.reader import Header

ZARR_ATTRIBUTE = "voxfeed"
TIFF_TAG = 65431  # from the range that TIFF leaves for private use
# NIfTI and .npy cannot tell a 2D image with channels from a volume. Their headers carry this mark on one.
PLANAR_MARK = b"voxfeed1 planar"
_VERSION = 2  # 1 had no unit and no doubt


def describe(header: Header) -> dict[str, Any]:
    return {
        "voxfeed_version": _VERSION,
        "shape": [int(n) for n in header.shape],
        "planar": bool(header.planar),
        "spacing": [float(step) for step in header.spacing],
        "affine": None if header.affine is None else np.asarray(header.affine, float).tolist(),
        "unit": unit_of(header.meta),
        "doubt": header.doubt,
    }


def restore(name: str, header: Header, saved: Any) -> Header:
    """`header` with the geometry that `describe` gave, as a dict or as JSON.

    Anything else is ignored, and so is geometry that another program has copied to an image of another shape.
    """
    if isinstance(saved, str) and saved.startswith('{"voxfeed_version"'):
        saved = json.loads(saved)
    if not isinstance(saved, dict) or "voxfeed_version" not in saved:
        return header
    if saved["voxfeed_version"] not in (1, _VERSION):
        raise ReadError(f"{name}: was saved by a newer voxfeed. Run: pip install --upgrade voxfeed")
    if tuple(saved["shape"]) != tuple(header.shape):
        return header
    affine = None if saved["affine"] is None else np.array(saved["affine"], float).reshape(4, 4)
    z, y, x = map(float, saved["spacing"])
    planar = bool(saved["planar"]) and header.shape[1] == 1
    meta = dict(header.meta)
    if meta.get("format") == "tiff":  # OME-TIFF cannot say that the unit is unknown, and reads as micrometres
        meta.pop("unit", None)
    meta |= unit_meta(unit_of(saved))
    return dataclasses.replace(
        header, planar=planar, spacing=(z, y, x), affine=affine, meta=meta, doubt=saved.get("doubt")
    )
