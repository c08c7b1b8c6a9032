"""The loop that lowers jobs and runs their rows, without the GIL. It returns to Python only for what Python must do."""

from typing import Any

from voxfeed.kernels.fuse import fuse
from voxfeed.kernels.jit import Operation
from voxfeed.kernels.lower import lower_step
from voxfeed.kernels.pointers import address_of, call, call_function, copy_items, reals, shift, words
from voxfeed.kernels.rows import *

_VOXELS_BETWEEN_PAUSES = 1 << 25  # so that Ctrl-C and a closed loader are heard
_MOST_DRY_ROWS = 1 << 13  # of a job. Tiles are alike, so later ones would tell nothing new.


@Operation
def run(state: Any, _: Any) -> int:
    """Goes on from where it returned. The row on top of the stack, at DEPTH, is the one that it could not run.

    A dry run runs nothing. It notes NEEDED and LARGEST, and logs each read, with its job's number as PATCH.
    """
    steps, operations, bottom = words(state[STEPS]), words(state[OPERATIONS]), shift(state, STATE_WORDS - ROW_WORDS)
    row, status, effort = shift(bottom, state[DEPTH] * ROW_WORDS), DONE, 0
    while status == DONE:
        if address_of(row) == address_of(bottom) or (state[IS_DRY] and effort > _MOST_DRY_ROWS):
            row = bottom
            if state[NEXT_JOB] == state[JOB_COUNT]:
                break
            row = shift(row, ROW_WORDS)
            copy_items(row, words(state[JOBS] + 8 * JOB_WORDS * state[NEXT_JOB]), JOB_WORDS)
            row[OPERATION], row[GAIN], row[NEEDS], row[UNSCALED], row[TOP] = ASK, 0, 0, -1, 0
            fuse(shift(steps, row[STEP] * STEP_WORDS), row[PATCH])
            state[NEXT_JOB] += 1
            effort = 0 if state[IS_DRY] else effort
        operation, variant = row[OPERATION], row[SOURCE_TYPE]
        if row[NEEDS] and not state[IS_DRY] and not reals(row[NEEDS])[KNOWN]:
            status = UNMEASURED
        elif address_of(row) > address_of(shift(bottom, state[DEEPEST] * ROW_WORDS)):
            status = STACK_FULL
        elif operation == ASK:
            row = lower_step(steps, row)
        elif operation <= STAGE and not operations[16 * operation]:
            state[MISSING], status = 16 * operation, UNCOMPILED
        elif operation <= STAGE:
            row = words(call_function(operations[16 * operation], address_of(state), address_of(row), 0, 0))
            status = ARENA_FULL if state[NEEDED] > state[ARENA_BYTES] and not state[IS_DRY] else DONE
        elif state[IS_DRY]:
            step = shift(steps, row[STEP] * STEP_WORDS)
            for axis in range(4 if operation in (READ, CALL) else 0):
                step[LARGEST + axis] = max(step[LARGEST + axis], row[STOP + axis] - row[START + axis])
            if operation == READ and state[LOG_ROOM]:
                row[PATCH] = state[NEXT_JOB] - 1
                copy_items(words(state[LOG]), row, JOB_WORDS)
                state[LOG], state[LOG_ROOM] = state[LOG] + 8 * JOB_WORDS, state[LOG_ROOM] - 1
            row, effort = shift(row, -ROW_WORDS), effort + 1
        elif effort > _VOXELS_BETWEEN_PAUSES:
            status = PAUSED
        elif operation >= READ:
            status = FOR_PYTHON
        else:
            copier = 16 * CONVERT + variant if row[GAIN] or variant != row[OUT_TYPE] else 16 * COPY + variant % 4
            if operation in (NEAREST, SEPARABLE_NEAREST, PAINT, PAINT_BENT):  # they only move bits
                variant %= 4
            entry = (
                copier if operation == COPY else 16 * operation + (0 if operation in (READ_RAW, PHASES) else variant)
            )
            if operation == READ_RAW:
                row[THEN] = operations[copier]
                entry = entry if row[THEN] else copier
            if not operations[entry]:
                state[MISSING], status = entry, UNCOMPILED
            elif call(operations[entry], row):
                row[OPERATION] = READ  # which finds out what is wrong with the file
            else:
                voxels = 1 if operation <= READ_RAW else 4
                for axis in range(4):
                    voxels *= row[STOP + axis] - row[START + axis]
                row, effort = shift(row, -ROW_WORDS), effort + voxels
    state[DEPTH] = (address_of(row) - address_of(bottom)) // (8 * ROW_WORDS)
    return status
