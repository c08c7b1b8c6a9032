"""A pass over a plan, tile by tile. Over a sparse store it costs what is stored."""

import math
from collections.abc import Iterator

import numpy as np

from voxfeed.formats.reader import SparseReader
from voxfeed.kernels import rows
from voxfeed.util.progress import with_progress
from voxfeed.util.windows import Window, size_of, tiles
from voxfeed.volume.plan.execute import Jobs
from voxfeed.volume.plan.steps import Plan, Step

_DENSE_SHARE = 0.25  # of the units: where more are stored, telling which saves little
Stored = dict[int, np.ndarray]  # by step: the starts and stops of a source's stored units


class Scan:
    """`channels_apart` is for a caller that takes all channels of a tile at once, and counts its voxels in one."""

    def __init__(self, plan: Plan, most: int, description: str, patch: int = 0, channels_apart: bool = False) -> None:
        self._plan, self._most, self._description, self._patch = plan, most, description, patch
        self._first_axis = int(channels_apart)
        self._stored = _stored_units(plan) if math.prod(plan.shape) > 8 * most else None

    def tiles(self, window: Window) -> Iterator[tuple[Window, bool]]:
        """Each with whether it is blank: of any size, but with one value in each channel. Others have `most` voxels."""
        found = self._dense(window) if self._stored is None else self._halves(window, self._stored)
        return with_progress(found, math.prod(size_of(window)), self._description, lambda t: math.prod(size_of(t[0])))

    def _dense(self, window: Window) -> Iterator[tuple[Window, bool]]:
        first, grain = self._first_axis, self._plan.grain
        return (
            ((*window[:first], *tile), False) for tile in tiles(window[first:], self._most, grain and grain[first:])
        )

    def _halves(self, window: Window, stored: Stored) -> Iterator[tuple[Window, bool]]:
        touched = {number: np.zeros(len(units), bool) for number, units in stored.items()}
        for read in Jobs([self._plan], self._patch, [window]).reads():
            units, starts, stops = stored[read[rows.STEP]], read[rows.START : rows.STOP], read[rows.STOP : rows.OUT]
            touched[read[rows.STEP]] |= ((units[:, :4] < stops) & (units[:, 4:] > starts)).all(axis=1)
        stored = {number: units[touched[number]] for number, units in stored.items()}
        if not any(map(len, stored.values())):
            yield window, True
            return
        grain = self._plan.grain or (1, 1, 1, 1)
        counts = [(s.stop - 1) // n - s.start // n + 1 for s, n in zip(window, grain, strict=True)]
        axis = max(range(1, 4), key=counts.__getitem__)
        if counts[axis] == 1 or math.prod(size_of(window)[self._first_axis :]) <= self._most:
            yield from self._dense(window)
            return
        middle = (window[axis].start // grain[axis] + counts[axis] // 2) * grain[axis]
        for half in slice(window[axis].start, middle), slice(middle, window[axis].stop):
            yield from self._halves((*window[:axis], half, *window[axis + 1 :]), stored)


def _keeps_blanks(step: Step) -> bool:
    """Whether a window of one value is still of one value after the step."""
    if step.kind == rows.WARP_STEP:
        return step.flags & (rows.RESIZE | rows.VIEW) == rows.RESIZE
    if step.kind == rows.GAIN_STEP:
        return step.detail[1] == 1
    if step.kind in (rows.EDIT_STEP, rows.FILTER_STEP):
        return step.function.is_pointwise if step.function else step.detail[0] == rows.INTERVALS
    return not step.flags & rows.PADS


def _stored_units(plan: Plan) -> Stored | None:
    if not all(map(_keeps_blanks, plan.steps)):
        return None
    stored = {}
    for number, step in enumerate(plan.steps):
        if source := step.source:
            windows = source.reader.stored_windows() if isinstance(source.reader, SparseReader) else None
            if windows is None or len(windows) * math.prod(source.grain or ()) > _DENSE_SHARE * math.prod(source.shape):
                return None
            stored[number] = np.array([[s.start for s in w] + [s.stop for s in w] for w in windows]).reshape(-1, 8)
    return stored
