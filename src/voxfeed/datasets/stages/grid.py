"""Patches on a grid, all of them or those inside a mask."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.coverage import TileRuns, tiles_inside
from voxfeed.datasets.stages.cutter import Cutter, Cutting
from voxfeed.datasets.stages.expanding import CuttingStage, field_of
from voxfeed.datasets.stages.foreground import Mask
from voxfeed.errors import UsageError
from voxfeed.transforms.base import is_number, per_axis
from voxfeed.util.tags import Tag, unless_default
from voxfeed.util.warning import once_among, warn_once
from voxfeed.volume.overlays import ROUNDING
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

    def __init__(self, parent: Stage, cutting: Cutting, overlap: Any, within: Any, cover: float) -> None:
        self.parents = (parent,)
        self._cutting, self._overlap = cutting, np.array(overlap, object).tolist()
        self._within, self._cover = within, cover
        if not is_number(cover) or not 0 <= cover <= 1:
            raise UsageError(f"grid: cover={cover!r} must be a share of the tile from 0 to 1, as in cover=0.5.")
        if cover and within is None:
            raise UsageError(f'grid: cover= is the share inside a mask. Name it, as in within="mask", cover={cover}.')

    def __repr__(self) -> str:
        more = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"grid({self._cutting.size}, overlap={self._overlap}{more})"

    def _options(self) -> dict[str, Any]:
        return self._cutting.options() | unless_default(within=(self._within, None), cover=(float(self._cover), 0.0))

    def _tiling(self, sample: Any, runner: Runner) -> _Tiling:
        cutter = self._cutting.cutter(sample, self)
        overlaps = per_axis(self._overlap, cutter.lead, self, "overlap")
        corners = [np.array(grid_corners(*a)) for a in zip(cutter.last_corner, cutter.size, overlaps, strict=True)]
        with once_among(self.warned):
            self._warn_of_split_voxels(cutter, corners)
        mask = None if self._within is None else field_of(sample, self._within, "within", Volume)
        if mask is None:
            return _Tiling(cutter, corners, TileRuns.of_all(math.prod(map(len, corners))))
        overlay = cutter.mask(self._within, mask)
        spans = [overlay.edges(axis, [corners[axis], corners[axis] + cutter.size[axis]]) for axis in range(3)]
        return _Tiling(cutter, corners, tiles_inside(Mask(overlay.volume), spans, self._cover, runner))

    def _warn_of_split_voxels(self, cutter: Cutter, corners: Sequence[np.ndarray]) -> None:
        """Only where a better grid is at hand: the field's voxels are whole multiples, and it is no mask."""
        for key, overlay in cutter.overlays.items():
            for axis in range(3) if key != self._within and not overlay.volume._label_map else ():
                ratio, ends = 1 / overlay.scale[axis], np.append(corners[axis], cutter.size[axis])
                if abs(ratio - round(ratio)) < ROUNDING < round(ratio) and (ends % round(ratio)).any():
                    warn_once(
                        "split voxels",
                        f"{self!r}: some tiles begin or end inside the voxels of {key!r}, so it is cut up to half a "
                        f"voxel off. With on={key!r}, and the size in its voxels, all fields match exactly.",
                    )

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
        return {"_overlap": self._overlap, "_size": self._cutting.size, **self._options()}


def grid_corners(last: int, size: int, overlap: float | None) -> list[int]:
    """Corners from 0 to `last` along one axis. `overlap` is in voxels, or a share of the patch if below 1."""
    overlap = overlap or 0
    if not is_number(overlap) or overlap < 0 or (overlap >= 1 and overlap % 1) or (last and overlap >= size):
        raise UsageError(f"overlap={overlap!r} must be a share below 1, or fewer voxels than the patch's {size}.")
    step = max(1, size - int(overlap * size if overlap < 1 else overlap))
    return [*range(0, last, step), last]
