"""The order in which writers ask for windows, and the writing of them as plain arrays."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from voxfeed.errors import WriteError
from voxfeed.formats.reader import Header
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape, Window, size_of, tiles, whole

Read = Callable[[Window], np.ndarray]
WINDOW_BYTES = 16 * MIB


def ascending(header: Header, grain: Shape | None = None) -> Iterator[Window]:
    """Windows that hold all channels where they can, in ascending Z, made of whole blocks of shape `grain`."""
    most = WINDOW_BYTES // header.dtype.itemsize
    for *space, channels in tiles(whole(_channels_last(header.shape)), most, grain and _channels_last(grain)):
        yield (channels, *space)


def _channels_last(shape: Shape) -> Shape:
    return (*shape[1:], shape[0])


def source_order(header: Header) -> Iterator[Window]:
    """Windows in the order that is cheapest to read: each of the source's decode units is needed once."""
    if header.unit is None:
        return ascending(header)
    return tiles(whole(header.shape), WINDOW_BYTES // header.dtype.itemsize, header.unit)


def values(read: Read, window: Window, dtype: np.dtype) -> np.ndarray:
    block = read(window)
    if block.shape != size_of(window):
        raise WriteError(f"the source gave shape {block.shape} where {size_of(window)} was asked.")
    return np.ascontiguousarray(block.astype(dtype, casting="safe", copy=False))


def write_array(stream: BinaryIO, offset: int, header: Header, read: Read, dtype: np.dtype | None = None) -> None:
    """Writes the image from `offset` on, in C order. It seeks backwards only if `is_sequential` is false."""
    dtype = dtype or header.dtype
    for window in source_order(header):
        starts = _run_starts(header.shape, window)
        runs = values(read, window, dtype).reshape(len(starts), -1).view(np.uint8)
        for number, start in enumerate(starts):
            stream.seek(offset + int(start) * dtype.itemsize)
            stream.write(runs[number].data)
        del runs  # before the next window is read


def is_sequential(header: Header) -> bool:
    """Whether `write_array` writes from front to back."""
    done = 0
    for window in source_order(header):
        if _run_starts(header.shape, window).tolist() != [done]:
            return False
        done += math.prod(size_of(window))
    return True


def _run_starts(shape: Shape, window: Window) -> np.ndarray:
    """The flat index at which each contiguous run of a window begins."""
    whole_axes = itertools.takewhile(lambda axis: size_of(window)[axis] == shape[axis], (3, 2, 1))
    run_axis = 3 - len(list(whole_axes))
    firsts = [range(s.start, s.stop) if axis < run_axis else [s.start] for axis, s in enumerate(window)]
    return np.ravel_multi_index(np.ix_(*firsts), shape).ravel()


def public_shape(header: Header) -> Shape:
    """(C, Z, Y, X), or (C, Y, X) for one 2D image."""
    return tuple(int(n) for axis, n in enumerate(header.shape) if axis != 1 or not header.planar)
