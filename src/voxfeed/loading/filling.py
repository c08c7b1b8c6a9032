"""Filling caches ahead of training: one pass of a loader, whose batches say only how many samples are stored."""

from collections import deque

import numpy as np

from voxfeed.datasets.cache.stage import CacheStage, last_caches
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.errors import UsageError
from voxfeed.loading.loader import DataLoader
from voxfeed.memory.limits import auto_budget, usable_cores
from voxfeed.util.progress import with_progress


class _Storing(Stage):
    """Has the cache make each sample, or each block of `map_batch`, so that a thread has a block to itself."""

    def __init__(self, cache: CacheStage) -> None:
        self.parents, self._blocks = (cache,), cache.blocks

    def __len__(self) -> int:
        return super().__len__() if self._blocks is None else len(self._blocks) - 1

    def group_starts(self) -> np.ndarray | None:
        return super().group_starts() if self._blocks is None else None

    def make(self, index: int, draw: SeedKey, runner: Runner) -> int:
        indices = [index] if self._blocks is None else range(*self._blocks[index : index + 2].tolist())
        for each in indices:
            self.parents[0].make(each, draw, runner)
        return len(indices)


def fill(stage: Stage, num_workers: int | None, memory: int | str, workers: str) -> None:
    """Fills the last cache on each branch, and with it those before."""
    caches = last_caches(stage)
    if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
        raise UsageError(f"fill_cache: num_workers={num_workers!r} must be an int from 0 up.")
    # One rank may fill alone. With all of these given, the loader waits for no other, and draws no random number.
    num_workers = usable_cores() if num_workers is None else num_workers
    memory = auto_budget() if memory == "auto" else memory
    for cache in filter(len, caches):
        dataset = Dataset._of(_Storing(cache))
        with DataLoader(
            dataset, num_workers=num_workers, memory=memory, workers=workers, seed=0, shard=False
        ) as loader:
            stored = (None for count in loader for _ in range(int(count)))
            deque(with_progress(stored, len(cache), "Filling the cache"), maxlen=0)
