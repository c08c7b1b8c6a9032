"""A batch taken apart again, into samples or into smaller batches.

A list in a batch holds either an entry for each sample (boxes, names), or the fields of what was a tuple in each
sample. Its length usually tells which. Where it has as many fields as there are samples, collating marks its tensors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from voxfeed.errors import UsageError
from voxfeed.util.tree import contents, is_container, is_named_tuple, is_sequence, leaves, refill

STACKED = "_voxfeed_stacked"  # The mark. It is on the tensors so that the list can stay a plain list, as torch's is.
_ARRAYS = (torch.Tensor, np.ndarray)


def uncollate(batch: Any, count: int) -> list[Any]:
    """The `count` samples of a batch. Arrays and lists are split on their first axis, through dicts and tuples."""
    if not is_container(batch) and not isinstance(batch, _ARRAYS):
        raise UsageError(
            f"Expected a tensor, list, dict or tuple that holds {count} samples, but got {type(batch).__name__}."
        )
    is_square = isinstance(batch, list) and all(isinstance(item, _ARRAYS) and _fits(item, count) for item in batch)
    if is_square and count > 1 and not _holds_fields(batch, count):
        raise UsageError(
            f"A list of {count} arrays of length {count} could hold the batch's {count} samples, or its fields. "
            "Return a dict or a tuple of fields, or one stacked tensor."
        )
    return _split(batch, count, range(count), "batch", fields=isinstance(batch, tuple))


def take(batch: Any, count: int, part: slice) -> Any:
    """A smaller batch of the same structure. An outermost list or tuple holds fields, as a DataLoader's does."""
    # Detectors collate with zip(*samples): a tuple of images, whose 3 channels may match `count`, and one of dicts.
    zipped = is_sequence(batch) and all(type(field) is tuple and len(field) == count for field in batch)
    if zipped and any(isinstance(field[0], Mapping) for field in batch):
        return refill(batch, [field[part] for field in batch])
    return _split(batch, count, [part], "batch", fields=is_sequence(batch))[0]


def batch_size(batch: Any) -> int:
    """The number of samples in a batch, whose outermost list or tuple holds fields."""
    fields = list(leaves(batch, lambda part: is_container(part) if part is batch else _surely_holds_fields(part)))
    for leaf in fields:
        if isinstance(leaf, _ARRAYS) and leaf.ndim:
            return len(leaf)
    lists = [leaf for leaf in fields if is_sequence(leaf) and len(leaf)]
    for candidate in (*lists, *(leaf[0] for leaf in lists if isinstance(leaf[0], _ARRAYS) and leaf[0].ndim)):
        if all(_fits(leaf, len(candidate)) for leaf in lists):
            return len(candidate)
    raise UsageError(
        "Cannot tell the batch's size: give a tensor, or a dict or tuple of tensors and lists of one length."
    )


def mark_stacked(values: Sequence[Any], count: int) -> None:
    """Note that these values are fields of a batch, and not one for each of its samples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            setattr(value, STACKED, True)
        elif is_container(value) and (_has_names(value) or len(value) != count):
            mark_stacked(contents(value), count)


def _split(value: Any, count: int, parts: Sequence[int | slice], where: str, fields: bool = False) -> list[Any]:
    if is_container(value) and (fields or _holds_fields(value, count)):
        keys = list(value) if isinstance(value, Mapping) else range(len(value))
        columns = [_split(value[key], count, parts, f"{where}[{key!r}]") for key in keys]
        return [refill(value, [column[n] for column in columns]) for n in range(len(parts))]
    if not is_sequence(value) and not isinstance(value, _ARRAYS):
        inside = () if isinstance(parts[0], slice) else getattr(value, "__dict__", {}).values()
        if any(isinstance(item, _ARRAYS) and _fits(item, count) for item in inside):
            raise UsageError(
                f"{where} is a {type(value).__name__}, which cannot be split into samples. Return its tensors instead."
            )
        return [value] * len(parts)
    if isinstance(value, _ARRAYS) and value.ndim == 0:
        if isinstance(parts[0], slice):
            return [value] * len(parts)
        raise UsageError(f"{where} is one number for the whole batch, but needs one entry for each of {count} samples.")
    if len(value) != count:
        raise UsageError(
            f"{where} has length {len(value)}, but the batch has {count} samples. Each tensor and list needs an entry "
            "for each sample along its first axis: reshape it, or keep it out of the batch."
        )
    return [value[part] for part in parts]


def _holds_fields(container: Any, count: int) -> bool:
    if _has_names(container):
        return True
    if not all(item is None or _fits(item, count) for item in container):
        return False
    if len(container) != count:
        return True
    if any(item is None for item in container):
        return False
    # Either reading fits. Entries for samples are alike, and torch leaves tuples only for a field of strings.
    unlike = len({(type(item), getattr(item, "ndim", None)) for item in container}) > 1
    texts = all(isinstance(item, tuple) and item and isinstance(item[0], str) for item in container)
    return isinstance(container, tuple) or unlike or texts or _is_marked(container)


def _fits(value: Any, count: int) -> bool:
    """Whether this could be a field of a batch of `count` samples."""
    if isinstance(value, _ARRAYS):
        return value.shape[:1] == (count,)
    if not is_container(value):
        return False
    return (len(value) == count and not _has_names(value)) or all(_fits(item, count) for item in contents(value))


def _is_marked(value: Any) -> bool:
    return any(hasattr(leaf, STACKED) for leaf in leaves(value, is_container))


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) or is_named_tuple(value)


def _surely_holds_fields(value: Any) -> bool:
    return _has_names(value) or (is_sequence(value) and _is_marked(value))
