"""Tables for resampling along one axis: which input voxels make each result, and with what weights."""

import math
from typing import NamedTuple

import numpy as np

from voxfeed import kernels


class Taps(NamedTuple):
    """`indices[t, i]` and `weights[t, i]` are tap `t` of result `i`. Indices count from `first`."""

    indices: np.ndarray
    weights: np.ndarray
    first: int = 0

    def part(self, results: slice) -> "Taps":
        """The taps of some results, in the form that the kernel takes."""
        indices = self.indices[:, results]
        lowest = int(indices.min())
        weights = np.ascontiguousarray(self.weights[:, results], np.float32)
        return Taps((indices - lowest).astype(np.uint32, order="C"), weights, self.first + lowest)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + int(self.indices.max()) + 1)


def nearest_taps(positions: np.ndarray) -> Taps:
    return Taps(np.floor(positions + kernels.resample.HALF).astype(np.int64)[None], np.ones((1, len(positions))))


def resize_nearest_positions(indices: np.ndarray, step: float) -> np.ndarray:
    """Rounds in float32, as torch's nearest-exact does, so that positions halfway between voxels go the same way."""
    positions = ((indices + 0.5) * float(np.float32(step)) - 0.5).astype(np.float32)
    return np.floor(positions + np.float32(0.5)).astype(np.float64)


def linear_taps(positions: np.ndarray) -> Taps:
    lower = np.floor(positions)
    share = (positions - lower).astype(np.float32)
    if not share.any():
        return nearest_taps(lower)
    return Taps(np.array([lower, lower + (share > 0)], np.int64), np.array([1 - share, share]))


def antialias_taps(positions: np.ndarray, step: float, low: np.ndarray, high: np.ndarray) -> Taps:
    """A triangle as wide as two results, cut at the edges and scaled to sum to 1, as in Pillow and torch."""
    positions = np.clip(positions, low, high)
    indices = np.maximum(np.floor(positions - step) + 1, low) + np.arange(math.ceil(2 * step))[:, None]
    weights = np.maximum(1 - np.abs(indices - positions) / step, 0) * (indices <= high)
    return Taps(np.where(weights > 0, indices, indices[0]).astype(np.int64), weights / weights.sum(axis=0))
