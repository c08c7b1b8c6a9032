"""Lowering for the step that continues its input past the edges, by repeating them or by mirroring.

It is an operation of its own, so that only plans with such a step compile it.
"""

from typing import Any

from voxfeed.kernels.jit import Operation
from voxfeed.kernels.lower import pushed, split
from voxfeed.kernels.pointers import address_of, copy_items, reals, shift, words
from voxfeed.kernels.rows import *


@Operation
def lower_extend(row: Any, _: Any) -> int:
    """Brings one axis of the window inside, and returns the address of the new top row. NUMBERS is the step's."""
    step = words(row[NUMBERS])
    for axis in range(1, 4):
        ends = shift(step, EXTENT - STEP_WORDS + 2 * axis - 2)
        start, stop, low, last = row[START + axis], row[STOP + axis], ends[0], ends[1] - 1
        if low <= start and stop <= last + 1:
            continue
        if reals(step[OWN])[PARAMETERS] and last > low:
            period = 2 * (last - low)
            place = (start - low) % period
            is_mirrored = place >= last - low
            run = period - place + 1 if is_mirrored else last - low - place + 1
            if start + run < stop:
                return address_of(split(row, axis, start + run))
            if is_mirrored:
                row[OUT] += (stop - start - 1) * row[OUT_STRIDES + axis]
                row[OUT_STRIDES + axis], place = -row[OUT_STRIDES + axis], run - (stop - start)
            row[START + axis], row[STOP + axis] = low + place, low + place + stop - start
            return address_of(row)
        if start < low < stop or start <= last < stop - 1:
            return address_of(split(row, axis, low if start < low else last + 1))
        edge = pushed(row)  # is read into the first layer, which the others then copy
        edge[START + axis] = min(max(start, low), last)
        edge[STOP + axis] = edge[START + axis] + 1
        copy_items(shift(row, SOURCE), shift(row, OUT), 6)
        copy_items(shift(row, BOX_START), shift(row, START), 8)
        row[OPERATION], row[SOURCE_STRIDES + axis], row[START + axis] = COPY, 0, start + 1
        row[OUT] += row[OUT_STRIDES + axis]
        if stop - start == 1:
            copy_items(row, edge, ROW_WORDS)
            return address_of(row)
        return address_of(edge)
    row[STEP] -= 1
    return address_of(row)
