"""Interpolation of one (Z, Y, X) channel.

A voxel's value is computed from its absolute index, so it does not depend on the window that it is part of.
`matrix` maps the index (z, y, x, 1) of the result to a position in the source. Any waves are added to that, and it is
then held within `bounds`. `phases[axis, wave]` holds a wave's cosines and sines along an axis of `out`.
Boxes have a row of two ends for each axis. `origin` is the index of `out[0, 0, 0]`. `terms` has rows of
(scale, offset, low, high), the gain to apply to the source.
"""

from typing import Any

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, helper

# Rounding errors must not decide which way an exact half goes.
HALF = 0.5 + 1e-9
_NO_OFFSET = (np.float32(-0.0),) * 3  # the compiler drops a sum with -0, but not with 0


@helper
def _store(row: np.ndarray, target: np.ndarray) -> None:
    if target.strides[0] == target.itemsize:
        written = dense(target)
        for x in range(len(row)):
            written[x] = row[x]
    elif target.strides[0] == -target.itemsize:
        written, last = dense(target[::-1]), np.uintp(len(row) - 1)
        for x in range(len(row)):
            written[x] = row[last - np.uintp(x)]
    else:
        for x in range(len(row)):
            target[x] = row[x]


@helper
def _row_start(matrix: np.ndarray, axis: int, z: int, y: int) -> float:
    return matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 3]


@helper
def _held(position: float, low: float, high: float) -> float:
    position = position if position > low else low
    return position if position < high else high


@helper
def _layout(window: np.ndarray) -> tuple[int, int, float]:
    """The steps between the planes and the rows of a flat source, and what its first voxel's indices sum to."""
    row_step = window[2, 1] - window[2, 0]
    plane_step = (window[1, 1] - window[1, 0]) * row_step
    return plane_step, row_step, np.float64(window[0, 0] * plane_step + window[1, 0] * row_step + window[2, 0])


@helper
def _lines(matrix: np.ndarray, bounds: np.ndarray, z: int, y: int) -> Any:
    """The (start, slope, lowest, highest) of a row's positions along each axis."""
    return (
        (_row_start(matrix, 0, z, y), matrix[0, 2], bounds[0, 0], bounds[0, 1]),
        (_row_start(matrix, 1, z, y), matrix[1, 2], bounds[1, 0], bounds[1, 1]),
        (_row_start(matrix, 2, z, y), matrix[2, 2], bounds[2, 0], bounds[2, 1]),
    )


@helper
def _position(lines: Any, x: np.int32, offset: Any) -> tuple[float, float, float]:
    a, b, c = lines
    return (
        _held(a[0] + a[1] * x + offset[0], a[2], a[3]),
        _held(b[0] + b[1] * x + offset[1], b[2], b[3]),
        _held(c[0] + c[1] * x + offset[2], c[2], c[3]),
    )


@helper
def _displace(phases: np.ndarray, amplitudes: np.ndarray, z: int, y: int, offsets: np.ndarray) -> None:
    """Sums the waves along one row, into a row of `offsets` for each axis."""
    table = dense(phases)
    for wave in range(len(amplitudes)):
        turn = complex(table[0, wave, 0, z], table[0, wave, 1, z]) * complex(table[1, wave, 0, y], table[1, wave, 1, y])
        for axis in range(len(offsets)):
            amplitude = amplitudes[wave, axis] * turn
            real, imaginary = np.float32(amplitude.real), np.float32(amplitude.imag)
            for x in range(offsets.shape[1]):
                before = offsets[axis, x] if wave else np.float32(0)
                offsets[axis, x] = before + (real * table[2, wave, 0, x] - imaginary * table[2, wave, 1, x])


@helper
def _pivoted(terms: np.ndarray) -> tuple[np.float32, np.float32, np.float32]:
    """A gain as `(value - pivot) * scale + rest`. With a whole pivot, a large offset cancels exactly in float32."""
    scale, offset = terms[0], terms[1]
    pivot = np.rint(_held(-offset / scale, -65536.0, 65536.0)) if scale else 0.0
    return np.float32(pivot), np.float32(scale), np.float32(offset + pivot * scale)


@helper
def _between(a: Any, b: Any, share: np.float32, may_be_nan: bool) -> np.float32:
    # A neighbour without weight may be NaN, or lie past the window.
    a, b = np.float32(a), np.float32(b)
    return a if may_be_nan and share == 0 else a + share * (b - a)


