"""The order of an epoch, computed from counts and a seed. There is no buffer to fill, lose or save."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.stage import Draw
from voxfeed.loading.mixing import Mixer, blocks
from voxfeed.loading.permutation import hashed, permuted

BATCHES_A_POOL = 64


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

    def __len__(self) -> int:
        return sum(map(len, self._spans()))

    def indices(self, draw: Draw) -> Iterator[int]:
        return self.rest(draw, 0).indices

    def rest(self, draw: Draw, start: int) -> Rest:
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

    def _mixed(self, starts: np.ndarray, draw: Draw, start: int) -> Rest:
        groups, skips, counts = self._shuffled_runs(starts, draw)
        mixer = Mixer(counts, self.mix if isinstance(self.mix, int) else len(counts), draw.number("mix", self.rank))

        def indices(runs: np.ndarray, places: np.ndarray) -> np.ndarray:
            # Ranks that share a volume take different parts of one permutation of it.
            first, stop = starts[groups[runs]], starts[groups[runs] + 1]
            return first + permuted(skips[runs] + places, stop - first, hashed(first, draw.number("within")))

        return Rest(_flat(itertools.starmap(indices, mixer.walk(start))), _spent(starts, groups, mixer.owed(start)))

    def _shuffled_runs(self, starts: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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


def batched(indices: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(indices)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


def bucketed(
    batches: Iterator[list[Any]], shapes_of: Callable[[list[Any]], list[Any]], draw: Draw | None, first: int
) -> Iterator[list[Any]]:
    """Deals the samples of a pool of batches again, by shape. The number of batches and their sizes stay.

    `first` is the number of the first batch, which begins a pool. With a draw, each pool's batches are shuffled.
    """
    while pool := list(itertools.islice(batches, BATCHES_A_POOL)):
        indices = [index for batch in pool for index in batch]
        shapes = shapes_of(indices)
        ranked = (indices[position] for position in sorted(range(len(indices)), key=shapes.__getitem__))
        dealt = [list(itertools.islice(ranked, len(batch))) for batch in pool]
        turns = np.arange(len(pool))
        if draw is not None:
            turns = permuted(turns, len(pool), draw.number("buckets", first))
        yield from (dealt[turn] for turn in turns)
        first += BATCHES_A_POOL
