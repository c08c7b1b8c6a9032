"""The order of an epoch, computed from counts and a seed. There is no buffer to fill, lose or save."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.datasets.stage import Draw

_BLOCK = 4096
_LONGEST_TABLE = 1 << 16
_BATCHES_A_POOL = 64


class Permutation:
    """A random permutation of `range(length)`. A long one is computed where it is looked at, by a Feistel network."""

    def __init__(self, length: int, rng: np.random.Generator) -> None:
        self.length = length
        self._table = rng.permutation(length) if length <= _LONGEST_TABLE else None
        self._keys = rng.integers(1 << 63, size=6, dtype=np.uint64)
        self._half_bits = ((length - 1).bit_length() + 1) // 2

    def between(self, start: int, stop: int) -> np.ndarray:
        if self._table is not None:
            return self._table[start:stop]
        values = self._scramble(np.arange(start, stop, dtype=np.uint64))
        while (outside := values >= self.length).any():
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def walk(self, start: int, stop: int, offset: int = 0) -> Iterator[int]:
        for first in range(start, stop, _BLOCK):
            yield from (self.between(first, min(first + _BLOCK, stop)) + offset).tolist()

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        bits, mask = np.uint64(self._half_bits), np.uint64((1 << self._half_bits) - 1)
        left, right = values >> bits, values & mask
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32) & mask)
        return left << bits | right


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

    def _spans(self) -> list[range]:
        """This rank's positions in the epoch's list."""
        if self.exact or not self.length:
            return [range(*(self.length * rank // self.world_size for rank in (self.rank, self.rank + 1)))]
        share = -(-self.length // self.world_size)
        start = self.rank * share % self.length
        return [range(start, min(start + share, self.length)), range(max(0, start + share - self.length))]

    def __len__(self) -> int:
        return sum(map(len, self._spans()))

    def indices(self, draw: Draw) -> Iterator[int]:
        if not self.shuffle:
            return itertools.chain(*self._spans())
        if self.starts is None:
            every = Permutation(self.length, draw.rng("order"))
            return itertools.chain(*[every.walk(span.start, span.stop) for span in self._spans()])
        runs = self._runs(self.starts, draw)
        rng = draw.rng("mix", self.rank)
        return _interleaved(runs, self.mix, rng) if isinstance(self.mix, int) else _shuffled(list(runs), rng)

    def _runs(self, starts: np.ndarray, draw: Draw) -> Iterator[tuple[int, Iterator[int]]]:
        """This rank's part of each of its volumes: how many samples, and those in a random order."""
        groups = draw.rng("order").permutation(len(starts) - 1)
        ends = np.cumsum(np.diff(starts)[groups])
        for span in self._spans():
            position = span.start
            while position < span.stop:
                place = int(ends.searchsorted(position, side="right"))
                group, end = int(groups[place]), int(ends[place])
                first, count = int(starts[group]), int(starts[group + 1] - starts[group])
                stop = min(end, span.stop)
                yield stop - position, _walk(count, draw, first, position - (end - count), stop - (end - count))
                position = stop


def _walk(count: int, draw: Draw, first: int, start: int, stop: int) -> Iterator[int]:
    yield from Permutation(count, draw.rng("within", first)).walk(start, stop, first)


def _interleaved(runs: Iterator[tuple[int, Iterator[int]]], mix: int, rng: np.random.Generator) -> Iterator[int]:
    """Draws from `mix` runs in proportion to their lengths, so that long and short ones stay open equally long."""
    # For each: its length, how many are left, and those.
    current: list[list[Any]] = [[count, count, indices] for count, indices in itertools.islice(runs, mix)]
    shares: list[float] = []
    while current:
        edges = list(itertools.accumulate(run[0] for run in current))
        while True:
            shares = shares or rng.random(256).tolist()
            slot = bisect.bisect(edges, int(shares.pop() * edges[-1]))
            run = current[slot]
            yield next(run[2])
            run[1] -= 1
            if not run[1]:
                current[slot : slot + 1] = [[count, count, indices] for count, indices in itertools.islice(runs, 1)]
                break


def _shuffled(runs: list[tuple[int, Iterator[int]]], rng: np.random.Generator) -> Iterator[int]:
    ends = np.cumsum([count for count, _ in runs], dtype=np.int64)
    total = int(ends[-1]) if runs else 0
    every = Permutation(total, rng)
    for first in range(0, total, _BLOCK):
        for slot in ends.searchsorted(every.between(first, min(first + _BLOCK, total)), side="right").tolist():
            yield next(runs[slot][1])


def batched(indices: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(indices)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


def bucketed(
    batches: Iterator[list[Any]], shapes_of: Callable[[list[Any]], list[Any]], rng: np.random.Generator | None
) -> Iterator[list[Any]]:
    """Deals the samples of a pool of batches again, by shape. The number of batches and their sizes stay."""
    while pool := list(itertools.islice(batches, _BATCHES_A_POOL)):
        indices = [index for batch in pool for index in batch]
        shapes = shapes_of(indices)
        ranked = (indices[position] for position in sorted(range(len(indices)), key=shapes.__getitem__))
        dealt = [list(itertools.islice(ranked, len(batch))) for batch in pool]
        yield from dealt if rng is None else (dealt[position] for position in rng.permutation(len(dealt)))
