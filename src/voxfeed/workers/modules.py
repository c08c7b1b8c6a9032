"""How a module's functions and classes reach a worker: by name, or by value.

Libraries go by name. So do the user's own modules, with the globals that the code uses set to the trainer's values,
as a fork would have had them. What a worker cannot import, or would import differently, goes by value.
"""

import abc
import enum
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import psutil

from voxfeed.util.introspect import is_library_file, names_used

_SETTING_TYPES = (bool, int, float, str, type(None), PurePath)


class Origin(enum.Enum):
    LIBRARY = enum.auto()
    USER = enum.auto()
    DOUBTFUL = enum.auto()  # importable, but a test module, or edited since the trainer started
    UNIMPORTABLE = enum.auto()


def origin_of(name: str | None) -> Origin:
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return Origin.UNIMPORTABLE
    attributes = getattr(module, "__dict__", {})
    path = attributes.get("__file__")
    if not isinstance(path, str):
        if parent := (name or "").rpartition(".")[0]:  # a namespace, or made by its parent, as torch._C._nn is
            return Origin.LIBRARY if origin_of(parent) is Origin.LIBRARY else Origin.USER
        if "__path__" in attributes:
            return Origin.USER
        return Origin.LIBRARY if attributes.get("__spec__") or name in sys.stdlib_module_names else Origin.UNIMPORTABLE
    if is_library_file(path) or not path.endswith(".py"):
        return Origin.LIBRARY
    spec = _find_afresh(name or "")
    if spec is None or not spec.origin or os.path.realpath(spec.origin) != os.path.realpath(path):
        return Origin.UNIMPORTABLE
    if type(attributes.get("__loader__")).__module__.startswith("_pytest") or _edited_since_start(path):
        return Origin.DOUBTFUL
    return Origin.USER


def _find_afresh(name: str) -> ModuleSpec | None:
    """What `import name` would find in a process that has not imported it yet."""
    first, *rest = name.split(".")
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(first, None) for finder in finders)), None)
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        try:
            spec = PathFinder.find_spec(f"{spec.name}.{part}", list(spec.submodule_search_locations))
        except (KeyError, AttributeError):  # a namespace whose parent was never imported
            return None
    return spec


def _edited_since_start(path: str) -> bool:
    try:
        return os.stat(path).st_mtime > _start_time()
    except OSError:  # inside an archive
        return False


@functools.cache
def _start_time() -> float:
    return psutil.Process().create_time()


class ModuleState:
    """Finds the globals and class attributes, in modules that go by name, that the pickled code can reach."""

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._visited: dict[int, Any] = {}
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._offered: set[tuple[int, str]] = set()
        self._found: list[tuple[Any, str, Any]] = []
        self.source_files: set[str] = set()

    def visit(self, item: Any) -> None:
        """Note that the code refers to this function, class or module."""
        if id(item) in self._visited:
            return
        self._visited[id(item)] = item
        if isinstance(item, ModuleType):
            if self._is_users(item.__name__):
                self._modules.append(item)
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, type) and self._is_users(item.__module__):
            self._visit_class(item)
        if not isinstance(item, type | ModuleType):
            for wrapped in _wrapped_by(item):
                self.visit(wrapped)

    def take(self) -> list[tuple[Any, str, Any]]:
        """The (module or class, name, value) found since the last call. Pickling them may find more."""
        while True:
            progress = len(self._visited), len(self._offered)
            for module in list(self._modules):
                for name, value in list(vars(module).items()):
                    if not name.startswith("__") and (name in self._names or isinstance(value, _SETTING_TYPES)):
                        self.offer(module, name, value)
            if progress == (len(self._visited), len(self._offered)):
                found, self._found = self._found, []
                return found

    def _visit_function(self, function: FunctionType) -> None:
        if is_library_file(function.__code__.co_filename):
            return
        self.source_files.add(function.__code__.co_filename)
        names = names_used(function.__code__)
        self._names.update(names)
        module, package = function.__globals__.get("__name__", ""), function.__globals__.get("__package__")
        for name in (module, *names, *(f"{package}.{name}" for name in names)):  # with the imports in its body
            if name in sys.modules:
                self.visit(sys.modules[name])
        if self._is_users(module) and "<" not in function.__code__.co_qualname:
            self._offer_defaults(function, module)

    def _offer_defaults(self, function: FunctionType, module: str) -> None:
        """In `def f(options=OPTIONS)`, the default and the global must remain one object."""
        shared = set(map(id, list(function.__globals__.values())))
        owner = _DefaultsOf(module, function.__code__.co_qualname, function.__code__.co_firstlineno)
        for key, value in (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()):
            if id(value) in shared and type(value) is not object and not isinstance(value, _SETTING_TYPES):
                self._found.append((owner, str(key), value))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self.visit(base)
        for name, value in list(vars(kind).items()):
            if isinstance(value, FunctionType) and not self._is_users(value.__module__):
                if not is_library_file(value.__code__.co_filename) and value.__module__ in sys.modules:
                    self.offer(kind, name, value)  # patched in from a script or a test
            elif hasattr(type(value), "__get__"):
                self.visit(value)
            elif not name.startswith("__") and type(kind) in (type, abc.ABCMeta):
                self.offer(kind, name, value)

    def offer(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) in self._offered:
            return
        self._offered.add((id(owner), name))
        if _is_defined_as(owner, name, value):
            self.visit(value)
        elif type(value) is not object:  # a sentinel has no state, and may be a library's
            self._found.append((owner, name, value))


class _DefaultsOf(NamedTuple):
    """A function's default values, by keyword or position. It is found by its code, as decorators may hide it."""

    module: str
    qualified_name: str
    line: int

    def set(self, key: str, value: Any) -> None:
        namespace = vars(importlib.import_module(self.module))
        for item in gc.get_objects():  # few: those from before the fork are frozen
            if type(item) is not FunctionType or item.__globals__ is not namespace:
                continue
            if (item.__code__.co_qualname, item.__code__.co_firstlineno) != (self.qualified_name, self.line):
                continue
            if key.isdigit():
                defaults = enumerate(item.__defaults__ or ())
                item.__defaults__ = tuple(value if index == int(key) else old for index, old in defaults)
            else:
                item.__kwdefaults__ = {**(item.__kwdefaults__ or {}), key: value}


def restore(found: list[tuple[Any, str, Any]]) -> None:
    """In a worker, set what `ModuleState.take` found."""
    for owner, name, value in found:
        if isinstance(owner, _DefaultsOf):
            owner.set(name, value)
        else:
            setattr(owner, name, value)


def _is_defined_as(owner: Any, name: str, value: Any) -> bool:
    """Whether `value` is what a `def` or `class` statement of that name left in `owner`."""
    if not callable(value):
        return False
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    try:
        return bool(value.__name__ == name and value.__module__ == module)
    except Exception:  # any object's __getattr__
        return False


def _wrapped_by(item: Any) -> Iterator[Any]:
    """The functions behind a decorator or a descriptor."""
    if isinstance(item, property):
        yield item.fget
    elif isinstance(item, staticmethod | classmethod):
        yield item.__func__
    elif isinstance(item, functools.cached_property):
        yield item.func
    elif "__wrapped__" in getattr(item, "__dict__", ()):
        yield item.__wrapped__
    if isinstance(item, FunctionType):
        for cell in item.__closure__ or ():
            try:
                if isinstance(cell.cell_contents, FunctionType):
                    yield cell.cell_contents
            except ValueError:  # not assigned yet
                continue
