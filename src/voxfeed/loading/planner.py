"""From a loader's arguments to the plans of each epoch."""

import functools
import hashlib
import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.batching.ragged import Ragged
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.progress import for_each
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.datasets.stage import Draw
from voxfeed.errors import OutOfRangeError
from voxfeed.loading.order import BATCHES_A_POOL, Order, batched, bucketed
from voxfeed.loading.plans import Plan, Stream, plans_of
from voxfeed.loading.position import Position
from voxfeed.loading.ranks import rank_and_world_size, rank_zeros_seed

_MOST_SHAPES_KEPT = 1 << 20
_MOST_STAND_INS, _MOST_STAND_INS_SENT = 1 << 16, 64


@dataclass
class Planner:
    dataset: Any
    position: Position
    rules: Ragged
    batch_size: int | None
    drop_last: bool
    shuffle: bool
    mix: int | str
    shard: bool | str
    sampler: Any
    batch_sampler: Any
    is_iterable: bool
    num_workers: int
    skips: bool

    def __post_init__(self) -> None:
        self.has_own_order = self.sampler is None and self.batch_sampler is None and not self.is_iterable
        self._seed_is_agreed = False
        self._shapes: dict[Any, Any] = {}

    @functools.cached_property
    def starts(self) -> np.ndarray | None:
        return self.dataset._stage.group_starts() if isinstance(self.dataset, Dataset) else None

    def ranks(self) -> tuple[int, int]:
        """The rank and world size, where this loader is one of a set that shares out a dataset."""
        return rank_and_world_size() if self.shard and (self.has_own_order or self._sampler_shards()) else (0, 1)

    def _sampler_shards(self) -> bool:
        samplers = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return any(hasattr(sampler, "num_replicas") for sampler in samplers)

    def agree_on_seed(self) -> None:
        """Takes rank 0's seed, once there are ranks."""
        if not self._seed_is_agreed and self.ranks()[1] > 1:
            self.position.seed = rank_zeros_seed(self.position.seed, repr(self.shape()))
            self._seed_is_agreed = True

    def order(self) -> Order:
        return Order(len(self.dataset), self.starts, self.shuffle, self.mix, *self.ranks(), self.shard == "exact")

    def shape(self) -> dict[str, Any]:
        """What a position means nothing without."""
        return {
            "length": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "volumes": self._layout,
            "batch_size": self.batch_size or getattr(self.batch_sampler, "batch_size", None),
            "shuffle": self.shuffle,
            "mix": self.mix,
            "drop_last": self.drop_last,
            "bucket": self.rules.buckets,
            "world_size": self.ranks()[1],
            "exact": self.shard == "exact",
            "sampler": self.sampler is not None or self.batch_sampler is not None,
            # Each worker has its own iterator, and their batches alternate.
            "num_workers": max(1, self.num_workers) if self.is_iterable else None,
        }

    @functools.cached_property
    def _layout(self) -> str | None:
        """How the samples are divided among volumes."""
        if self.starts is None:
            return None
        digest = hashlib.blake2b(np.ascontiguousarray(self.starts, "<i8").data, digest_size=4).hexdigest()
        return f"{len(self.starts) - 1} with counts {digest}"

    def restore(self, state: Any) -> None:
        self.position.restore(state, self.shape(), len(self) if self.has_own_order else None)

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        samples = len(self.dataset if self.is_iterable else self.order() if self.sampler is None else self.sampler)
        size = self.batch_size or 1
        return samples // size if self.drop_last else -(-samples // size)

    def stream(self, draw: Draw, first: int, runs_on: bool) -> Stream:
        """The epoch's plans from batch `first`, and with `runs_on` those of the epochs after it."""

        def after(last: Plan | None) -> Iterator[Plan]:
            return self.plans(last.draw, last.number + 1, runs_on) if last else self.plans(draw, first, runs_on)

        return Stream(after(None), after if self.has_own_order else None)

    def plans(self, draw: Draw, first: int, runs_on: bool) -> Iterator[Plan]:
        yield from self._epoch(draw, first)
        while runs_on and len(self):
            draw = draw._replace(epoch=draw.epoch + 1)
            yield from self._epoch(draw, 0)

    def _epoch(self, draw: Draw, first: int) -> Iterator[Plan]:
        """The loader's own order is entered where it is needed. The user's sampler has to be replayed."""
        buckets = self.rules.buckets and self.batch_sampler is None
        if self.has_own_order:
            entry, size = first - first % BATCHES_A_POOL if buckets else first, self.batch_size or 1
            indices, spent = self.order().rest(draw, entry * size)
            batches = batched(indices, size, self.drop_last)
        else:
            entry, spent, batches = 0, Counter[int](), self._sampled(draw)
        if buckets:
            batches = bucketed(batches, self._shapes_of, draw if self.shuffle else None, entry)
        plans = plans_of(batches, draw, self.starts, not self.has_own_order, entry, spent)
        if self.skips and not self.has_own_order:
            plans = self._with_stand_ins(plans)
        return itertools.islice(plans, first - entry, None)

    def _with_stand_ins(self, plans: Iterator[Plan]) -> Iterator[Plan]:
        """They come from the sampler's first indices, since what it leaves out may be held out for validation."""
        head, given = list[Plan](), list[Any]()
        while len(given) < _MOST_STAND_INS and (plan := next(plans, None)):
            head.append(plan)
            given += plan.indices
        is_sent = not isinstance(self.dataset, Dataset)  # to a worker, with each plan
        choices = given if is_sent else sorted(set(given))
        for plan in itertools.chain(head, plans):
            if is_sent and len(given) > _MOST_STAND_INS_SENT:
                places = plan.draw.rng("stand-ins", plan.number).integers(len(given), size=_MOST_STAND_INS_SENT)
                choices = [given[place] for place in places]
            yield plan._replace(stand_ins=choices)

    def _sampled(self, draw: Draw) -> Iterator[list[Any]]:
        """Samplers shuffle as they start. Seeding the global generators for that moment makes them repeat on resume."""
        with globals_restored():
            # Ranks that share out one shuffle need the same numbers, and ranks that each draw their own need others.
            seed_globals(draw.number("sampler", 0 if self._sampler_shards() else rank_and_world_size()[0]))
            if self.batch_sampler is None:
                batches = batched(self.sampler, self.batch_size or 1, self.drop_last)
            else:
                batches = map(list, self.batch_sampler)
            head = list(itertools.islice(batches, 1))
        for batch in itertools.chain(head, batches):
            yield [self._checked(index) for index in batch] if isinstance(self.dataset, Dataset) else batch

    def _checked(self, index: Any) -> int:
        length = len(self.dataset)
        if not -length <= operator.index(index) < length:
            raise OutOfRangeError(f"The sampler gave index {index}, but the dataset has {length} samples.")
        return operator.index(index) % length

    def _shapes_of(self, indices: list[Any]) -> list[Any]:
        """From headers. Behind the user's code there are none, so each sample is made once to see its shape."""
        dataset = self.dataset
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
                    self._shapes[index] = self.rules.bucket_key(self._fixed_sample(index, runner))
                except Exception:
                    self._shapes[index] = ()  # it fails again when it is loaded, and is then reported or skipped

        threads = isinstance(dataset, Dataset) and not dataset._stage.follows_user_code()
        with globals_restored():
            for_each(note_shapes, len(groups), "Reading shapes", threads=threads)
        return [self._shapes[index] for index in indices]

    def _fixed_sample(self, index: Any, runner: Runner) -> Any:
        """Random code must show the same shape in every process, or a resumed run would fill its buckets otherwise."""
        if isinstance(self.dataset, Dataset):
            return self.dataset._stage.make(index, Draw(0, 0), runner)
        seed_globals(Draw(0, 0).number(repr(index)))
        return self.dataset[index]


def turns(draw: Draw, workers: int, ended: set[int]) -> Iterator[Plan]:
    """For an iterable dataset: each worker's turn, round after round, until all have `ended`."""
    numbers = itertools.count()
    for turn in itertools.count():
        if len(ended) == workers:
            return
        for worker in range(workers):
            if worker not in ended:
                yield Plan(draw, next(numbers), [worker, turn])
