"""The size that a picture inside another file declares. Its decoder would allocate that, whatever the file says."""

import struct

Size = tuple[int, ...]  # rows, columns, samples


def jpeg_size(data: bytes | bytearray) -> tuple[Size | None, int]:
    """Of a JPEG or JPEG-LS, with the place of its frame header."""
    at = 2
    while at + 10 <= len(data) and data[at] == 0xFF:
        if data[at + 1] in (0xC0, 0xC1, 0xC2, 0xC3, 0xF7):
            return struct.unpack_from(">HHB", data, at + 5), at
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None, at


def jpeg_2000_size(data: bytes | bytearray) -> tuple[Size | None, int]:
    """With the place of its codestream."""
    at = data.find(b"\xff\x4f\xff\x51")
    if not 0 <= at <= len(data) - 42:
        return None, at
    right, bottom, left, top, samples = struct.unpack_from(">4I16xH", data, at + 8)
    return (bottom - top, right - left, samples), at
