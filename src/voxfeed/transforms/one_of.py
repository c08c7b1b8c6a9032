"""A random choice among transforms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.transforms.base import Fields, RandomTransform, Transform, as_float32, is_number
from voxfeed.transforms.random_intensity import RandomIntensity
from voxfeed.transforms.streams import Streams
from voxfeed.util.tags import Tag
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class OneOf(RandomTransform):
    """Applies one of `steps`, chosen by their `weights`. An entry may be a list of steps, which may be empty.

    An image that any of them would make float32 becomes so whichever is chosen.
    """

    steps: Any
    weights: Any = None
    _tag = Tag("OneOf", "steps")

    def _check(self) -> None:
        if not (isinstance(self.steps, tuple) and self.steps and all(isinstance(s, Transform) for s in self._all())):
            self._refuse(
                "give a list of voxfeed's transforms, as in OneOf([vf.RandomBlur(), vf.RandomNoise()]). For a "
                "function, use vf.Apply"
            )
        weights = self.weights
        if weights is not None and not (
            isinstance(weights, tuple)
            and len(weights) == len(self.steps)
            and all(is_number(weight) and weight >= 0 for weight in weights)
            and any(weights)
        ):
            self._refuse(f"weights needs a number from 0 up for each step, as in weights={[1] * len(self.steps)}")

    def _choices(self) -> list[tuple[Transform, ...]]:
        return [entry if isinstance(entry, tuple) else (entry,) for entry in self.steps]

    def _all(self) -> list[Transform]:
        return [step for choice in self._choices() for step in choice]

    def _takes_blocks(self, sample: Fields) -> bool:
        """These can spare some patches of a block, and keep their shape."""
        return all(isinstance(step, RandomIntensity) and step._takes_blocks(sample) for step in self._all())

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        return {key: self._through(volume, rng) for key, volume in chosen.items()}

    def _after(self, sample: Fields, rng: Any) -> Fields:
        if self.keys is None:
            return self._through(sample, rng)
        return sample | self._through(chosen, rng) if (chosen := self._chosen(sample)) else sample

    def _through(self, x: Any, rng: Streams) -> Any:
        rng = rng.chance(self.p)
        bounds = np.cumsum(self.weights or [1] * len(self.steps))
        numbers = bounds.searchsorted(rng.random() * bounds[-1], side="right")
        for number, choice in enumerate(self._choices()):
            if own := rng.where(numbers == number):
                for step in choice:
                    x = step(x, own)  # type: ignore[arg-type]
        if isinstance(x, Volume):
            return as_float32({0: x}).get(0, x) if self._converting() else x
        for step in self._converting():
            x = x | as_float32({key: x.get(key) for key in step.keys or x}, targets=not step._images_only)
        return x

    def _converting(self) -> list[Transform]:
        """The steps that make images float32."""
        nested = [each for step in self._all() for each in (step._converting() if isinstance(step, OneOf) else [step])]
        return [step for step in nested if step._images_only or getattr(step, "_interpolates", False)]
