"""Painting Gaussians into a window of a heat map."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense


@Kernel
def paint_gaussians(
    centres: np.ndarray,
    channels: np.ndarray,
    sigmas: np.ndarray,
    radii: np.ndarray,
    corner: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Raises a (C, Z, Y, X) window at `corner` to each Gaussian. `weights` has room for a line along each axis."""
    spans = np.empty((3, 2), np.int64)
    for point in range(len(centres)):
        is_seen = 0 <= channels[point] < len(out)
        for axis in range(3):
            centre, start, length = centres[point, axis], corner[axis], out.shape[1 + axis]
            spans[axis, 0] = min(max(np.ceil(centre - radii[axis]) - start, 0), length)
            spans[axis, 1] = min(max(np.floor(centre + radii[axis]) + 1 - start, 0), length)
            is_seen &= spans[axis, 0] < spans[axis, 1]
        if not is_seen:
            continue
        for axis in range(3):
            for i in range(spans[axis, 0], spans[axis, 1]):
                distance = (i + corner[axis] - centres[point, axis]) / sigmas[axis]
                weights[axis, i] = np.exp(-0.5 * distance * distance)
        left, right = spans[2, 0], spans[2, 1]
        line = dense(weights[2, left:right])
        for z in range(spans[0, 0], spans[0, 1]):
            for y in range(spans[1, 0], spans[1, 1]):
                row, height = dense(out[channels[point], z, y, left:right]), weights[0, z] * weights[1, y]
                for x in range(len(line)):
                    row[x] = max(row[x], height * line[x])
