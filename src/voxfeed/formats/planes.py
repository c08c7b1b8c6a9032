"""An image whose every (c, z) plane lies raw at a known offset: the quickest kind to read by window."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.io.raw import RAW_SCRATCH, RawPlanes
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window


class PlanesReader(Reader):
    _tag = Tag("PlanesReader")

    def __init__(self, name: str, header: Header, places: Sequence[tuple[File, int]], stored: np.dtype) -> None:
        """`places` has the file and offset of each plane, in (c, z) order. `stored` has the files' byte order."""
        self.name, self.places, self.stored = name, places, stored
        self.header = dataclasses.replace(header, unit=None, scratch=RAW_SCRATCH)
        files, offsets = zip(*places, strict=True)
        self.files = tuple(dict.fromkeys(files))
        self._planes = RawPlanes(files, offsets, header.shape[2:], stored)
        self._direct = self._planes.layout(header.shape[1])
        self._numbers = np.arange(len(places)).reshape(header.shape[:2])

    def __reduce__(self) -> tuple:
        return PlanesReader, (self.name, self.header, self.places, self.stored)

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._planes.read(self._numbers[window[:2]].ravel(), window[2], window[3], out)
