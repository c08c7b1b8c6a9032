"""A fingerprint of the user's code and of all that it can reach: the safety net beneath `version=`."""

import contextlib
import functools
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, MappingView
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.cache.fingerprint import Fingerprint, attributes_of
from voxfeed.datasets.cache.methods import constructors, function_of, is_parameter, methods_of, reached_methods
from voxfeed.datasets.cache.own_state import ANY, Place, uses_of
from voxfeed.datasets.cache.stamps import guessed_stamps
from voxfeed.formats.array import is_tensor
from voxfeed.util.introspect import is_library_file, names_used
from voxfeed.util.tags import tag_name

_ENTRY_POINTS = frozenset({"__call__", "__getitem__", "__getattr__", "__enter__", "__exit__", "forward"})
# Objects of these packages hold the state of a process, and nothing that decides a value.
_VOLATILE = re.compile(
    r"(_?(thread|threading|io|queue|random|weakref|pytest|socket|asyncio)|os|logging|loguru|multiprocessing|concurrent"
    r"|itertools|tempfile|tqdm|rich|wandb|IPython|ipykernel|unittest|numpy\.random)(\.|$)"
)
# Other files that code names are as likely to be its logs.
_DATA_FILE = re.compile(
    r".*\.(np[yz]|nii|gz|dcm|ima|tiff?|png|jpe?g|bmp|webp|h(df)?5|mat|mh[ad]|nrrd|raw|fits?|mrc|parquet|[ct]sv"
    r"|pth?|ckpt|onnx|safetensors|pkl)",
    re.IGNORECASE,
)
_DRAWS = re.compile(
    r"rand|rng|rvs|dropout|bernoulli|multinomial|poisson|shuffle|noise|gumbel|OneOf|^(Generator|r?sample)$"
    r"|(^|_)(normal|uniform|exponential|cauchy|geometric)_?$",
    re.IGNORECASE,
)
_ABSENT: Any = object()


class CodeState(NamedTuple):
    digest: str
    draws: bool  # whether it seems to take random numbers, whose seeds depend on a sample's index
    weights: list[tuple[Any, int]]  # each tensor, and how often it had been written

    def weights_changed(self) -> bool:
        return any(tensor._version != version for tensor, version in self.weights)


def code_state(code: Any, *, in_eval_mode: bool = False, is_source: bool = False) -> CodeState:
    written: set[tuple[int, Any]] = set()
    names = set(_ENTRY_POINTS)
    while True:
        walk = _CodeFingerprint(written, names, in_eval_mode, is_source)
        walk.add(code)
        if not walk.is_outdated and all(reached_methods(kind, names) == found for kind, found in walk.reached.items()):
            return CodeState(walk.digest(), any(map(_DRAWS.search, walk.names | walk.kinds)), walk.weights)


