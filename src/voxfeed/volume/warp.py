"""Geometry that interpolates. Adjacent steps are fused into one Warp, so that voxels are blended only once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from voxfeed import kernels
from voxfeed.formats.windows import Shape, Window, relative, size_of, whole
from voxfeed.volume.intensity import Gain, Mapped
from voxfeed.volume.node import FLOAT32, Node
from voxfeed.volume.remap import Remap
from voxfeed.volume.taps import Taps, antialias_taps, linear_taps, nearest_taps, resize_nearest_positions
from voxfeed.volume.workspace import Workspace

_EVERYWHERE = (slice(-(1 << 30), 1 << 30),) * 3


class Wall(NamedTuple):
    """Where `matrix` takes an index outside `box`, a step wrote `fill`, which later steps changed by `gains`."""

    matrix: np.ndarray
    box: Window
    fill: float
    gains: tuple[Gain, ...] = ()


def _centres(window: Window) -> np.ndarray:
    """The lowest and the highest voxel centre along each axis."""
    return np.array([[s.start for s in window], [s.stop - 1 for s in window]], np.float64)


def _moved(matrix: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The bounds of a box once it has been through a matrix."""
    ends = matrix[:3, :3] * bounds[:, None, :]
    return np.array([ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)]) + matrix[:3, 3]


def _clipped(bounds: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(bounds, limits[0]), limits[1])


def _steps_down_to_warp(node: Node) -> list[Node]:
    """The nodes from this one back to a Warp that a new one can fuse with, or nothing."""
    steps = [node]
    while isinstance(node, Remap) or (isinstance(node, Mapped) and node.voxel_map.is_linear):
        node = node.inputs[0]
        steps.append(node)
    return steps if isinstance(node, Warp) and not node.antialias else []


