"""What the chunks of a WebP file say. Pillow would hold two copies of the whole file to tell."""

import struct
from typing import NamedTuple

from voxfeed.errors import ReadError
from voxfeed.formats.exif import orientation_in
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB

_FIRST_CHUNK = 12
_CHUNK = struct.Struct("<4sI10s")  # its kind, its length, and as much of its content as holds a size
_CONTENT = 8
_ANIMATION, _EXIF, _ALPHA = 2, 8, 16
_MOST_CHUNKS = 10_000  # EXIF follows all frames of an animation


class Webp(NamedTuple):
    shape: tuple[int, int, int]  # channels, rows, columns
    orientation: int | None
    is_still: bool


def parse_webp(file: File, head: bytes) -> Webp:
    file.require(end := _CONTENT + int.from_bytes(head[4:8], "little"))
    at, flags, size, orientation = _FIRST_CHUNK, 0, None, None
    has_alpha = has_alpha_chunk = False
    for _ in range(_MOST_CHUNKS):
        data = head[at : at + _CHUNK.size] if at + _CHUNK.size <= len(head) else file.read(at, _CHUNK.size)
        kind, length, content = _CHUNK.unpack(data.ljust(_CHUNK.size, b"\0"))
        bits = int.from_bytes(content, "little")
        if kind == b"VP8X":
            flags, size = content[0], (1 + (bits >> 56), 1 + (bits >> 32 & 0xFFFFFF))
            has_alpha = bool(flags & _ALPHA)
        elif kind == b"VP8L":  # its own word on alpha counts, as in libwebp
            size, has_alpha = size or (1 + (bits >> 22 & 0x3FFF), 1 + (bits >> 8 & 0x3FFF)), bool(bits >> 36 & 1)
        elif kind == b"VP8 ":
            size = size or (bits >> 64 & 0x3FFF, bits >> 48 & 0x3FFF)
        elif kind == b"ALPH":
            has_alpha_chunk = True
        elif kind == b"EXIF" and flags & _EXIF:
            orientation = orientation_in(file.read(at + _CONTENT, min(length, 64 * KIB)))
        at += _CONTENT + length + length % 2
        if at >= end or (flags & _ANIMATION and not flags & _EXIF):
            break
    if not size or not all(size):
        raise ReadError(f"{file.path}: the WebP header is damaged. Copy or download the file again.")
    return Webp((4 if has_alpha or has_alpha_chunk else 3, *size), orientation, not flags & _ANIMATION)
