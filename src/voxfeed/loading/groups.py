"""Open volumes: the work that a run of samples shares, done once an epoch and ahead of need."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.datasets.stages.expanding import ExpandingStage, UnbatchStage
from voxfeed.errors import Cancelled
from voxfeed.loading.batch_sampler import BatchIndices
from voxfeed.loading.engine import substitute
from voxfeed.loading.holdings import Holdings
from voxfeed.loading.runner import CountingRunner, Site
from voxfeed.volume.samples import volumes_in


class Group:
    def __init__(self) -> None:
        self.holdings = Holdings()
        self.users = 1  # samples that are planned and not yet rendered, and 1 while more may come
        self.is_open = False
        self.when_open: list[Callable[[], None]] = []
        self.cut: dict[int, Any] | None = None  # its samples, where only those are kept


class Groups:
    """`at_once` groups are in use at a time, and `ahead` more are opened early if there is room.

    With `may_cut`, each of a group's samples is used at most once, so they can be cut out ahead.
    """

    def __init__(
        self, stage: Stage, site: Site, starts: np.ndarray | None, at_once: int, ahead: int, may_cut: bool
    ) -> None:
        self._stage, self._site, self._starts = stage, site, starts
        self._at_once, self._may_cut = at_once, may_cut and _ends_in_built_in_steps(stage)
        self.ahead = 0 if starts is None else ahead
        self._current: dict[int, Group] = {}
        self._draw: SeedKey | None = None

    def join(self, rank: int, plan: BatchIndices) -> tuple[list[Group], int]:
        """The group of each of the plan's samples, and how many of them are new. Call with the lock held."""
        if plan.draw != self._draw or not plan.number:
            self._draw = plan.draw
            self._expect_no_more(rank, list(self._current))
        groups, new = [], 0
        for number, index in zip(plan.groups or (), plan.indices, strict=False):
            if number not in self._current:
                self._current[number] = Group()
                opening = functools.partial(self._open, self._current[number], number, index, plan.draw, rank)
                self._site.scheduler.submit(rank, opening)
                new += 1
            groups.append(self._current[number])
            groups[-1].users += 1
        self._expect_no_more(rank, plan.closes)
        return groups, new

    def stand_in(self, draw: SeedKey, index: int, attempt: int, allowed: list[int] | None) -> int:
        """The samples of one group all get theirs from one other group, which is then opened only once for them."""
        choices, starts = allowed or range(len(self._stage)), self._starts
        if starts is None:
            return substitute(draw, index, attempt, choices)

        def around(member: int) -> range:
            """The places among the choices, which ascend, of that sample's group."""
            number = int(starts.searchsorted(member, side="right"))
            return range(*(bisect.bisect_left(choices, bound) for bound in starts[number - 1 : number + 1].tolist()))

        own = around(index)
        if len(own) == len(choices):
            return substitute(draw, index, attempt, choices)
        place = draw._replace(repeat=0).number("other group", own.start, attempt) % (len(choices) - len(own))
        other = around(choices[place + len(own) * (place >= own.start)])
        return choices[other[draw.number("stand-in", index, attempt) % len(other)]]

    def leave(self, groups: list[Group]) -> None:
        with self._site.scheduler.lock:
            for group in groups:
                group.users -= 1
            finished = {group for group in groups if not group.users}
        for group in finished:
            self._release(group)
        groups.clear()

    def _expect_no_more(self, rank: int, numbers: Any) -> None:
        for number in numbers:
            if group := self._current.pop(number, None):
                group.users -= 1
                if not group.users:
                    self._site.scheduler.submit(-1, functools.partial(self._release, group))

    def _release(self, group: Group) -> None:
        group.cut = None
        group.holdings.release(self._site.scheduler)

    def _open(self, group: Group, number: int, index: int, draw: SeedKey, rank: int) -> None:
        try:
            self._stage.open_group(index, draw, CountingRunner(self._site, rank, group.holdings))
            if self._may_cut and group.holdings.nbytes * self._at_once > 0.75 * self._site.scheduler.budget.limit:
                self._cut(group, number, draw, rank)
        except (Cancelled, KeyboardInterrupt):
            raise
        except BaseException:
            pass  # each of the group's samples meets the error again, and reports it in its turn
        finally:
            with self._site.scheduler.lock:
                group.is_open = True
                waiting, group.when_open = group.when_open, []
                for then in waiting:
                    then()

    def _cut(self, group: Group, number: int, draw: SeedKey, rank: int) -> None:
        """Keeps the group's samples in place of its volumes, if they are smaller."""
        assert self._starts is not None
        indices = range(*self._starts[number : number + 2].tolist())
        kept, before = Holdings(), group.holdings
        try:
            cut: dict[int, Any] = {}
            for index in indices:
                sample = self._stage.make(index, draw, CountingRunner(self._site, rank, before))
                nbytes = sum(volume.nbytes for volume in volumes_in(sample))
                if not cut and not 0 < nbytes * len(indices) < before.nbytes - before.loose_bytes:
                    return
                cut[index] = CountingRunner(self._site, rank, kept).materialised(sample)
            kept.loose_bytes, before.loose_bytes = before.loose_bytes, 0  # the samples still refer to those arrays
            group.cut, group.holdings, kept = cut, kept, before
            self._site.tally.cut_volumes += 1
        finally:
            kept.release(self._site.scheduler)


def _ends_in_built_in_steps(stage: Stage) -> bool:
    """Whether its samples are windows of what their group shares, whose size is known before they are made."""
    if isinstance(stage, ExpandingStage):
        return not isinstance(stage, UnbatchStage)
    return not stage.runs_user_code and bool(stage.parents) and all(map(_ends_in_built_in_steps, stage.parents))
