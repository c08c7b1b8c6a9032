"""Moving batches to a device."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from voxfeed.batching.containers import contents, is_container, refill
from voxfeed.batching.split import STACKED
from voxfeed.errors import UsageError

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


def pin(batch: Any, device: torch.device | None = None) -> Any:
    """The batch in pinned memory, if there is an accelerator.

    Outside the training thread, give its CUDA `device`, or every rank starts a context on the first GPU.
    """
    if not torch.cuda.is_available() and not torch.xpu.is_available():
        return batch
    with torch.cuda.device(device if device is not None and device.type == "cuda" else -1):
        return _apply(_pinned, batch, lambda value: hasattr(value, "pin_memory"))


class Pending(NamedTuple):
    batch: Any
    copies: list[torch.Tensor]
    done: Any  # A CUDA event, or None if nothing was started.


class Transfer:
    """Copies batches to a device: on CUDA, from pinned memory on a side stream, while the model works.

    Make it in the training thread. `start` may run in any thread; `finish` runs in the one that uses the batch.
    """

    def __init__(self, device: Device) -> None:
        self.device = resolve_device(device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def start(self, batch: Any) -> Pending:
        if self._stream is None:
            return Pending(batch, [], None)  # MPS is not safe to use from two threads.
        copies = []

        def send(value: Any) -> Any:
            # Only what `finish` can hand over to another stream goes early.
            if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
                return value
            # torch keeps the pinned block until the copy ends, and the batch's own memory is free to reuse at once.
            sent = _pinned(value).to(self.device, non_blocking=True)
            copies.append(sent)
            return sent

        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            batch = _apply(send, batch, _can_move)
            return Pending(batch, copies, self._stream.record_event())

    def finish(self, pending: Pending) -> Any:
        if pending.done is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(pending.done)
            for tensor in pending.copies:
                tensor.record_stream(stream)  # Or the side stream would reuse its memory while the model reads it.
        return move(pending.batch, self.device)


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
    if isinstance(value, torch.Tensor):
        result = function(value)
        if hasattr(value, STACKED):
            setattr(result, STACKED, True)
        return result
    if accepts(type(value)):
        return function(value)
    if is_container(value):
        old = contents(value)
        new = [_apply(function, item, accepts) for item in old]
        return value if all(a is b for a, b in zip(old, new, strict=True)) else refill(value, new)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(clone, field.name, _apply(function, getattr(value, field.name), accepts))
        return clone
    return value
