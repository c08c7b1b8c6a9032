"""What all transforms share: being values, choosing fields, and drawing once a sample."""

import abc
import dataclasses
import math
import numbers
import warnings
from collections.abc import Hashable, Iterator, Mapping, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import numpy as np

from voxfeed.errors import UsageError, VoxfeedWarning
from voxfeed.transforms.streams import Streams
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.plan import steps
from voxfeed.volume.samples import refuse_nested
from voxfeed.volume.volume import Volume

Fields = dict[Any, Any]
# For the user's code on the loader's threads, which share the global generators.
seeds_of_thread: ContextVar[Iterator[int] | None] = ContextVar("seeds_of_thread", default=None)


@dataclass(frozen=True, repr=False)
class Transform(abc.ABC):
    """An immutable step that edits the plans of a Volume or a sample. `keys` limits it to some fields."""

    keys: Any = field(default=None, kw_only=True)
    is_random: ClassVar[bool] = False
    _images_only: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.keys, Set):
            object.__setattr__(self, "keys", sorted(self.keys, key=str))
        for parameter in dataclasses.fields(self):
            object.__setattr__(self, parameter.name, _hashable(getattr(self, parameter.name)))
        if self.keys is not None and not isinstance(self.keys, tuple):
            object.__setattr__(self, "keys", (self.keys,))
        self._check()

    def __call__(self, x: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Returns a new Volume or sample. No voxel is read."""
        streams: Any = rng
        if self.is_random and not isinstance(streams, Streams):
            try:
                streams = Streams(np.random.default_rng(_unnamed_seed() if rng is None else rng))
            except (TypeError, ValueError):
                self._refuse(f"rng must be a NumPy generator or a seed from 0 up, not {rng!r}")
        if isinstance(x, Volume):
            return self._changes({"volume": x}, {"volume": x}, streams).get("volume", x)
        if not isinstance(x, Mapping | tuple | list):
            self._refuse(f"it takes a Volume or a sample, not {type(x).__name__}. Wrap an array with vf.open(array)")
        sample = self._after(dict(x) if isinstance(x, Mapping) else dict(enumerate(x)), streams)
        if isinstance(x, Mapping):
            return sample
        return type(x)(*sample.values()) if hasattr(x, "_fields") else type(x)(sample.values())

    def __repr__(self) -> str:
        parameters = sorted(dataclasses.fields(self), key=lambda parameter: bool(parameter.kw_only))
        given = [f"{p.name}={getattr(self, p.name)!r}" for p in parameters if getattr(self, p.name) != p.default]
        return f"{type(self).__name__}({', '.join(given)})"

    def _after(self, sample: Fields, rng: Any) -> Fields:
        """The sample after this step. It may be changed in place."""
        if (chosen := self._chosen(sample)) or not self.keys:
            sample.update(self._changes(chosen, sample, rng))
        return sample

    @abc.abstractmethod
    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        """New values for some of the chosen Volumes and annotations. A random step gets Streams."""

    def _takes_blocks(self, sample: Fields) -> bool:
        """Whether it can act on a block of patches at once, which it must leave with one shape and on one grid."""
        return True

    def _check(self) -> None:  # noqa: B027
        """Refuses bad parameters."""

    @property
    def _step(self) -> Hashable | None:
        """What a Volume's key records of this step."""
        return None if self.is_random else self

    def _chosen(self, sample: Fields) -> Fields:
        chosen = {key: value for key, value in sample.items() if isinstance(value, Volume | Annotations)}
        if self.keys is not None:
            keys = [key for key in self.keys if key not in sample or sample[key] is not None]  # optional fields
            if unknown := [key for key in keys if key not in chosen]:
                self._refuse(f"{unknown} are not among the sample's volumes and boxes, which are {list(chosen)}")
            chosen = {key: chosen[key] for key in keys}
            if self._images_only and len(keys) == len(self.keys) and not images_of(chosen):
                self._warn("keys= names no image, so nothing changes. To change a label map's values, use vf.MapLabels")
            return chosen
        refuse_nested(sample, self)
        if not any(isinstance(value, Volume) for value in chosen.values()):
            self._refuse(
                f"none of the fields {list(sample)} is a Volume. Name the arrays or paths that are, as in "
                'vf.Dataset(items, volumes=["image"], label_maps=["label"])'
            )
        return chosen

    def _axis_numbers(self, axes: Any, counts: tuple[int, ...] = (1, 2, 3)) -> list[int]:
        letters = "".join(map(str, axes)).lower() if isinstance(axes, str | tuple) else ""
        if len(letters) not in counts or len(set(letters) & set("zyx")) != len(letters):
            self._refuse(f'axes must be {" or ".join(map(str, counts))} different letters of "zyx"')
        return ["zyx".index(letter) for letter in letters]

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"{self!r}: {reason}.")

    def _warn(self, reason: str) -> None:
        warnings.warn(f"{self!r}: {reason}.", VoxfeedWarning, stacklevel=4)


