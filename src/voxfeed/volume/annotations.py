"""What boxes and points share, which is all that the rest of the code knows of either."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import as_numpy
from voxfeed.util.windows import Shape
from voxfeed.volume.cells import CellIndex
from voxfeed.volume.displacement import DisplacementField

LARGEST_SHARE = 1.5  # a share of the image may be rounded up, or reach over the edge
_FEW = 128  # so many cost less to move than to look up


class Motion(NamedTuple):
    """A move in 2D or 3D. `matrix` takes a (z, y, x, 1) index of the result, displaced by `bend`, to the input's."""

    matrix: np.ndarray
    bend: DisplacementField | None = None

    def forward(self, indices: np.ndarray) -> np.ndarray:
        """Where (..., axes) indices of the input lie in the result."""
        inverse, axes = np.linalg.inv(self.matrix), len(self.matrix) - 1
        moved = indices @ inverse[:-1, :-1].T + inverse[:-1, -1]
        if self.bend is None:
            return moved
        in_space = np.concatenate([np.zeros_like(moved[..., : 3 - axes]), moved], axis=-1)
        return (self.bend if axes == 3 else self.bend.in_plane).arrivals(in_space)[..., -axes:]


class Annotations(abc.ABC):
    """Rows of coordinates, X first, with one value a row in each column. They are immutable.

    A patch shares the rows of its image, and only notes its moves and its frame. So it costs what lies in it, and a
    later rotation can bring its surroundings into view.
    """

    _kind: ClassVar[str]  # as in messages and in the cache's entries
    _form: ClassVar[str]  # of a row, for messages
    _numbers_an_axis: ClassVar[int]
    _empty_axes: ClassVar[int]  # of a bare []
    _pending: tuple[Motion, ...] = ()
    _frame: Shape | None = None
    _size: Shape | None = None  # of the image that a table's physical coordinates were placed on, after any moves
    _min_visibility = 0.0  # the share of its extent that a row needs inside the frame
    _last_cut: tuple[Shape, Any] | None = None

    def _begin(self, coordinates: Any, columns: Mapping[str, Any], /, *more: Any) -> None:
        name, widths = type(self).__name__, (2 * self._numbers_an_axis, 3 * self._numbers_an_axis)
        try:
            rows = np.array(as_numpy(coordinates), np.float64)
            self._columns = {title: np.array(as_numpy(values)) for title, values in columns.items()}
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} takes rows of {self._form}, and columns of like values: {error}") from error
        if rows.size == 0 and rows.shape[1:] not in [(width,) for width in widths]:
            rows = rows.reshape(0, self._empty_axes * self._numbers_an_axis)
        if rows.ndim != 2 or rows.shape[1] not in widths:
            raise UsageError(
                f"{name} takes an (N, {widths[0]}) or (N, {widths[1]}) array of {self._form}, but got shape "
                f"{rows.shape}."
            )
        if not np.isfinite(rows).all():
            row = int(np.argmin(np.isfinite(rows).all(axis=1)))
            raise UsageError(f"{name}: row {row} is {rows[row].tolist()}. Give finite numbers, or leave the row out.")
        for title, values in self._columns.items():
            if values.shape[:1] != (len(rows),):
                raise UsageError(f"There are {len(rows)} {self._kind}, but column {title!r} has shape {values.shape}.")
        self._coordinates, self._index = rows, CellIndex()

    @abc.abstractmethod
    def _carried(self, coordinates: np.ndarray, motion: Motion) -> np.ndarray:
        """These rows after a move."""

    @abc.abstractmethod
    def _clipped(self, size: Shape, min_visibility: float) -> Self:
        """What an image of this (Z, Y, X) or (Y, X) size shows. No moves are pending."""

    @abc.abstractmethod
    def _extents(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last (z, y, x) or (y, x) of each row as held, where voxel `i`'s centre is at `i`."""

    @abc.abstractmethod
    def _centre_voxels(self) -> np.ndarray:
        """The (z, y, x) or (y, x) index of the voxel at the centre of each row as held."""

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        return {name: values.copy() for name, values in self._visible()._columns.items()}

    def __len__(self) -> int:
        return len(self._visible()._coordinates)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)}{''.join(f', {name}' for name in self._columns)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_cut"}

    def fields(self, key: str) -> dict[str, np.ndarray]:
        """What a sample gives for these under `key`."""
        return {key: self._array(), **{f"{key}_{name}": values for name, values in self.columns.items()}}

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Empty parts need not have the columns of the others."""
        filled = [part._visible() for part in parts if len(part)] or [max(parts, key=lambda part: len(part._columns))]
        forms = [(type(part).__name__, f"{part._axes}D", *sorted(part._columns)) for part in filled]
        if len(set(forms)) > 1:
            raise UsageError(f"{cls.__name__} with different columns or axes cannot be joined: {forms}.")
        columns = {name: np.concatenate([part.columns[name] for part in filled]) for name in filled[0]._columns}
        return filled[0]._like(np.concatenate([part._visible()._coordinates for part in filled]), columns)

    @property
    def _axes(self) -> int:
        return self._coordinates.shape[1] // self._numbers_an_axis

    @property
    def _planar(self) -> bool:
        """Whether there are rows that lie in Y and X alone. An empty list fits any image."""
        return self._axes == 2 and len(self._coordinates) > 0

    def _array(self) -> np.ndarray:
        return self._visible()._coordinates.astype(np.float32)

    def _labels(self) -> np.ndarray | None:
        """The column "label", or else the only one."""
        return self._columns.get("label", next(iter(self._columns.values())) if len(self._columns) == 1 else None)

    def _state(self) -> tuple[Any, ...]:
        """Plain values and arrays, of which `_from_state` makes what is visible again. Caches hold them."""
        return self._visible()._coordinates, self.columns

    @classmethod
    def _from_state(cls, coordinates: Any, columns: Mapping[str, Any], /, *more: Any) -> Self:
        annotations = cls.__new__(cls)
        annotations._begin(coordinates, columns, *more)
        return annotations

    def _like(self, coordinates: Any, columns: Mapping[str, Any]) -> Self:
        """Of this kind, from rows that are yet to be checked."""
        coordinates = coordinates if np.ndim(coordinates) != 1 or len(coordinates) else self._coordinates[:0]
        return self._from_state(coordinates, columns, *self._emptied()._state()[2:])

    def _but(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def _taken(self, rows: Any, coordinates: np.ndarray) -> Self:
        """Some rows, at these coordinates, with nothing pending."""
        columns = {name: values[rows] for name, values in self._columns.items()}
        return self._but(_coordinates=coordinates, _columns=columns, _index=CellIndex(), _pending=(), _frame=None)

    def _emptied(self) -> Self:
        return self._taken(np.arange(0), self._coordinates[:0].copy())

    def _inside(self, size: Shape) -> Self:
        """The rows that can be seen in an image of this size."""
        return self._visible()._cut(size)._shown()

    def _slices_with_any(self, axis: int) -> list[int]:
        """Of 3D rows with nothing pending, the slices across one of Z, Y and X that some reach into."""
        if not len(self._coordinates):
            return []
        firsts, lasts = (ends[:, axis] + 0.5 for ends in self._extents())
        starts = np.floor(firsts).astype(np.int64)
        stops = np.maximum(np.ceil(lasts).astype(np.int64), starts + 1)
        return np.flatnonzero((np.bincount(starts, minlength=stops.max() + 1) - np.bincount(stops)).cumsum()).tolist()

    @classmethod
    def _of_one_dataset(cls, parts: Sequence[Self]) -> Sequence[Self]:
        """The same, with whatever each has to know of the others."""
        return parts

    def _marked(self, size: Shape) -> Self:
        """All rows. A kind that says which are visible says so for an image of this size."""
        return self

    def _shown(self) -> Self:
        """Of rows with nothing pending, those that are not marked as out of sight."""
        return self

    def _with_classes(self, name: str, number_of: Callable[[Any], int], count: int) -> Self:
        """With one column as the numbers of `count` classes, also in the rows that lie around a patch."""
        values = self._columns[name].tolist() if len(self._coordinates) else []
        numbers = {value: number_of(value) for value in dict.fromkeys(values)}
        return self._but(_columns=self._columns | {name: np.array([numbers[value] for value in values], np.int64)})

    def _moved(self, motion: Motion, before: Shape, after: Shape, view: bool) -> Self:
        """From an image of size `before` to one of size `after`. A view keeps what lies around it."""
        if self._size not in (None, before[-self._axes :]):
            raise UsageError(
                f"{self} count the voxels of an image of size {self._size}, but would move with one of size {before}. "
                "world= places them on the sample's first image: name that in on= or keys=, or put another first."
            )
        start = self if view and self._frame else self._cut(before)
        frame = after[-self._axes :]
        moved = start._but(_pending=(*start._pending, motion), _frame=frame, _size=self._size and frame)
        return moved if view else moved._visible()

    def _flattened(self) -> Self:
        """Without Z."""
        visible = self._visible()
        kept = [at for at in range(visible._coordinates.shape[1]) if at % visible._axes < 2]
        return visible._taken(slice(None), visible._coordinates[:, kept])._but(_size=self._size and self._size[-2:])

    def _visible(self) -> Self:
        return self._cut(self._frame) if self._frame else self

    def _cut(self, size: Shape) -> Self:
        """What an image of this size shows. The last answer is kept, since every patch of an image asks again."""
        size = size[-self._axes :]
        if (last := self._last_cut) is None or last[0] != size:
            near = self._settled(self._cut_candidates(size)) if self._pending else self
            last = self._last_cut = size, near._clipped(size, self._min_visibility if self._frame else 0)
        return last[1]

    def _cut_candidates(self, size: Shape) -> Any:
        return self._rows_near(np.full(len(size), -0.5), np.subtract(size, 0.5))

    def _settled(self, rows: Any = slice(None)) -> Self:
        """Those rows, moved, and with no frame."""
        return self._taken(rows, functools.reduce(self._carried, self._pending, self._coordinates[rows]))

    def _rows_near(self, low: np.ndarray, high: np.ndarray) -> Any:
        """An ascending index of at least the rows that, once moved, reach between these (z, y, x) indices."""
        if len(self._coordinates) <= _FEW:
            return slice(None)
        # A row ends up within `reach` of where the matrices alone take its centre.
        cells, axes = self._index.of(self._extents), self._axes
        reach, back = cells.reach, np.eye(axes + 1)
        for matrix, bend in self._pending:
            reach, back = np.abs(np.linalg.inv(matrix)[:-1, :-1]) @ reach, back @ matrix
            reach = reach + (np.abs(bend.amplitudes[0]).sum(axis=0)[-axes:] if bend else 0)
        middle, half = back[:-1] @ [*(low + high) / 2, 1], np.abs(back[:-1, :-1]) @ ((high - low) / 2 + reach) + 1e-3
        return cells.rows_between(middle - half, middle + half)
