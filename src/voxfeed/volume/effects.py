"""Voxel maps for augmentation: gamma, noise and a bias field."""

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Shape, Window
from voxfeed.volume.intensity import IDENTITY, VoxelMap, gain_terms
from voxfeed.volume.measurement import Measurement
from voxfeed.volume.workspace import Workspace


def _as_float(source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
    if source is not out:
        IDENTITY.apply(source, out, window, work)


class Gamma(VoxelMap):
    """Raises a value's place within its channel's measured range to a power. Values outside that range stay."""

    scratch_per_voxel = 8

    def __init__(self, exponent: float, extremes: Measurement) -> None:
        self._exponent, self.measurement = np.float32(exponent), extremes

    def apply(self, source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
        assert self.measurement is not None
        _as_float(source, out, window, work)
        for channel, (low, high) in enumerate(self.measurement.values(work)[window[0], 0].tolist()):
            if high > low:
                self._bend(out[channel : channel + 1], low, high - low)

    def _bend(self, values: np.ndarray, low: float, span: float) -> None:
        places = np.empty(values.shape, np.float32)
        kernels.copy.convert(values, places, gain_terms(1 / span, -low * (1 / span), 0, 1))
        with np.errstate(divide="ignore", under="ignore"):  # NumPy vectorises log and exp, but not power
            change = np.log(places)
            change *= self._exponent
            np.exp(change, out=change)
        change -= places
        change *= np.float32(span)
        values += change


class Noise(VoxelMap):
    def __init__(self, std: float, seed: int) -> None:
        self._std, self._seed = float(std), seed

    def apply(self, source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
        _as_float(source, out, window, work)
        kernels.voxels.add_noise(out, np.array([s.start for s in window], np.int64), self._seed, self._std)


class BiasField(VoxelMap):
    """Multiplies by the exponential of a polynomial: `coefficients[i, j, k]` goes with z^i y^j x^k.

    Each coordinate runs from -1 to 1 across the frame, whose size is `size`, and stays there beyond it.
    """

    scratch_per_voxel = 32  # of which the field takes 4; the rest is for tiles of one row or column

    def __init__(self, coefficients: np.ndarray, size: Shape) -> None:
        self._coefficients, self._size = coefficients.astype(np.float32), size

    def apply(self, source: np.ndarray, out: np.ndarray, window: Window, work: Workspace) -> None:
        _as_float(source, out, window, work)
        spans = zip(window[1:], self._size, strict=True)
        axes = [np.clip((2 * np.arange(s.start, s.stop, dtype=np.float32) + 1) / n - 1, -1, 1) for s, n in spans]
        field = _polynomial(self._coefficients, axes)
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
