"""A slope and an intercept, applied in place."""

import numpy as np

from voxfeed.memory.sizes import KIB

_AT_ONCE = 16 * KIB
SCALING_SCRATCH = 16 * _AT_ONCE


def room_for_stored(out: np.ndarray, stored: np.dtype) -> np.ndarray:
    """The end of `out`, where stored values can wait: the wider results reach them only after they are used."""
    return out.reshape(-1).view(stored)[-out.size :].reshape(out.shape)


def rescale(stored: np.ndarray, out: np.ndarray, slope: float, intercept: float, blank: int | None = None) -> None:
    """Both are C-contiguous. Voxels that are stored as `blank` become NaN."""
    stored, out = stored.reshape(-1), out.reshape(-1)
    for start in range(0, len(out), _AT_ONCE):
        block = slice(start, start + _AT_ONCE)
        values = stored[block].astype(np.float64)
        if blank is not None:
            values[stored[block] == blank] = np.nan
        values *= slope
        values += intercept
        out[block] = values
