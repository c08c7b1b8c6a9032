"""The user's code: telling it from libraries, and walking over what it refers to without running any of it."""

import functools
import importlib.metadata
import itertools
import json
import os
import re
import site
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_VOXFEED = os.path.dirname(os.path.dirname(__file__)) + os.sep
# People build these from source or install them from a file, and they are libraries all the same.
_FRAMEWORKS = frozenset({"numpy", "scipy", "numba", "pillow", "torch", "torchvision", "torchaudio", "triton"})

_MOST_OBJECTS = 20_000
# A longer container is data, not a chain of transforms; only its first items are looked at.
_LONGEST_CONTAINER = 256
_ITEMS_OF_DATA = 4
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, types.ModuleType)


@functools.lru_cache(maxsize=16384)
def is_library_file(path: str) -> bool:
    """Whether the source at `path` is Python's, voxfeed's, or that of a distribution which came from an index.

    A project that was installed from a folder, a local file or a repository is the user's, wherever it lies.
    """
    if path.startswith(("<frozen ", _VOXFEED)):
        return True
    if path.startswith("<"):
        return False
    file = PurePath(os.path.abspath(path))
    if file.is_relative_to(_STANDARD_LIBRARY):
        first = file.relative_to(_STANDARD_LIBRARY).parts[0].partition(".")[0]
        if first in sys.stdlib_module_names or first.startswith(("lib-dynload", "_sysconfigdata", "test")):
            return True
    roots = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}
    package = next((each for each in reversed(file.parents) if _is_package(each)), file)
    folders = [each for each in package.parents if each == package.parent or str(each) in roots]
    return any(_is_installed_library(folder, package.relative_to(folder).as_posix()) for folder in folders)


def is_users(item: types.ModuleType | types.FunctionType | type) -> bool:
    """Whether this module, function or class is the user's own. Scripts, notebooks and installed projects are."""
    if isinstance(item, types.FunctionType):
        return not is_library_file(item.__code__.co_filename)
    module = item if isinstance(item, types.ModuleType) else sys.modules.get(item.__module__)
    if module is None:
        return True
    attributes = _instance_dict(module)
    name = str(attributes.get("__name__"))
    if name == "__main__":
        return True
    if isinstance(path := attributes.get("__file__"), str) and os.path.dirname(path):
        return not is_library_file(path)
    if parent := sys.modules.get(name.rpartition(".")[0]):  # made by its parent, as an extension's submodules are
        return parent is not module and is_users(parent)
    if "__path__" in attributes:  # a namespace package holds nothing but its modules, each of which is judged alone
        return True
    return attributes.get("__spec__") is None and name not in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def _is_package(folder: PurePath) -> bool:
    return os.path.exists(folder / "__init__.py")


@functools.lru_cache(maxsize=4096)
def _is_installed_library(folder: PurePath, package: str) -> bool:
    """`package` is the path from `folder` to an outermost package or a lone module."""
    first = package.partition("/")[0].partition(".")[0]
    listed = re.compile(rf"^(\.\./)?{re.escape(package)}(/|,|$)", re.MULTILINE)
    named_alike = list(importlib.metadata.distributions(name=first, path=[str(folder)])) if first else []
    for distribution in itertools.chain(named_alike, importlib.metadata.distributions(path=[str(folder)])):
        if files := distribution.read_text("RECORD") or distribution.read_text("installed-files.txt"):
            owns = package in files and bool(listed.search(files))
        else:
            # A system's packages list no files. Nor does the egg-info that a build leaves beside a project's source.
            is_installed = not distribution.read_text("SOURCES.txt") or str(folder) in site.getsitepackages()
            tops = (distribution.read_text("top_level.txt") or "").split()
            owns = is_installed and (first in tops or distribution in named_alike)
        if owns:
            return not _is_project(distribution)
    return False


def _is_project(distribution: importlib.metadata.Distribution) -> bool:
    """Installers write `direct_url.json` for what did not come from an index. Conda's is left from its build."""
    text = distribution.read_text("direct_url.json")
    installer = (distribution.read_text("INSTALLER") or "").strip()
    if not text or installer in ("conda", "debian", "rpm") or distribution.name.lower() in _FRAMEWORKS:
        return False
    origin = json.loads(text)
    return "archive_info" not in origin or origin["url"].startswith("file:")


class Reference(NamedTuple):
    """One step of the walk: `holder` keeps `value` under `key`.

    The holder of a global is its module's `__dict__`, and that of a variable in a closure is the cell.
    """

    holder: Any
    key: Any
    value: Any
    is_remote: bool = False  # reached by an import inside a function, or through a module inside a module


def reachable(code: Any, ends: tuple[type, ...] = ()) -> Iterator[Any]:
    """The objects that `code` holds or names, nearest first, without looking inside tensors or the types `ends`.

    The order is the same for any copy of `code`, and decides which seed each of its generators gets.
    """
    ends = (*ends, getattr(sys.modules.get("torch"), "Tensor", np.ndarray))
    seen: dict[int, Any] = {id(code): code}
    waiting, remote = deque([code]), deque[Any]()

    def meet(value: Any) -> None:
        if len(seen) < _MOST_OBJECTS and id(value) not in seen and not issubclass(type(value), _LEAVES):
            seen[id(value)] = value
            waiting.append(value)

    while waiting:
        yield (item := waiting.popleft())
        for reference in () if issubclass(type(item), ends) else references(item, sample_data=True):
            (remote.append if reference.is_remote else meet)(reference.value)
        while remote and not waiting:
            meet(remote.popleft())


