"""Lowering: a row that asks a step for a window becomes rows that operations can run.

Rows lie on a stack, and the top one is next. Each function takes that one and returns the new top, so what is to run
last is left lowest. Buffers are stacked in the arena likewise, which is why a dry run tells a window's scratch.
"""

import math
from typing import Any

from voxfeed.kernels.fuse import passes_through
from voxfeed.kernels.jit import subroutine
from voxfeed.kernels.pointers import address_of, call, copy_items, local_reals, reals, shift, words
from voxfeed.kernels.rows import *

_CACHED_BYTES = 2 << 20  # a buffer that is written and at once read again should stay in the processor's cache
_LONGEST_COPY = 1 << 24  # voxels, so that a run can pause
_SHORTEST_WITH_MARGIN = 24  # every tile reads the same margin, so tiny ones would only repeat that work
_ROUNDING = 1e-6  # of a voxel: how far an operation's position may lie from one computed here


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
def _then_in_place(row: Any, operation: int) -> Any:
    """Leaves an operation on the row's result, with its gain, and returns the row without that."""
    rest = pushed(row)
    rest[GAIN] = rest[NEEDS] = 0
    row[OPERATION] = operation
    copy_items(shift(row, SOURCE), shift(row, OUT), 6)
    copy_items(shift(row, BOX_START), shift(row, START), 8)
    return rest


@subroutine
def _take_gain(row: Any, step: Any) -> None:
    row[GAIN], row[GAIN_CHANNEL], row[GAIN_SLICES] = step[OWN] + 8 * PARAMETERS, step[DETAIL], step[DETAIL + 1]
    row[NEEDS] = step[OWN]


@subroutine
def _staged(row: Any, operation: int, child: Any, number: int) -> Any:
    """The operation is to get the same window of the step `child`, which has that number, in a buffer."""
    row[OPERATION], row[THEN], row[CHILD], row[SOURCE_TYPE] = STAGE, operation, number, child[TYPE]
    row[OPTIONS], row[WAVES], real = child[FLAGS] & LARGE_TILES, 0, reals(row)
    for entry in range(15):
        real[MATRIX + entry] = entry < 12 and entry % 5 == 0
    for end in range(6):
        real[BOUNDS + end] = child[EXTENT + end] - end % 2
    return row


@subroutine
def _reach(matrix: Any, bounds: Any, axis: int) -> tuple[float, float]:
    """The ends along an axis of a box that has been through a matrix."""
    middle, half = matrix[4 * axis + 3], 0.0
    for along in range(3):
        middle += matrix[4 * axis + along] * (bounds[2 * along] + bounds[2 * along + 1]) / 2
        half += abs(matrix[4 * axis + along]) * (bounds[2 * along + 1] - bounds[2 * along]) / 2
    return middle - half, middle + half


