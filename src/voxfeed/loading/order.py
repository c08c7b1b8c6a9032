"""The order of an epoch, computed from counts and a seed. There is no buffer to fill, lose or save.

The volumes are shuffled, their list is cut into one share for each rank, and a `Mixer` interleaves a share's runs of
samples. Where some volumes are much larger than the rest, each class of sizes has a Mixer of its own, and those take
turns. Any position can be found without walking there.

Stored states rely on these exact numbers, so this is plain integer arithmetic: NumPy's generators may change.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.stage import SeedKey

VERSION = 2  # Version 1 had no classes of sizes.
_SIZE_RATIO = 4  # within a class
BLOCK = 4096  # indices that are computed at once
_ROUNDS = 12  # the shortest ranges need this many to come out even
_GOLDEN = 0x9E3779B97F4A7C15


class Rest(NamedTuple):
    """What is left of a rank's epoch. `spent` counts, for volumes that it holds only in part, the other samples."""

    indices: Iterator[int]
    spent: Counter[int]


@dataclass(frozen=True)
class Order:
    """`starts` bounds each volume's run of samples, or is None where every sample stands alone.

    The epoch's volume-by-volume list is cut into one run for each rank. Runs are equal, wrapping to fill the last,
    unless `exact` is set.
    """

    length: int
    starts: np.ndarray | None
    shuffle: bool
    mix: int | str
    rank: int = 0
    world_size: int = 1
    exact: bool = False
    version: int = VERSION

    def __len__(self) -> int:
        return sum(map(len, self._spans()))

    def indices(self, draw: SeedKey) -> Iterator[int]:
        return self.rest(draw, 0).indices

    def rest(self, draw: SeedKey, start: int) -> Rest:
        """This rank's samples from its position `start` on."""
        spans = self._spans(start)
        if not spans:
            return Rest(iter(()), Counter())
        if not self.shuffle:
            if self.starts is None:
                return Rest(itertools.chain(*spans), Counter())
            groups, _, counts = _runs(self.starts[1:], spans)
            return Rest(itertools.chain(*spans), _spent(self.starts, groups, counts))
        if self.starts is None:
            positions = (block for span in spans for block in blocks(span.start, span.stop))
            return Rest(_flat(permuted(block, self.length, draw.number("order")) for block in positions), Counter())
        return self._mixed(self.starts, draw, start)

    def _spans(self, skip: int = 0) -> list[range]:
        """This rank's positions in the epoch's list, without the first `skip`."""
        if self.exact or not self.length:
            first, stop = (self.length * rank // self.world_size for rank in (self.rank, self.rank + 1))
        else:
            share = -(-self.length // self.world_size)
            first = self.rank * share % self.length
            stop = first + share
        first += skip
        spans = range(first, min(stop, self.length)), range(max(0, first - self.length), stop - self.length)
        return [span for span in spans if span]

    def _mixed(self, starts: np.ndarray, draw: SeedKey, start: int) -> Rest:
        groups, skips, counts = self._shuffled_runs(starts, draw)
        mix, key = self.mix if isinstance(self.mix, int) else len(counts), draw.number("mix", self.rank)
        by_size = self.version > 1 and 1 < mix < len(counts) and _is_uneven(np.diff(starts))
        mixer = (SizeMixer if by_size else Mixer)(counts, mix, key)

        def indices(runs: np.ndarray, places: np.ndarray) -> np.ndarray:
            # Ranks that share a volume take different parts of one permutation of it.
            first, stop = starts[groups[runs]], starts[groups[runs] + 1]
            return first + permuted(skips[runs] + places, stop - first, hashed(first, draw.number("within")))

        return Rest(_flat(itertools.starmap(indices, mixer.walk(start))), _spent(starts, groups, mixer.owed(start)))

    def _shuffled_runs(self, starts: np.ndarray, draw: SeedKey) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count, key = len(starts) - 1, draw.number("order")
        listed = np.concatenate([permuted(block, count, key) for block in blocks(0, count)])
        places, skips, counts = _runs(np.cumsum(np.diff(starts)[listed]), self._spans())
        return listed[places], skips, counts


def _runs(ends: np.ndarray, spans: list[range]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parts of a list's volumes within the spans: each one's place, the samples it skips and those it takes."""
    parts = []
    for span in spans:
        first, last = ends.searchsorted([span[0], span[-1]], side="right").tolist()
        skips = np.zeros(last + 1 - first, np.int64)
        skips[0] = span.start - (ends[first - 1] if first else 0)
        parts.append((np.arange(first, last + 1), skips, np.diff(np.r_[span.start, ends[first:last], span.stop])))
    places, skips, counts = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    return places, skips, counts


def _spent(starts: np.ndarray, groups: np.ndarray, owed: np.ndarray) -> Counter[int]:
    sizes = np.diff(starts)[groups]
    spent: Counter[int] = Counter()
    for run in np.flatnonzero((owed > 0) & (owed < sizes)).tolist():
        group = int(groups[run])  # which has two runs if the rank's share wraps around to it
        spent[group] = spent.get(group, int(sizes[run])) - int(owed[run])
    return spent


def _flat(arrays: Iterable[np.ndarray]) -> Iterator[int]:
    return itertools.chain.from_iterable(array.tolist() for array in arrays)


def blocks(start: int, stop: int) -> Iterator[np.ndarray]:
    return (np.arange(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


class Mixer:
    """Interleaves runs of samples, `mix` at a time. `counts` holds each run's length, and is not empty.

    Time passes in ticks. In tick `t` the runs from `t` to `t + mix - 1` are open, so each tick closes one and opens
    one. A run spreads its samples evenly over the time that it is open, and each tick's samples are shuffled. The first
    and the last tick take `mix` times as long as the others, or else the runs at the ends would crowd them.
    """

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


class SizeMixer:
    """A Mixer keeps every run open equally long, so a very long one would fill its stretch of the epoch.

    Here runs of like length share a Mixer and some of the `mix` places, and each such class lasts the whole epoch.
    Each tick holds about a block of samples, an even part of every class, in which the classes take random turns.
    """

    def __init__(self, counts: np.ndarray, mix: int, key: int) -> None:
        self._counts, self._key = counts, key
        self._classes = _size_classes(counts, mix)
        self._totals = np.array([counts[runs].sum() for runs in self._classes])
        self._ticks = -(-int(self._totals.sum()) // BLOCK)
        places = _places(self._totals, [len(runs) for runs in self._classes], mix)
        keys = hashed(np.arange(len(places)), key) >> np.uint64(1)
        self._mixers = [Mixer(counts[r], p, int(k)) for r, p, k in zip(self._classes, places, keys, strict=True)]

    def walk(self, start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As Mixer's."""
        tick, given, turns = self._enter(start)
        walks = [mixer.walk(int(count)) for mixer, count in zip(self._mixers, given, strict=True)]
        ahead = [np.empty((2, 0), np.int64) for _ in walks]  # each class's next runs and places
        for classes in itertools.chain([turns], map(self._turns, range(tick + 1, self._ticks))):
            runs, places = np.empty((2, len(classes)), np.int64)
            for number, members in enumerate(self._classes):
                slots = np.flatnonzero(classes == number)
                while ahead[number].shape[1] < len(slots):
                    ahead[number] = np.hstack([ahead[number], next(walks[number])])
                taken, ahead[number] = np.split(ahead[number], [len(slots)], axis=1)
                runs[slots], places[slots] = members[taken[0]], taken[1]
            yield runs, places

    def owed(self, start: int) -> np.ndarray:
        """As Mixer's."""
        owed = np.zeros_like(self._counts)
        for runs, mixer, given in zip(self._classes, self._mixers, self._enter(start)[1], strict=True):
            owed[runs] = mixer.owed(int(given))
        return owed

    def _enter(self, start: int) -> tuple[int, np.ndarray, np.ndarray]:
        """That position's tick, what each class has given before it, and the turns that the tick has left."""
        tick = bisect.bisect(range(self._ticks), start, key=lambda tick: self._given(tick).sum()) - 1
        past, left = np.split(self._turns(tick), [start - self._given(tick).sum()])
        return tick, self._given(tick) + np.bincount(past, minlength=len(self._classes)), left

    def _given(self, tick: int) -> np.ndarray:
        return self._totals * tick // self._ticks

    def _turns(self, tick: int) -> np.ndarray:
        """The class of each of the tick's samples."""
        classes = np.repeat(np.arange(len(self._classes)), self._given(tick + 1) - self._given(tick))
        return classes[permuted(np.arange(len(classes)), len(classes), hashed(tick, self._key + 1))]


def _is_uneven(counts: np.ndarray) -> bool:
    return counts.max() >= _SIZE_RATIO * np.quantile(counts[counts > 0], 0.5, method="lower")


def _size_classes(counts: np.ndarray, most: int) -> list[np.ndarray]:
    """The runs of each class, from the longest down. If there would be too many, the last takes all that are left."""
    classes: list[np.ndarray] = []
    left = np.flatnonzero(counts)
    while left.size:
        is_in = (counts[left] * _SIZE_RATIO > counts[left].max()) | (len(classes) + 1 == most)
        classes.append(left[is_in])
        left = left[~is_in]
    return classes


def _places(totals: np.ndarray, runs: list[int], mix: int) -> list[int]:
    """Shares out `mix` by the roots of the classes' totals, so that a few long runs can all be open throughout."""
    places, samples = [1] * len(runs), totals.tolist()
    for _ in range(min(mix, sum(runs)) - len(runs)):
        wanting = (number for number, count in enumerate(runs) if places[number] < count)
        places[max(wanting, key=lambda number: samples[number] / places[number] ** 2)] += 1
    return places


def hashed(values: Any, key: Any) -> np.ndarray:
    """64 well-mixed bits for each value, by the finaliser of SplitMix64."""
    mixed = np.atleast_1d(values).astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(key, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)


def permuted(values: np.ndarray, lengths: Any, keys: Any) -> np.ndarray:
    """Where the key's permutation of `range(length)` takes each value. Each may have a length and key of its own."""
    lengths, keys = (np.broadcast_to(np.asarray(each, np.uint64), values.shape) for each in (lengths, keys))
    result = _scrambled(values.astype(np.uint64), lengths, keys)
    while (outside := np.flatnonzero(result >= lengths)).size:  # each step stays on the value's own cycle
        result[outside] = _scrambled(result[outside], lengths[outside], keys[outside])
    return result.astype(np.int64)


def _scrambled(values: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A Feistel network on the rows and columns of a near-square table with at least `length` cells."""
    width = np.ceil(np.sqrt(lengths)).astype(np.uint64)
    height = (lengths + width - np.uint64(1)) // width
    row, column = np.divmod(values, width)
    for number in range(_ROUNDS):
        shift = hashed(column, keys + np.uint64(number)) >> np.uint64(1)
        row, column, height, width = column, (row + shift) % height, width, height
    return row * width + column
