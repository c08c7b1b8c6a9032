"""The raw values of a file's wanted elements, and where its pixels begin.

A cold series spends its time here, under the GIL, and pydicom makes an object of every element. So well-formed files
are stepped through directly, which is several times cheaper, and pydicom takes those that break the rules.
"""

import io
import struct
from typing import Any, BinaryIO, NamedTuple

from voxfeed.formats.dicom import tags
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_head
from voxfeed.memory.sizes import KIB, MIB

HEADER_LIMIT = 128 * MIB
DEFLATED_HEADER_LIMIT = 8 * MIB
_FIRST_READ = 16 * KIB
_DEFLATED = "1.2.840.10008.1.2.1.99"
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_STRUCTURE = tags.SEQUENCES | tags.PIXELS | {0, tags.ITEM, tags.ITEM_END, tags.SEQUENCE_END}
_UNPACK = {
    order: [struct.Struct(order + fields).unpack_from for fields in ("HH2sH", "HHI", "I")] for order in ("<", ">")
}

Values = dict[int, Any]  # bytes for a value, a list of Values for a sequence


class Unreadable(Exception):
    """Why a file gives no image, and the way out. The file's name is added later, so that the index holds no path."""


TRUNCATED = "the file is truncated or damaged. Copy or download it again"


class PixelData(NamedTuple):
    tag: int
    vr: bytes
    offset: int  # in the inflated stream, if the file is deflated
    length: int


class Elements(NamedTuple):
    values: Values
    syntax: str
    order: str  # "<" or ">"
    pixels: PixelData | None
    deflated_from: int  # where the deflate stream starts, or 0


def looks_like_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM" or head[:4] == b"DICM" or _starts_bare(head)


def _starts_bare(head: bytes) -> bool:
    """Whether a file without a preamble starts with two ascending elements of the groups that come first."""
    if len(head) < 16:
        return False
    order = ">" if head[:2] == b"\0\x08" else "<"
    explicit, implicit, long = _UNPACK[order]
    group, number, vr, length = explicit(head)
    start = 8
    if vr in _LONG_VRS:
        start, (length,) = 12, long(head, 8)
    elif vr not in _SHORT_VRS:
        length = implicit(head)[2]
    if group not in (2, 8) or number > 0x100 or start + length + 8 > len(head):
        return False
    return (group, number) < implicit(head, start + length)[:2] < (0x29, 0)


def read_elements(file: File, stream: BinaryIO, to_the_end: bool = False) -> Elements | None:
    """None if the file is not DICOM. A file without an image is read only until that is clear, or `to_the_end`."""
    data = stream.read(_FIRST_READ)
    if not looks_like_dicom(data):
        return None
    try:
        meta, start = _file_meta(data)
    except struct.error:
        raise Unreadable(TRUNCATED) from None
    syntax = text(meta, tags.TRANSFER_SYNTAX)
    deflated_from = start if syntax == _DEFLATED else 0
    asked, limit = _FIRST_READ, DEFLATED_HEADER_LIMIT if deflated_from else HEADER_LIMIT
    if deflated_from:
        data, start = inflate_head(file, deflated_from, asked, "raw"), 0
    while True:
        # Writers mislabel their files, so the first element decides how the rest is encoded.
        explicit = data[start + 4 : start + 6].isalpha() and data[start + 4 : start + 6].isupper()
        big = syntax == "1.2.840.10008.1.2.2" or (not syntax and data[start : start + 2] == b"\0\x08")
        order, values, whole = ">" if big else "<", dict(meta), len(data) < asked
        walk = _Walk(data)
        try:
            ended = walk.data_set(start, len(data), explicit, order, values) == len(data)
            pixels = walk.pixels
        except struct.error:
            ended, pixels = False, None
        except (_Irregular, RecursionError):
            ended, pixels = False, _ask_pydicom(data, start, explicit, order, values)
        # Past the place of Rows without having met it, there is no image, however much follows.
        imageless = tags.ROWS not in values and walk.reached > tags.COLUMNS and not to_the_end
        if pixels or (ended if whole else imageless):
            return Elements(values, syntax, order, pixels, deflated_from)
        if whole:
            raise Unreadable(TRUNCATED)
        if asked >= limit:
            raise Unreadable(f"its header is over the limit of {limit // MIB} MiB. Check that it is not damaged")
        asked = min(asked * 8, limit)
        stream.seek(0)
        data = inflate_head(file, deflated_from, asked, "raw") if deflated_from else stream.read(asked)


def text(values: Values, tag: int) -> str:
    return values.get(tag, b"").strip(b"\0 ").decode("latin-1")


