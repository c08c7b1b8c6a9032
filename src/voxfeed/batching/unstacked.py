"""A batch whose samples stay apart, for the user's own collate_fn. It is laid out as a `Layout` is."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed.batching.reads import Reads, of_patches
from voxfeed.volume.samples import rendered, volumes_in


class Unstacked:
    shapes = None

    def __init__(self, samples: Sequence[Any], patches: Sequence[int]) -> None:
        self._samples = [
            dict(zip(sample, of_patches(sample.values(), itertools.repeat(patch)), strict=True))
            if type(sample) is dict
            else sample
            for sample, patch in zip(samples, patches, strict=True)
        ]
        self._volumes = [volumes_in(sample) for sample in samples]
        self.sizes = [volume.nbytes for volumes in self._volumes for volume in volumes]
        self.batch: list[Any] = []
        self.reads = Reads(patches)
        for k, volumes in enumerate(self._volumes):
            for volume in volumes:
                self.reads.add([volume], [k], [0], volume.dtype)
        self.reads.close()

    def bind(self, buffers: Sequence[np.ndarray]) -> "Unstacked":
        arrays = [buffer.view(v.dtype).reshape(v.shape) for buffer, v in zip(buffers, self.reads.volumes, strict=True)]
        self.write = self.reads.aimed([array[None] for array in arrays]).render
        unused = iter(arrays)
        for sample, volumes in zip(self._samples, self._volumes, strict=True):
            own = {id(volume): next(unused) for volume in volumes}
            self.batch.append(rendered(sample, lambda volume, own=own: own[id(volume)]))  # type: ignore[misc]
        return self
