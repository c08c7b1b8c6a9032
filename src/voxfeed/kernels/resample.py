"""Interpolation of one (Z, Y, X) channel.

A voxel's value is computed from its absolute index, so it does not depend on the window that it is part of.
`matrix` maps the index (z, y, x, 1) of the result to a position in the source, which is then held within `bounds`.
"""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, helper


@helper
def _store(row: np.ndarray, target: np.ndarray) -> None:
    if target.strides[0] == target.itemsize:
        written = dense(target)
        for x in range(len(row)):
            written[x] = row[x]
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
def _between(a: np.float32, b: np.float32, share: np.float32) -> np.float32:
    # A neighbour without weight may be NaN, or lie past the window.
    return a if share == 0 else a + share * (b - a)


@Kernel
def trilinear(
    pairs: np.ndarray, window: np.ndarray, matrix: np.ndarray, bounds: np.ndarray, origin: np.ndarray, out: np.ndarray
) -> None:
    """`pairs[i]` is float32 voxels i and i + 1 of the flat source as one uint64, so that one load fetches both.

    The source holds `window` (starts, then stops), followed by one spare plane, row and voxel.
    `origin` is the index of `out[0, 0, 0]`.
    """
    width = out.shape[2]
    row_step = np.int32(window[1, 2] - window[0, 2])
    plane_step = np.int32((window[1, 1] - window[0, 1]) * row_step)
    xs = np.arange(origin[2], origin[2] + width).astype(np.float64)
    index = np.empty(width, np.int32)
    shares = np.empty((3, width), np.float32)
    corners = np.empty((4, width), np.uint64)
    values = corners.view(np.float32)
    result = np.empty(width, np.float32)
    below, behind = np.uintp(row_step), np.uintp(plane_step)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            index[:] = 0
            for axis in range(3):
                start, slope = _row_start(matrix, axis, origin[0] + z, origin[1] + y), matrix[axis, 2]
                low, high, first = bounds[0, axis], bounds[1, axis], np.float64(window[0, axis])
                step = plane_step if axis == 0 else row_step if axis == 1 else np.int32(1)
                share = shares[axis]
                for x in range(width):
                    position = _held(start + slope * xs[x], low, high)
                    whole = np.floor(position)
                    share[x] = position - whole
                    index[x] += np.int32(np.int32(whole - first) * step)
            for x in range(width):
                at = np.uintp(np.uint32(index[x]))
                corners[0, x] = pairs[at]
                corners[1, x] = pairs[at + below]
                corners[2, x] = pairs[at + behind]
                corners[3, x] = pairs[at + behind + below]
            for x in range(width):
                across, left, right = shares[2, x], np.uintp(2 * x), np.uintp(2 * x + 1)
                near = _between(
                    _between(values[0, left], values[0, right], across),
                    _between(values[1, left], values[1, right], across),
                    shares[1, x],
                )
                far = _between(
                    _between(values[2, left], values[2, right], across),
                    _between(values[3, left], values[3, right], across),
                    shares[1, x],
                )
                result[x] = _between(near, far, shares[0, x])
            _store(result, out[z, y])


# Rounding errors must not decide which way an exact half goes.
HALF = 0.5 + 1e-9


@Kernel
def nearest(
    source: np.ndarray, window: np.ndarray, matrix: np.ndarray, bounds: np.ndarray, origin: np.ndarray, out: np.ndarray
) -> None:
    """As `trilinear`, from a flat contiguous source of the dtype of `out`."""
    width = out.shape[2]
    flat = dense(source)
    row_step = window[1, 2] - window[0, 2]
    plane_step = (window[1, 1] - window[0, 1]) * row_step
    first = np.float64(window[0, 0] * plane_step + window[0, 1] * row_step + window[0, 2])
    xs = np.arange(origin[2], origin[2] + width).astype(np.float64)
    index = np.empty(width, np.int32)
    z_slope, y_slope, x_slope = matrix[0, 2], matrix[1, 2], matrix[2, 2]
    z_low, y_low, x_low = bounds[0, 0], bounds[0, 1], bounds[0, 2]
    z_high, y_high, x_high = bounds[1, 0], bounds[1, 1], bounds[1, 2]
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            z_start = _row_start(matrix, 0, origin[0] + z, origin[1] + y)
            y_start = _row_start(matrix, 1, origin[0] + z, origin[1] + y)
            x_start = _row_start(matrix, 2, origin[0] + z, origin[1] + y)
            for x in range(width):
                at_z = np.floor(_held(z_start + z_slope * xs[x], z_low, z_high) + HALF)
                at_y = np.floor(_held(y_start + y_slope * xs[x], y_low, y_high) + HALF)
                at_x = np.floor(_held(x_start + x_slope * xs[x], x_low, x_high) + HALF)
                index[x] = np.int32(at_z * plane_step + at_y * row_step + (at_x - first))
            target = out[z, y]
            for x in range(width):
                target[x] = flat[np.uint32(index[x])]


@helper
def _is_inside(matrix: np.ndarray, box: np.ndarray, z: int, y: int, x: int) -> bool:
    for axis in range(3):
        position = _row_start(matrix, axis, z, y) + matrix[axis, 2] * x + HALF
        if position < box[0, axis] or position >= box[1, axis]:
            return False
    return True


@Kernel
def paint_outside(matrix: np.ndarray, box: np.ndarray, fill: np.ndarray, origin: np.ndarray, out: np.ndarray) -> None:
    """Writes `fill[0]` wherever the voxel nearest to the position lies outside `box` (starts, then stops)."""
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


@helper
def _weighted_sum(rows: np.ndarray, taps: np.ndarray, weights: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Sums some rows of a dense 2D array into `total`, or returns the one row that has all the weight."""
    first, weight = rows[taps[0]], weights[0]
    if weight == 1:
        return first
    for x in range(len(total)):
        total[x] = first[x] * weight
    for tap in range(1, len(taps)):
        row, weight = rows[taps[tap]], weights[tap]
        if weight != 0:
            for x in range(len(total)):
                total[x] += row[x] * weight
    return total


@Kernel
def separable(
    source: np.ndarray,
    z_taps: np.ndarray,
    z_weights: np.ndarray,
    y_taps: np.ndarray,
    y_weights: np.ndarray,
    x_taps: np.ndarray,
    x_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filters a contiguous float32 source along each axis in turn.

    Along an axis, result `i` is the sum over `t` of `weights[t, i] * source[taps[t, i]]`. The tables are contiguous,
    taps are unsigned, and a tap without weight repeats one that has weight.
    """
    depth, height, width = source.shape
    planes = dense(source).reshape(depth, height * width)
    plane = np.empty(height * width if len(z_taps) > 1 else 0, np.float32)
    row = np.empty(width, np.float32)
    result = np.empty(out.shape[2], np.float32)
    taps, weights = dense(x_taps), dense(x_weights)
    for z in range(out.shape[0]):
        rows = _weighted_sum(planes, z_taps[:, z], z_weights[:, z], plane).reshape(height, width)
        for y in range(out.shape[1]):
            line = _weighted_sum(rows, y_taps[:, y], y_weights[:, y], row)
            if len(taps) == 2:
                for x in range(len(result)):
                    result[x] = line[taps[0, x]] * weights[0, x] + line[taps[1, x]] * weights[1, x]
            else:
                for x in range(len(result)):
                    result[x] = line[taps[0, x]] * weights[0, x]
                for tap in range(1, len(taps)):
                    for x in range(len(result)):
                        result[x] += line[taps[tap, x]] * weights[tap, x]
            _store(result, out[z, y])
