"""Crop, flip, turn, fill, cast, scale and clip, in one pass. All but the last three arrive as strides."""

from typing import Any

import numpy as np

from voxfeed.kernels.jit import Operation, helper, subroutine
from voxfeed.kernels.pointers import (
    address_of,
    as_float32,
    call,
    copy_items,
    floats,
    item_bytes,
    like,
    local_reals,
    local_words,
    prefetch,
    reals,
    shift,
)
from voxfeed.kernels.rows import *

_ROWS_AHEAD, _LONGEST_PREFETCH = 6, 1024  # short rows end before the processor would see their pattern


@subroutine
def _arranged(row: Any) -> tuple[int, int, int, int, int, int, int, int]:
    """A plane as the rows that are quickest to write, in rising order.

    Returns their count and length; then, for the source and for the result, an address and two strides.
    """
    source, out = row[SOURCE], row[OUT]
    for axis in range(4):
        source += (row[START + axis] - row[BOX_START + axis]) * row[SOURCE_STRIDES + axis]
    y, x = (3, 2) if abs(row[OUT_STRIDES + 2]) < abs(row[OUT_STRIDES + 3]) else (2, 3)
    height, down, out_down = row[STOP + y] - row[START + y], row[SOURCE_STRIDES + y], row[OUT_STRIDES + y]
    width, across, out_across = row[STOP + x] - row[START + x], row[SOURCE_STRIDES + x], row[OUT_STRIDES + x]
    if out_down < 0:
        source, out, down, out_down = source + (height - 1) * down, out + (height - 1) * out_down, -down, -out_down
    if out_across < 0:
        source, out = source + (width - 1) * across, out + (width - 1) * out_across
        across, out_across = -across, -out_across
    if down == width * across and out_down == width * out_across:
        height, width = 1, height * width
    return height, width, source, down, across, out, out_down, out_across


@subroutine
def _look_ahead(source: int, down: int, nbytes: int, y: int, height: int) -> None:
    """`nbytes` is negative for rows that run backwards."""
    if abs(nbytes) <= _LONGEST_PREFETCH and abs(down) > abs(nbytes):
        for later in range(y + _ROWS_AHEAD if y else 0, min(y + _ROWS_AHEAD + 1, height)):
            for offset in range(min(nbytes, 0), max(nbytes, 0) + 63, 64):
                prefetch(source + later * down + offset)


@Operation
def copy(row: Any, kind: Any) -> int:
    height, width, first, down, across, first_out, out_down, out_across = _arranged(row)
    size = item_bytes(kind)
    for c in range(row[STOP] - row[START]):
        for z in range(row[STOP + 1] - row[START + 1]):
            source = first + c * row[SOURCE_STRIDES] + z * row[SOURCE_STRIDES + 1]
            out = first_out + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1]
            for y in range(height):
                _look_ahead(source, down, width * across, y, height)
                given, target = like(kind, source + y * down), like(kind, out + y * out_down)
                if out_across == size and across == size:
                    copy_items(target, given, width)
                elif out_across == size and across == -size:
                    for x in range(width):
                        target[x] = given[-x]
                elif out_across == size and across == 0:
                    value = given[0]
                    for x in range(width):
                        target[x] = value
                else:
                    for x in range(width):
                        like(kind, address_of(target) + x * out_across)[0] = like(kind, address_of(given) + x * across)[
                            0
                        ]
    return 0


@helper
def _mapped(stored: Any, is_half: bool, scale: float, offset: float, low: Any, high: Any) -> np.float32:
    value = np.float64(stored)
    if is_half:  # which Numba lacks
        bits = np.uint32(stored)
        wide = as_float32(np.uint32((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13))
        special = as_float32(np.uint32((bits & 0x8000) << 16 | (bits & 0x3FF) << 13 | 0x7F800000))
        value = np.float64(special if bits & 0x7C00 == 0x7C00 else wide) * 2.0**112
    # In float64, so that a large offset cancels exactly. The comparisons let NaN through.
    result = np.float32(value * scale + offset)
    if low > high:  # which stands for no bounds, and zeros that stay
        return result if value != 0 else np.float32(0)
    result = low if result < low else result
    return high if result > high else result


@subroutine
def terms_at(row: Any, c: int, z: int) -> Any:
    """Of the row's gain. Around a patch, the nearest slice's hold."""
    return reals(row[GAIN] + c * row[GAIN_CHANNEL] + 32 * min(max(z, 0), row[GAIN_SLICES] - 1))


@helper
def _convert(row: Any, kind: Any, is_half: bool) -> None:
    height, width, first, down, across, first_out, out_down, out_across = _arranged(row)
    size, terms = item_bytes(kind), local_reals(4)
    terms[0], terms[1], terms[2], terms[3] = 1.0, -0.0, -np.inf, np.inf
    for c in range(row[STOP] - row[START]):
        for z in range(row[STOP + 1] - row[START + 1]):
            source = first + c * row[SOURCE_STRIDES] + z * row[SOURCE_STRIDES + 1]
            out = first_out + c * row[OUT_STRIDES] + z * row[OUT_STRIDES + 1]
            if row[GAIN]:
                copy_items(terms, terms_at(row, row[START] + c, row[START + 1] + z), 4)
            scale, offset, low, high = terms[0], terms[1], np.float32(terms[2]), np.float32(terms[3])
            for y in range(height):
                _look_ahead(source, down, width * across, y, height)
                given, target = like(kind, source + y * down), floats(out + y * out_down)
                if size == 4 and out_across == 4 and source == out:  # two names for it would not be vectorised
                    for x in range(width):
                        target[x] = _mapped(target[x], False, scale, offset, low, high)
                elif out_across == 4 and across == size:
                    for x in range(width):
                        target[x] = _mapped(given[x], is_half, scale, offset, low, high)
                elif out_across == 4 and across == -size:
                    for x in range(width):
                        target[x] = _mapped(given[-x], is_half, scale, offset, low, high)
                else:
                    for x in range(width):
                        stored = like(kind, address_of(given) + x * across)[0]
                        floats(address_of(target) + x * out_across)[0] = _mapped(
                            stored, is_half, scale, offset, low, high
                        )


@Operation
def convert(row: Any, kind: Any) -> int:
    """To float32, through the row's gain. The source may be the result itself."""
    _convert(row, kind, False)
    return 0


@Operation
def convert_half(row: Any, kind: Any) -> int:
    _convert(row, kind, True)
    return 0


@Operation
def copy_pieces(row: Any, pieces: Any) -> int:
    """Copies what lies in the row's window from each piece, by the operation THEN. A word of 0 ends the pieces."""
    part = local_words(ROW_WORDS)
    copy_items(part, row, ROW_WORDS)
    while pieces[PIECE_ADDRESS]:
        copy_items(shift(part, SOURCE), pieces, 5)
        part[OUT] = row[OUT]
        for axis in range(4):
            part[BOX_START + axis] = pieces[PIECE_START + axis]
            part[START + axis] = max(row[START + axis], pieces[PIECE_START + axis])
            part[STOP + axis] = min(row[STOP + axis], pieces[PIECE_STOP + axis])
            part[OUT] += (part[START + axis] - row[START + axis]) * row[OUT_STRIDES + axis]
        call(row[THEN], part)
        pieces = shift(pieces, PIECE_WORDS)
    return 0
