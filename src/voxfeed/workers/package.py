"""The user's code for clean workers, pickled once into a nameless file that each of them maps."""

import contextlib
import functools
import importlib
import io
import math
import mmap
import os
import pickle
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from voxfeed.formats import opening
from voxfeed.memory.sizes import KIB
from voxfeed.util.introspect import path_to
from voxfeed.workers import arrays
from voxfeed.workers.modules import ModuleState, Origin, importing_may_wipe_a_log, origin_of, restore
from voxfeed.workers.obstacles import device_state
from voxfeed.workers.pickling import CACHED_FUNCTION, NotPortable, Pickler, Route, process_singletons, singleton
from voxfeed.workers.surroundings import Surroundings

_ALIGNMENT = 64
_INDEX_OFFSET = struct.Struct("=Q")  # the file's last bytes
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class UserCode(NamedTuple):
    code: Any
    dataset: Any = None  # for get_worker_info()
    worker_init_fn: Callable[[int], object] | None = None
    seed: int = 0


class Package:
    """`code` as it is now. Raises NotPortable, which names the part, unless all of it can be pickled."""

    def __init__(self, code: UserCode) -> None:
        stream = io.BytesIO()
        places: list[tuple[int, int]] = []

        def store(data: Any) -> None:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(data)
            places.append((start, len(data)))

        origins = functools.cache(functools.partial(origin_of, may_import=not importing_may_wipe_a_log()))
        pickler = _CodePickler(stream, store, origins)
        with contextlib.ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(_nameless_file())
                pickler.dump(code)
                pickler.module_state.offer(opening, "_registered", opening._registered)  # the user's own formats
                while found := pickler.module_state.take():
                    pickler.namespaces += [vars(owner) for owner, _, _ in found if not isinstance(owner, tuple)]
                    pickler.dump(found)
                pickler.dump(None)
                store(stream.getbuffer())
                index_offset = file.tell()
                pickle.dump((Surroundings.capture(pickler.module_state.source_files), places), file)
                file.write(_INDEX_OFFSET.pack(index_offset))
                file.flush()
            except NotPortable:
                raise
            except Exception as error:
                part = path_to(pickler.latest, code) or "a part of it"
                raise NotPortable(f"{part} cannot be sent to a worker ({type(error).__name__}: {error})") from error
            on_failure.pop_all()
        self.file, self._shared_tensors = file, pickler.shared_tensors
        self.route = pickler.route._replace(classes=pickler.sent_classes)

    def close(self) -> None:
        self.file.close()
        self._shared_tensors.clear()


def unpack(descriptor: int) -> UserCode:
    """Load a package in a worker. Its arrays are views of the file, copied page by page only if written to."""
    view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    (index_offset,) = _INDEX_OFFSET.unpack(view[-_INDEX_OFFSET.size :])
    surroundings, places = pickle.loads(view[index_offset:])
    surroundings.apply()
    *buffers, stream = (view[start : start + size] for start, size in places)
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
    contents = unpickler.load()
    for found in iter(unpickler.load, None):
        restore(found)
    return contents


class _CodePickler(Pickler):
    largest_inline = KIB // 2
    inline_allowance = math.inf
    keep_overlap = True

    def __init__(self, file: Any, store: Callable[[np.ndarray], object], origins: Callable[[Any], Origin]) -> None:
        super().__init__(file, store, Route({}, lambda module: origins(module) is Origin.BY_VALUE))
        self._is_imported = lambda module: origins(module) is Origin.IMPORTED
        self.latest: Any = None  # which is the culprit, if pickling fails
        self.namespaces: list[Any] = []  # of the modules and classes met so far
        self._singletons = {id(item): index for index, item in enumerate(process_singletons())}
        self.module_state = ModuleState(self._is_imported)
        self.shared_tensors: list[torch.Tensor] = []  # kept open for workers that start later

    def reducer_override(self, obj: Any) -> Any:
        kind, self.latest = type(obj), obj
        if id(obj) in self._singletons:
            return singleton, (self._singletons[id(obj)],)
        if kind is _GlobalsOf:
            return _globals_of, (obj.module,)
        if kind is not torch.device and (reason := device_state(obj)):
            raise NotPortable(reason, anywhere=True)
        if kind in _LOCKS and any(obj is value for namespace in self.namespaces for value in namespace.values()):
            return (threading.Lock, threading.RLock)[_LOCKS.index(kind)], ()  # as importing its module would make it
        if kind in (np.ndarray, np.memmap) and (reduced := arrays.reduce_file_view(obj)):
            return reduced
        if kind is torch.Tensor and (reduced := arrays.reduce_shared_tensor(obj)):
            self.shared_tensors.append(obj)
            return reduced
        if issubclass(kind, type | ModuleType) or kind in (FunctionType, CACHED_FUNCTION):
            self.module_state.visit(obj)
            self.namespaces.append(obj.__globals__ if kind is FunctionType else vars(obj))
        if kind is FunctionType:
            self._share_globals(obj.__globals__)
        return super().reducer_override(obj)

    def _share_globals(self, namespace: dict[str, Any]) -> None:
        """A lambda goes by value, but must see the same globals as the rest of a module that goes by name."""
        module = namespace.get("__name__", "")
        if self._is_imported(module) and namespace is vars(sys.modules[module]):
            self.globals_ref.setdefault(id(namespace), _GlobalsOf(module))


class _GlobalsOf(NamedTuple):
    module: str


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _nameless_file() -> BinaryIO:
    try:
        return open(os.memfd_create("voxfeed-code"), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile()
