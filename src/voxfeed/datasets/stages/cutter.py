"""Cutting windows of one extent from all fields of a sample, each on its own grid."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.stage import SampleBlock, Stage
from voxfeed.datasets.stages.expanding import field_of, volumes_of
from voxfeed.errors import UsageError
from voxfeed.transforms.base import checked_size, size_for
from voxfeed.transforms.fills import checked_fills, fills_for
from voxfeed.util.tags import unless_default
from voxfeed.util.warning import once_among
from voxfeed.util.windows import Shape
from voxfeed.volume.grids import common_grid
from voxfeed.volume.moves import shift
from voxfeed.volume.overlays import ROUNDING, Overlay
from voxfeed.volume.ties import tied
from voxfeed.volume.volume import Volume

_MOST_DRIFT = 0.1  # of a voxel, over the volume, for a ratio of voxel sizes to count as a simple one


class Cutter:
    """Cuts patches of one size from one sample, which is padded at the end where it is smaller.

    `size` and corners count the voxels of `grid`. `overlays` has the fields that lie on other grids.
    With `overhang`, a corner may pass `last_corner` by as much as `self.overhang`, so that any voxel can be a centre.
    """

    def __init__(
        self,
        sample: Mapping[Any, Any],
        grid: Volume,
        size: Shape,
        fills: Mapping[Any, Any] | None = None,
        overlays: Mapping[Any, Overlay] | None = None,
        overhang: bool = False,
    ) -> None:
        self.sample, self.grid, self.size = dict(sample), grid, size
        self.lead, self.overlays, self._fills = grid, dict(overlays or {}), fills or {}
        self.last_corner = [max(n - m, 0) for n, m in zip(grid._plan.shape[1:], size, strict=True)]
        self.overhang = [(n - 1) // 2 * overhang for n in size]
        self._padded = tuple(map(sum, zip(self.last_corner, size, self.overhang, strict=True)))
        on_grid = {key: value for key, value in sample.items() if key not in self.overlays}
        if self._padded == grid._plan.shape[1:]:  # a fill decides the dtype, also where nothing is padded
            on_grid = {key: value for key, value in on_grid.items() if self._has_number_fill(key)}
        if on_grid:
            pad = shift((0, 0, 0), self._padded, "wall")
            self.sample |= pad.fields(on_grid, grid, fills)
            self.grid = grid if self._padded == grid._plan.shape[1:] else pad.volume(grid)
        self._apart = {key: self._covering(key, overlay) for key, overlay in self.overlays.items()}
        if self._apart:
            self.sample |= {k: tied(v, "", True) for k, v in self.sample.items() if isinstance(v, Volume)}

    def _has_number_fill(self, key: Any) -> bool:
        return self._fills.get(key, 0) not in (0, "edge", "reflect")

    def _covering(self, key: Any, overlay: Overlay) -> tuple[Overlay, Shape]:
        """Padded where it ends before the lead does, and the size of its patches."""
        own = overlay.volume._plan.shape[1:]
        size = [max(1, _rounded(n * scale)) for n, scale in zip(self.size, overlay.scale, strict=True)]
        starts = [min(0, _rounded(start)) for start in overlay.start]
        ends = [_rounded(a + scale * n) for n, scale, a in zip(self._padded, overlay.scale, overlay.start, strict=True)]
        stops = [max(n, end, start + m) for n, end, start, m in zip(own, ends, starts, size, strict=True)]
        if overlay.volume._planar:
            size[0] = stops[0] = 1
        if any(starts) or tuple(stops) != own or self._has_number_fill(key):
            overlay = overlay.framed(starts, stops, self._fills.get(key, 0))
        return overlay._replace(volume=tied(overlay.volume, "", False)), tuple(size)

    def mask(self, key: Any, volume: Volume) -> Overlay:
        """The part of a field that lies over the lead, unpadded."""
        return self.overlays[key].over(self.lead) if key in self.overlays else Overlay(volume)

    def lattice(self, longest: Mapping[Any, int]) -> list[tuple[int, int]]:
        """For each axis, the first of the corners at which these fields' voxels begin too, and the step to the next.

        `longest` has the largest step that each field may ask for.
        """
        if not longest:
            return [(0, 1)] * 3
        lattice = []
        for axis, (n, length) in enumerate(zip(self.size, self._padded, strict=True)):
            step, fitting = 1, list[Overlay]()
            for key, most in longest.items():
                scale = self.overlays[key].scale[axis]
                steps = (q for q in range(1, most + 1) if n % q == 0 and _off(q * scale) * length / q < _MOST_DRIFT)
                if own := next(steps, 0):
                    step, fitting = math.lcm(step, own), [*fitting, self.overlays[key]]
            firsts = np.arange(min(step, self.last_corner[axis] + 1))
            errors = sum([_off(overlay.edges(axis, firsts)).round(3) for overlay in fitting], np.zeros(len(firsts)))
            lattice.append((int(errors.argmin()), step))
        return lattice

    def cut(self, corners: Any) -> SampleBlock:
        """A patch at each (z, y, x)."""
        corners = np.array(corners, np.int64)
        patches = shift(corners, self.size, "view").fields(self.sample | dict.fromkeys(self._apart), self.grid)
        for key, ((volume, scale, start), size) in self._apart.items():
            centres = start + (corners + np.divide(self.size, 2)) * scale
            starts = np.floor(centres - np.divide(size, 2) + 0.5 + ROUNDING)
            starts = np.minimum(np.maximum(starts, 0), np.subtract(volume._plan.shape[1:], size))
            patches[key] = shift(starts, size, "view").volume(volume)
        return SampleBlock.of(patches, corner=corners[:, int(self.grid._planar) :])


class Cutting:
    """The arguments that patches and grids share."""

    def __init__(self, size: Any, on: Any, fill: Any, label_fill: Any, name: str) -> None:
        self.size, self.on = checked_size(size, name), on
        self._fill, self._label_fill = checked_fills(fill, label_fill, name)

    def options(self) -> dict[str, Any]:
        return unless_default(on=(self.on, None), fill=(self._fill, 0), label_fill=(self._label_fill, None))

    def cutter(self, sample: Any, step: Stage, overhang: bool = False) -> Cutter:
        volumes = volumes_of(sample, step)
        with once_among(step.warned):
            grid, overlays = self._laid_out(sample, volumes, step)
        fills = fills_for(sample, self._fill, self._label_fill, step)
        return Cutter(sample, grid, size_for(self.size, grid, step), fills, overlays, overhang)

    def _laid_out(self, sample: Any, volumes: dict[Any, Volume], step: object) -> tuple[Volume, dict[Any, Overlay]]:
        if self.on is None:
            try:
                return common_grid(volumes, step), {}
            except UsageError as error:
                if len({volume.shape[-2:] for volume in volumes.values()}) == 1:
                    raise
                raise UsageError(
                    f"{error} If they show one region at different resolutions, on={next(iter(volumes))!r} measures "
                    "the patch in that field, and cuts each on its own grid."
                ) from None
        if (lead := field_of(sample, self.on, "on", Volume)) is None:
            raise UsageError(f"{step}: this sample lacks on={self.on!r}. Name a field that all have: {list(volumes)}.")
        overlays = {key: Overlay.of(volume, lead, volumes.values(), step) for key, volume in volumes.items()}
        return lead, {key: overlay for key, overlay in overlays.items() if not _coincides(overlay, volumes[key], lead)}


def _coincides(overlay: Overlay, volume: Volume, lead: Volume) -> bool:
    return overlay == Overlay(volume) and volume.shape[1:] == lead.shape[1 - volume.ndim :]


def _rounded(value: float) -> int:
    return math.floor(value + 0.5 + ROUNDING)


def _off(values: Any) -> Any:
    """How far from a whole number."""
    return np.abs(values - np.round(values))
