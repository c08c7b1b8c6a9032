"""Transforms that move images, label maps, boxes and points together."""

import abc
import functools
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from voxfeed.formats.array import is_tensor
from voxfeed.transforms.base import (
    Fields,
    RandomTransform,
    Transform,
    as_float32,
    checked_size,
    per_axis,
    size_for,
)
from voxfeed.transforms.fills import checked_fills, fills_for
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape
from voxfeed.volume.moves import Move, shift
from voxfeed.volume.ties import followed, leading_grid, tied
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class Geometry(Transform):
    """`fill` lies outside images: a number, "edge", "reflect", or a dict of those by field.

    Outside label maps lies `label_fill`. By default that is `fill`, but 0 where that is an image's number.
    """

    fill: Any = field(default=0, kw_only=True)
    label_fill: float | str | None = field(default=None, kw_only=True)
    _interpolates: ClassVar[bool] = False  # if so, images that `p` spares become float32 like the others
    _keeps_ratio: ClassVar[bool] = True  # of the sizes of fields that are tied

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_fills(self.fill, self.label_fill, self)

    @abc.abstractmethod
    def _move(self, grid: Volume, rng: Any) -> Move | None:
        """The move for volumes on this grid, or None to leave them."""

    def _takes_blocks(self, sample: Fields) -> bool:
        return self.keys is None or all(key in self.keys for key, value in sample.items() if isinstance(value, Volume))

    @property
    def _tilts(self) -> bool:
        """Whether it can mix Z with Y or X."""
        return False

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        volumes = {key: value for key, value in chosen.items() if isinstance(value, Volume)}
        if not volumes:
            self._refuse("points and boxes move with their image, so keys= must name it too")
        grid = leading_grid(volumes, self)
        flat = [key for key in chosen if chosen[key]._planar]
        if flat and not grid._planar and self._tilts:
            self._refuse(f'it would tilt the plane that the 2D fields {flat} lie in. Use axes="yx"')
        if self.keys is None:
            self._warn_of_arrays(sample, grid)
        fills = fills_for(volumes, self.fill, self.label_fill, self, sample)
        move = self._move(grid, rng)
        if move is None:
            return as_float32(chosen, targets=True) if self._interpolates else {}
        return self._moved(chosen, grid, move, fills)

    def _warn_of_arrays(self, sample: Fields, grid: Volume) -> None:
        """A mask left as a plain array would no longer line up. A 4 x 4 array is more likely an affine."""
        for key, value in sample.items():
            if (isinstance(value, np.ndarray) or is_tensor(value)) and value.shape[-2:] == grid.shape[-2:] != (4, 4):
                self._warn(
                    f"the field {key!r} has the size of the image but is a plain array, so it does not move. Name it "
                    "in volumes= or label_maps=, or leave it out with keys="
                )

    def _moved(self, chosen: Fields, grid: Volume, move: Move, fills: Fields) -> Fields:
        moved: Fields = {key: move.annotations(value, grid) for key, value in chosen.items() if key not in fills}
        for key, fill in fills.items():
            moved[key] = followed(move, grid, chosen[key], self._keeps_ratio).volume(chosen[key], fill, self._step)
            if (tie := chosen[key]._geometry.tie) and not move.resize:  # it parts from the fields that stay
                moved[key] = tied(moved[key], tie.group + repr(list(fills)), tie.leads)
        return moved


def _space(grid: Volume) -> tuple[int, ...]:
    return grid._plan.shape[1:]


@dataclass(frozen=True, repr=False)
class Crop(Geometry):
    """Keeps `(start, stop)` of each axis given; None and negative ends mean what they do in a slice.

    A crop is a wall: later steps see fill beyond it, so it is the way to hold out a region.
    """

    z: Any = None
    y: Any = None
    x: Any = None
    _tag = Tag("Crop", "keys", "fill", "label_fill", "z", "y", "x")

    def _check(self) -> None:
        for span in (self.z, self.y, self.x):
            pair = isinstance(span, tuple) and len(span) == 2 and all(isinstance(end, int | None) for end in span)
            if span is not None and not pair:
                self._refuse("give each axis as a pair of ints, as in Crop(z=(8, 58))")

    def _move(self, grid: Volume, rng: Any) -> Move:
        if grid._planar and self.z is not None:
            self._refuse(f"{grid._name} is a 2D image, without Z")
        kept = []
        for letter, span, length in zip("zyx", (self.z, self.y, self.x), _space(grid), strict=True):
            kept.append(range(length)[slice(*span or (None,))])
            if not kept[-1] or any(abs(end or 0) > length for end in span or ()):
                self._refuse(f"{letter}={span} is empty or reaches outside {grid._name}, of shape {grid.shape}")
        return shift([span.start for span in kept], tuple(map(len, kept)), "wall")


