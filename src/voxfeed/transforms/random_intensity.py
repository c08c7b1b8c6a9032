"""Random changes to the values of images. All give float32, also when `p` spares a sample."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from voxfeed.transforms.base import Fields, RandomTransform, as_float32, images_of, is_number, moving_axes
from voxfeed.util.tags import Tag
from voxfeed.volume.blur import Blurred
from voxfeed.volume.effects import BiasField, Gamma, Noise
from voxfeed.volume.intensity import Gain, Mapped, gain_terms
from voxfeed.volume.measurement import Measurement, Scope
from voxfeed.volume.node import Node
from voxfeed.volume.statistics import MeanAndExtremes, Percentiles
from voxfeed.volume.volume import Volume

_LARGEST_SIGMA, _LARGEST_ORDER = 256, 8


@dataclass(frozen=True, repr=False)
class RandomIntensity(RandomTransform):
    _images_only: ClassVar[bool] = True

    @abc.abstractmethod
    def _limits(self) -> tuple[float, float]:
        """The range of the step's strength. Refuses bad parameters."""

    @abc.abstractmethod
    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        """The image's plan with this step added. `rng` is for what must differ between fields."""

    def _check(self) -> None:
        self._limits()

    def _draw(self, rng: np.random.Generator) -> Any:
        return rng.uniform(*self._limits())

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        if not self._acts(rng):
            return as_float32(chosen)
        drawn = self._draw(rng)
        return {key: image._changed(self._node(image, drawn, rng), None) for key, image in images_of(chosen).items()}


@dataclass(frozen=True, repr=False)
class RandomBrightness(RandomIntensity):
    """Multiplies by a factor. 0.25 is 0.75 to 1.25; a pair is (low, high)."""

    factor: Any = 0.25
    _tag = Tag("RandomBrightness", "keys", "p", "factor")

    def _limits(self) -> tuple[float, float]:
        return self._factors("factor")

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        return Mapped(image._node, Gain(gain_terms(drawn), clips=False))


@dataclass(frozen=True)
class _AboutMean:
    factor: float
    keep_range: bool

    def __call__(self, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return gain_terms(self.factor, np.nan_to_num(mean) * (1 - self.factor), *(low, high) * self.keep_range)


@dataclass(frozen=True, repr=False)
class RandomContrast(RandomIntensity):
    """Multiplies the distance from each channel's mean. `keep_range` clamps to the channel's former range."""

    factor: Any = 0.25
    keep_range: bool = True
    _tag = Tag("RandomContrast", "keys", "p", "factor", "keep_range")

    def _limits(self) -> tuple[float, float]:
        return self._factors("factor")

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        measurement, clips = Measurement(image._node, MeanAndExtremes(), Scope(), image._key), bool(self.keep_range)
        return Mapped(image._node, Gain(_AboutMean(drawn, clips), measurement, clips=clips))


@dataclass(frozen=True, repr=False)
class RandomGamma(RandomIntensity):
    """Maps each channel's range to 0..1, raises that to a power, and maps it back. 0.3 is 0.7 to 1.3."""

    gamma: Any = (0.7, 1.5)
    _tag = Tag("RandomGamma", "keys", "p", "gamma")

    def _limits(self) -> tuple[float, float]:
        return self._factors("gamma")

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        return Mapped(image._node, Gamma(drawn, Measurement(image._node, Percentiles(0, 100), Scope(), image._key)))


@dataclass(frozen=True, repr=False)
class RandomNoise(RandomIntensity):
    """Adds Gaussian noise, independent between channels and fields. `std` is a number or a range."""

    std: Any = (0, 0.1)
    _tag = Tag("RandomNoise", "keys", "p", "std")

    def _limits(self) -> tuple[float, float]:
        return self._amounts("std")

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        return Mapped(image._node, Noise(drawn, int(rng.integers(1 << 63))))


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

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        return Blurred(image._node, [drawn * along for along in moving_axes(self._axis_numbers(self.axes), image)])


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

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        powers = np.indices((self.order + 1,) * 3).sum(axis=0)
        return rng.uniform(*self._limits(), powers.shape) * (powers <= self.order)

    def _node(self, image: Volume, drawn: Any, rng: np.random.Generator) -> Node:
        return Mapped(image._node, BiasField(drawn, image._node.shape[1:]))
