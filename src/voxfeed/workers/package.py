"""The user's code, pickled once into a nameless file that every worker maps."""

import contextlib
import importlib
import io
import itertools
import math
import mmap
import os
import pickle
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from voxfeed.errors import WorkerError
from voxfeed.formats import opening
from voxfeed.memory.sizes import KIB
from voxfeed.workers import arrays
from voxfeed.workers.modules import ModuleState, Origin, restore
from voxfeed.workers.pickling import CACHED_FUNCTION, NotPortable, Pickler, Route, process_singletons, singleton
from voxfeed.workers.surroundings import Surroundings

_ALIGNMENT = 64
_INDEX_OFFSET = struct.Struct("=Q")  # the file's last bytes
_ON_A_DEVICE = (torch.Tensor, torch.Generator, torch.UntypedStorage, torch.Stream)
_CUDA_ONLY = (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph)
_serials = itertools.count()


class Contents(NamedTuple):
    code: Any
    dataset: Any
    worker_init_fn: Callable[[int], object] | None
    seed: int


class Package:
    """A snapshot of `code`, as it is now. Raises NotPortable if it cannot be pickled, or holds CUDA state."""

    def __init__(
        self, code: Any, *, dataset: Any = None, worker_init_fn: Callable[[int], object] | None = None, seed: int = 0
    ) -> None:
        if os.name != "posix" or not sys.executable or getattr(sys, "frozen", False):
            raise NotPortable("worker processes need a Unix system and a Python interpreter to start")
        contents = Contents(code, dataset, worker_init_fn, int(seed))
        try:
            self._write(contents, (Origin.UNIMPORTABLE, Origin.DOUBTFUL))
        except _Unpicklable:  # perhaps only a global, such as a lock, that importing its module would make afresh
            self._write(contents, (Origin.UNIMPORTABLE,))
        self.serial = next(_serials)
        self.closed = False
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # pools, told to `forget` this package when it closes
        self._lock = threading.Lock()
        self._close_file = weakref.finalize(self, self._file.close)

    def open(self) -> int:
        """A new descriptor of the file, for `unpack`."""
        with self._lock:
            if self.closed:
                raise WorkerError("The code for the workers was closed before this call could start.")
            return os.dup(self._file.fileno())

    def close(self) -> None:
        """Free the shared memory. Workers let go of it as soon as they are idle."""
        with self._lock:
            self.closed = True
            self._close_file()
            self._shared_tensors.clear()
        for pool in list(self.holders):
            pool.forget(self)

    def _write(self, contents: Contents, by_value: tuple[Origin, ...]) -> None:
        route = Route(by_value, {}, from_trainer=True)
        stream = io.BytesIO()
        places: list[tuple[int, int]] = []

        def store(data: Any) -> None:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(data)
            places.append((start, len(data)))

        with contextlib.ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(_nameless_file())
                pickler = _CodePickler(stream, store, route)
                pickler.dump(contents)
                pickler.module_state.offer(opening, "_registered", opening._registered)  # the user's own formats
                while found := pickler.module_state.take():
                    pickler.dump([entry for entry in found if _can_pickle(entry, route)])
                pickler.dump(None)
                store(stream.getbuffer())
                index_offset = file.tell()
                pickle.dump((Surroundings.capture(pickler.module_state.source_files), places), file)
                file.write(_INDEX_OFFSET.pack(index_offset))
                file.flush()
            except NotPortable:
                raise
            except Exception as error:
                raise _Unpicklable(f"it cannot be pickled ({type(error).__name__}: {error})") from error
            on_failure.pop_all()
        route.classes = pickler.sent_classes
        self._file, self.route, self._shared_tensors = file, route, pickler.shared_tensors


def unpack(descriptor: int) -> Contents:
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


class _Unpicklable(NotPortable):
    pass


class _CodePickler(Pickler):
    largest_inline = KIB // 2
    inline_allowance = math.inf
    keep_overlap = True

    def __init__(self, file: Any, store: Callable[[np.ndarray], object], route: Route) -> None:
        super().__init__(file, store, route)
        by_name = {Origin.USER, Origin.DOUBTFUL}.difference(route.by_value)
        self._is_users = lambda module: route.origin_of(module) in by_name
        self._singletons = {id(item): index for index, item in enumerate(process_singletons())}
        self.module_state = ModuleState(self._is_users)
        self.shared_tensors: list[torch.Tensor] = []  # kept open for workers that start later

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) in self._singletons:
            return singleton, (self._singletons[id(obj)],)
        if kind is _GlobalsOf:
            return _globals_of, (obj.module,)
        _refuse_device_state(obj)
        if kind in (np.ndarray, np.memmap) and (reduced := arrays.reduce_file_view(obj)):
            return reduced
        if kind is torch.Tensor and (reduced := arrays.reduce_shared_tensor(obj)):
            self.shared_tensors.append(obj)
            return reduced
        if issubclass(kind, type | ModuleType) or kind in (FunctionType, CACHED_FUNCTION):
            self.module_state.visit(obj)
        if kind is FunctionType:
            self._share_globals(obj.__globals__)
        return super().reducer_override(obj)

    def _share_globals(self, namespace: dict[str, Any]) -> None:
        """A lambda goes by value, but must see the same globals as the rest of a module that goes by name."""
        module = namespace.get("__name__", "")
        if self._is_users(module) and namespace is vars(sys.modules[module]):
            self.globals_ref.setdefault(id(namespace), _GlobalsOf(module))


class _GlobalsOf(NamedTuple):
    module: str


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _refuse_device_state(obj: Any) -> None:
    kind = type(obj)
    if issubclass(kind, _CUDA_ONLY) or str(kind.__module__).partition(".")[0] == "cupy":
        raise NotPortable(f"it holds CUDA state (a {kind.__module__}.{kind.__name__})")
    device = obj if kind is torch.device else obj.device if issubclass(kind, _ON_A_DEVICE) else None
    if device is not None and device.type not in ("cpu", "meta"):
        what = f'torch.device("{device}")' if obj is device else f"a {kind.__name__} on {device}"
        raise NotPortable(f"it holds {device.type.upper()} state ({what})")


def _can_pickle(value: Any, route: Route) -> bool:
    """False for a global such as a lock or a connection, which keeps the value that importing its module gives."""
    try:
        _CodePickler(io.BytesIO(), len, route).dump(value)
    except NotPortable:
        raise
    except Exception:
        return False
    return True


def _nameless_file() -> BinaryIO:
    try:
        return open(os.memfd_create("voxfeed-code"), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile()
