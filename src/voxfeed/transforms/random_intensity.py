"""Random changes to the values of images. All give float32, also when `p` spares a sample."""

import abc
import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voxfeed.transforms.base import Fields, RandomTransform, as_float32, images_of, is_number, moving_axes
from voxfeed.transforms.streams import Streams
from voxfeed.util.tags import Tag
from voxfeed.volume.plan import steps
from voxfeed.volume.plan.functions import BiasField, Erase, Gamma
from voxfeed.volume.plan.measurement import Measurement, Restoring, Scope
from voxfeed.volume.plan.statistics import MeanAndExtremes, MomentsAndExtremes, Percentiles
from voxfeed.volume.plan.steps import Plan, gain_terms
from voxfeed.volume.volume import Volume

_LARGEST_SIGMA, _LARGEST_ORDER = 256, 8


@dataclass(frozen=True, repr=False)
class RandomIntensity(RandomTransform):
    """With `per_channel=True`, each channel draws for itself. Channels of one number in two fields draw alike."""

    per_channel: bool = field(default=False, kw_only=True)
    _images_only: ClassVar[bool] = True

    @abc.abstractmethod
    def _limits(self) -> tuple[float, float]:
        """The range of the step's strength. Refuses bad parameters."""

    @abc.abstractmethod
    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        """The image's plan with this step added. `rng` is for what must differ between fields.

        `drawn` is (patches, C, ...), with 1 for C where the channels share a draw.
        """

    def _check(self) -> None:
        self._limits()

    def _draw(self, rng: Streams, channels: int) -> np.ndarray:
        return rng.uniform(*self._limits(), channels)

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        if not (rng := rng.chance(self.p)):
            return as_float32(chosen)
        images = images_of(chosen)
        drawn = self._draw(
            rng, max([image.shape[0] for image in images.values()], default=1) if self.per_channel else 1
        )
        return {key: v._changed(self._plan(v, drawn[:, : v.shape[0]], rng), None) for key, v in images.items()}


