"""The Volumes of a batch, as jobs that a thread renders in one call."""

import bisect
import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voxfeed.io.chunks import ChunkCache
from voxfeed.volume.plan.execute import Jobs
from voxfeed.volume.plan.workspace import Workspace
from voxfeed.volume.volume import Volume


class PerPatch:
    """In a sample that stands for a block of patches: a plain field that has a value for each."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


def of_patches(values: Iterable[Any], patches: Iterable[int]) -> list[Any]:
    return [v.values[patch] if type(v) is PerPatch else v for v, patch in zip(values, patches, strict=False)]


class Reads:
    """They are added array by array, before the batch has memory, so that their scratch can be reserved with it."""

    def __init__(self, patches: Sequence[int] | None) -> None:
        """`patches` says for each sample which of its block's it is."""
        self._patches = patches
        self.volumes: list[Volume] = []
        self._samples: list[int] = []  # of each volume
        self._arrays: list[tuple[slice, np.dtype, np.ndarray]] = []

    def add(self, volumes: Sequence[Volume], samples: Sequence[int], rows: Sequence[int], dtype: np.dtype) -> None:
        """Those volumes, of those samples, go to those rows of the next array."""
        self._arrays.append((slice(len(self.volumes), len(self.volumes) + len(volumes)), dtype, np.array(rows, int)))
        self.volumes += volumes
        self._samples += samples

    def close(self) -> None:
        patches = [self._patches[sample] for sample in self._samples] if self._patches else 0
        self._order: range | list[int] = range(len(self._samples))  # of the jobs, by sample
        if (ascending := sorted(self._samples)) != self._samples:
            self._order = sorted(self._order, key=self._samples.__getitem__)
        self._ascending = ascending
        self.jobs = Jobs([volume._plan for volume in self.volumes], patches)
        for which, dtype, _ in self._arrays:
            self.jobs.expect(which, dtype)

    def scratch(self, tile_bytes: int, chunks: ChunkCache) -> int:
        return self.jobs.scratch(tile_bytes, chunks) if self.volumes else 0

    def aimed(self, arrays: Sequence[np.ndarray]) -> "Reads":
        """A copy that writes to those arrays, and keeps them alive."""
        aimed = copy.copy(self)
        jobs = aimed.jobs = self.jobs.unaimed()
        for (which, _, rows), array in zip(self._arrays, arrays, strict=True):
            if len(rows):
                jobs.aim(which, array if array.ndim == 5 else array[:, :, None], rows)
        return aimed

    def render(self, share: range, work: Workspace) -> dict[int, BaseException]:
        """Renders those samples, one after another. Returns the first error of each that failed."""
        if not self.volumes:
            return {}
        first, stop = (bisect.bisect_left(self._ascending, end) for end in (share.start, share.stop))
        failures = self.jobs.run(work, self._order[first:stop])
        return {self._samples[number]: failures[number] for number in reversed(failures)}
