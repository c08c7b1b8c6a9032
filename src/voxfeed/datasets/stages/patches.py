"""Random patches."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Record, SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.classes import ClassWatch
from voxfeed.datasets.stages.cutter import Cutter, Cutting
from voxfeed.datasets.stages.expanding import CuttingStage, field_of
from voxfeed.datasets.stages.foreground import Mask, MaskIndex, workspace_for
from voxfeed.errors import UsageError
from voxfeed.transforms.base import is_number, per_axis
from voxfeed.util.windows import largest_shape
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.overlays import Overlay
from voxfeed.volume.plan.workspace import Workspace
from voxfeed.volume.volume import Volume

_TRIES_WITHIN = 64
# Corners keep to the voxels of fields that are up to so many times coarser. A thumbnail would leave too few corners.
_LONGEST_STEP, _LONGEST_STEP_OF_MASK = 16, 4


class _Region(NamedTuple):
    """A mask's voxels, as those of the field that patches are measured in."""

    voxels: MaskIndex
    overlay: Overlay

    def draw(self, label_number: int, rng: np.random.Generator, work: Workspace) -> list[Any]:
        voxel = self.overlay.lead_voxel_in(self.voxels.draw(label_number, rng, work), rng)
        return [None, *voxel[1:]] if self.voxels.mask.is_planar else voxel

    def contains(self, voxel: Sequence[int], work: Workspace) -> bool:
        return self.voxels.mask.contains(self.overlay.voxel_at(voxel), work)


@dataclass
class _Opened:
    cutter: Cutter
    jitter: tuple[float, ...]  # along each axis
    lattice: list[tuple[int, int]]  # the first corner and the step, along each axis
    within: _Region | None = None
    foreground: _Region | np.ndarray | None = None  # an array holds the voxels at the centres of annotations
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # of the labels, or of annotations

    @property
    def sample(self) -> dict[Any, Any]:
        return self.cutter.sample

    def corner_near(self, voxel: Sequence[Any], jitter: Sequence[float], rng: np.random.Generator) -> list[int]:
        """Of a patch with that voxel near its centre. Along an axis that is None it lies anywhere."""
        corner, cutter = [], self.cutter
        axes = zip(voxel, jitter, cutter.size, cutter.last_corner, cutter.overhang, self.lattice, strict=True)
        for at, share, n, last, overhang, (first, step) in axes:
            low, high = 0, (last + overhang * (at is not None) - first) // step
            if at is not None:
                offsets = n // 2 + round(share * ((n - 1) // 2)), n // 2 - round(share * (n // 2))
                low, high = [min(max((at - first) // step - offset // step, 0), high) for offset in offsets]
            corner.append(first + step * (low + int(rng.integers(high - low + 1)) if high > low else low))
        return corner


class PatchStage(CuttingStage):
    is_random = True
    draws = 1

    def __init__(
        self,
        parent: Stage,
        cutting: Cutting,
        per_volume: int | Callable[[Record], int],
        foreground: Any,
        foreground_share: float,
        classes: Mapping[Any, float] | Sequence[Any] | None,
        within: Any,
        jitter: Any,
        overhang: bool,
    ) -> None:
        self.parents, self._salt = (parent,), parent.draws_so_far()
        self._cutting, self._overhang = cutting, bool(overhang)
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
        return f"patches({self._cutting.size})"

    def _counts(self) -> np.ndarray:
        return self._given

    def _open(self, sample: Any, item: int, runner: Runner) -> _Opened:
        cutter = self._cutting.cutter(sample, self, self._overhang)
        grid, within = cutter.lead, None if self._within is None else field_of(sample, self._within, "within", Volume)
        jitter = tuple(share or 0 for share in per_axis(self._jitter, grid, self, "jitter"))
        steps = {key: _LONGEST_STEP_OF_MASK if key == self._foreground else _LONGEST_STEP for key in cutter.overlays}
        opened = _Opened(cutter, jitter, cutter.lattice({key: n for key, n in steps.items() if key != self._within}))
        if within is not None:
            overlay = cutter.mask(self._within, within)
            opened.within = _Region(MaskIndex(Mask(overlay.volume), [None], runner), overlay)
            if not opened.within.voxels.totals[0]:
                raise UsageError(
                    f"{self!r}: the mask within={self._within!r} ({within._name}) is empty, so no patch can be centred "
                    "in it. Leave this sample out with .filter."
                )
        if self._foreground is not None:
            field = field_of(sample, self._foreground, "foreground", Volume | Annotations)
            totals = []
            if isinstance(field, Annotations):
                opened.foreground, opened.weights = self._centres(field, grid)
                if opened.within and within is not None and (within._planar or not field._planar):
                    with workspace_for([opened.within.voxels.mask], runner, (1, 1, 1), 0) as work:
                        opened.weights *= [opened.within.contains([0, *at][-3:], work) for at in opened.foreground]
            elif field is not None:
                if any(isinstance(label, str) for label in self._classes):
                    raise UsageError(
                        f"{self!r}: the labels of {self._foreground!r} are numbers, but classes= names "
                        f"{list(self._classes)}. Write them without quotes, as in {{1: 1, 3: 4}}."
                    )
                opened.foreground = self._labelled(cutter.mask(self._foreground, field), opened.within, runner)
                totals = opened.foreground.voxels.totals
                opened.weights = np.array(list(self._classes.values())) * np.sign(totals)
            self._watch.see(item, field, totals)
        return opened

    def _labelled(self, overlay: Overlay, within: _Region | None, runner: Runner) -> _Region:
        mask = Mask(overlay.volume, within.overlay.onto(overlay) if within else None)
        if within and overlay.volume._planar:  # Z is that of the other mask
            scale, start = within.overlay.scale[0], within.overlay.start[0]
            overlay = overlay._replace(scale=(scale, *overlay.scale[1:]), start=(start, *overlay.start[1:]))
        return _Region(MaskIndex(mask, list(self._classes), runner), overlay)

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
        axes = zip(opened.lattice, cutter.last_corner, strict=True)
        corners = np.array([at + step * anywhere.integers((last - at) // step + 1) for (at, step), last in axes]).T
        if not anywhere.acts.all():
            masks = [region.voxels for region in (opened.foreground, opened.within) if isinstance(region, _Region)]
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
            corner = opened.corner_near(self._draw_voxel(opened, on_foreground, rng, work), jitter, rng)
            centre = [start + n // 2 for start, n in zip(corner, cutter.size, strict=True)]
            if opened.within is None or opened.within.contains(centre, work):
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
        if isinstance(source, _Region):
            return source.draw(choice, rng, work)
        return [None, *source[choice].tolist()][-3:]
