"""Interpolation at positions that a matrix and a bend give, and the painting of what lies beyond a wall.

A voxel's value is computed from its absolute index, so it does not depend on the window that it is part of. Rows are
taken in runs, each in a few simple loops that the compiler can vectorise.
"""

import math
from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, helper, subroutine
from voxfeed.kernels.pointers import (
    copy_pair,
    floats,
    holds_floats,
    item_bytes,
    like,
    local_floats,
    local_ints,
    local_like,
    opaque,
    reals,
    shift,
)
from voxfeed.kernels.rows import *

_RUN, _PAIRS, _RUNS = 256, 512, 768
_AMPLITUDES = 6 * WAVE_COUNT


@Operation
def phases(row: Any, _: Any) -> int:
    """Writes a bend's tables: each wave's amplitudes in the input, then its cosines and sines along each axis."""
    real, table = reals(row), floats(row[SPACE])
    for wave in range(opaque(WAVE_COUNT)):
        given, along = reals(row[WAVES] + 72 * wave), shift(table, _AMPLITUDES)
        for axis in range(opaque(4)):
            to = shift(real, TO_BEND + axis)
            rate = given[0] * to[0] + given[1] * to[4] + given[2] * to[8]
            count = row[STOP + 1 + axis] - row[START + 1 + axis] if axis < 3 else 0
            for i in range(count):
                angle = rate * (row[START + 1 + axis] + i)
                along[2 * wave * count + i], along[(2 * wave + 1) * count + i] = math.cos(angle), math.sin(angle)
            along = shift(along, 2 * WAVE_COUNT * count)
        for axis in range(3):
            turn = shift(real, FROM_BEND + 4 * axis)
            a = turn[0] * given[3] + turn[1] * given[5] + turn[2] * given[7]
            b = turn[0] * given[4] + turn[1] * given[6] + turn[2] * given[8]
            table[6 * wave + 2 * axis] = a * math.cos(rate) - b * math.sin(rate)
            table[6 * wave + 2 * axis + 1] = a * math.sin(rate) + b * math.cos(rate)
    return 0


@subroutine
def _displace(row: Any, axis: int, z: int, y: int, first: int, count: int, offsets: Any) -> None:
    """Sums the waves along a run. Its indices count from the window's start."""
    depth, height = row[STOP + 1] - row[START + 1], row[STOP + 2] - row[START + 2]
    width, table = row[STOP + 3] - row[START + 3], floats(row[SPACE])
    for x in range(count):
        offsets[x] = 0
    for wave in range(opaque(WAVE_COUNT)):
        zs = shift(table, _AMPLITUDES + 2 * wave * depth + z)
        ys = shift(table, _AMPLITUDES + 2 * (WAVE_COUNT * depth + wave * height) + y)
        xs = shift(table, _AMPLITUDES + 2 * (WAVE_COUNT * (depth + height) + wave * width) + first)
        cosine, sine = zs[0] * ys[0] - zs[depth] * ys[height], zs[0] * ys[height] + zs[depth] * ys[0]
        a, b = table[6 * wave + 2 * axis], table[6 * wave + 2 * axis + 1]
        a, b = a * cosine - b * sine, a * sine + b * cosine
        for x in range(count):
            offsets[x] += a * xs[x] - b * xs[width + x]


@helper
def _row_start(row: Any, axis: int, z: int, y: int) -> float:
    line = shift(reals(row), MATRIX + 4 * axis)
    return line[0] * (row[START + 1] + z) + line[1] * (row[START + 2] + y) + line[3]


@helper
def _between(a: Any, b: Any, share: np.float32, may_be_nan: bool) -> np.float32:
    # A neighbour without weight may be NaN, or lie past the window.
    a, b = np.float32(a), np.float32(b)
    return a if may_be_nan and share == 0 else a + share * (b - a)


