"""A Reader of some of another's channels, which asks it for no others."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxfeed.formats.array import ArrayReader
from voxfeed.formats.channel_meta import Picked, pick_channels
from voxfeed.formats.planes import PlanesReader
from voxfeed.formats.reader import GridReader, Header, Reader, SparseReader
from voxfeed.io.raw import RawLayout
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, size_of


def with_picks(reader: Reader, c: Any, t: Any) -> Reader:
    """The same reader if that is all of it, in order."""
    count = reader.header.shape[0]
    picked = pick_channels(reader.name, count, reader.header.meta, c, t)
    if picked.numbers == list(range(count)):
        return reader
    if isinstance(reader, PlanesReader):
        depth = reader.header.shape[1]
        places = [place for number in picked.numbers for place in reader.places[number * depth : (number + 1) * depth]]
        return PlanesReader(reader.name, _described(reader.header, picked), places, reader.stored)
    if isinstance(reader, ArrayReader):
        return _PickedArray(reader, picked)
    return (_PickedStore if isinstance(reader, SparseReader) else _Picked)(reader, picked)


def unpicked(reader: Reader) -> Reader:
    return reader._whole if isinstance(reader, _Picked) else reader


def _described(header: Header, picked: Picked) -> Header:
    return dataclasses.replace(header, shape=(len(picked.numbers), *header.shape[1:]), meta=picked.meta)


class _Picked(Reader):
    _tag = Tag("_Picked")

    def __init__(self, whole: Reader, picked: Picked) -> None:
        self._whole, self._numbers = whole, picked.numbers
        self.name, self.files, self.has_unlisted_files = whole.name, whole.files, whole.has_unlisted_files
        header = whole.header
        unit, scratch = header.unit and tuple(map(min, header.unit, header.shape)), header.scratch
        self._together = unit[0] if unit else 0  # the channels that can only be decoded at once
        if unit:
            runs = itertools.groupby([number // unit[0] for number in picked.numbers])
            scratch += borrowed_bytes(math.prod(unit) * header.dtype.itemsize) if unit[0] > 1 else 0
            unit = (max([len(list(run)) for _, run in runs]), *unit[1:])
        self.header = dataclasses.replace(_described(header, picked), unit=unit, scratch=scratch)
        self._has_its_units = unit is not None and unit[0] == self._together == 1
        self._units_at_once = whole._units_at_once if self._has_its_units else 1
        if isinstance(whole._direct, RawLayout):
            self._direct = whole._direct.picked(picked.numbers)

    def fill(self, window: Window, out: np.ndarray) -> None:
        done = 0
        for part, numbers in self._parts(window):
            target, first = out[done : done + len(numbers)], part[0].start
            done += len(numbers)
            if numbers == list(range(first, part[0].stop)):
                self._whole.fill(part, target)
            elif part[0].stop - first == 1:  # a channel that is picked twice in a row
                self._whole.fill(part, target[:1])
                target[1:] = target[0]
            elif isinstance(self._whole, GridReader):
                self._whole.fill_channels(numbers, part[1:], target)
            else:
                buffer = borrow(math.prod(size := size_of(part)) * out.itemsize)
                self._whole.fill(part, decoded := np.ndarray(size, out.dtype, buffer))
                for plane, number in zip(target, numbers, strict=True):
                    plane[...] = decoded[number - first]
                give_back(buffer)
                del buffer, decoded

    def _fill_units(self, units: list[Window], outs: list[np.ndarray]) -> None:
        if self._has_its_units:
            self._whole._fill_units([next(self._parts(unit))[0] for unit in units], outs)
        else:
            super()._fill_units(units, outs)

    def _parts(self, window: Window) -> Iterator[tuple[Window, list[int]]]:
        """The other's windows that hold this one, each with the channels that are wanted of it."""
        step, count = self._together, self._whole.header.shape[0]
        runs = itertools.groupby(
            enumerate(self._numbers[window[0]]), lambda pick: pick[1] // step if step else pick[1] - pick[0]
        )
        for key, run in runs:
            numbers = [number for _, number in run]
            start, stop = (key * step, min(key * step + step, count)) if step else (numbers[0], numbers[-1] + 1)
            yield (slice(start, stop), *window[1:]), numbers


class _PickedArray(_Picked, ArrayReader):
    """Still an array in memory, which the loader counts."""

    _array = None  # no one array holds just these channels

    @property
    def _direct(self) -> np.ndarray | None:
        """A view, if the channels are evenly spaced."""
        array, first, count = self._whole._direct, self._numbers[0], len(self._numbers)
        step = self._numbers[1] - first if count > 1 else 1
        is_even = step > 0 and self._numbers == list(range(first, first + step * count, step))
        return array[first::step][:count] if is_even and array is not None else None


class _PickedStore(_Picked, SparseReader):
    _tag = Tag("_PickedStore")
    _whole: Any

    def __init__(self, whole: Any, picked: Picked) -> None:
        super().__init__(whole, picked)
        self.fill_value = whole.fill_value

    def blank_value(self, window: Window) -> np.generic | None:
        is_blank = all(self._whole.blank_value(part) is not None for part, _ in self._parts(window))
        return self.fill_value if is_blank else None

    def stored_windows(self) -> list[Window] | None:
        if (stored := self._whole.stored_windows()) is None or not self.header.unit:
            return None
        step, count = self.header.unit[0], len(self._numbers)
        spaces: dict[int, list[Window]] = {}
        for window in stored:
            spaces.setdefault(window[0].start // self._together, []).append(window[1:])
        found = {
            (at - at % step, *[s.start for s in space]): space
            for at, number in enumerate(self._numbers)
            for space in spaces.get(number // self._together, ())
        }
        return [(slice(at[0], min(at[0] + step, count)), *found[at]) for at in sorted(found)]
