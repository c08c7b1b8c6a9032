"""Random patches, and patches on a grid."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Record, SeedKey, Stage
from voxfeed.datasets.stages.classes import ClassWatch
from voxfeed.datasets.stages.expanding import ExpandingStage
from voxfeed.datasets.stages.foreground import Mask, MaskIndex
from voxfeed.errors import UsageError
from voxfeed.transforms.base import checked_size, is_number, per_axis, size_for
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.moves import shift
from voxfeed.volume.volume import Volume

_TRIES_WITHIN = 64


class Cutter:
    """Cuts patches of one size from one sample, which is padded at the end where it is smaller."""

    def __init__(self, sample: Mapping[Any, Any], grid: Volume, size: Shape) -> None:
        self.sample, self.grid, self.size = dict(sample), grid, size
        padded = tuple(map(max, grid._plan.shape[1:], size))
        if padded != grid._plan.shape[1:]:
            pad = shift((0, 0, 0), padded, "wall")
            self.sample, self.grid = pad.fields(self.sample, grid), pad.volume(grid)
        self.last_corner = [n - m for n, m in zip(padded, size, strict=True)]

    def corner_around(self, centre: Sequence[int]) -> list[int]:
        return [min(max(c - n // 2, 0), last) for c, n, last in zip(centre, self.size, self.last_corner, strict=True)]

    def cut(self, corner: Sequence[int]) -> dict[Any, Any]:
        patch = shift(corner, self.size, "view").fields(self.sample, self.grid)
        patch["corner"] = np.array(corner[self.grid._planar :], np.int64)
        return patch


@dataclass
class _Opened:
    cutter: Cutter
    within: MaskIndex | None
    foreground: MaskIndex | np.ndarray | None  # an array holds the (y, x) centres of boxes
    weights: np.ndarray  # of the mask's labels, or of the boxes


class PatchStage(ExpandingStage):
    is_random = True
    draws = 1

    def __init__(
        self,
        parent: Stage,
        size: Any,
        per_volume: int | Callable[[Record], int],
        foreground: Any,
        foreground_share: float,
        classes: Mapping[Any, float] | Sequence[Any] | None,
        within: Any,
    ) -> None:
        self.parents, self._salt = (parent,), parent.draws_so_far()
        self._size = checked_size(size, "patches")
        self._given = self._given_counts(per_volume, "per_volume")
        self._foreground, self._share, self._within = foreground, foreground_share, within
        if not is_number(foreground_share) or not 0 <= foreground_share <= 1:
            raise UsageError(f"foreground_share={foreground_share!r} must lie between 0 and 1.")
        if classes is not None and foreground is None:
            raise UsageError('classes= weighs the labels of a field. Name it, as in foreground="label".')
        self._classes = (
            dict(classes) if isinstance(classes, Mapping) else dict.fromkeys(np.array(classes, object, ndmin=1), 1.0)
        )
        if not all(is_number(w) and w >= 0 for w in self._classes.values()) or not any(self._classes.values()):
            raise UsageError(f"classes={classes!r} must give labels weights from 0 up, as in {{1: 1, 3: 4}}.")
        self._watch = ClassWatch(foreground, self._classes, int(np.count_nonzero(self._given)))

    def __repr__(self) -> str:
        return f"patches({self._size})"

    def _counts(self) -> np.ndarray:
        return self._given

    def _open(self, sample: Any, item: int, runner: Runner) -> _Opened:
        grid = self._grid(sample)
        opened = _Opened(Cutter(sample, grid, size_for(self._size, grid, self)), None, None, np.zeros(0))
        within = None if self._within is None else field_of(sample, self._within, "within", Volume)
        if within is not None:
            opened.within = MaskIndex(Mask(within), [None], runner)
            if not opened.within.totals[0]:
                raise UsageError(
                    f"{self!r}: the mask within={self._within!r} ({within._name}) is empty, so no patch can be centred "
                    "in it. Leave this sample out with .filter."
                )
        if self._foreground is not None:
            field = field_of(sample, self._foreground, "foreground", Volume | Boxes)
            if isinstance(field, Boxes):
                opened.foreground, opened.weights = self._box_centres(field, grid)
                if within is not None and within._planar:
                    opened.weights *= [Mask(within).contains([0, y, x], runner) for y, x in opened.foreground]
            elif field is not None:
                if any(isinstance(label, str) for label in self._classes):
                    raise UsageError(
                        f"{self!r}: the labels of {self._foreground!r} are numbers, but classes= names "
                        f"{list(self._classes)}. Write them without quotes, as in {{1: 1, 3: 4}}."
                    )
                opened.foreground = MaskIndex(Mask(field, within), list(self._classes), runner)
                opened.weights = np.array(list(self._classes.values())) * np.sign(opened.foreground.totals)
            self._watch.see(item, field, getattr(opened.foreground, "totals", ()))
        return opened

    def _box_centres(self, boxes: Boxes, grid: Volume) -> tuple[np.ndarray, np.ndarray]:
        boxes = boxes._visible()._cut(grid.shape[-2:])
        centres = ((boxes.xyxy[:, :2] + boxes.xyxy[:, 2:]) / 2).astype(np.int64)[:, ::-1]
        if None in self._classes or not len(boxes):
            return centres, np.ones(len(boxes))
        columns = boxes.columns
        if "label" not in columns and len(columns) != 1:
            raise UsageError(f'{self!r}: classes= needs a "label" column on the boxes, which have {list(columns)}.')
        labels = columns.get("label", next(iter(columns.values()))).tolist()
        return centres, np.array([self._classes.get(label, 0) / labels.count(label) for label in labels])

    def _part(self, opened: _Opened, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        rng, cutter = draw.rng(self._salt, index), opened.cutter
        on_foreground = self._foreground is not None and rng.random() < self._share and bool(opened.weights.any())
        if not on_foreground and opened.within is None:
            return cutter.cut([int(rng.integers(last + 1)) for last in cutter.last_corner])
        # Shifting a patch to lie inside can take its centre out of the mask. Then another is drawn.
        for _ in range(_TRIES_WITHIN):
            corner = cutter.corner_around(self._draw_centre(opened, on_foreground, rng, runner))
            centre = [start + n // 2 for start, n in zip(corner, cutter.size, strict=True)]
            if opened.within is None or opened.within.mask.contains(centre, runner):
                break
        return cutter.cut(corner)

    @staticmethod
    def _draw_centre(opened: _Opened, on_foreground: bool, rng: np.random.Generator, runner: Runner) -> list[int]:
        source = opened.foreground if on_foreground else opened.within
        choice = 0
        if on_foreground and len(opened.weights) > 1:
            choice = int(rng.choice(len(opened.weights), p=opened.weights / opened.weights.sum()))
        assert source is not None
        centre = source.draw(choice, rng, runner) if isinstance(source, MaskIndex) else [0, *source[choice].tolist()]
        if not isinstance(source, MaskIndex) or source.mask.is_planar:
            centre[0] = int(rng.integers(opened.cutter.last_corner[0] + 1)) + opened.cutter.size[0] // 2
        return centre


def field_of(sample: Mapping[Any, Any], key: Any, argument: str, kind: Any) -> Any:
    """None for an optional field that the sample lacks."""
    if not isinstance(key, str | int) or key not in sample or not isinstance(sample[key], kind | None):
        suitable = [name for name, value in sample.items() if isinstance(value, kind)]
        raise UsageError(f"{argument}={key!r} must be the name of one of the fields {suitable}.")
    return sample[key]


class GridStage(ExpandingStage):
    _tag = Tag("GridStage")

    def __init__(self, parent: Stage, size: Any, overlap: Any) -> None:
        self.parents = (parent,)
        self._size, self._overlap = checked_size(size, "grid"), np.array(overlap, object).tolist()

    def __repr__(self) -> str:
        return f"grid({self._size}, overlap={self._overlap})"

    def _layout(self, sample: Any) -> tuple[Cutter, list[list[int]]]:
        grid = self._grid(sample)
        cutter = Cutter(sample, grid, size_for(self._size, grid, self))
        overlaps = per_axis(self._overlap, grid, self, "overlap")
        return cutter, [grid_corners(*axis) for axis in zip(cutter.last_corner, cutter.size, overlaps, strict=True)]

    def _counts(self) -> list[int]:
        return self._survey(lambda sample, runner: math.prod(map(len, self._layout(sample)[1])))

    def _open(self, sample: Any, item: int, runner: Runner) -> tuple[Cutter, list[list[int]]]:
        cutter, corners = self._layout(sample)
        if math.prod(map(len, corners)) != self._count(item):
            raise UsageError(f"{self!r}: the shape of item {item} changes at random. Put such steps after .grid.")
        return cutter, corners

    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        cutter, corners = opened
        places = np.unravel_index(number, [len(axis) for axis in corners])
        return cutter.cut([axis[place] for axis, place in zip(corners, places, strict=True)])

    def parameters(self) -> Any:
        return {"_overlap": self._overlap, "_size": self._size}


def grid_corners(last: int, size: int, overlap: float | None) -> list[int]:
    """Corners from 0 to `last` along one axis. `overlap` is in voxels, or a share of the patch if below 1."""
    overlap = overlap or 0
    if not is_number(overlap) or overlap < 0 or (overlap >= 1 and overlap % 1) or (last and overlap >= size):
        raise UsageError(f"overlap={overlap!r} must be a share below 1, or fewer voxels than the patch's {size}.")
    step = max(1, size - int(overlap * size if overlap < 1 else overlap))
    return [*range(0, last, step), last]
