"""Finding the annotations near a window without looking at the others."""

from collections.abc import Callable
from typing import Any

import numpy as np

_ROWS_A_CELL = 8
_FARTHEST = 1e9


class Cells:
    """Rows sorted by the cell of a regular grid in which their centre lies. `reach` is the largest half extent."""

    def __init__(self, firsts: np.ndarray, lasts: np.ndarray) -> None:
        centres = ((firsts + lasts) / 2).clip(-_FARTHEST, _FARTHEST)
        self.reach = (lasts - firsts).max(axis=0) / 2
        self._origin = centres.min(axis=0)
        extent = centres.max(axis=0) - self._origin + 1
        self._side = (extent.prod() * _ROWS_A_CELL / len(centres)) ** (1 / len(extent))
        self._counts = (extent // self._side).astype(np.int64) + 1
        keys = np.ravel_multi_index(tuple(self._cell_of(centres).T), tuple(self._counts))
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def _cell_of(self, places: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((places - self._origin) / self._side, 0), self._counts - 1).astype(np.int64)

    def rows_between(self, low: np.ndarray, high: np.ndarray) -> Any:
        """An ascending index of at least the rows whose centres lie there."""
        first, last = self._cell_of(np.stack([low, high])).tolist()
        lines = np.zeros(1, np.int64)  # the key of the first cell of each line along X
        for start, end, count in zip(first, last, self._counts[1:].tolist(), strict=False):
            if len(lines) * (end + 1 - start) > len(self._keys):
                return slice(None)
            lines = np.add.outer(lines, np.arange(start, end + 1)).ravel() * count
        starts, stops = self._keys.searchsorted(lines + first[-1]), self._keys.searchsorted(lines + last[-1], "right")
        ends = (stops - starts).cumsum()
        return np.sort(self._order[np.arange(ends[-1]) + (stops - ends).repeat(stops - starts)])


class CellIndex:
    """Shared by an image's annotations and those of its patches, and filled by the first that needs it."""

    _cells: Cells | None = None

    def of(self, extents: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Cells:
        if self._cells is None:
            self._cells = Cells(*extents())
        return self._cells

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CellIndex, ()
