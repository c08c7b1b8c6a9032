"""A random rotation, zoom, shift and shear."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from voxfeed.transforms.base import RandomTransform, by_name, moving_axes
from voxfeed.transforms.geometry import Geometry
from voxfeed.util.tags import Tag
from voxfeed.volume.moves import Move
from voxfeed.volume.volume import Volume

_PLANES = ((1, 2), (0, 2), (0, 1))  # about Z, Y and X
_ANGLES = ("degrees", "shear")
_SPARED = np.array([1, 0, 0, 0, 0, 0, 0])  # the factor, angles and shifts that change nothing


@dataclass(frozen=True, repr=False)
class RandomAffine(Geometry, RandomTransform):
    """Rotates, zooms, shifts and shears about the centre, in physical space, along `axes`.

    degrees: 15 is -15 to 15 in each plane of `axes`. scale: 0.1 is one factor from 0.9 to 1.1.
    translate: 5 is -5 to 5 along each axis, in the units of the spacing. shear: in degrees, in each plane.
    Each also takes a pair (low, high), or a dict of either by axis: `degrees={"z": 180, "y": 5}` turns about those
    two, and `scale={"y": 0.1, "x": 0.1}` draws a factor for each.
    """

    degrees: Any = 0
    scale: Any = 0
    translate: Any = 0
    axes: Any = "zyx"
    shear: Any = field(default=0, kw_only=True)
    _interpolates: ClassVar[bool] = True
    _tag = Tag(
        "RandomAffine", "keys", "p", "fill", "label_fill", "degrees", "scale", "translate", "axes", _parsed="_parsed"
    )

    def _check(self) -> None:
        axes = self._axis_numbers(self.axes)
        object.__setattr__(self, "_parsed", (*map(self._ranges, ("degrees", "scale", "translate")), axes))
        self._check_axes([axis in axes for axis in range(3)], f"axes={self.axes!r} leaves out")
        if np.abs(self._limits["shear"]).max() >= 90:
            self._refuse("shear is an angle in degrees, below 90, as in shear=10")
        for name in _ANGLES:
            if self._limits[name].any() and len(axes) == 1:
                self._warn(
                    f'one axis has no plane to rotate in, so {name} does nothing. To turn about Z, use axes="yx"'
                )

    def _ranges(self, name: str) -> tuple[Any, ...]:
        """(low, high), or that for each axis if the parameter is a dict."""
        parse, named = self._factors if name == "scale" else self._range, by_name(getattr(self, name))
        if named is None:
            return parse(name)
        if not set(named) <= set("zyx"):
            self._refuse(f'{name} takes a dict by the letters "z", "y" and "x", as in {name}={{"z": 0.1, "x": 0.2}}')
        return tuple([parse(name, value=named.get(letter, 0)) for letter in "zyx"])

    @cached_property
    def _limits(self) -> dict[str, np.ndarray]:
        """Of each parameter, the lows and then the highs for Z, Y and X."""
        names = (*_ANGLES, "scale", "translate")
        return {name: np.broadcast_to(np.array(self._ranges(name), float), (3, 2)).T for name in names}

    def _check_axes(self, moving: list[bool], cause: str) -> None:
        """What a dict asks for by name must not be silently left out."""
        for name, limits in self._limits.items():
            for letter in by_name(getattr(self, name)) or ():
                axis = "zyx".index(letter)
                needed = _PLANES[axis] if name in _ANGLES else (axis,)
                if (limits[:, axis] != (name == "scale")).any() and (lacking := [a for a in needed if not moving[a]]):
                    self._refuse(
                        f"{name}[{letter!r}] moves voxels along {'ZYX'[lacking[0]]}, which {cause}. A dict of angles "
                        'names the axes to turn about, so degrees={"z": 15} turns the plane of Y and X'
                    )

    @property
    def _tilts(self) -> bool:
        axes = vars(self)["_parsed"][3]
        return 0 in axes and any(self._limits[name][:, 3 - axis].any() for name in _ANGLES for axis in axes if axis)

    def _move(self, grid: Volume, rng: Any) -> Move | None:
        limits, has_scales = self._limits, by_name(self.scale) is not None
        if grid._planar and tuple in map(type, (self.degrees, self.scale, self.translate, self.shear)):
            self._check_axes([False, True, True], f"the 2D image {grid._name} lacks")
        moving = np.array(moving_axes(vars(self)["_parsed"][3], grid))
        if grid._geometry.lost:
            turning = moving * any(limits[name].any() for name in _ANGLES)
            grid._geometry.require(self, grid._name, None if limits["translate"].any() else turning.tolist())
        if not (rng := rng.chance(self.p)):
            return None
        acts = rng.acts[:, None]
        lows, highs = np.concatenate([limits["scale"][:, :1], limits["degrees"], limits["translate"]], axis=1)
        drawn = np.where(acts, rng.uniform(lows, highs, 7), _SPARED)
        factors = np.where(acts, rng.uniform(*limits["scale"], 3), 1) if has_scales else drawn[:, :1]
        backward = np.eye(3) * np.where(moving, 1 / factors, 1)[:, None]
        planes = [(plane, a, b) for plane, (a, b) in enumerate(_PLANES) if moving[a] and moving[b]]
        if self.shear != 0:
            slopes = np.tan(np.radians(rng.uniform(*limits["shear"], 3) * acts))[..., None]
            for plane, a, b in planes:
                backward[..., a] -= backward[..., b] * slopes[:, plane]
        angles = np.radians(drawn[:, 1:4, None])
        cosines, sines = np.cos(angles), np.sin(angles)
        for plane, a, b in planes:
            first, second, cos, sin = backward[..., a], backward[..., b], cosines[:, plane], sines[:, plane]
            backward[..., a], backward[..., b] = first * cos - second * sin, first * sin + second * cos
        spacing, centre = spacings(grid, rng.count), np.subtract(grid._plan.shape[1:], 1) / 2
        matrices = np.zeros((rng.count, 4, 4))
        matrices[:, :3, :3] = linear = backward * spacing[:, None] / spacing[..., None]
        moved = linear * (centre + drawn[:, 4:] * moving / spacing)[:, None]
        matrices[:, :3, 3], matrices[:, 3, 3] = centre - (moved[..., 0] + moved[..., 1] + moved[..., 2]), 1
        return Move(matrices, grid._plan.shape[1:], acts=rng.acts)


def spacings(grid: Volume, count: int) -> np.ndarray:
    """The (z, y, x) spacing of each patch of a block."""
    spacing = np.empty((count, 3))
    spacing[:, 0], spacing[:, 1], spacing[:, 2] = grid._spacing
    return spacing
