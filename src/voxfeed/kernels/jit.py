"""How kernels are compiled: on first use, once for each combination of dtypes, and cached on disk."""

import ctypes
import functools
import gc
import pathlib
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from voxfeed.util import compat

# Numba's cache misses edits to what a kernel takes from another file, so these go into the name of each entry.
_SHARED = ("jit.py", "pointers.py", "rows.py", "fuse.py", "lower.py", "guard.py", "resample.py", "copy.py", "pread.py")
_EDITION = zlib.crc32(b"".join([pathlib.Path(__file__).with_name(name).read_bytes() for name in _SHARED]))


# Entry points that nothing calls would only lengthen the first run.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "no_rewrites": True}
_WITHOUT_ARRAYS: dict[str, Any] = _INNER | {"_nrt": False}
helper: Any = functools.partial(compat.numba_helper, forceinline=True, **_INNER)
subroutine: Any = functools.partial(compat.numba_helper, **_WITHOUT_ARRAYS)

_ARGUMENTS = (ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_CALLERS = {False: ctypes.CFUNCTYPE(*_ARGUMENTS), True: ctypes.PYFUNCTYPE(*_ARGUMENTS)}


class _Compiled:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        function.__qualname__ += f"_{_EDITION:x}"
        try:
            self._dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, so compile in each process
            self._dispatcher = numba.njit(**options)(function)
        self._results: list[Any] = []  # what keeps loaded code alive

    def _compile(self, signature: tuple[types.Type, ...]) -> Any:
        if (result := compat.numba_cached(self._dispatcher, signature)) is None:
            with global_compiler_lock:
                was_collecting = gc.isenabled()
                gc.disable()  # compiling makes many objects, and each full collection would walk all of torch's
                try:
                    self._dispatcher.compile(signature)
                finally:
                    if was_collecting:
                        gc.enable()
            result = self._dispatcher.overloads[signature]
        self._results.append(result)
        return result


class Kernel(_Compiled):
    """A compiled function of arrays and scalars.

    Numba would compile again for each layout and for read-only arrays. Typing every array as strided avoids
    that; inner loops get their speed back through `dense`.
    """

    def __init__(self, function: Callable[..., Any], fastmath: set[str] | bool = False) -> None:
        super().__init__(function, fastmath=fastmath, **_OPTIONS)
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple([(a.dtype, a.ndim) if isinstance(a, np.ndarray) else type(a) for a in arguments])
        compiled = self._compiled.get(key)
        if compiled is None:
            signature = tuple(_numba_type(argument) for argument in arguments)
            compiled = self._compiled[key] = self._compile(signature).entry_point
        return compiled(*arguments)


class Operation(_Compiled):
    """A compiled `function(words, other) -> int` with C's calling convention, so that compiled code can dispatch to it.

    An operation on voxels gets a null pointer as `other`, whose type is that of its input.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        super().__init__(function, **_WITHOUT_ARRAYS | {"no_cfunc_wrapper": False})
        self._addresses: dict[str, int] = {}
        self._callers: dict[bool, Any] = {}

    def address(self, dtype: str = "int64") -> int:
        if dtype not in self._addresses:
            result = self._compile((types.CPointer(types.int64), types.CPointer(getattr(types, dtype))))
            self._addresses[dtype] = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
        return self._addresses[dtype]

    def __call__(self, words: Any, other: Any = None, *, brief: bool = False) -> int:
        """Takes addresses or bytes. A brief call keeps the GIL, since getting it back would take longer."""
        if brief not in self._callers:
            self._callers[brief] = _CALLERS[brief](self.address())
        return self._callers[brief](words, other)


def summing_kernel(function: Callable[..., Any]) -> Kernel:
    """A kernel whose sums may be reordered, so that they vectorise. NaN and infinity keep their meaning."""
    return Kernel(function, fastmath={"reassoc", "nsz"})


def _numba_type(argument: Any) -> types.Type:
    if isinstance(argument, np.ndarray):
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "A")
    return numba.typeof(argument)


def _dense(typing_context: Any, array: Any) -> Any:
    """The same array, typed as C-contiguous so that loops over it vectorise. The caller knows that it is."""
    result = array.copy(layout="C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(builder, result, arguments[0])
        # Where LLVM can see how a row's address follows from an outer loop, it checks for overlap once for all rows.
        # That check fails on any negative stride, and every row then runs unvectorised. So the address is hidden.
        view = context.make_array(result)(context, builder, arguments[0])
        hidden = ir.FunctionType(view.data.type, [view.data.type])
        view.data = builder.asm(hidden, "", "=r,0", [view.data], side_effect=False)
        return compat.numba_value(view)

    return result(array), generate


dense: Any = intrinsic(_dense)
