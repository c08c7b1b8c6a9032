"""Windows: boxes of voxels, as tuples of slices with explicit starts and stops."""

import itertools
import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
Window = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Window:
    return tuple([slice(0, n) for n in shape])


def size_of(window: Window) -> Shape:
    return tuple([s.stop - s.start for s in window])


def largest_shape(shapes: Sequence[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def overlap(a: Window, b: Window) -> Window | None:
    common = tuple([slice(max(s.start, t.start), min(s.stop, t.stop)) for s, t in zip(a, b, strict=True)])
    return common if all([s.start < s.stop for s in common]) else None  # noqa: C419  a list is quicker


def relative(inner: Window, outer: Window) -> Window:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple([slice(s.start - o.start, s.stop - o.start) for s, o in zip(inner, outer, strict=True)])


def cells(window: Window, cell: Sequence[int]) -> Iterator[Window]:
    """The parts of a window that lie in each cell of a grid anchored at 0, in C order."""
    axes = [
        [slice(max(start, s.start), min(start + n, s.stop)) for start in range(s.start - s.start % n, s.stop, n)]
        for s, n in zip(window, cell, strict=True)
    ]
    return itertools.product(*axes)


def tiles(window: Window, most: int, grain: Sequence[int] | None = None) -> Iterator[Window]:
    """Covers a window with tiles of at most `most` voxels, as long as possible along the last axes.

    With a `grain`, the shape of a decode unit, each unit is finished before the next is begun.
    """
    size = size_of(window)
    if math.prod(size) <= most:
        yield window
        return
    tile = [min(g, n) for g, n in zip(grain, size, strict=True)] if grain else [1] * len(size)
    if grain and math.prod(tile) > most:
        for unit in cells(window, grain):
            yield from tiles(unit, most)
        return
    cell = list(grain or tile)
    for axis in reversed(range(len(size))):
        times = max(1, most // math.prod(tile))
        if tile[axis] * times < size[axis]:
            cell[axis] *= times
            break
        tile[axis], cell[axis] = size[axis], 0
    cuts = [[part for (part,) in cells((s,), (n,))] if n else [s] for s, n in zip(window, cell, strict=True)]
    yield from itertools.product(*cuts)
