"""Transforms that join and name a sample's fields, or change what a field's channels and values stand for."""

import abc
import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voxfeed.errors import ReadError, UsageError
from voxfeed.formats.channel_meta import pick_channels, time_points, without_channel_meta
from voxfeed.kernels import rows
from voxfeed.transforms.base import Fields, Transform, images_of, is_number
from voxfeed.util.tags import Tag
from voxfeed.volume.opening import as_target, concat
from voxfeed.volume.plan import steps
from voxfeed.volume.plan.functions import NEARLY_WHOLE, LargestChannel, Saturate, holds
from voxfeed.volume.plan.steps import Plan
from voxfeed.volume.volume import Volume, _numpy_dtype


@dataclass(frozen=True, repr=False)
class Concat(Transform):
    """Joins the fields `keys` along C as the field `into`, and removes them. One that is None gives a channel of zeros.

    With `check=False` they need only be of one size, and label maps or targets beside images join as images.
    """

    keys: Any = field()
    into: Any
    check: bool = True
    _tag = Tag("Concat", "keys", "into")

    def __post_init__(self) -> None:
        if isinstance(self.keys, Set) or self.keys is None or self.keys in ((), []):
            self._refuse('keys must be a list in the order of the channels, as in Concat(["t1", "t2"], "image")')
        super().__post_init__()

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        self._refuse("it joins the fields of a sample. To join Volumes, write vf.concat([a, b])")

    def _after(self, sample: Fields, rng: Any) -> Fields:
        if others := [key for key, value in self._chosen(sample).items() if not isinstance(value, Volume)]:
            self._refuse(f"{others} are not Volumes")
        parts = [sample[key] for key in self.keys]
        rest = {key: value for key, value in sample.items() if key == self.into or key not in self.keys}
        return rest | {self.into: self._joined(parts) if any(part is not None for part in parts) else None}

    def _joined(self, parts: list[Any]) -> Volume:
        present = [part for part in parts if part is not None]
        if len({(part._label_map, part._target) for part in present}) > 1:
            if self.check:
                self._refuse(f"{present} are of different kinds. To join them all as one image, write check=False")
            present = [part._but(label_map=False, target=False) for part in present]
        if not self.check:
            first = present[0]._geometry
            present = [part._but(geometry=first, key=part._key and (part._key, self)) for part in present]
        try:
            joined = concat(present)
        except UsageError as error:
            self._refuse(str(error).removesuffix("."))
        if len(present) == len(parts):
            return joined
        numbers = iter(range(joined.shape[0]))
        channels = [
            -1 if part is None else next(numbers) for part in parts for _ in range(part.shape[0] if part else 1)
        ]
        return _with_channels(joined._changed(steps.picked(joined._plan, channels), ("zeros", *channels)))


@dataclass(frozen=True, repr=False)
class Copy(Transform):
    """Gives the field `key` the second name `into`. With `target=True`, intensity steps leave the copy alone."""

    key: Any
    into: Any
    target: bool = field(default=False, kw_only=True)
    _tag = Tag("Copy", "key", "into")

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        self._refuse("it takes a sample. A Volume never changes, so it needs no copy")

    def _takes_blocks(self, sample: Fields) -> bool:
        return isinstance(sample.get(self.key), Volume) and isinstance(sample.get(self.into), Volume | None)

    def _after(self, sample: Fields, rng: Any) -> Fields:
        if self.key not in sample:
            self._refuse(f"the sample has no field {self.key!r}, but {list(sample)}")
        if self.keys is not None and self.key not in self.keys:
            return sample
        value = sample[self.key]
        if self.target and not isinstance(value, Volume | None):
            self._refuse(f"only a Volume can be a target, and {self.key!r} is a {type(value).__name__}")
        return sample | {self.into: as_target(value) if self.target and value is not None else value}