@dataclass(frozen=True, repr=False)
class Pad(Geometry):
    """Adds fill. `width` is an int for all axes or one entry an axis; an entry is an int or `(before, after)`.

    `z=`, `y=` and `x=` give the entry of one axis.
    """

    width: Any = 0
    z: Any = field(default=None, kw_only=True)
    y: Any = field(default=None, kw_only=True)
    x: Any = field(default=None, kw_only=True)
    _tag = Tag("Pad", "keys", "fill", "label_fill", "width", "z", "y", "x")

    def _check(self) -> None:
        for entry in (*(self.width if isinstance(self.width, tuple) else (self.width,)), self.z, self.y, self.x):
            self._sides(entry)

    def _sides(self, entry: Any) -> tuple[int, ...]:
        sides = entry if isinstance(entry, tuple) else (entry or 0,) * 2
        if len(sides) != 2 or not all(isinstance(n, int) and n >= 0 for n in sides):
            self._refuse("give each axis as an int or (before, after), from 0 up, as in Pad(z=(0, 3))")
        return sides

    def _move(self, grid: Volume, rng: Any) -> Move:
        if grid._planar and self.z is not None:
            self._refuse(f"{grid._name} is a 2D image, without Z")
        entries = zip((self.z, self.y, self.x), per_axis(self.width, grid, self, "width"), strict=True)
        sides = [self._sides(common if own is None else own) for own, common in entries]
        size = tuple(n + sum(pair) for n, pair in zip(_space(grid), sides, strict=True))
        return shift([-pair[0] for pair in sides], size, "wall")


@functools.lru_cache(maxsize=64)
def centred(space: Shape, size: Shape) -> Move:
    return shift([int((n - m) / 2) for n, m in zip(space, size, strict=True)], size, "wall")


@dataclass(frozen=True, repr=False)
class CropOrPad(Geometry):
    """Crops or pads each axis to `size`, about the centre. An odd voxel goes at the end."""

    size: Any
    _tag = Tag("CropOrPad", "keys", "fill", "label_fill", "size")

    def _check(self) -> None:
        checked_size(self.size, self)

    def _move(self, grid: Volume, rng: Any) -> Move:
        return centred(_space(grid), size_for(self.size, grid, self))


@dataclass(frozen=True, repr=False)
class CenterSquare(Geometry):
    """Crops the longer of Y and X to the shorter, about the centre."""

    _tag = Tag("CenterSquare", "keys", "fill", "label_fill")

    def _move(self, grid: Volume, rng: Any) -> Move:
        depth, height, width = _space(grid)
        return centred(_space(grid), (depth, min(height, width), min(height, width)))


@dataclass(frozen=True, repr=False)
class RandomFlip(Geometry, RandomTransform):
    """Flips each of `axes` with probability `p`."""

    axes: Any = "zyx"
    p: float = field(default=0.5, kw_only=True)
    _tag = Tag(
        "RandomFlip", "keys", "p", "fill", "label_fill", "axes", _numbers=lambda step: step._axis_numbers(step.axes)
    )

    def _check(self) -> None:
        object.__setattr__(self, "_numbers", self._axis_numbers(self.axes))

    def _move(self, grid: Volume, rng: Any) -> Move | None:
        signs = np.ones((rng.count, 3))
        for axis in vars(self)["_numbers"]:
            signs[:, axis] -= 2 * rng.chance(self.p).acts
        flipped, size = signs < 0, _space(grid)
        acts: Any = flipped.any(axis=1)
        return replace(shift(flipped * np.subtract(size, 1), size, signs=signs), acts=acts) if acts.any() else None


@dataclass(frozen=True, repr=False)
class RandomRotate90(Geometry, RandomTransform):
    """Makes 0 to 3 quarter turns in the plane of two axes. An odd number swaps their lengths."""

    axes: Any = "yx"
    _tag = Tag("RandomRotate90", "keys", "p", "fill", "label_fill", "axes")

    def _check(self) -> None:
        self._axis_numbers(self.axes, (2,))

    @property
    def _tilts(self) -> bool:
        return 0 in self._axis_numbers(self.axes)

    def _move(self, grid: Volume, rng: Any) -> Move | None:
        if self._tilts and grid._planar:
            self._refuse(f"{grid._name} is a 2D image, without Z")
        turns = rng.chance(self.p).integers(4)
        moves = {number: self._turn(number, _space(grid)) for number in set(turns.tolist())}
        matrices = np.concatenate([moves[number].matrices for number in turns.tolist()])
        return Move(matrices, moves[turns[0]].size, exact=True, acts=turns > 0) if turns.any() else None

    def _turn(self, turns: int, space: Shape) -> Move:
        a, b = self._axis_numbers(self.axes)
        axes, signs = [0, 1, 2], [1, 1, 1]
        if turns % 2:
            axes[a], axes[b] = b, a
        signs[a], signs[b] = (-1 if 0 < turns < 3 else 1), (-1 if turns > 1 else 1)
        size = tuple(space[axis] for axis in axes)
        return shift([n - 1 if sign < 0 else 0 for n, sign in zip(size, signs, strict=True)], size, "kept", signs, axes)

    def _takes_blocks(self, sample: Fields) -> bool:
        a, b = self._axis_numbers(self.axes)
        spaces = [_space(value) for value in sample.values() if isinstance(value, Volume)]
        return super()._takes_blocks(sample) and all(space[a] == space[b] for space in spaces)
