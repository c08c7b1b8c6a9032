"""Cuts a dataset into tasks, so that the samples that share upstream work stay together."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage

T = TypeVar("T")


class _GroupRunner(Runner):
    _is_gathering = True  # a task holds many samples, and the user's code may return each in the same array

    def __init__(self, task: Runner) -> None:
        super().__init__()
        self._task = task

    def once_a_pass(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._task.shared(key, make)

    @contextlib.contextmanager
    def apart(self) -> Iterator[Runner]:
        yield _GroupRunner(self._task)


def group_bounds(stage: Stage) -> np.ndarray:
    """Where each group starts, then the length. A sample that stands alone is a group."""
    starts = stage.group_starts()
    return np.arange(len(stage) + 1) if starts is None else starts


def made(stage: Stage, bounds: np.ndarray, draw: SeedKey) -> Iterator[Any]:
    """The lazy samples of these groups. Each group's upstream work runs once, and is let go after it."""
    task = Runner()
    for start, stop in itertools.pairwise(bounds.tolist()):
        runner = _GroupRunner(task)
        for index in range(start, stop):
            yield stage.deliver(index, draw, runner)


def pieces(weights: np.ndarray, count: int) -> list[slice]:
    """At most `count` runs of whole groups, of about equal weight. With room for that, each group is its own."""
    if len(weights) <= count:
        cuts = np.arange(len(weights) + 1)
    else:
        middles = np.cumsum(weights) - weights / 2
        cuts = np.unique(middles.searchsorted(np.linspace(0, weights.sum(), count + 1)))
    return list(itertools.starmap(slice, itertools.pairwise(cuts.tolist())))
