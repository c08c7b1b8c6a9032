"""A smooth displacement field, as a sum of plane waves.

It is defined everywhere, so a patch can show its surroundings, and it is still such a sum after an affine map, so it
fuses with the steps on either side.
"""

from typing import NamedTuple

import numpy as np

from voxfeed.util.windows import Window, size_of

_INVERSION_ROUNDS = 30


class Waves(NamedTuple):
    """Moves index `i` by the real part of the sum of `amplitudes[k] * exp(1j * vectors[k] @ i)`. Both are (K, 3)."""

    vectors: np.ndarray
    amplitudes: np.ndarray

    def seen_through(self, matrix: np.ndarray) -> "Waves":
        """The same displacement for indices that `matrix` takes to these."""
        linear = matrix[:3, :3]
        phases = np.exp(1j * (self.vectors @ matrix[:3, 3]))
        return Waves(self.vectors @ linear, self.amplitudes @ np.linalg.inv(linear).T * phases[:, None])

    def scaled(self, matrix: np.ndarray) -> "Waves":
        """What the displacement adds to `matrix @ index`."""
        return Waves(self.vectors, self.amplitudes @ matrix[:3, :3].T)

    @property
    def reach(self) -> list[float]:
        """The most that it moves an index along each axis, with room for rounding in float32."""
        return (np.abs(self.amplitudes).sum(axis=0) * 1.0001).tolist()

    @property
    def in_plane(self) -> "Waves":
        return Waves(self.vectors, self.amplitudes * (0, 1, 1))

    def tables(self, space: Window) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
        """The phases along each axis of a window and the amplitudes, as the kernels take them."""
        if not len(self.vectors):
            return None, None
        phases = np.empty((3, len(self.vectors), 2, max(size_of(space))), np.float32)
        for table, frequencies, span in zip(phases, self.vectors.T, space, strict=True):
            angles = np.outer(frequencies, np.arange(span.start, span.stop))
            table[:, 0, : angles.shape[1]], table[:, 1, : angles.shape[1]] = np.cos(angles), np.sin(angles)
        return phases, self.amplitudes

    def arrivals(self, points: np.ndarray) -> np.ndarray:
        """The indices that are moved onto these (..., 3) points."""
        indices = points
        for _ in range(_INVERSION_ROUNDS):
            moved = indices + (np.exp(1j * (indices @ self.vectors.T)) @ self.amplitudes).real
            indices = indices + (points - moved) / 2  # half steps converge for steeper fields than whole ones
        return indices


STILL = Waves(np.zeros((0, 3)), np.zeros((0, 3), np.complex128))
