"""`channels=`: pictures become grey or RGB as in Pillow's `convert`, and anything with one channel can become three."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.reader import Reader
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, cells, relative, size_of, tiles

_TILE_PIXELS = 32 * KIB
_WORK_BYTES = 64 * _TILE_PIXELS
_LUMA_WEIGHTS = np.array([19595, 38470, 7471])  # ITU-R 601, in units of 2 ** -16

BLACK_WHITE = bytes([0, 0, 0, 255, 255, 255])


class Colours(NamedTuple):
    """What a picture's first channels mean; any others are alpha. A palette is an R, G, B triple for each index."""

    model: Literal["grey", "rgb", "cmyk", "palette"]
    palette: bytes = b""


def with_channels(reader: Reader, wanted: int | None, colours: Colours | None = None) -> Reader:
    found = reader.header.shape[0]
    if colours is None and found == 1:
        colours = Colours("grey")
    if wanted is None or (wanted == found and (colours is None or colours.model != "palette")):
        return reader
    if colours is None:
        raise ReadError(
            f"{reader.name}: has {found} channels that are not the colours of a picture, so channels={wanted} cannot "
            "convert them. Leave channels= out."
        )
    if colours.model == "grey" and found == 1:
        return _Repeated(reader, wanted)
    return _Converted(reader, wanted, colours)


class _Repeated(Reader):
    _tag = Tag("_Repeated")

    def __init__(self, grey: Reader, count: int) -> None:
        self._grey = grey
        self.name, self.files = grey.name, grey.files
        shape, unit = grey.header.shape, grey.header.unit
        self.header = dataclasses.replace(grey.header, shape=(count, *shape[1:]), unit=unit and (count, *unit[1:]))

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._grey.fill((slice(0, 1), *window[1:]), out[:1])
        out[1:] = out[0]


class _Converted(Reader):
    _tag = Tag("_Converted")

    def __init__(self, picture: Reader, count: int, colours: Colours) -> None:
        self._picture, self._colours = picture, colours
        self.name, self.files = picture.name, picture.files
        header = picture.header
        pixels = math.prod(header.unit[1:]) if header.unit else _TILE_PIXELS
        self.header = dataclasses.replace(
            header,
            shape=(count, *header.shape[1:]),
            dtype=np.dtype(np.uint8) if colours.model == "palette" else header.dtype,
            unit=header.unit and (count, *header.unit[1:]),
            scratch=header.scratch + header.shape[0] * pixels * header.dtype.itemsize + _WORK_BYTES,
        )

    def fill(self, window: Window, out: np.ndarray) -> None:
        header, space = self._picture.header, window[1:]
        for part in [space] if header.unit else tiles(space, _TILE_PIXELS):
            stored = np.empty((header.shape[0], *size_of(part)), header.dtype)
            for (channels,) in cells((slice(0, len(stored)),), (header.unit or header.shape)[:1]):
                self._picture.fill((channels, *part), stored[channels])
            for tile in tiles(part, _TILE_PIXELS):
                converted = self._convert(stored[:, *relative(tile, part)])
                out[:, *relative(tile, space)] = converted[window[0]] if len(converted) > 1 else converted

    def _convert(self, stored: np.ndarray) -> np.ndarray:
        if self._colours.model == "grey":
            return stored[:1]
        rgb = self._to_rgb(stored)
        if self.header.shape[0] == 3:
            return rgb
        weighted: Any = sum(weight * channel for weight, channel in zip(_LUMA_WEIGHTS, rgb.astype(float), strict=True))
        return (weighted / 65536 + (0 if rgb.dtype.kind == "f" else 0.5))[None]

    def _to_rgb(self, stored: np.ndarray) -> np.ndarray:
        if self._colours.model == "palette":
            # An index past the end of the palette is black.
            table = np.frombuffer(self._colours.palette + bytes(3), np.uint8).reshape(-1, 3)
            return table.T.take(stored[0], axis=1, mode="clip")
        if self._colours.model == "cmyk":
            full = np.iinfo(stored.dtype).max
            white = full - stored[3].astype(np.uint32)
            return white - (stored[:3] * white + full // 2) // full
        return stored[:3]
