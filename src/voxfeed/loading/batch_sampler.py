"""Which samples make each batch: from the loader's own order or the user's sampler, bucketed if asked."""

import functools
import hashlib
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.progress import for_each
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.datasets.stage import SeedKey
from voxfeed.errors import OutOfRangeError, UsageError
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.order import Order, permuted
from voxfeed.loading.ranks import rank_and_world_size, rank_zeros_seed
from voxfeed.loading.state import Position

_BATCHES_A_POOL = 64
_MOST_SHAPES_KEPT = 1 << 20
_MOST_STAND_INS, _MOST_STAND_INS_SENT = 1 << 16, 64


class BatchIndices(NamedTuple):
    """All that it takes to make one batch."""

    draw: SeedKey
    number: int  # within the epoch
    indices: list[Any]
    repeats: list[int] | None = None  # for each index, its earlier uses this epoch; None if all are 0
    groups: list[int] | None = None  # for each index, the run of samples that it shares work with
    closes: tuple[int, ...] = ()  # the groups that are not needed after this batch
    stand_ins: list[Any] | None = None  # the indices that may replace one that fails; None for all of the dataset's

    def draw_of(self, position: int) -> SeedKey:
        return self.draw._replace(repeat=self.repeats[position]) if self.repeats else self.draw


class Stream:
    """Batches in delivery order. Those taken stay in `undelivered`, so that work on them can be dropped and redone.

    Ctrl-C ends a generator that it passes through. `after` then gives the batches that follow one, or all for None.
    """

    def __init__(
        self,
        batches: Iterator[BatchIndices],
        after: Callable[[BatchIndices | None], Iterator[BatchIndices]] | None = None,
    ) -> None:
        self.undelivered: deque[BatchIndices] = deque()
        self._batches, self._after = batches, after
        self._last: BatchIndices | None = None
        self._was_interrupted = False

    def at(self, position: int) -> BatchIndices | None:
        while len(self.undelivered) <= position:
            if self._was_interrupted:
                if self._after is None:
                    raise UsageError(
                        "This pass was interrupted in its sampler, and cannot go on. Start a new pass; to have it "
                        "give the rest of this epoch, first call loader.load_state_dict(loader.state_dict())."
                    )
                self._batches, self._was_interrupted = self._after(self._last), False
            try:
                batch = next(self._batches, None)
                if batch is None:
                    return None
                self._last = batch
                self.undelivered.append(batch)
            except BaseException as error:
                self._was_interrupted = not isinstance(error, Exception)
                raise
        return self.undelivered[position]

    def put_back(self, batch: BatchIndices) -> None:
        if not (self.undelivered and self.undelivered[0] is batch):
            self.undelivered.appendleft(batch)


