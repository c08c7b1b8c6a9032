"""Planning the samples of several batches at once, in one block for each group.

That costs a fraction of planning each, and tells the chunk cache what will be read next.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from voxfeed.batching.reads import PerPatch
from voxfeed.datasets.stage import SampleBlock
from voxfeed.io.chunks import ChunkCache
from voxfeed.kernels import rows
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.volume.plan.execute import Jobs
from voxfeed.volume.volume import Volume

_FEWEST_SAMPLES, _MOST_SAMPLES = 64, 2048
_SECONDS_A_RUN = 0.02  # at most, since a batch waits for it

Planned = tuple[list[dict | None], list[int]]  # for each place of a batch: its block's sample, and its patch in that


class Blocks:
    """`size` is how many samples to plan at once, and follows how long that takes."""

    def __init__(self, chunks: ChunkCache) -> None:
        self._chunks = chunks
        self.size = _FEWEST_SAMPLES
        self.reads_chunks = False

    def plan(
        self, batches: Sequence[BatchIndices], first: int, make: Callable[[int, list[int]], SampleBlock | None]
    ) -> list[Planned]:
        """Batches from the number `first` on. `make(group, indices)` gives None for samples that are made alone."""
        started, counts = time.thread_time(), [len(batch.indices) for batch in batches]
        indices = np.concatenate([batch.indices for batch in batches])
        groups = np.concatenate([batch.groups or () for batch in batches])
        if batches[0].repeats:  # a sample's later uses have other seeds
            groups[np.concatenate([batch.repeats or () for batch in batches]) > 0] = -1
        numbers = np.repeat(np.arange(first, first + len(batches)), counts)
        samples, patches = np.full(len(indices), None), np.zeros(len(indices), int)
        order = groups.argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            if (group := int(groups[places[0]])) >= 0 and (block := make(group, indices[places].tolist())):
                samples[places] = block.sample | {key: PerPatch(values) for key, values in block.own.items()}
                patches[places] = np.arange(len(places))
                for value in block.sample.values():
                    if isinstance(value, Volume) and any(s.grain not in (None, s.shape) for s in value._plan.sources()):
                        self._expect(value, numbers[places].tolist())
        affordable = int(len(indices) * _SECONDS_A_RUN / max(time.thread_time() - started, 1e-6))
        self.size = min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
        ends = np.cumsum(counts).tolist()
        parts = map(slice, [0, *ends], ends)
        return [(samples[part].tolist(), patches[part].tolist()) for part in parts]

    def _expect(self, volume: Volume, numbers: list[int]) -> None:
        jobs, uses = Jobs([volume._plan] * len(numbers), range(len(numbers))), defaultdict[int, set](set)
        for read in jobs.reads().tolist():
            source, number = jobs.sources[read[rows.STEP]], numbers[read[rows.PATCH]]
            if source.grain:
                window = tuple(map(slice, read[rows.START : rows.STOP], read[rows.STOP : rows.OUT]))
                uses[number].update(source.unit_keys(window))
        for number, keys in uses.items():
            self._chunks.expect(keys, number)
        self.reads_chunks = True
