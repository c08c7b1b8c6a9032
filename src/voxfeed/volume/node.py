"""A plan is a chain of nodes, each of which fills a window by asking the nodes before it for the windows it needs."""

import abc
import math
from collections.abc import Hashable, Sequence

import numpy as np

from voxfeed.errors import Cancelled
from voxfeed.formats.chunks import unit_bytes
from voxfeed.formats.reader import Reader, SparseReader, naming_errors
from voxfeed.io.raw import RAW_SCRATCH
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape, Window, cells, overlap, relative, size_of, tiles, whole
from voxfeed.volume.workspace import Workspace

FLOAT32 = np.dtype(np.float32)


class Node(abc.ABC):
    """Immutable. Every node has four axes, (C, Z, Y, X); a 2D image has one slice.

    shape: the frame that the user sees.
    extent: the (Z, Y, X) window that can be filled. It reaches past the frame for a patch, which is a view.
    grain: the block in which the data beneath is decoded, so that passes over it can finish one at a time.
    """

    inputs: tuple["Node", ...] = ()
    shape: Shape
    dtype: np.dtype
    extent: Window
    grain: Shape | None = None

    @abc.abstractmethod
    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        """Writes a window that is not empty. `out` may have any strides, and is of this dtype or float32."""

    @abc.abstractmethod
    def scratch(self, size: Shape, tile_bytes: int) -> int:
        """The most that filling a window of this size allocates, decoding aside."""

    def fetch(self, window: Window, work: Workspace) -> np.ndarray:
        """A window in a new array, of any strides."""
        out = np.empty(size_of(window), self.dtype)
        self.fill(window, out, work)
        return out

    def measure(self, work: Workspace) -> None:
        """Computes now the statistics that a fill would need."""
        for node in self.inputs:
            node.measure(work)

    @property
    def is_measured(self) -> bool:
        return all(node.is_measured for node in self.inputs)

    def sources(self) -> list["Source"]:
        return [source for node in self.inputs for source in node.sources()]

    @property
    def is_remote(self) -> bool:
        return any(node.is_remote for node in self.inputs)

    @property
    def is_view(self) -> bool:
        return size_of(self.extent) != self.shape[1:]

    def _follow(self, node: "Node", dtype: np.dtype = FLOAT32) -> None:
        """Takes the geometry of its one input."""
        self.inputs, self.shape, self.extent, self.grain = (node,), node.shape, node.extent, node.grain
        self.dtype = dtype


def staging_bytes(tile_bytes: int) -> int:
    """The size of a buffer that is written and at once read again, which should stay in the processor's cache."""
    return min(tile_bytes, 2 * MIB)


class Source(Node):
    """The voxels of a Reader. `key` is equal for sources that have equal voxels."""

    def __init__(self, reader: Reader, key: Hashable) -> None:
        self.reader, self.key = reader, key
        header = reader.header
        self.shape, self.dtype, self.extent = tuple(header.shape), header.dtype, whole(header.shape[1:])
        self.grain = tuple(map(min, header.unit, header.shape)) if header.unit else None

    def sources(self) -> list["Source"]:
        return [self]

    def unit_key(self, unit: Window) -> Hashable:
        return (self.key, *[s.start for s in unit])

    @property
    def decode_bytes(self) -> int:
        return unit_bytes(self.reader) + self.reader.header.scratch if self.grain else 0

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        staged = min(math.prod(size) * self.dtype.itemsize, self._staging_bytes(tile_bytes))
        if self.grain:
            return staged
        return staged + max(self.reader.header.scratch, RAW_SCRATCH if self.reader.files else 0)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        if work.chunks.is_closed:  # so that a pass over a huge volume does not outlive its loader
            raise Cancelled
        if out.dtype == self.dtype and self.grain:
            self._fill_from_units(window, self.grain, out, work)
        elif out.dtype == self.dtype and out.flags.c_contiguous:
            with naming_errors(self.reader.name):
                self.reader.fill(window, out)
        else:
            for tile in tiles(window, self._staging_bytes(work.tile_bytes) // self.dtype.itemsize, self.grain):
                out[relative(tile, window)] = self.fetch(tile, work)

    def _fill_from_units(self, window: Window, grain: Shape, out: np.ndarray, work: Workspace) -> None:
        sparse = self.reader if isinstance(self.reader, SparseReader) else None
        for number, part in enumerate(cells(window, grain)):
            unit, target = self._unit_of(part, grain), out[relative(part, window)]
            key = self.unit_key(unit)
            if sparse and work.chunks.lacks(key) and (value := sparse.blank_value(part)) is not None:
                if number == 0 and sparse.blank_value(window) is not None:  # one fill is quicker than many
                    out[...] = value
                    return
                target[...] = value
            else:
                work.read_unit(key, self.reader, unit, part, target)

    def _unit_of(self, part: Window, grain: Shape) -> Window:
        starts = [s.start - s.start % n for s, n in zip(part, grain, strict=True)]
        return tuple([slice(a, min(a + n, b)) for a, n, b in zip(starts, grain, self.shape, strict=True)])

    _staging_bytes = staticmethod(staging_bytes)


class Concat(Node):
    """Nodes of one size, joined along C."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.inputs = tuple(inputs)
        self.shape = (sum(node.shape[0] for node in inputs), *inputs[0].shape[1:])
        self.dtype = np.result_type(*[node.dtype for node in inputs])
        self.extent, self.grain = inputs[0].extent, inputs[0].grain
        for node in inputs[1:]:
            self.extent = overlap(self.extent, node.extent) or self.extent

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        alike = all(node.dtype == self.dtype for node in self.inputs)
        cast = 0 if alike else min(math.prod(size) * self.dtype.itemsize, staging_bytes(tile_bytes))
        return cast + max(node.scratch((min(size[0], node.shape[0]), *size[1:]), tile_bytes) for node in self.inputs)

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        first = 0
        for node in self.inputs:
            start, stop = max(window[0].start, first), min(window[0].stop, first + node.shape[0])
            if start < stop:
                target = out[start - window[0].start : stop - window[0].start]
                fill_as(node, (slice(start - first, stop - first), *window[1:]), target, work)
            first += node.shape[0]


def fill_as(node: Node, window: Window, out: np.ndarray, work: Workspace) -> None:
    """As `Node.fill`, into an array of any dtype."""
    if out.dtype == node.dtype or out.dtype == FLOAT32:
        node.fill(window, out, work)
        return
    for tile in tiles(window, staging_bytes(work.tile_bytes) // node.dtype.itemsize, node.grain):
        out[relative(tile, window)] = node.fetch(tile, work)
