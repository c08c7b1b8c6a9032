"""What the segments of a JPEG file say before its first scan."""

import re
import struct
from typing import NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.exif import orientation_in
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB

_SCAN, _EXIF = 0xDA, 0xE1
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xC6, 0xCA, 0xCE)
# A marker that has a length. libjpeg steps over the others, and over stray bytes.
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]..", re.DOTALL)
_END = re.compile(rb"\xff\xd9")
_FRAME = struct.Struct(">BHHB")
_READ_BYTES = 4 * KIB
_LONGEST_FIELDS = 32  # of a frame with four components


class Jpeg(NamedTuple):
    """`library_bytes` is what libjpeg allocates."""

    shape: tuple[int, int, int]  # channels, rows, columns
    scan_start: int
    library_bytes: int
    orientation: int | None


def parse_jpeg(file: File, head: bytes) -> Jpeg:
    data, start, end, at = head, 0, len(head), 2  # `data` is the file from `start` to `end`
    frame, is_progressive, orientation = b"", False, None
    while True:
        found = _SEGMENT.search(data, at - start)
        if not found or (start + (content := found.end()) + _LONGEST_FIELDS > end and end < file.size):
            if end >= file.size:
                raise ReadError(f"{file.path}: the file is truncated. Copy or download it again.")
            start = at = start + found.start() if found else max(at, end - 3)
            data = file.read(start, _READ_BYTES)
            end = start + _READ_BYTES
            continue
        marker, length = data[content - 3], (data[content - 2] << 8 | data[content - 1]) - 2
        at = start + content + (length if length > 0 else 0)
        if marker == _SCAN:
            break
        if marker in _FRAMES:
            frame, is_progressive = data[content : content + _LONGEST_FIELDS], marker in _PROGRESSIVE
        elif marker == _EXIF and orientation is None and data.startswith(b"Exif\0\0", content):
            orientation = orientation_in(data[content : content + length])
            if orientation is None and at > end:
                orientation = orientation_in(file.read(start + content, length))
    file.require(at + 1)
    bits, height, width, channels = _FRAME.unpack_from(frame.ljust(_FRAME.size, b"\0"))
    if bits != 8 or channels not in (1, 3, 4) or not height * width:
        raise ReadError(
            f"{file.path}: its JPEG header declares {width} x {height} pixels with {channels} samples of {bits} bits. "
            "Only 1, 3 or 4 samples of 8 bits can be read. If it is damaged, copy it again."
        )
    library_bytes = 64 * KIB + 48 * channels * width
    if is_progressive or data[content] < channels:  # then all coefficients are held until the last scan
        factors = [(byte >> 4, byte & 15) for byte in frame[_FRAME.size + 1 :: 3][:channels]]
        finest = max([across for across, _ in factors]) * max([down for _, down in factors])
        samples = sum([across * down for across, down in factors]) / max(finest, 1)
        library_bytes += int(2 * samples * (width + 32) * (height + 32))
    return Jpeg((channels, height, width), at, library_bytes, orientation)


def has_end(jpeg: Jpeg, data: np.ndarray) -> bool:
    """Whether the marker of the end, which no scan can hold, follows the scans. Other data may follow it in turn."""
    return data[-2:].tobytes() == b"\xff\xd9" or _END.search(data.data, jpeg.scan_start) is not None