@subroutine
def _locate(row: Any, z: int, y: int, first: int, count: int, wholes: Any, rests: Any, index: Any, shares: Any) -> None:
    """The voxel before each position of a run, and the position's share of the way to the next along each axis.

    A position is a whole number and a float32, which is as exact as a float64 and twice as quick. `wholes` and `rests`
    hold what X adds to it.
    """
    real, places, size = reals(row), local_ints(_RUN), row[SOURCE_STRIDES + 3]
    for x in range(count):
        index[x] = 0
    for axis in range(opaque(3)):
        start, origin = _row_start(row, axis, z, y), row[BOX_START + 1 + axis]
        whole, rest = np.int32(math.floor(start) - origin), np.float32(start - math.floor(start))
        own_wholes, own_rests, share = shift(wholes, axis * _RUN), shift(rests, axis * _RUN), shift(shares, axis * _RUN)
        if row[WAVES]:
            _displace(row, axis, z, y, first, count, share)
            for x in range(count):
                share[x] += own_rests[x]
            own_rests = share
        stride, slope = np.int32(row[SOURCE_STRIDES + 1 + axis] // size), real[MATRIX + 4 * axis + 2]
        for x in range(count):
            total = own_rests[x] + rest
            carried = np.floor(total)
            places[x] = np.int32(np.int32(carried) + own_wholes[x] + whole)
            share[x] = total - carried
        a, b = start + slope * (row[START + 3] + first), start + slope * (row[START + 3] + first + count - 1)
        low, high, margin = real[BOUNDS + 2 * axis], real[BOUNDS + 2 * axis + 1], real[MARGIN + axis]
        if min(a, b) - margin < low or max(a, b) + margin > high:
            least, least_share = np.int32(math.floor(low) - origin), np.float32(low - math.floor(low))
            most, most_share = np.int32(math.floor(high) - origin), np.float32(high - math.floor(high))
            for x in range(count):
                place, part = places[x], share[x]
                below = (place < least) | ((place == least) & (part < least_share))
                above = (place > most) | ((place == most) & (part > most_share))
                places[x] = least if below else most if above else place
                share[x] = least_share if below else most_share if above else part
        for x in range(count):
            index[x] = np.int32(index[x] + places[x] * stride)


@Operation
def trilinear(row: Any, kind: Any) -> int:
    """To float32. Within half a voxel of the bounds the edge's value holds. The source is followed by spare room."""
    wholes, rests, shares = local_ints(_RUNS), local_floats(_RUNS), local_floats(_RUNS)
    index, near, far = local_ints(_RUN), local_floats(_RUN), local_floats(_RUN)
    tops, bottoms, may_be_nan = local_like(kind, _PAIRS), local_like(kind, _PAIRS), holds_floats(kind)
    planes = opaque(2 if reals(row)[MARGIN] else 1)
    behind = row[SOURCE_STRIDES + 1] if row[BOX_STOP + 1] - row[BOX_START + 1] > 1 else 0
    width, across = row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3]
    for first in range(0, width, _RUN):
        count = min(_RUN, width - first)
        for entry in range(3 * count):
            axis, x = entry // count, entry % count
            added = reals(row)[MATRIX + 4 * axis + 2] * (row[START + 3] + first + x)
            wholes[axis * _RUN + x], rests[axis * _RUN + x] = math.floor(added), added - math.floor(added)
        for z in range(row[STOP + 1] - row[START + 1]):
            for y in range(row[STOP + 2] - row[START + 2]):
                _locate(row, z, y, first, count, wholes, rests, index, shares)
                for c in range(row[STOP] - row[START]):
                    for plane in range(planes):
                        top = like(kind, row[SOURCE] + c * row[SOURCE_STRIDES] + plane * behind)
                        bottom = shift(top, row[SOURCE_STRIDES + 2] // item_bytes(kind))
                        for x in range(count):
                            copy_pair(tops, x, top, index[x])
                            copy_pair(bottoms, x, bottom, index[x])
                        values = far if plane else near
                        for x in range(count):
                            upper = _between(tops[2 * x], tops[2 * x + 1], shares[_PAIRS + x], may_be_nan)
                            lower = _between(bottoms[2 * x], bottoms[2 * x + 1], shares[_PAIRS + x], may_be_nan)
                            values[x] = _between(upper, lower, shares[_RUN + x], may_be_nan)
                    for x in range(count if planes == 2 else 0):
                        near[x] = _between(near[x], far[x], shares[x], may_be_nan)
                    out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                    store(near, count, out + first * across, across)
    return 0


@subroutine
def store(values: Any, count: int, out: int, stride: int) -> None:
    """Writes a run of float32."""
    target = floats(out)
    if stride == 4:
        for x in range(count):
            target[x] = values[x]
    elif stride == -4:
        for x in range(count):
            target[-x] = values[x]
    else:
        for x in range(count):
            floats(out + x * stride)[0] = values[x]


@subroutine
def _locate_nearest(row: Any, z: int, y: int, first: int, count: int, index: Any) -> None:
    """In float64, so that labels at exactly half way all go the same way."""
    real, offsets, first_x = reals(row), local_floats(_RUN), np.int32(row[START + 3] + first)
    for x in range(count):
        index[x] = 0
    for axis in range(opaque(3)):
        start, slope = _row_start(row, axis, z, y), real[MATRIX + 4 * axis + 2]
        origin, stride = row[BOX_START + 1 + axis], np.int32(row[SOURCE_STRIDES + 1 + axis] // row[SOURCE_STRIDES + 3])
        least = np.int32(math.floor(real[BOUNDS + 2 * axis] + HALF))
        most = np.int32(math.floor(real[BOUNDS + 2 * axis + 1] + HALF))
        if row[WAVES]:
            _displace(row, axis, z, y, first, count, offsets)
            for x in range(count):
                place = np.int32(np.floor(start + slope * np.int32(first_x + x) + offsets[x] + HALF))
                index[x] = np.int32(index[x] + (min(max(place, least), most) - origin) * stride)
        else:
            for x in range(count):
                place = np.int32(np.floor(start + slope * np.int32(first_x + x) + HALF))
                index[x] = np.int32(index[x] + (min(max(place, least), most) - origin) * stride)


@Operation
def nearest(row: Any, kind: Any) -> int:
    index, width, across = local_ints(_RUN), row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3]
    for z in range(row[STOP + 1] - row[START + 1]):
        for y in range(row[STOP + 2] - row[START + 2]):
            for first in range(0, width, _RUN):
                count = min(_RUN, width - first)
                _locate_nearest(row, z, y, first, count, index)
                for c in range(row[STOP] - row[START]):
                    source = like(kind, row[SOURCE] + c * row[SOURCE_STRIDES])
                    out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                    for x in range(count):
                        like(kind, out + (first + x) * across)[0] = source[index[x]]
    return 0


@helper
def _is_inside(row: Any, z: int, y: int, x: int) -> bool:
    real = reals(row)
    for axis in range(3):
        position = _row_start(row, axis, z, y) + real[MATRIX + 4 * axis + 2] * (row[START + 3] + x) + HALF
        if position < real[FRAME + 2 * axis] or position >= real[FRAME + 2 * axis + 1]:
            return False
    return True


@Operation
def paint(row: Any, kind: Any) -> int:
    """Writes the value at NUMBERS wherever the voxel nearest to the position lies outside the box in FRAME."""
    fill, width, across = like(kind, row[NUMBERS])[0], row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3]
    for z in range(row[STOP + 1] - row[START + 1]):
        for y in range(row[STOP + 2] - row[START + 2]):
            first, stop = 0, width  # a box is convex, so what lies inside it is one run of the row
            while first < stop and not _is_inside(row, z, y, first):
                first += 1
            while stop > first and not _is_inside(row, z, y, stop - 1):
                stop -= 1
            for c in range(row[STOP] - row[START]):
                out = row[OUT] + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                for x in range(first + width - stop):
                    like(kind, out + (x if x < first else x - first + stop) * across)[0] = fill
    return 0


