"""How a file stores its frames, and where each one lies."""

import functools
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from voxfeed.formats.codestreams import jpeg_2000_size, jpeg_size
from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.elements import TRUNCATED, Elements, PixelData, Unreadable, Values, text
from voxfeed.io.inflate import MOST_DEFLATE_RATIO
from voxfeed.memory.sizes import GIB, KIB, MIB

FRAME_LIMIT = 2 * GIB
_CODECS = {
    f"1.2.840.10008.1.2.{suffix}": codec
    for codec, suffixes in {
        "jpeg": "4.50 4.51 4.53 4.55",
        "jpeg-lossless": "4.57 4.70",
        "jpeg-ls": "4.80 4.81",
        "jpeg-2000": "4.90 4.91 4.201 4.202 4.203",
        "rle": "5",
    }.items()
    for suffix in suffixes.split()
}
_MOST_EXPANSION = {"raw": 1, "rle": 64, "deflate": MOST_DEFLATE_RATIO}
_FRAME_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff", b"\0\0\0\x0c")
_DESCRIBING = (
    *(tags.ROWS, tags.COLUMNS, tags.SAMPLES, tags.PHOTOMETRIC, tags.PLANAR_CONFIGURATION),
    *(tags.BITS_ALLOCATED, tags.BITS_STORED, tags.HIGH_BIT, tags.PIXEL_REPRESENTATION),
)


