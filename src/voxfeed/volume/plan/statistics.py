"""Statistics of a stream of blocks. All ignore NaN and infinity, and give NaN where there are no values."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from voxfeed import kernels
from voxfeed.memory.sizes import MIB

# Each call starts a new pass over flat contiguous blocks of one float dtype. A block may also be one
# value many times over, with a stride of 0.
Blocks = Callable[[], Iterable[np.ndarray]]

_FINITE = sys.float_info.max
_MOST_BINS = 1 << 17
HISTOGRAM_SCRATCH = 3 * MIB


def _weighted(blocks: Blocks) -> Iterator[tuple[np.ndarray, int]]:
    """Contiguous blocks, each with how many times it counts."""
    return ((block, 1) if block.strides[0] else (block[:1].copy(), len(block)) for block in blocks())


class _Streamed:
    """Answers each question with passes over the blocks. Ranks are exact, by radix selection."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._running_counts: dict[int, tuple[int, np.ndarray]] = {}  # by shift: the latest prefix, and its sums
        self._dtype = np.dtype(np.float32)

    def moments(self, low: float = -_FINITE, high: float = _FINITE) -> tuple[int, int, float, float]:
        """How many values lie below `low`; then the count, mean and deviation of those from `low` to `high`."""
        below, count, mean, squares = 0, 0, 0.0, 0.0
        for block, times in _weighted(self._blocks):
            self._dtype = block.dtype
            block_below, block_count, block_mean, block_squares = kernels.statistics.moments(block, low, high)
            below, block_count = below + block_below * times, block_count * times
            if block_count:
                share, gap = block_count / (count + block_count), block_mean - mean
                mean += gap * share
                squares += block_squares + gap * gap * count * share
                count += block_count
        return (below, count, mean, math.sqrt(squares / count)) if count else (below, 0, math.nan, math.nan)

    def at(self, rank: int) -> float:
        """Call `moments` first."""
        width = 8 * self._dtype.itemsize
        key = 0
        for shift in range(width - 16, -1, -16):
            running = self._count(key, shift)
            digit = int(np.searchsorted(running, rank, side="right"))
            rank -= int(running[digit - 1]) if digit else 0
            key = key << 16 | digit
        sign = 1 << (width - 1)
        pattern = key ^ (sign if key & sign else 2 * sign - 1)
        return float(np.array(pattern, f"u{width // 8}").view(self._dtype))

    def _count(self, prefix: int, shift: int) -> np.ndarray:
        if self._running_counts.get(shift, (None,))[0] != prefix:
            counts = np.zeros(1 << 16, np.int64)
            for block, times in _weighted(self._blocks):
                kernels.statistics.count_digits(block, block.view(f"u{block.itemsize}"), prefix, shift, counts, times)
            self._running_counts[shift] = (prefix, np.cumsum(counts, out=counts))
        return self._running_counts[shift][1]


class _Tallied:
    """Answers the same questions from one histogram, for whole numbers within a small range."""

    def __init__(self, lowest: float, counts: np.ndarray) -> None:
        present = np.flatnonzero(counts)
        self._values, self._counts = present + lowest, counts[present]
        self._running = np.cumsum(self._counts)

    def moments(self, low: float = -_FINITE, high: float = _FINITE) -> tuple[int, int, float, float]:
        first, stop = np.searchsorted(self._values, low), np.searchsorted(self._values, high, side="right")
        below = int(self._running[first - 1]) if first else 0
        values, counts = self._values[first:stop], self._counts[first:stop]
        count = int(counts.sum())
        if not count:
            return below, 0, math.nan, math.nan
        mean = float((values * counts).sum()) / count
        return below, count, mean, math.sqrt(float(((values - mean) ** 2 * counts).sum()) / count)

    def at(self, rank: int) -> float:
        return float(self._values[np.searchsorted(self._running, rank, side="right")])


def _ranked(blocks: Blocks) -> _Streamed | _Tallied:
    low, high = _extremes(blocks)
    if high - low < _MOST_BINS and low.is_integer():
        counts = np.zeros(int(high - low) + 1, np.int64)
        if all(kernels.statistics.count_whole_numbers(block, low, counts, times) for block, times in _weighted(blocks)):
            return _Tallied(low, counts)
    return _Streamed(blocks)


def _extremes(blocks: Blocks) -> tuple[float, float]:
    lowest, highest = math.inf, -math.inf
    for block, _ in _weighted(blocks):
        low, high = float(np.fmin.reduce(block)), float(np.fmax.reduce(block))
        if not math.isfinite(high - low):
            finite = np.isfinite(block)
            low, high = float(block.min(where=finite, initial=np.inf)), float(block.max(where=finite, initial=-np.inf))
        lowest, highest = min(lowest, low), max(highest, high)
    return (lowest, highest) if lowest <= highest else (math.nan, math.nan)


def _quantile(values: _Streamed | _Tallied, below: int, count: int, share: float) -> float:
    """As NumPy's, among the `count` values that follow the lowest `below`."""
    if not count:
        return math.nan
    rank, rest = divmod(share * (count - 1), 1)
    value = values.at(below + int(rank))
    return value + rest * (values.at(below + int(rank) + 1) - value) if rest else value


@dataclass(frozen=True)
class MeanAndDeviation:
    scratch = 0

    def __call__(self, blocks: Blocks) -> Sequence[float]:
        return _Streamed(blocks).moments()[2:]


@dataclass(frozen=True)
class MeanAndExtremes:
    scratch = 0

    def __call__(self, blocks: Blocks) -> Sequence[float]:
        return (_Streamed(blocks).moments()[2], *_extremes(blocks))


@dataclass(frozen=True)
class MomentsAndExtremes:
    scratch = 0

    def __call__(self, blocks: Blocks) -> Sequence[float]:
        return (*_Streamed(blocks).moments()[2:], *_extremes(blocks))


@dataclass(frozen=True)
class Percentiles:
    low: float
    high: float

    @property
    def scratch(self) -> int:
        return 0 if (self.low, self.high) == (0, 100) else HISTOGRAM_SCRATCH

    def __call__(self, blocks: Blocks) -> Sequence[float]:
        if (self.low, self.high) == (0, 100):
            return _extremes(blocks)
        values = _ranked(blocks)
        below, count, _, _ = values.moments()
        return [_quantile(values, below, count, percent / 100) for percent in (self.low, self.high)]


@dataclass(frozen=True)
class SigmaBounds:
    """The bounds that astropy's `sigma_clip` finds with its default median and standard deviation."""

    lower: float
    upper: float
    max_iters: int | None
    scratch = HISTOGRAM_SCRATCH

    def __call__(self, blocks: Blocks) -> Sequence[float]:
        values = _ranked(blocks)
        low, high = -_FINITE, _FINITE
        bounds = (math.nan, math.nan)
        kept, rounds = -1, 0
        while self.max_iters is None or rounds < self.max_iters:
            below, count, _, deviation = values.moments(low, high)
            if count in (0, kept):
                break
            median = _quantile(values, below, count, 0.5)
            reach = [sigmas * deviation if sigmas < math.inf else math.inf for sigmas in (self.lower, self.upper)]
            bounds = (median - reach[0], median + reach[1])
            low, high = max(low, bounds[0]), min(high, bounds[1])
            kept, rounds = count, rounds + 1
        return bounds


Statistic = MeanAndDeviation | MeanAndExtremes | MomentsAndExtremes | Percentiles | SigmaBounds
