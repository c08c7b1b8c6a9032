"""Where fused geometric steps wrote their fill."""

from typing import NamedTuple

import numpy as np

from voxfeed import kernels
from voxfeed.util.windows import Window, whole
from voxfeed.volume.bounds import centres, grown, moved
from voxfeed.volume.intensity import Gain
from voxfeed.volume.waves import STILL, Waves
from voxfeed.volume.workspace import Workspace


class Wall(NamedTuple):
    """Where `matrix` takes an index outside `box`, a step wrote `fill`, which later steps changed by `gains`.

    `is_bent` says that an elastic step displaces the index first.
    """

    matrix: np.ndarray
    box: Window
    fill: float
    gains: tuple[Gain, ...] = ()
    is_bent: bool = False

    def paint(self, channel: int, space: Window, bend: Waves, out: np.ndarray, work: Workspace) -> None:
        reach, waves = moved(self.matrix, centres(space)), STILL
        if self.is_bent:
            waves = bend.scaled(self.matrix)
            reach = grown(reach, waves.reach)
        if all(s.start - 0.499 < low and high < s.stop - 0.501 for (low, high), s in zip(reach, self.box, strict=True)):
            return
        fill = np.full((1, 1, 1, 1), self.fill, out.dtype)
        for gain in self.gains:
            gain.apply(fill, fill, (slice(channel, channel + 1), *whole((1, 1, 1))), work)
        box = np.array([(s.start, s.stop) for s in self.box], np.float64)
        arguments = box, as_bits(fill.ravel()), np.array([s.start for s in space], np.int64), as_bits(out)
        if self.is_bent:
            kernels.resample.paint_outside_bent(self.matrix, *waves.tables(space), np.array(waves.reach), *arguments)
        else:
            kernels.resample.paint_outside(self.matrix, *arguments)


def as_bits(array: np.ndarray) -> np.ndarray:
    """Values that are only moved need one compiled kernel for each size, not for each dtype."""
    return array.view(f"u{array.itemsize}")
