"""A picture turned and mirrored as its EXIF orientation tells a viewer to."""

import dataclasses
import math

import numpy as np

from voxfeed.formats.reader import Reader
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, cells, relative, size_of, tiles

_TILE_VOXELS = 256 * KIB
# The stored axes that are reversed. From orientation 5 on, Y and X are then swapped.
_REVERSED = {2: (3,), 3: (2, 3), 4: (2,), 5: (), 6: (2,), 7: (2, 3), 8: (3,)}


def upright(reader: Reader) -> Reader:
    return _Upright(reader) if reader.header.meta.get("exif_orientation") in _REVERSED else reader


class _Upright(Reader):
    _tag = Tag("_Upright")

    def __init__(self, stored: Reader) -> None:
        self._stored, self.name, self.files = stored, stored.name, stored.files
        header, meta = stored.header, dict(stored.header.meta)
        orientation = meta.pop("exif_orientation")
        self._reversed, self._order = _REVERSED[orientation], (0, 1, 3, 2) if orientation > 4 else (0, 1, 2, 3)
        affine = header.affine
        if affine is not None:
            to_stored = np.eye(4)
            for axis in self._reversed:
                to_stored[3 - axis, [3 - axis, 3]] = -1, header.shape[axis] - 1
            affine = (affine @ to_stored)[:, [*[3 - axis for axis in self._order[:0:-1]], 3]]
        voxels = math.prod(map(min, header.unit, header.shape)) if header.unit else _TILE_VOXELS
        self.header = dataclasses.replace(
            header,
            shape=tuple([header.shape[axis] for axis in self._order]),
            spacing=tuple([header.spacing[axis - 1] for axis in self._order[1:]]),
            affine=affine,
            meta=meta,
            unit=header.unit and tuple([header.unit[axis] for axis in self._order]),
            scratch=header.scratch + borrowed_bytes(voxels * header.dtype.itemsize),
        )

    def fill(self, window: Window, out: np.ndarray) -> None:
        shape, unit = self._stored.header.shape, self._stored.header.unit
        spans = [window[axis] for axis in self._order]
        for axis in self._reversed:
            spans[axis] = slice(shape[axis] - spans[axis].stop, shape[axis] - spans[axis].start)
        wanted, target = tuple(spans), np.flip(out.transpose(self._order), self._reversed)
        for part in cells(wanted, unit) if unit else tiles(wanted, _TILE_VOXELS):
            read = part
            if unit:  # mirrored, a unit may lie across several stored ones
                starts = [s.start - s.start % n for s, n in zip(part, unit, strict=True)]
                read = tuple([slice(at, min(at + n, end)) for at, n, end in zip(starts, unit, shape, strict=True)])
            buffer = borrow(math.prod(size := size_of(read)) * out.itemsize)
            self._stored.fill(read, pixels := np.ndarray(size, out.dtype, buffer))
            target[relative(part, wanted)] = pixels[relative(part, read)]
            give_back(buffer)
            del buffer, pixels
