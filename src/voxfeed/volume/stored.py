"""Lets an interpolation read 8- and 16-bit voxels as they are stored and apply a gain itself, which saves a pass."""

from typing import NamedTuple

import numpy as np

from voxfeed.volume.intensity import IDENTITY, Gain, Mapped
from voxfeed.volume.node import FLOAT32, Node
from voxfeed.volume.remap import Remap
from voxfeed.volume.workspace import Workspace


class Stored(NamedTuple):
    """`gain` applied to `node`, read as `dtype`."""

    node: Node
    dtype: np.dtype
    gain: Gain = IDENTITY

    def terms(self, channel: int, slices: slice, work: Workspace) -> np.ndarray:
        """The gain's (scale, offset, low, high), in one row or in one for each slice."""
        return self.gain.terms_of((slice(channel, channel + 1), slices), work)[0]


def as_stored(node: Node, *, linear: bool) -> Stored:
    """The cheapest way to the node's values. With `linear`, the gain can also be applied after interpolating."""
    inner, gain = _without_gain(node)
    if inner.dtype.kind in "iu" and inner.dtype.itemsize <= 2 and (gain.is_linear or not linear):
        return Stored(inner, inner.dtype, gain)
    return Stored(node, FLOAT32)


def _without_gain(node: Node) -> tuple[Node, Gain]:
    if isinstance(node, Mapped) and isinstance(node.voxel_map, Gain):
        return node.inputs[0], node.voxel_map
    if isinstance(node, Remap) and node.filled == node.extent:
        inner, gain = _without_gain(node.inputs[0])
        if inner is not node.inputs[0] and not gain.varies_by_slice:
            return Remap(inner, node.shift, node.shape[1:], view=True), gain
    return node, IDENTITY
