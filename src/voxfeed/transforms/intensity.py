"""Transforms that change the values of images. They leave label maps alone, and give float32."""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voxfeed.formats.channel_meta import without_channel_meta
from voxfeed.transforms.base import Fields, Transform, images_of, is_number
from voxfeed.util.tags import Tag
from voxfeed.volume.plan.functions import ChannelDifference
from voxfeed.volume.plan.measurement import Measurement, Scope
from voxfeed.volume.plan.statistics import MeanAndDeviation, Percentiles, SigmaBounds, Statistic
from voxfeed.volume.plan.steps import FLOAT32, Plan, filtered, gain_terms, gained, gained_by, picked
from voxfeed.volume.volume import Volume

_ZEROS_STAY = (math.inf, -math.inf)  # as the bounds of a gain


@dataclass(frozen=True, repr=False)
class Intensity(Transform):
    _images_only: ClassVar[bool] = True

    @abc.abstractmethod
    def _plan(self, image: Volume) -> Plan:
        """The image's plan with this step added."""

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        return {key: image._changed(self._plan(image), self._step) for key, image in images_of(chosen).items()}

    def _check_numbers(self, *names: str) -> None:
        for name in names:
            values = np.ravel(np.array(getattr(self, name), object))
            if not len(values) or not all(map(is_number, values)):
                self._refuse(f"{name} must be a finite number, or one for each channel")

    def _by_channel(self, name: str, image: Volume) -> tuple[float, ...]:
        """A parameter as one number, or one for each channel."""
        column = getattr(self, name)
        if not isinstance(column, tuple) or isinstance(column[0], tuple):
            column = tuple(np.ravel(column).tolist()) if isinstance(column, tuple) else (column,)
        if len(column) not in (1, image.shape[0]):
            self._refuse(
                f"{name} has {len(column)} values, but {image._name} has {image.shape[0]} channels. "
                "For pictures of mixed kinds, open them with channels=3"
            )
        return column


@dataclass(frozen=True, repr=False)
class Scale(Intensity):
    """`value * factor + offset`. Each is a number, or one for each channel."""

    factor: Any
    offset: Any = 0
    _tag = Tag("Scale", "keys", "factor", "offset")

    def _check(self) -> None:
        self._check_numbers("factor", "offset")

    def _plan(self, image: Volume) -> Plan:
        terms = _linear_terms(self._by_channel("factor", image), self._by_channel("offset", image), False)
        return gained(image._plan, terms, clips=False)


@functools.lru_cache(maxsize=64)
def _linear_terms(
    first: tuple[float, ...], second: tuple[float, ...], standardises: bool, keeps_zeros: bool = False
) -> np.ndarray:
    """From factors and offsets, or means and deviations. Building them costs more than the rest of planning."""
    a, b = np.array(first)[:, None], np.array(second)[:, None]
    return gain_terms(1 / b, -a / b, *_ZEROS_STAY * keeps_zeros) if standardises else gain_terms(a, b)


