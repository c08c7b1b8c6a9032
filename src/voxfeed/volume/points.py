"""Points in 2D and 3D: landmarks, particles and the centres of cells."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape
from voxfeed.volume.annotations import Annotations, Motion

# A point between two voxels belongs to the later one. It is held this far inside, so that a flip keeps it there.
_INSIDE = 2.0**-27


class Points(Annotations):
    """Points as `x, y` or `x, y, z`, where voxel `i`'s centre is at `i`. Each column has one value a point.

    Geometry drops the points that leave the image, with their columns. With `keep=True` they stay, and the column
    "visible" says which are inside.
    """

    _kind, _form, _numbers_an_axis, _empty_axes = "points", "x, y or x, y, z", 1, 3
    _tag = Tag(
        "Points",
        "_columns",
        "_frame",
        "_keep",
        "_classes",
        "_class_column",
        xyz=lambda points: points._settled()._coordinates,
    )

    def __init__(self, /, xyz: Any, *, keep: bool = False, **columns: Any) -> None:
        if not isinstance(keep, bool | np.bool_):
            raise UsageError(f"Points: keep= is True or False, not {keep!r:.60}. Give the column another name.")
        self._begin(xyz, columns, bool(keep), (), "label")

    def _begin(self, coordinates: Any, columns: Mapping[str, Any], /, *more: Any) -> None:
        super()._begin(coordinates, columns)
        self._keep, classes, self._class_column = more
        if self._keep:
            visible = self._columns.setdefault("visible", np.ones(len(self._coordinates), bool))
            if visible.ndim != 1 or (len(visible) and visible.dtype.kind not in "biuf"):
                raise UsageError('Points: with keep=True, "visible" is a bool or a number for each. Rename the column.')
        # The labels that there are, also once some are out of sight, so that every patch has the same heat maps.
        labels = self._columns.get(self._class_column, np.empty(0))
        own = dict.fromkeys(labels.tolist() if labels.ndim == 1 else ())
        self._classes = tuple(classes if own.keys() <= set(classes) else own)

    @property
    def xyz(self) -> np.ndarray:
        return self._array()

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return super().concat(cls._of_one_dataset(parts))

    @classmethod
    def _of_one_dataset(cls, parts: Sequence[Self]) -> Sequence[Self]:
        classes = tuple(dict.fromkeys(label for part in parts for label in part._classes))
        return [part if part._classes == classes else part._but(_classes=classes) for part in parts]

    def _array(self) -> np.ndarray:
        return (self._visible()._coordinates.round(7) + 0.0).astype(np.float32)

    def _labels(self) -> np.ndarray | None:
        others = [name for name in self._columns if name != "visible"]
        return self._columns.get(others[0] if len(others) == 1 else self._class_column)

    def _state(self) -> tuple[Any, ...]:
        return (*super()._state(), self._keep, self._classes, self._class_column)

    def _with_classes(self, name: str, number_of: Callable[[Any], int], count: int) -> Self:
        encoded = super()._with_classes(name, number_of, count)
        if name != self._class_column and self._class_column in self._columns:
            return encoded
        return encoded._but(_class_column=name, _classes=tuple(range(count)))

    def _carried(self, coordinates: np.ndarray, motion: Motion) -> np.ndarray:
        return motion.forward((coordinates + _INSIDE * (coordinates % 1 == 0.5))[:, ::-1])[:, ::-1]

    def _clipped(self, size: Shape, min_visibility: float) -> Self:
        xyz = self._coordinates
        inside = ((xyz >= -0.5) & (xyz < np.subtract(size[::-1], 0.5))).all(axis=1)
        if not self._keep:
            return self._taken(inside, xyz[inside])
        visible = self._columns["visible"] * inside
        return self._but(_columns=self._columns | {"visible": visible}, _frame=None)

    def _cut_candidates(self, size: Shape) -> Any:
        return slice(None) if self._keep else super()._cut_candidates(size)

    def _marked(self, size: Shape) -> Self:
        return self._cut(size) if self._keep else self

    def _shown(self) -> Self:
        if not self._keep:
            return self
        rows = self._columns["visible"] > 0
        return self._taken(rows, self._coordinates[rows])

    def _extents(self) -> tuple[np.ndarray, np.ndarray]:
        return self._coordinates[:, ::-1], self._coordinates[:, ::-1]

    def _centre_voxels(self) -> np.ndarray:
        return np.floor(self._coordinates[:, ::-1] + 0.5).astype(np.int64)
