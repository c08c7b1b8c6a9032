"""Plans: which samples make each batch, and which volumes it opens and is the last to use."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.stage import Draw
from voxfeed.errors import UsageError


class Plan(NamedTuple):
    draw: Draw
    number: int  # within the epoch
    indices: list[Any]
    repeats: list[int] | None = None  # for each index, its earlier uses this epoch; None if all are 0
    groups: list[int] | None = None  # for each index, the run of samples that it shares work with
    closes: tuple[int, ...] = ()  # the groups that are not needed after this batch
    stand_ins: list[Any] | None = None  # the indices that may replace one that fails; None for all of the dataset's

    def draw_of(self, position: int) -> Draw:
        return self.draw._replace(repeat=self.repeats[position]) if self.repeats else self.draw


def plans_of(
    batches: Iterable[list[Any]],
    draw: Draw,
    starts: np.ndarray | None,
    may_repeat: bool,
    first: int,
    drawn: Counter[int],
) -> Iterator[Plan]:
    """`first` is the number of the first batch. `drawn` counts each group's samples that will not come."""
    uses: Counter[Any] = Counter()
    for number, indices in enumerate(batches, first):
        repeats, groups, closes = None, None, []
        if may_repeat:
            repeats = []
            for index in indices:
                key = index if isinstance(index, int | str) else repr(index)
                repeats.append(uses[key])
                uses[key] += 1
        if starts is not None:
            groups = (starts.searchsorted(indices, side="right") - 1).tolist()
            for group in groups:
                drawn[group] += 1
                if drawn[group] == starts[group + 1] - starts[group]:
                    closes.append(group)
                    if not may_repeat:
                        del drawn[group]
        yield Plan(draw, number, indices, repeats, groups, tuple(closes))


class Stream:
    """Plans in delivery order. Those taken stay in `undelivered`, so that work on them can be dropped and redone.

    Ctrl-C ends a generator that it passes through. `after` then gives the plans that follow a plan, or all for None.
    """

    def __init__(self, plans: Iterator[Plan], after: Callable[[Plan | None], Iterator[Plan]] | None = None) -> None:
        self.undelivered: deque[Plan] = deque()
        self._plans, self._after = plans, after
        self._last: Plan | None = None
        self._was_interrupted = False

    def at(self, position: int) -> Plan | None:
        while len(self.undelivered) <= position:
            if self._was_interrupted:
                if self._after is None:
                    raise UsageError(
                        "This pass was interrupted in its sampler, and cannot go on. Start a new pass; to have it "
                        "give the rest of this epoch, first call loader.load_state_dict(loader.state_dict())."
                    )
                self._plans, self._was_interrupted = self._after(self._last), False
            try:
                plan = next(self._plans, None)
                if plan is None:
                    return None
                self._last = plan
                self.undelivered.append(plan)
            except BaseException as error:
                self._was_interrupted = not isinstance(error, Exception)
                raise
        return self.undelivered[position]

    def put_back(self, plan: Plan) -> None:
        if not (self.undelivered and self.undelivered[0] is plan):
            self.undelivered.appendleft(plan)
