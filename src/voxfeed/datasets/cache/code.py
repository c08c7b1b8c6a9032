"""A fingerprint of the user's code and of all that it can reach: the safety net beneath `version=`."""

import contextlib
import functools
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.cache import changes
from voxfeed.datasets.cache.changes import ABSENT, History, Spot, Watch
from voxfeed.datasets.cache.fingerprint import Fingerprint, cached_properties
from voxfeed.datasets.cache.held_files import IN_KEY, NOTED, to_note
from voxfeed.datasets.cache.methods import constructors, function_of, reached_methods
from voxfeed.datasets.cache.stamps import Stamp, guessed_stamps
from voxfeed.formats.array import is_tensor
from voxfeed.util import compat
from voxfeed.util.introspect import attributes_of, is_users, names_used, references
from voxfeed.util.tags import tag_name, tag_of

_ENTRY_POINTS = frozenset({"__call__", "__getitem__", "__getattr__", "__enter__", "__exit__", "forward"})
# Objects of these packages hold the state of a process, and nothing that decides a value.
_VOLATILE = re.compile(
    r"(_?(thread|threading|io|queue|random|weakref|pytest|socket|asyncio)|os|logging|loguru|multiprocessing|concurrent"
    r"|itertools|tempfile|tqdm|rich|wandb|IPython|ipykernel|unittest|numpy\.random)(\.|$)"
)
_DRAWS = re.compile(
    r"rand|rng|rvs|dropout|bernoulli|multinomial|poisson|shuffle|noise|gumbel|OneOf|^(Generator|r?sample)$"
    r"|(^|_)(normal|uniform|exponential|cauchy|geometric)_?$",
    re.IGNORECASE,
)
_LOOKS_UP_BY_TEXT = frozenset({"getattr", "vars", "__dict__"})
# By the digest of code as it was found: the tables that it met already filled by other code, and the key it then got.
_keys_with_tables: dict[str, list[tuple[set[int], str]]] = {}


class CodeState(NamedTuple):
    digest: str
    draws: bool  # whether it seems to take random numbers, whose seeds depend on a sample's index
    weights: list[tuple[Any, int]]  # each tensor, and how often it had been written
    watch: Watch
    files: list[Stamp]  # that it holds, and that are not in the digest

    def weights_changed(self) -> bool:
        return any(tensor._version != version for tensor, version in self.weights)


def code_state(code: Sequence[Any], *, in_eval_mode: bool = False, is_source: bool = False) -> CodeState:
    watch = changes.watch_for(code)
    walk = _walked(code, in_eval_mode, is_source, spares_tables=True)
    key = digest = walk.digest()
    # A table that was filled under other settings may hold their results, which a new process would not have.
    tables = [history for history in walk.spared.values() if not history.only_counts]
    serials = {history.serial for history in tables}
    for met, key in [*reversed(_keys_with_tables.get(digest, ())), (set(), digest)]:
        if met <= serials and all(table.serial in met or key in table.made_under for table in tables):
            break
    else:
        key = _walked(code, in_eval_mode, is_source, spares_tables=False).digest()
        _keys_with_tables.setdefault(digest, []).append((serials, key))
    watch.aim([spot for _, spot in sorted(walk.spots.values(), key=lambda each: each[0])], key)
    return CodeState(key, any(map(_DRAWS.search, walk.names | walk.kinds)), walk.weights, watch, walk.files)


def _walked(code: Sequence[Any], in_eval_mode: bool, is_source: bool, spares_tables: bool) -> "_CodeFingerprint":
    """Again and again, until the names that the code mentions reach no further method."""
    names = set(_ENTRY_POINTS)
    while True:
        walk = _CodeFingerprint(names, in_eval_mode, is_source, spares_tables)
        walk.add(code)
        walk.add_the_rest()
        if all(reached_methods(kind, names) == found for kind, found in walk.reached.items()):
            return walk