class BatchSampler:
    """Turns a loader's config and position into the `Stream` of a pass."""

    def __init__(self, config: LoaderConfig, position: Position) -> None:
        self.config, self.position = config, position
        self._seed_is_agreed = False
        self._shapes: dict[Any, Any] = {}

    def __len__(self) -> int:
        config = self.config
        if config.batch_sampler is not None:
            return len(config.batch_sampler)
        samples = config.dataset if config.is_iterable else self.order() if config.has_own_order else config.sampler
        size = config.batch_size or 1
        return len(samples) // size if config.drop_last else -(-len(samples) // size)

    @functools.cached_property
    def starts(self) -> np.ndarray | None:
        """Where each volume's run of samples starts, then the length. None if all samples stand alone."""
        dataset = self.config.dataset
        return dataset._stage.group_starts() if isinstance(dataset, Dataset) else None

    def forget_dataset(self) -> None:
        self._shapes.clear()
        for name in ("starts", "_volumes_digest"):
            vars(self).pop(name, None)

    def order(self) -> Order:
        config = self.config
        place = *self._ranks(), config.is_exact
        return Order(len(config.dataset), self.starts, config.shuffle, config.mix, *place, self.position.version)

    def agree_on_seed(self) -> None:
        """Takes rank 0's seed, once there are ranks."""
        if not self._seed_is_agreed and self._ranks()[1] > 1:
            self.position.seed = rank_zeros_seed(self.position.seed, repr(self.signature()))
            self._seed_is_agreed = True

    def signature(self) -> dict[str, Any]:
        """What a position means nothing without. It is part of a stored state."""
        config = self.config
        return {
            "length": len(config.dataset) if hasattr(config.dataset, "__len__") else None,
            "volumes": self._volumes_digest,
            "batch_size": config.batch_size or getattr(config.batch_sampler, "batch_size", None),
            "shuffle": config.shuffle,
            "mix": config.mix,
            "drop_last": config.drop_last,
            "bucket": config.rules.buckets,
            "world_size": self._ranks()[1],
            "exact": config.is_exact,
            "sampler": config.has_sampler,
            # Each worker has its own iterator, and their batches alternate.
            "num_workers": max(1, config.num_workers) if config.is_iterable else None,
        }

    def stream(self, draw: SeedKey, first: int, runs_on: bool) -> Stream:
        """The epoch's batches from number `first`, and with `runs_on` those of the epochs after it."""

        def after(last: BatchIndices | None) -> Iterator[BatchIndices]:
            epoch, number = (last.draw, last.number + 1) if last else (draw, first)
            yield from self._epoch(epoch, number)
            while runs_on and len(self):
                epoch = epoch._replace(epoch=epoch.epoch + 1)
                yield from self._epoch(epoch, 0)

        return Stream(after(None), after if self.config.has_own_order else None)

    def _ranks(self) -> tuple[int, int]:
        """The rank and world size, where this loader is one of a set that shares out a dataset."""
        config = self.config
        return rank_and_world_size() if config.shard and (config.has_own_order or config.sampler_shards) else (0, 1)

    @functools.cached_property
    def _volumes_digest(self) -> str | None:
        if self.starts is None:
            return None
        digest = hashlib.blake2b(np.ascontiguousarray(self.starts, "<i8").data, digest_size=4).hexdigest()
        return f"{len(self.starts) - 1} with counts {digest}"

    def _epoch(self, draw: SeedKey, first: int) -> Iterator[BatchIndices]:
        """The loader's own order is entered where it is needed. The user's sampler has to be replayed."""
        config = self.config
        buckets = config.rules.buckets and config.batch_sampler is None
        if config.has_own_order:
            entry, size = first - first % _BATCHES_A_POOL if buckets else first, config.batch_size or 1
            indices, spent = self.order().rest(draw, entry * size)
            lists = batched(indices, size, config.drop_last)
        else:
            entry, spent, lists = 0, Counter[int](), self._sampled(draw)
        if buckets:
            lists = _bucketed(lists, self._shapes_of, draw if config.shuffle else None, entry)
        batches = with_groups(lists, draw, self.starts, config.has_sampler, entry, spent)
        if config.skips and config.has_sampler:
            batches = self._with_stand_ins(batches)
        return itertools.islice(batches, first - entry, None)

    def _with_stand_ins(self, batches: Iterator[BatchIndices]) -> Iterator[BatchIndices]:
        """They come from the sampler's first indices, since what it leaves out may be held out for validation."""
        head, given = list[BatchIndices](), list[Any]()
        while len(given) < _MOST_STAND_INS and (batch := next(batches, None)):
            head.append(batch)
            given += batch.indices
        is_sent = not isinstance(self.config.dataset, Dataset)  # to a worker, with each batch
        choices = given if is_sent else sorted(set(given))
        for batch in itertools.chain(head, batches):
            if is_sent and len(given) > _MOST_STAND_INS_SENT:
                places = batch.draw.rng("stand-ins", batch.number).integers(len(given), size=_MOST_STAND_INS_SENT)
                choices = [given[place] for place in places]
            yield batch._replace(stand_ins=choices)

    def _sampled(self, draw: SeedKey) -> Iterator[list[Any]]:
        """Samplers shuffle as they start. Seeding the global generators for that moment makes them repeat on resume."""
        with globals_restored():
            # Ranks that share out one shuffle need the same numbers, and ranks that each draw their own need others.
            seed_globals(draw.number("sampler", 0 if self.config.sampler_shards else rank_and_world_size()[0]))
            if self.config.batch_sampler is None:
                batches = batched(self.config.sampler, self.config.batch_size or 1, self.config.drop_last)
            else:
                batches = map(list, self.config.batch_sampler)
            head = list(itertools.islice(batches, 1))
        for batch in itertools.chain(head, batches):
            yield [self._checked(index) for index in batch] if isinstance(self.config.dataset, Dataset) else batch

    def _checked(self, index: Any) -> int:
        length = len(self.config.dataset)
        if not -length <= operator.index(index) < length:
            raise OutOfRangeError(f"The sampler gave index {index}, but the dataset has {length} samples.")
        return operator.index(index) % length

    def _shapes_of(self, indices: list[Any]) -> list[Any]:
        """From headers. Behind the user's code there are none, so each sample is made once to see its shape."""
        dataset = self.config.dataset
        if len(self._shapes) > _MOST_SHAPES_KEPT:
            self._shapes.clear()
        unknown = [index for index in dict.fromkeys(indices) if index not in self._shapes]
        numbers = range(len(unknown)) if self.starts is None else self.starts.searchsorted(unknown, side="right")
        by_volume: dict[int, list[Any]] = {}
        for number, index in zip(numbers, unknown, strict=True):
            by_volume.setdefault(number, []).append(index)
        groups = list(by_volume.values())

        def note_shapes(number: int) -> None:
            runner = Runner()
            for index in groups[number]:
                try:
                    self._shapes[index] = self.config.rules.bucket_key(self._fixed_sample(index, runner))
                except Exception:
                    self._shapes[index] = ()  # it fails again when it is loaded, and is then reported or skipped

        threads = isinstance(dataset, Dataset) and not dataset._stage.follows_user_code()
        with globals_restored():
            for_each(note_shapes, len(groups), "Reading shapes", threads=threads)
        return [self._shapes[index] for index in indices]

    def _fixed_sample(self, index: Any, runner: Runner) -> Any:
        """Random code must show the same shape in every process, or a resumed run would fill its buckets otherwise."""
        if isinstance(self.config.dataset, Dataset):
            return self.config.dataset._stage.make(index, SeedKey(0, 0), runner)
        seed_globals(SeedKey(0, 0).number(repr(index)))
        return self.config.dataset[index]


