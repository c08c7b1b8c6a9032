"""Interleaves runs of samples, `mix` at a time, so that any position can be found without walking there.

Time passes in ticks. In tick `t` the runs from `t` to `t + mix - 1` are open, so each tick closes one and opens one.
A run spreads its samples evenly over the time that it is open, and each tick's samples are shuffled. The first and
the last tick take `mix` times as long as the others, or else the runs at the ends would crowd them.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from voxfeed.loading.permutation import hashed, permuted

BLOCK = 4096


def blocks(start: int, stop: int) -> Iterator[np.ndarray]:
    return (np.arange(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


class Mixer:
    """`counts` holds each run's length, and is not empty."""

    def __init__(self, counts: np.ndarray, mix: int, key: int) -> None:
        self._counts, self._mix, self._key = counts, min(mix, len(counts)), key
        self._ticks = len(counts) - self._mix + 1

    def walk(self, start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """From position `start` on, in blocks: each sample's run, and its place in that run."""
        step = max(1, 4 * BLOCK // self._mix)
        for tick in range(self._tick_at(start), self._ticks, step):
            origin, ticks = self._position_of(tick), np.arange(tick, min(tick + step, self._ticks))
            runs = ticks[:, None] + np.arange(self._mix)
            after = self._given(runs, ticks[:, None] + 1)
            # A cell is one run's share of one tick.
            cell_ends = np.cumsum(after - self._given(runs, ticks[:, None]))
            bounds = np.append(0, cell_ends[self._mix - 1 :: self._mix])
            for positions in blocks(max(0, start - origin), int(bounds[-1])):
                row = bounds.searchsorted(positions, side="right") - 1
                low, keys = bounds[row], hashed(ticks[row], self._key)
                chosen = low + permuted(positions - low, bounds[row + 1] - low, keys)
                cells = cell_ends.searchsorted(chosen, side="right")
                yield runs.ravel()[cells], after.ravel()[cells] - (cell_ends[cells] - chosen)

    def owed(self, start: int) -> np.ndarray:
        """How many of each run's samples lie at position `start` or later."""
        tick = self._tick_at(start)
        runs = np.arange(tick, tick + self._mix)
        given = self._given(runs, tick)
        owed = self._counts.copy()
        owed[:tick] = 0
        owed[runs] -= given + self._drawn(tick, self._given(runs, tick + 1) - given, start - self._position_of(tick))
        return owed

    def _drawn(self, tick: int, shares: np.ndarray, count: int) -> np.ndarray:
        """How many of a tick's first `count` samples come from each share, counted from the tick's nearer end."""
        if len(shares) == 1:
            return np.array([count])
        ends, counted = np.cumsum(shares), np.zeros_like(shares)
        total = int(ends[-1])
        is_early = count <= total // 2
        for positions in blocks(0, count) if is_early else blocks(count, total):
            np.add.at(counted, ends.searchsorted(permuted(positions, total, hashed(tick, self._key)), side="right"), 1)
        return counted if is_early else shares - counted

    def _tick_at(self, position: int) -> int:
        return bisect.bisect(range(self._ticks), position, key=self._position_of) - 1

    def _position_of(self, tick: int) -> int:
        return int(self._counts[:tick].sum() + self._given(np.arange(tick, tick + self._mix), tick).sum())

    def _given(self, runs: np.ndarray, ticks: np.ndarray | int) -> np.ndarray:
        """How many samples these runs have given when those ticks begin."""
        opens = self._time(np.maximum(runs - self._mix + 1, 0))
        duration = self._time(np.minimum(runs + 1, self._ticks)) - opens
        phase = (hashed(runs, self._key + 1) >> np.uint64(1)).astype(np.int64) % duration
        return (self._counts[runs] * (self._time(ticks) - opens) + phase) // duration

    def _time(self, ticks: np.ndarray | int) -> np.ndarray:
        return ticks + (self._mix - 1) * (np.greater(ticks, 0).astype(np.int64) + np.equal(ticks, self._ticks))
