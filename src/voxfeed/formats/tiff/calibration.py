"""ImageJ's calibration of values, which is also how it stores signed 16-bit images such as CT."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from voxfeed import kernels
from voxfeed.formats.reader import Reader
from voxfeed.util.tags import Tag
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Window

_STRAIGHT_LINE, _NONE = 0, 20


class Line(NamedTuple):
    slope: float
    intercept: float
    is_clipped: bool  # at zero


class Curve(NamedTuple):
    """Any other function, which is not applied."""

    number: Any


def calibration_of(tiff: Any, page: Any) -> Line | Curve | None:
    """ImageJ calibrates only grey images of 8 or 16 bits, which it holds unsigned."""
    described = tiff.imagej_metadata or {}
    function = described.get("cf", _NONE)
    if function == _NONE or page.dtype not in (np.uint8, np.uint16) or page.samplesperpixel > 1:
        return None
    terms = [described.get("c1"), described.get("c0")]
    if function != _STRAIGHT_LINE or not all(isinstance(term, int | float) and np.isfinite(term) for term in terms):
        return Curve(function)
    slope, intercept = map(float, terms)  # type: ignore[arg-type]
    return None if (slope, intercept) == (1, 0) else Line(slope, intercept, described.get("zeroclip") is True)


def calibrated(reader: Reader, calibration: Line | Curve | None) -> Reader:
    if isinstance(calibration, Curve):
        warn_once(
            "ImageJ calibration",
            f"{reader.name}: ImageJ calibrates its values by a curve (cf={calibration.number}), which is not applied, "
            "so they are as stored. To have them calibrated, convert it to 32-bit in ImageJ.",
        )
    return _Calibrated(reader, calibration) if isinstance(calibration, Line) else reader


class _Calibrated(Reader):
    _tag = Tag("_Calibrated")

    def __init__(self, stored: Reader, line: Line) -> None:
        self._stored, self._line = stored, line
        self.name, self.files = stored.name, stored.files
        header = stored.header
        is_signed = line[:2] == (1, -32768) and header.dtype == np.uint16
        self.header = dataclasses.replace(
            header,
            dtype=np.dtype(np.int16 if is_signed else np.float32),
            meta={**header.meta, "rescale": line[:2]},
        )

    def fill(self, window: Window, out: np.ndarray) -> None:
        # The stored values wait at the end of `out`, where the results reach them only after they are used.
        stored = out.reshape(1, -1).view(self._stored.header.dtype)[:, -out.size :]
        self._stored.fill(window, stored.reshape(out.shape))
        kernels.rescale.rescale_planes(
            stored, np.array([self._line.slope]), np.array([self._line.intercept]), out.reshape(1, -1)
        )
        if self._line.is_clipped:
            np.maximum(out, 0, out=out)
