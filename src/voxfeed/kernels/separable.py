"""Resampling whose axes do not mix, from a table of taps for each axis."""

import math
from typing import Any

import numpy as np

from voxfeed.kernels.copy import terms_at
from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import address_of, copy_pair, floats, holds_floats, ints, like, local_floats, reals, shift
from voxfeed.kernels.resample import store
from voxfeed.kernels.rows import *

_RUN, _PAIRS = 256, 512


@subroutine
def _nearest_exact(index: int, step: float) -> float:
    """Rounded as by torch's `nearest-exact`."""
    return float(np.floor(np.float32((index + 0.5) * np.float32(step) - 0.5) + np.float32(0.5)))


@subroutine
def _taps(row: Any, axis: int, address: int) -> tuple[Any, Any, int, int]:
    """Writes at that address, for each result along an axis, its first voxel of the box and a weight for each tap.

    Returns those two tables, the even number of taps, and where the tables end. `weights[t * count + i]` is tap `t` of
    result `i`. With antialiasing they are a triangle as wide as two results, cut at the edges, as in Pillow and torch.
    """
    real, start = reals(row), row[START + 1 + axis]
    count, step = row[STOP + 1 + axis] - start, real[MATRIX + 5 * axis]
    widens = row[OPTIONS] & ANTIALIAS != 0 and step > 1
    taps = (math.ceil(2 * step) + 1) // 2 * 2 if widens else 2
    firsts, weights = ints(address), floats(address + 4 * count)
    for i in range(count):
        bounds = shift(real, (FRAME if 0 <= start + i < row[SIZE + axis] else BOUNDS) + 2 * axis)
        position = step * (start + i) + real[MATRIX + 4 * axis + 3]
        if row[OPTIONS] & NEAREST_VOXEL and row[OPTIONS] & PLAIN_RESIZE:
            position = _nearest_exact(start + i, step) if real[MATRIX + 4 * axis + 3] == (step - 1) / 2 else position
        position = min(max(position, bounds[0]), bounds[1])
        first = np.floor(position + HALF if row[OPTIONS] & NEAREST_VOXEL else position)
        share = np.float32(position - first)
        weights[i], weights[count + i] = np.float32(1) - share, share
        if widens:
            first, total = max(np.floor(position - step) + 1, bounds[0]), 0.0
            for tap in range(2 * taps):  # once to sum them, and once to write them
                at = first + tap % taps
                weight = max(1 - abs(at - position) / step, 0.0) if at <= bounds[1] else 0.0
                total += weight if tap < taps else 0.0
                weights[tap % taps * count + i] = weight / total
        firsts[i] = int(first) - row[BOX_START + 1 + axis]
    return firsts, weights, taps, address + 4 * count * (taps + 1)


@subroutine
def _add_gained(given: Any, terms: Any, weight: np.float32, line: Any, length: int, is_first: bool) -> None:
    """In float32, which is twice as quick. Values count from a whole number near the gain's zero, which is exact."""
    whole = np.rint(min(max(-terms[1] / terms[0], -65536.0), 65536.0)) if terms[0] else 0.0
    pivot, scale, rest = np.float32(whole), np.float32(terms[0]), np.float32(whole * terms[0] + terms[1])
    keeps_zeros = terms[2] > terms[3]
    low, high = np.float32(min(terms[2], terms[3])), np.float32(max(terms[2], terms[3]))
    for x in range(length):
        value = (np.float32(given[x]) - pivot) * scale + rest
        value = low if value < low else value
        value = high if value > high else value
        value = np.float32(0) if keeps_zeros & (given[x] == 0) else value
        line[x] = value * weight if is_first else line[x] + value * weight


@Operation
def separable(row: Any, kind: Any) -> int:
    """To float32. Rows are summed first, which vectorises, and then neighbours along X, a pair at a time.

    A gain is for the input, which is then of integers.
    """
    depth, height, width = (
        row[STOP + 1] - row[START + 1],
        row[STOP + 2] - row[START + 2],
        row[STOP + 3] - row[START + 3],
    )
    z_firsts, z_weights, z_taps, end = _taps(row, 0, row[SPACE])
    y_firsts, y_weights, y_taps, end = _taps(row, 1, end)
    x_firsts, x_weights, x_taps, end = _taps(row, 2, end)
    line, length, across = floats(end), row[BOX_STOP + 3] - row[BOX_START + 3], row[OUT_STRIDES + 3]
    result, pairs, may_be_nan = local_floats(_RUN), local_floats(_PAIRS), holds_floats(kind)
    for x in range(length + x_taps):
        line[x] = 0
    for plane in range((row[STOP] - row[START]) * depth):
        c, z = plane // depth, plane % depth
        for y in range(height):
            is_first = True
            for z_tap in range(z_taps):
                above = row[SOURCE] + c * row[SOURCE_STRIDES] + (z_firsts[z] + z_tap) * row[SOURCE_STRIDES + 1]
                for y_tap in range(0, y_taps, 2):
                    a = z_weights[z_tap * depth + z] * y_weights[y_tap * height + y]
                    b = z_weights[z_tap * depth + z] * y_weights[(y_tap + 1) * height + y]
                    if a == 0 and b == 0:
                        continue
                    # A row without weight may be NaN, or lie past the box.
                    upper = like(kind, above + (y_firsts[y] + y_tap + (a == 0)) * row[SOURCE_STRIDES + 2])
                    lower = like(kind, address_of(upper) + row[SOURCE_STRIDES + 2])
                    if row[GAIN] and not may_be_nan:
                        terms = terms_at(row, row[START] + c, row[BOX_START + 1] + z_firsts[z] + z_tap)
                        _add_gained(upper, terms, a if b and a else a + b, line, length, is_first)
                        if a and b:
                            _add_gained(lower, terms, b, line, length, False)
                    elif a == 0 or b == 0:
                        for x in range(length):
                            line[x] = (np.float32(-0.0) if is_first else line[x]) + np.float32(upper[x]) * (a + b)
                    else:
                        for x in range(length):
                            added = np.float32(upper[x]) * a + np.float32(lower[x]) * b
                            line[x] = added if is_first else line[x] + added
                    is_first = False
            out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
            for first in range(0, width, _RUN):
                count, firsts = min(_RUN, width - first), shift(x_firsts, first)
                for tap in range(0, x_taps, 2):
                    shifted, lefts = shift(line, tap), shift(x_weights, tap * width + first)
                    for x in range(count):
                        copy_pair(pairs, x, shifted, firsts[x])
                    for x in range(count):
                        a, b, left, right = lefts[x], lefts[width + x], pairs[2 * x], pairs[2 * x + 1]
                        left = np.float32(0) if may_be_nan and a == 0 else left
                        right = np.float32(0) if may_be_nan and b == 0 else right
                        result[x] = result[x] + (left * a + right * b) if tap else left * a + right * b
                store(result, count, out + first * across, across)
    return 0


