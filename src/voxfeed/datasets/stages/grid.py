"""Patches on a grid, all of them or those inside a mask."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.coverage import TileRuns, tiles_inside
from voxfeed.datasets.stages.expanding import CuttingStage
from voxfeed.datasets.stages.foreground import Mask
from voxfeed.datasets.stages.patches import Cutter, field_of
from voxfeed.errors import UsageError
from voxfeed.transforms.base import checked_size, is_number, per_axis, size_for
from voxfeed.util.tags import Tag, unless_default
from voxfeed.volume.volume import Volume


class _Tiling(NamedTuple):
    cutter: Cutter
    corners: Sequence[np.ndarray]  # along each axis
    kept: TileRuns

    @property
    def sample(self) -> dict[Any, Any]:
        return self.cutter.sample


class GridStage(CuttingStage):
    _tag = Tag("GridStage")

    def __init__(self, parent: Stage, size: Any, overlap: Any, within: Any, cover: float) -> None:
        self.parents = (parent,)
        self._size, self._overlap = checked_size(size, "grid"), np.array(overlap, object).tolist()
        self._within, self._cover = within, cover
        if not is_number(cover) or not 0 <= cover <= 1:
            raise UsageError(f"grid: cover={cover!r} must be a share of the tile from 0 to 1, as in cover=0.5.")
        if cover and within is None:
            raise UsageError(f'grid: cover= is the share inside a mask. Name it, as in within="mask", cover={cover}.')

    def __repr__(self) -> str:
        more = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"grid({self._size}, overlap={self._overlap}{more})"

    def _options(self) -> dict[str, Any]:
        return unless_default(within=(self._within, None), cover=(float(self._cover), 0.0))

    def _tiling(self, sample: Any, runner: Runner) -> _Tiling:
        grid = self._grid(sample)
        cutter = Cutter(sample, grid, size_for(self._size, grid, self))
        overlaps = per_axis(self._overlap, grid, self, "overlap")
        corners = [np.array(grid_corners(*a)) for a in zip(cutter.last_corner, cutter.size, overlaps, strict=True)]
        mask = None if self._within is None else field_of(sample, self._within, "within", Volume)
        if mask is None:
            return _Tiling(cutter, corners, TileRuns.of_all(math.prod(map(len, corners))))
        spans = [np.array([starts, starts + n], float) for starts, n in zip(corners, cutter.size, strict=True)]
        return _Tiling(cutter, corners, tiles_inside(Mask(mask), spans, self._cover, runner))

    def _counts(self) -> list[int]:
        return self._survey(lambda sample, runner: len(self._tiling(sample, runner).kept))

    def _open(self, sample: Any, item: int, runner: Runner) -> _Tiling:
        tiling = self._tiling(sample, runner)
        if len(tiling.kept) != self._count(item):
            what = "shape" if self._within is None else "shape or the mask"
            raise UsageError(f"{self!r}: the {what} of item {item} changes at random. Put such steps after .grid.")
        return tiling

    def _cut(
        self, opened: _Tiling, numbers: np.ndarray, indices: list[int], draw: SeedKey, runner: Runner
    ) -> SampleBlock:
        places = np.unravel_index(opened.kept[numbers], [len(axis) for axis in opened.corners])
        return opened.cutter.cut(np.array([axis[at] for axis, at in zip(opened.corners, places, strict=True)]).T)

    def parameters(self) -> Any:
        return {"_overlap": self._overlap, "_size": self._size, **self._options()}


def grid_corners(last: int, size: int, overlap: float | None) -> list[int]:
    """Corners from 0 to `last` along one axis. `overlap` is in voxels, or a share of the patch if below 1."""
    overlap = overlap or 0
    if not is_number(overlap) or overlap < 0 or (overlap >= 1 and overlap % 1) or (last and overlap >= size):
        raise UsageError(f"overlap={overlap!r} must be a share below 1, or fewer voxels than the patch's {size}.")
    step = max(1, size - int(overlap * size if overlap < 1 else overlap))
    return [*range(0, last, step), last]
