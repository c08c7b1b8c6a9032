"""How many samples a loader works on at once."""

from collections.abc import Mapping
from typing import Any

from voxfeed.datasets.dataset import Dataset
from voxfeed.io.paths import is_url
from voxfeed.volume.volume import Volume

_REMOTE_LANES = 12


def lanes_for(dataset: Any, workers: int) -> int:
    """A lane that reads from a server mostly waits, so cores do not limit them. The first record stands for all."""
    if not workers or not isinstance(dataset, Dataset) or dataset._stage.follows_user_code():
        return workers
    sources = [stage for stage in dataset._stage.walk() if not stage.parents and len(stage)]
    return max(workers, _REMOTE_LANES) if any(_is_remote(stage.record(0)) for stage in sources) else workers


def _is_remote(value: Any) -> bool:
    if isinstance(value, Volume):
        return value._node.is_remote
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_remote, value.values() if isinstance(value, Mapping) else value))
    return is_url(value)
