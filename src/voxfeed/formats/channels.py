"""`channels=` for readers that have not converted a picture themselves."""

import dataclasses

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.reader import Reader
from voxfeed.formats.windows import Window


def with_channels(reader: Reader, wanted: int | None) -> Reader:
    found = reader.header.shape[0]
    if wanted is None or wanted == found:
        return reader
    if found == 1 and wanted == 3:
        return _Repeated(reader, wanted)
    raise ReadError(
        f"{reader.name}: has {found} channels, which channels={wanted} cannot convert. Only one channel, or an "
        "8-bit colour picture, can be converted. Leave channels= out."
    )


class _Repeated(Reader):
    def __init__(self, grey: Reader, count: int) -> None:
        self._grey = grey
        self.name, self.files = grey.name, grey.files
        shape, unit = grey.header.shape, grey.header.unit
        self.header = dataclasses.replace(grey.header, shape=(count, *shape[1:]), unit=unit and (count, *unit[1:]))

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._grey.fill((slice(0, 1), *window[1:]), out[:1])
        out[1:] = out[0]
