"""The stage that calls the user's Dataset and functions."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from voxfeed.datasets.cache.changes import observed
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import Kinds, Opening, kinds_of
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.seeding import globals_restored, own_generators, seed_globals
from voxfeed.datasets.stage import Inputs, Record, SeedKey, Stage
from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.util.warning import once_among
from voxfeed.volume.grids import check_labels
from voxfeed.volume.samples import rendered

Laps = dict[str, float]  # the seconds of each call, by its name


def name_of(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__name__", type(code).__name__)


@dataclass(frozen=True)
class Call:
    """`code[index]` for a source, else `code(sample)` or `code(sample, rng)`."""

    code: Any
    opening: Opening
    is_source: bool = False
    takes_rng: bool = False
    names_rng: bool = False  # it goes by keyword

    @classmethod
    def of_function(cls, function: Callable[..., Any], opening: Opening) -> "Call":
        try:
            parameters = list(inspect.signature(function).parameters.values())[1:]
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters[:1] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if any(p.name == "rng" or p.default is p.empty for p in positional):
            return cls(function, opening, takes_rng=True)
        is_named = any(p.name == "rng" and (p.default is p.empty or p.default is None) for p in parameters)
        return cls(function, opening, takes_rng=is_named, names_rng=is_named)

    def apply(self, sample: Any, rng: Callable[[], Any]) -> Any:
        if self.names_rng:
            return self.code(sample, rng=rng())
        return self.code(sample, rng()) if self.takes_rng else self.code(sample)

    def __repr__(self) -> str:
        return f"{'Dataset' if self.is_source else 'map'}({name_of(self.code)})"


class Calls:
    """Adjacent calls, which run together so that a sample crosses to a worker and back only once."""

    def __init__(self, calls: tuple[Call, ...], salt: int) -> None:
        self.calls, self.salt = calls, salt
        self.code = [call.code for call in calls]
        self._generators: dict[int, list[Any]] = {}  # by process, since worker_init_fn may make new ones

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Calls, (self.calls, self.salt)

    def __repr__(self) -> str:
        return ".".join(map(repr, self.calls))

    def generators(self) -> list[Any]:
        if (pid := os.getpid()) not in self._generators:
            self._generators[pid] = own_generators(self.code)
        return self._generators[pid]

    def run(self, index: int, draw: SeedKey, sample: Any, kinds: Kinds, *, seeded: bool = True) -> tuple[Any, Laps]:
        """From a rendered sample to a lazy one. Seeds the global generators, unless `seeded` is off."""
        laps: Laps = {}
        for salt, call in enumerate(self.calls, self.salt):
            started, name = time.perf_counter(), repr(call)
            if salt > self.salt:
                sample, kinds = rendered(sample), kinds_of(sample)
            if seeded:
                seed_globals(draw.number(salt, index, "globals"), self.generators())
            try:
                with observed(self.code):
                    rng = functools.partial(draw.rng, salt, index)
                    sample = call.code[index] if call.is_source else call.apply(sample, rng)
                if sample is None and not call.is_source:
                    raise UsageError("The function returned None. End it with `return sample`.")
                sample = call.opening.lazy(sample, kinds, name)
            except Exception as error:
                name_origin(error, f"in {call!r}, on item {index}")
                raise
            namesakes = sum(known.startswith(name) for known in laps)
            laps[f"{name} #{namesakes + 1}" if namesakes else name] = time.perf_counter() - started
        return sample, laps


class UserStage(Stage):
    runs_user_code = True
    calls: Calls
    _tag = Tag("UserStage")

    def __init__(self, parent: Stage | None, call: Call) -> None:
        if isinstance(parent, UserStage):
            self.parents, self.calls = parent.parents, Calls((*parent.calls.calls, call), parent.calls.salt)
        else:
            self.parents = () if parent is None else (parent,)
            self.calls = Calls((call,), 0 if parent is None else parent.draws_so_far())
        self.draws = len(self.calls.calls)
        self._length = len(call.code if parent is None else parent)

    def __len__(self) -> int:
        return self._length

    def record(self, index: int) -> Record:
        """The record of the user's own Dataset is its item, so asking for one reads it."""
        if self.parents:
            return self.parents[0].record(index)
        with globals_restored(self.calls.generators()), observed(self.calls.code):
            seed_globals(index, self.calls.generators())
            return self.calls.calls[0].code[index]

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        given = self.parents[0].make(index, draw, runner) if self.parents else None
        if self.parents and self.parents[0].may_part_pairs:
            with once_among(self.warned):
                check_labels(given, same_size_only=True)
        return runner.call(self.calls, index, draw, given)

    def __repr__(self) -> str:
        return repr(self.calls)

    def parameters(self) -> Any:
        return [(call.opening, call.takes_rng) for call in self.calls.calls]

    def trace(self, index: int, inputs: Inputs) -> None:
        if self.parents:
            self.parents[0].trace(index, inputs)
        if inputs.draws or not self.parents:
            inputs.add(index)

    def user_code(self) -> list[Any]:
        return self.calls.code
