"""Lowering: a row that asks a step for a window becomes rows that operations can run.

Rows lie on a stack, and the top one is next. Each function takes that one and returns the new top, so what is to run
last is left lowest. Buffers are stacked in the arena likewise, which is why a dry run tells a window's scratch.
"""

from typing import Any

from voxfeed.kernels.jit import subroutine
from voxfeed.kernels.pointers import address_of, call, copy_items, local_reals, reals, shift, words
from voxfeed.kernels.rows import *

_LONGEST_COPY = 1 << 24  # voxels, so that a run can pause


@subroutine
def pushed(row: Any) -> Any:
    copy_items(shift(row, ROW_WORDS), row, ROW_WORDS)
    return shift(row, ROW_WORDS)


@subroutine
def split(row: Any, axis: int, at: int) -> Any:
    first = pushed(row)
    row[OUT] += (at - row[START + axis]) * row[OUT_STRIDES + axis]
    first[STOP + axis] = row[START + axis] = at
    return first


@subroutine
def then_in_place(row: Any, operation: int) -> Any:
    """Leaves an operation on the row's result, with its gain, and returns the row without that."""
    rest = pushed(row)
    rest[GAIN] = rest[NEEDS] = 0
    row[OPERATION] = operation
    copy_items(shift(row, SOURCE), shift(row, OUT), 6)
    copy_items(shift(row, BOX_START), shift(row, START), 8)
    return rest


@subroutine
def take_gain(row: Any, step: Any) -> None:
    row[GAIN], row[GAIN_CHANNEL], row[GAIN_SLICES] = step[OWN] + 8 * PARAMETERS, step[DETAIL], step[DETAIL + 1]
    row[NEEDS] = step[OWN]


@subroutine
def staged(row: Any, operation: int, child: Any, number: int) -> Any:
    """The operation is to get the same window of the step `child`, which has that number, in a buffer."""
    row[OPERATION], row[THEN], row[CHILD], row[SOURCE_TYPE] = STAGE, operation, number, child[TYPE]
    row[OPTIONS], row[WAVES], real = child[FLAGS] & LARGE_TILES, 0, reals(row)
    for entry in range(15):
        real[MATRIX + entry] = entry < 12 and entry % 5 == 0
    for end in range(6):
        real[BOUNDS + end] = child[EXTENT + end] - end % 2
    return row


@subroutine
def reach(matrix: Any, bounds: Any, axis: int) -> tuple[float, float]:
    """The ends along an axis of a box that has been through a matrix."""
    middle, half = matrix[4 * axis + 3], 0.0
    for along in range(3):
        middle += matrix[4 * axis + along] * (bounds[2 * along] + bounds[2 * along + 1]) / 2
        half += abs(matrix[4 * axis + along]) * (bounds[2 * along + 1] - bounds[2 * along]) / 2
    return middle - half, middle + half


@subroutine
def window_reach(row: Any, axis: int) -> tuple[float, float]:
    centres = local_reals(6)
    for along in range(3):
        centres[2 * along], centres[2 * along + 1] = row[START + 1 + along], row[STOP + 1 + along] - 1
    low, high = reach(shift(reals(row), MATRIX), centres, axis)
    return low - reals(row)[MARGIN + axis], high + reals(row)[MARGIN + axis]


@subroutine
def _filled(row: Any, step: Any) -> Any:
    row[OPERATION], row[SOURCE], row[SOURCE_TYPE] = COPY, address_of(step) + 8 * FILL, step[TYPE]
    for along in range(4):
        row[SOURCE_STRIDES + along] = 0
    return row


@subroutine
def _lower_move(row: Any, step: Any) -> Any:
    """It costs no pass of its own: its input is written into a flipped or transposed view of the result."""
    for axis in range(1, 4 if step[FLAGS] & PADS else 0):
        low, high = step[INSIDE + 2 * axis - 2], step[INSIDE + 2 * axis - 1]
        if max(low, row[START + axis]) >= min(high, row[STOP + axis]):
            return _filled(row, step)
        if low > row[START + axis] or high < row[STOP + axis]:
            return split(row, axis, low if low > row[START + axis] else high)
    old, matrix = pushed(row), reals(step[OWN] + 8 * PARAMETERS)
    for entry in range(9):
        source, axis = entry // 3 + 1, entry % 3 + 1
        sign, start = matrix[4 * source + axis - 5], int(matrix[4 * source - 1])
        first, stop, stride = old[START + axis], old[STOP + axis], old[OUT_STRIDES + axis]
        if sign < 0:
            row[OUT] += (stop - first - 1) * stride
            first, stop, stride = 1 - stop, 1 - first, -stride
        if sign:
            row[START + source], row[STOP + source], row[OUT_STRIDES + source] = start + first, start + stop, stride
    row[STEP] -= 1
    return row


