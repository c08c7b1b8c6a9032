"""Arrays and tensors as raw bytes and a description, for a pickler."""

import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from voxfeed.util import compat

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_bytes(array: np.ndarray, keep_overlap: bool) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """The elements as flat uint8, and the strides that lay them out (None for C order). Copies only to close gaps.

    With `keep_overlap`, a broadcast or sliding-window view stays as small as the memory behind it.
    """
    if not array.flags.c_contiguous and min(array.strides) >= 0:
        span = array.itemsize + sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
        if span == array.nbytes or (keep_overlap and span < array.nbytes):
            first = array[(slice(0, 1),) * array.ndim].reshape(1).view(np.uint8)
            return as_strided(first, (span,), (1,)), array.strides
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8), None


def rebuild_array(data: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> np.ndarray:
    return np.ndarray(shape, dtype, data, 0, strides)


def rebuild_tensor(data: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data, 0, strides))


def reduce_tensor(tensor: torch.Tensor, describe: Callable[[np.ndarray], tuple]) -> Any:
    """Pickle a tensor's own elements, where torch would pickle the whole storage behind it."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        return compat.reduce_tensor_subclass(tensor, _reinterpret)
    try:
        return rebuild_tensor, describe(tensor.numpy())
    except (TypeError, RuntimeError):  # NumPy has no such dtype, layout or flag
        pass
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    values = tensor.detach().resolve_conj().resolve_neg()
    bits = values.view(_INTEGER_OF_SIZE.get(values.element_size(), values.dtype))
    return _reinterpret, (bits, tensor.dtype, tensor.requires_grad)


def _reinterpret(bits: torch.Tensor, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return bits.view(dtype).requires_grad_(requires_grad)


def reduce_file_view(array: np.ndarray) -> Any:
    """Pickle a view of an `np.memmap` as its place in the file, or give None if `array` is not one."""
    root: Any = array
    while getattr(root, "base", None) is not None and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not root.filename or not array.size:
        return None
    if not _still_names_its_file(root):
        return None
    start = array.ctypes.data - root.ctypes.data
    place = (os.fspath(root.filename), "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    return _map_file_view, (place, type(array), (array.shape, array.dtype, start, array.strides))


def _still_names_its_file(mapped: Any) -> bool:
    """False once the file was deleted or replaced, when only the map has the values."""
    if not os.path.isfile(mapped.filename):
        return False
    address = mapped.ctypes.data - mapped.offset % mmap.ALLOCATIONGRANULARITY
    try:
        target = os.readlink(f"/proc/self/map_files/{address:x}-{address + _whole_pages(len(mapped.base)):x}")
    except OSError:  # this system does not tell
        return True
    return not target.endswith(" (deleted)")


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


@functools.cache  # views of one file share one map, since each map holds a descriptor
def _map_file(path: str, mode: Any, offset: int, size: int) -> np.memmap:
    return np.memmap(path, np.uint8, mode, offset, (size,))


def _map_file_view(place: tuple, kind: type, layout: tuple) -> np.ndarray:
    shape, dtype, start, strides = layout
    view: np.ndarray = np.ndarray(shape, dtype, _map_file(*place), start, strides).view(kind)
    if kind is np.memmap:
        vars(view).update(vars(_map_file(*place)))
    return view


def reduce_shared_tensor(tensor: torch.Tensor) -> Any:
    """Pickle a tensor after `share_memory_()` so that both sides still see each other's writes, or give None."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or not tensor.is_shared():
        return None
    storage: Any = tensor.untyped_storage()
    layout = tensor.dtype, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if isinstance(place := compat.shared_place(storage), tuple):
        return _map_shared_tensor, (compat.open_shared_by_name, place, *layout)
    if not os.path.exists(path := f"/proc/{os.getpid()}/fd/{place}") or not tensor.numel():
        return None
    return _map_shared_tensor, (_open_shared_file, (path, storage.nbytes()), *layout)


def _open_shared_file(path: str, nbytes: int) -> Any:
    return torch.UntypedStorage.from_file(path, True, nbytes)


def _map_shared_tensor(opener: Callable[..., Any], place: tuple, dtype: torch.dtype, layout: tuple) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(opener(*place), *layout)
