"""The records that Python and the compiled engine share, as offsets into 64-bit words.

A step is one record of a plan. A job asks for a window of a plan. A row is a window on its way: it is lowered to other
rows until an operation can run it. Windows have the axes (C, Z, Y, X), and strides are in bytes.
"""

import ctypes
import itertools

import numpy as np

_pointer_at = ctypes.c_ssize_t.from_address


def _offsets(*lengths: int) -> tuple[int, ...]:
    """Where fields of these lengths start, and then where the record ends."""
    return tuple(itertools.accumulate(lengths, initial=0))


# The low two bits of a type are the logarithm of its size, and alone they are the unsigned type of that size.
TYPES = {
    np.dtype(f"{kind}{1 << size}"): 4 * number + size
    for number, kind in enumerate("uif")
    for size in range(kind == "f", 4)
}
FLOAT16, FLOAT32, OTHER_TYPE = 9, 10, 12

# Kinds of step. All but a source have the step before them as their input.
SOURCE_STEP, PASS_STEP, SEAL_STEP, JOIN_STEP, PICK_STEP, MOVE_STEP, WARP_STEP, GAIN_STEP, EDIT_STEP, FILTER_STEP = (
    range(10)
)
EXTEND_STEP = 10  # its DETAIL is the address of the operation that lowers it
# Flags of a step.
VIEW, PADS, LINEAR, RESIZE, ANTIALIAS, NEAREST_VOXEL, BENDS, ROUNDS, LARGE_TILES, ALL_CHANNELS, PLAIN_RESIZE = (
    1 << bit for bit in range(11)
)
BY_ORDER = 1 << 11  # a resize whose DETAIL is its operation, and the order of each axis in two bits

# A step: what the plan says of it. LENGTH counts it and all the steps beneath it. DETAIL depends on the kind.
KIND, TYPE, SHAPE, LENGTH, FLAGS, FILL, TABLE, TABLE_STRIDE, DETAIL, _PLANNED = _offsets(1, 1, 4, 1, 1, 1, 1, 1, 2)
# Then where a source lies for this run, if it is in memory or mapped; what `fuse` finds for one patch; and the largest
# window that a dry run hands to Python.
MEMORY, MEMORY_STRIDES, MAPS, OWN, EXTENT, INSIDE, LINK, IS_BENT, LARGEST, STEP_WORDS = (
    _PLANNED + offset for offset in _offsets(1, 4, 1, 1, 6, 6, 1, 1, 4)
)
# A step's numbers for one patch, which are float64: whether it acts, whether it is measured, and its parameters.
ACTS, KNOWN, PARAMETERS = range(3)
SPLINE_REACH = 13  # how many voxels to each side a cubic B-spline draws on
WAVE_COUNT = 8  # of a bend. Each has a vector and three complex amplitudes, which follow the warp's matrix.

# Operations. The first three are lowered, and those from READ on are run by Python.
ASK, WARP, STAGE, COPY, CONVERT, READ_RAW, PHASES, TRILINEAR, NEAREST, SEPARABLE, SEPARABLE_NEAREST = range(11)
PAINT, PAINT_BENT, NOISE, BLUR, COARSEN, RESIZE_BY_ORDER, BLEND_LABELS, INTERVALS = range(11, 19)
READ, CALL, CAST, MEASURE = range(INTERVALS + 1, INTERVALS + 5)

# A row begins as a job: the last step of a plan, and the array to fill, whose address is that of the voxel START.
STEP, PATCH, START, STOP, OUT, OUT_STRIDES, OUT_TYPE, JOB_WORDS = _offsets(1, 1, 4, 4, 1, 4, 1)
(
    OPERATION,
    GAIN,  # the address of (scale, offset, low, high) to apply on the way, or 0
    GAIN_CHANNEL,  # the bytes between the terms of two channels
    GAIN_SLICES,
    NEEDS,  # the address of the numbers of a step that has to be measured first, or 0
    UNSCALED,  # if not negative, the step whose values are wanted as they are, without the gains after it
    TOP,  # the bytes of the arena that are in use
    THEN,  # for STAGE: the operation that follows, once the step CHILD is in a buffer
    CHILD,
    SOURCE,  # the address of the voxel BOX_START of the operation's input
    SOURCE_STRIDES,
    SOURCE_TYPE,
    BOX_START,
    BOX_STOP,
    SPACE,  # the address of room for the operation's own tables
    NUMBERS,
    OPTIONS,  # flags, as those of a step
    SIZE,  # of a resize's frame
    MATRIX,  # from here on float64: 3 x 4, from an index of the window to a position in the input
    MARGIN,  # how far beyond that position the operation reads
    BOUNDS,  # the lowest and the highest position along each axis
    FRAME,  # the same, for the voxels inside the frame of a resize
    TO_BEND,  # 3 x 4, to the index that the waves displace
    FROM_BEND,  # 3 x 4, from that displacement to the input
    WAVES,  # their address, or 0
    ROW_WORDS,
) = (JOB_WORDS + offset for offset in _offsets(*[1] * 10, 4, 1, 4, 4, 1, 1, 1, 3, 12, 3, 6, 6, 12, 12, 1))

# A piece of a source that Python lends: an array, and the window that it holds.
PIECE_ADDRESS, PIECE_STRIDES, PIECE_START, PIECE_STOP, PIECE_WORDS = _offsets(1, 4, 4, 4)

# The state of one run. The stack of rows follows it. NEEDED is the most bytes that were asked of the arena.
STEPS, JOBS, JOB_COUNT, OPERATIONS, ARENA, ARENA_BYTES, TILE_BYTES, DEEPEST, IS_DRY, LOG, LOG_ROOM = range(11)
NEXT_JOB, DEPTH, NEEDED, MISSING, STATE_WORDS = range(11, 16)
# Why a run returns.
DONE, PAUSED, FOR_PYTHON, UNMEASURED, UNCOMPILED, ARENA_FULL, STACK_FULL = range(7)

# A raw array. Plane (c, z) lies in block `c * BLOCK_STEPS[0] + z * BLOCK_STEPS[1]`, which is a file's number and an
# offset; STRIDES count from there. A file is its path's address, its size and its time in ns.
# TIMINGS is the address of three words, in which reads keep how long each of two ways takes, and their count.
FILES, TIMINGS, BLOCKS, BLOCK_STEPS, STRIDES, RAW_WORDS = _offsets(1, 1, 1, 2, 4)


def address(array: np.ndarray) -> int:
    """From the first field of NumPy's C struct, which takes a tenth of the time of its Python interfaces."""
    return _pointer_at(id(array) + object.__basicsize__).value


HALF = 0.5 + 1e-9  # rounding errors must not decide which way an exact half goes
