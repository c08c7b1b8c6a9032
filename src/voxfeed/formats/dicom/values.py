"""From stored numbers to values: unused bits, the Modality LUT and each plane's rescale."""

from collections.abc import Sequence

import numpy as np

from voxfeed.formats.dicom.encoding import Encoding

TILE_VOXELS = 64 * 1024
# For each voxel of a tile: its stored value, an index, and a looked-up value.
TILE_SCRATCH = 20 * TILE_VOXELS
_INTEGERS = [np.iinfo(name) for name in ("u1", "i1", "u2", "i2", "u4", "i4", "i8")]


def lut_of(encoding: Encoding) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(encoding.lut), "<u2").astype(np.uint16)


def is_identity(slopes: np.ndarray, intercepts: np.ndarray) -> bool:
    return bool((slopes == 1).all() and not intercepts.any())


def value_dtype(
    encodings: Sequence[Encoding], used: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray
) -> np.dtype:
    """The stored dtype if nothing changes values; else the smallest integer that fits every plane, or float32."""
    dtypes = {np.dtype(np.uint16) if encoding.lut else encoding.dtype for encoding in encodings}
    if len(dtypes) == 1 and is_identity(slopes, intercepts):
        return dtypes.pop()
    if all(dtype.kind != "f" for dtype in dtypes) and not (slopes % 1).any() and not (intercepts % 1).any():
        ends = np.array([stored_range(encoding) for encoding in encodings], float)[used].T * slopes + intercepts
        for integer in _INTEGERS:
            if integer.min <= ends.min() and ends.max() <= integer.max:
                return np.dtype(integer.dtype)
    return np.dtype(np.float32)


def stored_range(encoding: Encoding) -> tuple[int, int]:
    if encoding.lut:
        return 0, int(lut_of(encoding).max())
    low = -(1 << encoding.stored - 1) if encoding.kind == "i" else 0
    return low, low + (1 << encoding.stored) - 1


def keep_stored_bits(stored: np.ndarray, encoding: Encoding) -> None:
    """Extends the sign, or clears what old files keep in the unused bits, in place."""
    spare = stored.itemsize * 8 - encoding.stored
    if not spare:
        return
    if encoding.kind == "u" and not encoding.low_bit:
        stored &= (1 << encoding.stored) - 1
    else:
        stored <<= spare - encoding.low_bit
        stored >>= spare


def look_up(stored: np.ndarray, encoding: Encoding, lut: np.ndarray) -> np.ndarray:
    return lut.take(np.subtract(stored, encoding.lut_first, dtype=np.intp), mode="clip")


def rescale(stored: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray, out: np.ndarray) -> None:
    """One slope and intercept for each plane of a C-contiguous `out`, whose last bytes `stored` may be."""
    from voxfeed.kernels.rescale import rescale_planes

    if out.dtype.kind != "f":  # the results fit the dtype, so arithmetic that wraps around on the way is still exact
        slopes, intercepts = (numbers.astype(np.int64).astype(out.dtype) for numbers in (slopes, intercepts))
    flat = np.ascontiguousarray(stored).reshape(len(slopes), -1)
    rescale_planes(flat, slopes, intercepts, out.reshape(flat.shape))
