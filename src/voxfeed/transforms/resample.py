"""Resampling to a spacing, or onto the grid of another volume."""

import dataclasses
import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.errors import VoxfeedWarning
from voxfeed.transforms.base import Fields, as_float32, is_number, per_axis
from voxfeed.transforms.fills import fills_for
from voxfeed.transforms.resize import Resizing, scaling
from voxfeed.util.tags import Tag
from voxfeed.volume.geometry import XYZ
from voxfeed.volume.grids import TOLERANCE, Grid, common_grid
from voxfeed.volume.moves import Move
from voxfeed.volume.volume import Volume


def _tidied(matrix: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Undoes the rounding in headers: an axis that all but moves by whole voxels does, and all but no slant is none."""
    errors = np.abs(matrix - matrix.round()) * (*size, 1)
    return np.where((errors.sum(axis=1, keepdims=True) <= TOLERANCE) | (errors < 1e-6), matrix.round(), matrix)


@dataclass(frozen=True, repr=False)
class Resample(Resizing):
    """Interpolates to a `spacing`, or onto the grid of `like`.

    spacing: one number, or one for each axis in the order of the shape without C. None keeps an axis.
    align: what the new grid shares with the old: its first "edge", its "center" as in TorchIO, or the centre of its
    "first" voxel as in MONAI.
    like: a Volume, or the name of a field of the sample. Each field is mapped on its own, through the affines.
    """

    spacing: Any = None
    like: Any = field(default=None, kw_only=True)
    antialias: bool = field(default=False, kw_only=True)
    align: str = field(default="edge", kw_only=True)
    _keeps_ratio = False
    _tag = Tag("Resample", "keys", "fill", "label_fill", "spacing", "like", "antialias")

    def _check(self) -> None:
        if isinstance(self.spacing, Volume):
            object.__setattr__(self, "spacing", Grid.of(self.spacing))
            self._refuse("give a Volume by name, as in Resample(like=volume)")
        if isinstance(self.like, Volume):
            object.__setattr__(self, "like", Grid.of(self.like))
        if (self.spacing is None) == (self.like is None):
            self._refuse("give either a spacing or like=")
        if self.like is None:
            entries = self.spacing if isinstance(self.spacing, tuple) else (self.spacing,)
            if not all(step is None or (is_number(step) and step > 0) for step in entries):
                self._refuse("spacing must be numbers above 0, as in (3, 0.8, 0.8). None keeps an axis")
        elif not isinstance(self.like, Grid | str | int):
            object.__setattr__(self, "like", ...)  # an array would fill the message
            self._refuse("like must be a Volume, such as vf.open(path), or the name of a field")
        elif self.antialias or self.align != "edge":
            self._refuse(f"{'antialias' if self.antialias else 'align'} goes with a spacing, not with like=")
        if self.align not in ("edge", "center", "first"):
            self._refuse('align must be "edge", "center" for the grid of TorchIO, or "first" for that of MONAI')
        self._check_orders(self.antialias)

    def _takes_blocks(self, sample: Fields) -> bool:
        return False

    def _spacing_for(self, grid: Volume) -> tuple[float, ...]:
        asked = per_axis(self.spacing, grid, self, "spacing")
        return tuple([float(step or kept) for step, kept in zip(asked, grid._spacing, strict=True)])

    def _move(self, grid: Volume, rng: Any) -> Move:
        space, spacing = grid._plan.shape[1:], self._spacing_for(grid)
        steps = [new / old for new, old in zip(spacing, grid._spacing, strict=True)]
        size = tuple([max(1, self._length(*axis)) for axis in zip(space, grid._spacing, spacing, strict=True)])
        matrices = scaling(steps)
        if self.align != "edge":
            centred = (np.subtract(space, 1) - np.subtract(size, 1) * steps) / 2
            matrices[0, :3, 3] = centred if self.align == "center" else 0
        return self._in_order(Move(matrices, size, resize=True, antialias=self.antialias and max(steps) > 1), grid)

    def _length(self, length: int, old: float, new: float) -> int:
        """Each is rounded as its library does it."""
        if self.align == "center":
            return length if length == 1 or old == new else math.floor(length * old / new)
        return round(length / (new / old) if self.align == "edge" else (length - 1) * (old / new) + 1)

    def _moved(self, chosen: Fields, grid: Volume, move: Move, fills: Fields) -> Fields:
        spacing = self._spacing_for(grid)  # exactly, rather than as the matrix rounds it
        return {
            key: dataclasses.replace(value, _geometry=value._geometry.but(spacing=spacing))
            if isinstance(value, Volume)
            else value
            for key, value in super()._moved(chosen, grid, move, fills).items()
        }

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        if self.like is None:
            return super()._changes(chosen, sample, rng)
        volumes = {key: value for key, value in chosen.items() if isinstance(value, Volume)}
        target, guides = self.like, list(volumes.values())
        if not isinstance(target, Grid):
            if not isinstance(sample.get(target), Volume):
                names = [key for key, value in sample.items() if isinstance(value, Volume)]
                self._refuse(
                    f"{target!r} is not among the sample's volumes, {names}. For a file, use like=vf.open(path)"
                )
            target, guides = Grid.of(sample[target]), [sample[target], *guides]
        fills = fills_for(volumes, self.fill, self.label_fill, self, sample)
        changes: Fields = {key: self._onto(v, guides, target, fills[key]) for key, v in volumes.items()}
        if boxes := [key for key in chosen if key not in volumes]:
            if not volumes:
                self._refuse("points and boxes move with their image, so keys= must name it too")
            grid = common_grid(volumes, f"{self}, to move {boxes} (keys= can name them with just their image),")
            if move := self._move_onto(grid, target, is_flat=any(chosen[key]._planar for key in boxes)):
                changes.update({key: move.annotations(chosen[key], grid) for key in boxes})
        return changes | as_float32(changes)

    def _onto(self, volume: Volume, guides: list[Volume], target: Grid, fill: Any) -> Volume:
        guide = volume
        if not Grid.of(volume).is_measured:  # it lies where a field of its own shape does
            alike = (v for v in guides if v.shape[1 - volume.ndim :] == volume.shape[1:] and Grid.of(v).is_measured)
            guide = next(alike, volume)
        if move := self._move_onto(guide, target, is_flat=volume._planar or target.planar):
            move = self._in_order(move, max(guides, key=lambda v: v.ndim))
            volume = move.volume(volume, fill, (self, target, Grid.of(guide)))
        if volume._planar != target.planar:
            return dataclasses.replace(
                volume, _geometry=volume._geometry.but(spacing=(volume._spacing[0], *target.spacing[1:]))
            )
        if Grid.of(volume) == target:
            return volume
        key = volume._key and (volume._key, target)
        return dataclasses.replace(
            volume, _geometry=volume._geometry.but(spacing=target.spacing, affine=target.matrix), _key=key
        )

    def _move_onto(self, volume: Volume, target: Grid, is_flat: bool) -> Move | None:
        """None for a volume that is on the grid already."""
        own = Grid.of(volume)
        keeps_z = own.planar or target.planar
        size = (own.size[0], *target.size[1:]) if keeps_z else target.size
        if own.matrix is None or target.matrix is None:
            self._check_extents(volume._name, own, target, int(keeps_z))
            steps = [n / m for n, m in zip(own.size, size, strict=True)]
            return None if own.size == size else Move(scaling(steps), size, resize=True)
        matrix = _tidied(np.linalg.solve(own.matrix, target.matrix)[XYZ], size)
        if is_flat and np.abs([*matrix[0, 1:3] * size[1:], *matrix[1:3, 0] * size[0]]).max() > TOLERANCE:
            self._refuse(f"the planes of {volume._name} are tilted against those of like=, so 2D fields cannot follow")
        if keeps_z:
            matrix[0] = (1, 0, 0, 0)
        if own.size == size and np.array_equal(matrix, np.eye(4)):
            return None
        half = np.subtract(size, 1) / 2
        middle, reach = matrix[:3] @ [*half, 1], np.abs(matrix[:3, :3]) @ half
        if ((middle + reach < -0.5) | (middle - reach > np.subtract(own.size, 0.5))).any():
            message = f"By their affines, {volume._name} lies outside the grid of like=, so Resample gives only fill."
            warnings.warn(f"{message} If an affine is wrong, give vf.open the right affine=.", VoxfeedWarning, 2)
        return Move(matrix[None], size)

    def _check_extents(self, name: str, own: Grid, target: Grid, first_axis: int) -> None:
        """Without two affines, edges are aligned, unless what is known of the two sizes speaks against that."""
        known = own.is_measured + target.is_measured
        if known == 0 or (known == 1 and own.size[first_axis:] == target.size[first_axis:]):
            return
        ours, theirs = (np.multiply(grid.size, grid.spacing)[first_axis:] for grid in (own, target))
        if (np.abs(ours - theirs) > 0.501 * np.maximum(own.spacing, target.spacing)[first_axis:]).any():
            self._refuse(
                f"{name} spans {ours.round(4).tolist()} and like= spans {theirs.round(4).tolist()}, and without an "
                "affine for each, nothing says where one lies in the other. Give vf.open the true spacing= or affine=; "
                f"or, if both show the same region, use vf.Resize({target.size[first_axis:]}, keys=...)"
            )
