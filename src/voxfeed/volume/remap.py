"""Geometry that moves whole voxels: crops, pads, flips and quarter turns.

It costs no pass of its own: the node before it writes into a flipped or transposed view of the result.
"""

from typing import NamedTuple

import numpy as np

from voxfeed.util.windows import Shape, Window, overlap, relative, size_of, whole
from voxfeed.volume.node import Node
from voxfeed.volume.workspace import Workspace


class Shift(NamedTuple):
    """Index `i` along result axis `a` is index `starts[a] + signs[a] * i` along input axis `axes[a]`."""

    starts: Shape
    signs: Shape = (1, 1, 1)
    axes: Shape = (0, 1, 2)

    @property
    def matrix(self) -> np.ndarray:
        matrix = np.zeros((4, 4))
        matrix[3, 3] = 1
        for axis, (start, sign, source) in enumerate(zip(*self, strict=True)):
            matrix[source, axis], matrix[source, 3] = sign, start
        return matrix

    def to_input(self, window: Window) -> Window:
        moved = list(window)
        for s, start, sign, source in zip(window, *self, strict=True):
            moved[source] = (
                slice(start + s.start, start + s.stop) if sign > 0 else slice(start - s.stop + 1, start - s.start + 1)
            )
        return tuple(moved)

    def from_input(self, window: Window) -> Window:
        return tuple(
            [
                slice(window[source].start - start, window[source].stop - start)
                if sign > 0
                else slice(start - window[source].stop + 1, start - window[source].start + 1)
                for start, sign, source in zip(*self, strict=True)
            ]
        )


class Remap(Node):
    """With `view`, it keeps whatever the input can show beyond the frame. Without, the frame is a wall."""

    def __init__(
        self, node: Node, shift: Shift, size: Shape, *, view: bool, fill: float = 0, dtype: np.dtype | None = None
    ) -> None:
        self.inputs, self.shift, self.fill_value = (node,), shift, fill
        self.shape, self.dtype = (node.shape[0], *size), dtype or node.dtype
        self.extent = shift.from_input(node.extent) if view else whole(size)
        # Where the input's voxels lie. The rest of the extent is fill.
        self.filled = self.extent if view else overlap(shift.from_input(whole(node.shape[1:])), self.extent)
        self.grain = node.grain and (node.grain[0], *[node.grain[1 + axis] for axis in shift.axes])
        self._flips = (slice(None), *[slice(None, None, sign) for sign in shift.signs])

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        axes = self.shift.axes
        return self.inputs[0].scratch((size[0], *[size[1 + axes.index(axis)] for axis in range(3)]), tile_bytes)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        space = window[1:]
        inside = space if self.filled is self.extent else self.filled and overlap(space, self.filled)
        if not inside:
            out[...] = self.fill_value
            return
        if inside != space:
            for axis, part in enumerate(relative(inside, space), 1):
                before = (slice(None),) * axis
                out[(*before, slice(0, part.start))] = self.fill_value
                out[(*before, slice(part.stop, None))] = self.fill_value
                out = out[(*before, part)]
        axes = self.shift.axes
        target = out[self._flips].transpose(0, 1 + axes.index(0), 1 + axes.index(1), 1 + axes.index(2))
        self.inputs[0].fill((window[0], *self.shift.to_input(inside)), target, work)

    def fetch(self, window: Window, work: Workspace) -> np.ndarray:
        inside = self.filled and overlap(window[1:], self.filled)
        if not inside or size_of(inside) != size_of(window[1:]) or self.dtype != self.inputs[0].dtype:
            return super().fetch(window, work)
        fetched = self.inputs[0].fetch((window[0], *self.shift.to_input(inside)), work)
        return fetched.transpose(0, *[1 + axis for axis in self.shift.axes])[self._flips]