@dataclass(frozen=True, repr=False)
class RandomTransform(Transform):
    """Acts with probability `p`, and draws once for all the fields of a sample."""

    p: float = field(default=1.0, kw_only=True)
    is_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_number(self.p) or not 0 <= self.p <= 1:
            self._refuse("p must lie between 0 and 1")

    def _range(self, name: str, centre: float = 0, value: Any = ...) -> tuple[float, float]:
        """The parameter, or an entry of it, as (low, high). A number is that far to both sides of `centre`."""
        value = getattr(self, name) if value is ... else value
        ends = (centre - value, centre + value) if is_number(value) else value
        if not (isinstance(ends, tuple) and len(ends) == 2 and all(map(is_number, ends)) and ends[0] <= ends[1]):
            self._refuse(f"{name} must be a number from 0 up, or a pair (low, high)")
        return ends

    def _factors(self, name: str, value: Any = ...) -> tuple[float, float]:
        """As `_range`, about 1."""
        ends = self._range(name, 1, value)
        if ends[0] <= 0:
            self._refuse(f"{name} must keep the factor above 0, as {name}=0.1 or {name}=(0.9, 1.1) do")
        return ends

    def _amounts(self, name: str) -> tuple[float, float]:
        """As `_range`, for what cannot be negative. A number is exactly that amount."""
        value, ends = getattr(self, name), self._range(name)
        if is_number(value):
            return value, value
        if ends[0] < 0:
            self._refuse(f"{name} cannot be below 0")
        return ends


def images_of(fields: Fields) -> dict[Any, Volume]:
    """Neither label maps nor targets."""
    return {key: v for key, v in fields.items() if isinstance(v, Volume) and not (v._label_map or v._target)}


def as_float32(fields: Fields, targets: bool = False) -> Fields:
    """The images that a step spares, so that a batch's dtype does not depend on the sample or the draw."""
    return {
        key: image._changed(steps.as_float32(image._plan), "float32")
        for key, image in fields.items()
        if isinstance(image, Volume) and not image._label_map and image._plan.dtype != steps.FLOAT32
        if targets or not image._target
    }


def moving_axes(axes: list[int], grid: Volume) -> list[bool]:
    """For each of Z, Y and X, whether it is among `axes` and the volume has it."""
    return [0 in axes and not grid._planar, 1 in axes, 2 in axes]


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def per_axis(value: Any, grid: Volume, step: object, name: str = "size") -> tuple[Any, ...]:
    """A parameter for (z, y, x), from one value for all axes or one for each. Z is None for a 2D image."""
    axes = grid.ndim - 1
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if axes == 2 and len(values) == 3 and values[0] is None:
        return values
    if len(values) != axes:
        example = f"(None, {values[0]}, {values[1]})" if len(values) == 2 else "(y, x)" if axes == 2 else "(z, y, x)"
        raise UsageError(
            f"{step}: {name} has {len(values)} entries, but {grid._name} has {axes} axes after C in its shape "
            f"{grid.shape}. Write {example}."
        )
    return (None,) * (3 - axes) + values


def checked_size(size: Any, step: object) -> Any:
    """One positive int, or a tuple of them in which None keeps an axis."""
    size = _hashable(size)
    entries = size if isinstance(size, tuple) else (size,)
    good = [n is None or (isinstance(n, int) and not isinstance(n, bool) and n > 0) for n in entries]
    if size is None or not entries or not all(good):
        raise UsageError(f"{step}: size {size!r} must be positive ints, as in (16, 256, 256). None keeps an axis.")
    return size


def size_for(size: Any, grid: Volume, step: object) -> tuple[int, ...]:
    """A checked size as (z, y, x) ints for this grid."""
    return tuple([n or kept for n, kept in zip(per_axis(size, grid, step), grid._plan.shape[1:], strict=True)])


def by_name(value: Any) -> dict[Any, Any] | None:
    """A parameter that was given as a dict, which a transform holds as its pairs. None for any other."""
    is_pairs = isinstance(value, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value)
    return dict(value) if is_pairs else None


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) or type(value).__name__ == "Tensor":
        value = value.tolist()
    if isinstance(value, Mapping):
        return tuple((_hashable(key), _hashable(entry)) for key, entry in value.items())
    if isinstance(value, slice | range) and value.step in (None, 1):
        return _hashable((value.start, value.stop))
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _unnamed_seed() -> int:
    """NumPy's global generator is seeded for each sample, so a transform inside the user's code repeats too."""
    if (seeds := seeds_of_thread.get()) is not None:
        return next(seeds)
    return int(np.random.randint(0, 2**63, dtype=np.int64))
