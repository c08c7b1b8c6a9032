"""PNG, decoded by libpng. It checks every checksum, keeps 16 bits, and writes grey straight into the result."""

import functools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channels import BLACK_WHITE, Colours, decode_planes, with_channels
from voxfeed.formats.exif import orientation_in, orientation_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.io.files import File
from voxfeed.io.inflate import require_inflatable
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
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
        return with_channels(reader, options.channels, reader._colours(source.head) if options.channels else None)

    def __init__(self, file: File, head: bytes) -> None:
        self.name, self.files = file.path, (file,)
        file.require(_IHDR_END)
        width, height, self._bits, self._kind = _IHDR.unpack_from(head, _IHDR_FIELDS)
        self._start = head[:_IHDR_END]
        if self._start != _with_crc(head) or self._kind not in _CHANNELS or not width * height:
            raise ReadError(f"{self.name}: the PNG header is damaged. Copy or download the file again.")
        if self._kind == _PALETTE:
            self._start = _with_crc(head[:_COLOUR_TYPE] + bytes([_GREY]) + head[_COLOUR_TYPE + 1 : _IHDR_END])
        shape = (_CHANNELS[self._kind], 1, height, width)
        require_inflatable(file, math.prod(shape) * self._bits // 8, file.size)
        meta: dict[str, Any] = {"format": "png"}
        self._pixels_start, self._pixels_end = file.size, file.size - len(_END)
        for kind, at, size in self._chunks(head):
            if kind == b"IDAT":
                self._pixels_start = at
                break
            if kind == b"eXIf":
                meta |= orientation_meta(orientation_in(self._bytes(head, at + _CHUNK.size, min(size, 64 * KIB))))
        if self._bytes(head, self._pixels_end, len(_END)) != _END:
            self._pixels_end = max(at + size for _, at, size in self._chunks(head))
        dtype = np.dtype(np.uint16 if self._bits == 16 else np.uint8)
        interleaved = borrowed_bytes(math.prod(shape) * dtype.itemsize) if shape[0] > 1 else 0
        scratch = borrowed_bytes(file.size + len(_END)) + interleaved + 8 * height + 32 * width + 64 * KIB
        self.header = Header(shape, dtype, True, meta=meta, unit=shape, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        import imagecodecs

        (file,) = self.files
        buffer = borrow(file.size + len(_END))
        file.read_into(buffer[: file.size])
        # As if the file had no palette and no transparent colour, either of which libpng would expand.
        data: Any = buffer.data[self._pixels_start - _IHDR_END : max(self._pixels_start, self._pixels_end) + len(_END)]
        data[:_IHDR_END], data[-len(_END) :] = self._start, _END
        decode_planes(self.name, functools.partial(imagecodecs.png_decode, data), out)
        give_back(buffer)
        if self._bits == 1 or (self._kind == _PALETTE and self._bits < 8):
            out >>= 8 - self._bits  # libpng stretched the values to 8 bits

    def _colours(self, head: bytes) -> Colours:
        if self._kind != _PALETTE:
            plain = Colours("rgb" if self.header.shape[0] >= 3 else "grey")
            return Colours("palette", BLACK_WHITE) if self._bits == 1 else plain
        for kind, at, size in self._chunks(head):
            if kind == b"PLTE":
                return Colours("palette", self._bytes(head, at + _CHUNK.size, min(size - _CHUNK_OVERHEAD, 3 * 256)))
        raise ReadError(f"{self.name}: the PNG has lost its palette. Leave channels= out to read the indices.")

    def _chunks(self, head: bytes) -> Iterator[tuple[bytes, int, int]]:
        """The kind, offset and whole size of each chunk before the last."""
        offset = len(_SIGNATURE)
        while True:
            self.files[0].require(offset + _CHUNK.size)
            length, kind = _CHUNK.unpack(self._bytes(head, offset, _CHUNK.size))
            if kind == b"IEND":
                return
            yield kind, offset, length + _CHUNK_OVERHEAD
            offset += length + _CHUNK_OVERHEAD

    def _bytes(self, head: bytes, offset: int, count: int) -> bytes:
        return head[offset : offset + count] if offset + count <= len(head) else self.files[0].read(offset, count)


def _with_crc(head: bytes) -> bytes:
    """The signature and the IHDR chunk, with the checksum that its content should have."""
    return head[: _IHDR_END - 4] + zlib.crc32(head[_IHDR_FIELDS - 4 : _IHDR_END - 4]).to_bytes(4, "big")