def free_text(values: Values, tag: int, character_set: str) -> str:
    """Text that a person typed, which is in the file's own character set."""
    found = text(values, tag)
    if found.isascii() and "\x1b" not in found:
        return found
    from pydicom.charset import convert_encodings, decode_bytes

    return decode_bytes(found.encode("latin-1"), convert_encodings(character_set.split("\\")), set())


def _file_meta(data: bytes) -> tuple[Values, int]:
    explicit, implicit, long = _UNPACK["<"]
    at = 132 if data[128:132] == b"DICM" else 4 if data[:4] == b"DICM" else 0
    meta: Values = {}
    while True:
        group, number, vr, length = explicit(data, at)
        if group not in (0, 2):
            return meta, at
        if vr in _LONG_VRS:
            at, (length,) = at + 4, long(data, at + 8)
        elif vr not in _SHORT_VRS:
            length = implicit(data, at)[2]
        at += 8 + length
        if (tag := group << 16 | number) in tags.VALUES:
            meta[tag] = data[at - length : at]


class _Irregular(Exception):
    """The bytes do not follow the rules of the encoding."""


class _Walk:
    """Steps through the elements in `data`. Running off its end raises struct.error."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.pixels: PixelData | None = None
        self.reached = 0  # the last long element that was begun outside any sequence

    def data_set(self, at: int, end: int, explicit: bool, order: str, values: Values, nested: bool = False) -> int:
        """Fills `values` until `end`, a delimiter or the pixel data, and returns where it stopped."""
        read_explicit, read_implicit, read_long = _UNPACK[order]
        data, wanted, vr = self.data, tags.VALUES, b""
        while at < end:
            if explicit:
                group, number, vr, length = read_explicit(data, at)
                if vr in _SHORT_VRS:
                    at += 8 + length
                    if group << 16 | number in wanted:
                        values[group << 16 | number] = data[at - length : at]
                    continue
                if vr in _LONG_VRS:
                    at += 4
                elif vr.isalpha() and vr.isupper():
                    raise _Irregular
                (length,) = read_long(data, at + 4)  # delimiters have no VR, and some writers drop it in sequences
            else:
                group, number, length = read_implicit(data, at)
            at += 8
            tag = group << 16 | number
            if length < 256 and tag not in _STRUCTURE:
                at += length
                if tag in wanted:
                    values[tag] = data[at - length : at]
                continue
            if tag == tags.ITEM_END and nested:
                break
            if not tag or group == 0xFFFE:
                raise _Irregular
            if not nested:
                self.reached = tag
                if tag in tags.PIXELS:
                    self.pixels = PixelData(tag, vr, at, length)
                    break
            if tag in tags.SEQUENCES or length == tags.UNDEFINED_LENGTH:
                known = vr != b"UN"  # a sequence of unknown VR is always implicit and little-endian
                items = values.setdefault(tag, []) if tag in tags.SEQUENCES else None
                at = self._sequence(at, at + length, explicit and known, order if known else "<", items)
            else:
                at += length
                if tag in wanted:
                    values[tag] = data[at - length : at]
        return at

    def _sequence(self, at: int, end: int, explicit: bool, order: str, items: list[Values] | None) -> int:
        while at < end:
            group, number, length = _UNPACK[order][1](self.data, at)
            at += 8
            if group << 16 | number == tags.SEQUENCE_END:
                break
            if group << 16 | number != tags.ITEM:
                raise _Irregular
            if items is None and length != tags.UNDEFINED_LENGTH:
                at += length
                continue
            item: Values = {}
            at = self.data_set(at, at + length, explicit, order, item, nested=True)
            if items is not None:
                items.append(item)
        return at


def _ask_pydicom(data: bytes, start: int, explicit: bool, order: str, values: Values) -> PixelData | None:
    """Only an answer that reaches the pixels counts, since pydicom takes a truncated file for a short one."""
    from pydicom.filereader import read_dataset

    found = []

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        if tag in tags.PIXELS:
            found.append(PixelData(int(tag), (vr or "").encode(), stream.tell(), length))
        return bool(found)

    stream = io.BytesIO(data)
    stream.seek(start)
    try:
        values.update(raw_values(read_dataset(stream, not explicit, order == "<", stop_when=at_pixels)))
    except Exception:
        return None
    return found[-1] if found else None


def raw_values(dataset: Any) -> Values:
    """The wanted values of a data set that pydicom has read and not yet converted."""
    values: Values = {}
    for tag in map(int, list(dataset.keys())):
        if tag in tags.SEQUENCES:
            values[tag] = [raw_values(item) for item in dataset[tag].value]
        elif tag in tags.VALUES and isinstance(value := dataset.get_item(tag, keep_deferred=True).value, bytes):
            values[tag] = value
    return values
