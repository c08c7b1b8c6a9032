"""From the axes of a stored array to (C, Z, Y, X)."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.errors import ReadError
from voxfeed.formats.channel_meta import Names, channel_meta
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.windows import Shape, Window, relative, size_of, tiles

_BARE = {2: "YX", 3: "ZYX", 4: "CZYX", 5: "TCZYX"}
_REORDER_BYTES = 512 * KIB


class Axes:
    """Names each stored axis with a letter. Z, Y and X are space; all the others join in C, in stored order."""

    @staticmethod
    def of(name: str, stored_shape: Sequence[int], letters: str | None = None) -> "Axes":
        """Files that are alike share one, which is a sixth of what is remembered of a small file."""
        stored = tuple(map(int, stored_shape))
        return _shared(stored, _checked_letters(name, stored, letters), letters is not None or len(stored) == 5)

    def __init__(self, stored: Shape, letters: str, is_named: bool) -> None:
        self.stored_shape, self.letters, self._is_named = stored, letters, is_named
        self._channel_axes = [axis for axis, letter in enumerate(letters) if letter not in "ZYX"]
        self._space_axes = [letters.index(letter) for letter in "ZYX" if letter in letters]
        self.planar = "Z" not in letters
        self.shape: Shape = (math.prod(stored[axis] for axis in self._channel_axes), *self.spatial(stored, 1))
        self._order = self._channel_axes + self._space_axes
        self._to_stored = sorted(range(len(stored)), key=self._order.__getitem__)
        long_axes = [axis for axis in self._order if stored[axis] > 1]
        self.reorders = long_axes != sorted(long_axes)
        # With one axis for C at most, a window is one stored window: its slices, and the axes of `out` that are stored.
        self._picks = None
        if len(self._channel_axes) <= 1:
            places = ["ZYX".find(letter) + 1 for letter in letters]
            kept = tuple([slice(None) if place in places else 0 for place in range(2)])
            self._picks = (operator.itemgetter(*places), kept)

    def spatial(self, per_stored_axis: Sequence, missing: float) -> tuple:
        """The (z, y, x) entries of something given for each stored axis, such as a spacing."""
        return (missing,) * self.planar + tuple(per_stored_axis[axis] for axis in self._space_axes)

    def meta(self, names: Names | None = None) -> dict[str, Any]:
        """What C is made of. Of four axes without names, the first may as well be time, so nothing is said."""
        return channel_meta(zip(self.letters, self.stored_shape, strict=True), names) if self._is_named else {}

    def strides(self, stored: Sequence[int]) -> Shape | None:
        """The strides along (C, Z, Y, X), from those of the stored axes. None if no one stride runs through C."""
        long = [axis for axis in self._channel_axes if self.stored_shape[axis] > 1]
        if any(stored[outer] != stored[inner] * self.stored_shape[inner] for outer, inner in itertools.pairwise(long)):
            return None
        return (stored[long[-1]] if long else 0, *self.spatial(stored, 0))

    def place(self, stored_index: Sequence[int]) -> Shape:
        """The (c, z, y, x) of a stored voxel."""
        channel = 0
        for axis in self._channel_axes:
            channel = channel * self.stored_shape[axis] + stored_index[axis]
        return (channel, *self.spatial(stored_index, 0))

    def unit(self, stored_chunk: Sequence[int]) -> Shape:
        """The smallest (C, Z, Y, X) unit that is made of whole stored chunks."""
        chunk = [min(int(c), n) for c, n in zip(stored_chunk, self.stored_shape, strict=True)]
        channels = 1
        for position, axis in enumerate(self._channel_axes):
            if chunk[axis] > 1:
                inner = math.prod(self.stored_shape[a] for a in self._channel_axes[position + 1 :])
                outermost = all(self.stored_shape[a] == 1 for a in self._channel_axes[:position])
                aligned = outermost or self.stored_shape[axis] % chunk[axis] == 0
                channels = inner * (chunk[axis] if aligned else self.stored_shape[axis])
                break
        return (channels, *self.spatial(chunk, 1))

    def scratch(self, dtype: np.dtype, unit: Shape | None) -> int:
        """What `fill` allocates."""
        if not self.reorders:
            return 0
        if unit:
            return borrowed_bytes(math.prod(unit) * dtype.itemsize)
        return borrowed_bytes(min(_REORDER_BYTES, math.prod(self.shape) * dtype.itemsize))

    def fill(
        self, window: Window, out: np.ndarray, read: Callable[[Window, np.ndarray], None], *, decoded: bool = False
    ) -> None:
        """Fills `out` through `read(stored_window, buffer)`, whose buffer is C-contiguous in stored order.

        Data that is `decoded` is asked for in as few calls as can be; raw data is reordered in small pieces.
        """
        for stored, target in self.pieces(window, out):
            if not self.reorders:
                read(stored, target)
                continue
            for tile in [stored] if decoded else tiles(stored, _REORDER_BYTES // out.itemsize):
                buffer = borrow(math.prod(size := size_of(tile)) * out.itemsize)
                read(tile, values := np.ndarray(size, out.dtype, buffer))
                _reorder(values, target if decoded else target[relative(tile, stored)])
                give_back(buffer)

    def pieces(self, window: Window, out: np.ndarray) -> list[tuple[Window, np.ndarray]]:
        """The stored windows that make up a window, each with its part of `out` viewed in stored order."""
        if self._picks:
            return [(self._picks[0](window), out[self._picks[1]].transpose(self._to_stored))]
        pieces = []
        done = 0
        for stored in self.stored_windows(window):
            size = size_of(stored)
            count = math.prod([size[axis] for axis in self._channel_axes])
            target = out[done : done + count].reshape([size[axis] for axis in self._order])
            pieces.append((stored, target.transpose(self._to_stored)))
            done += count
        return pieces

    def picked_pieces(
        self, numbers: list[int], space: Window, chunk: Sequence[int], out: np.ndarray
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """As `pieces`, for some channels, with one piece for those that share chunks. Fill each before the next."""
        places = np.transpose(np.unravel_index(numbers, [self.stored_shape[axis] for axis in self._channel_axes]))
        cells = places // [chunk[axis] for axis in self._channel_axes]
        for cell in np.unique(cells, axis=0):
            wanted = np.flatnonzero((cells == cell).all(axis=1))
            first, last = places[wanted].min(axis=0), places[wanted].max(axis=0)
            box = (*map(slice, first.tolist(), (last + 1).tolist()), *space[self.planar :])
            buffer = borrow(math.prod(size := size_of(box)) * out.itemsize)
            values = np.ndarray(size, out.dtype, buffer)
            yield tuple([box[position] for position in self._to_stored]), values.transpose(self._to_stored)
            for at in wanted:
                out[at] = values[tuple(places[at] - first)]
            give_back(buffer)
            del buffer, values

    def stored_windows(self, window: Window) -> list[Window]:
        space = window[2:] if self.planar else window[1:]
        boxes = _boxes(window[0].start, window[0].stop, [self.stored_shape[axis] for axis in self._channel_axes])
        return [tuple([(channels + space)[position] for position in self._to_stored]) for channels in boxes]


_shared = functools.lru_cache(maxsize=256)(Axes)


def _reorder(values: np.ndarray, target: np.ndarray) -> None:
    """NumPy takes colours apart a byte at a time, in a third of the time that decoding a JPEG takes."""
    planes = target.transpose(-1, *range(target.ndim - 1))
    if values.dtype == np.uint8 and 2 <= len(planes) <= 4 and planes.flags.c_contiguous:
        kernels.colours.to_planes(values.reshape(-1), planes.reshape(len(planes), -1))
    else:
        target[...] = values


def _boxes(start: int, stop: int, shape: Sequence[int]) -> list[Window]:
    """A range of flat indices into `shape`, as boxes in order."""
    if not shape:
        return [()]
    inner = math.prod(shape[1:])
    boxes: list[Window] = []
    while start < stop:
        index, within = divmod(start, inner)
        count = 1 if within else max(1, (stop - start) // inner)
        end = min(stop, (index + count) * inner)
        last = min(inner, end - index * inner)
        boxes += [(slice(index, index + count), *box) for box in _boxes(within, last, shape[1:])]
        start = end
    return boxes


def _checked_letters(name: str, shape: Shape, letters: str | None) -> str:
    if not all(n > 0 for n in shape):
        raise ReadError(f"{name}: the array of shape {shape} is empty, so there is no image to read.")
    if letters is None:
        if len(shape) not in _BARE:
            raise ReadError(
                f"{name}: shape {shape} is not that of an image. It needs 2 to 5 axes, or axes= to name them."
            )
        return _BARE[len(shape)]
    upper = str(letters).upper()
    if len(upper) != len(shape) or upper.count("Y") != 1 or upper.count("X") != 1 or upper.count("Z") > 1:
        raise ReadError(
            f"{name}: axes={letters!r} does not fit shape {shape}. Give one letter an axis, with one Y, one X and "
            'at most one Z, such as "CYX", "YXC" or "XYZ".'
        )
    return upper


def value_dtype(name: str, stored: np.dtype) -> np.dtype:
    """The dtype in which stored values are given: native, with bool as uint8. Refuses what is not a real number."""
    stored = np.dtype(stored)
    if stored.kind == "b":
        return np.dtype(np.uint8)
    if stored.kind not in "iuf" or stored.itemsize > 8:
        raise ReadError(f"{name}: holds {stored} values. Only integers and floats up to 64 bits can be read as voxels.")
    return np.dtype(f"={stored.kind}{stored.itemsize}")
