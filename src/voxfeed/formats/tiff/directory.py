"""The directory of a TIFF with one page, read without tifffile, to tell that the file is laid out like another."""

import itertools
import re
import struct
from typing import Any, NamedTuple

from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB

_MOST_TAGS = 256
_LONGEST_VALUE = 256 * KIB
_READ_BYTES = 4 * KIB
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_INTEGERS = {3: "H", 4: "I", 16: "Q"}
_PLACES = {273: 0, 324: 0, 279: 1, 325: 1}  # the offsets and the sizes of strips or tiles
# Names, numbers, positions, dates, ranges and instruments' notes: they differ from slice to slice, and are not used.
_NOTES = {269, 280, 281, 285, 286, 287, 297, 306, 315, 316, 340, 341, 33723, 34118, 34377, 34665, 34682, 50838, 50839}
_DESCRIPTION = 270
_DESCRIBES_THE_IMAGE = re.compile(rb"ImageJ=|SCIFIO=|shape|Aperio|scanimage|state\.|[<{]")
_DISPLAY_RANGE = re.compile(rb"\n(min|max)=[^\n]*")


class Directory(NamedTuple):
    """Files with equal `tags` differ only in their notes, their voxels, and where those lie."""

    tags: tuple
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int  # of all values, notes too


class PageLike:
    """Stands for tifffile's page of a file whose directory has the tags of `keyframe`'s."""

    def __init__(self, keyframe: Any, directory: Directory) -> None:
        self.keyframe, self.parent, self.jpegtables = keyframe, keyframe.parent, keyframe.jpegtables
        self.dataoffsets, self.databytecounts = directory.offsets, directory.sizes

    @property
    def is_contiguous(self) -> bool:
        offsets, sizes = self.dataoffsets, self.databytecounts
        joined = tuple(itertools.accumulate(sizes[:-1], initial=offsets[0]))
        return self.keyframe.is_contiguous and all(sizes) and offsets == joined


def lone_directory(file: File, head: bytes) -> Directory | None:
    """None if there are more pages, or if anything is out of the ordinary."""
    order, is_big = "<" if head[:1] == b"I" else ">", b"+" in head[2:4]
    count_form, offset_form, entry_form = ("Q", "Q", "HHQ8s") if is_big else ("H", "I", "HHI4s")
    count_bytes, offset_bytes, entry_bytes = (8, 8, 20) if is_big else (2, 4, 12)
    data, start, total = head, 0, 0

    def read(offset: int, count: int) -> bytes:
        nonlocal data, start
        if count > _LONGEST_VALUE or offset + count > file.size:
            raise ValueError
        if not start <= offset <= start + len(data) - count:
            data, start = file.read(offset, max(count, _READ_BYTES)), offset
        return data[offset - start : offset - start + count]

    tags: list[object] = [head[:4]]
    places: list[tuple[int, ...]] = [(), ()]
    try:
        (at,) = struct.unpack_from(order + offset_form, head, offset_bytes)
        (count,) = struct.unpack(order + count_form, read(at, count_bytes))
        entries = read(at + count_bytes, count * entry_bytes + offset_bytes)
        if at < 8 or count > _MOST_TAGS or any(entries[-offset_bytes:]):
            return None
        for code, kind, length, value in struct.iter_unpack(order + entry_form, entries[:-offset_bytes]):
            total += (nbytes := length * _TYPE_BYTES[kind])
            if code in _NOTES:
                continue
            if nbytes > offset_bytes:
                value = read(struct.unpack(order + offset_form, value)[0], nbytes)
            if code in _PLACES:
                places[_PLACES[code]] = struct.unpack_from(f"{order}{length}{_INTEGERS[kind]}", value)
                tags.append((code, length))
            elif code == _DESCRIPTION:
                tags.append(_DISPLAY_RANGE.sub(b"", value) if _DESCRIBES_THE_IMAGE.search(value) else b"")
            else:
                tags.append((code, kind, value[:nbytes]))
    except (ValueError, KeyError, struct.error):
        return None
    return Directory(tuple(tags), places[0], places[1], total)
