"""What is measured of a side."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median

MIB = 1 << 20


@dataclass(frozen=True)
class Result:
    """Times are in seconds, and memory is in bytes above a bare `import torch`."""

    first_batch: float
    first_epoch: float
    # These five describe the epochs after the first.
    rate: float
    epochs: float
    samples: float
    waiting_share: float
    distinct: float
    # These come from the meter outside the process.
    peak: float = 0
    peak_rss: float = 0
    rss_growth: float = 0


@dataclass(frozen=True)
class Failure:
    reason: str


def median_of(runs: Sequence[Result | Failure]) -> Result | Failure:
    """The median of each figure. A side that failed once has failed."""
    for run in runs:
        if isinstance(run, Failure):
            return run
    figures = [asdict(run) for run in runs]
    return Result(**{name: median(run[name] for run in figures) for name in figures[0]})
