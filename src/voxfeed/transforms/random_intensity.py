"""Random changes to the values of images. All give float32, also when `p` spares a sample."""

import abc
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from voxfeed.transforms.base import Fields, RandomTransform, as_float32, images_of, is_number, moving_axes
from voxfeed.transforms.streams import Streams
from voxfeed.util.tags import Tag
from voxfeed.volume.plan import steps
from voxfeed.volume.plan.functions import BiasField, Gamma
from voxfeed.volume.plan.measurement import Measurement, Scope
from voxfeed.volume.plan.statistics import MeanAndExtremes, Percentiles
from voxfeed.volume.plan.steps import Plan, gain_terms
from voxfeed.volume.volume import Volume

_LARGEST_SIGMA, _LARGEST_ORDER = 256, 8


@dataclass(frozen=True, repr=False)
class RandomIntensity(RandomTransform):
    _images_only: ClassVar[bool] = True

    @abc.abstractmethod
    def _limits(self) -> tuple[float, float]:
        """The range of the step's strength. Refuses bad parameters."""

    @abc.abstractmethod
    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        """The image's plan with this step added. `rng` is for what must differ between fields."""

    def _check(self) -> None:
        self._limits()

    def _draw(self, rng: Streams) -> Any:
        return rng.uniform(*self._limits())

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        if not (rng := rng.chance(self.p)):
            return as_float32(chosen)
        drawn = self._draw(rng)
        return {key: image._changed(self._plan(image, drawn, rng), None) for key, image in images_of(chosen).items()}


@dataclass(frozen=True, repr=False)
class RandomBrightness(RandomIntensity):
    """Multiplies by a factor. 0.25 is 0.75 to 1.25; a pair is (low, high)."""

    factor: Any = 0.25
    _tag = Tag("RandomBrightness", "keys", "p", "factor")

    def _limits(self) -> tuple[float, float]:
        return self._factors("factor")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.gained(image._plan, gain_terms(drawn[:, None, None]), rng.acts, clips=False)


def _about_mean(keep_range: bool, factor: float, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return gain_terms(factor, np.nan_to_num(mean) * (1 - factor), *(low, high) * keep_range)


def _ends(_: float, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.stack([low, high], axis=-1)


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
    """Maps each channel's range to 0..1, raises that to a power, and maps it back. 0.3 is 0.7 to 1.3."""

    gamma: Any = (0.7, 1.5)
    _tag = Tag("RandomGamma", "keys", "p", "gamma")

    def _limits(self) -> tuple[float, float]:
        return self._factors("gamma")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        numbers = steps.numbers_to_measure(image._plan, 2 * image.shape[0], drawn, rng.acts)
        extremes = Measurement(Percentiles(0, 100), Scope(), image._key, _ends)
        return steps.edited(image._plan, Gamma(), numbers, measurement=extremes)


@dataclass(frozen=True, repr=False)
class RandomNoise(RandomIntensity):
    """Adds Gaussian noise, independent between channels and fields. `std` is a number or a range."""

    std: Any = (0, 0.1)
    _tag = Tag("RandomNoise", "keys", "p", "std")

    def _limits(self) -> tuple[float, float]:
        return self._amounts("std")

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.noisy(image._plan, drawn, rng.integers(1 << 63), rng.acts)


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
        return steps.blurred(image._plan, drawn[:, None] * moving_axes(self._axis_numbers(self.axes), image), rng.acts)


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

    def _draw(self, rng: Streams) -> np.ndarray:
        powers = np.indices((self.order + 1,) * 3).sum(axis=0)
        return rng.uniform(*self._limits(), powers.size) * (powers.ravel() <= self.order)

    def _plan(self, image: Volume, drawn: np.ndarray, rng: Streams) -> Plan:
        return steps.edited(
            image._plan, BiasField(self.order, image._plan.shape[1:]), steps.numbers_of(drawn, rng.acts)
        )
