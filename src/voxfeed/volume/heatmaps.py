"""Heat maps of points, which are computed only where they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.formats.length_units import unit_meta, unit_of
from voxfeed.formats.reader import Header, Reader
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape, Window
from voxfeed.volume.moves import shift
from voxfeed.volume.opening import from_reader
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume

_SIGMAS = 5  # beyond which a Gaussian is below 4e-6, and is left out
_SURROUNDINGS = 8  # of a patch, in lengths of its longest side
_BYTES_A_POINT = 200


class HeatmapReader(Reader):
    """Its voxel `margin` is the points' origin. `labels` has the label of each channel, or is None for one channel."""

    def __init__(
        self, points: Points, size: Shape, margin: Shape, sigmas: Sequence[float], labels: Sequence[Any] | None
    ) -> None:
        self.name, self._points, self._margin, self._sigmas = "heat map", points, margin, np.array(sigmas, float)
        self._channels = None if labels is None else {label: number for number, label in enumerate(labels)}
        shape = (1 if labels is None else len(labels), *[n + 2 * m for n, m in zip(size, margin, strict=True)])
        scratch = min(len(points._coordinates) * _BYTES_A_POINT, 4 * MIB) + 12 * max(shape)
        self.header = Header(shape, np.dtype(np.float32), scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        out.fill(0)
        corner, radii = np.subtract([part.start for part in window[1:]], self._margin), self._sigmas * _SIGMAS
        axes, low, high = self._points._axes, corner - radii, corner + out.shape[1:] + radii
        near = self._points._settled(self._points._rows_near(low[-axes:], high[-axes:]))._shown()
        if not (count := len(near._coordinates)):
            return
        centres, channels = np.zeros((count, 3)), np.zeros(count, np.int64)
        centres[:, -axes:] = near._coordinates[:, ::-1]
        if self._channels is not None:
            channels[:] = [self._channels.get(label, -1) for label in near._columns[near._class_column].tolist()]
        weights = np.empty((3, max(out.shape[1:])), np.float32)
        kernels.gaussians.paint_gaussians(
            centres, channels - window[0].start, self._sigmas, radii, corner, weights, out
        )


def heatmap(points: Points, like: Volume, sigmas: Sequence[float], labels: Sequence[Any] | None) -> Volume:
    """A target on the grid of `like`. If that is a patch, so is the heat map: a later turn shows its surroundings."""
    size = like._plan.shape[1:]
    reach = _SURROUNDINGS * max(size) * like._plan.is_view
    margin = (0 if like._planar else reach, reach, reach)
    volume = from_reader(HeatmapReader(points, size, margin, sigmas, labels), None, label_map=False)
    plan = shift(margin, size, "view").volume(volume)._plan if reach else volume._plan
    meta: dict[str, Any] = {"format": "shapes", **unit_meta(unit_of(like._meta))}
    if labels is not None:
        meta["channel_names"] = list(map(str, labels))
    return Volume._of(plan, f"heat map of {like._name}", like._planar, like._geometry, meta, False, None, True)
