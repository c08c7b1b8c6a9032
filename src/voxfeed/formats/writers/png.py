"""PNG, in bands of rows. Image libraries encode only whole pictures, and Pillow not 16-bit colour."""

import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from voxfeed.errors import WriteError
from voxfeed.formats.reader import Header
from voxfeed.formats.writers.stream import WINDOW_BYTES, Read, values

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # grey, grey with alpha, RGB, RGBA
_SUBTRACT_LEFT = 1


def write(path: Path, header: Header, read: Read) -> None:
    _check(header)
    channels, _, height, width = header.shape
    pixel_bytes = channels * header.dtype.itemsize
    band = max(1, WINDOW_BYTES // 4 // (width * pixel_bytes))
    deflate = zlib.compressobj(4)
    with open(path, "wb") as stream:
        stream.write(b"\x89PNG\r\n\x1a\n")
        _chunk(
            stream, b"IHDR", struct.pack(">IIBB3x", width, height, 8 * header.dtype.itemsize, _COLOUR_TYPES[channels])
        )
        for top in range(0, height, band):
            window = (slice(0, channels), slice(0, 1), slice(top, min(top + band, height)), slice(0, width))
            pixels = np.moveaxis(values(read, window, header.dtype)[:, 0], 0, -1)
            rows = np.ascontiguousarray(pixels, header.dtype.newbyteorder(">")).reshape(len(pixels), -1).view(np.uint8)
            filtered = np.insert(rows, 0, _SUBTRACT_LEFT, axis=1)
            filtered[:, 1 + pixel_bytes :] -= rows[:, :-pixel_bytes]
            if data := deflate.compress(filtered.tobytes()):
                _chunk(stream, b"IDAT", data)
        _chunk(stream, b"IDAT", deflate.flush())
        _chunk(stream, b"IEND", b"")


def _chunk(stream: BinaryIO, kind: bytes, data: bytes) -> None:
    stream.writelines([struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))])


def _check(header: Header) -> None:
    channels, depth = header.shape[:2]
    if depth > 1:
        raise WriteError(f"PNG holds one 2D image and this has {depth} slices. Save as .tif, or crop to one slice.")
    if channels not in _COLOUR_TYPES:
        raise WriteError(f"PNG holds 1 to 4 channels and this has {channels}. Save as .tif.")
    if header.dtype not in (np.uint8, np.uint16):
        raise WriteError(
            f"PNG holds uint8 or uint16, so {header.dtype} values could be lost. Save as .tif, or scale to 0..255 and "
            'convert first: vf.open(volume.read().astype("uint8"), axes="CYX").save(path).'
        )
