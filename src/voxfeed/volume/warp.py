"""Geometry that interpolates. Adjacent steps are fused into one Warp, so that voxels are blended only once."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window, relative, size_of, whole
from voxfeed.volume.bounds import Bounds, centres, clipped, grown, moved
from voxfeed.volume.intensity import Gain, Mapped
from voxfeed.volume.node import FLOAT32, Node
from voxfeed.volume.remap import Remap
from voxfeed.volume.stored import Stored, as_stored
from voxfeed.volume.taps import Taps, antialias_taps, linear_taps, nearest_taps, resize_nearest_positions
from voxfeed.volume.walls import Wall, as_bits
from voxfeed.volume.waves import STILL, Waves
from voxfeed.volume.workspace import Workspace

_EVERYWHERE = (slice(-(1 << 30), 1 << 30),) * 3
_SMALLEST_BENT_TILE = (24, 24, 24)
_ROUNDING = 1e-6  # of a voxel: how far a kernel's position may lie from one computed here


def _steps_down_to_warp(node: Node, is_bent: bool) -> list[Node]:
    """The nodes from this one back to a Warp that a new one can fuse with, or nothing. A Warp holds one bend."""
    steps = [node]
    while isinstance(node, Remap) or (isinstance(node, Mapped) and node.voxel_map.is_linear):
        node = node.inputs[0]
        steps.append(node)
    return steps if isinstance(node, Warp) and not node.antialias and not (is_bent and node.is_bent) else []


class Warp(Node):
    """Samples its input at `matrix @ index`, with the index first displaced by `bend`.

    Within half a voxel of an edge the edge's value holds; beyond is fill.
    """

    def __init__(
        self,
        node: Node,
        matrix: np.ndarray,
        size: Shape,
        *,
        bend: Waves = STILL,
        fill: float = 0,
        nearest: bool = False,
        resize: bool = False,
        antialias: bool = False,
    ) -> None:
        is_view = node.is_view
        self.shape, self.dtype = (node.shape[0], *size), node.dtype if nearest else FLOAT32
        self.extent = _EVERYWHERE if is_view else whole(size)
        self.matrix, self.bend, self.nearest, self.antialias = matrix, bend, nearest, antialias and not nearest
        # A resize shows its input's frame and no more, even of a patch.
        self.walls = [] if resize and not is_view else [Wall(matrix, node.extent, fill, (), self.is_bent)]
        self._frame_bounds = centres(whole(node.shape[1:])) if resize else None
        self.bounds = centres(node.extent)
        steps = [] if self.antialias else _steps_down_to_warp(node, self.is_bent)
        self._is_plain_resize = resize and not steps
        self.inputs = (node := self._fuse(steps) if steps else node,)

        rows = self.matrix.tolist()[:3]
        self._slopes = a, b, c = [[abs(entry) for entry in row[:3]] for row in rows]
        self._is_separable = not (self.is_bent or a[1] or a[2] or b[0] or b[2] or c[0] or c[1])
        # How far beyond `matrix @ index` a position may lie. Moves by whole voxels are not rounded.
        self._margins = [_ROUNDING if any(entry % 1 for entry in row) else 0 for row in rows]
        self._waves = STILL
        if self.is_bent:
            self._waves = self.bend.scaled(self.matrix)
            self._margins = [margin + reach for margin, reach in zip(self._margins, self._waves.reach, strict=True)]
        self._itemsize = self._stored().dtype.itemsize
        if grain := node.grain:
            self.grain = (grain[0], *[max(1, round(n / max(s))) for n, *s in zip(grain[1:], a, b, c, strict=True)])

    @property
    def is_bent(self) -> bool:
        return len(self.bend.vectors) > 0

    def _stored(self) -> Stored:
        """Found from `inputs` each time, since a plan can be copied with other sources beneath it."""
        node = self.inputs[0]
        return Stored(node, self.dtype) if self.nearest else as_stored(node, linear=not self._is_separable)

    def _fuse(self, steps: list[Node]) -> Node:
        """Takes in the steps' matrices and walls, and returns what lies before them with their gains applied."""
        gains: tuple[Gain, ...] = ()
        for step in steps:
            if isinstance(step, Mapped):
                assert isinstance(step.voxel_map, Gain)
                gains = (step.voxel_map, *gains)
            elif isinstance(step, Remap):
                filled = step.filled or (slice(0, 0),) * 3
                self.walls.append(Wall(self.matrix, filled, step.fill_value, gains, self.is_bent))
                self._descend(step.shift.matrix, centres(step.inputs[0].extent))
            elif isinstance(step, Warp):
                self.walls += [
                    Wall(w.matrix @ self.matrix, w.box, w.fill, w.gains + gains, w.is_bent or self.is_bent)
                    for w in step.walls
                ]
                if step.is_bent:
                    self.bend, self.bounds = step.bend.seen_through(self.matrix), grown(self.bounds, step.bend.reach)
                self._descend(step.matrix, step.bounds)
        node = steps[-1].inputs[0]
        for gain in gains:
            node = Mapped(node, gain)
        return node

    def _descend(self, matrix: np.ndarray, limits: Bounds) -> None:
        self.matrix = matrix @ self.matrix
        self.bounds = clipped(moved(matrix, self.bounds), limits)
        if self._frame_bounds is not None:
            self._frame_bounds = clipped(moved(matrix, self._frame_bounds), limits)

    def _input_size(self, size: Shape) -> Shape:
        """The most that a window of this size needs of the input along each axis."""
        depth, height, width = size
        lengths = []
        for axis, (a, b, c) in enumerate(self._slopes):
            margin = max(self._slopes[axis][axis], 1) if self.antialias else self._margins[axis]
            low, high = self.bounds[axis]
            lengths.append(int(min(a * (depth - 1) + b * (height - 1) + c * (width - 1) + 2 * margin, high - low)) + 3)
        return tuple(lengths)

    def _tile_scratch(self, size: Shape) -> int:
        depth, height, width = self._input_size(size)
        # Beside the input: a spare plane, the kernels' rows and tables, and for labels a gathered copy.
        gathered = math.prod(size) if self.nearest else 0
        tables = (80 + 72 * len(self.bend.vectors)) * sum(size) + 4 * width
        return ((depth + 1) * (height + 1) * width + gathered) * self._itemsize + tables

    def _tile_limit(self, tile_bytes: int) -> int:
        """Every tile of a bend reads the same margin, so tiny tiles would only repeat that work."""
        return max(tile_bytes, self._tile_scratch(_SMALLEST_BENT_TILE)) if self.is_bent else tile_bytes

    def _tile_size(self, size: Shape, tile_bytes: int) -> Shape:
        """Halves whichever axis saves most, sparing X, since long rows are the cheapest to read."""
        limit = self._tile_limit(tile_bytes)
        while self._tile_scratch(size) > limit and max(size) > 1:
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
        own = max(self._tile_scratch(tile), 0 if tile == size[1:] else self._tile_limit(tile_bytes))
        return own + self.inputs[0].scratch((1, *self._input_size(size[1:])), tile_bytes)

    def _tiles(self, space: Window, tile_bytes: int) -> Iterator[Window]:
        lengths = zip(space, self._tile_size(size_of(space), tile_bytes), strict=True)
        return itertools.product(
            *[[slice(a, min(a + n, s.stop)) for a in range(s.start, s.stop, n)] for s, n in lengths]
        )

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
                for wall in reversed(self.walls):
                    wall.paint(channel, tile, self.bend, result[part], work)

    def _taps(self, axis: int, span: slice) -> Taps:
        indices = np.arange(span.start, span.stop)
        step = self.matrix[axis, axis]
        positions = step * indices + self.matrix[axis, 3]
        low, high = (np.full(len(indices), end, np.float64) for end in self.bounds[axis])
        if self._frame_bounds is not None:
            in_frame = (indices >= 0) & (indices < self.shape[1 + axis])
            low[in_frame], high[in_frame] = self._frame_bounds[axis]
        if self.nearest:
            exact = resize_nearest_positions(indices, step) if self._is_plain_resize else positions
            return nearest_taps(np.clip(exact, low, high))
        if self.antialias and step > 1:
            return antialias_taps(positions, step, low, high)
        return linear_taps(np.clip(positions, low, high))

    def _filter(self, channel: int, taps: list[Taps], out: np.ndarray, work: Workspace) -> None:
        needed = (slice(channel, channel + 1), *[axis.span for axis in taps])
        stored = self._stored()
        source = np.empty(size_of(needed), stored.dtype)
        stored.node.fill(needed, source, work)
        if self.nearest:
            for plane, z in zip(out, taps[0].indices[0], strict=True):
                plane[...] = source[0, z].take(taps[1].indices[0], axis=0).take(taps[2].indices[0], axis=1)
        else:
            tables = [table for t in taps for table in (t.indices, t.weights)]
            kernels.resample.separable(source[0], stored.terms(channel, needed[1], work), *tables, out)

    def _sample(self, channel: int, tile: Window, out: np.ndarray, work: Workspace) -> None:
        reach = clipped(grown(moved(self.matrix, centres(tile)), self._margins), self.bounds)
        box = [(math.floor(low), math.ceil(high) + 1) for low, high in reach]
        needed = (slice(channel, channel + 1), *[slice(*ends) for ends in box])
        _, depth, height, width = size = size_of(needed)
        count, stored = depth * height * width, self._stored()
        source = np.empty(count + (0 if self.nearest else height * width + width + 1), stored.dtype)
        stored.node.fill(needed, source[:count].reshape(size), work)
        origin = np.array([s.start for s in tile], np.int64)
        geometry = np.array(box, np.int64), self.matrix, *self._waves.tables(tile), np.array(reach, np.float64), origin
        if self.nearest:
            target = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
            kernels.resample.nearest(as_bits(source), *geometry, as_bits(target))
            if target is not out:
                out[...] = target
        else:
            pairs = np.ndarray(len(source) - 1, f"u{2 * source.itemsize}", source, strides=source.strides)
            kernels.resample.trilinear(source, pairs, stored.terms(channel, needed[1], work), *geometry, out)
