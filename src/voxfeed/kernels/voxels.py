"""Noise, blur and relabelling."""

from statistics import NormalDist

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, helper

_BITS = 12
_QUANTILES = np.array([NormalDist().inv_cdf((i + 0.5) / (1 << _BITS)) for i in range(1 << _BITS)])
_QUANTILES = (_QUANTILES / _QUANTILES.std()).astype(np.float32)


@helper
def _hashed(key: np.uint64, count: int) -> np.uint64:
    """Number `count` of the SplitMix64 sequence that starts at `key`."""
    bits = key + np.uint64(count) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@Kernel
def add_noise(values: np.ndarray, origin: np.ndarray, seed: int, std: float) -> None:
    """Adds Gaussian noise that depends only on the seed and on the (c, z, y, x) index, which starts at `origin`."""
    # A sum of four normal quantiles fills in the steps and the tails that one table lacks.
    half, mask = np.float32(std / 2), np.uint64((1 << _BITS) - 1)
    for c in range(values.shape[0]):
        for z in range(values.shape[1]):
            for y in range(values.shape[2]):
                key = _hashed(_hashed(_hashed(np.uint64(seed), origin[0] + c), origin[1] + z), origin[2] + y)
                row = values[c, z, y]
                for x in range(len(row)):
                    bits, total = _hashed(key, origin[3] + x), np.float32(0)
                    for part in range(4):
                        total += _QUANTILES[(bits >> np.uint64(16 * part)) & mask]
                    row[x] += total * half


@helper
def _smooth(rows: np.ndarray, chosen: np.ndarray, weights: np.ndarray, total: np.ndarray) -> None:
    """Sums the chosen rows of a dense array, whose middle one has `weights[0]` and its neighbours `weights[1]`."""
    radius = len(weights) - 1
    middle, weight = rows[chosen[radius]], weights[0]
    for x in range(len(total)):
        total[x] = middle[x] * weight
    for step in range(1, radius + 1):
        before, after, weight = rows[chosen[radius - step]], rows[chosen[radius + step]], weights[step]
        for x in range(len(total)):
            total[x] += (before[x] + after[x]) * weight


@Kernel
def blur(
    source: np.ndarray,
    zs: np.ndarray,
    z_weights: np.ndarray,
    ys: np.ndarray,
    y_weights: np.ndarray,
    xs: np.ndarray,
    x_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filters a contiguous float32 source symmetrically along each axis. Weights run from the middle outwards.

    `zs`, `ys` and `xs` are the unsigned source indices of `out`, extended at both ends by the filter's radius.
    """
    depth, height, width = source.shape
    planes = dense(source).reshape(depth, height * width)
    plane, row = np.empty((height, width), np.float32), np.empty(width, np.float32)
    line, result = np.empty(len(xs), np.float32), np.empty(out.shape[2], np.float32)
    radius = len(x_weights) - 1
    for z in range(out.shape[0]):
        _smooth(planes, zs[z:], z_weights, plane.reshape(height * width))
        for y in range(out.shape[1]):
            _smooth(plane, ys[y:], y_weights, row)
            for x in range(len(xs)):
                line[x] = row[xs[x]]
            for x in range(len(result)):
                result[x] = line[np.uintp(x + radius)] * x_weights[0]
            for step in range(1, radius + 1):
                before, after, weight = line[radius - step :], line[radius + step :], x_weights[step]
                for x in range(len(result)):
                    result[x] += (before[x] + after[x]) * weight
            target = out[z, y]
            for x in range(len(result)):
                target[x] = result[x]


@Kernel
def relabel(labels: np.ndarray, olds: np.ndarray, news: np.ndarray) -> None:
    """Replaces, in a flat array, each of the sorted `olds` by its new value."""
    old, new = olds[0], news[0]
    for i in range(len(labels)):
        if labels[i] != old:  # labels come in runs
            old = labels[i]
            place = min(np.searchsorted(olds, old), len(olds) - 1)
            new = news[place] if olds[place] == old else old
        labels[i] = new
