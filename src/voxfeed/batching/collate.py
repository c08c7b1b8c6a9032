"""Samples into a batch, as torch's default_collate makes it, with the large arrays written in place."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from voxfeed.batching.block import (
    Block,
    checked_pad_value,
    is_bare,
    is_numeric,
    stack_alike,
    to_tensor,
)
from voxfeed.batching.nodes import Branch, Large, Listed, Node, Ready
from voxfeed.batching.ragged import Field, Ragged
from voxfeed.batching.reads import PerPatch, Reads, of_patches
from voxfeed.batching.split import uncollate
from voxfeed.errors import UsageError
from voxfeed.memory.buffers import fresh_bytes
from voxfeed.memory.sizes import KIB
from voxfeed.util import compat
from voxfeed.util.tree import contents, is_container, is_named_tuple, is_sequence
from voxfeed.util.windows import Shape, largest_shape
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.plan.execute import raise_first
from voxfeed.volume.plan.workspace import Workspace, common_cache
from voxfeed.volume.samples import leaves
from voxfeed.volume.volume import Volume

__all__ = ["Assembly", "Layout", "collate", "uncollate"]

SMALL_BYTES = 64 * KIB  # Up to this, an array costs less to allocate than to account for.
stock = compat.torch_collating()
_ARRAY_FUNCTIONS = (stock.collate_tensor_fn, stock.collate_numpy_array_fn)
_SCALAR_FUNCTIONS = (stock.collate_numpy_scalar_fn, stock.collate_float_fn, stock.collate_int_fn, stock.collate_str_fn)
_FILE_NAME = re.compile(r".{1,1024}\.[A-Za-z][A-Za-z0-9]{1,4}")
_PLAIN = ({torch.Tensor}, {np.ndarray})
_SCALARS = (int, float, str, bytes, np.generic)


def collate(samples: Sequence[Any], indices: Sequence[Any], rules: Ragged, shapes: bool = True) -> tuple[Any, Any]:
    """The batch in memory of its own, and its true shapes (None with `shapes=False`)."""
    layout = Layout(samples, indices, rules, small=math.inf)
    assembly = layout.bind([fresh_bytes(size) for size in layout.sizes])
    if layout.sizes:
        raise_first(assembly.write(range(len(samples)), Workspace(common_cache.chunks)))
    return assembly.batch, assembly.shapes if shapes else None


class Layout:
    """The plan of one batch, made from shapes alone. `indices` name the samples in errors.

    Arrays of up to `small` bytes are stacked at once. Larger ones, and all Volumes, wait for the caller's buffers.
    A sample may stand for a block of patches, and `patches` then says which of them is meant.
    """

    def __init__(
        self,
        samples: Sequence[Any],
        indices: Sequence[Any],
        rules: Ragged,
        small: float = SMALL_BYTES,
        patches: Sequence[int] | None = None,
    ) -> None:
        if len(samples) == 0:
            raise UsageError("A batch needs at least one sample. Does the batch_sampler yield an empty list?")
        rules.check_keys(samples)
        self._samples, self._indices, self._rules, self._small = samples, indices, rules, small
        self._patches = patches or ()
        self._blocks: list[tuple[Block, int | None]] = []  # Each with its only sample, or None if it stacks them all.
        self._root = self._plan(samples, rules.root)
        self.sizes = [block.nbytes for block, _ in self._blocks]
        self.reads = Reads(patches)
        for block, only in self._blocks:
            volumes = [block.sources[row] for row in block.lazy]
            self.reads.add(volumes, block.lazy if only is None else [only] * len(volumes), block.lazy, block.carrier)
        self.reads.close()

    def bind(self, buffers: Sequence[np.ndarray]) -> "Assembly":
        """Lay the batch over one uint8 array for each of `sizes`."""
        return Assembly(self._root, self._blocks, self.reads, buffers)

    def _plan(self, values: Sequence[Any], field: Field) -> Node:
        if PerPatch in (kinds := set(map(type, values))):
            return self._plan(of_patches(values, self._patches), field)
        first = values[0]
        function = _function_for(first)
        if function in _SCALAR_FUNCTIONS:
            if all(issubclass(kind, _SCALARS) for kind in kinds):
                with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
                    return Ready(function(values))
        elif function is not None and function not in _ARRAY_FUNCTIONS and not isinstance(first, torch.Tensor):
            if type(None) not in kinds:
                return Ready(function(values, collate_fn_map=stock.default_collate_fn_map))
        elif function is None and (branch := self._plan_container(values, kinds, field)):
            return branch
        return self._plan_arrays(values, kinds, field)

    def _plan_container(self, values: Sequence[Any], kinds: set[type], field: Field) -> Node | None:
        first, child = values[0], self._rules.child
        if all(issubclass(kind, Mapping) for kind in kinds):
            return self._plan_mapping(values, field)
        if not is_sequence(first) or (len(kinds) > 1 and not all(map(is_sequence, values))):
            return None
        # Whether lists are transposed must not depend on their lengths happening to match.
        if (field.mode == "list" and field.path and isinstance(first, list)) or len(set(map(len, values))) > 1:
            return None
        columns = enumerate(zip(*values, strict=True))
        if is_named_tuple(first):
            return Branch(first, [self._plan(column, child(field, first._fields[n], n)) for n, column in columns])
        children = [self._plan(column, child(field, n)) for n, column in columns]
        return Branch([] if isinstance(first, tuple) else first, children, count=len(values))

    def _plan_mapping(self, values: Sequence[Any], field: Field) -> Node:
        first = values[0]
        names = first.keys()
        even = all(value.keys() == names for value in dict(zip(map(id, values), values, strict=True)).values())
        children: dict[Any, Node] = {}
        keys = first if even else dict.fromkeys(key for value in values for key in value)
        for key in keys:
            column = [value[key] if even or key in value else None for value in values]
            if isinstance(next((entry for entry in column if entry is not None), None), Annotations):
                for name, entries in _annotation_fields(column, key, keys).items():
                    children[name] = self._plan_list(entries, self._rules.child(field, name))
            else:
                children[key] = self._plan(column, self._rules.child(field, key))
        return Branch(first, list(children.values()), list(children))

    def _plan_arrays(self, values: Sequence[Any], kinds: set[type], field: Field) -> Node:
        """Stack the values if they are all numeric, and list them if not."""
        first = values[0]
        plain = kinds in _PLAIN and is_numeric(first) and _function_for(first) in _ARRAY_FUNCTIONS
        quick = plain and field.mode != "list" and not field.pad_value_is_own
        # The checks further down cost more than stacking tiny arrays does.
        if quick and first.nbytes * len(values) <= self._small and (stacked := stack_alike(values)) is not None:
            return Ready(stacked, [first.shape] * len(values))
        if not (is_lazy := all(issubclass(kind, Volume) for kind in kinds)):
            values_as_arrays = [np.asarray(v) if isinstance(v, int | float | np.generic) else v for v in values]
            if not all(map(is_numeric, values_as_arrays)):
                return self._plan_list(values, field)
            values = values_as_arrays
        shapes = _shapes_of(values) if is_lazy else [tuple(value.shape) for value in values]
        if field.mode == "list" and any(shapes):
            return self._plan_list(values, field)
        if _function_for(values[0]) not in (None, *_ARRAY_FUNCTIONS) or not (is_lazy or all(map(is_bare, values))):
            return Ready(self._stack_with_torch(values, shapes, field), shapes)
        self._check_shapes(values, shapes, field)
        return self._plan_block(Block(values, shapes, field), None)

    def _plan_block(self, block: Block, only: int | None) -> Node:
        if block.nbytes > self._small or block.lazy:
            self._blocks.append((block, only))
            return Large(len(self._blocks) - 1, block.shapes)
        rows = block.view(np.empty(block.nbytes, np.uint8))
        for row in range(len(rows)):
            block.write(rows, row)
        return Ready(block.tensor(rows if only is None else rows[0, ...]), block.shapes)

    def _plan_list(self, values: Sequence[Any], field: Field) -> Node:
        entries = [self._plan_entry(value, k, field._replace(mode="list")) for k, value in enumerate(values)]
        return Listed(entries, [tuple(value.shape) for value in values] if all(map(is_numeric, values)) else None)

    def _plan_entry(self, value: Any, k: int, field: Field) -> Node:
        """Sample `k`'s value on its own. Arrays are copied, so that editing a batch never edits the dataset."""
        if isinstance(value, Annotations):
            fields = value.fields(value._kind)
            value = fields if len(fields) > 1 else fields[value._kind]  # With no key to put them under, columns stay.
        if is_numeric(value):
            shapes = [tuple(value.shape)]
            return (
                self._plan_block(Block([value], shapes, field), k) if is_bare(value) else Ready(value.clone(), shapes)
            )
        if is_container(value):
            children = [self._plan_entry(item, k, field) for item in contents(value)]
            if any(not isinstance(child, Ready) or child.sizes is not None for child in children):
                return Branch(value, children, list(value) if isinstance(value, Mapping) else None)
        return Ready(value)

    def _stack_with_torch(self, values: Sequence[Any], shapes: list[Shape], field: Field) -> Any:
        """Stack tensors that carry more than numbers: a subclass's metadata, a graph, a device."""
        tensors = [value if isinstance(value, torch.Tensor) else to_tensor(value) for value in values]
        if field.pads and len(set(shapes)) > 1:
            self._check_shapes(values, shapes, field)
            tensors = [_padded(tensor, largest_shape(shapes), field) for tensor in tensors]
        try:
            if (function := _function_for(tensors[0])) is stock.collate_tensor_fn:
                return torch.stack(tensors)  # That function would use /dev/shm in a worker.
            return function(tensors, collate_fn_map=stock.default_collate_fn_map)
        except RuntimeError:
            self._check_shapes(values, shapes, field)  # Only now, since a registered function may accept uneven shapes.
            raise

    def _check_shapes(self, values: Sequence[Any], shapes: list[Shape], field: Field) -> None:
        for k, shape in enumerate(shapes):
            if shape == shapes[0] or ((same_axes := len(shape) == len(shapes[0])) and field.pads):
                continue
            ways = (
                'Pass ragged="pad" (pad to the largest), "bucket" (batch similar shapes, then pad) or "list" (a list '
                "of tensors) to the DataLoader, or give the samples one shape with vf.Resize, vf.CropOrPad or .patches."
                if same_axes
                else 'Padding cannot add axes. Pass ragged="list" to the DataLoader, or reshape the samples.'
            )
            alone = (
                f' For this field alone: ragged={{{field.name!r}: "{"pad" if same_axes else "list"}"}}.'
                if field.path
                else ""
            )
            one, other = (f"sample {self._indices[n]}{_file_note(values[n], self._samples[n])}" for n in (0, k))
            raise UsageError(
                f"Cannot stack {field}: its shape is {shapes[0]} in {one}, but {shape} in {other}. {ways}{alone}"
            )