class _CodeFingerprint(Fingerprint):
    """Sees every object as it was before the calls that have been observed. Stored keys fix the order of the walk."""

    def __init__(self, names: set[str], in_eval_mode: bool, is_source: bool, spares_tables: bool) -> None:
        super().__init__(guesses_paths=True)
        self.names = names  # all that the code met so far mentions
        self.reached: dict[type, list[types.FunctionType]] = {}  # by the user's class: the methods that went in
        self.kinds: set[str] = set()
        self.files: list[Stamp] = []
        self.weights: list[tuple[Any, int]] = []
        self.spots: dict[Any, tuple[int, Spot]] = {}  # what calls could change, and how deep it lies
        self.spared: dict[int, History] = {}
        self._in_eval_mode, self._is_source, self._spares_tables = in_eval_mode, is_source, spares_tables
        self._in_data = 0  # how many long containers lie around what is being added
        self._globals: set[tuple[int, str]] = set()  # that have gone in, by their namespace and name
        self._modules: dict[int, types.ModuleType] = {}  # the user's, however the code comes by them
        self._named: set[int] = set()  # the namespaces of those whose parts a function mentions
        self._held_classes: list[type] = []
        self._searched: dict[int, dict[str, Any]] = {}  # namespaces in which a function looks names up by their text

    def add_the_rest(self) -> None:
        """What one function may hand to another: of a module, whatever any of them names, and a class's constructor."""
        length = -1
        while length < (length := len(self._tokens)):
            for module in list(self._modules.values()):
                self._add_settings(vars(module))
            for namespace in list(self._searched.values()):
                for name in [name for name in self._plain_names if name in namespace]:
                    if (id(namespace), name) not in self._globals:
                        self._add_global(namespace, name, [])
            while self._held_classes:
                for constructor in constructors(self._held_classes.pop()):
                    if id(constructor) not in self._seen:
                        self.add(constructor)
        if self._is_source:
            self.add_plain_names()

    def _add_settings(self, namespace: dict[str, Any]) -> None:
        """All the data of a module that is only handed on, or that may be searched by a text."""
        is_whole = id(namespace) not in self._named or not _LOOKS_UP_BY_TEXT.isdisjoint(self.names)
        for name, value in sorted(namespace.items()):
            if (id(namespace), name) not in self._globals and not name.startswith("__"):
                is_named = name in self.names
                if isinstance(value, types.ModuleType | types.FunctionType | type):
                    counts = (is_named or name in self._plain_names) and is_users(value)
                else:
                    counts = is_named or is_whole
                if counts:
                    self._add_global(namespace, name, [])

    def _found(self, spot: Spot) -> changes.State | None:
        """Has the spot watched. Its state before the calls, or None if they have not changed it."""
        if not self._in_data:
            self.spots.setdefault((spot.name, spot.keys), (self._depth, spot))
        if (history := changes.history_of(spot)) is None or not (self._spares_tables or history.only_counts):
            return None
        state = changes.as_found(spot)
        if history.changes if spot.keys is None else not history.changes.keys().isdisjoint(spot.keys):
            self.spared[history.serial] = history
        return state

    def _state(self, spot: Spot) -> changes.State:
        return spot.state() if (found := self._found(spot)) is None else found

    def _members(self, container: Any) -> Any:
        if not isinstance(container, dict | list | deque | set):
            return container
        if (found := self._found(Spot(container, changes.items))) is None:
            return container
        return list(found.values()) if isinstance(container, list | deque) else found

    def _checksums(self, array: Any) -> list[int]:
        if changes.has_plain_data(array) and (found := self._found(Spot(array, changes.data))):
            return np.frombuffer(found[None], "u4").tolist()
        return super()._checksums(array)

    def _guess_path(self, text: str) -> None:
        if IN_KEY.fullmatch(text) or (self._is_source and text.strip("./~")):
            self._add_stamps(self._stamps_of(text))
        elif NOTED.fullmatch(text):
            self.files += guessed_stamps(text, folders=False)

    def _stamps_of(self, text: str) -> list[Stamp]:
        found = guessed_stamps(text, folders=self._is_source and bool(text.strip("./~")))
        self._guesses_left = max(0, self._guesses_left - max(1, len(found)))
        self.files += to_note(found, is_folder=bool(found) and os.path.isdir(os.path.expanduser(text)))
        return [stamp for stamp in found if IN_KEY.fullmatch(stamp[0])]

    def _add_contents(self, value: Any) -> None:
        self.kinds.add(type(value).__name__)
        if (original := _uncompiled(value)) is not None:
            self.add(original)
            return
        if is_tensor(value) and not sys.modules["torch"].nn.parameter.is_lazy(value) and not value.is_inference():
            self.weights.append((value, value._version))
        super()._add_contents(value)
        if is_tensor(value) or isinstance(value, np.ndarray | os.PathLike | set | frozenset | functools.partial):
            self._add_attached(value)

    def _add_attached(self, value: Any) -> None:
        """The attributes that the user gave to a value which counts by its content."""
        is_own = is_users(type(value))
        if attributes_of(value) and (is_own or is_tensor(value) or type(value) is functools.partial):
            state = self._state(Spot(value, attributes_of))
            if attached := sorted(item for item in state.items() if item[0][0] != "_"):
                self._add_items(attached)

    def _add_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        items = list(items)
        self._held_classes += [value for _, value in items if issubclass(type(value), type) and is_users(value)]
        self._in_data += (is_data := len(items) > changes.LONG)
        super()._add_items(items)
        self._in_data -= is_data

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.CodeType:
            self._add_bytecode(value)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            self.names.add(getattr(value, "__name__", ""))
            self.add((getattr(value, "__func__", None) or value.__qualname__, value.__self__))
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, types.ModuleType):
            self._tokens.append(value.__name__)
            if is_users(value):
                self._modules[id(value)] = value
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, MappingView):
            self.add(list(value))  # type: ignore[call-overload]
        elif package in ("pandas", "polars", "pyarrow") and (columns := _columns(value)) is not None:
            self.add(columns)
        elif package == "h5py":
            with contextlib.suppress(Exception):  # closed
                self.add_source(value.file.filename)
                self.add(value.name)
        elif not _is_volatile(value):
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        if _is_torchs(value, "torch.jit", "ScriptModule"):
            self.add((dict(value.state_dict()), getattr(value, "code", None), self._in_eval_mode or value.training))
            return
        self.add(type(value))
        holds_pixels = str(type(value).__module__).startswith(("PIL.", "SimpleITK."))
        if not holds_pixels:
            super()._add_object(value)
        if holds_pixels or not (hasattr(type(value), "__slots__") or hasattr(value, "__dict__")):
            with contextlib.suppress(Exception):  # an extension type shows its state only to pickle, if at all
                self.add(value.__reduce_ex__(2)[1:3])

    def _attributes(self, value: Any) -> list[tuple[str, Any]]:
        if tag_of(type(value)):
            return super()._attributes(value)
        state = self._state(Spot(value, attributes_of))
        # What a library's cached property holds follows from the rest. The user's may have been assigned.
        lazy = () if is_users(type(value)) else cached_properties(value)
        attributes = sorted(item for item in state.items() if item[0] not in lazy)
        if not _is_torchs(value, "torch.nn", "Module"):
            return attributes
        left_out = {"_compiled_call_impl", "training" * self._in_eval_mode}
        return [
            (name, list(item.values()) if "hook" in name and isinstance(item, dict) else item)  # its keys are serials
            for name, item in attributes
            if name not in left_out and (not isinstance(item, dict | set) or item)  # most of its tables are empty
        ]

    def _add_class(self, kind: type) -> None:
        self._tokens.append(tag_name(kind))
        reached = reached_methods(kind, self.names)
        for base in filter(is_users, kind.__mro__):
            self.reached[kind], members = reached, []
            for name, member in sorted(self._state(Spot(base, _class_members)).items()):
                if (function := function_of(member)) is not None:
                    members.append((name, function if function in reached else function.__code__))
                elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                    members.append((name, member))
            self._add_items(members)

    def _add_function(self, function: types.FunctionType) -> None:
        code, is_own = function.__code__, is_users(function)
        names = names_used(code) if is_own else []
        self.names.update(names)
        self.kinds.add(function.__name__)
        self.add(code if is_own else (function.__module__, function.__qualname__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # which is there for super(), and makes no instance
                self._add_variable(None, self._state(Spot(cell, changes.contents)).get(None, ABSENT), names)
        if is_own:
            self.add(_defaults(function))
            self._add_items(sorted(self._state(Spot(function, attributes_of)).items()))
            for name in names:
                self._add_global(function.__globals__, name, names)
            self._note_imports(function, names)
            if "globals" in names or "eval" in names:
                self._searched[id(function.__globals__)] = function.__globals__

    def _note_imports(self, function: types.FunctionType, names: list[str]) -> None:
        """The user's modules that it imports as it runs. One that a call was the first to import is not there yet."""
        package = function.__globals__.get("__package__")
        candidates = (*names, *(f"{package}.{name}" for name in names if package))
        imported = self._state(Spot(sys.modules, changes.items, candidates))
        namespaces = {id(reference.holder) for reference in references(function) if reference.is_remote}
        for module in imported.values():
            if id(getattr(module, "__dict__", None)) in namespaces:
                self._modules[id(module)] = module
                self._named.add(id(vars(module)))

    def _add_global(self, namespace: dict[str, Any], name: str, names: list[str]) -> None:
        self._globals.add((id(namespace), name))
        self._add_variable(name, self._state(Spot(namespace, changes.items, (name,))).get(name, ABSENT), names)

    def _add_variable(self, key: str | None, value: Any, names: list[str]) -> None:
        if value is ABSENT:
            return
        self.add((key, value))
        if isinstance(value, type) and is_users(value):  # the code may make one
            self.add(constructors(value))
        if isinstance(value, types.ModuleType) and is_users(value):
            if not vars(value).keys().isdisjoint(names):
                self._named.add(id(vars(value)))
            for name in names:  # of the user's own module, the parts that the function mentions
                if not name.startswith("__"):
                    self._add_global(vars(value), name, [other for other in names if other != name])

    def _add_bytecode(self, code: types.CodeType) -> None:
        self._tokens.append((code.co_code, code.co_exceptiontable, code.co_names, code.co_argcount))
        self.add(code.co_consts)


def _is_volatile(value: Any) -> bool:
    """The user's own classes never are, whatever they are called."""
    kind = type(value)
    if is_users(kind):
        return False
    is_generator = kind.__name__ == "Generator" and not _is_torchs(value, "torch.nn", "Module")
    return bool(_VOLATILE.match(str(kind.__module__))) or isinstance(value, Iterator) or is_generator


def _class_members(kind: type) -> changes.State:
    return dict(vars(kind))


def _uncompiled(value: Any) -> Any:
    """What torch.compile or Numba was given. Their wrappers hold the compiler's state, which no two runs share."""
    kind = type(value)
    if kind is types.FunctionType or kind.__name__ == "OptimizedModule":
        return compat.uncompiled(value)
    return getattr(value, "py_func", None) if str(kind.__module__).startswith("numba.") else None


def _is_torchs(value: Any, module: str, name: str) -> bool:
    """Without importing torch."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(given) | (function.__kwdefaults__ or {})


def _columns(table: Any) -> Any:
    """The values of a data frame or a series, whose attributes are mostly caches."""
    if hasattr(type(table), "to_pydict"):
        return table.to_pydict()
    if hasattr(type(table), "columns"):
        return [(name, _columns(table[name])) for name in table.columns]
    if hasattr(type(table), "to_numpy"):
        return np.array(table), np.array(getattr(table, "index", ())) if hasattr(type(table), "iloc") else None
    return None
