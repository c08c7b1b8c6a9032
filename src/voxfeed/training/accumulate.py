"""The gradient of a large batch, computed a few samples at a time."""

import contextlib
import functools
import gc
import itertools
import numbers
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from voxfeed.batching.split import batch_size, take
from voxfeed.datasets.seeding import reachable
from voxfeed.errors import UsageError
from voxfeed.util.introspect import references
from voxfeed.util.tree import leaves

# Only CUDA's allocator has an exception type of its own. cuDNN finds no algorithm when none's workspace fits.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED|bad_alloc|Invalid buffer size"
    r"|unable to find (a valid cuDNN algorithm|an engine to execute)",
    re.I,
)
_MOST_OBJECTS_SEARCHED = 2000  # at every step. A model that lies further off only exchanges its gradients more often.
_sizes_that_fit: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()


def accumulate(loss_fn: Callable[[Any], torch.Tensor], batch: Any, size: int | str, scaler: Any = None) -> torch.Tensor:
    """Add the gradient of the whole batch's mean loss to `.grad`, running `size` samples at a time.

    Args:
        loss_fn: Takes a part of the batch, with the batch's structure, and returns the mean loss of its samples.
        batch: A tensor, or a dict, tuple or list of fields. Tensors and lists are split along their first axis.
        size: Samples in a part. "auto" starts with the whole batch, halves whenever memory runs out, and starts later
            calls for the same function and model from the size that worked.
        scaler: A `torch.amp.GradScaler`, to scale the loss before each backward pass.

    Returns:
        The whole batch's mean loss, detached and unscaled.

    BatchNorm sees only a part, which changes the gradient. GroupNorm, InstanceNorm and LayerNorm do not.
    """
    if not callable(loss_fn):
        raise UsageError(f"accumulate takes the loss function first, then the batch, not a {type(loss_fn).__name__}.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise UsageError(f"scaler={scaler!r} must be a torch.amp.GradScaler, or None.")
    auto = isinstance(size, str) and size == "auto"
    if not auto and (not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1):
        raise UsageError(f'size={size!r} must be the number of samples in a part, 1 or more, or "auto".')
    count = batch_size(batch)
    if count == 0:
        raise UsageError("The batch has no samples, so it has no mean loss.")
    remembered, key = _memory_of(loss_fn)
    step = remembered.get(key, count) if auto else int(size)
    before = _Gradients() if auto else None
    losses: list[torch.Tensor] = []
    start, shrunk, replicas = 0, False, _replicas_behind(loss_fn)
    while start < count:
        stop = min(start + step, count)
        part = take(batch, count, slice(start, stop))
        try:
            with contextlib.ExitStack() as stack:
                for replica in replicas if stop < count else ():
                    stack.enter_context(replica.no_sync())
                losses.append(_run_part(loss_fn, part, (stop - start) / count, scaler, before))
            start = stop
            continue
        except (MemoryError, RuntimeError) as error:
            if before is None or not _is_out_of_memory(error):
                raise
            if stop - start == 1:
                before.restore()
                error.add_note("vf.accumulate ran out of memory on one sample. Use smaller patches or mixed precision.")
                raise
        # Outside the handler, so that the traceback no longer holds the failed part's activations.
        step, shrunk = (stop - start + 1) // 2, True
        if before.in_backward:  # Some gradients have this part and some do not, and only the start is known.
            before.restore()
            start, losses = 0, []
        gc.collect()
        torch.cuda.empty_cache()
    if shrunk:
        remembered[key] = step
    return torch.stack(losses).sum()


def _replicas_behind(loss_fn: Any) -> list[DistributedDataParallel]:
    """The models that would exchange gradients after every part. With a static graph, torch needs them to."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    nearest = itertools.islice(reachable(loss_fn, ends=(torch.nn.Module,)), _MOST_OBJECTS_SEARCHED)
    parts = {id(part): part for item in nearest if issubclass(type(item), torch.nn.Module) for part in item.modules()}
    return [part for part in parts.values() if isinstance(part, DistributedDataParallel) and not part.static_graph]


def _run_part(
    loss_fn: Callable[[Any], Any], part: Any, share: float, scaler: Any, before: "_Gradients | None"
) -> torch.Tensor:
    loss = loss_fn(part)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UsageError(f"loss_fn must return the part's mean loss as a tensor of one number, but returned {given}.")
    if not loss.requires_grad:
        raise UsageError(
            "The loss has no gradient. Do not detach it, call accumulate under no_grad or freeze every weight."
        )
    weighted = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
    scaled = weighted if scaler is None else scaler.scale(weighted)
    if before is None:
        scaled.backward()
    else:
        before.backward(scaled)
    return weighted.detach()


class _Gradients:
    """The gradients as they were before the first part. After `zero_grad()` they are None, and cost nothing to keep."""

    def __init__(self) -> None:
        self._saved: Any = WeakTensorKeyDictionary()  # a checkpoint's inputs are leaves too, and must not be kept
        self.in_backward = False

    def backward(self, loss: torch.Tensor) -> None:
        self._save_behind(loss)
        self.in_backward = True
        loss.backward()
        self.in_backward = False

    def restore(self) -> None:
        for leaf, saved in self._saved.items():
            if saved is None or leaf.grad is None or saved.is_sparse:
                leaf.grad = None if saved is None else saved.clone()
            else:
                leaf.grad.copy_(saved)  # In place, since it may be a view of an optimizer's flat buffer.
        self.in_backward = False

    def _save_behind(self, outputs: Any) -> None:
        """Saves each `.grad` that a backward pass from these outputs may change."""
        tensors = [each for each in leaves(outputs) if isinstance(each, torch.Tensor) and each.requires_grad]
        nodes: list[Any] = list({get_gradient_edge(tensor).node for tensor in tensors})
        seen = {*nodes, None}
        for node in nodes:
            fresh = {after for after, _ in node.next_functions} - seen
            seen |= fresh
            nodes += fresh
            if type(node).__name__ == "AccumulateGrad" and (leaf := node.variable) not in self._saved:
                self._saved[leaf] = None if leaf.grad is None else leaf.grad.detach().clone()
            elif hasattr(node, "run_function"):
                node.run_function = functools.partial(self._run_again, node.run_function)

    def _run_again(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A reentrant checkpoint keeps its weights out of the graph until the backward pass runs its function."""
        outputs = function(*args, **kwargs)
        self._save_behind(outputs)
        return outputs


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _memory_of(loss_fn: Any) -> tuple[dict[Any, int], Any]:
    """Where this function's size is kept. A lambda is new at every step, but its code and its model are not."""
    captured = []
    while isinstance(loss_fn, functools.partial):
        captured += [*loss_fn.args, *loss_fn.keywords.values()]
        loss_fn = loss_fn.func
    code = getattr(loss_fn, "__code__", type(loss_fn))
    captured += [loss_fn, getattr(loss_fn, "__self__", None)]
    if hasattr(loss_fn, "__code__"):
        captured += [each.value for each in references(getattr(loss_fn, "__func__", loss_fn))]
    models = (each for each in captured if isinstance(each, torch.nn.Module) and type(each).__hash__ is not None)
    owner = next((model for model in models if next(model.parameters(), None) is not None), code)
    return _sizes_that_fit.setdefault(owner, {}), id(code)
