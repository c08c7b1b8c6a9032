"""Upright boxes in 2D and 3D, with their labels and scores."""

import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from voxfeed.errors import VoxfeedWarning
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape
from voxfeed.volume.annotations import LARGEST_SHARE, Annotations, Motion

_SHARES = (
    "Boxes: no coordinate is much above 1, but boxes are in pixels. If they are fractions of the image, multiply them "
    "by its width and height."
)
_POINTS_AN_EDGE = {2: 33, 3: 9}  # by which a box of so many axes follows a bend


@functools.cache
def _surface(axes: int, points_an_edge: int) -> np.ndarray:
    """Points on the outline of the unit square, or on the faces of the unit cube."""
    points = np.array(list(itertools.product(np.linspace(0, 1, points_an_edge), repeat=axes)))
    return points[(points % 1 == 0).any(axis=1)]


class Boxes(Annotations):
    """Boxes as `x1, y1, x2, y2` or `x1, y1, z1, x2, y2, z2`, where voxel `i` spans `i` to `i + 1`.

    Each column has one value a box. Corners are sorted. Geometry clips boxes to the image, and drops the emptied ones
    with their columns.
    """

    _kind, _form, _numbers_an_axis, _empty_axes = "boxes", "x1, y1, x2, y2 or x1, y1, z1, x2, y2, z2", 2, 2
    _may_be_shares = False
    _tag = Tag("Boxes", "_columns", "_frame", _corners=lambda boxes: boxes._settled()._coordinates)

    def __init__(self, /, xyxy: Any, **columns: Any) -> None:
        self._begin(xyxy, columns)
        if self._look_like_shares():
            self._may_be_shares = True
            warnings.warn(_SHARES, VoxfeedWarning, stacklevel=2)

    def _begin(self, coordinates: Any, columns: Mapping[str, Any], /, *more: Any) -> None:
        super()._begin(coordinates, columns)
        self._coordinates = np.sort(self._coordinates.reshape(-1, 2, self._axes), axis=1).reshape(-1, 2 * self._axes)

    @property
    def xyxy(self) -> np.ndarray:
        return self._array()

    def _look_like_shares(self) -> bool:
        """What a patch leaves of a box can be as small, but then starts at 0."""
        corners = self._coordinates
        return bool((np.abs(corners) < LARGEST_SHARE).all() and (corners[:, : self._axes] % 1).any())

    def _like(self, coordinates: Any, columns: Mapping[str, Any]) -> Self:
        """The user's last function may well give shares. They matter only if a step moves them."""
        boxes = super()._like(coordinates, columns)
        boxes._may_be_shares = boxes._look_like_shares()
        return boxes

    def _moved(self, motion: Motion, before: Shape, after: Shape, view: bool) -> Self:
        if self._may_be_shares and min(before[1:]) > 2 * LARGEST_SHARE:
            warnings.warn(_SHARES, VoxfeedWarning, stacklevel=1)
        return super()._moved(motion, before, after, view)

    def _carried(self, coordinates: np.ndarray, motion: Motion) -> np.ndarray:
        axes, indices = self._axes, coordinates[:, None, ::-1] - 0.5
        shares = _surface(axes, _POINTS_AN_EDGE[axes] if motion.bend else 2)
        outline = motion.forward(indices[..., axes:] * (1 - shares) + indices[..., :axes] * shares)
        return (np.hstack([outline.max(axis=1), outline.min(axis=1)])[:, ::-1] + 0.5).round(9)

    def _clipped(self, size: Shape, min_visibility: float) -> Self:
        axes, whole = self._axes, self._coordinates
        corners = np.clip(whole, 0, size[::-1] * 2)
        sides = corners[:, axes:] - corners[:, :axes]
        kept = (sides > 0).all(axis=1)
        if min_visibility:
            kept &= sides.prod(axis=1) >= (min_visibility - 1e-9) * (whole[:, axes:] - whole[:, :axes]).prod(axis=1)
        return self._taken(kept, corners[kept])

    def _extents(self) -> tuple[np.ndarray, np.ndarray]:
        indices = self._coordinates[:, ::-1] - 0.5
        return indices[:, self._axes :], indices[:, : self._axes]

    def _centre_voxels(self) -> np.ndarray:
        corners = self._coordinates.astype(np.float32)
        return ((corners[:, : self._axes] + corners[:, self._axes :]) / 2).astype(np.int64)[:, ::-1]
