"""Seeding the generators that the user's code draws from, for each sample, and putting them back."""

import functools
import itertools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from voxfeed.datasets.code_origin import is_library_file, names_used

_MASK_32 = (1 << 32) - 1
_MASK_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15

_MOST_OBJECTS = 20_000
# A longer container is data, not a chain of transforms; only its first items are looked at.
_LONGEST_CONTAINER = 256
_ITEMS_OF_DATA = 4
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, types.ModuleType)


def seed_globals(number: int, generators: Sequence[Any] = ()) -> None:
    """Seed `random`, NumPy's and torch's CPU generator, and `generators`, each with a stream of its own."""
    mixed = _mix(number)
    random.seed(mixed)
    # These two are the same algorithm, and equal seeds would give equal bits. Both are quick for 32-bit seeds only.
    np.random.seed(mixed & _MASK_32)
    _torch().default_generator.manual_seed(mixed >> 32)
    for generator in generators:
        mixed = _mix(mixed)
        _seed(generator, mixed)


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
    return random._inst, np.random.mtrand._rand, _torch().default_generator  # type: ignore[attr-defined]


def own_generators(code: Any) -> list[Any]:
    """The generators that `code` holds, such as the `R` of MONAI's transforms, in the same order for any copy of it.

    Unseeded, each copy would replay the same draws in every worker and every epoch.
    """
    torch = _torch()
    kinds = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
    found = [item for item in reachable(code, ends=kinds) if issubclass(type(item), kinds)]
    return [item for item in found if not isinstance(item, torch.Generator) or item.device.type == "cpu"]


def reachable(code: Any, ends: tuple[type, ...] = ()) -> Iterator[Any]:
    """The objects that `code` holds or names, nearest first, without looking inside those of the types `ends`."""
    leaves, ends = (*_LEAVES, random.SystemRandom), (*ends, _torch().Tensor)
    seen = {id(item): item for item in (*global_generators(), code)}
    waiting = deque([code])
    while waiting:
        yield (item := waiting.popleft())
        for part in () if issubclass(type(item), ends) else _parts(item):
            if len(seen) < _MOST_OBJECTS and id(part) not in seen and not issubclass(type(part), leaves):
                seen[id(part)] = part
                waiting.append(part)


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
        if isinstance(source := generator._bit_generator, np.random.MT19937):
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


def _parts(item: Any) -> Iterable[Any]:
    """What `item` refers to, found without running any of the user's code."""
    kind = type(item)
    if kind is types.FunctionType:
        return _function_parts(item)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return item.__self__, getattr(item, "__func__", None)
    if kind in (staticmethod, classmethod):
        return (item.__func__,)
    if kind is property:
        return (item.fget,)
    if issubclass(kind, functools.partial):
        return item.func, item.args, item.keywords
    if issubclass(kind, type):
        return *_by_name(vars(item)), *item.__bases__
    return *_contents(item), *_attributes(item), kind


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if is_library_file(function.__code__.co_filename):
        return
    yield function.__defaults__
    yield function.__kwdefaults__
    names = names_used(function.__code__)
    for value in map(function.__globals__.get, names):
        yield value
        if type(value) is types.ModuleType and not is_library_file(vars(value).get("__file__") or "<frozen "):
            yield from map(vars(value).get, names)


def _contents(item: Any) -> Iterable[Any]:
    for kind in (dict, list, tuple):
        if issubclass(type(item), kind):
            values = dict.values(item) if kind is dict else kind.__iter__(item)  # type: ignore[attr-defined]
            return itertools.islice(values, None if kind.__len__(item) <= _LONGEST_CONTAINER else _ITEMS_OF_DATA)  # type: ignore[attr-defined]
    return ()


def _attributes(item: Any) -> list[Any]:
    try:
        attributes = dict(object.__getattribute__(item, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for kind in type(item).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if type(slot) is types.MemberDescriptorType:
                    try:
                        attributes[name] = slot.__get__(item)
                    except AttributeError:  # not assigned yet
                        continue
    return _by_name(attributes)


def _by_name(attributes: Any) -> list[Any]:
    # Pickling may reorder attributes.
    return [attributes[name] for name in sorted(attributes, key=str)]