def batched(indices: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(indices)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


def _bucketed(
    batches: Iterator[list[Any]], shapes_of: Callable[[list[Any]], list[Any]], draw: SeedKey | None, first: int
) -> Iterator[list[Any]]:
    """Deals the samples of a pool of batches again, by shape. The number of batches and their sizes stay.

    `first` is the number of the first batch, which begins a pool. With a draw, each pool's batches are shuffled.
    """
    while pool := list(itertools.islice(batches, _BATCHES_A_POOL)):
        indices = [index for batch in pool for index in batch]
        shapes = shapes_of(indices)
        ranked = (indices[position] for position in sorted(range(len(indices)), key=shapes.__getitem__))
        dealt = [list(itertools.islice(ranked, len(batch))) for batch in pool]
        turns = np.arange(len(pool))
        if draw is not None:
            turns = permuted(turns, len(pool), draw.number("buckets", first))
        yield from (dealt[turn] for turn in turns)
        first += _BATCHES_A_POOL


def with_groups(
    batches: Iterable[list[Any]],
    draw: SeedKey,
    starts: np.ndarray | None,
    may_repeat: bool,
    first: int,
    drawn: Counter[int],
) -> Iterator[BatchIndices]:
    """Numbers the batches from `first`, and notes which groups each uses, and is the last to use.

    `drawn` counts each group's samples that will not come.
    """
    uses: Counter[Any] = Counter()
    for number, indices in enumerate(batches, first):
        repeats, groups, closes = None, None, []
        if may_repeat:
            repeats = []
            for index in indices:
                key = index if isinstance(index, int | str) else repr(index)
                repeats.append(uses[key])
                uses[key] += 1
        if starts is not None:
            groups = (starts.searchsorted(indices, side="right") - 1).tolist()
            for group, count in Counter(groups).items():
                drawn[group] += count
                if drawn[group] - count < starts[group + 1] - starts[group] <= drawn[group]:
                    closes.append(group)
                    if not may_repeat:
                        del drawn[group]
        yield BatchIndices(draw, number, indices, repeats, groups, tuple(closes))


def turns(draw: SeedKey, workers: int, ended: set[int]) -> Iterator[BatchIndices]:
    """For an iterable dataset: each worker's turn, round after round, until all have `ended`."""
    numbers = itertools.count()
    for turn in itertools.count():
        if len(ended) == workers:
            return
        for worker in range(workers):
            if worker not in ended:
                yield BatchIndices(draw, next(numbers), [worker, turn])
