"""JPEG, BMP, GIF and WebP, with the values that Pillow gives. Of an animation, the first frame is read.

JPEG and still WebP go to Pillow's own codecs through imagecodecs, which holds neither the GIL nor copies.
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.array import ArrayReader
from voxfeed.formats.channels import BLACK_WHITE, Colours, decode_planes, with_channels
from voxfeed.formats.exif import orientation_in, orientation_meta
from voxfeed.formats.jpeg import Jpeg, has_end, parse_jpeg
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.formats.webp import parse_webp
from voxfeed.io.files import File
from voxfeed.memory.scratch import borrow, borrowed_bytes, call_allocating, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window, size_of, tiles, whole

_UINT8 = np.dtype(np.uint8)
_JPEG_COLOURS = {1: Colours("grey"), 3: Colours("rgb"), 4: Colours("cmyk")}
_BAND_PIXELS = 64 * KIB


class _Format(NamedTuple):
    plugin: str
    signature: re.Pattern[bytes]
    most_pixels_a_byte: int
    copies: int  # whole images that decoding holds at once


_FORMATS = {
    "jpeg": _Format("Jpeg", re.compile(rb"\xff\xd8\xff"), 1024, 1),
    "bmp": _Format("Bmp", re.compile(rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL), 1024, 1),
    "gif": _Format("Gif", re.compile(rb"GIF8[79]a"), 4096, 2),
    "webp": _Format("WebP", re.compile(rb"RIFF.{4}WEBP", re.DOTALL), 2**28, 4),
}


class PictureReader(Reader):
    _tag = Tag("PictureReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not (file := source.file):
            return None
        if _FORMATS["jpeg"].signature.match(source.head):
            jpeg = parse_jpeg(file, source.head)
            reader = cls(file, "jpeg", jpeg.shape, jpeg.orientation, jpeg)
            return with_channels(reader, options.channels, _JPEG_COLOURS[jpeg.shape[0]])
        if not (kind := next((kind for kind, known in _FORMATS.items() if known.signature.match(source.head)), None)):
            return None
        if kind == "webp":
            webp = parse_webp(file, source.head)
            reader = cls(file, kind, webp.shape, webp.orientation, is_still_webp=webp.is_still)
            return with_channels(reader, options.channels, Colours("rgb"))
        with _parsed(file, kind) as image:
            reader = cls(file, kind, (len(image.getbands()), *image.size[::-1]), None)
            return with_channels(reader, options.channels, _colours(image) if options.channels else None)

    def __init__(
        self,
        file: File,
        kind: str,
        shape: Shape,
        orientation: int | None,
        jpeg: Jpeg | None = None,
        is_still_webp: bool = False,
    ) -> None:
        self.name, self.files, self._kind = file.path, (file,), kind
        self._jpeg, self._is_still_webp = jpeg, is_still_webp
        channels, height, width = shape
        pixels = height * width
        if pixels > _FORMATS[kind].most_pixels_a_byte * file.size:
            raise ReadError(
                f"{self.name}: its header declares {width:,} x {height:,} pixels, more than its "
                f"{file.size:,} bytes could hold. The file is truncated or damaged. Copy or download it again."
            )
        held = _FORMATS[kind].copies * pixels * (4 if channels > 1 else 1)
        self._pillow_bytes = held + 16 * min(pixels, _BAND_PIXELS) + 128 * KIB + (jpeg.library_bytes if jpeg else 0)
        # What imagecodecs needs is at most this, but for the rounding of a borrowed buffer.
        scratch = self._pillow_bytes + max(0, borrowed_bytes(channels * pixels) - held) + 2 * file.size
        if is_still_webp:
            scratch = borrowed_bytes(file.size) + borrowed_bytes(channels * pixels) + _webp_bytes(pixels)
        shape, meta = (channels, 1, height, width), {"format": kind} | orientation_meta(orientation)
        self.header = Header(shape, _UINT8, True, meta=meta, unit=shape, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        if not ((self._jpeg or self._is_still_webp) and self._fill_by_imagecodecs(out)):
            call_allocating(self._pillow_bytes, lambda: self._fill_by_pillow(out))

    def _fill_by_imagecodecs(self, out: np.ndarray) -> bool:
        """False for a JPEG without an end. imagecodecs would make up the rest; Pillow can tell if any is missing."""
        import imagecodecs

        file, jpeg = self.files[0], self._jpeg
        buffer = borrow(file.size)
        data: Any = buffer[: file.size]
        file.read_into(data)
        if not jpeg:
            decode = functools.partial(imagecodecs.webp_decode, data, hasalpha=len(out) == 4)
            decode_planes(self.name, decode, out, _webp_bytes(out[0].size))
        elif has_end(jpeg, data):
            decode_planes(self.name, functools.partial(imagecodecs.jpeg8_decode, data), out, jpeg.library_bytes)
            if len(out) == 4:
                np.invert(out, out)  # Adobe's inks, which Pillow takes all to be, are stored so
        else:
            return False
        give_back(buffer)
        return True

    def _fill_by_pillow(self, out: np.ndarray) -> None:
        with naming_errors(self.name), _parsed(self.files[0], self._kind) as image:
            image.load()
            # In bands, because Pillow would copy the whole image twice on the way to NumPy.
            for rows, columns in tiles(whole(out.shape[2:]), _BAND_PIXELS):
                # A crop, by the nearest pixel. Before Pillow 12, `crop` itself applies the user's limit on pixels.
                box = columns.start, rows.start, columns.stop, rows.stop
                band = image.resize(size_of((columns, rows)), 0, box)
                for channel, values in enumerate(band.split()):
                    out[channel, 0, rows, columns] = np.asarray(values)


def _webp_bytes(pixels: int) -> int:
    """libwebp holds 4 bytes for each pixel of a lossless picture or of an alpha plane, and a little more."""
    return 6 * pixels + 256 * KIB


def open_pillow(image: Any, channels: int | None) -> Reader:
    """A Pillow image, whose pixels are copied."""
    name = f"Pillow image of {image.width} x {image.height}"
    with naming_errors(name):
        pixels = np.asarray(image)
    # Pillow's true is the byte 255.
    reader = ArrayReader(np.atleast_3d(pixels.view(np.uint8) > 0 if image.mode == "1" else pixels), "YXC")
    meta = {"format": "pillow"} | orientation_meta(orientation_in(image.info.get("exif", b"")))
    reader.name, reader.header = name, dataclasses.replace(reader.header, meta=meta)
    return with_channels(reader, channels, _colours(image) if channels else None)


@contextlib.contextmanager
def _parsed(file: File, kind: str) -> Iterator[Any]:
    """Goes round Image.open, whose limit on pixels is a global that belongs to the user."""
    name = _FORMATS[kind].plugin
    plugin = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    with file.open() as stream, naming_errors(file.path):
        yield plugin(_StrictStream(file, stream))


class _StrictStream(io.BufferedIOBase):
    """Reading on at the end is an error, which Pillow's LOAD_TRUNCATED_IMAGES cannot turn into grey pixels."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream

    def read(self, size: int | None = -1) -> bytes:
        data = self._stream.read(-1 if size is None else min(size, self._file.size))
        if size and not data:
            raise ReadError(f"{self._file.path}: the file is truncated. Copy or download it again.")
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def _colours(image: Any) -> Colours | None:
    if image.mode == "1":
        return Colours("palette", BLACK_WHITE)
    if image.mode in ("P", "PA"):
        if getattr(image, "tile", None):  # it is not decoded yet, and getpalette would do that
            from PIL import Image

            stored_as, table = image.palette.getdata()
            (image := Image.new("P", (1, 1))).putpalette(table, stored_as)
        return Colours("palette", bytes(image.getpalette("RGB")))
    if image.mode in ("YCbCr", "LAB", "HSV"):
        return None
    return Colours("cmyk" if image.mode == "CMYK" else "rgb" if image.mode.startswith("RGB") else "grey")
