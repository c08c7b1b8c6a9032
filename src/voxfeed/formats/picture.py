"""JPEG, BMP, GIF and WebP, decoded by Pillow. Of an animation, the first frame is read."""

import contextlib
import importlib
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channels import BLACK_WHITE, Colours, with_channels
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, tiles, whole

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
        kind = next((kind for kind, known in _FORMATS.items() if known.signature.match(source.head)), None)
        if not source.file or not kind:
            return None
        with _parsed(source.file, kind) as image:
            reader = cls(source.file, kind, image)
            return with_channels(reader, options.channels, _colours(image) if options.channels else None)

    def __init__(self, file: File, kind: str, image: Any) -> None:
        self.name, self.files, self._kind = file.path, (file,), kind
        pixels, channels = image.width * image.height, len(image.getbands())
        if pixels > _FORMATS[kind].most_pixels_a_byte * file.size:
            raise ReadError(
                f"{self.name}: its header declares {image.width:,} x {image.height:,} pixels, more than its "
                f"{file.size:,} bytes could hold. The file is truncated or damaged. Copy or download it again."
            )
        held = _FORMATS[kind].copies * pixels * (4 if channels > 1 else 1)
        coefficients = 2 * channels * pixels if image.info.get("progressive") else 0
        scratch = held + coefficients + 2 * file.size + 16 * min(pixels, _BAND_PIXELS) + 128 * KIB
        shape = (channels, 1, image.height, image.width)
        self.header = Header(shape, np.dtype(np.uint8), True, meta={"format": kind}, unit=shape, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        with naming_errors(self.name), _parsed(self.files[0], self._kind) as image:
            image.load()
            # In bands, because Pillow would copy the whole image twice on the way to NumPy.
            for rows, columns in tiles(whole(out.shape[2:]), _BAND_PIXELS):
                band = image.crop((columns.start, rows.start, columns.stop, rows.stop))
                for channel, values in enumerate(band.split()):
                    out[channel, 0, rows, columns] = np.asarray(values)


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


def _colours(image: Any) -> Colours:
    if image.mode == "1":
        return Colours("palette", BLACK_WHITE)
    if image.mode == "P":
        image.load()
        return Colours("palette", bytes(image.getpalette("RGB")))
    if image.mode == "CMYK":
        return Colours("cmyk")
    return Colours("rgb" if image.mode.startswith("RGB") else "grey")
