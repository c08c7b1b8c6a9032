"""Recognises a picture in which a scanner has tiled the slices of a volume."""

import contextlib

import numpy as np

from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.elements import Unreadable, Values, text
from voxfeed.formats.dicom.encoding import Encoding, unsigned

_SIEMENS, _UNITED_IMAGING = "a Siemens mosaic", "a United Imaging grid (VFRAME) mosaic"
_CSA_COUNT = b"NumberOfImagesInMosaic\0"


def refuse_mosaic(values: Values, encoding: Encoding) -> None:
    """The count of tiles decides where there is one: converters drop ImageType's mark, and keep it on single slices."""
    kind, count = _tile_count(values, encoding.order)
    if not count:
        marks = values.get(tags.IMAGE_TYPE, b"").upper().replace(b"\\", b" ").strip(b"\0").split()
        kind = _SIEMENS if b"MOSAIC" in marks else _UNITED_IMAGING if b"VFRAME" in marks else ""
    if not kind or count == 1:
        return
    acquired = values.get(tags.ACQUISITION_MATRIX, b"")
    if (
        len(acquired) == 8
        and max(encoding.rows, encoding.columns) <= np.frombuffer(acquired, f"{encoding.order}u2").max()
    ):
        return  # no larger than one slice as it was acquired
    raise Unreadable(f"it is {kind}, {count or 'many'} slices tiled in one picture. Convert the series with dcm2niix")


def _tile_count(values: Values, order: str) -> tuple[str, int]:
    """0 if the file does not say. The meaning of a private element depends on its maker."""
    if values.get(tags.SIEMENS_TILES) and text(values, tags.SIEMENS_CREATOR) == "SIEMENS MR HEADER":
        return _SIEMENS, unsigned(values, tags.SIEMENS_TILES, order)
    csa = values.get(tags.SIEMENS_CSA, b"")
    # A CSA entry is a name of 64 bytes and five numbers, of which the fourth counts its items. An item is four
    # numbers and then text.
    if (at := csa.find(_CSA_COUNT)) >= 0 and any(csa[at + 76 : at + 80]):
        return _SIEMENS, _count(csa[at + 100 : at + 116].partition(b"\0")[0])
    if tags.UIH_TILES in values and (
        text(values, tags.UIH_CREATOR) == "Image Private Header" or "UIH" in text(values, tags.MANUFACTURER).upper()
    ):
        return _UNITED_IMAGING, _count(values[tags.UIH_TILES].strip(b"\0"))
    return "", 0


def _count(digits: bytes) -> int:
    with contextlib.suppress(ValueError, OverflowError):
        return int(float(digits))
    return 0
