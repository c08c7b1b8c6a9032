"""What samples depend on: the settings of the stages before a cache, and for each sample its own inputs."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from voxfeed.datasets.cache.fingerprint import Fingerprint, cached_properties
from voxfeed.datasets.cache.fresh import files_of
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Draw, Stage
from voxfeed.datasets.stages.batched import BatchStage
from voxfeed.datasets.stages.classes import ClassesStage
from voxfeed.datasets.stages.consecutive import ConsecutiveStage
from voxfeed.datasets.stages.expanding import ExpandingStage, UnbatchStage
from voxfeed.datasets.stages.files import _PatternStage
from voxfeed.datasets.stages.join import JoinStage
from voxfeed.datasets.stages.mapping import ListStage, OpenStage
from voxfeed.datasets.stages.selection import ConcatStage, SubsetStage
from voxfeed.datasets.stages.user_code import UserStage
from voxfeed.io.files import File

FIXED_DRAW = Draw(0, 0)
_MOST_DIGESTS = 100_000


def settings(stage: Stage) -> Any:
    """What a stage does to every sample, the user's code aside. None if it only chooses samples or adds to each."""
    match stage:
        case SubsetStage() | JoinStage():
            return None
        case _PatternStage():
            return list(stage.patterns), stage.label_maps, stage.options, stage.box_kinds
        case ListStage():
            return stage.opening
        case ClassesStage():
            return stage.names, stage.classes
        case ConsecutiveStage():
            return stage.shared
        case ConcatStage() | UnbatchStage() | BatchStage():
            return ()
        case UserStage():
            return [(call.opening, call.takes_rng) for call in stage.calls.calls]
    # Every attribute counts, so that a new parameter cannot be forgotten.
    derived = ("parents", "_salt", *cached_properties(stage))
    return {name: value for name, value in sorted(vars(stage).items()) if name not in derived}


def user_code(stage: Stage) -> list[Any]:
    if isinstance(stage, UserStage):
        return [call.code for call in stage.calls.calls]
    return [stage.function] if isinstance(stage, BatchStage) else []


@dataclass
class Traced:
    """A sample's inputs: their digest, the paths that it covers, and the first stages' samples that they are."""

    digest: str
    covered: set[str]
    roots: list[tuple[Stage, int]]

    @functools.cached_property
    def files(self) -> list[File]:
        """Opens the sources to see which files they read."""
        return files_of([stage.make(item, FIXED_DRAW, Runner()) for stage, item in self.roots])


class Tracer:
    """`draws` says that the code takes random numbers. What several samples share is traced for the first only."""

    def __init__(self, has_code: bool, draws: bool) -> None:
        self.has_code, self.draws = has_code, draws
        self._digests: dict[Hashable, str] = {}

    def afresh(self) -> "Tracer":
        return Tracer(self.has_code, self.draws)

    def trace(self, stage: Stage, *indices: int) -> Traced:
        inputs, roots = Fingerprint(guesses_paths=self.has_code), list[tuple[Stage, int]]()
        for index in indices:
            self._add(stage, index, inputs, roots)
        return Traced(inputs.digest(), inputs.covered, roots)

    def _add(self, stage: Stage, index: int, inputs: Fingerprint, roots: list[tuple[Stage, int]]) -> None:
        add = functools.partial(self._add, inputs=inputs, roots=roots)
        match stage:
            case _PatternStage() | ListStage():
                opened = stage.patterns if isinstance(stage, _PatternStage) else _opened_by(stage)
                _add_record(stage.record(index), opened, inputs)
                roots.append((stage, index))
            case SubsetStage():
                add(stage.parents[0], stage.indices.item(index))
            case ConcatStage():
                parent, inner, draw = stage._place(index, FIXED_DRAW)
                inputs.add((inner == index, self.draws and draw.seed))
                add(parent, inner)
            case ConsecutiveStage():
                for member in stage._members(index):
                    add(stage.parents[0], member)
            case ExpandingStage():
                item, number = stage.locate(index)
                inputs.add((number, self._shared(stage, range(item, item + 1), inputs, roots)))
            case BatchStage():  # the function sees the whole block, so any of it may matter
                block = stage._block_of(index)
                inputs.add((index if self.draws else index - block.start, self._shared(stage, block, inputs, roots)))
            case _:
                if stage.parents:
                    add(stage.parents[0], index)
                if isinstance(stage, JoinStage):
                    inputs.add(stage._fields(index))
                elif isinstance(stage, UserStage) and (self.draws or not stage.parents):
                    inputs.add(index)
                elif isinstance(stage, OpenStage) and not stage.follows_user_code():
                    _add_record(stage.record(index), _opened_by(stage), inputs)
                    roots.append((stage, index))

    def _shared(self, stage: Stage, items: range, inputs: Fingerprint, roots: list[tuple[Stage, int]]) -> str:
        if (digest := self._digests.get((id(stage), items))) is None:
            traced = self.trace(stage.parents[0], *items)
            inputs.covered |= traced.covered
            roots += traced.roots
            if len(self._digests) >= _MOST_DIGESTS:
                self._digests.clear()
            digest = self._digests[id(stage), items] = traced.digest
        return digest


def _opened_by(stage: ListStage | OpenStage) -> tuple[Any, ...]:
    return (*stage.opening.volumes, *stage.opening.label_maps)


def _add_record(record: Any, opened: Any, inputs: Fingerprint) -> None:
    if not opened or not isinstance(record, Mapping | list | tuple):
        inputs.add(record)
    elif not isinstance(record, Mapping) and all(isinstance(part, Mapping) for part in record):
        for part in record:  # on its way to .unbatch
            _add_record(part, opened, inputs)
    else:
        for key, value in record.items() if isinstance(record, Mapping) else enumerate(record):
            inputs.add(key)
            (inputs.add_source if key in opened else inputs.add)(value)
