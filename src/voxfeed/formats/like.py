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


@dataclasses.dataclass(frozen=True)
class Like:
    """Size and spacing are (z, y, x). The rest tells of the image as it was opened, before any step.

    extent: the lowest and highest corner of its box, in RAS millimetres.
    series: its affine, if it is DICOM.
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
    slices: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, grid: Header, opened: Reader | None = None) -> "Like":
        like = cls(name, grid.shape[1:], grid.spacing, _plain(grid.affine), grid.planar, unit_of(grid.meta))
        if opened is None or (own := opened.header).affine is None or grid.affine is None:
            return like
        is_dicom = own.meta.get("format") == "dicom"
        corners = np.concatenate([_corners(own), _corners(grid)])
        return dataclasses.replace(
            like,
            # Another affine may be the user's answer to the doubt, but none mends an uneven series.
            doubt=own.doubt if is_dicom or like.affine == _plain(own.affine) else None,
            extent=_plain(np.array([corners.min(axis=0), corners.max(axis=0)])),
            series=_plain(own.affine) if is_dicom else None,
            slices=slice_files(opened, grid),
        )

    @property
    def matrix(self) -> np.ndarray:
        """The affine, in millimetres."""
        return _in_millimetres(np.array(self.affine), self.unit)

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