class Assembly:
    """A batch over its buffers. Its large arrays hold nothing of use until every sample has been written."""

    def __init__(
        self, root: Node, blocks: list[tuple[Block, int | None]], reads: Reads, buffers: Sequence[np.ndarray]
    ) -> None:
        self._root = root
        self._targets = [
            (block, only, block.view(buffer)) for (block, only), buffer in zip(blocks, buffers, strict=True)
        ]
        self._reads = reads.aimed([rows for _, _, rows in self._targets])
        self.batch = root.build(
            [block.tensor(rows if only is None else rows[0, ...]) for block, only, rows in self._targets]
        )

    @functools.cached_property
    def shapes(self) -> Any:
        """The batch's structure, with a `(B, ndim)` tensor of true sizes for each array and None for other fields."""
        return self._root.shapes()

    def write(self, share: range, work: Workspace) -> dict[int, BaseException]:
        """Write those samples and their padding. Returns the errors of those that failed. Threads may share this."""
        for block, only, rows in self._targets:
            if block.has_more:
                for row in share if only is None else range(only in share):
                    block.write(rows, row)
        return self._reads.render(share, work)


def _shapes_of(volumes: Sequence[Volume]) -> list[Shape]:
    """Most are one of a few blocks."""
    return list(map({volume: volume.shape for volume in set(volumes)}.get, volumes))  # type: ignore[arg-type]


