"""A Gaussian filter, over just the window asked for and the margin that it needs."""

import math
from collections.abc import Sequence

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window, cells, relative, size_of
from voxfeed.volume.node import FLOAT32, Node
from voxfeed.volume.workspace import Workspace

_TRUNCATE = 4  # sigmas
_SHORTEST_TILE = 24


def _half_gaussian(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.arange(int(_TRUNCATE * sigma + 0.5) + 1) / (sigma or 1)) ** 2)
    return (weights / (2 * weights.sum() - 1)).astype(np.float32)


def _reflected(span: slice, radius: int, extent: slice) -> np.ndarray:
    period = 2 * (extent.stop - extent.start)
    indices = (np.arange(span.start - radius, span.stop + radius) - extent.start) % period
    return np.minimum(indices, period - 1 - indices) + extent.start


class Blurred(Node):
    """As `scipy.ndimage.gaussian_filter`, which reflects at the edges. A patch is blurred with its surroundings."""

    def __init__(self, node: Node, sigmas: Sequence[float]) -> None:
        self._follow(node)
        self._weights = [_half_gaussian(sigma) for sigma in sigmas]
        self._shortest = [max(2 * len(weights), _SHORTEST_TILE) for weights in self._weights]

    def _input_size(self, size: Shape) -> Shape:
        sides = zip(size, self._weights, size_of(self.extent), strict=True)
        return tuple([min(n + 2 * (len(weights) - 1), most) for n, weights, most in sides])

    def _tile_scratch(self, size: Shape) -> int:
        depth, height, width = self._input_size(size)
        return 4 * (depth + 1) * height * width + 48 * (sum(size) + 2 * sum(map(len, self._weights)))

    def _tile_size(self, size: Shape, tile_bytes: int) -> Shape:
        """Halves the longest axis, but not below the margin, where smaller tiles only repeat work."""
        while self._tile_scratch(size) > tile_bytes:
            lengths = [n / shortest for n, shortest in zip(size, self._shortest, strict=True)]
            if max(lengths) <= 1:
                break
            axis = lengths.index(max(lengths))
            size = (*size[:axis], math.ceil(size[axis] / 2), *size[axis + 1 :])
        return size

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        smallest = tuple(map(min, size[1:], self._shortest))
        own = min(self._tile_scratch(size[1:]), max(tile_bytes, self._tile_scratch(smallest)))
        return own + self.inputs[0].scratch((1, *self._input_size(size[1:])), tile_bytes)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        self.measure(work)  # before any tile is allocated, so that the two kinds of scratch do not add up
        tile_size = (1, *self._tile_size(size_of(window[1:]), work.tile_bytes))
        for part in cells(relative(window, window), tile_size):
            tile = tuple([slice(s.start + w.start, s.stop + w.start) for s, w in zip(part, window, strict=True)])
            self._fill_tile(tile, out[part][0], work)

    def _fill_tile(self, tile: Window, out: np.ndarray, work: Workspace) -> None:
        needed, tables = [tile[0]], []
        for span, weights, extent in zip(tile[1:], self._weights, self.extent, strict=True):
            indices = _reflected(span, len(weights) - 1, extent)
            needed.append(slice(int(indices.min()), int(indices.max()) + 1))
            tables += [(indices - needed[-1].start).astype(np.uint32), weights]
        source = np.empty(size_of(tuple(needed)), FLOAT32)
        self.inputs[0].fill(tuple(needed), source, work)
        kernels.voxels.blur(source[0], *tables, out)
