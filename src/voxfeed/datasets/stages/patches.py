"""Random patches."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Record, SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.classes import ClassWatch
from voxfeed.datasets.stages.expanding import CuttingStage
from voxfeed.datasets.stages.foreground import Mask, MaskIndex, workspace_for
from voxfeed.errors import UsageError
from voxfeed.transforms.base import checked_size, is_number, per_axis, size_for
from voxfeed.util.windows import Shape, largest_shape
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.moves import shift
from voxfeed.volume.plan.workspace import Workspace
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

    def corner_around(
        self, voxel: Sequence[int | None], jitter: Sequence[float], rng: np.random.Generator
    ) -> list[int]:
        """Of a patch that lies inside, with that voxel near its centre. Along an axis that is None it lies anywhere."""
        corner = []
        for at, share, n, last in zip(voxel, jitter, self.size, self.last_corner, strict=True):
            low, high = 0, last
            if at is not None:
                low = min(max(at - n // 2 - round(share * ((n - 1) // 2)), 0), last)
                high = min(max(at - n // 2 + round(share * (n // 2)), 0), last)
            corner.append(low + int(rng.integers(high - low + 1)) if high > low else low)
        return corner

    def cut(self, corners: Any) -> SampleBlock:
        """A patch at each (z, y, x)."""
        corners = np.array(corners, np.int64)
        patches = shift(corners, self.size, "view").fields(self.sample, self.grid)
        return SampleBlock.of(patches, corner=corners[:, int(self.grid._planar) :])


@dataclass
class _Opened:
    cutter: Cutter
    jitter: tuple[float, ...]  # along each axis
    within: MaskIndex | None
    foreground: MaskIndex | np.ndarray | None  # an array holds the voxels at the centres of annotations
    weights: np.ndarray  # of the mask's labels, or of the annotations

    @property
    def sample(self) -> dict[Any, Any]:
        return self.cutter.sample


class PatchStage(CuttingStage):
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
        jitter: Any,
    ) -> None:
        self.parents, self._salt = (parent,), parent.draws_so_far()
        self._size = checked_size(size, "patches")
        self._given = self._given_counts(per_volume, "per_volume")
        self._foreground, self._share, self._within = foreground, foreground_share, within
        if not is_number(foreground_share) or not 0 <= foreground_share <= 1:
            raise UsageError(f"foreground_share={foreground_share!r} must lie between 0 and 1.")
        self._jitter = np.array(jitter, object).tolist()
        if not all(is_number(share) and 0 <= share <= 1 for share in np.array(jitter, object).flat):
            raise UsageError(
                f"jitter={jitter!r} must be a share of the patch from 0 to 1, or one for each axis. With jitter=1 the "
                "chosen voxel may lie anywhere in the patch."
            )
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
        jitter = tuple(share or 0 for share in per_axis(self._jitter, grid, self, "jitter"))
        opened = _Opened(Cutter(sample, grid, size_for(self._size, grid, self)), jitter, None, None, np.zeros(0))
        within = None if self._within is None else field_of(sample, self._within, "within", Volume)
        if within is not None:
            opened.within = MaskIndex(Mask(within), [None], runner)
            if not opened.within.totals[0]:
                raise UsageError(
                    f"{self!r}: the mask within={self._within!r} ({within._name}) is empty, so no patch can be centred "
                    "in it. Leave this sample out with .filter."
                )
        if self._foreground is not None:
            field = field_of(sample, self._foreground, "foreground", Volume | Annotations)
            if isinstance(field, Annotations):
                opened.foreground, opened.weights = self._centres(field, grid)
                if within is not None and (within._planar or not field._planar):
                    with workspace_for([mask := Mask(within)], runner, (1, 1, 1), 0) as work:
                        opened.weights *= [mask.contains([0, *voxel][-3:], work) for voxel in opened.foreground]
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

    def _centres(self, field: Annotations, grid: Volume) -> tuple[np.ndarray, np.ndarray]:
        seen = field._inside(grid._plan.shape[1:])
        if None in self._classes or not len(seen):
            return seen._centre_voxels(), np.ones(len(seen))
        if (labels := seen._labels()) is None:
            raise UsageError(
                f'{self!r}: classes= needs a "label" column on the {seen._kind}, which have {list(seen._columns)}.'
            )
        counts = collections.Counter(labels.tolist())
        return seen._centre_voxels(), np.array([self._classes.get(each, 0) / counts[each] for each in labels.tolist()])

    def _cut(
        self, opened: _Opened, numbers: np.ndarray, indices: list[int], draw: SeedKey, runner: Runner
    ) -> SampleBlock:
        rng, cutter = draw.streams(self._salt, indices), opened.cutter
        on_foreground = np.zeros(len(indices), bool)
        if self._foreground is not None:
            on_foreground = (rng.random() < self._share) & opened.weights.any()
        anywhere = rng.where(~on_foreground & (opened.within is None))
        corners = np.array([anywhere.integers(last + 1) for last in cutter.last_corner]).T
        if not anywhere.acts.all():
            masks = [index for index in (opened.foreground, opened.within) if isinstance(index, MaskIndex)]
            cell = largest_shape([(1, 1, 1), *[index.cell for index in masks]])
            with workspace_for([index.mask for index in masks], runner, cell, 8 * math.prod(cell)) as work:
                for is_on, chosen in (True, on_foreground), (False, ~on_foreground & (opened.within is not None)):
                    if drawn := rng.where(chosen).each(functools.partial(self._draw_corner, opened, is_on, work)):
                        corners[chosen] = drawn
        return cutter.cut(corners)

    def _draw_corner(
        self, opened: _Opened, on_foreground: bool, work: Workspace, rng: np.random.Generator
    ) -> list[int]:
        """Jitter, or shifting a patch to lie inside, can take its centre out of the mask. Then another is drawn."""
        cutter, is_jittered = opened.cutter, on_foreground and any(opened.jitter)
        for jitter in [opened.jitter] * _TRIES_WITHIN * is_jittered + [(0, 0, 0)] * _TRIES_WITHIN:
            corner = cutter.corner_around(self._draw_voxel(opened, on_foreground, rng, work), jitter, rng)
            centre = [start + n // 2 for start, n in zip(corner, cutter.size, strict=True)]
            if opened.within is None or opened.within.mask.contains(centre, work):
                break
        return corner

    @staticmethod
    def _draw_voxel(opened: _Opened, on_foreground: bool, rng: np.random.Generator, work: Workspace) -> list[Any]:
        """Z is None where a 2D field leaves it open."""
        source = opened.foreground if on_foreground else opened.within
        choice = 0
        if on_foreground and len(opened.weights) > 1:
            choice = int(rng.choice(len(opened.weights), p=opened.weights / opened.weights.sum()))
        assert source is not None
        if not isinstance(source, MaskIndex):
            return [None, *source[choice].tolist()][-3:]
        voxel = source.draw(choice, rng, work)
        return [None, *voxel[1:]] if source.mask.is_planar else voxel


def field_of(sample: Mapping[Any, Any], key: Any, argument: str, kind: Any) -> Any:
    """None for an optional field that the sample lacks."""
    if not isinstance(key, str | int) or key not in sample or not isinstance(sample[key], kind | None):
        suitable = [name for name, value in sample.items() if isinstance(value, kind)]
        raise UsageError(f"{argument}={key!r} must be the name of one of the fields {suitable}.")
    return sample[key]
