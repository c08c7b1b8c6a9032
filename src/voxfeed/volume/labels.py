"""A label map with some of its values replaced."""

import math
from collections.abc import Mapping

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window, relative, size_of, tiles
from voxfeed.volume.node import Node, fill_as, staging_bytes
from voxfeed.volume.workspace import Workspace


def holds(dtype: np.dtype, label: int) -> bool:
    if dtype.kind == "f":
        return abs(label) <= 2 ** (np.finfo(dtype).nmant + 1)
    return np.iinfo(dtype).min <= label <= np.iinfo(dtype).max


class Relabelled(Node):
    """`dtype` holds the input's values and the new ones."""

    def __init__(self, node: Node, mapping: Mapping[int, int], dtype: np.dtype) -> None:
        self._follow(node, dtype)
        olds = sorted(old for old in mapping if holds(dtype, old))
        self._olds, self._news = np.array(olds, dtype), np.array([mapping[old] for old in olds], dtype)

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        staged = min(math.prod(size) * self.dtype.itemsize, staging_bytes(tile_bytes))
        return 2 * staged + self.inputs[0].scratch(size, tile_bytes)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        for tile in tiles(window, staging_bytes(work.tile_bytes) // self.dtype.itemsize, self.grain):
            out[relative(tile, window)] = self._tile(tile, work)

    def _tile(self, tile: Window, work: Workspace) -> np.ndarray:
        labels = np.empty(size_of(tile), self.dtype)
        fill_as(self.inputs[0], tile, labels, work)
        if len(self._olds):
            kernels.voxels.relabel(labels.reshape(-1), self._olds, self._news)
        return labels
