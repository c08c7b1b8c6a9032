"""What a TIFF's metadata says of its axes, spacing and colours."""

import math
import re
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channels import Colours
from voxfeed.formats.exif import orientation_meta
from voxfeed.formats.length_units import common_unit, unit_meta
from voxfeed.formats.tiff import ome
from voxfeed.formats.tiff.series import Image, Level

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_LAB = (8, 9, 10)
_JPEG = (6, 7)
_RESOLUTION_UNITS = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # in micrometres
_FINEST_PRINT = 5.0  # micrometres, which is finer than 4,800 dpi
_NUMBER = r"([0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)"
# The tag and the unit in which Aperio, Philips and Ventana give the size of a slide's pixel.
_SLIDE_STEPS = (
    ("ImageDescription", rf"^Aperio.*\|\s*MPP\s*=\s*{_NUMBER}", "um"),
    ("ImageDescription", rf'Name="DICOM_PIXEL_SPACING"[^>]*>(?:&quot;|"){_NUMBER}(?:&quot;|[" ])+{_NUMBER}', "mm"),
    ("XMP", rf'<iScan[^>]*\sScanRes="{_NUMBER}"', "um"),
)


def axis_letters(level: Level) -> str:
    """Without a Z axis, the last unnamed axis before Y is Z."""
    letters = level.axes.upper()
    unnamed = max(letters.rfind(letter, 0, letters.find("Y")) for letter in "IQ")
    if "Z" in letters or unnamed < 0:
        return letters
    return f"{letters[:unnamed]}Z{letters[unnamed + 1 :]}"


def has_unnamed_axes(level: Level) -> bool:
    """Whether it is an array that tifffile was given with no word of its axes."""
    return level.axes.startswith("Q") and level.axes.endswith("YX")


def spacing_and_meta(image: Image) -> tuple[tuple[float, ...], dict[str, Any]]:
    stated = ome.spacing(image.tiff, image.number) or _imagej_spacing(image)
    steps, units = stated or _slide_spacing(image) or ({}, {})
    unit, factors = common_unit([units.get(axis) for axis in "XYZ"])
    steps = {axis: abs(steps[axis]) * factor for axis, factor in zip("XYZ", factors, strict=True) if axis in steps}
    z, y, x = (step if 0 < (step := steps.get(axis, 1.0)) < math.inf else 1.0 for axis in "ZYX")
    page = image.level.pages[0].keyframe
    spacing = (z, y * (image.full.imagelength / page.imagelength), x * (image.full.imagewidth / page.imagewidth))
    photometric = getattr(page.photometric, "name", str(page.photometric))
    meta = {"format": "tiff", "photometric": photometric, "levels": image.levels}
    if stated and unit:  # as the file has them, and as OME-Zarr gives them
        meta["units"] = {axis.lower(): units[axis] for axis in steps if units.get(axis)}
    return spacing, meta | unit_meta(unit) | orientation_meta(page.tags.valueof("Orientation"))


def channel_names(image: Image) -> list[Any]:
    """ImageJ labels each plane, and a label names a channel if all of that channel's planes have it."""
    if not (described := image.tiff.imagej_metadata) or image.tiff.is_ome:
        return ome.channel_names(image.tiff, image.number)
    labels, count = described.get("Labels"), described.get("channels", 1)
    if not (isinstance(labels, list) and isinstance(count, int) and 1 < count <= len(labels)):
        return []
    return labels[:count] if labels == labels[:count] * (len(labels) // count) else []


def _resolution_steps(page: Any) -> dict[str, float]:
    steps: dict[str, float] = {}
    for axis in "XY":
        pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 1))[:2]
        steps |= {axis: length / pixels} if pixels else {}
    return steps


def _imagej_spacing(image: Image) -> ome.Spacing | None:
    if not (described := image.tiff.imagej_metadata):
        return None
    steps = _resolution_steps(image.full)
    if "spacing" in described or described.get("slices", 1) > 1:  # ImageJ leaves a step of 1 out
        steps["Z"] = float(described.get("spacing", 1))
    return steps, {axis: described.get(f"{axis.lower()}unit", described.get("unit")) for axis in "XYZ"}


def _slide_spacing(image: Image) -> ome.Spacing | None:
    """Other files' resolution tags are for printing, or left at a default, and say nothing of the specimen."""
    page = image.full
    if page.index == 0:  # a thumbnail repeats the slide's description
        for tag, pattern, unit in _SLIDE_STEPS:
            text = page.tags.valueof(tag, "")
            if found := re.search(pattern, text.decode("latin-1") if isinstance(text, bytes) else str(text), re.DOTALL):
                return {"Y": float(found[1]), "X": float(found[found.lastindex or 1])}, dict.fromkeys("XY", unit)
    micrometres = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit"), math.inf)
    steps = {axis: step * micrometres for axis, step in _resolution_steps(page).items()}
    is_slide = (page.is_tiled or page.is_ndpi) and len(steps) == 2 and 0 < max(steps.values()) < _FINEST_PRINT
    return (steps, dict.fromkeys("XY", "um")) if is_slide else None


def colours(name: str, page: Any) -> Colours | None:
    photometric, bits = page.photometric, page.bitspersample
    if photometric == _RGB or (photometric == _YCBCR and page.compression in _JPEG):
        return Colours("rgb")
    if photometric in (_YCBCR, *_LAB) and page.samplesperpixel >= 3:
        raise ReadError(f"{name}: channels= cannot convert {photometric.name} colours. Leave it out, or save as RGB.")
    if photometric == _CMYK and page.samplesperpixel >= 4 and page.dtype in (np.uint8, np.uint16):
        return Colours("cmyk")
    if photometric == _PALETTE and page.colormap is not None:
        table = page.colormap.T
        return Colours("palette", (table >> 8 if table.max() > 255 else table).astype(np.uint8).tobytes())
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) or page.samplesperpixel > 2 or 0 in page.extrasamples:
        return None
    if page.dtype.kind in "bu" and (bits < 8 or (bits == 8 and photometric == _WHITE_IS_ZERO)):
        ramp = np.linspace(0, 255, 2**bits).round().astype(np.uint8)
        return Colours("palette", ramp[:: -1 if photometric == _WHITE_IS_ZERO else 1].repeat(3).tobytes())
    return Colours("grey")