@subroutine
def _lower_pick(row: Any, step: Any) -> Any:
    """Channels that are neighbours in the input, along C or as slices along Z, are asked for together."""
    channel, of_slices, run = row[START], step[DETAIL], 1
    picks = reals(step[OWN] + 8 * (PARAMETERS + 2 * channel))
    may_run = picks[0] >= 0 and not (of_slices and row[GAIN] and row[GAIN_CHANNEL])
    while may_run and channel + run < row[STOP]:
        may_run = picks[2 * run + of_slices] == picks[of_slices] + run
        may_run &= picks[2 * run + 1 - of_slices] == picks[1 - of_slices]
        run += may_run
    if channel + run < row[STOP]:
        return split(row, 0, channel + run)
    if picks[0] < 0:
        return _filled(row, step)
    row[START], row[STOP] = int(picks[0]), int(picks[0]) + (1 if of_slices else run)
    if of_slices:
        row[START + 1], row[STOP + 1], row[OUT_STRIDES + 1] = int(picks[1]), int(picks[1]) + run, row[OUT_STRIDES]
    row[GAIN] += (channel - row[START]) * row[GAIN_CHANNEL] if row[GAIN] else 0
    row[STEP] -= 1
    return row


@subroutine
def lower_step(steps: Any, row: Any) -> Any:
    number = row[STEP]
    step = shift(steps, number * STEP_WORDS)
    before, numbers = shift(step, -STEP_WORDS), reals(step[OWN])
    kind = step[KIND] if numbers[ACTS] and not (step[KIND] == GAIN_STEP and row[UNSCALED] >= 0) else PASS_STEP
    if number == row[UNSCALED]:
        row[UNSCALED] = -1
        return row
    if row[UNSCALED] < 0 and row[OUT_TYPE] != step[TYPE] and row[OUT_TYPE] != FLOAT32:
        return staged(row, CAST, step, number)
    keeps_slices = kind != PICK_STEP or not step[DETAIL]
    if kind == MOVE_STEP:
        keeps_slices = numbers[PARAMETERS] == 1 and numbers[PARAMETERS + 3] == 0
    # A gain rides down to the copy from the source, where nothing on the way changes what it would give.
    stops_gain = kind >= WARP_STEP or step[FLAGS] & ROUNDS != 0 or (row[GAIN_SLICES] > 1 and not keeps_slices)
    if (row[GAIN] and stops_gain) or (kind >= WARP_STEP and row[OUT_TYPE] != step[TYPE]):
        return then_in_place(row, COPY) if step[TYPE] == FLOAT32 else staged(row, COPY, step, number)

    if kind == SOURCE_STEP:
        row[OPERATION] = COPY if step[MEMORY] else READ_RAW if step[DETAIL] else READ
        copy_items(shift(row, SOURCE), shift(step, MEMORY), 5)
        row[SOURCE_TYPE], row[NUMBERS], row[SPACE], voxels = step[TYPE], step[DETAIL], step[MAPS], 1
        for axis in range(3, -1, -1):
            length, row[BOX_START + axis] = row[STOP + axis] - row[START + axis], 0
            voxels *= length
            if voxels > _LONGEST_COPY and row[OPERATION] != READ:
                row[OPERATION] = ASK
                return split(row, axis, row[START + axis] + length // 2)
        return row
    if kind == MOVE_STEP:
        return _lower_move(row, step)
    if kind == WARP_STEP:
        row[OPERATION] = WARP
        return row
    if kind == EXTEND_STEP:
        row[NUMBERS] = address_of(step)
        return words(call(step[DETAIL], row))
    if kind == FILTER_STEP:
        row = staged(row, step[DETAIL], before, number - 1)
        row[SOURCE_TYPE], row[NUMBERS], row[OPTIONS] = step[DETAIL + 1], step[OWN], step[FLAGS]
        row[NEEDS] = step[OWN]
        copy_items(shift(reals(row), MARGIN), shift(numbers, PARAMETERS), 3)
        return row
    if kind == PICK_STEP:
        return _lower_pick(row, step)
    if kind == JOIN_STEP:
        channel, boundary = row[START], step[SHAPE] - before[SHAPE]
        if channel < boundary < row[STOP]:
            return split(row, 0, boundary)
        if channel < boundary:
            gap, row[STEP] = 0, number - before[LENGTH]
        else:
            gap = boundary
        row[START], row[STOP] = channel - gap, row[STOP] - gap
        row[GAIN] += gap * row[GAIN_CHANNEL] if row[GAIN] else 0
    elif kind >= GAIN_STEP:
        # Where all of the input is wanted anyway, it is measured in passing, and so read just once.
        in_passing = not numbers[KNOWN] and not step[FLAGS] & ROUNDS
        for axis in range(4):
            in_passing &= (row[START + axis] == 0) & (row[STOP + axis] == step[SHAPE + axis])
        row[NUMBERS] = row[NEEDS] = step[OWN]
        if kind == GAIN_STEP:
            take_gain(row, step)
        if kind == EDIT_STEP or in_passing:
            row = then_in_place(row, COPY if kind == GAIN_STEP else step[DETAIL])
        if in_passing:
            row = then_in_place(row, MEASURE)
    row[STEP] -= 1
    return row
