"""Steps that are called from Python, a tile at a time."""

import abc
import math
import struct
from collections.abc import Collection, Mapping

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window

NEARLY_WHOLE = 0.05
_GAMMA_REQUEST = struct.Struct("=7q3d")


class Function(abc.ABC):
    """A voxel's value must not depend on the window that it is part of."""

    scratch_per_voxel = 0
    is_pointwise = False  # whether a voxel's value follows from the input's values there, wherever that is
    mixes_channels = False  # whether a filter needs all the channels of its input

    def scratch(self, size: Shape) -> int:
        """The bytes that it allocates for a window of this size."""
        return math.prod(size) * self.scratch_per_voxel

    @abc.abstractmethod
    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        """Writes `out`, which holds `window` and has any strides, from `source`, which holds `box`.

        For an edit the two are one. `numbers` are the patch's parameters. Neither array may be kept.
        """


class Gamma(Function):
    """Raises a value's place within its channel's range to a power. Values outside that range stay.

    Its numbers are a record for each channel that ends with the ends of its range, and then each channel's exponent.
    With `inverts`, places count from the upper end.
    """

    def __init__(self, channels: int, inverts: bool) -> None:
        self._channels, self._direction = channels, -1 if inverts else 1

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        records, exponents = numbers[: -self._channels].reshape(self._channels, -1), numbers[-self._channels :]
        for values, ends, exponent in zip(out, records[window[0], -2:].tolist(), exponents[window[0]], strict=True):
            if not ends[1] > ends[0]:
                continue
            first, last = ends[:: self._direction]
            values = np.flip(values, tuple(np.flatnonzero(np.less(values.strides, 0))))  # only forward loops vectorise
            array = kernels.rows.address(values), *values.shape, *values.strides
            kernels.gamma.gamma(_GAMMA_REQUEST.pack(*array, first, last - first, exponent))


class BiasField(Function):
    """Multiplies by the exponential of a polynomial, whose coefficient `[i, j, k]` goes with z^i y^j x^k.

    Each coordinate runs from -1 to 1 across the frame, whose size is `size`, and stays there beyond it. There
    is one polynomial, or one for each channel.
    """

    scratch_per_voxel = 32  # of which the field takes 4; the rest is for tiles of one row or column

    def __init__(self, order: int, size: Shape) -> None:
        self._order, self._size = order, size

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        spans = zip(window[1:], self._size, strict=True)
        axes = [np.clip((2 * np.arange(s.start, s.stop, dtype=np.float32) + 1) / n - 1, -1, 1) for s, n in spans]
        polynomials = numbers.astype(np.float32).reshape(-1, *(self._order + 1,) * 3)
        parts = [(out, polynomials[0])] if len(polynomials) == 1 else zip(out, polynomials[window[0]], strict=True)
        for values, coefficients in parts:
            field = _polynomial(coefficients, axes)
            values *= np.exp(field, out=field)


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


class Erase(Function):
    """Fills boxes. Its numbers are, for each channel or for all, some boxes: three starts and three stops each."""

    def __init__(self, count: int, fill: float) -> None:
        self._count, self._fill = count, fill

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        corners = numbers.astype(np.int64).reshape(-1, self._count, 2, 3) - [span.start for span in window[1:]]
        sets = np.maximum(corners, 0).tolist()
        for values, boxes in [(out, sets[0])] if len(sets) == 1 else zip(out, sets[window[0]], strict=True):
            for (z, y, x), stops in boxes:
                values[..., z : stops[0], y : stops[1], x : stops[2]] = self._fill


def saturate(values: np.ndarray, out: np.ndarray) -> None:
    """Writes the nearest values that the dtype of `out` has. Halves go to the even number, and NaN to 0 in integers."""
    if np.can_cast(values.dtype, out.dtype) or (values.dtype.kind != "f" and out.dtype == np.float32):
        out[...] = values
    elif out.dtype.kind == "f":
        most = np.float32(np.finfo(out.dtype).max)
        np.clip(values, -most, most, out=out, casting="unsafe")
    elif values.dtype.kind != "f":
        own, other = np.iinfo(values.dtype), np.iinfo(out.dtype)
        np.clip(values, max(own.min, other.min), min(own.max, other.max), out=out, casting="unsafe")
    else:
        whole, limits = np.rint(values, dtype=np.promote_types(values.dtype, np.float32)), np.iinfo(out.dtype)
        np.copyto(whole, 0, where=np.isnan(whole))
        is_over = whole >= float(limits.max + 1) if out.itemsize > 2 else None  # a float may lack the largest integer
        with np.errstate(invalid="ignore"):
            np.clip(whole, float(limits.min), float(limits.max), out=out, casting="unsafe")
        if is_over is not None:
            out[is_over] = limits.max


class Saturate(Function):
    is_pointwise = True
    scratch_per_voxel = 10

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        saturate(source, out)


class LargestChannel(Function):
    """The number of the first channel with the largest value. With `background`, one more, and 0 where all are 0."""

    is_pointwise = mixes_channels = True

    def __init__(self, background: bool, bytes_of_channels: int) -> None:
        self._background, self.scratch_per_voxel = background, bytes_of_channels + 9

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        out[0] = source.argmax(axis=0)
        if self._background:
            out += 1
            out *= source.any(axis=0)


class Masked(Function):
    """Its source has one more channel than its result. Where that is 0, the `channels` are `fill`."""

    is_pointwise = mixes_channels = True
    scratch_per_voxel = 1

    def __init__(self, channels: Collection[int], fill: float) -> None:
        self._channels, self._fill = channels, fill

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        out[...], is_outside = source[window[0]], source[-1] == 0
        for values, channel in zip(out, range(window[0].start, window[0].stop), strict=True):
            if channel in self._channels:
                np.copyto(values, self._fill, "unsafe", is_outside)


def snap(labels: np.ndarray) -> np.ndarray:
    """Float labels, with those just beside a whole number moved onto it. A header's slope leaves them there."""
    whole = np.rint(labels)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(labels - whole) < NEARLY_WHOLE, whole, labels)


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
        self.scratch_per_voxel = dtype.itemsize * (4 if dtype.kind == "f" else 1)

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        if len(self._olds):
            labels = np.ascontiguousarray(snap(out) if out.dtype.kind == "f" else out)
            kernels.voxels.relabel(labels.reshape(-1), self._olds, self._news)
            out[...] = labels
