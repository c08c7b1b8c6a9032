"""How kernels are compiled: once for each combination of dtypes, whatever the layout, and cached on disk.

Numba's cache misses edits to a callee in another file. After editing this one, delete `kernels/__pycache__`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic

_KNOWN_INSIDES = {(0, 68)}  # the releases of Numba whose private parts `Kernel._load` has been tested with

# Entry points that nothing calls would only lengthen the first run.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
helper: Any = numba.njit(**_HELPER_OPTIONS)


class Kernel:
    """A compiled function of arrays and scalars.

    Numba would compile again for each layout and for read-only arrays. Typing every array as strided avoids
    that; inner loops get their speed back through `dense`.
    """

    def __init__(self, function: Callable[..., Any], fastmath: set[str] | bool = False) -> None:
        try:
            self._dispatcher = numba.njit(cache=True, fastmath=fastmath, **_OPTIONS)(function)
        except RuntimeError:  # no folder is writable, so compile in each process
            self._dispatcher = numba.njit(fastmath=fastmath, **_OPTIONS)(function)
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._loaded: list[Any] = []  # what keeps loaded code alive

    def __call__(self, *arguments: Any) -> Any:
        key = tuple([(a.dtype, a.ndim) if isinstance(a, np.ndarray) else type(a) for a in arguments])
        compiled = self._compiled.get(key)
        if compiled is None:
            signature = tuple(_numba_type(argument) for argument in arguments)
            compiled = self._compiled[key] = self._load(signature) or self._dispatcher.compile(signature)
        return compiled(*arguments)

    def _load(self, signature: tuple[types.Type, ...]) -> Callable[..., Any] | None:
        """From the disk cache, without the half second that Numba would first spend on setting up its compiler."""
        if numba.version_info[:2] not in _KNOWN_INSIDES:
            return None
        context = self._dispatcher.targetctx
        with global_compiler_lock, contextlib.suppress(Exception):
            rtsys.initialize(context)
            self._loaded.append(result := self._dispatcher._cache._load_overload(signature, context))
            return result.entry_point
        return None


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
        return view._getvalue()

    return result(array), generate


dense: Any = intrinsic(_dense)
