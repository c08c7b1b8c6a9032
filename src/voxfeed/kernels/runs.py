"""Painting run-length masks into a window of a label map."""

import numpy as np

from voxfeed.kernels.jit import Kernel

_STRETCH = 512  # of each line at a time, so that the rows that columns write across stay in the processor's cache


@Kernel
def paint_runs(
    edges: np.ndarray,
    firsts: np.ndarray,
    bounds: np.ndarray,
    values: np.ndarray,
    lines: int,
    length: int,
    corner: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` is (slices, lines, places on a line) from `corner`. A mask's edges are its runs' starts and stops."""
    for mask in range(len(values)):
        box, own, value = bounds[mask], edges[firsts[mask] : firsts[mask + 1]], values[mask]
        end = min(box[5], corner[2] + out.shape[2])
        for z in range(max(box[0], corner[0]), min(box[3], corner[0] + out.shape[0])):
            for begin in range(max(box[2], corner[2]), end, _STRETCH):
                for line in range(max(box[1], corner[1]), min(box[4], corner[1] + out.shape[1])):
                    origin = (z * lines + line) * length
                    start, stop = origin + begin, origin + min(begin + _STRETCH, end)
                    run, beyond = 0, len(own) // 2
                    while run < beyond:
                        middle = (run + beyond) // 2
                        if own[2 * middle + 1] <= start:
                            run = middle + 1
                        else:
                            beyond = middle
                    while 2 * run < len(own) and own[2 * run] < stop:
                        for place in range(max(own[2 * run], start), min(own[2 * run + 1], stop)):
                            out[z - corner[0], line - corner[1], place - origin - corner[2]] = value
                        run += 1
