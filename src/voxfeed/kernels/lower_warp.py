"""Lowering a warp. It is compiled apart, so that plans without one do not wait for it."""

import math
from typing import Any

from voxfeed.kernels.fuse import passes_through
from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.lower import reach, staged, take_gain, then_in_place, window_reach
from voxfeed.kernels.pointers import address_of, copy_items, local_reals, reals, shift, words
from voxfeed.kernels.rows import *

_ROUNDING = 1e-6  # of a voxel: how far an operation's position may lie from one computed here


@subroutine
def _descend(row: Any, step: Any) -> None:
    """Takes the row's matrices and bounds through a move or a warp, to its input."""
    real, matrix, old = reals(row), reals(step[OWN] + 8 * PARAMETERS), local_reals(12)
    limits = shift(step, EXTENT - STEP_WORDS)
    for field in (MATRIX, FROM_BEND):
        copy_items(old, shift(real, field), 12)
        for entry in range(12):
            line, column = shift(matrix, entry // 4 * 4), entry % 4
            total = line[0] * old[column] + line[1] * old[4 + column] + line[2] * old[8 + column]
            real[field + entry] = total + line[3] if column == 3 else total
    copy_items(old, shift(real, BOUNDS), 12)
    for entry in range(6):
        axis = entry % 3
        low, high = reach(matrix, shift(old, entry // 3 * 6), axis)
        first, last = float(limits[2 * axis]), float(limits[2 * axis + 1] - 1)
        real[BOUNDS + 2 * entry], real[BOUNDS + 2 * entry + 1] = min(max(low, first), last), min(max(high, first), last)
    _set_margins(row)


@subroutine
def _set_margins(row: Any) -> None:
    real, waves = reals(row), reals(row[WAVES])
    for axis in range(3):
        margin, turn = 0.0, shift(real, FROM_BEND + 4 * axis)
        for column in range(4):  # moves by whole voxels are not rounded
            entry = real[MATRIX + 4 * axis + column]
            margin = _ROUNDING if entry != math.floor(entry) else margin
        for wave in range(WAVE_COUNT if row[WAVES] else 0):
            parts = shift(waves, 9 * wave + 3)
            cosine = turn[0] * parts[0] + turn[1] * parts[2] + turn[2] * parts[4]
            sine = turn[0] * parts[1] + turn[1] * parts[3] + turn[2] * parts[5]
            margin += 1.0001 * math.sqrt(cosine * cosine + sine * sine)
        real[MARGIN + axis] = margin


@subroutine
def _wall(row: Any, step: Any, box: Any) -> Any:
    """Leaves a row that paints the step's fill wherever the position lies outside `box`, if it does anywhere."""
    is_inside = True
    for axis in range(3):
        low, high = window_reach(row, axis)
        is_inside &= (box[2 * axis] - 0.499 < low) & (high < box[2 * axis + 1] - 0.501)
    if is_inside:
        return row
    rest = then_in_place(row, STAGE if row[WAVES] else PAINT)
    row[THEN], row[CHILD], row[NUMBERS] = PAINT_BENT, -1, address_of(step) + 8 * FILL
    for end in range(6):
        reals(row)[FRAME + end] = box[end]
    return rest


@Operation
def lower_warp(state: Any, row: Any) -> int:
    """One interpolation for the warp and all that it takes in. Their walls and gains follow, the earliest first."""
    steps, number = words(state[STEPS]), row[STEP]
    top = step = shift(steps, number * STEP_WORDS)
    staged(row, TRILINEAR, top, number)
    for end in range(6):
        reals(row)[BOUNDS + end] = 4e15 * (end % 2 - 0.5)
    lowest = number
    while number >= lowest:
        real, before = reals(row), shift(step, -STEP_WORDS)
        acts = reals(step[OWN])[ACTS] != 0
        if acts and step[KIND] == GAIN_STEP:
            take_gain(row, step)
            row = then_in_place(row, COPY)
        elif acts and step[KIND] == MOVE_STEP:
            row = _wall(row, step, shift(step, INSIDE))
            _descend(row, step)
        elif acts and step[KIND] == WARP_STEP:
            if step[FLAGS] & BENDS:
                row[WAVES] = step[OWN] + 8 * (PARAMETERS + 12)
                copy_items(shift(row, TO_BEND), shift(row, MATRIX), 12)
                for entry in range(12):
                    real[FROM_BEND + entry] = entry % 5 == 0
                _set_margins(row)
                for end in range(6):
                    real[BOUNDS + end] += real[MARGIN + end // 2] * (end % 2 * 2 - 1)
            _descend(row, step)
            if number == row[STEP]:  # a resize shows its input's frame and no more, even of a patch
                for end in range(6):
                    real[FRAME + end] = before[SHAPE + 1 + end // 2] - 1 if end % 2 else 0
            if step[FLAGS] & (RESIZE | VIEW) != RESIZE:
                row = _wall(row, step, shift(before, EXTENT))
            lowest -= step[LINK]
        number, step = number - 1, before

    real, flags = reals(row), top[FLAGS]
    is_separable = not row[WAVES]
    for entry in (1, 2, 4, 6, 8, 9):
        is_separable &= real[MATRIX + entry] == 0
    row[CHILD], row[OPTIONS] = number, flags | (PLAIN_RESIZE if flags & RESIZE and not top[LINK] else 0)
    for axis in range(3):
        row[SIZE + axis] = top[SHAPE + 1 + axis] if flags & RESIZE else 0
        if flags & ANTIALIAS and real[MATRIX + 5 * axis] > 1:
            real[MARGIN + axis] = real[MATRIX + 5 * axis]
        if flags & BY_ORDER and top[DETAIL + 1] >> 2 * axis & 3 == 3:
            real[MARGIN + axis] = SPLINE_REACH
    if flags & BY_ORDER:
        row[THEN], row[NUMBERS] = top[DETAIL], top[DETAIL + 1]
        return address_of(row)
    if flags & NEAREST_VOXEL:
        row[THEN] = SEPARABLE_NEAREST if is_separable else NEAREST
        return address_of(row)
    row[THEN] = SEPARABLE if is_separable else TRILINEAR
    # Small integers are read as they are stored, and their gains are applied to the result, which saves a pass.
    while step[TYPE] == FLOAT32 and passes_through(step) and not step[FLAGS] & PADS:
        number, step = number - 1, shift(step, -STEP_WORDS)
    if step[TYPE] & 10 == 0:
        for later in range(row[CHILD], number, -1):
            gain = shift(steps, later * STEP_WORDS)
            if gain[KIND] == GAIN_STEP and reals(gain[OWN])[ACTS]:
                row = then_in_place(row, COPY) if row[GAIN] else row
                take_gain(row, gain)
        row[UNSCALED], row[SOURCE_TYPE] = number, step[TYPE]
    elif is_separable and number == row[CHILD] and step[KIND] == GAIN_STEP and step[TYPE - STEP_WORDS] & 10 == 0:
        take_gain(row, step)  # one that clips, or differs by slice, is applied to each row as it is read
        row[CHILD], row[SOURCE_TYPE] = number - 1, step[TYPE - STEP_WORDS]
    return address_of(row)
