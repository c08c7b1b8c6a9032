"""Painting polygons into a window of a label map."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, helper


@helper
def _meets(bounds: np.ndarray, window: np.ndarray) -> bool:
    """Both are the starts and then the stops of (z, y, x)."""
    meets = True
    for axis in range(3):
        meets &= bounds[axis] < window[axis + 3] and window[axis] < bounds[axis + 3]
    return meets


@Kernel
def find_polygons(
    bounds: np.ndarray, clusters: np.ndarray, cluster_bounds: np.ndarray, window: np.ndarray, found: np.ndarray
) -> int:
    """Counts those whose bounds meet the window, and lists as many as `found` has room for."""
    count = 0
    for cluster in range(len(clusters)):
        if _meets(cluster_bounds[cluster], window):
            for polygon in clusters[cluster]:
                if polygon >= 0 and _meets(bounds[polygon], window):
                    if count < len(found):
                        found[count] = polygon
                    count += 1
    return count


@helper
def _mark_edge(a: np.ndarray, b: np.ndarray, top: int, bottom: int, left: int, width: int, marks: np.ndarray) -> None:
    """In each row whose centre it crosses, flips the mark of the first pixel whose centre is not left of it."""
    x0, y0, x1, y1 = a[0], a[1], b[0], b[1]
    if y0 > y1:  # so that an edge gives the same pixels in both directions, and neighbours neither overlap nor part
        x0, y0, x1, y1 = x1, y1, x0, y0
    for y in range(max(top, int(np.ceil(y0 - 0.5))), min(bottom, int(np.ceil(y1 - 0.5)))):
        x = int(np.ceil(x0 + (y + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5)) - left
        if x < width:
            marks[(y - top) * width + max(x, 0)] ^= 1


@Kernel
def paint_polygons(
    chosen: np.ndarray,
    points: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    values: np.ndarray,
    stretch: int,
    stretch_rows: np.ndarray,
    window: np.ndarray,
    marks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Even-odd, a band of rows at a time. `marks` holds at least a row, and is zeros before and after."""
    for polygon in chosen:
        box, value, first, last = bounds[polygon], values[polygon], starts[polygon], starts[polygon + 1] - 1
        left, stop = max(box[2], window[2]), min(box[4], window[4])
        width = min(box[5], window[5]) - left
        band = len(marks) // width
        for top in range(max(box[1], window[1]), stop, band):
            bottom = min(top + band, stop)
            for part in range(first // stretch, last // stretch + 1):
                if stretch_rows[part, 0] < bottom and top < stretch_rows[part, 1]:
                    for i in range(max(first, part * stretch), min(last, (part + 1) * stretch)):
                        _mark_edge(points[i], points[i + 1], top, bottom, left, width, marks)
            for y in range(top, bottom):
                flips = dense(marks[(y - top) * width : (y - top + 1) * width])
                row = dense(out[box[0] - window[0], y - window[1], left - window[2] :])
                inside = 0
                for x in range(width):
                    inside ^= flips[x]
                    flips[x] = inside
                for x in range(width):
                    row[x] = value if flips[x] else row[x]
                    flips[x] = 0
