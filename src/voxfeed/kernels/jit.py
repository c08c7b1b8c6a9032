"""How kernels are compiled: once for each combination of dtypes, whatever the layout, and cached on disk.

Numba's cache misses edits to a callee in another file. After editing this one, delete `kernels/__pycache__`.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

helper: Any = numba.njit(nogil=True, error_model="numpy", forceinline=True)


class Kernel:
    """A compiled function of arrays and scalars.

    Numba would compile again for each layout and for read-only arrays. Typing every array as strided avoids
    that; inner loops get their speed back through `dense`.
    """

    def __init__(self, function: Callable[..., Any], fastmath: set[str] | bool = False) -> None:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
        try:
            self._dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, so compile in each process
            self._dispatcher = numba.njit(**options)(function)
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple([(a.dtype, a.ndim) if isinstance(a, np.ndarray) else type(a) for a in arguments])
        compiled = self._compiled.get(key)
        if compiled is None:
            signature = tuple(_numba_type(argument) for argument in arguments)
            compiled = self._compiled[key] = self._dispatcher.compile(signature)
        return compiled(*arguments)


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
        return arguments[0]

    return result(array), generate


dense: Any = intrinsic(_dense)
