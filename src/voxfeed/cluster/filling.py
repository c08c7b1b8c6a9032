"""Filling a cache in a shared folder from all of a cluster's nodes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from voxfeed.cluster.pieces import group_bounds, made, pieces
from voxfeed.datasets.cache.stage import CacheStage, last_caches
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import FIXED_SEED_KEY
from voxfeed.datasets.wording import warn
from voxfeed.errors import WriteError
from voxfeed.util.progress import with_progress

_MOST_TASKS = 4096


def fill_cache(dataset: Dataset, **remote_options: Any) -> Dataset:
    """Stores every sample that the cache lacks, in Ray tasks with these options, such as `num_gpus=1`.

    Ray runs a task again if its worker dies, and what that had stored is kept. Returns the dataset.
    """
    for cache in last_caches(dataset._stage):
        bounds = group_bounds(cache.parents[0])
        parts = [bounds[piece.start : piece.stop + 1] for piece in pieces(np.diff(bounds), _MOST_TASKS)]
        lacking = _lacking(cache)
        task, shipped = ray.remote(_store).options(**remote_options), ray.put(cache)
        pending = [task.remote(shipped, part) for part in parts if lacking[part[0] : part[-1]].any()]
        deque(with_progress(_finished(pending), len(pending), "Filling the cache"), maxlen=0)
        _check_filled(cache)
    return dataset


def _store(cache: CacheStage, bounds: np.ndarray) -> None:
    deque(made(cache, bounds, FIXED_SEED_KEY), maxlen=0)


def _finished(pending: list[Any]) -> Iterator[None]:
    try:
        while pending:
            (done,), pending = ray.wait(pending)
            yield ray.get(done)
    finally:
        for task in pending:
            ray.cancel(task)


def _lacking(cache: CacheStage) -> np.ndarray:
    """For each sample, whether this process finds no entry."""
    view = cache._view(Runner())
    names = (view.tracer.trace(cache.parents[0], index).digest for index in range(len(cache)))
    return np.array([not view.shelf.has(name) for name in names], bool)


def _check_filled(cache: CacheStage) -> None:
    if count := int(_lacking(cache).sum()):
        found = f"The cache in {cache._store.folder} lacks {count} of {len(cache)} samples after filling."
        if cache._store.max_size is None:
            raise WriteError(
                f"{found} It needs room, and every node must see it and the source files at the same paths, and have "
                "the same code and version of voxfeed."
            )
        warn(f"{found} If they fit in its max_size, check that every node sees the folder at this path.")
