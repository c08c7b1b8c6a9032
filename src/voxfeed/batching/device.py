"""Moving batches to a device."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from voxfeed.batching.split import STACKED
from voxfeed.errors import UsageError
from voxfeed.util.tree import is_container, replaced

Device = str | int | torch.device


def resolve_device(device: Device) -> torch.device:
    """A device that exists. "auto" is the current CUDA device, else MPS, else the CPU.

    Call this in the training thread: each thread has a current CUDA device of its own.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f'device={device!r} is not a device. Give "auto", "cpu", "cuda:0" or a torch.device.'
        ) from error
    backend = getattr(torch, found.type, None)
    if found.type in ("cuda", "mps", "xpu") and backend is not None:
        count = backend.device_count()
        if (found.index or 0) >= count:
            raise UsageError(
                f'device={device!r} is not here: torch sees {count} {found.type} devices. Use "auto" or "cpu".'
            )
        if found.index is None and found.type != "mps":
            return torch.device(found.type, backend.current_device())
    return found


def move(batch: Any, device: Device) -> Any:
    """The batch with its tensors on the device. Objects that move like a tensor (a PackedSequence) move themselves."""
    target = device if isinstance(device, torch.device) else resolve_device(device)

    def to_target(value: Any) -> Any:
        if target.type == "mps" and isinstance(value, torch.Tensor) and value.dtype is torch.float64:
            value = value.float()  # MPS has no float64, which is what Python's floats collate to.
        return value.to(target)

    return _apply(to_target, batch, _can_move)


def called_on_device(
    function: Callable[[Any], Any], batch: Any, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """The function's result, on the CPU. Floating arrays are cast to `dtype` before they go to the device.

    One number a sample, such as a time or a weight, keeps its precision. So does an array that is only passed through.
    """
    cast: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def there(value: Any) -> Any:
        is_array = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1
        if not is_array or dtype in (None, value.dtype):
            return move(value, device)
        sent = move(value.to(dtype), device)
        cast[id(sent)] = sent, value
        return sent

    def back(value: Any) -> Any:
        result = value.to("cpu")
        if id(value) in cast:
            original = cast[id(value)][1]
            same = original.shape == result.shape and torch.allclose(original.to(dtype), result, 0, 0, equal_nan=True)
            return original if same else result
        return result

    return _apply(back, function(_apply(there, batch, _can_move)), _can_move)


def pin(batch: Any, device: torch.device | None = None) -> Any:
    """The batch in pinned memory, if there is an accelerator.

    Outside the training thread, give its CUDA `device`, or every rank starts a context on the first GPU.
    """
    if not torch.cuda.is_available() and not torch.xpu.is_available():
        return batch
    with torch.cuda.device(device if device is not None and device.type == "cuda" else -1):
        return _apply(_pinned, batch, lambda value: hasattr(value, "pin_memory"))


class Pending(NamedTuple):
    """A batch whose `copies` are on their way to a GPU until the CUDA event `done`."""

    batch: Any
    copies: list[torch.Tensor]
    done: Any


class Transfer:
    """What is done to batches ahead of their use: pinning, and on CUDA a copy on a side stream while the model works.

    Make it in the training thread. Its methods run in any thread, and `arrived` in the one that uses the batch.
    """

    def __init__(self, device: torch.device | None = None, pin_memory: bool = False) -> None:
        # Only CUDA copies early: MPS is not safe to use from two threads.
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None
        self._pins = pin_memory and device is None
        self._device = resolve_device("cuda") if self._pins and torch.cuda.is_available() else device

    def pin(self, batch: Any) -> Any:
        """The slow half, which takes none of the device's memory."""
        if self._stream is None:
            return pin(batch, self._device) if self._pins else batch
        with torch.cuda.device(self._device):
            return _apply(lambda value: _pinned(value) if _goes_early(value) else value, batch, _can_move)

    def start(self, batch: Any) -> Any:
        """Queues the copy of a pinned batch, unless that has been done."""
        if self._stream is None or isinstance(batch, Pending):
            return batch
        copies = []

        def send(value: Any) -> Any:
            if not _goes_early(value):
                return value
            copies.append(value.to(self._device, non_blocking=True))  # torch keeps the pinned block until it is copied
            return copies[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            sent = _apply(send, batch, _can_move)
            return Pending(sent, copies, self._stream.record_event()) if copies else batch


def arrived(batch: Any, device: torch.device) -> Any:
    """The batch on the device and ready for this thread's stream, whether or not a `Transfer` has started it."""
    if isinstance(batch, Pending):
        stream = torch.cuda.current_stream(device)
        stream.wait_event(batch.done)
        for tensor in batch.copies:
            tensor.record_stream(stream)  # Or the side stream would reuse its memory while the model reads it.
        batch = batch.batch
    return move(batch, device)


def _goes_early(value: Any) -> bool:
    """Only what `arrived` can hand over to another stream."""
    return type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided


def _can_move(value: Any) -> bool:
    # A quantity with units has a `to` as well.
    return hasattr(value, "to") and (hasattr(value, "cuda") or hasattr(value, "pin_memory"))


def _pinned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.pin_memory()
    if not value.is_cpu:
        return value
    expanded = value.layout is torch.strided and not value.is_nested and 0 in value.stride()
    return (value.contiguous() if expanded else value).pin_memory()


def _apply(function: Callable[[Any], Any], value: Any, accepts: Callable[[Any], bool]) -> Any:
    """The value with `function` applied to each part that `accepts` picks. Untouched containers are not copied."""

    def change(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            result = function(leaf)
            if hasattr(leaf, STACKED):
                setattr(result, STACKED, True)
            return result
        if accepts(type(leaf)):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            clone = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                if hasattr(leaf, field.name):
                    object.__setattr__(clone, field.name, _apply(function, getattr(leaf, field.name), accepts))
            return clone
        return leaf

    return replaced(value, change, lambda part: is_container(part) and not accepts(type(part)), copies=False)
