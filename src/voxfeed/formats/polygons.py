"""Polygons, indexed so that painting a window costs what lies in that window."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.errors import ReadError
from voxfeed.formats.array import as_numpy
from voxfeed.formats.drawn import digest_of
from voxfeed.util.windows import Window

_STRETCH = 64  # edges whose rows are known together, so that a window skips most of a long outline
_MARK_BYTES = 64 * 1024
_FARTHEST = 1e12


class Polygons:
    """Each polygon is a list of (N, 2) rings of x, y, where pixel `i` spans `i` to `i + 1`.

    It holds the pixels whose centres lie inside an odd number of its rings, so a ring within another is a hole.
    A later polygon is painted over an earlier one.

    values, planes: the label and the z of each polygon, or of all.
    place: names a polygon, by its number, in an error.
    """

    def __init__(
        self,
        polygons: Iterable[Sequence[Any]],
        values: Any = 1,
        planes: Any = 0,
        place: Callable[[int], str] = "polygon {}".format,
        scale: float = 1.0,
    ) -> None:
        paths = [_path(rings, number, place) for number, rings in enumerate(polygons)]
        self.points = np.concatenate([np.empty((0, 2)), *paths]) * scale
        self.starts = np.cumsum([0, *map(len, paths)])
        if not (usable := (np.abs(self.points) < _FARTHEST).all(axis=1)).all():
            number = int(np.searchsorted(self.starts, usable.argmin(), "right")) - 1
            point = self.points[usable.argmin()].tolist()
            raise ReadError(f"{place(number)}: the point {point} is no place in an image. Correct or remove it.")
        self.values = np.broadcast_to(np.asarray(values, np.int64), len(paths)).copy()
        pixels = np.ceil(self.points[:, ::-1] - 0.5).astype(np.int64)
        z = np.broadcast_to(np.asarray(planes, np.int64), len(paths))
        low, high = (extreme.reduceat(pixels, self.starts[:-1]) for extreme in (np.minimum, np.maximum))
        self.bounds = np.column_stack([z, low, z + 1, high])  # the starts and then the stops of (z, y, x)
        edges, firsts = np.stack([pixels[:, 0], np.roll(pixels[:, 0], -1)]), np.arange(0, len(pixels), _STRETCH)
        self._stretch_rows = np.column_stack(
            [np.minimum.reduceat(edges.min(axis=0), firsts), np.maximum.reduceat(edges.max(axis=0), firsts)]
        )
        self._clusters, self._cluster_bounds = _clusters(self.bounds)
        self.digest = digest_of("polygons", self.starts, self.values, z, self.points)

    def __len__(self) -> int:
        return len(self.values)

    def scratch(self, width: int) -> int:
        return max(_MARK_BYTES, width) + 8 * len(self)

    def paint(self, window: Window, out: np.ndarray) -> None:
        box = np.array([*[s.start for s in window], *[s.stop for s in window]])
        found = np.empty(min(256, len(self)), np.int64)
        index = (self.bounds, self._clusters, self._cluster_bounds, box)
        while (count := kernels.outlines.find_polygons(*index, found)) > len(found):
            found = np.empty(count, np.int64)
        if count:
            found[:count].sort()
            marks = np.zeros(max(_MARK_BYTES, out.shape[2]), np.uint8)
            shapes = (self.points, self.starts, self.bounds, self.values, _STRETCH, self._stretch_rows)
            kernels.outlines.paint_polygons(found[:count], *shapes, box, marks, out)


def _path(rings: Sequence[Any], number: int, place: Callable[[int], str]) -> np.ndarray:
    """All rings as one closed path. The way to each further ring is walked there and back, so it cancels."""
    parts: list[np.ndarray] = []
    for ring in rings:
        try:
            points = np.asarray(as_numpy(ring), np.float64)
        except (TypeError, ValueError, OverflowError):
            points = np.empty(0)
        if points.ndim != 2 or points.shape[1] != 2 or not len(points):
            raise ReadError(
                f"{place(number)}: an outline must be rows of x, y, not {ring!r:.80}. Correct or remove it."
            )
        parts += [points, points[:1], *[part[:1] for part in parts[:1]]]
    if not parts:
        raise ReadError(f"{place(number)}: has no outline. Remove it.")
    return np.concatenate(parts)


def _clusters(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of about √N neighbours, padded with -1, and the bounds of each row. Polygons with no pixel are left out."""
    kept = np.flatnonzero((bounds[:, :3] < bounds[:, 3:]).all(axis=1))
    size = math.isqrt(len(kept)) + 1
    middles = bounds[:, :3] + bounds[:, 3:]
    kept = kept[np.lexsort((middles[kept, 1], middles[kept, 0]))]
    kept = kept[np.lexsort((middles[kept, 2], np.arange(len(kept)) // (size * math.isqrt(size))))]
    firsts = np.arange(0, len(kept), size)
    around = np.hstack([np.minimum.reduceat(bounds[kept, :3], firsts), np.maximum.reduceat(bounds[kept, 3:], firsts)])
    return np.pad(kept, (0, -len(kept) % size), constant_values=-1).reshape(-1, size), around
