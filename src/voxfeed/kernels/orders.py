"""Resizing with an order of interpolation for each axis: 0 is the nearest voxel, 1 linear, and 3 the cubic B-spline.

NUMBERS holds the orders, in two bits each. Positions and edges are those of SciPy's `zoom`, with `mode="nearest"` and
`grid_mode=True`.
"""

import math
from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import address_of, floats, ints, like, local_floats, local_like, local_reals, reals, shift
from voxfeed.kernels.resample import store
from voxfeed.kernels.rows import *

# The spline's prefilter, cut off where it has died down to float32's precision, so that a window equals the whole.
_RADIUS = SPLINE_REACH - 2
_PREFILTER = (math.sqrt(3) - 2) ** np.abs(np.arange(-_RADIUS, _RADIUS + 1))
_PREFILTER = (_PREFILTER / _PREFILTER.sum()).astype(np.float32)
_MOST_TAPS = 2 * SPLINE_REACH
_RUN = 256
_TIE = 1e-6


@subroutine
def _order(row: Any, axis: int) -> int:
    return row[NUMBERS] >> 2 * axis & 3


@subroutine
def _located(row: Any, axis: int, index: int) -> tuple[int, float, int, int]:
    """The voxel before a result and the share of the way to the next; the first and the last voxel that it may draw on.

    Voxels count from the start of the box.
    """
    real, order, origin = reals(row), _order(row, axis), row[BOX_START + 1 + axis]
    bounds, step = shift(real, (FRAME if 0 <= index < row[SIZE + axis] else BOUNDS) + 2 * axis), real[MATRIX + 5 * axis]
    low, high = max(int(bounds[0]), origin), min(int(bounds[1]), row[BOX_STOP + 1 + axis] - 1)
    position = (index + 0.5) * step - 0.5 + (real[MATRIX + 4 * axis + 3] - (step - 1) / 2)
    slack = 0.5 if order == 3 else 0.0
    position = min(max(position if order else np.floor(position + 0.5), low - slack), high + slack)
    whole = math.floor(position)
    return whole - origin, position - whole, low - origin, high - origin


@subroutine
def _spline(share: float, weights: Any) -> None:
    rest = 1 - share
    weights[0], weights[1] = rest * rest * rest / 6, 2 / 3 - share * share * (1 - share / 2)
    weights[3], weights[2] = share * share * share / 6, 2 / 3 - rest * rest * (1 - rest / 2)


