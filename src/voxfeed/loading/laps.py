"""Timing each of the user's calls, also where several run together in one trip to a worker."""

import time
from collections.abc import Iterator
from typing import Any

from voxfeed.datasets.user_code import Call, Calls


class _Stopwatch(tuple[Call, ...]):
    """Calls that note how long each one's turn in a loop over them took."""

    laps: dict[str, float]

    def __iter__(self) -> Iterator[Call]:
        self.laps, names = {}, []
        for call in super().__iter__():
            names.append(name := repr(call))
            started = time.perf_counter()
            yield call
            self.laps[f"{name} #{names.count(name)}" if name in self.laps else name] = time.perf_counter() - started


def run_timed(calls: Calls, *arguments: Any, **options: Any) -> tuple[Any, dict[str, float]]:
    """The result of `calls.run`, and the seconds of each call by its name."""
    stopwatch = _Stopwatch(calls.calls)
    timed = Calls(stopwatch, calls.salt)
    timed._generators = calls.generators()
    return timed.run(*arguments, **options), stopwatch.laps
