"""Crop, flip, cast, scale and clip in one pass. Crops and flips arrive as the strides of the arrays."""

import numpy as np

from voxfeed.kernels.jit import Kernel, dense, helper


@helper
def _mapped(value: float, scale: float, offset: float, low: float, high: float) -> np.float32:
    # In float64, so that a large offset cancels exactly. The comparisons let NaN through.
    result = np.float32(np.float64(value) * scale + offset)
    result = np.float32(low) if result < np.float32(low) else result
    return np.float32(high) if result > np.float32(high) else result


@Kernel
def _convert(source: np.ndarray, out: np.ndarray, terms: np.ndarray) -> None:
    width = np.uintp(out.shape[3])
    out_is_dense = out.strides[3] == out.itemsize
    for c in range(out.shape[0]):
        for z in range(out.shape[1]):
            row = terms[c if terms.shape[0] > 1 else 0, z if terms.shape[1] > 1 else 0]
            scale, offset, low, high = row[0], row[1], row[2], row[3]
            for y in range(out.shape[2]):
                given, target = source[c, z, y], out[c, z, y]
                if out_is_dense and given.ctypes.data == target.ctypes.data:
                    both = dense(target)  # the compiler would not vectorise two names for the same memory
                    for x in range(width):
                        both[x] = _mapped(both[x], scale, offset, low, high)
                elif out_is_dense and source.strides[3] == source.itemsize:
                    forward, written = dense(given), dense(target)
                    for x in range(width):
                        written[x] = _mapped(forward[x], scale, offset, low, high)
                elif out_is_dense and source.strides[3] == -source.itemsize:
                    backward, written = dense(given[::-1]), dense(target)
                    for x in range(width):
                        written[x] = _mapped(backward[width - np.uintp(1) - x], scale, offset, low, high)
                else:
                    for x in range(width):
                        target[x] = _mapped(given[x], scale, offset, low, high)


def convert(source: np.ndarray, out: np.ndarray, terms: np.ndarray) -> None:
    """`out = clip(source * scale + offset, low, high)` for (C, Z, Y, X) arrays; `out` is float32 and may be `source`.

    `terms[c, z]` holds (scale, offset, low, high); either of its first axes may have length 1.
    """
    if source.dtype == np.float16:  # which Numba lacks
        out[...] = source
        source = out
    if abs(out.strides[3]) != out.itemsize and abs(out.strides[2]) == out.itemsize:
        source, out = source.swapaxes(2, 3), out.swapaxes(2, 3)
    if out.strides[3] < 0:
        source, out = source[..., ::-1], out[..., ::-1]
    if out.strides[2] < 0:  # memory takes writes fastest in rising order
        source, out = source[:, :, ::-1], out[:, :, ::-1]
    _convert(source, out, terms)
