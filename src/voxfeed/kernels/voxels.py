"""Noise, blur, thresholds and relabelling."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from voxfeed.kernels.jit import Kernel, Operation, helper, subroutine
from voxfeed.kernels.pointers import address_of, floats, like, local_words, octets, reals, shift
from voxfeed.kernels.resample import store
from voxfeed.kernels.rows import *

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


@Operation
def add_noise(row: Any, _: Any) -> int:
    """Adds Gaussian noise that depends only on seed and index. Its numbers: the seed's halves, C deviations."""
    numbers, across = reals(row[NUMBERS] + 8 * PARAMETERS), row[OUT_STRIDES + 3]
    seed = np.uint64(numbers[0]) << np.uint64(32) | np.uint64(numbers[1])
    # A sum of four normal quantiles fills in the steps and the tails that one table lacks.
    mask = np.uint64((1 << _BITS) - 1)
    for c in range(row[STOP] - row[START]):
        half = np.float32(numbers[2 + row[START] + c] / 2)
        for z in range(row[STOP + 1] - row[START + 1]):
            for y in range(row[STOP + 2] - row[START + 2]):
                key = _hashed(_hashed(_hashed(seed, row[START] + c), row[START + 1] + z), row[START + 2] + y)
                out, first = (
                    row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2],
                    row[START + 3],
                )
                for x in range(row[STOP + 3] - first):
                    bits, total = _hashed(key, first + x), np.float32(0)
                    for part in range(4):
                        total += _QUANTILES[(bits >> np.uint64(16 * part)) & mask]
                    floats(out + x * across)[0] += total * half
    return 0


@subroutine
def _reflected(row: Any, axis: int, index: int) -> int:
    """The place in the box of an index, which is mirrored at the bounds."""
    low, high = int(reals(row)[BOUNDS + 2 * axis]), int(reals(row)[BOUNDS + 2 * axis + 1])
    if index < low or index > high:
        period = 2 * (high + 1 - low)
        index = (index - low) % period
        index = min(index, period - 1 - index) + low
    return index - row[BOX_START + 1 + axis]


@subroutine
def _smooth(row: Any, axis: int, index: int, source: int, stride: int, taps: Any, total: Any, count: int) -> None:
    """Sums the runs around `index` along an axis. `taps` has where the axis's weights start, and then end."""
    weights = shift(floats(row[SPACE]), taps[0])
    middle, weight = floats(source + _reflected(row, axis, index) * stride), weights[0]
    for x in range(count):
        total[x] = middle[x] * weight
    for step in range(1, taps[1] - taps[0]):
        before = floats(source + _reflected(row, axis, index - step) * stride)
        after, weight = floats(source + _reflected(row, axis, index + step) * stride), weights[step]
        for x in range(count):
            total[x] += (before[x] + after[x]) * weight


@subroutine
def _set_weights(weights: Any, starts: Any, sigmas: Any) -> None:
    """For each axis in turn, from the middle outwards."""
    starts[0] = 0
    for axis in range(3):
        radius, total = int(4 * sigmas[axis] + 0.5), -1.0
        for step in range(2 * radius + 2):  # once to sum them, and once to write them
            weight = math.exp(-0.5 * (step % (radius + 1) / sigmas[axis]) ** 2) if radius else 1.0
            total += 2 * weight if step <= radius else 0.0
            weights[starts[axis] + step % (radius + 1)] = weight / total
        starts[axis + 1] = starts[axis] + radius + 1


@Operation
def blur(row: Any, _: Any) -> int:
    """A Gaussian filter of float32, as SciPy's. Its numbers are the three largest radii, and three sigmas a channel."""
    real, weights, starts = reals(row), floats(row[SPACE]), local_words(4)
    width, length, radius = row[STOP + 3] - row[START + 3], row[SOURCE_STRIDES + 2] // 4, int(real[MARGIN + 2])
    plane, area = shift(weights, int(real[MARGIN] + real[MARGIN + 1]) + radius + 3), row[SOURCE_STRIDES + 1] // 4
    line = shift(plane, area + radius)  # its first voxel is the window's
    result, before = shift(line, width + radius), row[START + 3] - row[BOX_START + 3]
    summed = shift(line, -before)
    for c in range(row[STOP] - row[START]):
        _set_weights(weights, starts, reals(row[NUMBERS] + 8 * (PARAMETERS + 3 + 3 * (row[START] + c))))
        x_weights = shift(weights, starts[2])
        for z in range(row[START + 1], row[STOP + 1]):
            _smooth(row, 0, z, row[SOURCE] + c * row[SOURCE_STRIDES], 4 * area, starts, plane, area)
            out = row[OUT] + c * row[OUT_STRIDES] + (z - row[START + 1]) * row[OUT_STRIDES + 1]
            for y in range(row[START + 2], row[STOP + 2]):
                _smooth(row, 1, y, address_of(plane), 4 * length, shift(starts, 1), summed, length)
                for gap in range(width + 2 * radius - length):
                    x = gap - radius if gap < radius - before else gap - radius + length
                    line[x] = summed[_reflected(row, 2, row[START + 3] + x)]
                for x in range(width):
                    result[x] = line[x] * x_weights[0]
                for step in range(1, starts[3] - starts[2]):
                    share = x_weights[step]
                    for x in range(width):
                        result[x] += (line[x - step] + line[x + step]) * share
                store(result, width, out + (y - row[START + 2]) * row[OUT_STRIDES + 2], row[OUT_STRIDES + 3])
    return 0


@Operation
def intervals(row: Any, kind: Any) -> int:
    """1 where a value lies in one of its channel's closed intervals, and otherwise 0, as uint8.

    Its numbers are a halo of zeros, how many intervals a channel has, and their ends. With ALL_CHANNELS, every channel
    is made from the input's first.
    """
    numbers, width, across = (
        reals(row[NUMBERS] + 8 * (PARAMETERS + 3)),
        row[STOP + 3] - row[START + 3],
        row[OUT_STRIDES + 3],
    )
    count, line = int(numbers[0]), octets(row[SPACE])
    for c in range(row[STOP] - row[START]):
        ends = shift(numbers, 1 + 2 * count * (row[START] + c))
        source = row[SOURCE] + (0 if row[OPTIONS] & ALL_CHANNELS else c * row[SOURCE_STRIDES])
        for z in range(row[STOP + 1] - row[START + 1]):
            for y in range(row[STOP + 2] - row[START + 2]):
                values = like(kind, source + z * row[SOURCE_STRIDES + 1] + y * row[SOURCE_STRIDES + 2])
                out = octets(row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2])
                found = out if across == 1 else line
                for x in range(width):
                    found[x] = 0
                for number in range(count):
                    low, high = ends[2 * number], ends[2 * number + 1]
                    for x in range(width):
                        found[x] |= np.uint8((np.float64(values[x]) >= low) & (np.float64(values[x]) <= high))
                for x in range(0 if across == 1 else width):
                    out[x * across] = line[x]
    return 0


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
