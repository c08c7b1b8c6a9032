"""The plan of a batch: a tree that gives the batch once its large arrays exist, and the batch's true shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from voxfeed.batching.block import Shape
from voxfeed.batching.split import mark_stacked
from voxfeed.util.tree import is_named_tuple, refill


@dataclass(slots=True)
class Ready:
    """A value that is finished already."""

    value: Any
    sizes: list[Shape] | None = None

    def build(self, tensors: list[torch.Tensor]) -> Any:
        return self.value

    def shapes(self) -> Any:
        return _table(self.sizes)


@dataclass(slots=True)
class Large:
    """An array that will lie in the caller's buffer of this number."""

    number: int
    sizes: list[Shape]

    def build(self, tensors: list[torch.Tensor]) -> Any:
        return tensors[self.number]

    def shapes(self) -> Any:
        return _table(self.sizes)


@dataclass(slots=True)
class Listed:
    """A field that is not stacked: a list with one entry for each sample."""

    entries: list["Node"]
    sizes: list[Shape] | None = None

    def build(self, tensors: list[torch.Tensor]) -> Any:
        return [entry.build(tensors) for entry in self.entries]

    def shapes(self) -> Any:
        if self.sizes is not None and len(set(map(len, self.sizes))) == 1:
            return _table(self.sizes)
        each = [entry.shapes() for entry in self.entries]
        return each if any(shape is not None for shape in each) else None


@dataclass(slots=True)
class Branch:
    """A container like `template`, with a node for each of its fields."""

    template: Any
    children: list["Node"]
    keys: Sequence[Any] | None = None
    count: int | None = None  # The batch size, if this is a sequence of fields.

    def build(self, tensors: list[torch.Tensor]) -> Any:
        values = [child.build(tensors) for child in self.children]
        if len(values) == self.count:
            mark_stacked(values, len(values))
        return refill(self.template, values, self.keys)

    def shapes(self) -> Any:
        values = [child.shapes() for child in self.children]
        if isinstance(self.template, Mapping):
            return refill({}, values, self.keys)
        return refill(self.template, values) if is_named_tuple(self.template) else values


Node = Ready | Large | Listed | Branch


def _table(sizes: list[Shape] | None) -> torch.Tensor | None:
    return None if sizes is None else torch.tensor(sizes, dtype=torch.int64)