@dataclass(frozen=True, repr=False)
class Clip(Intensity):
    """Clamps to `low` and `high`. None leaves a side open."""

    low: float | None = None
    high: float | None = None
    _tag = Tag("Clip", "keys", "low", "high")

    def _ends(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    def _check(self) -> None:
        low, high = self._ends()
        if not all(isinstance(end, int | float) for end in (low, high)) or not low <= high:
            self._refuse("low and high must be numbers, with low not above high")

    def _plan(self, image: Volume) -> Plan:
        return gained(image._plan, gain_terms(1, 0, *self._ends()), clips=True)


@dataclass(frozen=True, repr=False)
class Window(Intensity):
    """One channel for each `(level, width)`, which is 0 up to `level - width / 2` and 1 from `level + width / 2`.

    An image of several channels gives all windows of its first, then those of its second, and so on.
    """

    windows: Any
    _tag = Tag("Window", "windows")

    def _check(self) -> None:
        if isinstance(self.windows, tuple) and all(map(is_number, self.windows)):
            object.__setattr__(self, "windows", (self.windows,))
        if not isinstance(self.windows, tuple) or not all(
            isinstance(pair, tuple) and len(pair) == 2 and all(map(is_number, pair)) and pair[1] > 0
            for pair in self.windows
        ):
            self._refuse("give pairs of a level and a width above 0, as in Window([(40, 80), (600, 2800)])")

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        changes = super()._changes(chosen, sample, rng)
        if len(self.windows) == 1:
            return changes
        return {key: image._but(meta=without_channel_meta(image._meta)) for key, image in changes.items()}

    def _plan(self, image: Volume) -> Plan:
        channels, count = image.shape[0], len(self.windows)
        level, width = np.array(self.windows * channels, float).T[..., None]
        plan = picked(image._plan, [c // count for c in range(channels * count)]) if count > 1 else image._plan
        scale = 1 / width  # in the offset too, so that the low end gives exactly 0
        return gained(plan, gain_terms(scale, (width / 2 - level) * scale, 0, 1), clips=True)


@dataclass(frozen=True, repr=False)
class Measuring(Intensity):
    """Uses a statistic of what reaches it: of each channel, unless `per_channel=False` or `per_slice=True`.

    With `nonzero=True` zeros are left out of the statistic, and are then mapped like any other value.
    """

    per_channel: bool = field(default=True, kw_only=True)
    per_slice: bool = field(default=False, kw_only=True)
    nonzero: bool = field(default=False, kw_only=True)

    @property
    def _scope(self) -> Scope:
        return Scope(self.per_channel, self.per_slice, self.nonzero)

    def _gained(self, image: Volume, statistic: Statistic, derive: Callable[..., np.ndarray], *, clips: bool) -> Plan:
        return gained_by(image._plan, Measurement(statistic, self._scope, image._key, derive), clips=clips)


@dataclass(frozen=True, repr=False)
class Rescale(Measuring):
    """Maps two percentiles to 0 and 1, and clamps to those. A constant image gives 0."""

    percentiles: Any = (0, 100)
    _tag = Tag("Rescale", "keys", "per_channel", "per_slice", "nonzero", "percentiles")

    def _check(self) -> None:
        ends = self.percentiles
        if not (
            isinstance(ends, tuple) and len(ends) == 2 and all(map(is_number, ends)) and 0 <= ends[0] < ends[1] <= 100
        ):
            self._refuse("percentiles must be a rising pair within 0 to 100, such as (0.5, 99.5)")

    def _plan(self, image: Volume) -> Plan:
        return self._gained(image, Percentiles(*self.percentiles), _to_unit_range, clips=True)


def _to_unit_range(_: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    scale = np.divide(1, high - low, out=np.zeros_like(low), where=high > low)
    return gain_terms(scale, -np.nan_to_num(low) * scale + 0.0, 0, 1)


@dataclass(frozen=True, repr=False)
class Normalize(Measuring):
    """`(value - mean) / std`. Each is a number, one for each channel, or None to measure it.

    The measured deviation is the population's. A constant image gives 0. With `keep_zeros=True`, zeros are left out
    of what is measured, and stay zeros.
    """

    mean: Any = None
    std: Any = None
    keep_zeros: bool = field(default=False, kw_only=True)
    _tag = Tag("Normalize", "keys", "per_channel", "per_slice", "nonzero", "mean", "std")

    def _check(self) -> None:
        self._check_numbers(*[name for name in ("mean", "std") if getattr(self, name) is not None])
        if self.std is not None and np.min(self.std) <= 0:
            self._refuse("std must be above 0")

    @property
    def _scope(self) -> Scope:
        return Scope(self.per_channel, self.per_slice, self.nonzero or self.keep_zeros)

    def _plan(self, image: Volume) -> Plan:
        keeps = bool(self.keep_zeros)
        mean, std = (None if getattr(self, name) is None else self._by_channel(name, image) for name in ("mean", "std"))
        if mean is not None and std is not None:
            return gained(image._plan, _linear_terms(mean, std, True, keeps), clips=keeps)
        given: list[Any] = [None if values is None else np.array(values)[:, None] for values in (mean, std)]
        derive = functools.partial(_to_standard_scores, given[0], given[1], keeps)
        return self._gained(image, MeanAndDeviation(), derive, clips=keeps)


def _to_standard_scores(
    given_mean: np.ndarray | None, given_std: np.ndarray | None, keeps_zeros: bool, _: Any, mean: Any, std: Any
) -> np.ndarray:
    if given_std is None:
        given_std = np.where(std > 1e-12 * np.abs(mean), std, 1)  # less than this is the rounding of a constant
    scale = 1 / given_std
    return gain_terms(
        scale, -(np.nan_to_num(mean) if given_mean is None else given_mean) * scale, *_ZEROS_STAY * keeps_zeros
    )


@dataclass(frozen=True, repr=False)
class SigmaClip(Measuring):
    """Clamps to the bounds that astropy's `sigma_clip` finds. `max_iters=None` runs until nothing changes.

    `lower` and `upper` are True for `sigma`, that side's own number of sigmas, or None or False to leave the side
    unclamped. An infinite number also leaves the side out of the search for the bounds, as in astropy.
    """

    sigma: float = 3
    max_iters: int | None = 5
    lower: Any = "sigma"
    upper: Any = "sigma"
    _tag = Tag("SigmaClip", "keys", "per_channel", "per_slice", "nonzero", "sigma", "max_iters", "lower", "upper")

    def _check(self) -> None:
        for name in ("lower", "upper"):  # True equals 1, which must not make two different steps equal
            if getattr(self, name) is True or getattr(self, name) is False:
                object.__setattr__(self, name, "sigma" if getattr(self, name) else None)
        if not all(isinstance(sigmas, int | float) and sigmas > 0 for sigmas in self._sigmas()):
            self._refuse("sigma, lower and upper must be above 0")
        if self.max_iters is not None and not (isinstance(self.max_iters, int) and self.max_iters > 0):
            self._refuse("max_iters must be a positive int or None")

    def _sigmas(self) -> tuple[float, float]:
        lower, upper = (self.sigma if side in ("sigma", None) else side for side in (self.lower, self.upper))
        return lower, upper

    def _terms(self, _: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        # A NaN bound, from an image without values, clamps nothing.
        return gain_terms(
            np.ones_like(low), 0, -np.inf if self.lower is None else low, np.inf if self.upper is None else high
        )

    def _plan(self, image: Volume) -> Plan:
        return self._gained(image, SigmaBounds(*self._sigmas(), self.max_iters), self._terms, clips=True)


@dataclass(frozen=True, repr=False)
class Difference(Intensity):
    """Each channel minus the one before, so C channels give C - 1. Unsigned values do not wrap around."""

    _tag = Tag("Difference", "keys")

    def _plan(self, image: Volume) -> Plan:
        if image.shape[0] < 2:
            self._refuse(f"{image._name} has one channel. Join frames first, with .consecutive(2) or vf.concat")
        return filtered(image._plan, ChannelDifference(), FLOAT32, image.shape[0] - 1)