class _CodeFingerprint(Fingerprint):
    """Leaves out what the code itself writes to, which `written` holds as the id of a holder and a key in it."""

    def __init__(self, written: set[tuple[int, Any]], names: set[str], in_eval_mode: bool, is_source: bool) -> None:
        super().__init__(guesses_paths=True)
        self.names = names  # all that the code met so far mentions
        self.reached: dict[type, list[types.FunctionType]] = {}  # by the user's class: the methods that went in
        self.kinds: set[str] = set()
        self.weights: list[tuple[Any, int]] = []
        self.is_outdated = False  # something went in before it was known to be written to
        self._written, self._in_eval_mode, self._is_source = written, in_eval_mode, is_source
        self._variables: set[int] = set()
        self._followed: set[tuple[int, str]] = set()

    def _guess_path(self, text: str) -> None:
        if _DATA_FILE.fullmatch(text) or (self._is_source and text.strip("./~")):
            found = guessed_stamps(text, folders=self._is_source)
            self._guesses_left = max(0, self._guesses_left - max(1, len(found)))
            self._add_stamps([stamp for stamp in found if _DATA_FILE.fullmatch(stamp[0])])

    def _add_contents(self, value: Any) -> None:
        self.kinds.add(type(value).__name__)
        if (id(value), ANY) in self._written:
            return
        if (original := _uncompiled(value)) is not None:
            self.add(original)
            return
        if is_tensor(value) and not sys.modules["torch"].nn.parameter.is_lazy(value) and not value.is_inference():
            self.weights.append((value, value._version))
        super()._add_contents(value)

    def _add_items(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        if written := self._written:
            items = [(key, value) for key, value in items if (id(holder), key) not in written]
        super()._add_items(holder, items)

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.CodeType:
            self._add_bytecode(value)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            self.names.add(name := getattr(value, "__name__", ""))
            self._note_method(value.__self__, name)
            self.add((getattr(value, "__func__", None) or value.__qualname__, value.__self__))
        elif isinstance(value, functools.partial):
            if isinstance(value.func, types.FunctionType):
                given = dict(zip(value.func.__code__.co_varnames, value.args, strict=False)) | value.keywords
                self._note_writes(value.func, given)
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, types.ModuleType):
            self._tokens.append(value.__name__)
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
        elif not (_VOLATILE.match(str(kind.__module__)) or isinstance(value, Iterator) or kind.__name__ == "Generator"):
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        if _is_torchs(value, "torch.jit", "ScriptModule"):
            self.add((dict(value.state_dict()), getattr(value, "code", None), self._in_eval_mode or value.training))
            return
        for name in _ENTRY_POINTS:
            self._note_method(value, name)
        self.add(type(value))
        holds_pixels = str(type(value).__module__).startswith(("PIL.", "SimpleITK."))
        if not holds_pixels:
            super()._add_object(value)
        if holds_pixels or not (hasattr(type(value), "__slots__") or hasattr(value, "__dict__")):
            with contextlib.suppress(Exception):  # an extension type shows its state only to pickle, if at all
                self.add(value.__reduce_ex__(2)[1:3])

    def _attributes(self, value: Any) -> list[tuple[str, Any]]:
        attributes = super()._attributes(value)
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
        for base in filter(_is_users, kind.__mro__):
            self.reached[kind], members = reached, []
            for name, member in sorted(vars(base).items()):
                if (function := function_of(member)) is not None:
                    members.append((name, function if function in reached else function.__code__))
                elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                    members.append((name, member))
            self._add_items(base, members)

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_users = not is_library_file(code.co_filename)
        names = names_used(code) if is_users else []
        self.names.update(names)
        self.kinds.add(function.__name__)
        self._note_writes(function, _defaults(function))
        self.add(code if is_users else (function.__module__, function.__qualname__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # which is there for super(), and makes no instance
                self._add_variable(cell, None, _contents(cell), names)
        if is_users:
            self.add(_defaults(function))
            self._add_items(function, sorted(vars(function).items()))
        for name in names:
            self._add_variable(function.__globals__, name, function.__globals__.get(name, _ABSENT), names)

    def _add_variable(self, holder: Any, key: str | None, value: Any, names: list[str]) -> None:
        if value is _ABSENT or (id(holder), key) in self._written:
            return
        self._variables.add(id(holder))
        self.add((key, value))
        if isinstance(value, type) and _is_users(value):  # the code may make one
            self.add(constructors(value))
        if isinstance(value, types.ModuleType) and not is_library_file(vars(value).get("__file__") or "<frozen "):
            for name in names:  # of the user's own module, the parts that the function mentions
                if not name.startswith("__"):
                    rest = [other for other in names if other != name]
                    self._add_variable(vars(value), name, vars(value).get(name, _ABSENT), rest)

    def _add_bytecode(self, code: types.CodeType) -> None:
        self._tokens.append((code.co_code, code.co_exceptiontable, code.co_names, code.co_argcount))
        self.add(code.co_consts)

    def _note_method(self, instance: Any, name: str) -> None:
        kind: Any = type(instance)
        if (methods := methods_of(kind).get(name)) and (id(instance), name) not in self._followed:
            self._followed.add((id(instance), name))
            for method in methods:
                self._note_writes(method, dict.fromkeys(method.__code__.co_varnames[:1], instance))

    def _note_writes(self, function: types.FunctionType, arguments: dict[str, Any]) -> None:
        """Follows only the methods of objects that it can find: a name alone, such as `load`, proves nothing."""
        uses = uses_of(function.__code__)
        for place in uses.written:
            if (target := _target(function, arguments, place)) is None:
                continue
            holder, key = target
            is_setting = place not in uses.counters and is_parameter(type(holder), key)  # such as a default filled in
            if not is_setting and (id(holder), key) not in self._written:
                self._written.add((id(holder), key))
                self.is_outdated |= id(holder) in self._seen or id(holder) in self._variables
        for place in uses.attributes:
            if target := _target(function, arguments, place):
                self._note_method(*target)


def _target(function: types.FunctionType, arguments: dict[str, Any], place: Place) -> tuple[Any, Any] | None:
    code, variable, steps = function.__code__, place[0], place[1:]
    if variable in code.co_varnames or variable in code.co_cellvars:
        return _resolve(arguments.get(variable), steps) if steps else None
    if variable in code.co_freevars:
        cell = (function.__closure__ or ())[code.co_freevars.index(variable)]
        return _resolve(_contents(cell), steps) if steps else (cell, None)
    return _resolve(function.__globals__.get(variable), steps) if steps else (function.__globals__, variable)


def _uncompiled(value: Any) -> Any:
    """What torch.compile or Numba was given. Their wrappers hold the compiler's state, which no two runs share."""
    kind = type(value)
    if kind is types.FunctionType:
        return vars(value).get("_torchdynamo_orig_callable")
    if kind.__name__ == "OptimizedModule":
        return value._orig_mod
    return getattr(value, "py_func", None) if str(kind.__module__).startswith("numba.") else None


def _resolve(holder: Any, steps: Place) -> tuple[Any, Any] | None:
    """The object that a place lies in, and its key there."""
    for step in steps[:-1]:
        parts = holder if isinstance(holder, dict) else {**attributes_of(holder), "__class__": type(holder)}
        holder = parts.get(step)
    if isinstance(holder, np.ndarray):
        return holder, ANY
    if holder is None or (steps[-1] is ANY and not isinstance(holder, dict | list | set | deque)):
        return None
    return vars(holder) if isinstance(holder, types.ModuleType) else holder, steps[-1]


def _is_torchs(value: Any, module: str, name: str) -> bool:
    """Without importing torch."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__" or (module := sys.modules.get(kind.__module__)) is None:
        return True
    return not is_library_file(vars(module).get("__file__") or "<frozen ")


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(given) | (function.__kwdefaults__ or {})


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


def _columns(table: Any) -> Any:
    """The values of a data frame or a series, whose attributes are mostly caches."""
    if hasattr(type(table), "to_pydict"):
        return table.to_pydict()
    if hasattr(type(table), "columns"):
        return [(name, _columns(table[name])) for name in table.columns]
    if hasattr(type(table), "to_numpy"):
        return np.array(table), np.array(getattr(table, "index", ())) if hasattr(type(table), "iloc") else None
    return None
