"""Resampling to a spacing, or onto the grid of another volume."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.transforms.base import Fields, as_float32, is_number, per_axis
from voxfeed.transforms.fills import fills_for
from voxfeed.transforms.resize import Resizing
from voxfeed.util.tags import Tag
from voxfeed.volume.geometry import scaling
from voxfeed.volume.grids import common_grid
from voxfeed.volume.moves import Move
from voxfeed.volume.onto import Onto
from voxfeed.volume.relating import Grid
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class Resample(Resizing):
    """Interpolates to a `spacing`, or onto the grid of `like`.

    spacing: one number, or one for each axis in the order of the shape without C. None keeps an axis.
    align: what the new grid shares with the old: its first "edge", its "center" as in TorchIO, or the centre of its
    "first" voxel as in MONAI.
    like: a Volume, or the name of a field of the sample. Each field is mapped on its own, by its geometry.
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
        grid._geometry.require_spacing(self, grid._name)
        spacing = self._spacing_for(grid)  # exactly, rather than as the matrix rounds it
        return {
            key: value._but(geometry=value._geometry.resampled(spacing)) if isinstance(value, Volume) else value
            for key, value in super()._moved(chosen, grid, move, fills).items()
        }

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        if self.like is None:
            return super()._changes(chosen, sample, rng)
        volumes = {key: value for key, value in chosen.items() if isinstance(value, Volume)}
        target, name, guides = self.like, None, volumes
        if not isinstance(target, Grid):
            if not isinstance(sample.get(target), Volume):
                names = [key for key, value in sample.items() if isinstance(value, Volume)]
                self._refuse(
                    f"{target!r} is not among the sample's volumes, {names}. For a file, use like=vf.open(path)"
                )
            target, name, guides = Grid.of(sample[target]), target, {target: sample[target], **volumes}
        fills = fills_for(volumes, self.fill, self.label_fill, self, sample)
        onto = Onto(target, guides, name, self)

        def in_order(move: Move) -> Move:
            return self._in_order(move, max(guides.values(), key=lambda volume: volume.ndim))

        changes: Fields = {key: onto.volume(volume, fills[key], in_order) for key, volume in volumes.items()}
        if boxes := [key for key in chosen if key not in volumes]:
            if not volumes:
                self._refuse("points and boxes move with their image, so keys= must name it too")
            grid = common_grid(volumes, f"{self}, to move {boxes} (keys= can name them with just their image),")
            if move := onto.move(grid, is_flat=any(chosen[key]._planar for key in boxes)):
                changes.update({key: move.annotations(chosen[key], grid) for key in boxes})
        return changes | as_float32(changes, targets=True)
