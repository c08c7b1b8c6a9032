"""What a TIFF's metadata says of its axes, spacing and colours."""

import math
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channels import Colours
from voxfeed.formats.tiff import ome
from voxfeed.formats.tiff.series import Image, Level

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_LAB = (8, 9, 10)
_JPEG = (6, 7)


def axis_letters(level: Level) -> str:
    """Without a Z axis, the last unnamed axis before Y is Z."""
    letters = level.axes.upper()
    unnamed = max(letters.rfind(letter, 0, letters.find("Y")) for letter in "IQ")
    if "Z" in letters or unnamed < 0:
        return letters
    return f"{letters[:unnamed]}Z{letters[unnamed + 1 :]}"


def spacing_and_meta(image: Image) -> tuple[tuple[float, ...], dict[str, Any]]:
    steps, unit = ome.spacing(image.tiff, image.number)
    if not steps:
        steps, unit = _imagej_spacing(image)
    z, y, x = (step if 0 < (step := abs(steps.get(axis, 1.0))) < math.inf else 1.0 for axis in "ZYX")
    page = image.level.pages[0].keyframe
    spacing = (z, y * (image.full.imagelength / page.imagelength), x * (image.full.imagewidth / page.imagewidth))
    photometric = getattr(page.photometric, "name", str(page.photometric))
    meta = {"format": "tiff", "photometric": photometric, "levels": image.levels}
    return spacing, meta | ({"unit": unit} if unit else {})


def _imagej_spacing(image: Image) -> tuple[dict[str, float], str | None]:
    """Other files' resolution tags are for printing, and say nothing of the specimen."""
    if not (described := image.tiff.imagej_metadata):
        return {}, None
    steps = {"Z": float(described.get("spacing", 1))}
    for axis in "XY":
        pixels, length = image.full.tags.valueof(f"{axis}Resolution", (1, 1))[:2]
        steps[axis] = length / pixels if pixels else 1.0
    return steps, described.get("unit")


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
