"""Every use of another library's private names. `tests/util/test_compat.py` has a test for each.

Libraries are imported where they are used, so that importing voxfeed loads none of them.
"""

import contextlib
import ctypes
import functools
import importlib.util
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Python


def is_held_by_this_thread(lock: Any) -> bool:
    """Of a `threading.RLock`."""
    return lock._is_owned()


def base_interpreter() -> str:
    """Python's own program, which a virtual environment's only launches."""
    return sys._base_executable  # type: ignore[attr-defined]


def new_csv_parser() -> Any:
    """A second instance of the module beneath `csv`, which has its own limit on a cell's length."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(parser := importlib.util.module_from_spec(spec))
    return parser


LruCached: Any = type(functools.cache(id))


# NumPy


def default_generators() -> tuple[random.Random, np.random.RandomState]:
    """The objects behind `random.random` and `np.random.rand`."""
    return random._inst, np.random.mtrand._rand  # type: ignore[attr-defined]


def bit_generator_of(generator: np.random.RandomState) -> Any:
    return generator._bit_generator


# torch


def torch_collating() -> Any:
    """The module with `default_collate_fn_map` and the functions in it."""
    from torch.utils.data._utils import collate

    return collate


def numpy_seed_of_worker(base_seed: int, number: int) -> Any:
    from torch.utils.data._utils import worker

    return worker._generate_state(base_seed, number)


def worker_info(number: int, workers: int, seed: int, dataset: Any) -> Any:
    from torch.utils.data._utils import worker

    return worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    """What `torch.utils.data.get_worker_info` gives from now on."""
    from torch.utils.data._utils import worker

    worker._worker_info = info


def default_store() -> Any:
    import torch.distributed

    return torch.distributed.distributed_c10d._get_default_store()


def uncompiled(value: Any) -> Any:
    """The function or module that `torch.compile` made this of, or None."""
    if type(value).__name__ == "OptimizedModule":
        return value._orig_mod
    return vars(value).get("_torchdynamo_orig_callable")


def is_compiled(function: Any) -> bool:
    """`torch.compiler.disable` wraps a function too, and compiles nothing."""
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def reduce_tensor_subclass(tensor: Any, rebuild: Callable[..., Any]) -> Any:
    """As torch pickles it, but with dense elements as the call `rebuild(plain tensor, dtype, requires_grad)`."""
    import torch

    reduced = tensor.__reduce_ex__(5)
    if reduced[0] is torch._tensor._rebuild_from_type_v2:
        own, kind, _, state = reduced[1]
        if own.__name__ in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            with torch._C.DisableTorchFunctionSubclass():
                plain, requires_grad = tensor.detach(), tensor.requires_grad
            return reduced[0], (rebuild, kind, (plain, plain.dtype, requires_grad), state)
    return reduced


def shared_place(storage: Any) -> int | tuple:
    """The descriptor of a shared storage, or under the "file_system" strategy what `open_shared_by_name` takes."""
    try:
        return storage._get_shared_fd()
    except RuntimeError:
        return storage._share_filename_cpu_()


def open_shared_by_name(*place: Any) -> Any:
    import torch

    return torch.UntypedStorage._new_shared_filename_cpu(*place)


# Numba. Both uses only save time, so any other release does without them.

_KNOWN_NUMBA = {(0, 68)}


def numba_helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compiled once for each combination of types, and not again for each constant that it is called with."""
    import numba

    if numba.version_info[:2] not in _KNOWN_NUMBA:
        return numba.njit(**options)(function)
    dispatcher: Any = numba.njit(pipeline_class=_helper_compiler(), **options)(function)
    template, unliteral = dispatcher.get_call_template, numba.types.unliteral
    dispatcher.get_call_template = lambda given, named: template([unliteral(kind) for kind in given], named)

    def add_overload(result: Any) -> None:
        name = object()  # in place of the entry point, by which callers look it up
        dispatcher.targetctx.insert_user_function(name, result.fndesc, [result.library])
        dispatcher.overloads[tuple(result.signature.args)] = result._replace(entry_point=name)

    dispatcher.add_overload = add_overload
    return dispatcher


@functools.cache
def _helper_compiler() -> type:
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler

    class Unlinked(JITCodeLibrary):
        """Numba would optimise a helper and make machine code of it, and then again inside each caller."""

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

    class HelperCompiler(Compiler):
        def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
            rest[2].no_compile = True
            super().__init__(typing, target, Unlinked(target.codegen(), "helper"), *rest)

    return HelperCompiler


def numba_cached(dispatcher: Any, signature: tuple) -> Any:
    """From the disk cache, without the half second that Numba would first spend on its compiler; or None."""
    import numba
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.runtime import rtsys

    if numba.version_info[:2] in _KNOWN_NUMBA:
        with global_compiler_lock, contextlib.suppress(Exception):
            rtsys.initialize(dispatcher.targetctx)
            return dispatcher._cache._load_overload(signature, dispatcher.targetctx)
    return None


def numba_value(structure: Any) -> Any:
    """For an intrinsic to return."""
    return structure._getvalue()


# Others


def gzip_reader(stream: Any, buffer_bytes: int) -> Any:
    """isal's, whose `readinto` inflates straight into the buffer."""
    from isal import isal_zlib

    return isal_zlib._GzipReader(stream, buffer_bytes)


@functools.cache
def codec_function(codec: str, name: str) -> int:
    """The address of a function of the C library that imagecodecs has for a codec, or 0 if it is not exported."""
    try:
        function = ctypes.CDLL(importlib.import_module(f"imagecodecs._{codec}").__file__)[name]
    except (ImportError, OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def read_hdf5_chunk(dataset: Any, corner: tuple[int, ...]) -> tuple[int, bytes]:
    """Under h5py's lock. Older releases leave that out of this one call, and give threads each other's chunks."""
    from h5py._objects import phil

    with phil:
        return dataset.id.read_direct_chunk(corner)


def nd2_frame_offsets(file: Any) -> dict[int, int]:
    """No public name tells where a frame lies, or whether it is there."""
    return file._rdr._frame_offsets


def additional_targets(transform: Any) -> dict[str, str]:
    """Of a transform of albumentations."""
    return transform._additional_targets
