"""The stages whose user code runs on the loader's threads: a function of unread Volumes, and `Apply`."""

import dataclasses
import functools
import itertools
from typing import Any

from voxfeed.datasets.cache.changes import observed
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import kinds_of
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Inputs, SeedKey, Stage
from voxfeed.datasets.stages.mapping import TransformStage
from voxfeed.datasets.stages.user_code import Call, rejoined, set_apart
from voxfeed.transforms.apply import Apply, name_of
from voxfeed.transforms.base import seeds_of_thread
from voxfeed.util.tags import Tag
from voxfeed.util.tree import replaced
from voxfeed.util.warning import once_among
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.room import reading_in
from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume


class LazyStage(Stage):
    runs_user_code = True
    may_part_pairs = True
    draws = 1
    _tag = Tag("LazyStage")

    def __init__(self, parent: Stage, call: Call) -> None:
        self.parents, self.call, self._salt = (parent,), call, parent.draws_so_far()

    def __repr__(self) -> str:
        return f"map({name_of(self.call.code)}, lazy=True)"

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        whole = self.parents[0].make(index, draw, runner)
        given = set_apart(whole, self.call.keys, self)
        outer = seeds_of_thread.set(draw.number(self._salt, index, "step", n) for n in itertools.count())
        try:
            with runner.reading(repr(self)) as own:
                with observed(self.user_code()), once_among(self.warned), reading_in(runner.workspace):
                    rng = functools.partial(draw.rng, self._salt, index)
                    sample = self.call.apply(replaced(given, _copied), rng, {})
                sample = _with_new_owned(self.call.opening.lazy(sample, kinds_of(given), repr(self)), given, own)
        except Exception as error:
            name_origin(error, f"in {self!r}, on item {index}")
            raise
        finally:
            seeds_of_thread.reset(outer)
        return rejoined(sample, whole, given, self)

    def parameters(self) -> Any:
        return self.call.parameters()

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        if inputs.draws:
            inputs.add(index)

    def user_code(self) -> list[Any]:
        return [self.call.code]

    @property
    def takes_rng(self) -> bool:
        return self.call.takes_rng


def _copied(value: Any) -> Any:
    """The function may change what it gets, which other samples may share."""
    return value if isinstance(value, Volume | Annotations) else rendered(value)


def _with_new_owned(sample: Any, given: Any, own: Any) -> Any:
    """Has the runner take charge of the arrays that the function made. Those beneath its input have an owner."""
    known = {id(source.reader) for volume in volumes_in(given) for source in volume._plan.sources()}

    def is_new(value: Any) -> bool:
        return not isinstance(value, Volume) or any(id(source.reader) not in known for source in value._plan.sources())

    return replaced(sample, lambda value: own(value) if is_new(value) and hasattr(value, "nbytes") else value)


class ApplyStage(TransformStage):
    """A cache knows the function by its code."""

    _tag = Tag("ApplyStage")

    def __init__(self, parent: Stage, transform: Apply) -> None:
        self._given = transform
        super().__init__(parent, dataclasses.replace(transform, fn=_Observed(transform.fn)))

    def parameters(self) -> Any:
        return self._given.halo, self._given.dtype, self._given.keys

    def user_code(self) -> list[Any]:
        return [self._given.fn]


class _Observed:
    def __init__(self, fn: Any) -> None:
        self._fn, self.__name__ = fn, name_of(fn)

    def __call__(self, values: Any) -> Any:
        with observed([self._fn]):
            return self._fn(values)
