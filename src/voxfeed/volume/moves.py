"""A geometric step with its parameters drawn, and how it moves volumes and boxes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.util.windows import Shape, overlap, whole
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.node import FLOAT32, Node
from voxfeed.volume.remap import Remap, Shift
from voxfeed.volume.volume import Volume
from voxfeed.volume.warp import Warp
from voxfeed.volume.waves import STILL, Waves

XYZ = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])


@dataclass(frozen=True)
class Move:
    """`mapping` takes a (z, y, x) index of the result, whose size is `size`, to one of the input.

    It is a Shift where voxels move whole, and otherwise a 4 x 4 matrix, before which `bend` displaces the index.
    edge: what lies beyond the result's frame: fill ("wall"), the input's surroundings if it is a patch ("kept"), or
    the rest of the input ("view").
    """

    mapping: Shift | np.ndarray
    size: Shape
    edge: str = "kept"
    resize: bool = False
    antialias: bool = False
    bend: Waves = STILL

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.mapping.matrix if isinstance(self.mapping, Shift) else self.mapping

    @cached_property
    def in_plane(self) -> "Move":
        """The same move for a 2D field. It must not tilt the plane."""
        mapping: Shift | np.ndarray
        if isinstance(self.mapping, Shift):
            mapping = Shift((0, *self.mapping.starts[1:]), (1, *self.mapping.signs[1:]), self.mapping.axes)
        else:
            mapping = self.mapping.copy()
            mapping[0] = (1, 0, 0, 0)
        return Move(mapping, (1, *self.size[1:]), self.edge, self.resize, self.antialias, self.bend.in_plane)

    def volume(self, volume: Volume, fill: float = 0, step: Hashable | None = None) -> Volume:
        """`step` describes the move for the volume's key, or is None for a random one."""
        move = self.in_plane if volume._planar else self
        mapping, spacing = move.mapping, volume._spacing
        if isinstance(mapping, Shift):
            node: Node = move._remapped(volume, mapping, fill)
            spacing = tuple([spacing[axis] for axis in mapping.axes])
        else:
            if volume._label_map:
                _dtype_holding(volume, fill)
            node = Warp(
                volume._node,
                mapping,
                move.size,
                bend=move.bend,
                fill=fill,
                nearest=volume._label_map,
                resize=move.resize,
                antialias=move.antialias,
            )
            columns = zip(*mapping.tolist()[:3], strict=True)
            spacing = tuple([math.hypot(z * spacing[0], y * spacing[1], x * spacing[2]) for z, y, x in columns][:3])
        affine = None if volume._affine is None else volume._affine @ move.matrix[XYZ]
        key = None if step is None or volume._key is None else (volume._key, step, fill)
        return Volume(node, volume._name, volume._planar, spacing, affine, volume._meta, volume._label_map, key)

    def _remapped(self, volume: Volume, shift: Shift, fill: float) -> Remap:
        node = volume._node
        view = self.edge == "view" or (self.edge == "kept" and node.is_view)
        frame = whole(self.size)
        pads = not view and overlap(shift.from_input(whole(node.shape[1:])), frame) != frame
        # Whether a wall pads can differ by sample, and the dtype must not.
        dtype = _dtype_holding(volume, fill) if pads or (fill and self.edge == "wall") else None
        return Remap(node, shift, self.size, view=view, fill=fill if pads else 0, dtype=dtype)

    def boxes(self, boxes: Boxes, grid: Volume) -> Boxes:
        view = self.edge == "view" or (self.edge == "kept" and grid._node.is_view)
        return boxes._moved(self.matrix[1:, 1:], self.bend, grid.shape[-2:], self.size[1:], view)

    def fields(self, sample: dict[Any, Any], grid: Volume) -> dict[Any, Any]:
        """Moves every Volume and Boxes of a sample, with 0 as the fill."""
        moved = dict(sample)
        for key, value in sample.items():
            if isinstance(value, Volume):
                moved[key] = self.volume(value)
            elif isinstance(value, Boxes):
                moved[key] = self.boxes(value, grid)
        return moved


def _dtype_holding(volume: Volume, fill: float) -> np.dtype:
    """An image becomes float32 rather than have its fill wrap around."""
    dtype = volume.dtype
    if dtype.kind == "f" or (float(fill).is_integer() and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max):
        return dtype
    if volume._label_map:
        raise UsageError(
            f"{volume._name}: a {dtype} label map cannot hold the fill {fill}. Choose another label_fill=."
        )
    return FLOAT32
