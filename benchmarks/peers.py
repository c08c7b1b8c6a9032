"""The loaders that peers run under, set up for speed. A `batch_size` of None means that items are whole batches."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from benchmarks.workload import Batch

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def torch_loader(
    dataset: Any, batch_size: int | None, collate_fn: Callable[..., Any] | None = None, num_workers: int = CORES
) -> DataLoader:
    """A lasting worker for each core. torch itself limits each to one thread."""
    torch.set_num_threads(1)
    return DataLoader(
        dataset, batch_size, shuffle=True, num_workers=num_workers, persistent_workers=True, collate_fn=collate_fn
    )


def batch_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty batch. In a worker of torch's it lies in shared memory, as `default_collate`'s do, to spare a copy."""
    if get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape)


class SpdlLoader:
    """One SPDL pipeline, with a thread for each core, that reads ahead across epochs."""

    def __init__(self, dataset: Any, batch_size: int | None) -> None:
        from spdl.pipeline import PipelineBuilder

        def indices() -> Iterator[int]:
            rng = np.random.default_rng(0)
            while True:
                yield from rng.permutation(len(dataset)).tolist()

        torch.set_num_threads(1)
        builder: Any = PipelineBuilder()
        builder = builder.add_source(indices()).pipe(dataset.__getitem__, concurrency=CORES)
        if batch_size:
            builder = builder.aggregate(batch_size).pipe(default_collate)
        # The extra thread collates. By default SPDL drops samples that fail, and a broken peer would seem slow.
        self._pipeline = builder.add_sink(2).build(num_threads=CORES + 1, max_failures=0)
        self._pipeline.start()
        self._steps = len(dataset) // (batch_size or 1)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._steps):
            yield self._pipeline.get_item()

    def close(self) -> None:
        self._pipeline.stop()
