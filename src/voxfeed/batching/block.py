"""One array of a batch: its dtype, its padded shape, and the writing of each sample's row."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from voxfeed.batching.ragged import Field
from voxfeed.errors import UsageError
from voxfeed.util.windows import Shape, largest_shape
from voxfeed.volume.volume import Volume

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_TO_TORCH = {either: same for same, dtype in _TO_NUMPY.items() for either in (dtype, dtype.newbyteorder())}
_NOT_PROMOTED = {torch.uint16, torch.uint32, torch.uint64}  # by torch, unless beside a float


def is_numeric(value: Any) -> bool:
    """Whether this is a Volume, a dense tensor or an array that can become a tensor."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return isinstance(value, Volume) or (isinstance(value, np.ndarray) and value.dtype in _TO_TORCH)


def is_bare(value: Any) -> bool:
    """Whether a numeric value is only its numbers, with no subclass, graph or device that a copy would lose."""
    if not isinstance(value, torch.Tensor):
        return True
    return type(value) is torch.Tensor and value.is_cpu and not (value.requires_grad or value.is_quantized)


class Block:
    """The stack of some bare sources, each padded at the end of every axis up to the largest."""

    def __init__(self, sources: Sequence[Any], shapes: list[Shape], field: Field) -> None:
        self.sources = sources
        self.shapes = shapes
        even = shapes.count(shapes[0]) == len(shapes)
        self.row_shape = shapes[0] if even else largest_shape(shapes)
        lazy = {kind for kind in set(map(type, sources)) if issubclass(kind, Volume)}
        self.lazy = [row for row, source in enumerate(sources) if type(source) in lazy]  # the rows that are rendered
        self.has_more = not even or len(self.lazy) < len(sources)  # to write than those
        self.dtype = _common_dtype({source.dtype for source in (sources if self.has_more else set(sources))})
        self.nbytes = len(sources) * math.prod(self.row_shape) * self.dtype.itemsize
        # NumPy copies, because it lets go of the GIL and starts no threads. Types that it lacks travel as their bits.
        self.carrier = _TO_NUMPY[self.dtype] if self.dtype in _TO_NUMPY else np.dtype(f"i{self.dtype.itemsize}")
        if not even or (field.pads and field.pad_value_is_own):
            self._padding = self._carried(torch.full((), checked_pad_value(field, self.dtype), dtype=self.dtype))

    def view(self, buffer: np.ndarray) -> np.ndarray:
        return buffer.view(self.carrier).reshape(len(self.sources), *self.row_shape)

    def tensor(self, rows: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(rows)
        return tensor if tensor.dtype is self.dtype else tensor.view(self.dtype)

    def write(self, rows: np.ndarray, row: int) -> None:
        """Its padding, and its values unless they are a Volume's."""
        source, shape, out = self.sources[row], self.shapes[row], rows[row, ...]
        if shape != self.row_shape:
            for axis, size in enumerate(shape):
                before = (slice(None),) * axis
                out[(*before, slice(size, None))] = self._padding
                out = out[(*before, slice(size))]
        if not isinstance(source, Volume):
            out[...] = self._carried(source)

    def _carried(self, source: np.ndarray | torch.Tensor) -> np.ndarray:
        if not isinstance(source, torch.Tensor):
            return source
        if source.dtype not in _TO_NUMPY:
            source = source.to(self.dtype).view(_TO_TORCH[self.carrier])
        return source.numpy(force=True)


def stack_alike(values: Sequence[Any]) -> torch.Tensor | None:
    """Plain tensors or plain arrays stacked in one call, or None if they differ in a way that needs a closer look."""
    try:
        if isinstance(values[0], torch.Tensor):
            return torch.stack(tuple(values))
        if len({(value.dtype, value.shape) for value in values}) == 1:
            return torch.from_numpy(np.array(values, _TO_NUMPY[_TO_TORCH[values[0].dtype]], order="C"))
    except RuntimeError:
        pass
    return None


def to_tensor(array: Any) -> torch.Tensor:
    """A copy of a numeric array, whatever its strides and byte order."""
    return torch.from_numpy(np.asarray(array).astype(_TO_NUMPY[_TO_TORCH[array.dtype]], order="C"))


def checked_pad_value(field: Field, dtype: torch.dtype) -> Any:
    """The field's pad value. Wrapping or truncating it would turn padding into a real label."""
    value = field.pad_value
    if dtype.is_floating_point or dtype.is_complex:
        if abs(value) <= torch.finfo(dtype).max or not abs(value) < math.inf:
            return float(value)
    else:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if low <= value <= high and value == int(value):
            return int(value)
    example = f"pad_value={{{field.name!r}: 0, ...}}" if field.path else "pad_value=0"
    raise UsageError(
        f"{field} is {str(dtype).removeprefix('torch.')}, which cannot hold pad_value={value!r}. Give it a value "
        f"that fits, as in {example}, convert it to a wider dtype, or mask the padding with return_shapes=True."
    )


def _common_dtype(dtypes: set[Any]) -> torch.dtype:
    """The dtype that torch.stack gives, or NumPy's where torch refuses (uint16 beside int16, as DICOM has them)."""
    found = {dtype if isinstance(dtype, torch.dtype) else _TO_TORCH[dtype] for dtype in dtypes}
    if len(found) > 1:  # NumPy cannot convert to bfloat16.
        found = {dtype if dtype in _TO_NUMPY else torch.float32 for dtype in found}
    is_float = any(dtype.is_floating_point for dtype in found) and not any(dtype.is_complex for dtype in found)
    if len(found) > 1 and found & _NOT_PROMOTED and not is_float:
        return _TO_TORCH[np.result_type(*(_TO_NUMPY[dtype] for dtype in found))]
    return functools.reduce(torch.promote_types, sorted(found, key=lambda dtype: not dtype.is_floating_point))
