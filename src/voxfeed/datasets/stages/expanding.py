"""Stages that make many samples from each of their parent's, whose work they share."""

import abc
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.progress import for_each
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Inputs, Record, SampleBlock, SeedKey, Stage
from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.samples import refuse_nested
from voxfeed.volume.volume import Volume


class ExpandingStage(Stage):
    @abc.abstractmethod
    def _counts(self) -> Any:
        """How many samples each of the parent's gives."""

    @abc.abstractmethod
    def _open(self, sample: Any, item: int, runner: Runner) -> Any:
        """Works out, once, whatever `_part` needs of the parent's sample number `item`."""

    @abc.abstractmethod
    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        """Sample `index`, which is part `number` of its item."""

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._counts(), dtype=np.int64)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, index: int) -> tuple[int, int]:
        """The parent's item, and the number of the part within it."""
        item = int(self._starts.searchsorted(index, side="right")) - 1
        return item, index - int(self._starts[item])

    def _count(self, item: int) -> int:
        return int(self._starts[item + 1] - self._starts[item])

    def record(self, index: int) -> Record:
        return self.parents[0].record(self.locate(index)[0])

    def group_starts(self) -> np.ndarray:
        outer = self.parents[0].group_starts()
        starts = self._starts if outer is None else self._starts[outer]
        return starts[np.diff(starts, prepend=-1) > 0]  # items without samples make no group

    def open_group(self, index: int, draw: SeedKey, runner: Runner) -> None:
        self._opened(self.locate(index)[0], draw, runner)

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        item, number = self.locate(index)
        return self._part(self._opened(item, draw, runner), number, index, draw, runner)

    def _opened(self, item: int, draw: SeedKey, runner: Runner) -> Any:
        def open_item() -> Any:
            sample = self.parents[0].make(item, SeedKey(draw.seed, draw.epoch), runner)
            runner.keep_open(sample)
            return self._open(sample, item, runner)

        return runner.shared((id(self), item, draw.seed), open_item)

    def _given_counts(self, count: int | Callable[[Record], int], name: str) -> np.ndarray:
        parent = self.parents[0]
        counts = [count(parent.record(item)) for item in range(len(parent))] if callable(count) else [count]
        for given in counts:
            if (
                isinstance(given, bool)
                or not isinstance(given, numbers.Integral)
                or given < (0 if callable(count) else 1)
            ):
                raise UsageError(f"{name} must be a positive int, or a function that gives an int, not {given!r}.")
        return np.broadcast_to(np.array(counts, np.int64), len(parent))

    def _survey(self, look: Callable[[Any, Runner], Any]) -> list[Any]:
        """Looks at each of the parent's lazy samples, for a stage whose length depends on them."""
        parent = self.parents[0]

        def visit(item: int) -> Any:
            runner = Runner()
            return look(parent.make(item, SeedKey(0, 0), runner), runner)

        return for_each(visit, len(parent), "Reading headers", threads=not parent.follows_user_code())

    def trace(self, index: int, inputs: Inputs) -> None:
        item, number = self.locate(index)
        inputs.add((number, inputs.shared(self, range(item, item + 1))))


class CuttingStage(ExpandingStage):
    """Its samples are windows of one size, so it cuts any number of them at once."""

    may_part_pairs = False

    @abc.abstractmethod
    def _cut(self, opened: Any, numbers: np.ndarray, indices: list[int], draw: SeedKey, runner: Runner) -> SampleBlock:
        """Those samples, which are those parts of their item. `opened.sample` is what they are cut from."""

    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        return self._cut(opened, np.array([number]), [index], draw, runner).sample

    def make_block(self, indices: list[int], draw: SeedKey, runner: Runner) -> SampleBlock | None:
        item, number = self.locate(min(indices))
        first = min(indices) - number
        if max(indices) - first >= self._count(item):
            return None
        opened = self._opened(item, draw, runner)
        if any(isinstance(value, Annotations) for value in opened.sample.values()):  # they move one sample at a time
            return None
        return self._cut(opened, np.subtract(indices, first), indices, draw, runner)


class UnbatchStage(ExpandingStage):
    _tag = Tag("UnbatchStage")

    def __init__(self, parent: Stage, count: int | Callable[[Record], int]) -> None:
        self.parents = (parent,)
        self._given = self._given_counts(count, "count")

    def _counts(self) -> np.ndarray:
        return self._given

    def record(self, index: int) -> Record:
        record: Any = super().record(index)
        return record[self.locate(index)[1]] if isinstance(record, list | tuple) else record

    def _open(self, sample: Any, item: int, runner: Runner) -> Any:
        if not isinstance(sample, list | tuple) or len(sample) != self._count(item):
            found = f"{len(sample)} samples" if isinstance(sample, list | tuple) else f"a {type(sample).__name__}"
            raise UsageError(
                f"unbatch expected item {item} to be a list of {self._count(item)} samples, but got {found}. "
                "If items differ in length, pass a function of the record as the count."
            )
        return runner.set_aside(sample)

    def _part(self, opened: Any, number: int, index: int, draw: SeedKey, runner: Runner) -> Any:
        return runner.taken_up(opened[number])

    def __repr__(self) -> str:
        return "unbatch()"

    def parameters(self) -> Any:
        return ()


def volumes_of(sample: Any, step: object) -> dict[Any, Volume]:
    fields = sample if isinstance(sample, Mapping) else {}
    refuse_nested(fields, step)
    if not (volumes := {key: value for key, value in fields.items() if isinstance(value, Volume)}):
        found = f"the fields {list(fields)}" if fields else f"a {type(sample).__name__}"
        raise UsageError(
            f"{step!r} needs a dict with a Volume in it, but got {found}. Name the arrays or paths to open, as in "
            'vf.Dataset(items, volumes=["image"], label_maps=["label"]).'
        )
    return volumes


def field_of(sample: Mapping[Any, Any], key: Any, argument: str, kind: Any) -> Any:
    """None for an optional field that the sample lacks."""
    if not isinstance(key, str | int) or key not in sample or not isinstance(sample[key], kind | None):
        suitable = [name for name, value in sample.items() if isinstance(value, kind)]
        raise UsageError(f"{argument}={key!r} must be the name of one of the fields {suitable}.")
    return sample[key]