@Operation
def paint_bent(row: Any, kind: Any) -> int:
    """As `paint`, for rows that waves may take out of the box and back."""
    fill, width, across = like(kind, row[NUMBERS])[0], row[STOP + 3] - row[START + 3], row[OUT_STRIDES + 3]
    real, offsets = reals(row), local_floats(_RUN)
    for z in range(row[STOP + 1] - row[START + 1]):
        for y in range(row[STOP + 2] - row[START + 2]):
            for entry in range(3 * ((width + _RUN - 1) // _RUN)):
                axis, first = entry % 3, entry // 3 * _RUN
                start, slope = _row_start(row, axis, z, y), real[MATRIX + 4 * axis + 2]
                low, high, margin = real[FRAME + 2 * axis], real[FRAME + 2 * axis + 1], real[MARGIN + axis]
                a, b = start + slope * row[START + 3] + HALF, start + slope * (row[STOP + 3] - 1) + HALF
                if min(a, b) - margin > low and max(a, b) + margin < high:
                    continue
                _displace(row, axis, z, y, first, min(_RUN, width - first), offsets)
                out = row[OUT] + z * row[OUT_STRIDES + 1] + y * row[OUT_STRIDES + 2]
                for x in range(first, min(first + _RUN, width)):
                    position = start + slope * (row[START + 3] + x) + offsets[x - first] + HALF
                    for c in range(row[STOP] - row[START] if position < low or position >= high else 0):
                        like(kind, out + c * row[OUT_STRIDES] + x * across)[0] = fill
    return 0
