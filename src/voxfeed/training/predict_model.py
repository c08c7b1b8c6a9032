"""Calling the user's model for a prediction, and checking what it returns."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from voxfeed.datasets.models import Models
from voxfeed.errors import UsageError
from voxfeed.training.predict_patches import Sweep

Run = Callable[[torch.Tensor, Sweep], torch.Tensor]


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.shape[1] == 1:
        raise UsageError('predict: the softmax of the model\'s one channel is 1 everywhere. Use activation="sigmoid".')
    return logits.softmax(1)


_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"sigmoid": torch.sigmoid, "softmax": _softmax}


@contextlib.contextmanager
def running(model: Any, activation: Any, device: Any, flips: list[int]) -> Iterator[Run]:
    """A function from a sweep's batch to (B, C, Z, Y, X) scores, averaged over the models and the mirror images."""
    models = list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]
    if not models or not all(map(callable, models)):
        raise UsageError(
            f"predict takes the model, or a list of models, first and then the volume, but got a "
            f"{type(model).__name__}{' that is no such list' * isinstance(model, list | tuple)} first."
        )
    if not (activation is None or callable(activation) or (isinstance(activation, str) and activation in _ACTIVATIONS)):
        raise UsageError(f'predict: activation={activation!r} must be "sigmoid", "softmax", a function or None.')

    def run(batch: torch.Tensor, sweep: Sweep) -> torch.Tensor:
        # Axes count from the end, in the sweep's order. Across a lone slice there is nothing to mirror.
        axes = [sweep.axes.index(axis) - 3 for axis in flips]
        axes = [axis for axis in axes if axis != -3 or sweep.context or not sweep.is_sliced]
        mirrors = [list(some) for count in range(len(axes) + 1) for some in itertools.combinations(axes, count)]
        if len(placed) == len(mirrors) == 1:
            return _scores(models[0], placed[0](batch), activation)
        total = None
        for model, place in zip(models, placed, strict=True):
            patches = place(batch)
            if sweep.is_sliced:  # with its neighbours along the axis that they came from
                patches = patches.unflatten(1, (2 * sweep.context + 1, -1)).transpose(1, 2)
            for mirror in mirrors:
                mirrored = patches.flip(mirror)  # always a copy, which the model may change
                mirrored = mirrored.transpose(1, 2).flatten(1, 2) if sweep.is_sliced else mirrored
                scores = _scores(model, mirrored, activation).float().flip(mirror)
                if total is not None and scores.shape != total.shape:
                    raise UsageError(
                        f"predict: the models give {tuple(total.shape[1:])} and {tuple(scores.shape[1:])} for a patch, "
                        "which cannot be averaged. Predict with each on its own."
                    )
                total = scores if total is None else total.add_(scores.to(total.device))
        assert total is not None
        return total.div_(len(models) * len(mirrors))

    with contextlib.ExitStack() as stack:
        placed = [stack.enter_context(_readied(each, device)) for each in models]
        stack.enter_context(torch.no_grad())
        stack.enter_context(Models((*models, activation)).in_eval_mode())
        yield run


@contextlib.contextmanager
def _readied(model: Any, device: Any) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """A function that gives a batch the model's dtype and device. Afterwards its mode and device are as before."""
    found = Models(model)
    module, target, dtype = found.own, found.device(device), found.dtype or torch.float32
    home = next((weight.device for weight in itertools.chain(module.parameters(), module.buffers())), target)
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    moves = device != "auto" and home != target
    try:
        if moves:
            module.to(target)
        with contextlib.suppress(NotImplementedError):  # an exported module has no modes
            module.eval()
        yield lambda batch: batch.to(dtype).to(target)  # in this order, since MPS has no float64
    finally:
        for part, mode in modes:
            part.training = mode
        if moves:
            module.to(home)


def _scores(model: Any, batch: torch.Tensor, activation: Any) -> torch.Tensor:
    shape = tuple(batch.shape)
    output = model(batch)
    output = _with_z(activation(output) if callable(activation) else output, shape)
    return _ACTIVATIONS[activation](output.float()) if isinstance(activation, str) else output


def _with_z(output: Any, batch: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(output, torch.Tensor):
        key = repr(next(iter(output), "out")) if isinstance(output, dict) else "0"
        raise UsageError(
            f"predict: the model returned a {type(output).__name__}, not a tensor. Pick the prediction from it, as in "
            f"activation=lambda output: output[{key}]."
        )
    values = output.as_subclass(torch.Tensor)
    values = values[:, None] if values.ndim == 3 else values
    values = values[:, :, None] if values.ndim == 4 else values
    if not (
        values.ndim == 5
        and values.numel()
        and len(values) == batch[0]
        and (len(batch) == 5 or values.shape[2] == 1)
        and all(max(n, m) % min(n, m) == 0 for n, m in zip(values.shape[::-1], batch[:1:-1], strict=False))
    ):
        raise UsageError(
            f"predict: the model turned a batch of shape {batch} into {tuple(output.shape)}, but it must give channels "
            "for each voxel of each patch, or for each (y, x), on the patch's grid or one that is a whole factor "
            "coarser or finer. Pad its convolutions, or choose a patch_size that its strides divide."
        )
    return values
