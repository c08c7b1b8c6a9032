"""Grey values as a viewer shows them: through each frame's VOI table or window, from 0 for black to 1 for white."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from voxfeed.formats.dicom.elements import Unreadable
from voxfeed.formats.reader import Reader
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, relative, size_of, tiles

_PHOTOMETRIC, _CENTER, _WIDTH, _FUNCTION, _TABLES, _SHAPE = DISPLAY_TAGS = (
    *(0x0028_0004, 0x0028_1050, 0x0028_1051, 0x0028_1056, 0x0028_3010),
    0x2050_0020,
)
_TILE_VOXELS = 64 * KIB


class Voi(NamedTuple):
    """Values from `low` to `high` span a ramp, a sigmoid's steep part, or a table of float32 shades."""

    low: float
    high: float
    is_sigmoid: bool = False
    table: bytes = b""
    is_inverted: bool = False

    def shades(self, values: np.ndarray) -> np.ndarray:
        shades = np.subtract(values, self.low, dtype=np.float64)
        if self.table:
            shades = np.frombuffer(self.table, np.float32).take(shades.round().astype(np.intp), mode="clip")
        elif self.high == self.low:
            shades = np.heaviside(shades, 0)
        elif self.is_sigmoid:
            shades = (1 + np.tanh(2 * shades / (self.high - self.low) - 1)) / 2
        else:
            shades = (shades / (self.high - self.low)).clip(0, 1)
        return 1 - shades if self.is_inverted else shades


def voi_of(attributes: dict[int, Any], span: tuple[float, float] | None, order: str) -> Voi:
    """The first table, or else the first window, or else `span`: all the values that the frame could hold."""
    center, width = (_first_number(attributes.get(tag)) for tag in (_CENTER, _WIDTH))
    function, table = attributes.get(_FUNCTION), attributes.get(_TABLES, [{}])[0]
    if table.get("LUTDescriptor") and table.get("LUTData"):
        voi = _table(table, bool(span and span[0] < 0), order)
    elif math.isfinite(center + width) and width > 0:
        # The default function counts whole values. A width under 1 is one of fractions, which it cannot mean.
        shortened = int(function not in ("SIGMOID", "LINEAR_EXACT") and width >= 1)
        voi = Voi(center - width / 2, center + width / 2 - shortened, function == "SIGMOID")
    elif span:
        voi = Voi(*span)
    else:
        raise Unreadable("its values are floats and it has no window to display them by. Leave display= out")
    return voi._replace(
        is_inverted=attributes.get(_PHOTOMETRIC) == "MONOCHROME1" or attributes.get(_SHAPE) == "INVERSE"
    )


def _first_number(value: Any) -> float:
    value = value[0] if isinstance(value, list) else value
    return value if isinstance(value, int | float) else math.nan


def _table(item: dict[str, Any], is_signed: bool, order: str) -> Voi:
    (count, first, bits), data = item["LUTDescriptor"], item["LUTData"]
    count = count % 65536 or 65536
    if isinstance(data, bytes):
        data = np.frombuffer(data, order + "u2" if len(data) >= 2 * count else "u1")
    if np.size(data) < count or not 0 < bits <= 16:
        raise Unreadable("its VOI LUT is incomplete. Export it again, or leave display= out")
    entries = np.ravel(data)[:count]
    first -= 65536 * (is_signed and first >= 32768)
    white = 2 ** max(bits, int(entries.max()).bit_length()) - 1
    return Voi(first, first + count - 1, table=(entries / white).astype(np.float32).tobytes())


class DisplayReader(Reader):
    _tag = Tag("DisplayReader")

    def __init__(self, grey: Reader, vois: list[Voi]) -> None:
        """One Voi a plane, with Z fastest."""
        self._grey, self.name, self.files = grey, grey.name, grey.files
        distinct: dict[Voi, Voi] = {}
        self._vois = [distinct.setdefault(voi, voi) for voi in vois]
        self._held_bytes = sum([len(voi.table) for voi in distinct])
        header = grey.header
        held = borrowed_bytes(math.prod(header.unit or [_TILE_VOXELS]) * header.dtype.itemsize)
        self.header = dataclasses.replace(
            header,
            dtype=np.dtype(np.float32),
            meta={**header.meta, "photometric_interpretation": "MONOCHROME2"},
            scratch=header.scratch + held + 32 * _TILE_VOXELS,
        )

    def fill(self, window: Window, out: np.ndarray) -> None:
        header = self._grey.header
        for part in [window] if header.unit else tiles(window, _TILE_VOXELS):
            size, target = size_of(part), out[relative(part, window)]
            buffer = borrow(math.prod(size) * header.dtype.itemsize)
            self._grey.fill(part, values := np.ndarray(size, header.dtype, buffer))
            areas = tiles((slice(0, size[2]), slice(0, size[3])), _TILE_VOXELS)
            for c, z, area in itertools.product(range(size[0]), range(size[1]), areas):
                voi = self._vois[(part[0].start + c) * header.shape[1] + part[1].start + z]
                target[c, z][area] = voi.shades(values[c, z][area])
            give_back(buffer)
