"""2D samples from volumes."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.expanding import CuttingStage, field_of, volumes_of
from voxfeed.datasets.stages.foreground import Mask
from voxfeed.errors import UsageError
from voxfeed.formats.channel_meta import without_channel_meta
from voxfeed.util.tags import Tag
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.grids import common_grid
from voxfeed.volume.moves import shift
from voxfeed.volume.plan.steps import picked
from voxfeed.volume.volume import Volume


def slice_of(volume: Volume, axis: int, position: Any, context: int = 0) -> Volume:
    """One slice as a 2D image, with `context` neighbours to each side in C. Past an end, the last slice repeats.

    An array of positions gives a block of slices.
    """
    channels, *space = volume._plan.shape
    axes = (axis, *[other for other in range(3) if other != axis])
    size = tuple([space[other] for other in axes])
    around = np.clip(np.add.outer(np.ravel(position), np.arange(-context, context + 1)), 0, size[0] - 1)
    middle = shift(around[:, context, None] * (1, 0, 0), (1, *size[1:]), "wall", axes=axes).volume(volume)
    plan = middle._plan
    if context:
        turned = shift((0, 0, 0), size, "wall", axes=axes).volume(volume)._plan
        plan = picked(turned, list(range(channels)) * (2 * context + 1), around.repeat(channels, axis=1))
    meta = without_channel_meta(volume._meta) if context else volume._meta
    return middle._but(plan=plan, planar=True, meta=meta)


def _annotations_in(annotations: Annotations, grid: Volume, axis: int, position: int) -> Annotations:
    """Those that reach into one slice, in 2D."""
    axes = (axis, *[other for other in range(3) if other != axis])
    size = (1, *[grid.shape[1 + other] for other in axes[1:]])
    return shift((position, 0, 0), size, "wall", axes=axes).annotations(annotations, grid)._flattened()


class _Opened(NamedTuple):
    sample: Any
    grid: Volume
    positions: Sequence[int]


class SliceStage(CuttingStage):
    _tag = Tag("SliceStage")

    def __init__(self, parent: Stage, axis: str, context: int, foreground: Any) -> None:
        if axis not in ("z", "y", "x"):
            raise UsageError(f'slices: axis={axis!r} must be "z", "y", "x" or "t".')
        if not isinstance(context, numbers.Integral) or context < 0:
            raise UsageError(f"slices: context={context!r} must be an int from 0 up.")
        self.parents = (parent,)
        self._axis: int = "zyx".index(axis)
        self._context: int = int(context)
        self._foreground: Any = foreground

    def __repr__(self) -> str:
        return f"slices({'zyx'[self._axis]!r}, context={self._context}, foreground={self._foreground!r})"

    def _positions(self, sample: Any, runner: Runner) -> Sequence[int]:
        grid = common_grid(volumes_of(sample, self), self)
        flat = [k for k, v in sample.items() if isinstance(v, Volume | Annotations) and v._planar]
        if grid._planar or (flat and self._axis):
            raise UsageError(f'{self!r} cannot cut the 2D fields {flat}. Beside a 3D field they go with axis="z".')
        if self._foreground is not None:
            mask = field_of(sample, self._foreground, "foreground", Volume | Annotations)
            if mask is None:
                return []
            if isinstance(mask, Annotations) and not mask._planar:
                return mask._inside(grid.shape[1:])._slices_with_any(self._axis)
            if not mask._planar:
                return Mask(mask).slices_with_any(self._axis, runner)
            raise UsageError(f"{self!r}: foreground={self._foreground!r} is 2D, so it cannot tell slices apart.")
        return range(grid.shape[1 + self._axis])

    def _counts(self) -> list[int]:
        return self._survey(lambda sample, runner: len(self._positions(sample, runner)))

    def _open(self, sample: Any, item: int, runner: Runner) -> _Opened:
        positions = self._positions(sample, runner)
        if len(positions) != self._count(item):
            raise UsageError(f"{self!r}: the slices of item {item} change at random. Put such steps after .slices.")
        return _Opened(sample, common_grid(volumes_of(sample, self), self), positions)

    def _cut(
        self, opened: _Opened, numbers: np.ndarray, indices: list[int], draw: SeedKey, runner: Runner
    ) -> SampleBlock:
        positions = [int(opened.positions[number]) for number in numbers.tolist()]
        cut: dict[Any, Any] = {
            key: slice_of(value, self._axis, positions, 0 if value._label_map or value._target else self._context)
            for key, value in opened.sample.items()
            if isinstance(value, Volume) and not value._planar
        }
        for key, value in opened.sample.items():
            if isinstance(value, Annotations) and value._axes == 3:
                cut[key] = _annotations_in(value, opened.grid, self._axis, positions[0])
        return SampleBlock.of({**opened.sample, **cut}, slice=positions)

    def parameters(self) -> Any:
        return {"_axis": self._axis, "_context": self._context, "_foreground": self._foreground}
