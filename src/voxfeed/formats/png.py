"""PNG, decoded by libpng. It checks every checksum, keeps 16 bits, and writes grey straight into the result."""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channels import BLACK_WHITE, Colours, with_channels
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.io.files import File
from voxfeed.io.inflate import require_inflatable
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_CHUNK_OVERHEAD = 12
_IHDR = struct.Struct(">IIBB")
_IHDR_FIELDS, _COLOUR_TYPE, _IHDR_END = 16, 25, 33
_END = b"\0\0\0\0IEND\xaeB`\x82"
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}


class PngReader(Reader):
    _tag = Tag("PngReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not source.file or not source.head.startswith(_SIGNATURE):
            return None
        reader = cls(source.file, source.head)
        return with_channels(reader, options.channels, reader._colours() if options.channels else None)

    def __init__(self, file: File, head: bytes) -> None:
        self.name, self.files = file.path, (file,)
        file.require(_IHDR_END)
        width, height, self._bits, self._kind = _IHDR.unpack_from(head, _IHDR_FIELDS)
        if head[:_IHDR_END] != _with_crc(head) or self._kind not in _CHANNELS or not width * height:
            raise ReadError(f"{self.name}: the PNG header is damaged. Copy or download the file again.")
        shape = (_CHANNELS[self._kind], 1, height, width)
        require_inflatable(file, math.prod(shape) * self._bits // 8, file.size)
        with file.open() as stream:
            self._pixels_start = next((at for kind, at, _ in self._chunks(stream) if kind == b"IDAT"), file.size)
            stream.seek(-len(_END), 2)
            whole = stream.read() == _END
            self._pixels_end = file.size - len(_END) if whole else max(at + n for _, at, n in self._chunks(stream))
        dtype = np.dtype(np.uint16 if self._bits == 16 else np.uint8)
        interleaved = math.prod(shape) * dtype.itemsize if shape[0] > 1 else 0
        scratch = file.size + interleaved + 8 * height + 32 * width + 64 * KIB
        self.header = Header(shape, dtype, True, meta={"format": "png"}, unit=shape, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        import imagecodecs

        channels, _, height, width = out.shape
        pixels = out[0, 0] if channels == 1 else np.empty((height, width, channels), out.dtype)
        with naming_errors(self.name):
            imagecodecs.png_decode(self._bare_file(), out=pixels)
        if channels > 1:
            for channel in range(channels):
                out[channel, 0] = pixels[..., channel]
        elif self._bits == 1 or (self._kind == _PALETTE and self._bits < 8):
            out >>= 8 - self._bits  # libpng stretched the values to 8 bits

    def _bare_file(self) -> bytearray:
        """The file as if it had no palette and no transparent colour, either of which libpng would expand."""
        (file,) = self.files
        data = bytearray(_IHDR_END + max(0, self._pixels_end - self._pixels_start) + len(_END))
        with file.open(buffering=0) as stream:
            file.read_exactly(stream, 0, memoryview(data)[:_IHDR_END])
            file.read_exactly(stream, self._pixels_start, memoryview(data)[_IHDR_END : -len(_END)])
        data[-len(_END) :] = _END
        if self._kind == _PALETTE:
            data[_COLOUR_TYPE] = _GREY
            data[:_IHDR_END] = _with_crc(data)
        return data

    def _colours(self) -> Colours:
        if self._kind != _PALETTE:
            plain = Colours("rgb" if self.header.shape[0] >= 3 else "grey")
            return Colours("palette", BLACK_WHITE) if self._bits == 1 else plain
        with self.files[0].open() as stream:
            for kind, _, size in self._chunks(stream):
                if kind == b"PLTE":
                    return Colours("palette", stream.read(min(size - _CHUNK_OVERHEAD, 3 * 256)))
        raise ReadError(f"{self.name}: the PNG has lost its palette. Leave channels= out to read the indices.")

    def _chunks(self, stream: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
        """The kind, offset and whole size of each chunk before the last, with the stream at its content."""
        offset = len(_SIGNATURE)
        while True:
            self.files[0].require(offset + _CHUNK.size)
            stream.seek(offset)
            length, kind = _CHUNK.unpack(stream.read(_CHUNK.size))
            if kind == b"IEND":
                return
            yield kind, offset, length + _CHUNK_OVERHEAD
            offset += length + _CHUNK_OVERHEAD


def _with_crc(head: bytes | bytearray) -> bytes:
    """The signature and the IHDR chunk, with the checksum that its content should have."""
    return bytes(head[: _IHDR_END - 4]) + zlib.crc32(head[_IHDR_FIELDS - 4 : _IHDR_END - 4]).to_bytes(4, "big")
