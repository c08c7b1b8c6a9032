"""The grid that `like=` names, as a plain value. Its text goes into the keys of caches."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.formats.length_units import conversion, unit_meta, unit_of
from voxfeed.formats.reader import Header, Reader
from voxfeed.util.windows import Shape

Matrix = tuple[tuple[float, ...], ...]
ON_A_SLICE = 0.2  # of a step: positions are rounded
_ROUNDING = 0.11  # mm


@dataclasses.dataclass(frozen=True)
class Like:
    """Size and spacing are (z, y, x). The rest tells of the image as it was opened, before any step.

    extent: the lowest and highest corner of its box, in RAS millimetres.
    series: its affine, if it is DICOM.
    positions: where its slices really start, if they are uneven and that affine misplaces them.
    slices: the file at each Z, if it is DICOM and the grid is still its own.
    """

    name: str
    size: Shape
    spacing: tuple[float, ...]
    affine: Matrix | None
    planar: bool
    unit: str | None
    doubt: str | None = None
    extent: Matrix | None = None
    series: Matrix | None = None
    positions: Matrix | None = None
    slices: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, grid: Header, opened: Reader | None = None) -> "Like":
        like = cls(name, grid.shape[1:], grid.spacing, _plain(grid.affine), grid.planar, unit_of(grid.meta))
        if opened is None or (own := opened.header).affine is None or grid.affine is None:
            return like
        is_dicom = own.meta.get("format") == "dicom"
        positions = tuple([tuple(one) for one in own.meta.get("slice_positions", ()) if one]) if is_dicom else ()
        corners = np.concatenate([_corners(own), _corners(grid)])
        return dataclasses.replace(
            like,
            # Another affine may be the user's answer to the doubt.
            doubt=own.doubt if like.affine == _plain(own.affine) and not positions else None,
            extent=_plain(np.array([corners.min(axis=0), corners.max(axis=0)])),
            series=_plain(own.affine) if is_dicom else None,
            positions=positions or None,
            slices=slice_files(opened, grid),
        )

    @property
    def matrix(self) -> np.ndarray:
        """The affine, in millimetres."""
        return _in_millimetres(np.array(self.affine), self.unit)

    def slices_at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Z of the slice that each world point lies on, or NaN; and how far the affine displaces that slice.

        The slices are those of the series, or else the grid's own.
        """
        affine = np.array(self.series) if self.series else self.matrix
        row = np.linalg.inv(affine)[2]
        heights = points @ row[:3] + row[3]
        if not self.positions:
            return np.where(abs(heights - heights.round()) <= ON_A_SLICE, heights.round(), np.nan), 0 * points
        starts = np.array(self.positions)
        real = starts @ row[:3] + row[3]
        z = np.searchsorted((real[1:] + real[:-1]) / 2, heights)
        is_on = abs(heights - real[z]) <= min(ON_A_SLICE * np.diff(real).min(), _ROUNDING * np.linalg.norm(row[:3]))
        return np.where(is_on, z, np.nan), affine[:3, 3] + np.outer(z, affine[:3, 2]) - starts[z]

    def header(self, channels: int, dtype: np.dtype, meta: Mapping[str, Any], **costs: Any) -> Header:
        affine = None if self.affine is None else np.array(self.affine)
        meta = {name: value for name, value in meta.items() if name != "unit"} | unit_meta(self.unit)
        return Header((channels, *self.size), dtype, self.planar, self.spacing, affine, meta, **costs)


def slice_files(opened: Reader, grid: Header) -> tuple[str, ...]:
    """The file at each Z of a DICOM series; none if there is not one a slice, or if steps have changed its grid."""
    own = opened.header
    is_series = own.meta.get("format") == "dicom" and len(opened.files) == own.shape[1]
    is_unmoved = own.shape[1:] == grid.shape[1:] and _plain(own.affine) == _plain(grid.affine)
    return tuple([file.path for file in opened.files]) if is_series and is_unmoved else ()


def _plain(matrix: np.ndarray | None) -> Matrix | None:
    return None if matrix is None else tuple(map(tuple, matrix.tolist()))


def _in_millimetres(affine: Any, unit: str | None) -> np.ndarray:
    return np.diag([*[conversion(unit or "mm", "mm")] * 3, 1]) @ affine


def _corners(header: Header) -> np.ndarray:
    indices = np.array(list(itertools.product(*[(-0.5, n - 0.5) for n in header.shape[:0:-1]], [1])))
    return (indices @ _in_millimetres(header.affine, unit_of(header.meta)).T)[:, :3]
