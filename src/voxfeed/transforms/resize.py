"""Resizing, and the orders of interpolation that it shares with Resample."""

from dataclasses import dataclass, field, replace
from typing import Any

from voxfeed.transforms.base import Fields, checked_size, per_axis, size_for
from voxfeed.transforms.geometry import Geometry, centred
from voxfeed.util.tags import Tag
from voxfeed.volume.geometry import scaling
from voxfeed.volume.moves import Move
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class Resizing(Geometry):
    """order: for images, 0 (nearest), 1 (linear) or 3 (cubic B-spline).

    label_order: for label maps, 0 (nearest) or 1 (each label is blended, and the largest wins).
    Either may be a tuple, with one for each axis.
    """

    order: Any = field(default=1, kw_only=True)
    label_order: Any = field(default=0, kw_only=True)

    def _check_orders(self, antialias: bool) -> None:
        for name, allowed, example in ("order", (0, 1, 3), (0, 3, 3)), ("label_order", (0, 1), (0, 1, 1)):
            if not all(type(order) is int and order in allowed for order in _entries(getattr(self, name))):
                self._refuse(f"{name} must be one of {allowed}, or one for each axis, as in {name}={example}")
        if antialias and set(_entries(self.order)) != {1}:
            self._refuse("antialias=True widens the linear filter, so it goes with order=1. Leave out one of the two")

    def _in_order(self, move: Move, grid: Volume) -> Move:
        if self.order == 1 and self.label_order == 0:
            return move
        orders, label_orders = (
            tuple([default if order is None else order for order in per_axis(getattr(self, name), grid, self, name)])
            for name, default in (("order", 1), ("label_order", 0))
        )
        # Where an image takes the nearest voxel, its labels must round the same way.
        for_labels = label_orders if any(label_orders) or 0 in orders else None
        return replace(move, orders=None if set(orders) == {1} else orders, label_orders=for_labels)


def _entries(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) and value else (value,)


@dataclass(frozen=True, repr=False)
class Resize(Resizing):
    """Interpolates to `size`, as torch's `interpolate` with `align_corners=False`. None keeps an axis.

    fit: scales those axes by one factor, so that they just fit in `size`, and pads about the centre.
    """

    size: Any
    antialias: bool = False
    fit: bool = field(default=False, kw_only=True)
    _tag = Tag("Resize", "keys", "fill", "label_fill", "size", "antialias")

    def _check(self) -> None:
        checked_size(self.size, self)
        self._check_orders(self.antialias)

    def _move(self, grid: Volume, rng: Any) -> Move:
        space, size = grid._plan.shape[1:], size_for(self.size, grid, self)
        if self.fit:
            asked = list(zip(space, per_axis(self.size, grid, self), strict=True))
            factor = min([m / n for n, m in asked if m], default=1)
            size = tuple([max(1, round(n * factor)) if m else n for n, m in asked])
        steps = [n / m for n, m in zip(space, size, strict=True)]
        return self._in_order(
            Move(scaling(steps), size, resize=True, antialias=self.antialias and max(steps) > 1), grid
        )

    def _moved(self, chosen: Fields, grid: Volume, move: Move, fills: Fields) -> Fields:
        moved = super()._moved(chosen, grid, move, fills)
        if not self.fit:
            return moved
        return super()._moved(moved, move.volume(grid), centred(move.size, size_for(self.size, grid, self)), fills)
