"""NumPy's .npy, in the shape that `Volume.read` gives."""

import struct
from pathlib import Path

from voxfeed.formats.reader import Header
from voxfeed.formats.saved_geometry import PLANAR_MARK
from voxfeed.formats.writers.stream import Read, public_shape, write_array

_MAGIC = b"\x93NUMPY\x01\x00"
_DATA_OFFSET = 192


def write(path: Path, header: Header, read: Read) -> None:
    description = repr({"descr": header.dtype.str, "fortran_order": False, "shape": public_shape(header)}).encode()
    if header.planar:
        description += b" # " + PLANAR_MARK  # the header is a Python literal, so NumPy skips a comment
    length = _DATA_OFFSET - len(_MAGIC) - 2
    with open(path, "wb") as stream:
        stream.write(_MAGIC + struct.pack("<H", length) + description.ljust(length - 1) + b"\n")
        write_array(stream, _DATA_OFFSET, header, read)
