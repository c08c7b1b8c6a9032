"""How a module's functions and classes reach a clean worker: by name, or by value.

Libraries go by name. So do the user's own modules, with the globals that the code uses set to the trainer's values.
What a worker cannot import, or would import differently or with harm, goes by value.
"""

import abc
import enum
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import psutil

from voxfeed.util.introspect import is_users, names_used, references

_SETTING_TYPES = (bool, int, float, str, type(None), PurePath)


class Origin(enum.Enum):
    LIBRARY = enum.auto()
    IMPORTED = enum.auto()
    BY_VALUE = enum.auto()


def origin_of(name: str | None, may_import: bool) -> Origin:
    module = sys.modules.get(name or "")
    if not name or module is None or name == "__main__":
        return Origin.BY_VALUE
    attributes = getattr(module, "__dict__", {})
    path = attributes.get("__file__")
    if not isinstance(module, ModuleType) or not is_users(module) or (path and not path.endswith(".py")):
        return Origin.LIBRARY
    if not path:
        return Origin.IMPORTED if "__path__" in attributes or "." in name else Origin.BY_VALUE
    spec = _find_afresh(name)
    is_found = spec is not None and spec.origin and os.path.realpath(spec.origin) == os.path.realpath(path)
    is_test = type(attributes.get("__loader__")).__module__.startswith("_pytest")
    return Origin.IMPORTED if may_import and is_found and not (is_test or _was_edited(path)) else Origin.BY_VALUE


def importing_may_wipe_a_log() -> bool:
    """Whether one of the user's modules seems to open a file for writing as it is imported."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    files = [getattr(handler, "stream", None) for logger in loggers for handler in getattr(logger, "handlers", ())]
    for name, module in sys.modules.copy().items():
        if name != "__main__" and type(module) is ModuleType:
            found = [value for value in vars(module).copy().values() if issubclass(type(value), io.IOBase)]
            files += found if found and is_users(module) else ()
    return any(
        str(getattr(file, "mode", "")).startswith(("w", "x")) and os.path.isfile(str(getattr(file, "name", "")))
        for file in files
    )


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


def _was_edited(path: str) -> bool:
    try:
        return os.stat(path).st_mtime > psutil.Process().create_time()
    except OSError:  # inside an archive
        return False


class ModuleState:
    """Finds the globals and class attributes, in modules that go by name, that the pickled code can reach."""

    def __init__(self, is_imported: Callable[[str], bool]) -> None:
        self._is_imported = is_imported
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
            if self._is_imported(item.__name__):
                self._modules.append(item)
        elif isinstance(item, type):
            if self._is_imported(item.__module__):
                self._visit_class(item)
        else:
            if isinstance(item, FunctionType) and is_users(item):
                self._visit_function(item)
            for holder, _, value, _ in references(item):
                if type(holder) is dict:  # a module's, which a function imports or names
                    if (module := sys.modules.get(holder.get("__name__", ""))) is not None:
                        self.visit(module)
                elif isinstance(value, FunctionType):  # behind a decorator or a descriptor
                    self.visit(value)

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
        self.source_files.add(function.__code__.co_filename)
        self._names.update(names_used(function.__code__))
        if self._is_imported(module := function.__globals__.get("__name__", "")):
            self.visit(sys.modules[module])
            if "<" not in function.__code__.co_qualname:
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
            if isinstance(value, FunctionType) and not self._is_imported(value.__module__):
                if is_users(value) and value.__module__ in sys.modules:
                    self.offer(kind, name, value)  # patched in from a script or a test
            elif hasattr(type(value), "__get__"):
                self.visit(value)
            elif not name.startswith(("__", "_abc_")) and type(kind) in (type, abc.ABCMeta):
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
