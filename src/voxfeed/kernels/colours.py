"""One pass each over a picture's pixels. All arrays are contiguous, and all but `planes` have one axis."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense


@Kernel
def to_planes(pixels: np.ndarray, planes: np.ndarray) -> None:
    """From interleaved samples to 2, 3 or 4 planes. Only a constant stride vectorises, so each has its loop."""
    given, count = dense(pixels), planes.shape[1]
    first, second, last = dense(planes[0]), dense(planes[1]), dense(planes[-1])
    if len(planes) == 2:
        for i in range(count):
            first[i], second[i] = given[2 * i], given[2 * i + 1]
    elif len(planes) == 3:
        for i in range(count):
            first[i], second[i], last[i] = given[3 * i], given[3 * i + 1], given[3 * i + 2]
    else:
        third = dense(planes[2])
        for i in range(count):
            first[i], second[i], third[i], last[i] = given[4 * i], given[4 * i + 1], given[4 * i + 2], given[4 * i + 3]


@Kernel
def to_grey(planes: np.ndarray, out: np.ndarray, rounding: float) -> None:
    """ITU-R 601, with Pillow's weights in units of 2 ** -16."""
    red, green, blue, grey = dense(planes[0]), dense(planes[1]), dense(planes[2]), dense(out)
    for i in range(len(grey)):
        grey[i] = (19595.0 * red[i] + 38470.0 * green[i] + 7471.0 * blue[i]) / 65536 + rounding


@Kernel
def look_up(indices: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """An index past an end of the table takes the entry there."""
    given, entries, found = dense(indices), dense(table), dense(out)
    for i in range(len(found)):
        found[i] = entries[np.uintp(min(max(int(given[i]), 0), len(entries) - 1))]


@Kernel
def inks_to_rgb(planes: np.ndarray, full: int) -> None:
    """CMYK becomes RGB in the first three planes."""
    black = dense(planes[3])
    for channel in range(3):
        ink = dense(planes[channel])
        for i in range(len(ink)):
            white = full - np.int64(black[i])
            ink[i] = white - (np.int64(ink[i]) * white + full // 2) // full
