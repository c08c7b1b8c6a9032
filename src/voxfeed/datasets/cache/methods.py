"""Which of a class's methods can run, going by the names that code mentions."""

import functools
import types
from typing import Any

from voxfeed.util import compat
from voxfeed.util.introspect import is_library_file, names_used

_CONSTRUCTORS = ("__init__", "__post_init__")
# Any other special method may be called without being named.
_NEVER_IMPLIED = {*_CONSTRUCTORS, "__new__", "__del__", "__repr__", "__len__", "__getstate__", "__setstate__"}


def reached_methods(kind: type, names: set[str]) -> list[types.FunctionType]:
    return _reached_from(kind, frozenset(names.intersection(methods_of(kind))))


def constructors(kind: type) -> list[types.FunctionType]:
    return [method for name in _CONSTRUCTORS for method in methods_of(kind).get(name, ())]


@functools.lru_cache(maxsize=1024)
def _reached_from(kind: type, names: frozenset[str]) -> list[types.FunctionType]:
    """The methods that can run when those of these names are called."""
    methods = {name: found for name, found in methods_of(kind).items() if name not in _NEVER_IMPLIED}
    waiting = sorted(name for name in methods if name in names or name.endswith("__"))
    for name in waiting:
        for method in methods[name]:
            used = names_used(method.__code__)
            if "getattr" in used and not is_library_file(method.__code__.co_filename):
                used = list(methods)
            waiting += [other for other in used if other in methods and other not in waiting]
    return [method for name in waiting for method in methods[name]]


@functools.lru_cache(maxsize=1024)
def methods_of(kind: type) -> dict[str, list[types.FunctionType]]:
    """Without torch's, whose tables hold the weights."""
    methods: dict[str, list[types.FunctionType]] = {}
    for base in kind.__mro__:
        for name, member in () if str(base.__module__).startswith("torch.nn") else vars(base).items():
            if function := function_of(member):
                methods.setdefault(name, []).append(function)
                if isinstance(inner := getattr(function, "__wrapped__", None), types.FunctionType):
                    methods[name].append(inner)
    return methods


def function_of(member: Any) -> types.FunctionType | None:
    if isinstance(member, property | functools.cached_property):
        member = member.fget if isinstance(member, property) else member.func
    elif isinstance(member, staticmethod | classmethod | compat.LruCached):
        member = member.__wrapped__
    return member if isinstance(member, types.FunctionType) else None
