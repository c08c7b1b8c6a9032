"""The order in time of images at one position, where no element numbers their time points."""

import collections
import itertools
from collections.abc import Sequence

from voxfeed.formats.dicom.choosing import Slice
from voxfeed.formats.dicom.headers import Clocks, Image, Numbers

_LATE, _EARLY, _DAY = 200000, 40000, 240000  # as HHMMSS


def in_order_of_time(places: list[list[Slice]]) -> list[list[Slice]]:
    """Slices that only time tells apart swap places, by the first clock that gives each of them a time of its own.

    If any such clock agrees with their numbering, that stands: a perfusion scan's trigger times, say, are only jitter.
    """
    runs = [run for place in places for run in _alike(place) if len(run) > 1]
    orders = []
    for clock in Clocks._fields:
        readings = [_readings(run, clock) for run in runs]
        if all(all(times) and len(set(times)) == len(times) for times in readings):
            if all(times == sorted(times) for times in readings):
                return places
            orders.append(readings)
    if not orders:
        return places
    successors: dict[int, Slice] = {}
    for run, times in zip(runs, orders[0], strict=True):
        successors |= dict(zip(map(id, run), [run[times.index(time)] for time in sorted(times)], strict=True))
    return [[successors.get(id(one), one) for one in place] for place in places]


def _alike(place: list[Slice]) -> list[list[Slice]]:
    runs = collections.defaultdict(list)
    for one in place:
        runs[one.frame.time, one.frame.echo, one.frame.contrast].append(one)
    return list(runs.values())


def _readings(run: list[Slice], clock: str) -> list[Numbers]:
    times = [getattr(one.frame.clocks, clock) for one in run]
    if clock == "acquisition" and all(times):
        (first_day, first), (last_day, last) = min(times), max(times)
        if first_day == last_day and first < _EARLY and last > _LATE:  # midnight passed, and no date shows it
            return [(day, time + _DAY * (time < _DAY / 2)) for day, time in times]
    return times


def without_dates(images: Sequence[Image]) -> list[Image]:
    """With each date replaced by its rank, since a date may identify a patient and must not be stored."""
    days = sorted({frame.clocks.acquisition[:1] for image in images for frame in image.frames} - {()})
    ranks = dict(zip(days, itertools.count()))

    def undated(clocks: Clocks) -> Clocks:
        moment = clocks.acquisition
        return clocks._replace(acquisition=moment and (ranks[moment[:1]], moment[1]))

    return [
        image._replace(frames=tuple([frame._replace(clocks=undated(frame.clocks)) for frame in image.frames]))
        for image in images
    ]
