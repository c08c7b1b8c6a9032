"""On a miss, sources must be read as they are now, not as this process remembers them."""

import copy
from collections.abc import Hashable
from typing import Any

from voxfeed.datasets.cache.fingerprint import digest_of
from voxfeed.datasets.cache.stamps import dependency
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.datasets.stages.mapping import OpenStage
from voxfeed.errors import ReadError
from voxfeed.formats.reader import Reader
from voxfeed.io.files import File
from voxfeed.util.tree import replaced
from voxfeed.volume.opening import forget_opened
from voxfeed.volume.plan.sources import Source
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.volume import Volume


def freshened(stage: Stage, up_to: type) -> Stage:
    """A copy of the chain, with a FreshStage after each stage that opens the user's files or arrays."""
    if isinstance(stage, up_to):
        return stage
    twin = copy.copy(stage)
    twin.parents = tuple(freshened(parent, up_to) for parent in stage.parents)
    opens = isinstance(stage, OpenStage) or not stage.parents
    return FreshStage(twin) if opens and not stage.follows_user_code() else twin


def readers_of(sample: Any) -> list[Reader]:
    return [source.reader for volume in volumes_in(sample) for source in volume._plan.sources()]


def files_of(sample: Any) -> list[File]:
    return [file for reader in readers_of(sample) for file in reader.files]


class FreshStage(Stage):
    def __init__(self, parent: Stage) -> None:
        self.parents = (parent,)

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        sample = self.parents[0].make(index, draw, runner)
        if not all(map(_is_as_opened, files_of(sample))):
            forget_opened()
            sample = self.parents[0].make(index, draw, runner)
        return replaced(sample, _keyed_by_state)


def _is_as_opened(file: File) -> bool:
    if file.is_remote and dependency(file.path) != file.path:  # its reader refuses a chunk that it has seen change
        return False
    try:
        file.check()
    except ReadError:
        return False
    return True


def _keyed_by_state(value: Any) -> Any:
    """An array or a Zarr store can change under its key, by which decoded chunks and statistics are remembered."""
    if not isinstance(value, Volume):
        return value
    readers = [source.reader for source in value._plan.sources()]
    if all(reader.files and all(dependency(f.path) == f.path for f in reader.files) for reader in readers):
        return value
    state = digest_of(value)
    plan = value._plan.with_sources(lambda source: _rekeyed(source, state))
    return value._but(plan=plan, key=value._key and (value._key, state))


def _rekeyed(source: Source, state: Hashable) -> Source:
    twin = copy.copy(source)
    twin.key = (source.key, state)
    return twin
