"""Boxes with real corners: a (lowest, highest) position for each of Z, Y and X.

In plain Python, which for six numbers is several times quicker than NumPy, and this runs with the GIL held.
"""

from collections.abc import Sequence

import numpy as np

from voxfeed.util.windows import Window

Bounds = list[tuple[float, float]]


def centres(window: Window) -> Bounds:
    return [(s.start, s.stop - 1) for s in window]


def moved(matrix: np.ndarray, bounds: Bounds) -> Bounds:
    """The bounds of a box once it has been through a matrix."""
    (z0, z1), (y0, y1), (x0, x1) = bounds
    z, y, x, depth, height, width = (z0 + z1) / 2, (y0 + y1) / 2, (x0 + x1) / 2, z1 - z0, y1 - y0, x1 - x0
    result = []
    for a, b, c, shift in matrix.tolist()[:3]:
        middle, half = a * z + b * y + c * x + shift, (abs(a) * depth + abs(b) * height + abs(c) * width) / 2
        result.append((middle - half, middle + half))
    return result


def grown(bounds: Bounds, margins: Sequence[float]) -> Bounds:
    return [(low - margin, high + margin) for (low, high), margin in zip(bounds, margins, strict=True)]


def clipped(bounds: Bounds, limits: Bounds) -> Bounds:
    return [(min(max(low, a), b), min(max(high, a), b)) for (low, high), (a, b) in zip(bounds, limits, strict=True)]
