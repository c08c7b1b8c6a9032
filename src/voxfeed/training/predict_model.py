"""Calling the user's model for a prediction, and checking what it returns."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from voxfeed.batching.device import resolve_device
from voxfeed.datasets.stages.batched import Models
from voxfeed.errors import UsageError

Run = Callable[[torch.Tensor], torch.Tensor]


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.shape[1] == 1:
        raise UsageError('predict: the softmax of the model\'s one channel is 1 everywhere. Use activation="sigmoid".')
    return logits.softmax(1)


_ACTIVATIONS: dict[str, Run] = {"sigmoid": torch.sigmoid, "softmax": _softmax}


@contextlib.contextmanager
def running(model: Any, activation: Any, device: Any) -> Iterator[Run]:
    """A function from a batch to (B, C, Z, Y, X) values. Afterwards the model's mode and device are as before."""
    if not callable(model):
        raise UsageError(f"predict takes the model first, then the volume, but got a {type(model).__name__} first.")
    if not (activation is None or callable(activation) or (isinstance(activation, str) and activation in _ACTIVATIONS)):
        raise UsageError(f'predict: activation={activation!r} must be "sigmoid", "softmax", a function or None.')
    owner = model.__self__ if inspect.ismethod(model) else model
    module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
    weights = list(itertools.chain(module.parameters(), module.buffers()))
    home = weights[0].device if weights else None
    target = home if home is not None and device == "auto" else resolve_device(device)
    dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)

    def run(batch: torch.Tensor) -> torch.Tensor:
        output = model(batch.to(target).to(dtype))
        output = _with_z(activation(output) if callable(activation) else output, batch)
        return _ACTIVATIONS[activation](output.float()) if isinstance(activation, str) else output

    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    moves = home is not None and home != target
    try:
        if moves:
            module.to(target)
        with contextlib.suppress(NotImplementedError):  # an exported module has no modes
            module.eval()
        with torch.no_grad(), Models((model, activation)).in_eval_mode():
            yield run
    finally:
        for part, mode in modes:
            part.training = mode
        if moves:
            module.to(home)


def _with_z(output: Any, batch: torch.Tensor) -> torch.Tensor:
    if not isinstance(output, torch.Tensor):
        key = repr(next(iter(output), "out")) if isinstance(output, dict) else "0"
        raise UsageError(
            f"predict: the model returned a {type(output).__name__}, not a tensor. Pick the prediction from it, as in "
            f"activation=lambda output: output[{key}]."
        )
    values = output.as_subclass(torch.Tensor)
    values = values[:, None] if values.ndim == 3 else values
    values = values[:, :, None] if values.ndim == 4 else values
    depth = batch.shape[2] if batch.ndim == 5 else 1
    if not (
        values.ndim == 5
        and values.numel()
        and len(values) == len(batch)
        and values.shape[2] in (1, depth)
        and values.shape[3:] == batch.shape[-2:]
    ):
        raise UsageError(
            f"predict: the model turned a batch of shape {tuple(batch.shape)} into {tuple(output.shape)}, but it must "
            "give channels for each voxel of each patch, or for each (y, x). If it shrinks them, end it with "
            "torch.nn.functional.interpolate."
        )
    return values