@Kernel
def trilinear(
    source: np.ndarray,
    pairs: np.ndarray,
    terms: np.ndarray,
    window: np.ndarray,
    matrix: np.ndarray,
    phases: np.ndarray | None,
    amplitudes: np.ndarray | None,
    bounds: np.ndarray,
    origin: np.ndarray,
    out: np.ndarray,
) -> None:
    """`pairs[i]` is voxels i and i + 1 of the flat source as one integer, so that one load fetches both.

    The source holds `window`, followed by one spare plane, row and voxel. The gain does not clip.
    """
    width = out.shape[2]
    plane_step, row_step, first = _layout(window)
    first_x, offsets = np.int32(origin[2]), np.empty((3, width), np.float32)
    index, result = np.empty(width, np.int32), np.empty(width, np.float32)
    z_shares, y_shares, x_shares = np.empty(width, np.float32), np.empty(width, np.float32), np.empty(width, np.float32)
    corners = np.empty((4, width), pairs.dtype)
    values, floats = corners.view(source.dtype), isinstance(source[0], np.float32)
    loads = np.lib.stride_tricks.as_strided(pairs, pairs.shape, (values.itemsize,))  # so that the stride is a constant
    below, behind, beyond = loads[row_step:], loads[plane_step:], loads[plane_step + row_step :]
    pivot, scale, rest = _pivoted(terms[0])
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            if phases is not None:
                _displace(phases, amplitudes, z, y, offsets)
            lines = _lines(matrix, bounds, origin[0] + z, origin[1] + y)
            for x in range(width):
                offset = _NO_OFFSET if phases is None else (offsets[0, x], offsets[1, x], offsets[2, x])
                at_z, at_y, at_x = _position(lines, np.int32(first_x + x), offset)
                plane, row, column = np.floor(at_z), np.floor(at_y), np.floor(at_x)
                z_shares[x], y_shares[x], x_shares[x] = at_z - plane, at_y - row, at_x - column
                index[x] = np.int32(plane * plane_step + row * row_step + (column - first))
            for x in range(width):
                at = np.uintp(np.uint32(index[x]))
                corners[0, x], corners[1, x] = loads[at], below[at]
                corners[2, x], corners[3, x] = behind[at], beyond[at]
            for x in range(width):
                across, left, right = x_shares[x], np.uintp(2 * x), np.uintp(2 * x + 1)
                near_top = _between(values[0, left], values[0, right], across, floats)
                near_bottom = _between(values[1, left], values[1, right], across, floats)
                far_top = _between(values[2, left], values[2, right], across, floats)
                far_bottom = _between(values[3, left], values[3, right], across, floats)
                near = _between(near_top, near_bottom, y_shares[x], floats)
                far = _between(far_top, far_bottom, y_shares[x], floats)
                result[x] = (_between(near, far, z_shares[x], floats) - pivot) * scale + rest
            _store(result, out[z, y])


@Kernel
def nearest(
    source: np.ndarray,
    window: np.ndarray,
    matrix: np.ndarray,
    phases: np.ndarray | None,
    amplitudes: np.ndarray | None,
    bounds: np.ndarray,
    origin: np.ndarray,
    out: np.ndarray,
) -> None:
    """As `trilinear`, from a flat contiguous source of the dtype of `out`."""
    width = out.shape[2]
    flat = dense(source)
    plane_step, row_step, first = _layout(window)
    first_x, offsets = np.int32(origin[2]), np.empty((3, width), np.float32)
    index = np.empty(width, np.int32)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            if phases is not None:
                _displace(phases, amplitudes, z, y, offsets)
            lines = _lines(matrix, bounds, origin[0] + z, origin[1] + y)
            for x in range(width):
                offset = _NO_OFFSET if phases is None else (offsets[0, x], offsets[1, x], offsets[2, x])
                at_z, at_y, at_x = _position(lines, np.int32(first_x + x), offset)
                plane, row, column = np.floor(at_z + HALF), np.floor(at_y + HALF), np.floor(at_x + HALF)
                index[x] = np.int32(plane * plane_step + row * row_step + (column - first))
            target = out[z, y]
            for x in range(width):
                target[x] = flat[np.uint32(index[x])]


@helper
def _is_inside(matrix: np.ndarray, box: np.ndarray, z: int, y: int, x: int) -> bool:
    for axis in range(3):
        position = _row_start(matrix, axis, z, y) + matrix[axis, 2] * x + HALF
        if position < box[axis, 0] or position >= box[axis, 1]:
            return False
    return True


