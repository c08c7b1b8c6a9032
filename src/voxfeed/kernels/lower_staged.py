"""Lowering a row whose operation needs its input in a buffer. It is compiled apart, as a warp's is."""

import math
from typing import Any

from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.lower import pushed, split, then_in_place, window_reach
from voxfeed.kernels.pointers import address_of, copy_items, reals, shift, words
from voxfeed.kernels.rows import *

_CACHED_BYTES = 2 << 20  # a buffer that is written and at once read again should stay in the processor's cache
_SHORTEST_WITH_MARGIN = 24  # every tile reads the same margin, so tiny ones would only repeat that work


@subroutine
def _set_box(steps: Any, row: Any) -> tuple[int, int]:
    """Finds the window of the input that the row needs. Returns its bytes, and those with the operation's tables."""
    real, operation, tables = reals(row), row[THEN], 256
    child = shift(steps, row[CHILD] * STEP_WORDS)
    row[BOX_START], row[BOX_STOP] = row[START], row[STOP]
    if row[OPTIONS] & ALL_CHANNELS:
        row[BOX_START], row[BOX_STOP] = 0, child[SHAPE]
    elif operation == CALL:
        row[BOX_STOP] += child[SHAPE] - child[STEP_WORDS + SHAPE]
    nbytes, plane = 1 << (row[SOURCE_TYPE] & 3), 0
    for axis in range(2, -1, -1):
        start, stop, margin = row[START + 1 + axis], row[STOP + 1 + axis], real[MARGIN + axis]
        low, high = window_reach(row, axis)
        if operation in (SEPARABLE, SEPARABLE_NEAREST, RESIZE_BY_ORDER, BLEND_LABELS):
            tables += (stop - start) * (8 * int(2 * margin) + 32)
            if start < row[SIZE + axis] and stop > 0:  # those in the frame are held to it
                low = min(low, real[FRAME + 2 * axis + 1] - margin)
                high = max(high, real[FRAME + 2 * axis] + margin)
            if operation == SEPARABLE_NEAREST and margin:  # it may be rounded in float32
                low, high = low - 3e-7 * abs(low), high + 3e-7 * abs(high)
        first, last = real[BOUNDS + 2 * axis], real[BOUNDS + 2 * axis + 1]
        row[BOX_START + 1 + axis] = math.floor(min(max(low, first), last))
        row[BOX_STOP + 1 + axis] = math.ceil(min(max(high, first), last)) + 1
        length = row[BOX_STOP + 1 + axis] - row[BOX_START + 1 + axis]
        if operation >= TRILINEAR and operation < READ:
            tables += 8 * (length + 2 * int(margin)) + (stop - start) * (8 * WAVE_COUNT if row[WAVES] else 8)
        row[SOURCE_STRIDES + 1 + axis], plane = nbytes, nbytes
        nbytes *= length
    row[SOURCE_STRIDES] = nbytes
    if operation == BLUR or (operation in (TRILINEAR, RESIZE_BY_ORDER) and nbytes > plane):
        tables += plane  # to work in, or to read past the end
    nbytes = (nbytes * (row[BOX_STOP] - row[BOX_START]) + 63) // 64 * 64 if row[CHILD] >= 0 else 0
    return nbytes, nbytes + (tables + 63) // 64 * 64


@Operation
def lower_staged(state: Any, row: Any) -> int:
    """Asks for the input in a buffer, or halves the window if that would be too large."""
    steps, limit = words(state[STEPS]), state[TILE_BYTES]
    if not (row[OPTIONS] & LARGE_TILES or row[WAVES]):
        limit = min(limit, _CACHED_BYTES)
    buffer, needed = _set_box(steps, row)
    if needed > limit:
        if row[STOP] - row[START] > 1 and not row[OPTIONS] & ALL_CHANNELS:
            return address_of(split(row, 0, (row[START] + row[STOP]) // 2))
        best, least = 0, math.inf
        for axis in range(1, 4):  # whichever saves most, sparing X, since long rows are the cheapest to read
            half, length = pushed(row), row[STOP + axis] - row[START + axis]
            shortest = _SHORTEST_WITH_MARGIN if row[WAVES] else 1
            if row[THEN] >= BLUR and reals(row)[MARGIN + axis - 1] >= 1:
                shortest = max(_SHORTEST_WITH_MARGIN, 2 * int(reals(row)[MARGIN + axis - 1]))
                shortest = math.ceil(shortest / reals(row)[MATRIX + 5 * axis - 5])
            half[START + axis] += length // 4
            half[STOP + axis] = half[START + axis] + (length + 1) // 2
            cost = _set_box(steps, half)[1] * (1 + 0.1 * (axis - 1) ** 2)
            if length > shortest and cost < least:
                best, least = axis, cost
        if best:
            return address_of(split(row, best, (row[START + best] + row[STOP + best]) // 2))
    if row[GAIN] and row[UNSCALED] >= 0:  # tile by tile, while each is in the processor's cache
        row = then_in_place(row, COPY)
    row[OPERATION], row[SOURCE] = row[THEN], state[ARENA] + row[TOP]
    row[SPACE] = row[SOURCE] + buffer
    row[TOP] += needed
    state[NEEDED] = max(state[NEEDED], row[TOP])
    if row[WAVES]:
        row = pushed(row)
        row[OPERATION] = PHASES
    if row[CHILD] >= 0:
        row = pushed(row)
        row[OPERATION], row[STEP], row[GAIN], row[NEEDS] = ASK, row[CHILD], 0, 0
        copy_items(shift(row, START), shift(row, BOX_START), 8)
        copy_items(shift(row, OUT), shift(row, SOURCE), 6)
    return address_of(row)
