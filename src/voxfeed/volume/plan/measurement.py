"""A statistic of what reaches a step, computed when first needed and then remembered."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.io.chunks import ChunkCache
from voxfeed.kernels import rows
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window, size_of, tiles, whole
from voxfeed.volume.plan.execute import fetch, fill, working_bytes
from voxfeed.volume.plan.scanning import Scan
from voxfeed.volume.plan.statistics import MeanAndDeviation, Percentiles, Statistic
from voxfeed.volume.plan.steps import FLOAT32, Plan, Step, gain_terms
from voxfeed.volume.plan.workspace import Workspace

# Fixed, so that sums are rounded alike under any budget.
_BLOCK_VOXELS = 1 << 18
_remembered = Memo(8 * MIB)


class Scope(NamedTuple):
    """Which voxels count together."""

    per_channel: bool = True
    per_slice: bool = False
    nonzero: bool = False


class Measurement:
    def __init__(
        self, statistic: Statistic, scope: Scope, volume_key: Hashable | None, derive: Callable[..., np.ndarray]
    ) -> None:
        """`volume_key` identifies the voxels, or is None where they will not be seen again.

        `derive(given, *values)` makes the step's parameters from the numbers that the patch was given, (C, 1), and
        from the statistic's values, each of shape (C, Z or 1).
        """
        self.statistic, self.scope, self._derive = statistic, scope, derive
        self._key = None if volume_key is None else (volume_key, statistic, scope)
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork can copy a lock that is held

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    def is_known(self, step: Step) -> bool:
        """For every patch for which the step acts."""
        if (
            not step.numbers[0, rows.KNOWN]
            and self._key is not None
            and (values := _remembered.get(self._key)) is not None
        ):
            for numbers in step.numbers:
                self._write(step, numbers, values)
        return bool((step.numbers[:, rows.KNOWN] >= step.numbers[:, rows.ACTS]).all())

    def scratch(self, plan: Plan, tile_bytes: int, chunks: ChunkCache) -> int:
        largest = size_of(next(tiles(whole(plan.shape), _BLOCK_VOXELS, plan.grain)))
        block_bytes = min(math.prod(plan.shape), _BLOCK_VOXELS) * (_block_dtype(plan).itemsize + 1)
        return block_bytes + self.statistic.scratch + working_bytes(plan, largest, tile_bytes, chunks)

    def settle(self, step: Step, plan: Plan, patch: int, work: Workspace, rendered: np.ndarray | None = None) -> None:
        """Fills in a patch's parameters. `plan` is the step's input, and `rendered` all of it, if that is at hand."""
        is_shared = len(step.numbers) == 1
        numbers = step.numbers[0 if is_shared else patch]
        with self._locks.setdefault(os.getpid(), threading.Lock()) if is_shared else contextlib.nullcontext():
            if not numbers[rows.KNOWN]:
                if (values := _remembered.get(self._key)) is None:
                    values = self._compute(plan, patch, work, rendered)
                    _remembered.put(self._key, values, values.nbytes)
                self._write(step, numbers, values)

    def _write(self, step: Step, numbers: np.ndarray, values: np.ndarray) -> None:
        values = np.broadcast_to(values, (step.shape[0], *values.shape[1:]))
        given = numbers[-step.shape[0] :, None]
        numbers[rows.PARAMETERS : -len(given)] = self._derive(given, *values.transpose(2, 0, 1)).ravel()
        numbers[rows.KNOWN] = 1

    def _compute(self, plan: Plan, patch: int, work: Workspace, rendered: np.ndarray | None) -> np.ndarray:
        """The statistic of each group: shape (C or 1, Z or 1, N)."""
        scope = self.scope
        if self.statistic == Percentiles(0, 100) and plan.dtype.kind in "iu" and not scope.nonzero and rendered is None:
            return self._integer_extremes(plan, patch, work)
        buffer = np.empty(min(math.prod(plan.shape), _BLOCK_VOXELS), _block_dtype(plan))
        scan = Scan(plan, _BLOCK_VOXELS, _measuring(plan), patch)

        def block(tile: Window) -> np.ndarray:
            if rendered is not None and rendered[tile].flags.c_contiguous and not scope.nonzero:
                return rendered[tile].reshape(-1)
            flat = buffer[: math.prod(size_of(tile))]
            if rendered is None:
                fill(plan, tile, flat.reshape(size_of(tile)), work, patch)
            else:
                flat.reshape(size_of(tile))[...] = rendered[tile]
            if scope.nonzero:
                flat[flat == 0] = np.nan
            return flat

        def blocks(group: Window) -> Iterator[np.ndarray]:
            for tile, is_blank in scan.tiles(group):
                if not is_blank:
                    yield block(tile)
                    continue
                for c in range(tile[0].start, tile[0].stop):
                    value = block((slice(c, c + 1), *[slice(s.start, s.start + 1) for s in tile[1:]]))
                    yield np.broadcast_to(value, math.prod(size_of(tile[1:])))

        def passes(group: Window) -> Callable[[], Iterator[np.ndarray]]:
            if math.prod(size_of(group)) <= _BLOCK_VOXELS:
                return functools.partial(iter, [block(group)])
            return functools.partial(blocks, group)

        every = whole(plan.shape)
        channels = [slice(c, c + 1) for c in range(plan.shape[0])] if scope.per_channel else [every[0]]
        slices = [slice(z, z + 1) for z in range(plan.shape[1])] if scope.per_slice else [every[1]]
        return np.array([[self.statistic(passes((c, z, *every[2:]))) for z in slices] for c in channels], np.float64)

    def _integer_extremes(self, plan: Plan, patch: int, work: Workspace) -> np.ndarray:
        """Needs no cast and no order, so it takes several slices at a time, in no more bytes than a block."""
        low, high = np.full(plan.shape[:2], np.inf), np.full(plan.shape[:2], -np.inf)
        most = _BLOCK_VOXELS * _block_dtype(plan).itemsize // plan.dtype.itemsize
        for tile, is_blank in Scan(plan, most, _measuring(plan), patch).tiles(whole(plan.shape)):
            read = (tile[0], *[slice(s.start, s.start + 1) for s in tile[1:]]) if is_blank else tile
            values, planes = fetch(plan, read, work, patch), tile[:2]
            low[planes] = np.minimum(low[planes], values.min(axis=(2, 3)))
            high[planes] = np.maximum(high[planes], values.max(axis=(2, 3)))
        merged = tuple(axis for axis, apart in enumerate(self.scope[:2]) if not apart)
        return np.stack([low.min(axis=merged, keepdims=True), high.max(axis=merged, keepdims=True)], axis=-1)


class Restoring(Measurement):
    """Gives each channel the mean and deviation that it had before the step before, which has measured them.

    That step's parameters begin with four for each channel, of which these are the first two.
    """

    def __init__(self) -> None:
        super().__init__(MeanAndDeviation(), Scope(), None, _restoring_terms)

    def _compute(self, plan: Plan, patch: int, work: Workspace, rendered: np.ndarray | None) -> np.ndarray:
        now, numbers = super()._compute(plan, patch, work, rendered), plan.steps[-1].numbers
        before = numbers[patch if len(numbers) > 1 else 0, rows.PARAMETERS :][: 4 * len(now)].reshape(-1, 1, 4)
        return np.concatenate([now, before[..., :2]], axis=-1)


def _restoring_terms(_: Any, mean: Any, deviation: Any, former_mean: Any, former_deviation: Any) -> np.ndarray:
    scale = np.divide(former_deviation, deviation, out=np.ones_like(mean), where=deviation > 0)
    return gain_terms(scale, np.nan_to_num(former_mean - mean * scale))


def _measuring(plan: Plan) -> str:
    return f"Measuring {os.path.basename(plan.sources()[0].reader.name)}"


def _block_dtype(plan: Plan) -> np.dtype:
    return FLOAT32 if np.can_cast(plan.dtype, FLOAT32) else np.dtype(np.float64)


def is_measured(plan: Plan) -> bool:
    return all(step.measurement.is_known(step) for step in plan.steps if step.measurement)


def measure(plan: Plan, work: Workspace) -> None:
    """Computes now the statistics that reading one sample would need."""
    for number, step in enumerate(plan.steps):
        if step.measurement and not step.measurement.is_known(step):
            step.measurement.settle(step, Plan(plan.steps[number + 1 - step.length : number]), 0, work)
