"""A picture's colours as channels.

With `channels=`, pictures become grey or RGB as in Pillow's `convert`, and anything with one channel can become three.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from voxfeed import kernels
from voxfeed.errors import ReadError
from voxfeed.formats.channel_meta import without_channel_meta
from voxfeed.formats.reader import Reader, naming_errors
from voxfeed.memory.scratch import borrow, borrowed_bytes, call_allocating, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, cells, relative, size_of, tiles

_TILE_PIXELS = 64 * KIB
_LUMA = np.array([19595, 38470, 7471])  # ITU-R 601, in units of 2 ** -16

BLACK_WHITE = bytes([0, 0, 0, 255, 255, 255])


class Colours(NamedTuple):
    """What a picture's first channels mean; any others are alpha. A palette is an R, G, B triple for each index."""

    model: Literal["grey", "rgb", "cmyk", "palette"]
    palette: bytes = b""


def decode_planes(name: str, decode: Callable[..., object], out: np.ndarray, library_bytes: int = 0) -> None:
    """Fills a (C, 1, Y, X) picture through `decode(out=pixels)`, which interleaves the samples.

    Borrows as much as `out`, unless there is one channel. The decoder itself allocates `library_bytes`.
    """
    channels, _, height, width = out.shape
    if channels == 1:
        pixels = out[0, 0]
    else:
        buffer = borrow(out.nbytes)
        pixels = np.ndarray((height, width, channels), out.dtype, buffer)
    try:
        call_allocating(library_bytes, lambda: decode(out=pixels))
    except Exception:
        with naming_errors(name):
            raise
    if channels > 1:
        kernels.colours.to_planes(pixels.ravel(), out.reshape(channels, -1))
        give_back(buffer)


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
        self.header = dataclasses.replace(
            grey.header,
            shape=(count, *shape[1:]),
            meta=without_channel_meta(grey.header.meta),
            unit=unit and (count, *unit[1:]),
        )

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
        stored = header.shape[0] * pixels * header.dtype.itemsize
        self.header = dataclasses.replace(
            header,
            shape=(count, *header.shape[1:]),
            dtype=np.dtype(np.uint8) if colours.model == "palette" else header.dtype,
            meta=without_channel_meta(header.meta),
            unit=header.unit and (count, *header.unit[1:]),
            scratch=header.scratch + borrowed_bytes(stored) + (6 * stored if header.dtype == np.float16 else 0),
        )
        if colours.model == "palette":
            # An index past the end of the palette is black.
            table = np.frombuffer(colours.palette + bytes(3), np.uint8).reshape(-1, 3).T.copy()
            self._tables = table if count == 3 else ((_LUMA @ table + 32768) >> 16).astype(np.uint8)[None]

    def fill(self, window: Window, out: np.ndarray) -> None:
        header, space = self._picture.header, window[1:]
        count = header.shape[0]
        for part in [space] if header.unit else tiles(space, _TILE_PIXELS):
            size = size_of(part)
            buffer = borrow(count * math.prod(size) * header.dtype.itemsize)
            stored = np.ndarray((count, *size), header.dtype, buffer)
            for (channels,) in cells((slice(0, count),), (header.unit or header.shape)[:1]):
                self._picture.fill((channels, *part), stored[channels])
            target = out if part is space else out[:, *relative(part, space)]  # in each channel, a tile is contiguous
            self._convert(stored.reshape(count, -1), window[0], target.reshape(len(out), -1))
            give_back(buffer)

    def _convert(self, stored: np.ndarray, channels: slice, out: np.ndarray) -> None:
        model = self._colours.model
        if model == "cmyk":
            kernels.colours.inks_to_rgb(stored, np.iinfo(stored.dtype).max)
        if model == "grey":
            out[...] = stored[0]
        elif model == "palette":
            for table, plane in zip(self._tables[channels], out, strict=True):
                kernels.colours.look_up(stored[0], table, plane)
        elif self.header.shape[0] == 3:
            out[...] = stored[channels]
        else:
            _to_grey(stored, out[0])


def _to_grey(planes: np.ndarray, out: np.ndarray) -> None:
    if out.dtype == np.float16:  # which Numba lacks
        kernels.colours.to_grey(planes.astype(np.float32), grey := np.empty(len(out)), 0.0)
        out[...] = grey
    else:
        kernels.colours.to_grey(planes, out, 0.0 if out.dtype.kind == "f" else 0.5)