@Kernel
def paint_outside(matrix: np.ndarray, box: np.ndarray, fill: np.ndarray, origin: np.ndarray, out: np.ndarray) -> None:
    """Writes `fill[0]` wherever the voxel nearest to the position lies outside `box`."""
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            # A box is convex, so what lies inside it is one run of the row.
            first, last = 0, out.shape[2] - 1
            while first <= last and not _is_inside(matrix, box, origin[0] + z, origin[1] + y, origin[2] + first):
                out[z, y, first] = fill[0]
                first += 1
            while last > first and not _is_inside(matrix, box, origin[0] + z, origin[1] + y, origin[2] + last):
                out[z, y, last] = fill[0]
                last -= 1


@Kernel
def paint_outside_bent(
    matrix: np.ndarray,
    phases: np.ndarray,
    amplitudes: np.ndarray,
    reach: np.ndarray,
    box: np.ndarray,
    fill: np.ndarray,
    origin: np.ndarray,
    out: np.ndarray,
) -> None:
    """As `paint_outside`, for rows that waves may take out of the box and back, by up to `reach`."""
    width = out.shape[2]
    offsets = np.empty((3, width), np.float32)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            is_displaced = False
            for axis in range(len(box)):
                start, slope = _row_start(matrix, axis, origin[0] + z, origin[1] + y) + HALF, matrix[axis, 2]
                low, high = box[axis, 0], box[axis, 1]
                ends = start + slope * origin[2], start + slope * (origin[2] + width - 1)
                if min(ends) - reach[axis] > low and max(ends) + reach[axis] < high:
                    continue
                if not is_displaced:
                    _displace(phases, amplitudes, z, y, offsets)
                    is_displaced = True
                for x in range(width):
                    position = start + slope * (origin[2] + x) + offsets[axis, x]
                    if position < low or position >= high:
                        out[z, y, x] = fill[0]


@helper
def _add_row(row: np.ndarray, terms: np.ndarray, weight: np.float32, total: np.ndarray, is_first: bool) -> None:
    pivot, scale, rest = _pivoted(terms)
    low, high = np.float32(terms[2]), np.float32(terms[3])
    for x in range(len(row)):
        value = (np.float32(row[x]) - pivot) * scale + rest
        value = low if value < low else value  # these comparisons let NaN through
        value = high if value > high else value
        total[x] = value * weight if is_first else total[x] + value * weight


@Kernel
def separable(
    source: np.ndarray,
    terms: np.ndarray,
    z_taps: np.ndarray,
    z_weights: np.ndarray,
    y_taps: np.ndarray,
    y_weights: np.ndarray,
    x_taps: np.ndarray,
    x_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filters a contiguous source, with one row of terms or one for each of its slices.

    Along an axis, result `i` is the sum over `t` of `weights[t, i] * source[taps[t, i]]`. The tables are contiguous,
    taps are unsigned, and a tap without weight repeats one that has weight. Of two taps, the second follows the first.
    """
    voxels, taps, weights = dense(source), dense(x_taps), dense(x_weights)
    line = np.zeros(source.shape[2] + 1, np.float32)
    line_pairs = np.lib.stride_tricks.as_strided(line[:2].view(np.uint64), (source.shape[2],), (4,))
    result, gathered = np.empty(out.shape[2], np.float32), np.empty(out.shape[2], np.uint64)
    values = gathered.view(np.float32)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            is_first = True
            for z_tap in range(len(z_taps)):
                plane = z_taps[z_tap, z]
                for y_tap in range(len(y_taps)):
                    weight = z_weights[z_tap, z] * y_weights[y_tap, y]
                    if weight != 0:
                        gain = terms[min(plane, len(terms) - 1)]
                        _add_row(voxels[plane, y_taps[y_tap, y]], gain, weight, line, is_first)
                        is_first = False
            if len(taps) == 2:
                for x in range(len(result)):
                    gathered[x] = line_pairs[taps[0, x]]
                for x in range(len(result)):
                    left, right, share = values[np.uintp(2 * x)], values[np.uintp(2 * x + 1)], weights[1, x]
                    right = right if share != 0 else np.float32(0)  # without weight it may be NaN, or lie past the row
                    result[x] = left * weights[0, x] + right * share
            else:
                for x in range(len(result)):
                    result[x] = line[taps[0, x]] * weights[0, x]
                for tap in range(1, len(taps)):
                    for x in range(len(result)):
                        result[x] += line[taps[tap, x]] * weights[tap, x]
            _store(result, out[z, y])
