"""What a workload declares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.data import Data
from benchmarks.results import MIB
from benchmarks.targets import Target, peak_within

Batch = Mapping[str, Any]

# Given the data's folder, a side imports its libraries and returns a loader: each pass over that is an epoch.
Side = Callable[[Path], Iterable[Batch]]

# Room beside the budget for libraries and the batch in hand.
ALLOWANCE = 256 * MIB

# The side that does only the bare copy, decode or kernel. It is no peer.
LIMIT = "limit"


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    data: Data
    unit: str
    # The dtype and shape of each field that every side must yield; None is any length.
    # The first axis of the first field counts the units.
    batch: Mapping[str, tuple[str, tuple[int | None, ...]]]
    sides: Sequence[Side]
    targets: Sequence[Target] = ()
    budget: int | None = None
    # How long the trainer sleeps for each batch.
    step_seconds: float = 0.0
    min_samples: int = 0
    # A field whose distinct values in a batch are counted.
    distinct: str | None = None
    # Sides that start from the VOXFEED_CACHE of their untimed run. The others start from an empty one.
    warm_cache: Sequence[str] = ()
    # A package with an environment of its own. Without it the workload runs only if it is named.
    needs: str | None = None

    @property
    def named_sides(self) -> dict[str, Side]:
        return {side.__name__.replace("_", "-"): side for side in self.sides}

    def all_targets(self, cold: bool = False) -> list[Target]:
        """The workload's own are set for a warm page cache. The budget holds either way."""
        targets = [] if cold else list(self.targets)
        if self.budget is None:
            return targets
        limit, reason = self.budget + ALLOWANCE, f"budget + {ALLOWANCE // MIB} MiB"
        return targets + [peak_within(limit, reason, name) for name in self.named_sides if is_ours(name)]


def is_ours(side_name: str) -> bool:
    return side_name.startswith("voxfeed")


class Epochs:
    """Makes a loader of a generator function."""

    def __init__(self, one_epoch: Callable[[], Iterable[Batch]]) -> None:
        self._one_epoch = one_epoch

    def __iter__(self) -> Any:
        return iter(self._one_epoch())
