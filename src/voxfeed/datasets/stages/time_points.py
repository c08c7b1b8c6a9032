"""One sample for each time point of a time-lapse."""

import numbers
from collections.abc import Sequence
from typing import Any

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.datasets.stages.expanding import ExpandingStage, field_of, volumes_of
from voxfeed.datasets.stages.foreground import Mask
from voxfeed.errors import UsageError
from voxfeed.formats.channel_meta import pick_channels, time_points
from voxfeed.util.tags import Tag
from voxfeed.volume.plan.steps import picked
from voxfeed.volume.volume import Volume


def at_times(volume: Volume, times: Sequence[int]) -> Volume:
    """It is a step and no new reader, so time points share what is decoded, and earlier steps still hold."""
    channels, meta = pick_channels(volume._name, volume.shape[0], volume._meta, t=times)
    return volume._changed(picked(volume._plan, channels), ("picked", *channels))._but(meta=meta)


class TimePointStage(ExpandingStage):
    _tag = Tag("TimePointStage")

    def __init__(self, parent: Stage, context: int, foreground: Any) -> None:
        if not isinstance(context, numbers.Integral) or context < 0:
            raise UsageError(f"slices: context={context!r} must be an int from 0 up.")
        self.parents = (parent,)
        self._context: int = int(context)
        self._foreground: Any = foreground

    def __repr__(self) -> str:
        return f"slices('t', context={self._context}, foreground={self._foreground!r})"

    def _timed(self, sample: Any) -> tuple[list[Any], int]:
        """The fields that change with time, and their count of time points. The others go with each."""
        volumes = volumes_of(sample, self)
        counts = {key: n for key, value in volumes.items() if (n := time_points(value.shape[0], value._meta))}
        count = max(counts.values(), default=1)
        if len(set(counts.values()) - {1}) > 1:
            names = ", ".join(f"{volumes[key]._name} has {n}" for key, n in counts.items())
            raise UsageError(f"{self!r}: the fields differ in their time points: {names}. Pick the same ones with t=.")
        timed = [key for key, n in counts.items() if n == count]
        for key, volume in volumes.items():
            if key not in counts and (axes := _axes_if_time(volume, [volumes[other] for other in timed], count)):
                raise UsageError(
                    f"{self!r}: nothing says whether {volume._name}, of shape {volume.shape}, has a time axis. Name "
                    f'its axes, as in axes={{{key!r}: "{axes}"}}, or with C in place of T if it has none.'
                )
        return timed, count

    def _times(self, sample: Any, runner: Runner) -> Sequence[int]:
        timed, count = self._timed(sample)
        if self._foreground is None:
            return range(count)
        if (mask := field_of(sample, self._foreground, "foreground", Volume)) is None:
            return []
        if count > 1 and self._foreground not in timed:
            raise UsageError(f"{self!r}: foreground={self._foreground!r} has no time axis to tell time points apart.")
        return [t for t in range(count) if Mask(at_times(mask, [t]) if count > 1 else mask).slices_with_any(0, runner)]

    def _counts(self) -> list[int]:
        return self._survey(lambda sample, runner: len(self._times(sample, runner)))

    def _open(self, sample: Any, item: int, runner: Runner) -> Any:
        times = self._times(sample, runner)
        if len(times) != self._count(item):
            raise UsageError(f"{self!r}: the time points of item {item} change at random. Put such steps after it.")
        return sample, times, *self._timed(sample)

    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        sample, times, timed, count = opened
        time = times[number]
        around = [min(max(time + step, 0), count - 1) for step in range(-self._context, self._context + 1)]
        if count == 1:  # a still among time-lapses must have as many channels as their samples
            timed = [key for key, value in sample.items() if isinstance(value, Volume)]
        cut = {key: at_times(sample[key], [time] if sample[key]._label_map else around) for key in timed}
        return {**sample, **cut, "slice": time, "time_point": time}

    def parameters(self) -> Any:
        return {"_context": self._context, "_foreground": self._foreground}


def _axes_if_time(volume: Volume, timed: list[Volume], count: int) -> str | None:
    """Its axes, if one that has no name may be time. Passed whole, it would give each time point the labels of all."""
    if volume.shape[0] > 1 and "sizes" not in volume._meta and (count == 1 or volume.shape[0] % count == 0):
        return "TYX" if volume._planar else "TZYX"
    is_stack = count > 1 and not volume._planar and volume.shape[1] == count
    return "TYX" if is_stack and all(other._planar for other in timed) else None
