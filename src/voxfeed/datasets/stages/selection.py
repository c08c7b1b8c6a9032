"""Choosing among samples, and putting datasets end to end, without reading any."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import RecordStage, column, describe, fields_of, filled_column, find_fields, names_in
from voxfeed.datasets.records.columns import Column, group_numbers
from voxfeed.datasets.stage import FIXED_SEED_KEY, Inputs, Record, SeedKey, Stage
from voxfeed.datasets.stages.classes import require_same_classes
from voxfeed.datasets.stages.splitting import assign_parts, checked_fractions
from voxfeed.datasets.wording import counted
from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner


class SubsetStage(RecordStage):
    def __init__(self, parent: Stage, indices: Sequence[int] | np.ndarray) -> None:
        self.parents = (parent,)
        self.indices = np.asarray(indices, np.int64)

    def __repr__(self) -> str:
        return f"subset({len(self)} of {len(self.parents[0])})"

    def __len__(self) -> int:
        return len(self.indices)

    def column(self, name: str) -> Column:
        return column(self.parents[0], name).take(self.indices)

    def record(self, index: int) -> Record:
        return self.parents[0].record(self.indices.item(index))

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Any:
        return self.parents[0].make(self.indices.item(index), draw, runner)

    def open_group(self, index: int, draw: SeedKey, runner: "Runner") -> None:
        self.parents[0].open_group(self.indices.item(index), draw, runner)

    def group_starts(self) -> np.ndarray | None:
        starts = self.parents[0].group_starts()
        if starts is None:
            return None
        groups = np.searchsorted(starts, self.indices, side="right")
        return np.append(np.flatnonzero(np.diff(groups, prepend=-1)), len(self))

    def parameters(self) -> None:
        return None

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(self.indices.item(index), inputs)


class ConcatStage(RecordStage):
    _tag = Tag("ConcatStage")

    def __init__(self, first: Stage, second: Stage) -> None:
        require_same_classes(first, second)
        self.parents = (first, second)
        self.lengths = (len(first), len(second))
        self.parts: int = _parts(first) + _parts(second)

    def __len__(self) -> int:
        return sum(self.lengths)

    def __repr__(self) -> str:
        return f"concat({self.lengths[0]} + {self.lengths[1]})"

    def _place(self, index: int, draw: SeedKey) -> tuple[Stage, int, SeedKey]:
        if index < self.lengths[0]:
            return self.parents[0], index, draw
        # The seed is hashed alone, so that a + a draws twice. The length keeps a + a + a from reusing a hash.
        seed = SeedKey(draw.seed, 0).number("concat", self.lengths[0])
        return self.parents[1], index - self.lengths[0], draw._replace(seed=seed)

    def column(self, name: str) -> Column:
        return Column.joined([column(parent, name) for parent in self.parents])

    def record(self, index: int) -> Record:
        first, second = self.parents
        return first.record(index) if index < self.lengths[0] else second.record(index - self.lengths[0])

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Any:
        parent, index, draw = self._place(index, draw)
        return parent.make(index, draw, runner)

    def open_group(self, index: int, draw: SeedKey, runner: "Runner") -> None:
        parent, index, draw = self._place(index, draw)
        parent.open_group(index, draw, runner)

    def group_starts(self) -> np.ndarray | None:
        starts = [parent.group_starts() for parent in self.parents]
        if starts[0] is None and starts[1] is None:
            return None
        first, second = (
            np.arange(length + 1) if own is None else own for own, length in zip(starts, self.lengths, strict=True)
        )
        return np.concatenate([first[:-1], second + self.lengths[0]])

    def parameters(self) -> Any:
        return ()

    def trace(self, index: int, inputs: Inputs) -> None:
        parent, inner, draw = self._place(index, FIXED_SEED_KEY)
        inputs.add((inner == index, inputs.draws and draw.seed))
        parent.trace(inner, inputs)


def _parts(stage: Stage) -> int:
    return stage.parts if isinstance(stage, ConcatStage) else 1


def concatenated(first: Stage, second: Stage) -> Stage:
    """Keeps the tree of a long sum balanced, so that its depth grows with the logarithm."""
    if isinstance(first, ConcatStage) and _parts(first.parents[1]) < _parts(first.parents[0]):
        return ConcatStage(first.parents[0], concatenated(first.parents[1], second))
    return ConcatStage(first, second)


def filtered(parent: Stage, fn: Callable[[Record], Any]) -> Stage:
    if not callable(fn):
        raise UsageError(f"filter takes a function of a record, such as lambda r: r['age'] > 18, not {fn!r}.")
    kept = np.zeros(len(parent), bool)
    for index in range(len(parent)):
        record = parent.record(index)
        try:
            kept[index] = bool(fn(dict(record) if isinstance(record, dict) else record))
        except Exception as error:
            error.add_note(
                f"In filter, on {describe(parent, index)}, whose fields are {list(fields_of(parent, index))}."
            )
            raise
    return SubsetStage(parent, np.flatnonzero(kept))


def split(
    parent: Stage,
    fractions: float | Sequence[float],
    by: str | Iterable[str] | None = None,
    stratify: str | Iterable[str] | None = None,
    seed: int = 0,
) -> list[Stage]:
    shares = checked_fractions(fractions)
    if not isinstance(seed, int | np.integer):
        raise UsageError(f"split needs a whole number as seed=, so that it is the same in every run, not {seed!r}.")
    fields = find_fields(parent, names_in(by) + names_in(stratify), "split")
    by, stratify = fields[: len(names_in(by))], fields[len(names_in(by)) :]
    groups = _codes(parent, by) if by else np.arange(len(parent))
    strata = _codes(parent, stratify) if stratify else np.zeros(len(parent), np.int64)
    count = int(groups.max(initial=-1)) + 1
    if count < np.count_nonzero(shares):
        units = f"{counted(count, 'distinct value')} of {by}" if by else counted(count, "sample")
        raise UsageError(f"split cannot make {np.count_nonzero(shares)} parts from {units}. Ask for fewer parts.")
    parts = assign_parts(groups, strata, shares, SeedKey(int(seed), 0).rng("split"))
    return [SubsetStage(parent, np.flatnonzero(parts == part)) for part in range(len(shares))]


def _codes(stage: Stage, fields: list[str]) -> np.ndarray:
    return group_numbers([filled_column(stage, field, "split") for field in fields])
