"""A slope and an intercept for each plane, applied in one pass and without a second buffer."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense

_BLOCK = 2048


@Kernel
def rescale_planes(stored: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray, out: np.ndarray) -> None:
    """Both arrays are C-contiguous (planes, voxels). `stored` may be the last bytes of `out` itself."""
    block = np.empty(_BLOCK, stored.dtype)
    for plane in range(out.shape[0]):
        slope, intercept = slopes[plane], intercepts[plane]
        for start in range(0, out.shape[1], _BLOCK):
            source: np.ndarray = dense(stored[plane, start : start + _BLOCK])
            target: np.ndarray = dense(out[plane, start : start + _BLOCK])
            for i in range(len(source)):
                block[i] = source[i]
            for i in range(len(target)):
                target[i] = block[i] * slope + intercept
