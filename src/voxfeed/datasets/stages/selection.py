"""Choosing among samples, and putting datasets end to end, without reading any."""

import reprlib
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import RecordStage, column, describe, fields_of
from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.stage import FIXED_SEED_KEY, Inputs, Record, SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.classes import require_same_classes
from voxfeed.datasets.stages.consecutive import ConsecutiveStage
from voxfeed.datasets.stages.expanding import ExpandingStage, UnbatchStage
from voxfeed.datasets.wording import counted
from voxfeed.errors import OutOfRangeError, UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.util.tags import Tag

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner


class SubsetStage(RecordStage):
    """A sample that is chosen several times is drawn anew for each."""

    def __init__(self, parent: Stage, indices: Sequence[int] | np.ndarray) -> None:
        self.parents = (parent,)
        self.indices = np.asarray(indices, np.int64)
        self.ascends = bool((np.diff(self.indices) > 0).all())
        self._repeats = None if self.ascends else _earlier_uses(self.indices)

    def __repr__(self) -> str:
        return f"subset({len(self)} of {len(self.parents[0])})"

    def __len__(self) -> int:
        return len(self.indices)

    def column(self, name: str) -> Column:
        return column(self.parents[0], name).take(self.indices)

    def record(self, index: int) -> Record:
        return self.parents[0].record(self.indices.item(index))

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Any:
        if self._repeats is not None and (earlier := self._repeats.item(index)):
            draw = draw._replace(repeat=SeedKey(0, 0, draw.repeat).number("select", earlier))
        return self.parents[0].make(self.indices.item(index), draw, runner)

    def make_block(self, indices: list[int], draw: SeedKey, runner: "Runner") -> SampleBlock | None:
        if self._repeats is not None and self._repeats[indices].any():
            return None
        return self.parents[0].make_block(self.indices[indices].tolist(), draw, runner)

    def open_group(self, index: int, draw: SeedKey, runner: "Runner") -> None:
        self.parents[0].open_group(self.indices.item(index), draw, runner)

    def group_starts(self) -> np.ndarray | None:
        if self.parents[0].group_starts() is None:
            return None
        groups = _groups_of(self.parents[0], self.indices)
        return np.append(np.flatnonzero(np.diff(groups, prepend=-1)), len(self))

    def parameters(self) -> None:
        return None

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(self.indices.item(index), inputs)
        if inputs.draws and self._repeats is not None and (earlier := self._repeats.item(index)):
            inputs.add(("repeat", earlier))


def _earlier_uses(indices: np.ndarray) -> np.ndarray:
    order = np.argsort(indices, kind="stable")
    ordered, uses = indices[order], np.empty_like(indices)
    uses[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
    return uses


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

    def make_block(self, indices: list[int], draw: SeedKey, runner: "Runner") -> SampleBlock | None:
        parent, first, draw = self._place(indices[0], draw)
        return parent.make_block([index + first - indices[0] for index in indices], draw, runner)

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


def selected(parent: Stage, indices: Any) -> Stage:
    count = len(parent)
    try:
        given: Any = range(count)[indices] if isinstance(indices, slice) else indices
        given = given.tolist() if is_tensor(given) else sorted(given) if isinstance(given, Set) else given
        chosen = np.array(given if isinstance(given, np.ndarray | str) else list(given))
    except (TypeError, ValueError):
        chosen = np.array(None)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iub"):
        raise UsageError(f"select takes whole numbers, as in .select([0, 5, 2]), not {reprlib.repr(indices)}.")
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise UsageError(f"select got {len(chosen):,} booleans for {counted(count, 'sample')}. Give one for each.")
        chosen = np.flatnonzero(chosen)
    if len(outside := chosen[(chosen < -count) | (chosen >= count)]):
        raise OutOfRangeError(f"select: there is no sample {outside[0]} in a dataset of {count}.")
    return SubsetStage(parent, chosen.astype(np.int64) % max(count, 1))


def gathered(stage: Stage) -> Stage:
    """The same samples, with those that share work next to each other."""
    if all(each.ascends for each in stage.walk() if isinstance(each, SubsetStage)) or stage.group_starts() is None:
        return stage
    return SubsetStage(stage, np.argsort(_groups_of(stage, np.arange(len(stage))), kind="stable"))


def volumes_of(stage: Stage, indices: np.ndarray) -> np.ndarray:
    """A number for each of these samples, equal for the patches or slices of one volume."""
    if isinstance(stage, SubsetStage | ConcatStage):
        return _asked_of_parents(stage, indices, volumes_of)
    if not stage.parents or isinstance(stage, ConsecutiveStage | UnbatchStage):
        return indices
    if isinstance(stage, ExpandingStage):
        indices = stage._starts.searchsorted(indices, side="right") - 1
    return volumes_of(stage.parents[0], indices)


def _groups_of(stage: Stage, indices: np.ndarray) -> np.ndarray:
    """A number for each of these samples, equal for those that share work, wherever they lie."""
    if isinstance(stage, SubsetStage | ConcatStage):
        return _asked_of_parents(stage, indices, _groups_of)
    if stage.parents and type(stage).group_starts is Stage.group_starts:
        return _groups_of(stage.parents[0], indices)
    starts = stage.group_starts()
    return indices if starts is None else starts.searchsorted(indices, side="right")


def _asked_of_parents(
    stage: SubsetStage | ConcatStage, indices: np.ndarray, ask: Callable[[Stage, np.ndarray], np.ndarray]
) -> np.ndarray:
    if isinstance(stage, SubsetStage):
        return ask(stage.parents[0], stage.indices[indices])
    numbers, is_first = np.zeros_like(indices), indices < stage.lengths[0]
    numbers[is_first] = ask(stage.parents[0], indices[is_first])
    numbers[~is_first] = ask(stage.parents[1], indices[~is_first] - stage.lengths[0]) + numbers.max(initial=0) + 1
    return numbers
