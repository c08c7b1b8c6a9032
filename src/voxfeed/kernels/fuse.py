"""What a plan comes to for one patch: how far each step can be read, and which warps become one."""

from typing import Any

from voxfeed.kernels.jit import subroutine
from voxfeed.kernels.pointers import copy_items, reals, shift
from voxfeed.kernels.rows import *

_FAR = 1 << 30


@subroutine
def passes_through(step: Any) -> bool:
    """Whether its values can be had from its input's by moving whole voxels or by a linear gain."""
    return step[KIND] in (PASS_STEP, MOVE_STEP) or step[FLAGS] & LINEAR != 0 or not reals(step[OWN])[ACTS]


@subroutine
def fuse(last: Any, patch: int) -> None:
    """Writes OWN, EXTENT, INSIDE, LINK and IS_BENT of the steps up to `last`.

    EXTENT is the (start, stop) of what can be read along Z, Y and X. It reaches past the frame for a patch, which is
    a view. INSIDE is where a move has its input's voxels. LINK says how many steps back lies the warp that this one
    takes in, so that voxels are blended only once.
    """
    for back in range(last[LENGTH] - 1, -1, -1):
        step = shift(last, -back * STEP_WORDS)
        before, kind, is_view = shift(step, -STEP_WORDS), step[KIND], step[FLAGS] & VIEW != 0
        step[OWN], step[LINK] = step[TABLE] + patch * step[TABLE_STRIDE], 0
        numbers = reals(step[OWN])
        if is_view or not numbers[ACTS]:
            copy_items(shift(step, EXTENT), shift(before, EXTENT), 6)
        if not numbers[ACTS]:
            continue
        for axis in range(3):
            ends, length = shift(step, EXTENT + 2 * axis), step[SHAPE + 1 + axis]
            if not is_view:
                ends[0], ends[1] = 0, length
            elif kind in (WARP_STEP, EXTEND_STEP):
                ends[0], ends[1] = -_FAR, _FAR
            elif kind == JOIN_STEP:
                other = shift(before, EXTENT + 2 * axis - before[LENGTH] * STEP_WORDS)
                ends[0], ends[1] = max(ends[0], other[0]), min(ends[1], other[1])
            elif kind == PICK_STEP and axis == 0 and step[DETAIL]:
                ends[0], ends[1] = 0, 1
            if kind != MOVE_STEP:
                continue
            for source in range(3):
                sign, start = numbers[PARAMETERS + 4 * source + axis], int(numbers[PARAMETERS + 4 * source + 3])
                if sign:
                    low = before[EXTENT + 2 * source] if is_view else 0
                    high = before[EXTENT + 2 * source + 1] if is_view else before[SHAPE + 1 + source]
                    low, high = (low - start, high - start) if sign > 0 else (start - high + 1, start - low + 1)
                    if is_view:
                        ends[0], ends[1] = low, high
                    step[INSIDE + 2 * axis], step[INSIDE + 2 * axis + 1] = max(low, ends[0]), min(high, ends[1])
        if kind == WARP_STEP:
            step[IS_BENT], link = step[FLAGS] & BENDS, 1
            while passes_through(before):
                before, link = shift(before, -STEP_WORDS), link + 1
            alone = (step[FLAGS] | before[FLAGS]) & (ANTIALIAS | BY_ORDER) or (step[IS_BENT] and before[IS_BENT])
            if before[KIND] == WARP_STEP and not alone:
                step[LINK] = link
                step[IS_BENT] |= before[IS_BENT]