@subroutine
def _taps(row: Any, axis: int, index: int, taps: Any) -> None:
    """Writes the first voxel and the count of voxels, as int32, and then their weights."""
    whole, share, low, high = _located(row, axis, index)
    header, weights = ints(taps), shift(taps, 2)
    if _order(row, axis) != 3:
        header[0], header[1], weights[0], weights[1] = whole, 2 if share else 1, 1 - share, share
        return
    start, spline = whole - 1 - _RADIUS, local_floats(4)
    header[0] = max(start, low)
    header[1] = min(start + _MOST_TAPS - 1, high) + 1 - header[0]
    _spline(share, spline)
    for tap in range(header[1]):
        weights[tap] = 0
    for entry in range(4 * (2 * _RADIUS + 1)):
        tap = min(max(start + entry // 4 + entry % 4, low), high) - header[0]
        weights[tap] += spline[entry % 4] * _PREFILTER[entry // 4]


@subroutine
def _weigh(taps: Any, source: int, stride: int, total: Any, count: int) -> None:
    """Sums the runs that the taps name, which lie `stride` bytes apart."""
    first, number, weights = source + ints(taps)[0] * stride, ints(taps)[1], shift(taps, 2)
    run, weight, tap = floats(first), weights[0], 1
    for x in range(count):
        total[x] = run[x] * weight
    while tap + 5 <= number:
        run, apart = floats(first + tap * stride), stride // 4
        a, b, c, d, e = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3], weights[tap + 4]
        for x in range(count):
            near = run[x] * a + run[apart + x] * b + run[2 * apart + x] * c
            total[x] += near + (run[3 * apart + x] * d + run[4 * apart + x] * e)
        tap += 5
    for rest in range(tap, number):
        run, weight = floats(first + rest * stride), weights[rest]
        for x in range(count):
            total[x] += run[x] * weight


@subroutine
def _prefilter(line: Any, out: Any, count: int) -> None:
    """`out[x]` is the spline's coefficient at `line[x + _RADIUS]`."""
    for x in range(count):
        total = line[x + _RADIUS] * _PREFILTER[_RADIUS]
        for tap in range(_RADIUS):
            total += (line[x + tap] + line[x + 2 * _RADIUS - tap]) * _PREFILTER[tap]
        out[x] = total


@Operation
def resize_by_order(row: Any, _: Any) -> int:
    """Of float32. Planes are summed, then rows, and then neighbours along X."""
    height, width, across = row[STOP + 2] - row[START + 2], row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3]
    is_cubic, y_words = _order(row, 2) == 3, 2 + (_MOST_TAPS if _order(row, 1) == 3 else 2)
    wholes, z_taps, result = ints(row[SPACE]), local_floats(_RUN), local_floats(_RUN)
    x_weights = floats(shift(wholes, width))
    y_taps = shift(x_weights, 4 * width)
    line, room = shift(y_taps, y_words * height), row[SOURCE_STRIDES + 2] // 4 + (_MOST_TAPS if is_cubic else 1)
    coefficients, summed = shift(line, room), shift(line, 2 * room)
    for x in range(width):
        wholes[x], share, _, _ = _located(row, 2, row[START + 3] + x)
        x_weights[4 * x] = share
        if is_cubic:
            _spline(share, shift(x_weights, 4 * x))
    for y in range(height):
        _taps(row, 1, row[START + 2] + y, shift(y_taps, y_words * y))
    for c in range(row[STOP] - row[START]):
        for z in range(row[STOP + 1] - row[START + 1]):
            _taps(row, 0, row[START + 1] + z, z_taps)
            channel, behind = row[SOURCE] + c * row[SOURCE_STRIDES], row[SOURCE_STRIDES + 1]
            plane = channel + ints(z_taps)[0] * behind
            if ints(z_taps)[1] > 1:
                _weigh(z_taps, channel, behind, summed, behind // 4)
                plane = address_of(summed)
            first = 0
            while first < width:  # in runs that lie all inside the frame, or all outside it
                index = row[START + 3] + first
                count = min(_RUN, width - first, -index if index < 0 else _RUN)
                count = min(count, row[SIZE + 2] - index) if 0 <= index < row[SIZE + 2] else count
                _, _, low, high = _located(row, 2, index)
                start = wholes[first] - (SPLINE_REACH - 1 if is_cubic else 0)
                length = wholes[first + count - 1] + (SPLINE_REACH if is_cubic else 1) + 1 - start
                before, stop = max(low - start, 0), min(high + 1 - start, length)
                places, weights = shift(wholes, first), shift(x_weights, 4 * first)
                for y in range(height):
                    taps, source = shift(y_taps, y_words * y), plane + 4 * (start + before)
                    _weigh(taps, source, row[SOURCE_STRIDES + 2], shift(line, before), stop - before)
                    for x in range(before + length - stop):
                        line[x if x < before else x - before + stop] = line[before if x < before else stop - 1]
                    if is_cubic:
                        _prefilter(line, coefficients, length - 2 * _RADIUS)
                        for x in range(count):
                            near, own = shift(coefficients, places[x] - places[0]), shift(weights, 4 * x)
                            result[x] = (near[0] * own[0] + near[1] * own[1]) + (near[2] * own[2] + near[3] * own[3])
                    else:
                        for x in range(count):
                            near, part = shift(line, places[x] - start), weights[4 * x]
                            result[x] = near[0] + part * (near[1] - near[0]) if part else near[0]
                    out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                    store(result, count, out + first * across, across)
                first += count
    return 0


@subroutine
def _winner(labels: Any, z_share: float, y_share: float, x_share: float) -> Any:
    """Of eight corners, the label with the most weight. A tie goes to the nearest corner's, or else to the lowest."""
    weights = local_reals(8)
    for corner in range(8):
        weight = (z_share if corner & 4 else 1 - z_share) * (y_share if corner & 2 else 1 - y_share)
        weights[corner] = weight * (x_share if corner & 1 else 1 - x_share)
    nearest = labels[4 * (z_share >= 0.5) + 2 * (y_share >= 0.5) + (x_share >= 0.5)]
    best, most = nearest, -1.0
    for corner in range(8):
        label, score = labels[corner], 0.0
        for other in range(8):
            score += weights[other] if labels[other] == label else 0.0
        if score > most + _TIE or (score > most - _TIE and best != nearest and (label == nearest or label < best)):
            best, most = label, score
    return best


@Operation
def blend_labels(row: Any, kind: Any) -> int:
    """With orders of 0 and 1. As if each label were resized as a mask of its own, and the largest were taken."""
    width, across, labels = row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3], local_like(kind, 8)
    wholes, shares = ints(row[SPACE]), floats(row[SPACE] + 4 * width)
    for x in range(width):
        wholes[x], shares[x], _, _ = _located(row, 2, row[START + 3] + x)
    for plane in range((row[STOP] - row[START]) * (row[STOP + 1] - row[START + 1])):
        c, z = divmod(plane, row[STOP + 1] - row[START + 1])
        front, z_share, _, _ = _located(row, 0, row[START + 1] + z)
        for y in range(row[STOP + 2] - row[START + 2]):
            top, y_share, _, _ = _located(row, 1, row[START + 2] + y)
            first = (
                row[SOURCE] + c * row[SOURCE_STRIDES] + front * row[SOURCE_STRIDES + 1] + top * row[SOURCE_STRIDES + 2]
            )
            behind, below = row[SOURCE_STRIDES + 1] if z_share else 0, row[SOURCE_STRIDES + 2] if y_share else 0
            out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
            for x in range(width):
                left, right, is_mixed = wholes[x], wholes[x] + (shares[x] > 0), False
                for pair in range(4):
                    run = like(kind, first + pair // 2 * behind + pair % 2 * below)
                    labels[2 * pair], labels[2 * pair + 1] = run[left], run[right]
                    is_mixed |= (run[left] != labels[0]) | (run[right] != labels[0])
                like(kind, out + x * across)[0] = (
                    _winner(labels, z_share, y_share, float(shares[x])) if is_mixed else labels[0]
                )
    return 0
