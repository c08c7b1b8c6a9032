"""Nodes that change values and leave voxels where they are. All give float32."""

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window, relative, tiles, whole
from voxfeed.volume.measurement import Measurement
from voxfeed.volume.node import FLOAT32, Node, staging_bytes
from voxfeed.volume.workspace import Workspace


class VoxelMap(abc.ABC):
    """Gives each voxel a new value from its old one, its position and perhaps a statistic of the input."""

    measurement: Measurement | None = None
    scratch_per_voxel = 0

    @abc.abstractmethod
    def apply(self, source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
        """Writes the float32 `out`, which may be `source`. Both hold `window`."""

    @property
    def is_linear(self) -> bool:
        """Whether it can be moved through an interpolation."""
        return False


def gain_terms(scale: Any = 1.0, offset: Any = 0.0, low: Any = -np.inf, high: Any = np.inf) -> np.ndarray:
    """The table that a Gain applies, from numbers or arrays of shape (C or 1, Z or 1)."""
    terms = np.empty((*(1, 1, *np.broadcast(scale, offset, low, high).shape)[-2:], 4))
    terms[..., 0], terms[..., 1], terms[..., 2], terms[..., 3] = scale, offset, low, high
    return terms


class Gain(VoxelMap):
    """`clip(value * scale + offset, low, high)`, with terms that are given or follow from a measurement."""

    def __init__(
        self,
        terms: np.ndarray | Callable[..., np.ndarray],
        measurement: Measurement | None = None,
        *,
        clips: bool,
    ) -> None:
        self._terms, self.measurement, self._clips = terms, measurement, clips

    @property
    def is_linear(self) -> bool:
        return not self._clips and not self.varies_by_slice

    @property
    def varies_by_slice(self) -> bool:
        return self.measurement is not None and self.measurement.scope.per_slice

    def terms(self, work: Workspace) -> np.ndarray:
        terms = self._terms
        if callable(terms):
            assert self.measurement is not None
            values = self.measurement.values(work)
            terms = self._terms = terms(*values.transpose(2, 0, 1))
        return terms

    def terms_of(self, window: Window, work: Workspace) -> np.ndarray:
        """The terms of a window's channels and slices."""
        terms = self.terms(work)
        if terms.shape[0] > 1:
            terms = terms[window[0]]
        if terms.shape[1] > 1:  # around a patch, the nearest slice's terms hold
            terms = terms.take(np.arange(window[1].start, window[1].stop), axis=1, mode="clip")
        return terms

    def apply(self, source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
        kernels.copy.convert(source, out, self.terms_of(window, work))


IDENTITY = Gain(gain_terms(), clips=False)


class Mapped(Node):
    def __init__(self, node: Node, voxel_map: VoxelMap) -> None:
        self._follow(node)
        self.voxel_map = voxel_map

    def measure(self, work: Workspace) -> None:
        super().measure(work)
        if self.voxel_map.measurement:
            self.voxel_map.measurement.values(work)

    @property
    def is_measured(self) -> bool:
        measurement = self.voxel_map.measurement
        return (measurement is None or measurement.is_known) and super().is_measured

    def _tile_voxels(self, tile_bytes: int) -> int:
        return staging_bytes(tile_bytes) // (self.inputs[0].dtype.itemsize + self.voxel_map.scratch_per_voxel)

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        node, voxel_map = self.inputs[0], self.voxel_map
        per_voxel = (node.dtype.itemsize if node.dtype != FLOAT32 else 0) + voxel_map.scratch_per_voxel
        filling = min(math.prod(size), self._tile_voxels(tile_bytes)) * per_voxel + node.scratch(size, tile_bytes)
        return max(filling, voxel_map.measurement.scratch(tile_bytes) if voxel_map.measurement else 0)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        node, voxel_map, measurement = self.inputs[0], self.voxel_map, self.voxel_map.measurement
        # Tile by tile, the requests for a remote window would wait for each other.
        in_place = node.dtype == FLOAT32 or (node.dtype.itemsize <= 2 and node.is_remote)
        if measurement and not measurement.is_known and window == whole(self.shape) and measurement.dtype == FLOAT32:
            node.fill(window, out, work)  # all of the input is wanted anyway, so it is read just once
            measurement.values(work, rendered=out)
            in_place = True
        else:
            if measurement:
                measurement.values(work)
            if in_place:
                node.fill(window, out, work)
        if in_place and not voxel_map.scratch_per_voxel:
            voxel_map.apply(out, out, window, work)
            return
        for tile in tiles(window, self._tile_voxels(work.tile_bytes), None if in_place else node.grain):
            target = out[relative(tile, window)]
            voxel_map.apply(target if in_place else node.fetch(tile, work), target, tile, work)


class ChannelDifference(Node):
    """Each channel minus the one before."""

    def __init__(self, node: Node) -> None:
        self._follow(node)
        self.shape = (node.shape[0] - 1, *node.shape[1:])

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        node = self.inputs[0]
        staged = min(math.prod(size[1:]) * node.dtype.itemsize, staging_bytes(tile_bytes))
        return 2 * staged + node.scratch(size, tile_bytes)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        node = self.inputs[0]
        exact_in_float32 = np.can_cast(node.dtype, FLOAT32)
        for channel in range(window[0].start, window[0].stop):
            earlier, later = (slice(channel, channel + 1), *window[1:]), slice(channel + 1, channel + 2)
            result = out[channel - window[0].start][None]
            if exact_in_float32:  # one channel at a time, so that one decode unit is enough
                node.fill((later, *window[1:]), result, work)
            for tile in tiles(earlier, staging_bytes(work.tile_bytes) // node.dtype.itemsize, node.grain):
                target = result[relative(tile, earlier)]
                if exact_in_float32:
                    np.subtract(target, node.fetch(tile, work), out=target)
                else:
                    np.subtract(node.fetch((later, *tile[1:]), work), node.fetch(tile, work), out=target, dtype=float)
