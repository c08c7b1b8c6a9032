"""A smooth random deformation."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from voxfeed.kernels.rows import WAVE_COUNT
from voxfeed.transforms.affine import spacings
from voxfeed.transforms.base import RandomTransform, is_number, moving_axes
from voxfeed.transforms.geometry import Geometry
from voxfeed.util.tags import Tag
from voxfeed.volume.displacement import DisplacementField
from voxfeed.volume.moves import Move
from voxfeed.volume.volume import Volume

_DEFAULT_WAVELENGTH = 48  # voxels
_DEFAULT_MAGNITUDE = 1 / 24  # wavelengths


@dataclass(frozen=True, repr=False)
class RandomElastic(Geometry, RandomTransform):
    """Displaces voxels smoothly along `axes`, by a sum of waves. Both lengths are in the units of the spacing.

    magnitude: the root mean square of the displacement along each axis, which never exceeds 4 times that; a number
    or a range. By default a 24th of the wavelength. From about a 12th, the image may fold over itself.
    wavelength: of the shortest waves; the longest are twice that. By default 48 voxels of the finest axis.
    """

    magnitude: Any = None
    wavelength: float | None = None
    axes: Any = "zyx"
    _interpolates: ClassVar[bool] = True
    _tag = Tag(
        "RandomElastic",
        "keys",
        "p",
        "fill",
        "label_fill",
        "magnitude",
        "wavelength",
        "axes",
        _numbers=lambda step: step._axis_numbers(step.axes),
    )

    def _check(self) -> None:
        if self.magnitude is not None:
            self._amounts("magnitude")
        if self.wavelength is not None and not (is_number(self.wavelength) and self.wavelength > 0):
            self._refuse("wavelength must be a number above 0")
        object.__setattr__(self, "_numbers", self._axis_numbers(self.axes))

    @property
    def _tilts(self) -> bool:
        axes = vars(self)["_numbers"]
        return 0 in axes and len(axes) > 1

    def _move(self, grid: Volume, rng: Any) -> Move | None:
        moving = moving_axes(vars(self)["_numbers"], grid)
        has_lengths = self.magnitude is not None or self.wavelength is not None
        grid._geometry.require(self, grid._name, None if has_lengths else moving)
        if not (rng := rng.chance(self.p)) or not any(moving):
            return None
        spacing = spacings(grid, rng.count)[:, None]
        wavelength = self.wavelength or _DEFAULT_WAVELENGTH * spacing[..., moving].min(axis=2, keepdims=True)
        magnitude = _DEFAULT_MAGNITUDE * wavelength
        if self.magnitude is not None:
            magnitude = rng.uniform(*self._amounts("magnitude"), 1, 1)
        directions = np.ones((rng.count, WAVE_COUNT, 3))
        directions[rng.acts > 0] = rng.each(lambda own: own.normal(size=(WAVE_COUNT, 3)))
        directions *= moving
        lengths = wavelength * rng.uniform(1, 2, WAVE_COUNT, 1) * np.linalg.norm(directions, axis=2, keepdims=True)
        amplitudes = np.exp(2j * math.pi * rng.random(WAVE_COUNT, 3)) * moving * magnitude * math.sqrt(2 / WAVE_COUNT)
        bend = DisplacementField(2 * math.pi * directions / lengths * spacing, amplitudes / spacing)
        return Move(np.tile(np.eye(4), (rng.count, 1, 1)), grid._plan.shape[1:], bend=bend, acts=rng.acts)