def _file_note(value: Any, sample: Any) -> str:
    """Names the file that a value came from, or failing that, the first that its sample mentions."""
    for each in (value, *leaves(sample)):
        if isinstance(each, Volume) and each.meta.get("format") != "array":
            return f" ({each._name})"
        name = each.meta.get("filename_or_obj") if type(each).__name__ == "MetaTensor" else each
        if isinstance(name, os.PathLike) or (isinstance(name, str) and _FILE_NAME.fullmatch(name)):
            return f" ({os.fsdecode(name)})"
    return ""


def _function_for(value: Any) -> Any:
    """The function that torch's registry holds for this value, if any. Users may add to it at any time."""
    registry = stock.default_collate_fn_map
    if type(value) in registry:
        return registry[type(value)]
    return next((function for kind, function in registry.items() if isinstance(value, kind)), None)


def _padded(tensor: torch.Tensor, shape: Shape, field: Field) -> torch.Tensor:
    ends = [amount for axis in reversed(range(len(shape))) for amount in (0, shape[axis] - tensor.shape[axis])]
    return torch.nn.functional.pad(tensor, ends, value=checked_pad_value(field, tensor.dtype))


def _annotation_fields(column: Sequence[Any], key: Any, taken: Any) -> dict[Any, list[Any]]:
    """For the coordinates and each column of annotations, one entry a sample: an array of numbers, or a list."""
    samples = [boxes.fields(key) if isinstance(boxes, Annotations) else {key: boxes} for boxes in column]
    fields: dict[Any, list[Any]] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if name != key and name in taken:
            raise UsageError(f"The field {name!r} has the same name as a column of {key!r}. Rename one.")
        entries = [sample.get(name) for sample in samples]
        # A table without rows tells nothing of its columns' types, and an empty file not even their names.
        empty = [
            isinstance(boxes, Annotations) and not len(sample[key])
            for boxes, sample in zip(column, samples, strict=True)
        ]
        known = [
            (is_empty, entry) for is_empty, entry in zip(empty, entries, strict=True) if isinstance(entry, np.ndarray)
        ]
        model = min(known, key=lambda pair: pair[0])[1]
        entries = [model[:0] if is_empty else entry for is_empty, entry in zip(empty, entries, strict=True)]
        fields[name] = [e.tolist() if isinstance(e, np.ndarray) and not is_numeric(e) else e for e in entries]
    return fields
