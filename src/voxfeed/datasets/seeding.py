"""Seeding the generators that the user's code draws from, for each sample, and putting them back."""

import functools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from voxfeed.util import compat
from voxfeed.util.introspect import reachable

_MASK_32 = (1 << 32) - 1
_MASK_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def seed_globals(number: int, generators: Sequence[Any] = ()) -> None:
    """Seed `random`, NumPy's and torch's CPU generator, and `generators`, each with a stream of its own."""
    mixed = _mix(number)
    random.seed(mixed)
    # These two are the same algorithm, and equal seeds would give equal bits. Both are quick for 32-bit seeds only.
    np.random.seed(mixed & _MASK_32)
    _torch().default_generator.manual_seed(mixed >> 32)
    seed_generators(mixed, generators)


def seed_generators(number: int, generators: Sequence[Any]) -> None:
    for generator in generators:
        number = _mix(number)
        _seed(generator, number)


def generator_states(code: Any) -> dict[Any, bytes]:
    """The state of each global generator and of each that `code` holds, for seeing which ones a call changes."""
    return {
        each: each.get_state().numpy().tobytes() if isinstance(each, _torch().Generator) else pickle.dumps(each)
        for each in (*global_generators(), *own_generators(code))
    }


@contextmanager
def globals_restored(generators: Sequence[Any] = ()) -> Iterator[None]:
    """Leave the three global generators, and `generators`, as they were found."""
    restorers = [_restorer(generator) for generator in (*global_generators(), *generators)]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def global_generators() -> tuple[Any, Any, Any]:
    """The objects behind `random.random`, `np.random.rand` and `torch.rand`."""
    return *compat.default_generators(), _torch().default_generator


def own_generators(code: Any) -> list[Any]:
    """The generators that `code` holds, such as the `R` of MONAI's transforms, in the same order for any copy of it.

    Unseeded, each copy would replay the same draws in every worker and every epoch.
    """
    torch = _torch()
    kinds = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
    shared = set(map(id, global_generators()))
    found = [item for item in reachable(code, ends=kinds) if issubclass(type(item), kinds) and id(item) not in shared]
    found = [item for item in found if not isinstance(item, random.SystemRandom)]
    return [item for item in found if not isinstance(item, torch.Generator) or item.device.type == "cpu"]


@functools.cache
def _torch() -> Any:
    import torch

    return torch


def _mix(number: int) -> int:
    """One step of SplitMix64, so that neighbouring numbers give unrelated seeds."""
    bits = (int(number) + _GOLDEN) & _MASK_64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK_64
    return bits ^ bits >> 31


def _seed(generator: Any, bits: int) -> None:
    if isinstance(generator, np.random.RandomState):
        if isinstance(source := compat.bit_generator_of(generator), np.random.MT19937):
            generator.seed(bits & _MASK_32)
        else:
            generator.set_state({**type(source)(bits).state, "has_gauss": 0, "gauss": 0.0})  # type: ignore[call-overload,arg-type]
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(bits).state
    elif isinstance(generator, random.Random):
        generator.seed(bits)
    else:
        generator.manual_seed(bits)


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # NumPy sets a list 30 times faster than an array
        return functools.partial(generator.set_state, state)
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
