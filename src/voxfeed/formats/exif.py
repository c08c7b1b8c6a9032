"""The one thing that is taken from EXIF: how a viewer would turn the picture."""

import contextlib
import struct
from typing import Any

_ORIENTATION = 274
_INTEGERS = {1: "B", 3: "H", 4: "I"}


def orientation_meta(orientation: Any) -> dict[str, int]:
    """To be joined to a header's meta. 1, which is upright, and what is no orientation are left out."""
    return {"exif_orientation": int(orientation)} if orientation in range(2, 9) else {}


def orientation_in(exif: bytes) -> int | None:
    """EXIF is a small TIFF file. If it is damaged, viewers show the picture as it is stored."""
    exif = exif.removeprefix(b"Exif\0\0")
    with contextlib.suppress(struct.error, KeyError):
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            code, kind = struct.unpack_from(order + "HH", exif, at)
            if code == _ORIENTATION:
                return struct.unpack_from(order + _INTEGERS[kind], exif, at + 8)[0]
    return None
