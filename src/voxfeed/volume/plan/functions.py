"""Steps that NumPy computes, a tile at a time."""

import abc
from collections.abc import Mapping

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window


class Function(abc.ABC):
    """A voxel's value must not depend on the window that it is part of."""

    scratch_per_voxel = 0
    is_pointwise = False  # whether a voxel's value follows from the input's values there, wherever that is
    mixes_channels = False  # whether a filter needs all the channels of its input

    @abc.abstractmethod
    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        """Writes `out`, which holds `window` and has any strides, from `source`, which holds `box`.

        For an edit the two are one. `numbers` are the patch's parameters. Neither array may be kept.
        """


class Gamma(Function):
    """Raises a value's place within its channel's range to a power. Values outside that range stay.

    Its numbers are the ends of each channel's range, and then the exponent.
    """

    scratch_per_voxel = 8

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        for values, (low, high) in zip(out, numbers[:-1].reshape(-1, 2)[window[0]].tolist(), strict=True):
            if not high > low:
                continue
            places = np.subtract(values, np.float32(low))
            places *= np.float32(1 / (high - low))
            np.clip(places, 0, 1, out=places)
            with np.errstate(divide="ignore", under="ignore"):  # NumPy vectorises log and exp, but not power
                change = np.log(places)
                change *= np.float32(numbers[-1])
                np.exp(change, out=change)
            change -= places
            change *= np.float32(high - low)
            values += change


class BiasField(Function):
    """Multiplies by the exponential of a polynomial, whose coefficient `[i, j, k]` goes with z^i y^j x^k.

    Each coordinate runs from -1 to 1 across the frame, whose size is `size`, and stays there beyond it.
    """

    scratch_per_voxel = 32  # of which the field takes 4; the rest is for tiles of one row or column

    def __init__(self, order: int, size: Shape) -> None:
        self._order, self._size = order, size

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        spans = zip(window[1:], self._size, strict=True)
        axes = [np.clip((2 * np.arange(s.start, s.stop, dtype=np.float32) + 1) / n - 1, -1, 1) for s, n in spans]
        field = _polynomial(numbers.astype(np.float32).reshape((self._order + 1,) * 3), axes)
        out *= np.exp(field, out=field)


def _polynomial(coefficients: np.ndarray, axes: list[np.ndarray]) -> np.ndarray:
    """On the grid of `axes`, by Horner's rule, whose rounding does not depend on the size of the grid."""
    if not axes:
        return coefficients
    total = np.zeros([len(axis) for axis in axes], np.float32)
    for power in reversed(range(coefficients.shape[-1])):
        total *= axes[-1]
        total += _polynomial(coefficients[..., power], axes[:-1])[..., None]
    return total


class ChannelDifference(Function):
    """Each channel minus the one before."""

    is_pointwise = True

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        np.subtract(source[1:], source[:-1], out=out, dtype=np.promote_types(source.dtype, np.float32))


def holds(dtype: np.dtype, label: int) -> bool:
    if dtype.kind == "f":
        return abs(label) <= 2 ** (np.finfo(dtype).nmant + 1)
    return np.iinfo(dtype).min <= label <= np.iinfo(dtype).max


class Relabel(Function):
    """Replaces some labels. `dtype` holds the input's values and the new ones."""

    is_pointwise = True

    def __init__(self, mapping: Mapping[int, int], dtype: np.dtype) -> None:
        olds = sorted(old for old in mapping if holds(dtype, old))
        self._olds, self._news = np.array(olds, dtype), np.array([mapping[old] for old in olds], dtype)
        self.scratch_per_voxel = dtype.itemsize

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        if len(self._olds):
            labels = np.ascontiguousarray(out)
            kernels.voxels.relabel(labels.reshape(-1), self._olds, self._news)
            out[...] = labels
