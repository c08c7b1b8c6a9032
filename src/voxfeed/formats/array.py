"""Arrays, tensors, and any object with `shape`, `dtype` and slicing."""

import math
import sys
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.reader import Header, Reader, naming_errors
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window, relative, size_of, tiles

_SLICE_BYTES = 4 * MIB


class ArrayReader(Reader):
    """Refers to the array; it does not copy it."""

    def __init__(self, array: Any, axes: str | None = None) -> None:
        self._array = array = as_numpy(array)
        if is_tensorstore(array):  # a view keeps the indices that it had in the whole
            self._array = array = array.translate_to[0]
        self.name = f"{type(array).__name__} of shape {tuple(array.shape)}"
        self._axes = Axes.of(self.name, array.shape, axes)
        with naming_errors(self.name):
            dtype = value_dtype(self.name, getattr(array.dtype, "numpy_dtype", array.dtype))
        in_memory = isinstance(array, np.ndarray)
        scratch = 0 if in_memory else min(_SLICE_BYTES, math.prod(array.shape) * dtype.itemsize)
        meta = {"format": "array"} | self._axes.meta()
        self.header = Header(self._axes.shape, dtype, self._axes.planar, meta=meta, scratch=scratch)

    @property
    def _direct(self) -> np.ndarray | None:
        array = self._array
        is_plain = type(array) is np.ndarray and array.dtype == self.header.dtype and array.flags.aligned
        strides = self._axes.strides(array.strides) if is_plain else None
        return np.lib.stride_tricks.as_strided(array, self.header.shape, strides) if strides else None

    def as_stored(self) -> np.ndarray | None:
        """The array itself as (C, Z, Y, X), if it is contiguous in that order and of the header's dtype."""
        array = self._array
        plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype == self.header.dtype
        return array.reshape(self.header.shape) if plain and not self._axes.reorders else None

    def fill(self, window: Window, out: np.ndarray) -> None:
        for stored, target in self._axes.pieces(window, out):
            if isinstance(self._array, np.ndarray):
                target[...] = self._array[stored]
                continue
            for tile in tiles(stored, _SLICE_BYTES // out.itemsize):
                values = np.asarray(as_numpy(self._array[tile]))
                if values.shape != size_of(tile):
                    raise ReadError(f"{self.name}: slicing gave shape {values.shape} where {size_of(tile)} was asked.")
                target[relative(tile, stored)] = values


def is_of(value: Any, module: str, name: str) -> bool:
    """Whether it is of a library's class, without importing the library."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_tensor(value: Any) -> bool:
    return is_of(value, "torch", "Tensor")


def is_tensorstore(value: Any) -> bool:
    return is_of(value, "tensorstore", "TensorStore")


def as_numpy(value: Any) -> Any:
    """A tensor as a NumPy array, sharing its memory where it can; anything else as it is."""
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    tensor = value.detach().as_subclass(torch.Tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
