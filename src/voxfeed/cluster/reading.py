"""A Dataset as a source for Ray Data."""

import functools
import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import ray
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.datasource import Datasource, ReadTask

from voxfeed.cluster.pieces import group_bounds, made, pieces
from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.progress import for_each
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.formats.array import as_numpy, is_tensor
from voxfeed.memory.sizes import MIB
from voxfeed.util.tree import leaves, replaced
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.samples import rendered

_BLOCK_BYTES = 32 * MIB
_TASK_BYTES = 512 * MIB
_SURVEY_SECONDS = 5.0
_MOST_SURVEYED = 10_000


def to_ray(dataset: Dataset, *, seed: int = 0, epoch: int = 0) -> "ray.data.Dataset":
    """A Ray Data dataset with the rows `dataset.sample(i, seed, epoch)`."""
    if not len(dataset):
        return ray.data.from_items([])
    return ray.data.read_datasource(
        VoxfeedDatasource(dataset._stage, SeedKey(operator.index(seed), operator.index(epoch)))
    )


class VoxfeedDatasource(Datasource):
    def __init__(self, stage: Stage, draw: SeedKey) -> None:
        super().__init__()
        bounds = group_bounds(stage)
        sample_bytes = _surveyed(stage, bounds, draw)
        if not stage.follows_user_code():  # which would run again for each part
            bounds, sample_bytes = _large_groups_split(bounds, sample_bytes)
        self._bounds, self._bytes = bounds, sample_bytes * np.diff(bounds)
        self._stage, self._draw = ray.put(stage), draw  # once, and not with each task

    def estimate_inmemory_data_size(self) -> int:
        return int(self._bytes.sum())

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None) -> Any:
        tasks = []
        for piece in pieces(self._bytes, parallelism):
            bounds = self._bounds[piece.start : piece.stop + 1]
            rows, nbytes = int(bounds[-1] - bounds[0]), int(self._bytes[piece].sum())
            metadata = BlockMetadata(num_rows=rows, size_bytes=nbytes, input_files=None, exec_stats=None)
            read = functools.partial(_blocks, self._stage, bounds, self._draw)
            tasks.append(ReadTask(read, metadata, per_task_row_limit=per_task_row_limit))
        return tasks


def _surveyed(stage: Stage, bounds: np.ndarray, draw: SeedKey) -> np.ndarray:
    """The bytes of a sample of each group, from headers. Groups that there is no time for get the others' mean."""
    count, deadline = len(bounds) - 1, time.monotonic() + _SURVEY_SECONDS
    must_compute = stage.follows_user_code() or any(isinstance(each, CacheStage) for each in stage.walk())
    chosen = np.random.default_rng(0).choice(count, 1 if must_compute else min(count, _MOST_SURVEYED), replace=False)
    sizes = np.full(count, np.nan)

    def look(number: int) -> None:
        if not number or time.monotonic() < deadline:
            sizes[chosen[number]] = _nbytes(stage.make(int(bounds[chosen[number]]), draw, Runner()))

    for_each(look, len(chosen), "Reading headers")
    return np.nan_to_num(sizes, nan=float(np.nanmean(sizes)))


def _large_groups_split(bounds: np.ndarray, sample_bytes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """So that one huge volume keeps a whole cluster busy."""
    steps = np.maximum(1, _TASK_BYTES // sample_bytes).astype(np.int64)
    large = np.flatnonzero(np.diff(bounds) > steps)
    finer = np.unique(np.concatenate([bounds, *(np.arange(bounds[g], bounds[g + 1], steps[g]) for g in large)]))
    return finer, sample_bytes[bounds.searchsorted(finer[:-1], side="right") - 1]


def _nbytes(sample: Any) -> int:
    total = 0
    for value in leaves(sample):
        if isinstance(value, Annotations):
            total += _nbytes(value.fields(""))
        else:
            total += len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)
    return max(1, total)


def _blocks(stage_reference: Any, bounds: np.ndarray, draw: SeedKey) -> Iterator[Any]:
    rows, nbytes = [], 0
    for index, sample in enumerate(made(ray.get(stage_reference), bounds, draw), int(bounds[0])):
        rows.append(_row(rendered(sample)))
        nbytes += _nbytes(rows[-1])
        if nbytes >= _BLOCK_BYTES or index == bounds[-1] - 1:
            names = dict.fromkeys(name for row in rows for name in row)
            yield BlockAccessor.batch_to_block({name: [row.get(name) for row in rows] for name in names})
            rows, nbytes = [], 0


def _row(sample: Any) -> dict[str, Any]:
    """Ray's rows are dicts with text keys, so a tuple's values become "item_0", "item_1" and so on."""
    sample = replaced(sample, lambda value: as_numpy(value) if is_tensor(value) else value)
    if isinstance(sample, tuple | list):
        return {f"item_{position}": value for position, value in enumerate(sample)}
    return {str(name): value for name, value in sample.items()} if isinstance(sample, Mapping) else {"item": sample}
