"""A smooth displacement field, as a sum of plane waves.

It is defined everywhere, so a patch can show its surroundings, and it is still such a sum after an affine map, so it
fuses with the steps on either side.
"""

from typing import NamedTuple

import numpy as np

_INVERSION_ROUNDS = 30


class DisplacementField(NamedTuple):
    """Moves index `i` by the real part of the sum of `amplitudes[k] * exp(1j * vectors[k] @ i)`.

    Both have the shape (patches, WAVE_COUNT, 3).
    """

    vectors: np.ndarray
    amplitudes: np.ndarray

    @property
    def in_plane(self) -> "DisplacementField":
        return DisplacementField(self.vectors, self.amplitudes * (0, 1, 1))

    @property
    def numbers(self) -> np.ndarray:
        """As the kernels take it."""
        return np.concatenate([self.vectors, self.amplitudes.view(np.float64)], axis=2).reshape(len(self.vectors), -1)

    def arrivals(self, points: np.ndarray) -> np.ndarray:
        """The indices that the first patch's field moves onto these (..., 3) points."""
        indices = points
        for _ in range(_INVERSION_ROUNDS):
            moved = indices + (np.exp(1j * (indices @ self.vectors[0].T)) @ self.amplitudes[0]).real
            indices = indices + (points - moved) / 2  # half steps converge for steeper fields than whole ones
        return indices
