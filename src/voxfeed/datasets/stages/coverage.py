"""Which tiles of a grid lie inside a mask, from one pass over the mask's own voxels, however coarse they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stages.foreground import BLOCK_VOXELS, Mask
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window, overlap, tiles, whole

_ROUNDING = 1e-9
_BYTES_A_TILE = 48  # of the float64 arrays that a band's sums go through
_remembered = Memo(24 * MIB)


@dataclass(frozen=True)
class TileRuns:
    """Numbers of tiles, in order. They come in long runs, so millions take little room."""

    firsts: np.ndarray  # of each run
    before: np.ndarray  # how many tiles precede each run, and then how many there are

    @classmethod
    def of(cls, firsts: np.ndarray, lengths: np.ndarray) -> "TileRuns":
        return cls(firsts, np.concatenate([[0], np.cumsum(lengths)]))

    @classmethod
    def of_all(cls, count: int) -> "TileRuns":
        return cls(np.array([0]), np.array([0, count]))

    def __len__(self) -> int:
        return int(self.before[-1])

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        runs = self.before.searchsorted(positions, side="right") - 1
        return self.firsts[runs] + positions - self.before[runs]


def tiles_inside(mask: Mask, spans: Sequence[np.ndarray], cover: float, runner: Runner) -> TileRuns:
    """Those that touch the mask and have at least the share `cover` inside it, counted in C order.

    `spans` has, for each axis, a row of the tiles' starts and a row of their stops. Voxel `i` spans `i` to `i + 1`.
    """
    key = mask.key and (mask.key, cover, *[span.tobytes() for span in spans])
    if (kept := _remembered.get(key)) is None:
        layers = spans[0].shape[1] if mask.is_planar else 1  # each has the same tiles of a 2D mask
        own = [np.array([[0.0], [1.0]]), *spans[1:]] if mask.is_planar else spans
        counts, done, edges = [span.shape[1] for span in own], 0, []
        for band in tiles(whole(counts), BLOCK_VOXELS):
            shares = _shares(mask, [span[:, part] for span, part in zip(own, band, strict=True)], runner).ravel()
            is_kept = (shares > 0) & (shares >= cover - _ROUNDING)
            edges.append(done + np.flatnonzero(np.diff(is_kept, prepend=False, append=False)))
            done += len(shares)
        firsts, stops = np.add.outer(np.arange(layers) * done, np.concatenate(edges)).reshape(-1, 2).T
        kept = TileRuns.of(firsts.copy(), stops - firsts)
        _remembered.put(key, kept, 2 * kept.before.nbytes + sum(span.nbytes for span in spans))
    return kept


def _shares(mask: Mask, spans: Sequence[np.ndarray], runner: Runner) -> np.ndarray:
    sums = np.zeros([span.shape[1] for span in spans])

    def visit(block: Window, number: int, marked: np.ndarray) -> None:
        touched = tuple(
            slice(stops.searchsorted(part.start, side="right"), starts.searchsorted(part.stop))
            for (starts, stops), part in zip(spans, block, strict=True)
        )
        if sums[touched].size and marked.any():
            # Axes that shrink go first, so nothing on the way is larger than both the block and the band.
            for axis in sorted(range(3), key=lambda axis: sums[touched].shape[axis] / marked.shape[axis]):
                marked = _summed(marked, axis, spans[axis][:, touched[axis]] - block[axis].start)
            sums[touched] += marked

    reach = tuple(slice(math.floor(span.min()), math.ceil(span.max())) for span in spans)
    if window := overlap(reach, whole(mask.size)):
        mask.scan([None], runner, visit, window, _BYTES_A_TILE * BLOCK_VOXELS)
    return sums / math.prod(np.ix_(*[stops - starts for starts, stops in spans]))


def _summed(values: np.ndarray, axis: int, spans: np.ndarray) -> np.ndarray:
    """Along one axis, over each span. A voxel that a span cuts through counts by its part inside."""
    values, ends = np.moveaxis(values, axis, -1), spans.clip(0, values.shape[axis])
    last = np.maximum(np.ceil(ends) - 1, 0).astype(np.intp)  # the voxel in which each end lies
    running = values.cumsum(axis=-1, dtype=np.int32 if values.dtype == bool else float)
    low, high = (
        np.where(at > 0, running[..., at - 1], 0) + (end - at) * values[..., at]
        for end, at in zip(ends, last, strict=True)
    )
    return np.moveaxis(high - low, -1, axis)
