"""FITS images and cubes: plain, tile-compressed (`.fz`) or gzipped.

`key=` picks an HDU by number or name. Without it, the primary image is read, or else the only image, or else the only
one named SCI. BSCALE and BZERO are applied as astropy applies them: the conventions for unsigned integers keep an
integer type; other scaled values, and integers with a BLANK, become floats, with NaN for BLANK. Rows stay in file
order, and axes beyond the third go to C. World coordinates that are lengths give the spacing, and never an affine.

Plain data is read by window and tiles in groups. A gzipped file is inflated whole, and cannot also be tile-compressed.
A header may be 16 MiB long. Needs astropy.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.fits_tiles import TiledImage
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.formats.length_units import common_unit, parse_length, unit_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.scaling import SCALING_SCRATCH, rescale, room_for_stored
from voxfeed.formats.stored import Part, StoredArray, content_head
from voxfeed.io.files import File
from voxfeed.io.inflate import MOST_DEFLATE_RATIO, inflating
from voxfeed.memory.sizes import MIB
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_MAGIC = b"SIMPLE  ="
_BLOCK, _CARD = 2880, 80
_LONGEST_HEADER = 16 * MIB
_TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_KEPT_CARDS = ("EXTNAME", "OBJECT", "BUNIT", "BLANK", "DATE-OBS", "EXPTIME", "FILTER")
_LAYOUT_CARDS = r"XTENSION|Z?BITPIX|Z?NAXIS\d*|[PG]COUNT|GROUPS|EXTEND|BSCALE|BZERO|ZIMAGE|ZCMPTYPE|ZTILE\d+|THEAP"
_WORLD_CARDS = r"(?:CDELT|CUNIT|CTYPE)\d+|(?:CD|PC)\d+_\d+"
_SPECTRAL = ("WAVE", "AWAV", "LAMBDA")
_COUNTS, _LARGEST_COUNT = ("NAXIS", "ZNAXIS", "TFIELDS"), 999
_USED_CARD = re.compile(
    f"({'|'.join((_LAYOUT_CARDS, _WORLD_CARDS, *_COUNTS, *_KEPT_CARDS))}) *=".encode(), re.IGNORECASE
)


class _Hdu(NamedTuple):
    number: int
    cards: Any
    offset: int  # of the data, once inflated

    @property
    def tiled(self) -> bool:
        return self.cards.get("ZIMAGE") is True

    @property
    def label(self) -> str:
        return str(self.cards.get("EXTNAME", "" if self.number else "PRIMARY")).strip().upper()

    @property
    def is_image(self) -> bool:
        shape = _shape(self.cards, "ZNAXIS" if self.tiled else "NAXIS")
        return (self.tiled or self.cards.get("XTENSION", "IMAGE") == "IMAGE") and len(shape) >= 2 and all(shape)


class FitsReader(Reader):
    _tag = Tag("FitsReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        head, gzipped = content_head(source, len(_MAGIC))
        return cls(source.name, source.file, gzipped, options) if source.file and head == _MAGIC else None

    def __init__(self, name: str, file: File, gzipped: bool, options: Options) -> None:
        self.name, self.files = name, (file,)
        with _forward(file, gzipped) as (read, skip):
            hdu = _select(name, _hdus(name, read, skip), options.key)
            prefix = "Z" if hdu.tiled else ""
            axes = Axes.of(name, _shape(hdu.cards, f"{prefix}NAXIS"), options.axes)
            stored = np.dtype(_TYPES[hdu.cards[f"{prefix}BITPIX"]])
            self._data: StoredArray | TiledImage
            if not hdu.tiled:
                part = _gzipped_part(file, hdu) if gzipped else Part(file, hdu.offset)
                self._data = StoredArray(name, axes, stored, "gzip" if gzipped else "raw", [part])
            elif gzipped:
                raise ReadError(f"{name}: is tile-compressed and then gzipped. Run gunzip on it first.")
            else:
                self._data = TiledImage(file, hdu.number, hdu.cards, hdu.offset, axes, stored)
            self._scaling = _Scaling(hdu.cards, self._data.dtype)
        spacing, unit = _spacing(hdu.cards, axes)
        meta = {"format": "fits", "hdu": hdu.number, **_parsed(hdu.cards, _KEPT_CARDS), **unit_meta(unit)}
        meta |= axes.meta()
        scratch = self._data.scratch + SCALING_SCRATCH
        dtype = self._scaling.dtype
        self.header = Header(axes.shape, dtype, axes.planar, spacing, None, meta, self._data.unit, scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        stored = room_for_stored(out, self._data.dtype)
        self._data.fill(window, stored)
        self._scaling.apply(stored, out)


class _Scaling:
    def __init__(self, cards: Any, stored: np.dtype) -> None:
        self._scale, self._zero = cards.get("BSCALE", 1), cards.get("BZERO", 0)
        blank = cards.get("BLANK")
        self._blank = blank if isinstance(blank, int) and stored.kind != "f" else None
        sign_bit = {"u": -128, "i": 1 << (8 * stored.itemsize - 1)}.get(stored.kind)
        self._flips_sign = self._scale == 1 and self._zero == sign_bit
        self._changes = (self._scale, self._zero, self._blank) != (1, 0, None)
        self.dtype = stored
        if self._flips_sign:
            self.dtype = np.dtype("i1" if stored.kind == "u" else f"u{stored.itemsize}")
        elif self._changes and stored.kind != "f":
            self.dtype = np.dtype(np.float32 if stored.itemsize <= 2 else np.float64)

    def apply(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self._flips_sign:
            out ^= out.dtype.type(self._zero)
        elif self._changes:
            rescale(stored, out, self._scale, self._zero, self._blank)


Take = Callable[[int], bytes]
Skip = Callable[[int], Any]


@contextlib.contextmanager
def _forward(file: File, gzipped: bool) -> Iterator[tuple[Take, Skip]]:
    if gzipped:
        with inflating(file, 0) as inflater:
            yield inflater.read, inflater.skip
    else:
        with file.open() as stream:
            yield stream.read, lambda count: stream.seek(min(count, file.size), 1)


def _shape(cards: Any, field: str) -> tuple[int, ...]:
    return tuple(int(cards[f"{field}{axis}"]) for axis in range(cards[field], 0, -1))


def _data_bytes(cards: Any) -> int:
    shape = _shape(cards, "NAXIS")
    values = math.prod(shape[:-1] if cards.get("GROUPS") else shape) if shape else 0
    return abs(cards["BITPIX"]) // 8 * cards.get("GCOUNT", 1) * (cards.get("PCOUNT", 0) + values)


def _hdus(name: str, read: Take, skip: Skip) -> Iterator[_Hdu]:
    """Each header is parsed by astropy. Its own search would read a damaged file to the end, or inflate it twice."""
    parse = require("astropy.io.fits", name).Header.fromstring
    offset = number = 0
    while (block := read(_BLOCK)).startswith(b"XTENSION" if number else _MAGIC):
        blocks = [block]
        while not any(block[at : at + 8].rstrip(b" \0") == b"END" for at in range(0, len(block), _CARD)):
            blocks.append(block := read(_BLOCK))
            if not block or len(blocks) * _BLOCK > _LONGEST_HEADER:
                raise ReadError(f"{name}: a header has no END within 16 MiB. If the file is truncated, copy it again.")
        offset += len(blocks) * _BLOCK
        hdu = _Hdu(number, parse(_used_cards(b"".join(blocks))), offset)
        for card in _COUNTS:  # astropy loops up to them
            if not 0 <= hdu.cards.get(card, 0) <= _LARGEST_COUNT:
                raise ReadError(f"{name}: a header is damaged: {card} is {hdu.cards[card]}. Copy the file again.")
        yield hdu
        padded = max(0, -(-_data_bytes(hdu.cards) // _BLOCK) * _BLOCK)
        skip(padded)
        offset, number = offset + padded, number + 1


def _used_cards(header: bytes) -> str:
    """Real headers are full of cards that break the standard. Those that do not matter here are never parsed."""
    cards = (header[at : at + _CARD] for at in range(0, len(header), _CARD))
    return re.sub(rb"[^ -~]", b" ", b"".join(filter(_USED_CARD.match, cards))).decode()


def _parsed(cards: Any, names: Iterable[str]) -> dict[str, Any]:
    kept = {}
    for card in names:
        with contextlib.suppress(Exception):  # absent, or not parsable
            if isinstance(value := cards[card], str | int | float):
                kept[card] = value
    return kept


def _spacing(cards: Any, axes: Axes) -> tuple[tuple[float, ...], str | None]:
    """And its unit. Angles on the sky, wavelengths and times are no spacing."""
    world = _parsed(cards, [card for card in cards if re.fullmatch(_WORLD_CARDS, card)])
    space = [axes.letters[::-1].index(letter) + 1 for letter in "XYZ" if letter in axes.letters]
    lengths = [
        axis
        for axis in space
        if parse_length(world.get(f"CUNIT{axis}")) and not str(world.get(f"CTYPE{axis}")).upper().startswith(_SPECTRAL)
    ]
    numbers = {card: value for card, value in world.items() if not isinstance(value, str)}
    if lengths[:2] != space[:2] or not numbers:
        return (1.0, 1.0, 1.0), None
    unit, factors = common_unit([world[f"CUNIT{axis}"] for axis in lengths])
    has_matrix = any(re.match(r"CD\d", card) for card in numbers)

    def move(along: int, axis: int) -> float:
        if has_matrix:
            return numbers.get(f"CD{along}_{axis}", 0)
        return numbers.get(f"CDELT{along}", 1) * numbers.get(f"PC{along}_{axis}", along == axis)

    steps = [math.hypot(*np.multiply([move(along, axis) for along in lengths], factors)) or 1.0 for axis in lengths]
    return tuple([*steps, 1.0][2::-1]), unit


def _select(name: str, hdus: Iterator[_Hdu], key: str | int | None) -> _Hdu:
    images = []
    for hdu in hdus:
        if hdu.is_image:
            if hdu.number == (key or 0):
                return hdu
            images.append(hdu)
    labels = [hdu.label for hdu in images]
    keys = [hdu.label if hdu.label and labels.count(hdu.label) == 1 else hdu.number for hdu in images]
    named = [hdu for hdu in images if hdu.label == ("SCI" if key is None else str(key).upper())]
    if key is not None and not named:
        raise no_such_key(name, key, keys)
    if len(matches := named or images) != 1:
        raise choose_a_key(name, keys)
    return matches[0]


def _gzipped_part(file: File, hdu: _Hdu) -> Part:
    """Other HDUs may follow the image if the file says that it has extensions. Otherwise only padding may."""
    extended = hdu.number or hdu.cards.get("EXTEND")
    return Part(file, 0, hdu.offset, spare=MOST_DEFLATE_RATIO * file.size if extended else _BLOCK)
