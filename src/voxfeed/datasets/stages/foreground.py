"""Drawing a voxel of a mask uniformly, from a count for each cell rather than a map or a list of voxels.

A draw picks a cell by its count, then reads that one cell. Cells follow from the shape alone, so the same mask
gives the same draws in any format.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.datasets.runner import Runner
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape, Window, size_of, tiles, whole
from voxfeed.volume.plan.execute import fetch
from voxfeed.volume.plan.functions import NEARLY_WHOLE
from voxfeed.volume.plan.scanning import Scan
from voxfeed.volume.plan.workspace import Workspace
from voxfeed.volume.volume import Volume

_MOST_CELLS = 1 << 17
BLOCK_VOXELS = 1 << 18
_remembered = Memo(24 * MIB)


class Mask:
    """Reads which voxels of a volume have a label (None stands for any but 0) and lie `within` another."""

    def __init__(self, volume: Volume, within: Volume | None = None) -> None:
        self._volume, self._within = volume, within
        self._volumes = [volume] if within is None else [volume, within]
        self.is_planar = all(part._planar for part in self._volumes)
        self.size = max(part._plan.shape[1:] for part in self._volumes)
        keys = tuple(part._key for part in self._volumes)
        self.key = None if None in keys else keys

    def marked(self, window: Window, labels: Sequence[Any], work: Workspace) -> Iterator[np.ndarray]:
        """For each label, a (Z, Y, X) array that is True where any channel has it."""
        values = _fetch(self._volume, window, work)
        allowed = None if self._within is None else _has(_fetch(self._within, window, work), None)
        for label in labels:
            yield _has(values, label) if allowed is None else _has(values, label) & allowed

    def scan(
        self,
        labels: Sequence[Any],
        runner: Runner,
        visit: Callable[[Window, int, np.ndarray], None],
        window: Window | None = None,
        nbytes: int = 0,
    ) -> None:
        """Calls `visit(block, label number, marked)` over the mask, but for blank stretches in which none is marked.

        `window` limits it to a part. `nbytes` is what `visit` needs.
        """
        plan, description = self._volume._plan, f"Finding the foreground of {os.path.basename(self._volume._name)}"
        grain = plan.grain and plan.grain[1:]
        window = (slice(0, plan.shape[0]), *(window or whole(self.size)))
        blocks: Iterable[tuple[Window, bool]] = [(window, True)]
        if is_own := plan.shape[1:] == self.size:
            blocks = Scan(plan, BLOCK_VOXELS, description, channels_apart=True).tiles(window)
        largest = size_of(next(tiles(whole(size_of(window[1:])), BLOCK_VOXELS, grain)))
        with workspace_for([self], runner, largest, nbytes) as work:
            for (_, *space), is_blank in blocks:
                if is_blank and is_own:
                    values = _fetch(self._volume, tuple([slice(s.start, s.start + 1) for s in space]), work)
                    if not any(_has(values, label).any() for label in labels):
                        continue
                for block in tiles(tuple(space), BLOCK_VOXELS, grain):
                    for number, marked in enumerate(self.marked(block, labels, work)):
                        visit(block, number, marked)

    def contains(self, voxel: Sequence[int], work: Workspace) -> bool:
        voxel = [0, *voxel[1:]] if self.is_planar else voxel
        if not all(0 <= i < n for i, n in zip(voxel, self.size, strict=True)):
            return False
        return bool(next(self.marked(tuple([slice(i, i + 1) for i in voxel]), [None], work)).any())

    def slices_with_any(self, axis: int, runner: Runner) -> list[int]:
        key = self.key and (self.key, "slices", axis)
        if (positions := _remembered.get(key)) is None:
            found = np.zeros(self.size[axis], bool)

            def visit(block: Window, number: int, marked: np.ndarray) -> None:
                found[block[axis]] |= marked.any(axis=tuple({0, 1, 2} - {axis}))

            self.scan([None], runner, visit)
            positions = np.flatnonzero(found).tolist()
            _remembered.put(key, positions, 40 * len(positions))
        return positions


class MaskIndex:
    def __init__(self, mask: Mask, labels: Sequence[Any], runner: Runner) -> None:
        self.mask, self._labels = mask, tuple(labels)
        self.cell = _cell_for(mask.size)
        self._cells = tuple(-(-n // c) for n, c in zip(mask.size, self.cell, strict=True))
        key = mask.key and (mask.key, self._labels)
        # For each label: the cells that hold it, and the running sum of their counts.
        self._tables: list[tuple[np.ndarray, np.ndarray]] = _remembered.get(key) or self._count(runner)
        _remembered.put(key, self._tables, sum(cells.nbytes + running.nbytes for cells, running in self._tables))
        self.totals = [int(running[-1]) if len(running) else 0 for _, running in self._tables]

    def draw(self, label_number: int, rng: np.random.Generator, work: Workspace) -> list[int]:
        """The (z, y, x) of one voxel. The workspace has room for a cell."""
        cells, running = self._tables[label_number]
        rank = int(rng.integers(running[-1]))
        position = int(running.searchsorted(rank, side="right"))
        rank -= int(running[position - 1]) if position else 0
        corner = [i * n for i, n in zip(_unravelled(int(cells[position]), self._cells), self.cell, strict=True)]
        window = tuple([slice(a, min(a + n, end)) for a, n, end in zip(corner, self.cell, self.mask.size, strict=True)])
        (marked,) = self.mask.marked(window, [self._labels[label_number]], work)
        voxel = _unravelled(int(marked.ravel().nonzero()[0][rank]), marked.shape)
        return [a + i for a, i in zip(corner, voxel, strict=True)]

    def _count(self, runner: Runner) -> list[tuple[np.ndarray, np.ndarray]]:
        counts = np.zeros((len(self._labels), *self._cells), np.uint32)
        cell = np.array(self.cell)

        def visit(block: Window, number: int, marked: np.ndarray) -> None:
            origin = np.array([s.start for s in block])
            kernels.foreground.count_cells(np.ascontiguousarray(marked).view(np.uint8), origin, cell, counts[number])

        self.mask.scan(self._labels, runner, visit)
        flat = counts.reshape(len(counts), -1)
        return [(np.flatnonzero(row).astype(np.int32), np.cumsum(row[row > 0], dtype=np.int64)) for row in flat]


def workspace_for(masks: list[Mask], runner: Runner, size: Shape, nbytes: int) -> AbstractContextManager[Workspace]:
    """Room to mark windows of that size in any of the masks, and `nbytes` more."""
    volumes = list(dict.fromkeys(volume for mask in masks for volume in mask._volumes))
    bytes_a_voxel = 3 + sum(volume.shape[0] * (volume.dtype.itemsize + 1) for volume in volumes)
    reads = [(volume, (volume.shape[0], *size)) for volume in volumes]
    return runner.workspace(reads, math.prod(size) * bytes_a_voxel + nbytes)


def _unravelled(number: int, shape: Shape) -> Shape:
    return number // (shape[1] * shape[2]), number // shape[2] % shape[1], number % shape[2]


def _fetch(volume: Volume, window: Window, work: Workspace) -> np.ndarray:
    depth = slice(0, 1) if volume._planar else window[0]
    return fetch(volume._plan, (slice(0, volume.shape[0]), depth, *window[1:]), work)


def _has(values: np.ndarray, label: Any) -> np.ndarray:
    if label is not None:
        is_float = values.dtype.kind == "f" and label % 1 == 0
        matches = (values > label - NEARLY_WHOLE) & (values < label + NEARLY_WHOLE) if is_float else values == label
    elif values.dtype.kind == "f":
        matches = np.abs(values) > 0  # NaN is not foreground
    else:
        matches = values != 0
    return matches[0] if len(matches) == 1 else matches.any(axis=0)


def _cell_for(size: Shape) -> Shape:
    cell = [1, min(size[1], 64), min(size[2], 256)]
    while math.prod(-(-n // c) for n, c in zip(size, cell, strict=True)) > _MOST_CELLS:
        axis = min((a for a in range(3) if cell[a] < size[a]), key=cell.__getitem__)
        cell[axis] *= 2
    return tuple(cell)
