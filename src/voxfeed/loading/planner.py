"""From a loader's arguments to the plans of each epoch."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.batching.ragged import Ragged
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.progress import for_each
from voxfeed.datasets.seeding import globals_restored
from voxfeed.datasets.stage import Draw
from voxfeed.errors import OutOfRangeError
from voxfeed.loading.order import Order, batched, bucketed
from voxfeed.loading.plans import Plan, plans_of
from voxfeed.loading.position import Position
from voxfeed.loading.ranks import rank_and_world_size, rank_zeros_seed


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

    def __post_init__(self) -> None:
        self.has_own_order = self.sampler is None and self.batch_sampler is None and not self.is_iterable
        self._seed_is_agreed = False
        self._shapes: dict[Any, Any] = {}

    @functools.cached_property
    def starts(self) -> np.ndarray | None:
        return self.dataset._stage.group_starts() if isinstance(self.dataset, Dataset) else None

    def ranks(self) -> tuple[int, int]:
        return rank_and_world_size() if self.shard and self.has_own_order else (0, 1)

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
            "batch_size": self.batch_size or getattr(self.batch_sampler, "batch_size", None),
            "shuffle": self.shuffle,
            "mix": self.mix,
            "drop_last": self.drop_last,
            "bucket": self.rules.buckets,
            "world_size": self.ranks()[1],
            "exact": self.shard == "exact",
        }

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        samples = len(self.dataset if self.is_iterable else self.order() if self.sampler is None else self.sampler)
        size = self.batch_size or 1
        return samples // size if self.drop_last else -(-samples // size)

    def plans(self, draw: Draw, first: int, runs_on: bool) -> Iterator[Plan]:
        """The epoch's plans from batch `first`, and with `runs_on` those of the epochs after it."""
        yield from itertools.islice(self._epoch(draw), first, None)
        while runs_on and len(self):
            draw = draw._replace(epoch=draw.epoch + 1)
            yield from self._epoch(draw)

    def _epoch(self, draw: Draw) -> Iterator[Plan]:
        if self.batch_sampler is not None:
            batches: Iterator[list[Any]] = (list(batch) for batch in self.batch_sampler)
        else:
            indices = self.order().indices(draw) if self.sampler is None else self.sampler
            batches = batched(indices, self.batch_size or 1, self.drop_last)
        if not self.has_own_order and isinstance(self.dataset, Dataset):
            batches = ([self._checked(index) for index in batch] for batch in batches)
        if self.rules.buckets and self.batch_sampler is None:
            batches = bucketed(batches, self._shapes_of, draw.rng("buckets") if self.shuffle else None)
        return plans_of(batches, draw, self.starts, may_repeat=not self.has_own_order)

    def _checked(self, index: Any) -> int:
        length = len(self.dataset)
        if not -length <= operator.index(index) < length:
            raise OutOfRangeError(f"The sampler gave index {index}, but the dataset has {length} samples.")
        return operator.index(index) % length

    def _shapes_of(self, indices: list[Any]) -> list[Any]:
        """From headers. Behind the user's code there are none, so each sample is made once to see its shape."""
        dataset = self.dataset
        unknown = [index for index in dict.fromkeys(indices) if index not in self._shapes]

        def shape_of(number: int) -> Any:
            try:
                index = unknown[number]
                return self.rules.bucket_key(dataset.lazy(index) if isinstance(dataset, Dataset) else dataset[index])
            except Exception:
                return ()  # it fails again when it is loaded, and is then reported or skipped

        threads = isinstance(dataset, Dataset) and not dataset._stage.follows_user_code()
        with globals_restored():
            self._shapes.update(
                zip(unknown, for_each(shape_of, len(unknown), "Reading shapes", threads=threads), strict=True)
            )
        return [self._shapes[index] for index in indices]


def turns(draw: Draw, workers: int, ended: set[int]) -> Iterator[Plan]:
    """For an iterable dataset: each worker's turn, round after round, until all have `ended`."""
    numbers = itertools.count()
    for turn in itertools.count():
        if len(ended) == workers:
            return
        for worker in range(workers):
            if worker not in ended:
                yield Plan(draw, next(numbers), [worker, turn])
