"""Decode units of chunked files."""

import math

from voxfeed.errors import ReadError
from voxfeed.memory.sizes import GIB, KIB, format_size
from voxfeed.util.windows import Shape

_SMALLEST_UNIT = 128 * KIB
_LARGEST_CHUNK = 2 * GIB


def grouped(unit: Shape, shape: Shape, itemsize: int, least: int = _SMALLEST_UNIT) -> Shape:
    """Joins neighbouring units in space, as evenly as can be, until one is worth the cost of a call."""
    joined = list(unit)
    while math.prod(joined) * itemsize < least and (short := [a for a in (3, 2, 1) if joined[a] < shape[a]]):
        axis = min(short, key=joined.__getitem__)
        joined[axis] = min(2 * joined[axis], shape[axis])
    return tuple(joined)


def chunk_bytes(name: str, chunk: Shape, itemsize: int) -> int:
    nbytes = math.prod(chunk) * itemsize
    if nbytes > _LARGEST_CHUNK:
        raise ReadError(
            f"{name}: declares chunks of {format_size(nbytes)}, and the limit is {format_size(_LARGEST_CHUNK)}. "
            "Write it again with smaller chunks."
        )
    return nbytes