@subroutine
def _window_reach(row: Any, axis: int) -> tuple[float, float]:
    centres = local_reals(6)
    for along in range(3):
        centres[2 * along], centres[2 * along + 1] = row[START + 1 + along], row[STOP + 1 + along] - 1
    low, high = _reach(shift(reals(row), MATRIX), centres, axis)
    return low - reals(row)[MARGIN + axis], high + reals(row)[MARGIN + axis]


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
        low, high = _reach(matrix, shift(old, entry // 3 * 6), axis)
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
        low, high = _window_reach(row, axis)
        is_inside &= (box[2 * axis] - 0.499 < low) & (high < box[2 * axis + 1] - 0.501)
    if is_inside:
        return row
    rest = _then_in_place(row, STAGE if row[WAVES] else PAINT)
    row[THEN], row[CHILD], row[NUMBERS] = PAINT_BENT, -1, address_of(step) + 8 * FILL
    for end in range(6):
        reals(row)[FRAME + end] = box[end]
    return rest


@subroutine
def _lower_warp(steps: Any, row: Any) -> Any:
    """One interpolation for the warp and all that it takes in. Their walls and gains follow, the earliest first."""
    number = row[STEP]
    top = step = shift(steps, number * STEP_WORDS)
    _staged(row, TRILINEAR, top, number)
    for end in range(6):
        reals(row)[BOUNDS + end] = 4e9 * (end % 2 - 0.5)
    lowest = number
    while number >= lowest:
        real, before = reals(row), shift(step, -STEP_WORDS)
        acts = reals(step[OWN])[ACTS] != 0
        if acts and step[KIND] == GAIN_STEP:
            _take_gain(row, step)
            row = _then_in_place(row, COPY)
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
        return row
    if flags & NEAREST_VOXEL:
        row[THEN] = SEPARABLE_NEAREST if is_separable else NEAREST
        return row
    row[THEN] = SEPARABLE if is_separable else TRILINEAR
    # Small integers are read as they are stored, and their gains are applied to the result, which saves a pass.
    while step[TYPE] == FLOAT32 and passes_through(step) and not step[FLAGS] & PADS:
        number, step = number - 1, shift(step, -STEP_WORDS)
    if step[TYPE] & 10 == 0:
        for later in range(row[CHILD], number, -1):
            gain = shift(steps, later * STEP_WORDS)
            if gain[KIND] == GAIN_STEP and reals(gain[OWN])[ACTS]:
                row = _then_in_place(row, COPY) if row[GAIN] else row
                _take_gain(row, gain)
        row[UNSCALED], row[SOURCE_TYPE] = number, step[TYPE]
    elif is_separable and number == row[CHILD] and step[KIND] == GAIN_STEP and step[TYPE - STEP_WORDS] & 10 == 0:
        _take_gain(row, step)  # one that clips, or differs by slice, is applied to each row as it is read
        row[CHILD], row[SOURCE_TYPE] = number - 1, step[TYPE - STEP_WORDS]
    return row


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
        return _staged(row, CAST, step, number)
    keeps_slices = kind != PICK_STEP or not step[DETAIL]
    if kind == MOVE_STEP:
        keeps_slices = numbers[PARAMETERS] == 1 and numbers[PARAMETERS + 3] == 0
    # A gain rides down to the copy from the source, where nothing on the way changes what it would give.
    stops_gain = kind >= WARP_STEP or step[FLAGS] & ROUNDS != 0 or (row[GAIN_SLICES] > 1 and not keeps_slices)
    if (row[GAIN] and stops_gain) or (kind >= WARP_STEP and row[OUT_TYPE] != step[TYPE]):
        return _then_in_place(row, COPY) if step[TYPE] == FLOAT32 else _staged(row, COPY, step, number)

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
        return _lower_warp(steps, row)
    if kind == EXTEND_STEP:
        row[NUMBERS] = address_of(step)
        return words(call(step[DETAIL], row))
    if kind == FILTER_STEP:
        row = _staged(row, step[DETAIL], before, number - 1)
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
            _take_gain(row, step)
        if kind == EDIT_STEP or in_passing:
            row = _then_in_place(row, COPY if kind == GAIN_STEP else step[DETAIL])
        if in_passing:
            row = _then_in_place(row, MEASURE)
    row[STEP] -= 1
    return row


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
        low, high = _window_reach(row, axis)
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


@subroutine
def lower_staged(state: Any, row: Any) -> Any:
    """Asks for the input in a buffer, or halves the window if that would be too large."""
    steps, limit = words(state[STEPS]), state[TILE_BYTES]
    if not (row[OPTIONS] & LARGE_TILES or row[WAVES]):
        limit = min(limit, _CACHED_BYTES)
    buffer, needed = _set_box(steps, row)
    if needed > limit:
        if row[STOP] - row[START] > 1 and not row[OPTIONS] & ALL_CHANNELS:
            return split(row, 0, (row[START] + row[STOP]) // 2)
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
            return split(row, best, (row[START + best] + row[STOP + best]) // 2)
    if row[GAIN] and row[UNSCALED] >= 0:  # tile by tile, while each is in the processor's cache
        row = _then_in_place(row, COPY)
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
    return row
