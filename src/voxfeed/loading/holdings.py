"""What the samples in the making hold, in forms that can be counted and spilled."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from voxfeed.datasets.runner import array_behind
from voxfeed.formats.array import ArrayReader, is_tensor
from voxfeed.formats.chunks import Chunk, ChunkCache
from voxfeed.formats.reader import Header, Reader
from voxfeed.loading.hosting import USE
from voxfeed.loading.scheduler import Scheduler
from voxfeed.util.windows import Shape, Window, whole
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.volume import Volume


class HeldReader(Reader):
    """A volume that exists only in the chunk cache, in memory or spilled."""

    def __init__(self, name: str, chunks: ChunkCache, chunk: Chunk, dtype: np.dtype) -> None:
        self.name, self.header = name, Header(chunk.shape, dtype)
        self._chunks, self._chunk = chunks, chunk

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._chunks.read(self._chunk, window, out)


class Holdings:
    """What one group, or one lone sample, holds until its last batch is rendered."""

    def __init__(self) -> None:
        self.shared: dict[Hashable, list[tuple[Any, BaseException | None]]] = {}
        self.chunks: list[Chunk] = []
        self.loose_bytes = 0  # of arrays that are not volumes, and so cannot be spilled

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in set(self.chunks)) + self.loose_bytes

    def release(self, scheduler: Scheduler) -> None:
        self.shared.clear()
        while self.chunks:
            scheduler.chunks.let_go(self.chunks.pop())
        if self.loose_bytes:
            with scheduler.lock:
                scheduler.budget.give_back(self.loose_bytes, USE)
                self.loose_bytes = 0
                scheduler.announce()


@dataclass(frozen=True)
class Parked:
    """A plain array or tensor that waits in the chunk cache."""

    chunk: Chunk
    shape: Shape
    dtype: np.dtype
    is_tensor: bool

    def read(self, chunks: ChunkCache) -> Any:
        array = np.empty(self.shape, self.dtype)
        chunks.read(self.chunk, whole(self.chunk.shape), array.reshape(self.chunk.shape))
        return torch.from_numpy(array) if self.is_tensor else array


def plain_array(value: Any) -> np.ndarray | None:
    """The value's memory, if its numbers are all there is to it."""
    if type(value) is torch.Tensor and not vars(value):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # on a device, in a graph, sparse, or of a dtype that NumPy lacks
            return None
    return value if type(value) is np.ndarray and value.dtype.kind in "biufc" else None


def voxel_arrays(sample: Any) -> dict[int, np.ndarray]:
    """The (C, Z, Y, X) voxels of each volume that is just an array, by the volume's id."""
    arrays = {}
    for volume in volumes_in(sample):
        if reader := array_behind(volume):
            stored = reader.as_stored()
            arrays[id(volume)] = volume._with_z(volume.read()) if stored is None else stored
    return arrays


def loose_bytes(value: Any) -> int:
    if isinstance(value, Volume):
        arrays = [source for source in value._node.sources() if isinstance(source.reader, ArrayReader)]
        return sum(math.prod(source.shape) * source.dtype.itemsize for source in arrays)
    if isinstance(value, bytes | bytearray):
        return len(value)
    return value.nbytes if isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_sparse) else 0