def references(item: Any, *, sample_data: bool = False) -> Iterator[Reference]:
    """What `item` refers to directly. With `sample_data`, a long container gives only its first few items."""
    kind = type(item)
    pairs: Iterable[tuple[Any, Any]]
    if kind is types.FunctionType:
        return _function_references(item)
    if kind in (types.MethodType, types.BuiltinMethodType):
        pairs = ("__self__", item.__self__), ("__func__", getattr(item, "__func__", None))
    elif kind in (staticmethod, classmethod):
        pairs = [("__func__", item.__func__)]
    elif kind is property:
        pairs = [("fget", item.fget)]
    elif issubclass(kind, functools.partial):
        pairs = ("func", item.func), ("args", item.args), ("keywords", item.keywords)
    elif issubclass(kind, type):
        pairs = *_by_name(vars(item)), *(("__bases__", base) for base in item.__bases__)
    else:
        pairs = *_contents(item, sample_data), *_by_name(attributes_of(item)), ("__class__", kind)
    return (Reference(item, key, value) for key, value in pairs)


def path_to(target: Any, code: Any) -> str | None:
    """How `code` reaches `target`, such as "CFG.log", starting from the nearest variable or object of the user's."""
    leading_to: dict[int, Reference] = {}
    for item in reachable(code):
        for reference in references(item, sample_data=True):
            leading_to.setdefault(id(reference.value), reference)
    path = ""
    while (step := leading_to.pop(id(target), None)) and target is not code:
        target = step.holder
        if type(target) is types.CellType or (type(target) is dict and "__builtins__" in target):
            return f"{step.key}{path}"
        path = (f"[{step.key!r}]" if type(target) in (dict, list, tuple) else f".{step.key}") + path
        if is_users(kind := target if isinstance(target, type) else type(target)):
            return kind.__name__ + path
    return path.lstrip(".") or None


def attributes_of(item: Any) -> dict[str, Any]:
    """Its `__dict__` and slots."""
    attributes = {str(name): value for name, value in _instance_dict(item).copy().items()}
    for kind in type(item).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    attributes[name] = slot.__get__(item)
                except AttributeError:  # not assigned yet
                    continue
    return attributes


def names_used(code: types.CodeType) -> list[str]:
    """The globals, attributes and imports that `code` and the functions inside it name, in a fixed order."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += names_used(constant)
    return list(dict.fromkeys(names))


def _function_references(function: types.FunctionType) -> Iterator[Reference]:
    """Of a library's function, only the closure: that is where a decorator keeps the user's function."""
    enclosed = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            enclosed.append(Reference(cell, name, cell.cell_contents))
        except ValueError:  # not assigned yet
            continue
    yield from enclosed
    if not is_users(function):
        return
    yield Reference(function, "__defaults__", function.__defaults__)
    yield Reference(function, "__kwdefaults__", function.__kwdefaults__)
    names, namespace = names_used(function.__code__), function.__globals__
    entered: set[int] = set()
    for name in names:
        if name in namespace:
            yield Reference(namespace, name, namespace[name])
            yield from _module_references(namespace[name], names, set(), is_remote=False)
    package = namespace.get("__package__")
    imported = [sys.modules.get(each) for name in names for each in (name, f"{package}.{name}")]
    for value in (*(each.value for each in enclosed), *(function.__defaults__ or ()), *imported):
        yield from _module_references(value, names, entered, is_remote=True)


def _module_references(module: Any, names: list[str], entered: set[int], is_remote: bool) -> Iterator[Reference]:
    """Of one of the user's modules, the parts that a function mentions."""
    if type(module) is types.ModuleType and id(module) not in entered and is_users(module):
        entered.add(id(module))
        namespace = vars(module)
        for name in names:
            if name in namespace:
                yield Reference(namespace, name, namespace[name], is_remote)
                yield from _module_references(namespace[name], names, entered, is_remote=True)


def _contents(item: Any, sample_data: bool) -> Iterable[tuple[Any, Any]]:
    kind: Any
    for kind in (dict, list, tuple):
        if issubclass(type(item), kind):
            pairs = dict.items(item) if kind is dict else enumerate(kind.__iter__(item))
            is_data = sample_data and kind.__len__(item) > _LONGEST_CONTAINER
            return itertools.islice(pairs, _ITEMS_OF_DATA if is_data else None)
    return ()


def _instance_dict(item: Any) -> dict[Any, Any]:
    try:
        attributes = object.__getattribute__(item, "__dict__")
        return attributes if type(attributes) is dict else dict(attributes)
    except (AttributeError, TypeError):
        return {}


def _by_name(attributes: Any) -> list[tuple[Any, Any]]:
    # Pickling may reorder attributes.
    return [(name, attributes[name]) for name in sorted(attributes, key=str)]
