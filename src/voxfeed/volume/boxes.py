"""2D boxes with their labels and scores."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import as_numpy
from voxfeed.util.tags import Tag
from voxfeed.volume.displacement import DisplacementField

_POINTS_AN_EDGE = 33  # by which a box follows a bend


class Boxes:
    """Boxes as `x1, y1, x2, y2` in pixels, where pixel `i` spans `i` to `i + 1`, with one value a box in each column.

    Corners are sorted. Geometry clips boxes to the image, and drops the emptied ones with their columns.
    """

    _tag = Tag("Boxes", "_columns", "_corners", "_frame")

    def __init__(self, /, xyxy: Any, **columns: Any) -> None:
        try:
            corners = np.array(as_numpy(xyxy), np.float64)
            self._columns = {name: np.array(as_numpy(values)) for name, values in columns.items()}
        except (TypeError, ValueError) as error:
            raise UsageError(f"Boxes takes rows of x1, y1, x2, y2, and columns of like values: {error}") from error
        if corners.size == 0:
            corners = corners.reshape(0, 4)
        if corners.ndim != 2 or corners.shape[1] != 4:
            raise UsageError(f"Boxes takes an (N, 4) array of x1, y1, x2, y2, but got shape {corners.shape}.")
        if not np.isfinite(corners).all():
            row = int(np.argmin(np.isfinite(corners).all(axis=1)))
            raise UsageError(f"Box {row} is {corners[row].tolist()}. Give four finite numbers, or leave the box out.")
        self._corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        # Set for the boxes of a patch: those around it are kept, since a later rotation can bring them into view.
        self._frame: tuple[int, int] | None = None
        for name, values in self._columns.items():
            if values.shape[:1] != (len(corners),):
                raise UsageError(f"There are {len(corners)} boxes, but column {name!r} has shape {values.shape}.")

    @property
    def xyxy(self) -> np.ndarray:
        return self._visible()._corners.astype(np.float32)

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        return {name: values.copy() for name, values in self._visible()._columns.items()}

    def __len__(self) -> int:
        return len(self._visible()._corners)

    def __repr__(self) -> str:
        return f"Boxes({len(self)}{''.join(f', {name}' for name in self._columns)})"

    def fields(self, key: str) -> dict[str, np.ndarray]:
        """What a sample gives for boxes stored under `key`."""
        visible = self._visible()
        return {key: visible.xyxy, **{f"{key}_{name}": values for name, values in visible.columns.items()}}

    @classmethod
    def concat(cls, parts: Sequence["Boxes"]) -> "Boxes":
        """Parts without boxes need not have the columns of the others."""
        filled = [part for part in parts if len(part)] or [max(parts, key=lambda part: len(part._columns))]
        tables = [part.columns for part in filled]
        if any(table.keys() != tables[0].keys() for table in tables):
            raise UsageError(f"Boxes with different columns cannot be joined: {[list(table) for table in tables]}.")
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return cls(np.concatenate([part._visible()._corners for part in filled]), **columns)

    def _with_column(self, name: str, convert: Callable[[Any], Any], dtype: Any) -> "Boxes":
        """With each value of one column converted, also for the boxes that lie around a patch."""
        changed = copy.copy(self)
        values = self._columns[name].tolist() if len(self._corners) else []
        changed._columns = self._columns | {name: np.array(list(map(convert, values)), dtype)}
        return changed

    def _moved(
        self,
        matrix: np.ndarray,
        bend: DisplacementField | None,
        before: tuple[int, ...],
        after: tuple[int, ...],
        view: bool,
    ) -> "Boxes":
        """`matrix` maps the (y, x, 1) index of the result, whose (Y, X) size is `after`, to that of the input."""
        start = self if view and self._frame else self._cut(before)
        forward = np.linalg.inv(matrix)
        ys, xs = start._corners[:, [1, 1, 3, 3]] - 0.5, start._corners[:, [0, 2, 2, 0]] - 0.5
        ys, xs = (row[0] * ys + row[1] * xs + row[2] for row in forward[:2])
        if bend:
            points = np.stack([np.zeros_like(ys), ys, xs], axis=-1)
            outline = np.concatenate(list(np.linspace(points, np.roll(points, 1, axis=1), _POINTS_AN_EDGE)), axis=1)
            _, ys, xs = bend.in_plane.arrivals(outline).transpose(2, 0, 1)
        corners = np.stack([xs.min(axis=1), ys.min(axis=1), xs.max(axis=1), ys.max(axis=1)], axis=1) + 0.5
        moved = Boxes(corners.round(9), **start._columns)
        if not view:
            return moved._cut(after)
        moved._frame = (after[0], after[1])
        return moved

    def _visible(self) -> "Boxes":
        return self._cut(self._frame) if self._frame else self

    def _cut(self, size: tuple[int, ...]) -> "Boxes":
        corners = np.clip(self._corners, 0, [size[1], size[0]] * 2)
        kept = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        return Boxes(corners[kept], **{name: values[kept] for name, values in self._columns.items()})