class Encoding(NamedTuple):
    codec: str
    rows: int
    columns: int
    samples: int
    photometric: str
    by_plane: bool  # colour is stored plane by plane
    kind: str  # "u", "i" or "f"
    allocated: int  # bits
    stored: int
    low_bit: int
    order: str
    swapped_pairs: bool  # bytes were written as big-endian words
    deflated_from: int = 0  # where the stream starts in the file, and where the pixels lie in what it inflates to
    inflated_start: int = 0
    inflated_bytes: int = 0
    lut: str = ""  # the Modality LUT, as little-endian uint16 in hex
    lut_first: int = 0

    @property
    def dtype(self) -> np.dtype:
        """Of the stored values, in native byte order."""
        return np.dtype(f"{self.kind}{max(1, self.allocated // 8)}")

    @property
    def frame_bytes(self) -> int:
        return self.rows * self.columns * self.samples * max(1, self.allocated // 8)

    @property
    def subsampled(self) -> bool:
        return self.codec in ("raw", "deflate") and self.photometric == "YBR_FULL_422"

    @property
    def frame_bits(self) -> int:
        """What an uncompressed frame takes in the file."""
        return self.rows * self.columns * (2 if self.subsampled else self.samples) * self.allocated


def unsigned(values: Values, tag: int, order: str, default: int = 0) -> int:
    raw = values.get(tag)
    return int.from_bytes(raw[:4], "little" if order == "<" else "big") if raw else default


def encoding_of(elements: Elements, pixels: PixelData) -> Encoding:
    values = elements.values
    if elements.deflated_from:
        codec = "deflate"
    elif pixels.length != tags.UNDEFINED_LENGTH:
        codec = "raw"
    elif not (codec := _CODECS.get(elements.syntax, "")):
        from pydicom.uid import UID

        name = UID(elements.syntax, validation_mode=0).name
        raise Unreadable(f"its compression, {name[:80]!r}, is not supported. Decompress it first, as with gdcmconv")
    raw = tuple(map(values.get, _DESCRIBING))
    encoding = _described(raw, codec, elements.order, pixels.tag, pixels.vr)
    if elements.deflated_from:
        encoding = encoding._replace(
            deflated_from=elements.deflated_from, inflated_start=pixels.offset, inflated_bytes=pixels.length
        )
    lut = (values.get(tags.MODALITY_LUT) or [{}])[0]  # anonymisers leave an item with nothing in it
    if (lut.get(tags.LUT_DESCRIPTOR) or lut.get(tags.LUT_DATA)) and encoding.samples == 1 and encoding.kind != "f":
        return _with_lut(encoding, lut)
    return encoding


@functools.lru_cache(64)
def _described(raw: tuple, codec: str, order: str, pixel_tag: int, vr: bytes) -> Encoding:
    values = {tag: value for tag, value in zip(_DESCRIBING, raw, strict=True) if value}
    number = functools.partial(unsigned, values, order=order)
    rows, columns, samples = number(tags.ROWS), number(tags.COLUMNS), number(tags.SAMPLES, default=1)
    allocated = number(tags.BITS_ALLOCATED)
    if allocated == 12 and codec not in _MOST_EXPANSION:
        allocated = 16
    kind = "f" if pixel_tag in tags.FLOAT_PIXELS else "i" if number(tags.PIXEL_REPRESENTATION) else "u"
    stored = allocated if kind == "f" else number(tags.BITS_STORED) or allocated
    depths = (32, 64) if kind == "f" else (1, 8, 16, 32, 64)
    if not (rows and columns and samples in (1, 3, 4) and allocated in depths and stored <= allocated):
        raise Unreadable(
            f"its header declares {rows} x {columns} pixels of {samples} samples, each {stored} of {allocated} bits, "
            "which is not a valid image. Export it again"
        )
    high_bit = number(tags.HIGH_BIT)
    low_bit = high_bit + 1 - stored if codec in _MOST_EXPANSION and stored <= high_bit < allocated else 0
    photometric = text(values, tags.PHOTOMETRIC).upper() or ("MONOCHROME2" if samples == 1 else "RGB")
    if "YBR_PARTIAL" in photometric or (allocated == 1 and codec not in ("raw", "deflate")):
        raise Unreadable(f"{allocated}-bit {photometric[:16]!r} pixels in {codec} form are not supported. Convert it")
    by_plane = bool(number(tags.PLANAR_CONFIGURATION))
    swapped = order == ">" and allocated <= 8 and vr == b"OW"
    layout = (kind if allocated > 1 else "u", allocated, stored, low_bit, order, swapped)
    return Encoding(codec, rows, columns, samples, photometric, by_plane, *layout)


def _with_lut(encoding: Encoding, item: Values) -> Encoding:
    descriptor, data = item.get(tags.LUT_DESCRIPTOR, b""), item.get(tags.LUT_DATA, b"")
    if len(descriptor) == 6:
        count, first, _ = struct.unpack(encoding.order + ("HhH" if encoding.kind == "i" else "HHH"), descriptor)
        count = count or 65536
        if len(data) >= count:
            table = np.frombuffer(data, encoding.order + ("u2" if len(data) >= 2 * count else "u1"), count)
            return encoding._replace(lut=table.astype("<u2").tobytes().hex(), lut_first=first)
    raise Unreadable("its Modality LUT is incomplete. Export it again")


def frame_spans(
    stream: BinaryIO, size: int, pixels: PixelData, encoding: Encoding, count: int
) -> list[tuple[int, int]]:
    """The start and length of each frame. Uncompressed ones count in bits, since 1-bit frames are not padded."""
    if encoding.codec not in ("raw", "deflate"):
        spans = _fragment_spans(stream, size, pixels.offset, count)
        _check_expansion(stream, encoding, *min(spans, key=lambda span: span[1]))
        return spans
    bits = encoding.frame_bits
    needed = -(-bits * count // 8)
    held = min(pixels.length, size * _MOST_EXPANSION[encoding.codec] - pixels.offset)
    if needed > held:
        raise Unreadable(f"its header declares {needed:,} bytes of pixels and it can hold {held:,}, so {TRUNCATED}")
    if pixels.length >= 2 * needed > 2:
        raise Unreadable(
            f"its header declares {needed:,} bytes of pixels and it holds {pixels.length:,}, so the size or "
            "NumberOfFrames is wrong. Export it again"
        )
    return [(pixels.offset * 8 + frame * bits, bits) for frame in range(count)]


def _fragment_spans(stream: BinaryIO, size: int, at: int, count: int) -> list[tuple[int, int]]:
    fragments = []  # (offset, first bytes), the offset table first
    while at < size:
        stream.seek(at)
        head = stream.read(12)
        if head[:4] == b"\xfe\xff\xdd\xe0":
            break
        if head[:4] != b"\xfe\xff\x00\xe0" or len(head) < 8:
            raise Unreadable(TRUNCATED)
        fragments.append((at, head[8:]))
        at += 8 + int.from_bytes(head[4:8], "little")
    else:
        raise Unreadable(TRUNCATED)
    starts = [offset for offset, _ in fragments[1:]]
    if len(starts) != count:
        starts = starts[:1] + [offset for offset, first in fragments[2:] if first.startswith(_FRAME_STARTS)]
    if len(starts) != count:
        raise Unreadable(f"its header declares {count:,} frames and it holds {len(starts):,}. Export it again")
    return [(start, end - start) for start, end in zip(starts, [*starts[1:], at], strict=True)]


def _check_expansion(stream: BinaryIO, encoding: Encoding, start: int, length: int) -> None:
    most = length * _MOST_EXPANSION["rle"] if encoding.codec == "rle" else FRAME_LIMIT
    if encoding.frame_bytes > min(most, FRAME_LIMIT):
        raise Unreadable(
            f"its header declares frames of {encoding.frame_bytes:,} bytes, and one of {length:,} compressed bytes "
            f"may hold at most {min(most, FRAME_LIMIT):,}. Check that the file is not damaged"
        )
    if encoding.codec != "rle" and encoding.frame_bytes > 4 * MIB:  # smaller ones are checked as they are decoded
        stream.seek(start + 8)
        check_codestream(stream.read(min(length, 256 * KIB)), encoding)


def check_codestream(data: bytes, encoding: Encoding) -> int:
    """Refuses a JPEG of any kind whose own size is not the header's. Returns where its frame header starts."""
    size, at = (jpeg_2000_size if encoding.codec == "jpeg-2000" else jpeg_size)(data)
    declared = (encoding.rows, encoding.columns, encoding.samples)
    if size != declared:
        raise Unreadable(
            f"its header declares rows, columns and samples of {declared}, and its {encoding.codec} data holds "
            f"{size or 'no image'}. Export it again"
        )
    return at
