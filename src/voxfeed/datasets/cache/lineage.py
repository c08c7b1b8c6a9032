"""What samples depend on: the parameters of the stages before a cache, and for each sample its own inputs."""

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from voxfeed.datasets.cache.fingerprint import Fingerprint
from voxfeed.datasets.cache.fresh import readers_of
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import FIXED_SEED_KEY, Stage
from voxfeed.formats.reader import Reader
from voxfeed.io.files import File
from voxfeed.util.tags import tag_name

_MOST_DIGESTS = 100_000


def recipe(stage: Stage) -> Any:
    """The tags and parameters of the stage and of all before it."""
    before, own = [recipe(parent) for parent in stage.parents], stage.parameters()
    return before[0] if own is None else (tag_name(type(stage)), own, *before)


class Tracer:
    """`draws` says that the code takes random numbers. What several samples share is traced for the first only."""

    def __init__(self, has_code: bool, draws: bool) -> None:
        self.has_code, self.draws = has_code, draws
        self.digests: dict[Hashable, str] = {}

    def afresh(self) -> "Tracer":
        return Tracer(self.has_code, self.draws)

    def trace(self, stage: Stage, *indices: int) -> "Traced":
        inputs = Traced(self)
        for index in indices:
            stage.trace(index, inputs)
        inputs._fingerprint.add_plain_names()
        return inputs


class Traced:
    """The `Inputs` of some samples: their digest, the paths that it covers, and the files that they read."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.draws = tracer, tracer.draws
        self._fingerprint = Fingerprint(guesses_paths=tracer.has_code)
        self._roots: list[tuple[Stage, int]] = []
        self.covered = self._fingerprint.covered

    @property
    def digest(self) -> str:
        return self._fingerprint.digest()

    def readers(self) -> list[Reader]:
        """Opens the sources."""
        return readers_of([stage.make(item, FIXED_SEED_KEY, Runner()) for stage, item in self._roots])

    @functools.cached_property
    def files(self) -> list[File]:
        return [file for reader in self.readers() for file in reader.files]

    def add(self, value: Any) -> None:
        self._fingerprint.add(value)

    def add_record(self, stage: Stage, index: int, opened: Collection[Any]) -> None:
        _add_record(stage.record(index), opened, self._fingerprint)
        self._roots.append((stage, index))

    def shared(self, stage: Stage, items: range) -> str:
        digests = self._tracer.digests
        if (digest := digests.get((id(stage), items))) is None:
            traced = self._tracer.trace(stage.parents[0], *items)
            self.covered |= traced.covered
            self._roots += traced._roots
            if len(digests) >= _MOST_DIGESTS:
                digests.clear()
            digest = digests[id(stage), items] = traced.digest
        return digest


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
