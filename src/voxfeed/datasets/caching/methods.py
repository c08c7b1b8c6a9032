"""Which of a class's methods can run, going by the names that code mentions."""

import functools
import types
from typing import Any

from voxfeed.datasets.code_origin import names_used


def reached_methods(kind: type, names: set[str]) -> list[types.FunctionType]:
    return _reached_from(kind, frozenset(names.intersection(_methods(kind))))


@functools.lru_cache(maxsize=1024)
def _reached_from(kind: type, names: frozenset[str]) -> list[types.FunctionType]:
    """The methods that can run when those of these names are called."""
    methods, waiting = _methods(kind), sorted(names)
    for name in waiting:
        for method in methods[name]:
            waiting += [used for used in names_used(method.__code__) if used in methods and used not in waiting]
    return [method for name in waiting for method in methods[name]]


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> dict[str, list[types.FunctionType]]:
    """Without constructors, and without torch's, whose tables hold the weights."""
    methods: dict[str, list[types.FunctionType]] = {}
    for base in kind.__mro__:
        for name, member in () if str(base.__module__).startswith("torch.nn") else vars(base).items():
            if name not in ("__init__", "__post_init__") and (function := function_of(member)):
                methods.setdefault(name, []).append(function)
                if isinstance(inner := getattr(function, "__wrapped__", None), types.FunctionType):
                    methods[name].append(inner)
    return methods


def function_of(member: Any) -> types.FunctionType | None:
    if isinstance(member, property | functools.cached_property):
        member = member.fget if isinstance(member, property) else member.func
    elif isinstance(member, staticmethod | classmethod | functools._lru_cache_wrapper):
        member = member.__wrapped__
    return member if isinstance(member, types.FunctionType) else None