def _for_each_channel(drawn: np.ndarray, image: Volume) -> np.ndarray:
    return drawn.repeat(image.shape[0] // drawn.shape[1], axis=1)


@dataclass(frozen=True, repr=False)
class RandomBrightness(RandomIntensity):
    """Multiplies by a factor. 0.25 is 0.75 to 1.25; a pair is (low, high)."""

    factor: Any = 0.25
    _tag = Tag("RandomBrightness", "keys", "p", "factor")

    def _limits(self) -> tuple[float, float]:
        return self._factors("factor")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.gained(image._plan, gain_terms(drawn[..., None]), rng.acts, clips=False)


@dataclass(frozen=True, repr=False)
class RandomShift(RandomIntensity):
    """Adds an offset, in the image's units. 0.1 is -0.1 to 0.1; a pair is (low, high)."""

    offset: Any = 0.1
    _tag = Tag("RandomShift")

    def _limits(self) -> tuple[float, float]:
        return self._range("offset")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.gained(image._plan, gain_terms(1, drawn[..., None]), rng.acts, clips=False)


def _about_mean(keep_range: bool, factor: Any, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return gain_terms(factor, np.nan_to_num(mean) * (1 - factor), *(low, high) * keep_range)


def _as_measured(_: Any, *values: np.ndarray) -> np.ndarray:
    return np.stack(values, axis=-1)


@dataclass(frozen=True, repr=False)
class RandomContrast(RandomIntensity):
    """Multiplies the distance from each channel's mean. `keep_range` clamps to the channel's former range."""

    factor: Any = 0.25
    keep_range: bool = True
    _tag = Tag("RandomContrast", "keys", "p", "factor", "keep_range")

    def _limits(self) -> tuple[float, float]:
        return self._factors("factor")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        clips = bool(self.keep_range)
        measurement = Measurement(MeanAndExtremes(), Scope(), image._key, functools.partial(_about_mean, clips))
        return steps.gained_by(image._plan, measurement, rng.acts, drawn, clips=clips)


@dataclass(frozen=True, repr=False)
class RandomGamma(RandomIntensity):
    """Maps each channel's range to 0..1, raises that to a power, and maps it back. 0.3 is 0.7 to 1.3.

    `invert` does so to the negated image. `keep_stats` then gives each channel its former mean and deviation.
    """

    gamma: Any = (0.7, 1.5)
    invert: bool = field(default=False, kw_only=True)
    keep_stats: bool = field(default=False, kw_only=True)
    _tag = Tag("RandomGamma", "keys", "p", "gamma")

    def _limits(self) -> tuple[float, float]:
        if self.invert not in (False, True):
            self._refuse("invert is True or False. For a chance of each, put two steps into vf.OneOf")
        return self._factors("gamma")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        channels = image.shape[0]
        numbers = steps.numbers_to_measure(image._plan, (4 if self.keep_stats else 2) * channels, drawn, rng.acts)
        statistic = MomentsAndExtremes() if self.keep_stats else Percentiles(0, 100)
        measurement = Measurement(statistic, Scope(), image._key, _as_measured)
        plan = steps.edited(image._plan, Gamma(channels, self.invert), numbers, measurement=measurement)
        return steps.gained_by(plan, Restoring(), rng.acts, clips=False) if self.keep_stats else plan


@dataclass(frozen=True, repr=False)
class RandomNoise(RandomIntensity):
    """Adds Gaussian noise, independent between channels and fields. `std` is a number or a range."""

    std: Any = (0, 0.1)
    _tag = Tag("RandomNoise", "keys", "p", "std")

    def _limits(self) -> tuple[float, float]:
        return self._amounts("std")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.noisy(image._plan, _for_each_channel(drawn, image), rng.integers(1 << 63), rng.acts)


@dataclass(frozen=True, repr=False)
class RandomBlur(RandomIntensity):
    """A Gaussian filter along `axes`. `sigma` is in voxels: a number or a range."""

    sigma: Any = (0.5, 1.0)
    axes: Any = "zyx"
    _tag = Tag("RandomBlur", "keys", "p", "sigma", "axes")

    def _limits(self) -> tuple[float, float]:
        return self._amounts("sigma")

    def _check(self) -> None:
        self._axis_numbers(self.axes)
        if self._limits()[1] > _LARGEST_SIGMA:
            self._refuse(f"sigma is in voxels, and at most {_LARGEST_SIGMA}")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        sigmas = _for_each_channel(drawn, image)[..., None] * moving_axes(self._axis_numbers(self.axes), image)
        return steps.blurred(image._plan, sigmas, rng.acts)


@dataclass(frozen=True, repr=False)
class RandomLowResolution(RandomIntensity):
    """Shrinks `axes` to `scale` times their length by the nearest voxel, and enlarges them again linearly.

    `scale` is a number or a range, up to 1.
    """

    scale: Any = (0.5, 1.0)
    axes: Any = "zyx"
    _tag = Tag("RandomLowResolution")

    def _limits(self) -> tuple[float, float]:
        low, high = self._amounts("scale")
        if low <= 0 or high > 1:
            self._refuse("scale is the share of the resolution that is kept, above 0 and up to 1, as in scale=(0.5, 1)")
        return low, high

    def _check(self) -> None:
        self._limits()
        self._axis_numbers(self.axes)

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        moving = moving_axes(self._axis_numbers(self.axes), image)
        scales = np.where(moving, _for_each_channel(drawn, image)[..., None], 1)
        return steps.coarsened(image._plan, np.maximum(np.rint(scales * image._plan.shape[1:]), 1), rng.acts)


@dataclass(frozen=True, repr=False)
class RandomBiasField(RandomIntensity):
    """Multiplies by a smooth field, as an MRI coil does: the exponential of a polynomial of degree `order`.

    Each of its coefficients is drawn from `coefficients`: 0.3 is -0.3 to 0.3; a pair is (low, high).
    """

    coefficients: Any = 0.3
    order: int = 3
    _tag = Tag("RandomBiasField", "keys", "p", "coefficients", "order")

    def _limits(self) -> tuple[float, float]:
        if not (is_number(self.order) and isinstance(self.order, int) and 0 <= self.order <= _LARGEST_ORDER):
            self._refuse(f"order must be an int from 0 to {_LARGEST_ORDER}")
        return self._range("coefficients")

    def _draw(self, rng: Streams, channels: int) -> np.ndarray:
        powers = np.indices((self.order + 1,) * 3).sum(axis=0)
        return rng.uniform(*self._limits(), channels, powers.size) * (powers.ravel() <= self.order)

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        numbers = steps.numbers_of(drawn.reshape(len(drawn), -1), rng.acts)
        return steps.edited(image._plan, BiasField(self.order, image._plan.shape[1:]), numbers)


@dataclass(frozen=True, repr=False)
class RandomErase(RandomIntensity):
    """Sets `count` boxes to `fill`. They lie inside the image, and span the axes that are not among `axes`.

    `size` is each side, a number or a range: in voxels, or a share of the axis if below 1.
    """

    size: Any = (0.1, 0.4)
    count: int = 1
    fill: float = 0
    axes: Any = "zyx"
    _tag = Tag("RandomErase")

    def _limits(self) -> tuple[float, float]:
        low, high = self._amounts("size")
        if low <= 0 or low < 1 <= high:
            self._refuse("size is in voxels, as in size=(8, 16), or a share of each axis, as in size=(0.1, 0.4)")
        return low, high

    def _check(self) -> None:
        self._limits()
        self._axis_numbers(self.axes)
        if not (is_number(self.count) and isinstance(self.count, int) and self.count > 0 and is_number(self.fill)):
            self._refuse("count must be a positive int and fill a number, as in RandomErase(count=2, fill=0)")

    def _draw(self, rng: Streams, channels: int) -> np.ndarray:
        return rng.random(channels, self.count, 2, 3)

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        (low, high), lengths = self._limits(), np.array(image._plan.shape[1:])
        sides = np.rint((low + (high - low) * drawn[..., 0, :]) * (lengths if high < 1 else 1))
        sides = np.where(moving_axes(self._axis_numbers(self.axes), image), np.clip(sides, 1, lengths), lengths)
        starts = np.floor(drawn[..., 1, :] * (lengths - sides + 1))
        corners = np.stack([starts, starts + sides], axis=-2).reshape(len(drawn), -1)
        return steps.edited(image._plan, Erase(self.count, self.fill), steps.numbers_of(corners, rng.acts))
