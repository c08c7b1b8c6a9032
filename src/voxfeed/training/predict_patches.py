"""Which patches a prediction reads, as a Dataset for the loader."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages.cutter import Cutter
from voxfeed.datasets.stages.expanding import ExpandingStage
from voxfeed.datasets.stages.grid import grid_corners
from voxfeed.datasets.stages.slices import slice_of
from voxfeed.errors import UsageError
from voxfeed.transforms.base import checked_size, per_axis, size_for
from voxfeed.util.windows import Shape
from voxfeed.volume.volume import Volume


@dataclass(frozen=True)
class Sweep:
    """A grid of patches, numbered in C order. Its three axes are the volume's `axes`, so a sliced one comes first."""

    axes: tuple[int, ...]
    space: Shape
    size: Shape
    corners: tuple[list[int], ...]
    is_sliced: bool
    context: int

    @classmethod
    def over(cls, volume: Volume, patch_size: Any, overlap: Any, axis: int | None, context: int) -> "Sweep":
        if not isinstance(context, int | np.integer) or context < 0:
            raise UsageError(f"predict: context={context!r} must be an int from 0 up.")
        if volume._planar and (context or axis):
            raise UsageError(f"predict: {volume._name} is one 2D image, so it has no slices for axis= or context=.")
        size = checked_size(patch_size, "predict")
        is_sliced = volume._planar or axis is not None
        if not is_sliced and (context or (isinstance(size, tuple) and len(size) == 2)):
            raise UsageError(
                f'predict: {volume._name} is 3D, of shape {volume.shape}. For a 2D model add axis="z", which runs it '
                "slice by slice. For a 3D one give patch_size=(z, y, x) and no context. If it is a batch of 2D "
                "images, predict each on its own."
            )
        first = axis or 0
        grid = slice_of(volume, first, 0) if is_sliced else volume
        size = size_for(size, grid, "predict")
        axes = (first, *(other for other in range(3) if other != first))
        space = tuple(volume._plan.shape[1 + a] for a in axes)
        overlaps = per_axis(overlap, grid, "predict", "overlap")
        corners = tuple(grid_corners(max(n - m, 0), m, o) for n, m, o in zip(space, size, overlaps, strict=True))
        return cls(axes, space, size, corners, is_sliced, int(context))

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.corners))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def place(self, number: int) -> tuple[int, ...]:
        """Which corner along each axis."""
        rest, x = divmod(number, len(self.corners[2]))
        return (*divmod(rest, len(self.corners[1])), x)

    def as_zyx(self, along: Sequence[Any]) -> tuple[Any, ...]:
        """Something that is given for each of the sweep's axes, in the order of the volume's."""
        return tuple(along[self.axes.index(axis)] for axis in range(3))

    def aligned(self, steps: Sequence[float]) -> "Sweep":
        """With each corner on the edge of a voxel of the output, which are `steps` wide. The last may overhang."""
        aligned = []
        for corners, size, step in zip(self.corners, self.size, steps, strict=True):
            width = math.ceil(step)
            if any(corner % width for corner in corners):
                stride, last = corners[1] if len(corners) > 2 else size, -(-corners[-1] // width) * width
                corners = [*range(0, last, max(width, stride - stride % width)), last]
            aligned.append(corners)
        return replace(self, corners=tuple(aligned))

    def patches(self, fields: Mapping[str, Volume], numbers: np.ndarray) -> Dataset:
        """Those patches of the fields. The first field sets the grid."""
        return Dataset._of(_SweepStage(self, fields, numbers))


class _SweepStage(ExpandingStage):
    def __init__(self, sweep: Sweep, fields: Mapping[str, Volume], numbers: np.ndarray) -> None:
        self.parents, self._sweep, self._numbers = (Dataset([dict(fields)])._stage,), sweep, numbers

    def __repr__(self) -> str:
        return "predict"

    def _counts(self) -> list[int]:
        return [len(self._numbers)]

    def _open(self, sample: Any, item: int, runner: Runner) -> Any:
        return sample

    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        sweep = self._sweep
        corner = [axis[at] for axis, at in zip(sweep.corners, sweep.place(int(self._numbers[number])), strict=True)]
        if sweep.is_sliced:
            opened = {key: self._slice(key, volume, corner[0]) for key, volume in opened.items()}
        grid = next(iter(opened.values()))
        size, corner = ((1, *sweep.size[1:]), [0, *corner[1:]]) if grid._planar else (sweep.size, corner)
        padded = Cutter(opened, grid, tuple(map(operator.add, corner, size)))  # for a patch that overhangs
        return Cutter(padded.sample, padded.grid, size).cut([corner]).sample

    def _slice(self, key: str, volume: Volume, position: int) -> Volume:
        if volume._planar:
            return volume
        return slice_of(volume, self._sweep.axes[0], position, self._sweep.context if key == "image" else 0)
