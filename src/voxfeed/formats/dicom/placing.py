"""Labels that lie on planes of their own, given on another grid: each voxel takes the nearest one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxfeed.formats.like import Like
from voxfeed.formats.reader import Reader
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, relative, tiles, whole

_TILE_VOXELS = 64 * KIB
_TIE = 1e-4  # so that rounding noise does not decide between two voxels


class Part(NamedTuple):
    """What goes into a channel: a channel of the planes, or only where that has a value."""

    channel: int
    value: int | None = None


class PlacedReader(Reader):
    _tag = Tag("PlacedReader")

    def __init__(
        self,
        planes: Reader,
        parts: Sequence[Sequence[Part]],
        like: Like,
        to_planes: np.ndarray,
        meta: dict,
        plane_at: Mapping[int, int] | None = None,
        full: int = 1,
    ) -> None:
        """to_planes: from the grid's index (x, y, z) to that of `planes`.

        plane_at: the plane at each Z that `to_planes` gives, where that is not its own number. Others are empty.
        full: the value that becomes 1. Above 1, values are fractions.
        """
        self.name, self.files, self._held_bytes = planes.name, planes.files, planes._held_bytes
        self._planes, self._parts, self._full = planes, parts, full
        self._plane_at = plane_at or {z: z for z in range(planes.header.shape[1])}
        # A term that moves nothing by a visible amount is dropped, which keeps most indices one-dimensional.
        self._matrix = np.where(np.abs(to_planes) * [*like.size[::-1], 1] < _TIE / 4, 0, to_planes)[2::-1]
        self._across = 2 - int(np.abs(self._matrix[0, :3]).argmax())
        shape, own = (len(parts), *like.size), planes.header
        self._decoded = own.unit if own.unit and own.unit[0] * own.unit[1] > 1 else (1, 1, *own.shape[2:])
        # A unit follows the planes, so that each is decoded about once.
        unit = (1, *[1 if axis == self._across else n for axis, n in enumerate(like.size)])
        self.header = like.header(
            len(parts),
            np.dtype(np.float32 if full > 1 else np.uint8),
            meta,
            unit=shape if self._decoded[0] * self._decoded[1] > 1 else unit,
            scratch=own.scratch + math.prod(self._decoded) * own.dtype.itemsize + 96 * _TILE_VOXELS,
        )

    def fill(self, window: Window, out: np.ndarray) -> None:
        out.fill(0)
        space, frames = window[1:], _Frames(self._planes, self._decoded)
        layers = [
            (*space[: self._across], slice(at, at + 1), *space[self._across + 1 :])
            for at in range(space[self._across].start, space[self._across].stop)
        ]
        for (parts, channel), layer in itertools.product(zip(self._parts[window[0]], out, strict=True), layers):
            for part in parts:
                for tile in tiles(layer, _TILE_VOXELS):
                    self._add(frames, part, tile, channel[relative(tile, space)])
        if self._full > 1:
            out /= self._full

    def _add(self, frames: "_Frames", part: Part, tile: Window, out: np.ndarray) -> None:
        indices = np.ix_(*[np.arange(s.start, s.stop) for s in tile])[::-1]
        places = [
            sum(
                [term * index for term, index in zip(row[:3], indices, strict=True) if term], np.full((1, 1, 1), row[3])
            )
            for row in self._matrix
        ]
        z, y, x = [np.floor(place + 0.5 + _TIE).astype(np.intp) for place in places]
        for at in self._plane_at.keys() & np.unique(z).tolist():
            values = _picked(frames.at(part.channel, self._plane_at[at]), y, x, part.value, self._full > 1)
            np.maximum(out, values if z.size == 1 else values * (z == at), out=out)


def _picked(frame: np.ndarray, y: np.ndarray, x: np.ndarray, value: int | None, is_fraction: bool) -> np.ndarray:
    """The labels at indices that broadcast against each other, and 0 outside the frame."""
    rows, columns = y.clip(0, len(frame) - 1), x.clip(0, frame.shape[1] - 1)
    if y.shape[1] == y.size and x.shape[2] == x.size and (np.diff(columns) == 1).all():  # the usual case: whole rows
        values = frame[rows.ravel(), columns.min() : columns.max() + 1]
    else:
        values = frame.take(rows * frame.shape[1] + columns)
    if not is_fraction:
        values = values > 0 if value is None else values == value
    return values if (rows == y).all() and (columns == x).all() else values * ((rows == y) & (columns == x))


class _Frames:
    """Keeps what was decoded last."""

    def __init__(self, planes: Reader, unit: tuple[int, ...]) -> None:
        self._planes, self._unit, self._start = planes, unit, (-1, -1)
        self._values = np.empty(unit, planes.header.dtype)

    def at(self, channel: int, z: int) -> np.ndarray:
        start = channel - channel % self._unit[0], z - z % self._unit[1]
        if start != self._start:
            spans = [slice(at, at + n) for at, n in zip(start, self._unit, strict=False)]
            self._planes.fill((*spans, *whole(self._unit[2:])), self._values)
            self._start = start
        return self._values[channel - start[0], z - start[1]]
