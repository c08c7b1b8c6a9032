"""The stage that calls the user's Dataset and functions."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from voxfeed.datasets.adapters import ADAPTERS, library_of
from voxfeed.datasets.cache.changes import observed
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import Kinds, Opening, kinds_of
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.seeding import globals_restored, own_generators, seed_globals
from voxfeed.datasets.stage import Inputs, Record, SeedKey, Stage
from voxfeed.errors import MemoryBudgetError, UsageError
from voxfeed.transforms.apply import name_of
from voxfeed.util.tags import Tag, unless_default
from voxfeed.util.warning import once_among
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.grids import check_labels
from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume

Laps = dict[str, float]  # the seconds of each call, by its name
READ_LESS = (
    "To read less, name the fields that it needs with .map(fn, keys=[...]), give it unread Volumes with "
    ".map(fn, lazy=True), or run it on windows with .map(vf.Apply(fn, halo=...))."
)


def set_apart(sample: Any, keys: tuple[Any, ...] | None, step: object) -> Any:
    """The sample without the volumes, boxes and points that `keys` does not name."""
    if keys is None:
        return sample
    fields = sample if isinstance(sample, Mapping) else {}
    if unknown := [key for key in keys if key not in fields]:
        raise UsageError(f"{step}: keys= names {unknown}, but the sample's fields are {list(fields)}.")
    return {key: value for key, value in fields.items() if key in keys or not isinstance(value, Volume | Annotations)}


def rejoined(result: Any, whole: Any, given: Any, step: object) -> Any:
    """A function's result with the fields that were set apart, each in its former place."""
    if given is whole:
        return result
    if isinstance(result, list | tuple) and all(isinstance(part, Mapping) for part in result):
        return [rejoined(part, whole, given, step) for part in result]  # on its way to .unbatch
    if not isinstance(result, Mapping):
        raise UsageError(f"{step}: with keys=, it must return the dict that it gets, not a {type(result).__name__}.")
    return {key: value for key, value in whole.items() if key in result or key not in given} | dict(result)


@dataclass(frozen=True)
class Call:
    """`code[index]` for a source, else `code(sample)` or `code(sample, rng)`."""

    code: Any
    opening: Opening
    is_source: bool = False
    takes_rng: bool = False
    names_rng: bool = False  # it goes by keyword
    keys: tuple[Any, ...] | None = None  # of the volumes and annotations that it gets
    library: str | None = None  # whose adapter calls it

    @classmethod
    def of_function(cls, function: Callable[..., Any], opening: Opening, keys: tuple[Any, ...] | None) -> "Call":
        if library := library_of(function):
            return cls(function, opening, keys=keys, library=library)
        try:
            parameters = list(inspect.signature(function).parameters.values())[1:]
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters[:1] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if any(p.name == "rng" or p.default is p.empty for p in positional):
            return cls(function, opening, takes_rng=True, keys=keys)
        is_named = any(p.name == "rng" and (p.default is p.empty or p.default is None) for p in parameters)
        return cls(function, opening, takes_rng=is_named, names_rng=is_named, keys=keys)

    def apply(self, sample: Any, rng: Callable[[], Any], kinds: Kinds) -> Any:
        if self.library and kinds and isinstance(sample, dict):
            return ADAPTERS[self.library](self.code, sample, kinds)
        if self.names_rng:
            result = self.code(sample, rng=rng())
        else:
            result = self.code(sample, rng()) if self.takes_rng else self.code(sample)
        if result is None:
            raise UsageError("The function returned None. End it with `return sample`.")
        return result

    def parameters(self) -> tuple[Any, ...]:
        newer = unless_default(keys=(self.keys, None), library=(self.library, None))
        return (self.opening, self.takes_rng, newer) if newer else (self.opening, self.takes_rng)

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
                    sample = call.code[index] if call.is_source else call.apply(sample, rng, kinds)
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
        if isinstance(parent, UserStage) and call.keys is None and parent.calls.calls[0].keys is None:
            self.parents, self.calls = parent.parents, Calls((*parent.calls.calls, call), parent.calls.salt)
        else:
            self.parents = () if parent is None else (parent,)
            self.calls = Calls((call,), 0 if parent is None else parent.draws_so_far())
        self.draws = len(self.calls.calls)
        if call.keys is not None:
            self.may_part_pairs = True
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
        passed = set_apart(given, self.calls.calls[0].keys, self)
        try:
            with once_among(self.warned):
                if self.parents and self.parents[0].may_part_pairs:
                    check_labels(passed, same_size_only=True)
                return rejoined(runner.call(self.calls, index, draw, passed), given, passed, self)
        except MemoryBudgetError as error:
            if volumes_in(passed):
                name_origin(error, f"{self!r} is given whole volumes. {READ_LESS}")
            raise

    def __repr__(self) -> str:
        return repr(self.calls)

    def parameters(self) -> Any:
        return [call.parameters() for call in self.calls.calls]

    def trace(self, index: int, inputs: Inputs) -> None:
        if self.parents:
            self.parents[0].trace(index, inputs)
        if inputs.draws or not self.parents:
            inputs.add(index)

    def user_code(self) -> list[Any]:
        return self.calls.code

    @property
    def takes_rng(self) -> bool:
        return any(call.takes_rng for call in self.calls.calls)
