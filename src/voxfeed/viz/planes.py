"""Reading one slice of a volume, thinned to what a picture can show."""

import numpy as np

from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window, size_of, tiles
from voxfeed.volume.plan.execute import render
from voxfeed.volume.volume import Volume

_TILE_BYTES = 8 * MIB


def read_window(volume: Volume, window: Window) -> np.ndarray:
    """A (C, Z, Y, X) window, of a 2D image too."""
    return render(volume._plan, window, volume._name, None, volume.dtype)


def read_plane(volume: Volume, channels: slice, axis: int, index: int, most: int) -> np.ndarray:
    """Slice `index` of axis 0, 1 or 2 of (Z, Y, X), as (C, rows, columns) with at most `most` rows and columns."""
    plan = volume._plan
    window = (
        channels,
        *[slice(index, index + 1) if at == axis else slice(0, n) for at, n in enumerate(plan.shape[1:])],
    )
    picks = [np.arange(channels.start, channels.stop)]
    for part, length in zip(window[1:], size_of(window)[1:], strict=True):
        count = min(length, most)
        picks.append(part.start + (2 * np.arange(count) + 1) * length // (2 * count))
    plane = np.empty([len(pick) for pick in picks], volume.dtype)
    for tile in tiles(window, _TILE_BYTES // volume.dtype.itemsize, plan.grain):
        place = tuple(slice(*np.searchsorted(pick, [s.start, s.stop])) for pick, s in zip(picks, tile, strict=True))
        if plane[place].size:
            inner = [pick[at] - s.start for pick, at, s in zip(picks, place, tile, strict=True)]
            plane[place] = read_window(volume, tile)[np.ix_(*inner)]
    return plane.squeeze(axis + 1)


def label_codes(channels: np.ndarray) -> np.ndarray:
    """One number a voxel from a label map whose channels, on the first axis, are colours or one class each."""
    values = np.nan_to_num(channels)
    if len(values) == 1:
        return values[0]
    if values.max() > 1 and len(values) <= 4:
        colours = values[: 3 if len(values) > 2 else 1].astype(np.int64)  # without alpha
        return sum((plane << 8 * at for at, plane in enumerate(colours[1:], 1)), colours[0])
    marked = values != 0
    if (marked.sum(axis=0) == 1).all():  # one-hot, so the first channel is the background
        return marked.argmax(axis=0)
    return np.where(marked.any(axis=0), len(marked) - marked[::-1].argmax(axis=0), 0)