class Warp(Node):
    """Samples its input at `matrix @ index`. Within half a voxel of an edge the edge's value holds; beyond is fill."""

    def __init__(
        self,
        node: Node,
        matrix: np.ndarray,
        size: Shape,
        *,
        fill: float = 0,
        nearest: bool = False,
        resize: bool = False,
        antialias: bool = False,
    ) -> None:
        self.shape, self.dtype = (node.shape[0], *size), node.dtype if nearest else FLOAT32
        self.extent = _EVERYWHERE if node.is_view else whole(size)
        self.matrix, self.nearest, self.antialias = matrix, nearest, antialias and not nearest
        self.walls = [Wall(matrix, node.extent, fill)]
        self.bounds = _centres(node.extent)
        # A resize shows its input's frame and no more, even of a patch.
        self._frame_bounds = _centres(whole(node.shape[1:])) if resize else None
        steps = [] if self.antialias else _steps_down_to_warp(node)
        self._is_plain_resize = resize and not steps
        self.inputs = (self._fuse(steps) if steps else node,)
        self._is_separable = np.count_nonzero(self.matrix[:3, :3]) == np.count_nonzero(self.matrix.diagonal()[:3])
        self.grain = None
        if grain := self.inputs[0].grain:
            steps_in = np.abs(self.matrix[:3, :3]).max(axis=0).tolist()
            self.grain = (grain[0], *[max(1, round(n / step)) for n, step in zip(grain[1:], steps_in, strict=True)])

    def _fuse(self, steps: list[Node]) -> Node:
        """Takes in the steps' matrices and walls, and returns what lies before them with their gains applied."""
        gains: tuple[Gain, ...] = ()
        for step in steps:
            if isinstance(step, Mapped):
                assert isinstance(step.voxel_map, Gain)
                gains = (step.voxel_map, *gains)
            elif isinstance(step, Remap):
                filled = step.filled or (slice(0, 0),) * 3
                self.walls.append(Wall(self.matrix, filled, step.fill_value, gains))
                self._descend(step.shift.matrix, _centres(step.inputs[0].extent))
            elif isinstance(step, Warp):
                self.walls += [Wall(w.matrix @ self.matrix, w.box, w.fill, w.gains + gains) for w in step.walls]
                self._descend(step.matrix, step.bounds)
        node = steps[-1].inputs[0]
        for gain in gains:
            node = Mapped(node, gain)
        return node

    def _descend(self, matrix: np.ndarray, limits: np.ndarray) -> None:
        self.matrix = matrix @ self.matrix
        self.bounds = _clipped(_moved(matrix, self.bounds), limits)
        if self._frame_bounds is not None:
            self._frame_bounds = _clipped(_moved(matrix, self._frame_bounds), limits)

    def _input_size(self, size: Shape) -> Shape:
        """The most that a window of this size needs of the input along each axis."""
        steps = np.abs(self.matrix[:3, :3])
        reach = steps @ np.subtract(size, 1) + (2 * np.maximum(steps.diagonal(), 1) if self.antialias else 0)
        return tuple(np.minimum(reach + 3, self.bounds[1] - self.bounds[0] + 3).astype(int).tolist())

    def _tile_scratch(self, size: Shape) -> int:
        depth, height, width = self._input_size(size)
        # Beside the input: a spare plane, the kernels' rows and tables, and for labels a gathered copy.
        gathered = math.prod(size) if self.nearest else 0
        return ((depth + 1) * (height + 1) * width + gathered) * self.dtype.itemsize + 64 * sum(size)

    def _tile_size(self, size: Shape, tile_bytes: int) -> Shape:
        """Halves whichever axis saves most, sparing X, since long rows are the cheapest to read."""
        while self._tile_scratch(size) > tile_bytes and max(size) > 1:
            halves = [(*size[:a], (size[a] + 1) // 2, *size[a + 1 :]) for a in range(3)]
            costs = [
                self._tile_scratch(half) * penalty if half != size else math.inf
                for half, penalty in zip(halves, (1, 1.1, 1.4), strict=True)
            ]
            size = halves[costs.index(min(costs))]
        return size

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        tile = self._tile_size(size[1:], tile_bytes)
        # A smaller window may be split less, and so come closer to the limit.
        own = self._tile_scratch(tile) if tile == size[1:] else max(tile_bytes, self._tile_scratch(tile))
        return own + self.inputs[0].scratch((1, *self._input_size(size[1:])), tile_bytes)

    def _tiles(self, space: Window, tile_bytes: int) -> Iterator[Window]:
        depth, height, width = self._tile_size(size_of(space), tile_bytes)
        for z in range(space[0].start, space[0].stop, depth):
            for y in range(space[1].start, space[1].stop, height):
                for x in range(space[2].start, space[2].stop, width):
                    starts = zip((z, y, x), (depth, height, width), space, strict=True)
                    yield tuple([slice(start, min(start + n, s.stop)) for start, n, s in starts])

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        self.measure(work)  # before any tile is allocated, so that the two kinds of scratch do not add up
        space = window[1:]
        taps = [self._taps(axis, space[axis]) for axis in range(3)] if self._is_separable else []
        for channel in range(window[0].start, window[0].stop):
            result = out[channel - window[0].start]
            for tile in self._tiles(space, work.tile_bytes):
                part = relative(tile, space)
                if taps:
                    self._filter(channel, [t.part(s) for t, s in zip(taps, part, strict=True)], result[part], work)
                else:
                    self._sample(channel, tile, result[part], work)
            self._paint_walls(channel, space, result, work)

    def _taps(self, axis: int, span: slice) -> Taps:
        indices = np.arange(span.start, span.stop)
        step = self.matrix[axis, axis]
        positions = step * indices + self.matrix[axis, 3]
        low, high = (np.full(len(indices), end) for end in self.bounds[:, axis])
        if self._frame_bounds is not None:
            in_frame = (indices >= 0) & (indices < self.shape[1 + axis])
            low[in_frame], high[in_frame] = self._frame_bounds[:, axis]
        if self.nearest:
            exact = resize_nearest_positions(indices, step) if self._is_plain_resize else positions
            return nearest_taps(np.clip(exact, low, high))
        if self.antialias and step > 1:
            return antialias_taps(positions, step, low, high)
        return linear_taps(np.clip(positions, low, high))

    def _filter(self, channel: int, taps: list[Taps], out: np.ndarray, work: Workspace) -> None:
        needed = (slice(channel, channel + 1), *[axis.span for axis in taps])
        source = np.empty(size_of(needed), self.dtype)
        self.inputs[0].fill(needed, source, work)
        if self.nearest:
            for plane, z in zip(out, taps[0].indices[0], strict=True):
                plane[...] = source[0, z].take(taps[1].indices[0], axis=0).take(taps[2].indices[0], axis=1)
        else:
            kernels.resample.separable(source[0], *[table for t in taps for table in (t.indices, t.weights)], out)

    def _sample(self, channel: int, tile: Window, out: np.ndarray, work: Workspace) -> None:
        reach = _moved(self.matrix, _centres(tile))
        # Rounding may differ a little in the kernel, except along an axis that moves by whole voxels.
        margin = 1e-6 * (self.matrix[:3] % 1 != 0).any(axis=1)
        reach = _clipped(reach + np.array([-margin, margin]), self.bounds)
        box = np.array([np.floor(reach[0]), np.ceil(reach[1]) + 1], np.int64)
        needed = (slice(channel, channel + 1), *[slice(*ends) for ends in box.T.tolist()])
        _, depth, height, width = size = size_of(needed)
        count = depth * height * width
        source = np.empty(count + (0 if self.nearest else height * width + width + 1), self.dtype)
        self.inputs[0].fill(needed, source[:count].reshape(size), work)
        origin = np.array([s.start for s in tile], np.int64)
        if self.nearest:
            target = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
            kernels.resample.nearest(_as_bits(source), box, self.matrix, reach, origin, _as_bits(target))
            if target is not out:
                out[...] = target
        else:
            pairs = np.ndarray(len(source) - 1, np.uint64, source, strides=(4,))
            kernels.resample.trilinear(pairs, box, self.matrix, reach, origin, out)

    def _paint_walls(self, channel: int, space: Window, out: np.ndarray, work: Workspace) -> None:
        centres = _centres(space)
        for wall in reversed(self.walls):
            box = np.array([[s.start for s in wall.box], [s.stop for s in wall.box]], np.float64)
            low, high = _moved(wall.matrix, centres) + 0.5
            if (low > box[0] + 1e-6).all() and (high < box[1] - 1e-6).all():
                continue
            fill = np.full((1, 1, 1, 1), wall.fill, out.dtype)
            for gain in wall.gains:
                gain.apply(fill, fill, (slice(channel, channel + 1), *whole((1, 1, 1))), work)
            origin = centres[0].astype(np.int64)
            kernels.resample.paint_outside(wall.matrix, box, _as_bits(fill.ravel()), origin, _as_bits(out))


def _as_bits(array: np.ndarray) -> np.ndarray:
    """Values that are only moved need one compiled kernel for each size, not for each dtype."""
    return array.view(f"u{array.itemsize}")