@Operation
def separable_nearest(row: Any, kind: Any) -> int:
    zs, _, _, end = _taps(row, 0, row[SPACE])
    ys, _, _, end = _taps(row, 1, end)
    xs, across = _taps(row, 2, end)[0], row[OUT_STRIDES + 3]
    for c in range(row[STOP] - row[START]):
        for z in range(row[STOP + 1] - row[START + 1]):
            plane = row[SOURCE] + c * row[SOURCE_STRIDES] + zs[z] * row[SOURCE_STRIDES + 1]
            for y in range(row[STOP + 2] - row[START + 2]):
                source = like(kind, plane + ys[y] * row[SOURCE_STRIDES + 2])
                out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                for x in range(row[STOP + 3] - row[START + 3]):
                    like(kind, out + x * across)[0] = source[xs[x]]
    return 0


@subroutine
def _coarse_pair(row: Any, axis: int, channel: int, index: int) -> tuple[int, int, np.float32]:
    """The two voxels of the box that a coarse grid keeps around an index, and the share of the second."""
    numbers = reals(row[NUMBERS] + 8 * (PARAMETERS + 3))
    size, coarse, origin = numbers[axis], numbers[3 * channel + 3 + axis], row[BOX_START + 1 + axis]
    position, low, high = (index + 0.5) * (coarse / size) - 0.5, float(origin), row[BOX_STOP + 1 + axis] - 1.0
    if 0 <= index < size:  # a patch's own voxels do not depend on its surroundings
        position, high = min(max(position, 0.0), coarse - 1), min(high, size - 1)
    whole = math.floor(position)
    first = min(max(_nearest_exact(whole, size / coarse), low), high)
    second = min(max(_nearest_exact(whole + (position > whole), size / coarse), low), high)
    return int(first) - origin, int(second) - origin, np.float32(position - whole)


@Operation
def coarsen(row: Any, _: Any) -> int:
    """Shrinks float32 by the nearest voxel and enlarges it linearly, in one pass.

    Its numbers are three margins, the size of the frame, and the coarse size for each channel.
    """
    width, length, across = row[STOP + 3] - row[START + 3], row[SOURCE_STRIDES + 2] // 4, row[OUT_STRIDES + 3]
    lefts, rights, shares = ints(row[SPACE]), ints(row[SPACE] + 4 * width), floats(row[SPACE] + 8 * width)
    line, result = shift(shares, width), local_floats(_RUN)
    for c in range(row[STOP] - row[START]):
        for x in range(width):
            lefts[x], rights[x], shares[x] = _coarse_pair(row, 2, row[START] + c, row[START + 3] + x)
        for z in range(row[STOP + 1] - row[START + 1]):
            front, back, z_share = _coarse_pair(row, 0, row[START] + c, row[START + 1] + z)
            plane = row[SOURCE] + c * row[SOURCE_STRIDES] + front * row[SOURCE_STRIDES + 1]
            behind = (back - front) * row[SOURCE_STRIDES + 1] // 4
            for y in range(row[STOP + 2] - row[START + 2]):
                top, bottom, y_share = _coarse_pair(row, 1, row[START] + c, row[START + 2] + y)
                upper, lower = floats(plane + 4 * top * length), floats(plane + 4 * bottom * length)
                for x in range(length):
                    near = upper[x] + y_share * (lower[x] - upper[x])
                    far = upper[behind + x] + y_share * (lower[behind + x] - upper[behind + x])
                    line[x] = near + z_share * (far - near)
                out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                for first in range(0, width, _RUN):
                    for x in range(first, min(first + _RUN, width)):
                        result[x - first] = line[lefts[x]] + shares[x] * (line[rights[x]] - line[lefts[x]])
                    store(result, min(_RUN, width - first), out + first * across, across)
    return 0
