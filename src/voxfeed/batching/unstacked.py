"""A batch whose samples stay apart, for the user's own collate_fn. It is laid out as a `Layout` is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume


class Unstacked:
    shapes = None

    def __init__(self, samples: Sequence[Any]) -> None:
        self._samples = list(samples)
        self._volumes = [volumes_in(sample) for sample in samples]
        self.sizes = [volume.nbytes for volumes in self._volumes for volume in volumes]
        self.batch: list[Any] = []
        self._arrays: list[list[np.ndarray]] = []

    def bind(self, buffers: Sequence[np.ndarray]) -> "Unstacked":
        unused = iter(buffers)
        for sample, volumes in zip(self._samples, self._volumes, strict=True):
            arrays = {id(volume): next(unused).view(volume.dtype).reshape(volume.shape) for volume in volumes}
            self._arrays.append([arrays[id(volume)] for volume in volumes])
            self.batch.append(rendered(sample, lambda volume, arrays=arrays: arrays[id(volume)]))  # type: ignore[misc]
        return self

    def write(self, k: int, render: Callable[[Volume, np.ndarray], None]) -> None:
        for volume, array in zip(self._volumes[k], self._arrays[k], strict=True):
            render(volume, array)
