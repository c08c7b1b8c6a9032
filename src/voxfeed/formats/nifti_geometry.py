"""The three geometries of a NIfTI header (pixdim, qform and sform), and their unit."""

import math
from typing import Any

import numpy as np

from voxfeed.formats.affines import NO_ORIENTATION, completed, disagreement, is_usable, spacing_of
from voxfeed.formats.length_units import conversion, parse_length, unit_meta

UNIT_CODES = {"m": 1, "mm": 2, "um": 3}
# NIfTI has no finer unit than um. Finer ones are saved as um, and the description says how to give them back.
FINER_UNITS = {"nm": b"voxfeed1 unit=nm", "angstrom": b"voxfeed1 unit=angstrom"}
_UNITS = {code: unit for unit, code in UNIT_CODES.items()}
_SPACE_BITS = 0b111
_QUATERNION_ROUNDING = 2e-3  # radians: near a half turn, float32 keeps only half of its digits


def geometry(header: Any, depth: int) -> dict[str, Any]:
    """The spacing, affine, doubt and meta of a Header. The affine is nibabel's, and the spacing follows it."""
    pixdim = tuple([size if 0 < size < math.inf else 1.0 for size in map(abs, _zooms(header))])
    affine, doubt = _affine(header, depth)
    spacing = spacing_of(affine, pixdim) if is_usable(affine) else pixdim
    unit, factor = _unit(header)
    meta: dict[str, Any] = {**unit_meta(unit)}
    if conflict := disagreement(pixdim, spacing, depth):
        doubt = conflict
        meta["pixdim"] = tuple([size * factor for size in pixdim])
    affine[:3] *= factor
    return {"spacing": tuple([step * factor for step in spacing]), "affine": affine, "doubt": doubt, "meta": meta}


def _zooms(header: Any) -> list[float]:
    return [float(size) for size in (*header.get_zooms(), 1, 1)[2::-1]]


def _affine(header: Any, depth: int) -> tuple[np.ndarray, str | None]:
    if "sform_code" not in header or not (header["sform_code"] or header["qform_code"]):
        return header.get_best_affine(), NO_ORIENTATION
    affine = completed(header.get_best_affine(), depth)
    if not (header["sform_code"] and header["qform_code"]):
        return affine, None
    try:
        qform = header.get_qform()
    except ValueError:  # its quaternion is no rotation, so the sform is all that there is
        return affine, None
    if not is_usable(qform):
        return affine, None
    if not is_usable(affine):
        return qform, "its sform is damaged, so its qform was taken"
    return affine, "its qform and its sform disagree" if _differ(affine, qform, 2 if depth == 1 else 3) else None


def _differ(sform: np.ndarray, qform: np.ndarray, rank: int) -> bool:
    lengths = np.linalg.norm(sform[:3, :rank], axis=0)
    directions = sform[:3, :rank] / lengths
    shear = np.abs(directions.T @ directions - np.eye(rank)).max()  # which a qform cannot hold
    turns = np.abs(qform[:3, :rank] / lengths - directions)
    shift = np.abs(qform[:3, 3] - sform[:3, 3]).max()
    return bool(turns.max() > _QUATERNION_ROUNDING + shear or shift > lengths.min() / 10)


def _unit(header: Any) -> tuple[str | None, float]:
    """And what the header's numbers are multiplied by to be in it."""
    if "xyzt_units" not in header:
        return parse_length(header["vox_units"].item().partition(b"\0")[0].decode("latin-1").rstrip(".")) or (None, 1.0)
    unit = _UNITS.get(int(header["xyzt_units"]) & _SPACE_BITS)
    for finer, mark in FINER_UNITS.items():
        if unit == "um" and header["descrip"].item() == mark:
            return finer, conversion(unit, finer)
    return unit, 1.0
