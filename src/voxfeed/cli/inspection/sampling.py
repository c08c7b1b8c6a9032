"""A sample of a volume's values, in bounded memory and time, and its histogram."""

import math
from typing import NamedTuple

import numpy as np

from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import whole
from voxfeed.viz.planes import read_window
from voxfeed.volume.volume import Volume

_VOXELS = 1 << 21
_BLOCKS, _FEWEST_BLOCKS = 128, 4
_DECODED_BYTES = 512 * MIB
_BINS = 64


class Histogram(NamedTuple):
    counts: list[int]
    low: float
    high: float
    mean: float
    std: float
    not_finite: float  # a share
    is_sampled: bool


def sample_values(volume: Volume) -> np.ndarray:
    """All values of a small volume. Of a large one, blocks spread evenly over its channels, slices and rows."""
    channels, depth, height, width = shape = volume._plan.shape
    if math.prod(shape) <= _VOXELS:
        return read_window(volume, whole(shape)).ravel()
    count, grain = _BLOCKS, volume._plan.grain
    if grain and grain != shape:
        count = max(_FEWEST_BLOCKS, min(count, _DECODED_BYTES // (math.prod(grain) * volume.dtype.itemsize)))
    wide = min(width, 512)
    high = max(1, min(height, _VOXELS // count // wide))
    rng, blocks = np.random.default_rng(0), []
    for plane, band in zip(np.arange(count) + 0.5, rng.permutation(count) + 0.5, strict=True):
        c, z = divmod(int(plane / count * channels * depth), depth)
        # Blocks may hang over the edge, so that it is sampled as often as the middle.
        y, x = int(band / count * (height + high - 1)) - high + 1, int(rng.integers(1 - wide, width)) * (wide < width)
        area = slice(max(y, 0), min(y + high, height)), slice(max(x, 0), min(x + wide, width))
        blocks.append(read_window(volume, (slice(c, c + 1), slice(z, z + 1), *area)).ravel())
    return np.concatenate(blocks)


def histogram(volume: Volume) -> Histogram:
    values = sample_values(volume)
    finite = values[np.isfinite(values)].astype(np.float64)
    is_sampled, not_finite = values.size < math.prod(volume.shape), 1 - finite.size / values.size
    if not finite.size:
        return Histogram([], math.nan, math.nan, math.nan, math.nan, not_finite, is_sampled)
    low, high = float(finite.min()), float(finite.max())
    # Whole numbers get bins of a whole width, or the bars would be combed.
    step = (high / _BINS - low / _BINS) or 1 if volume.dtype.kind == "f" else math.ceil((high - low + 1) / _BINS)
    with np.errstate(all="ignore"):
        counts = np.bincount(np.minimum(finite / step - low / step + 1e-9, _BINS - 1).astype(np.intp))
        return Histogram(counts.tolist(), low, high, float(finite.mean()), float(finite.std()), not_finite, is_sampled)