@dataclass(frozen=True, repr=False)
class EachVolume(Transform):
    """Changes the fields in `keys`, or else the images. A sample that has none, and lacks nothing, is changed whole."""

    _prefers_label_maps: ClassVar[bool] = False

    @abc.abstractmethod
    def _changed(self, volume: Volume) -> Volume: ...

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        volumes = {key: value for key, value in chosen.items() if isinstance(value, Volume)}
        if self.keys is None:
            usual = (
                {k: v for k, v in volumes.items() if v._label_map} if self._prefers_label_maps else images_of(volumes)
            )
            if usual or any(value is None for value in sample.values()):
                volumes = usual
        elif others := [key for key in chosen if key not in volumes]:
            self._refuse(f"{others} are not Volumes")
        return {key: self._changed(volume) for key, volume in volumes.items()}

    def _dtype_of(self, given: Any) -> str:
        try:
            dtype = None if given is None else _numpy_dtype(given)
        except UsageError:
            dtype = None
        if dtype is None or dtype.newbyteorder("=") not in rows.TYPES:
            self._refuse('dtype must be one of NumPy\'s integers or floats, such as "uint8", "int64" or "float16"')
        return dtype.name

    def _label_map_of(self, volume: Volume, plan: Plan) -> Volume:
        return volume._changed(plan, self._step)._but(label_map=True, target=False)


@dataclass(frozen=True, repr=False)
class Channels(EachVolume):
    """Picks channels, by number or by name, in this order. No others are read."""

    indices: Any
    _tag = Tag("Channels", "indices")

    def __post_init__(self) -> None:
        if isinstance(self.indices, slice | Set):
            self._refuse("give a list, as in Channels([0, 2]) or Channels(range(3))")
        object.__setattr__(self, "indices", list(self.indices) if isinstance(self.indices, range) else self.indices)
        super().__post_init__()

    def _check(self) -> None:
        indices = self.indices if isinstance(self.indices, tuple) else (self.indices,)
        if not indices or not all(isinstance(index, int | str) and not isinstance(index, bool) for index in indices):
            self._refuse('give the channels\' numbers or names, as in Channels([0, 2]) or Channels(["DAPI"])')
        object.__setattr__(self, "indices", indices)

    def _changed(self, volume: Volume) -> Volume:
        count, meta = volume.shape[0], volume._meta
        # A name stands for that channel at every time point, and a number for one place along C.
        if (time_points(count, meta) or 1) > 1 and not any(isinstance(index, str) for index in self.indices):
            meta = without_channel_meta(meta)
        try:
            numbers, meta = pick_channels(volume._name, count, meta, self.indices)
        except ReadError as error:
            self._refuse(str(error).replace("no c=", "no channel ").removesuffix("."))
        return volume._changed(steps.picked(volume._plan, numbers), (self, *numbers))._but(meta=meta)


@dataclass(frozen=True, repr=False)
class ZToChannels(Transform):
    """Makes each 3D field a 2D one, whose channels are the slices of its first channel, then those of the next."""

    _tag = Tag("ZToChannels")

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        return {key: self._flat(v) for key, v in chosen.items() if isinstance(v, Volume) and not v._planar}

    def _flat(self, volume: Volume) -> Volume:
        channels, slices = np.divmod(np.arange(math.prod(volume.shape[:2])), volume.shape[1])
        flat = volume._changed(steps.picked(volume._plan, channels.tolist(), slices[None]), self._step)
        return _with_channels(flat)._but(planar=True)


@dataclass(frozen=True, repr=False)
class Cast(EachVolume):
    """Gives the nearest value that `dtype` has. Halves go to the even number, and NaN becomes 0 in integers."""

    dtype: Any
    _tag = Tag("Cast", "dtype")

    def _check(self) -> None:
        object.__setattr__(self, "dtype", self._dtype_of(self.dtype))

    def _changed(self, volume: Volume) -> Volume:
        plan, dtype = volume._plan, np.dtype(self.dtype)
        if plan.dtype == dtype:
            return volume
        if dtype == steps.FLOAT32 and plan.dtype != np.float64:
            return volume._changed(steps.as_float32(plan), self._step)
        return volume._changed(steps.filtered(plan, Saturate(), dtype, plan.shape[0]), self._step)


