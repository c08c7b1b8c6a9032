"""The pickler of everything that passes between the trainer and a worker."""

import functools
import io
import marshal
import os
import pickle
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from voxfeed.datasets.seeding import global_generators
from voxfeed.errors import VoxfeedError
from voxfeed.memory.sizes import KIB
from voxfeed.workers import arrays

# Stands for the next out-of-band buffer. Being writable, it stops pickle from making the received one read-only.
_NEXT_BUFFER = pickle.PickleBuffer(bytearray())
CACHED_FUNCTION = type(functools.cache(len))
_BY_VALUE_LOCK = threading.Lock()

# A class that both sides have, but not by name, is a token. Sent back by value, it would overwrite its original.
_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
received_classes: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


class NotPortable(VoxfeedError):
    """Code that cannot run in these workers or, with `anywhere`, in any. The message says why."""

    def __init__(self, reason: str, anywhere: bool = False) -> None:
        super().__init__(reason)
        self.anywhere = anywhere


class Route(NamedTuple):
    """What a pickler knows about the process that will load its output."""

    classes: Mapping[type, str]  # those that the other side has already
    goes_by_value: Callable[[str | None], bool] = lambda module: False
    from_trainer: bool = True


TO_TRAINER = Route(received_classes, from_trainer=False)


def route_to_fork() -> Route:
    """Call just before forking. It gives a token to each class that pickle cannot name, such as a script's."""
    classes, waiting, seen = {}, [object], set()
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen and type(kind).__hash__ is not None:
                seen.add(id(kind))
                waiting.append(kind)
                name = vars(kind).get("__module__")  # which classes written in C do not have
                namespace = getattr(sys.modules.get(name), "__dict__", {}) if type(name) is str else None
                if namespace is not None and (name == "__main__" or namespace.get(kind.__name__) is not kind):
                    classes[kind] = _token_of(kind)
    return Route(classes)


def note_inherited_classes() -> None:
    """In a worker that was forked from the trainer."""
    received_classes.update(_tokens)


class Pickler(cloudpickle.Pickler):
    """cloudpickle, with large arrays and tensors handed to `store` as raw bytes."""

    largest_inline = 16 * KIB
    inline_allowance: float = 256 * KIB  # bounds what arrives before the receiver has found room for it
    keep_overlap = False

    def __init__(self, file: Any, store: Callable[[np.ndarray], object], route: Route) -> None:
        # Not a bound method: a cycle would keep the pickled objects alive until the next garbage collection.
        super().__init__(file, 5, functools.partial(_place_buffer, store, self.largest_inline))
        self.store = store
        self.route = route
        self.sent_classes: dict[type, str] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return NotImplemented if obj.dtype.hasobject else (arrays.rebuild_array, self._describe(np.asarray(obj)))
        if issubclass(kind, torch.Tensor):
            return arrays.reduce_tensor(obj, self._describe)
        if kind is FunctionType:
            if str(obj.__module__).startswith("voxfeed.") and _is_module_level(obj):  # in every message
                return NotImplemented
            return self._reduce_definition(obj, obj.__module__)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if kind is ModuleType:
            return self._reduce_definition(obj, obj.__name__)
        if kind is CodeType:  # cloudpickle may drop the file's name, which tracebacks and warnings need
            return marshal.loads, (marshal.dumps(obj),)
        if kind is CACHED_FUNCTION and ("<" in obj.__qualname__ or self.route.goes_by_value(obj.__module__)):
            return _cache_function, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:  # holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        return NotImplemented

    def _describe(self, array: np.ndarray) -> tuple:
        dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
        size = array.nbytes
        if size <= self.largest_inline and size <= self.inline_allowance:
            self.inline_allowance -= size
            return bytearray(array.tobytes()), dtype, array.shape, None
        data, strides = arrays.raw_bytes(array, self.keep_overlap)
        self.store(data)
        return _NEXT_BUFFER, dtype, array.shape, strides

    def _reduce_class(self, kind: type) -> Any:
        if token := self.route.classes.get(kind):
            return _class_of, (token,)
        reduced = self._reduce_definition(kind, kind.__module__)
        if reduced is NotImplemented or len(reduced) < 6 or not self.route.from_trainer:
            return reduced
        token = self.sent_classes[kind] = _token_of(kind)
        make, arguments, state, _, _, set_state = reduced
        return make, arguments, (token, kind.__qualname__, set_state, state), None, None, _finish_class

    def _reduce_definition(self, definition: Any, module_name: str | None) -> Any:
        reduce = self.dispatch_table[ModuleType] if type(definition) is ModuleType else super().reducer_override
        module = sys.modules.get(module_name or "")
        if not isinstance(module, ModuleType) or not self.route.goes_by_value(module_name):
            return reduce(definition)
        # cloudpickle's registry is global and the user's too, so it is changed for a moment only.
        with _BY_VALUE_LOCK:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return reduce(definition)
            cloudpickle.register_pickle_by_value(module)
            try:
                return reduce(definition)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def dumps(value: Any, route: Route) -> tuple[bytes, list[np.ndarray]]:
    """A pickle, and the buffers that `pickle.loads` needs with it."""
    file = io.BytesIO()
    buffers: list[np.ndarray] = []
    Pickler(file, buffers.append, route).dump(value)
    return file.getvalue(), buffers


def process_singletons() -> tuple[Any, ...]:
    """Objects of which each process has its own. A copy of the generator behind `randint` would escape seeding."""
    return *global_generators(), os.environ, sys.stdout, sys.stderr


def singleton(index: int) -> Any:
    return process_singletons()[index]


def _place_buffer(store: Callable[[np.ndarray], object], largest_inline: int, buffer: pickle.PickleBuffer) -> bool:
    """Whether `buffer` stays in the pickle. Other libraries, such as Arrow, offer theirs too."""
    if buffer is _NEXT_BUFFER:
        return False
    if buffer.raw().nbytes <= largest_inline:
        return True
    store(np.frombuffer(buffer.raw(), np.uint8))
    return False


def _is_module_level(function: FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function


def _cache_function(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def _token_of(kind: type) -> str:
    if (token := _tokens.get(kind)) is None:
        token = _tokens.setdefault(kind, uuid.uuid4().hex)
        _classes[token] = kind
    return token


def _class_of(token: str) -> type:
    return _classes[token]


def _finish_class(kind: type, details: tuple) -> None:
    token, qualified_name, set_state, state = details
    set_state(kind, state)
    kind.__qualname__ = qualified_name
    _classes[token], received_classes[kind] = kind, token
    if kind.__module__ == "__main__" and "." not in qualified_name:
        setattr(sys.modules["__main__"], qualified_name, kind)  # for the user's own pickle files


def _renew_lock() -> None:
    global _BY_VALUE_LOCK
    _BY_VALUE_LOCK = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