@dataclass(frozen=True, repr=False)
class Threshold(EachVolume):
    """A uint8 label map that is 1 where the value exceeds `above`."""

    above: float
    _tag = Tag("Threshold", "above")

    def _check(self) -> None:
        if not is_number(self.above):
            self._refuse("above must be a number, as in Threshold(0.5)")

    def _changed(self, volume: Volume) -> Volume:
        with np.errstate(over="ignore"):  # floats are compared in their own precision, as NumPy and torch do
            above = float(volume.dtype.type(self.above) if volume.dtype.kind == "f" else self.above)
        intervals = np.full((volume.shape[0], 1, 2), (math.nextafter(above, math.inf), math.inf))
        return self._label_map_of(volume, steps.within(volume._plan, intervals))


@dataclass(frozen=True, repr=False)
class Regions(EachVolume):
    """Makes a label map one uint8 channel for each set of labels, which is 1 where the label is in that set."""

    regions: Any
    _prefers_label_maps: ClassVar[bool] = True
    _tag = Tag("Regions", "regions")

    def __post_init__(self) -> None:
        if isinstance(self.regions, list | tuple | range):
            sets = [list(labels) if isinstance(labels, Set | range) else labels for labels in self.regions]
            object.__setattr__(self, "regions", sets)
        elif not isinstance(self.regions, np.ndarray):
            self._refuse("give a list with the labels of each channel, as in Regions([(1, 2, 3), (2, 3), (3,)])")
        super().__post_init__()

    def _check(self) -> None:
        sets = [labels if isinstance(labels, tuple) else (labels,) for labels in self.regions]
        labels = [label for each in sets for label in each]
        if not (sets and all(sets) and all(is_number(n) and n == int(n) and holds(np.dtype(float), n) for n in labels)):
            self._refuse("give whole numbers for each channel, as in Regions([(1, 2, 3), (2, 3), (3,)])")
        object.__setattr__(self, "regions", tuple(tuple(sorted(set(map(int, each)))) for each in sets))

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        changes = super()._changes(chosen, sample, rng)
        if others := [key for key in changes if not chosen[key]._label_map]:
            self._refuse(f"{others} are not label maps. Open them with label_map=True, or name them in label_maps=")
        return changes

    def _changed(self, volume: Volume) -> Volume:
        if volume.shape[0] > 1 and volume._label_map:
            self._refuse(f"{volume._name} has {volume.shape[0]} channels. Make them one first, with vf.Argmax")
        most = max(map(len, self.regions))
        labels = np.array([each + each[:1] * (most - len(each)) for each in self.regions], float)
        intervals = labels[..., None] + np.multiply((-1, 1), NEARLY_WHOLE * (volume.dtype.kind == "f"))
        return _with_channels(self._label_map_of(volume, steps.within(volume._plan, intervals)))


@dataclass(frozen=True, repr=False)
class Argmax(EachVolume):
    """Makes channels one label map, with the number of the largest. The first wins a tie.

    With `background=True`, 0 is where all channels are 0, and channel `c` is `c + 1`.
    """

    background: bool = False
    _prefers_label_maps: ClassVar[bool] = True
    _tag = Tag("Argmax")

    def _check(self) -> None:
        if self.background not in (False, True):
            self._refuse("background is True or False. To name a field, write Argmax(keys=...)")

    def _changed(self, volume: Volume) -> Volume:
        count = volume.shape[0]
        if count == 1 and not self.background:
            self._refuse(
                f"{volume._name} has one channel, so all would be 0. Name another field with keys=, or use vf.Threshold"
            )
        dtype = np.dtype(np.uint8 if count + self.background <= 256 else np.int32)
        largest = LargestChannel(self.background, count * volume.dtype.itemsize)
        return _with_channels(self._label_map_of(volume, steps.filtered(volume._plan, largest, dtype, 1)))


def _with_channels(volume: Volume) -> Volume:
    """For a volume whose channels are new ones."""
    return volume._but(meta=without_channel_meta(volume._meta))
