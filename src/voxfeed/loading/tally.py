"""What a loader counts as it runs, for its report."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    batches: int = 0
    samples: int = 0
    waited: float = 0.0  # seconds that the caller spent inside next()
    first_wait: float = 0.0  # of that, for the very first batch
    restart_waits: float = 0.0  # and for the first batch of each later pass
    away: float = 0.0  # seconds that it spent between one batch and asking for the next
    seconds: dict[str, float] = field(default_factory=dict)  # by step, summed over threads
    laps: dict[str, dict[str, float]] = field(default_factory=dict)  # by step that joins several calls: each one's
    chunks: Counter[str] = field(default_factory=Counter)  # hits, decodes, spills, spilled bytes
    peak: int = 0
    peak_by_use: dict[str, int] = field(default_factory=dict)
    largest_call: int = 0  # the most bytes that one call of the user's code took
    cut_volumes: int = 0  # open volumes of which only the patches were kept
    skipped: dict[Any, str] = field(default_factory=dict)  # by sample: why
    skips: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add_time(self, step: str, seconds: float) -> None:
        with self._lock:
            self.seconds[step] = self.seconds.get(step, 0.0) + seconds

    def add_call(self, step: str, seconds: float, peak_bytes: int) -> None:
        self.add_time(step, seconds)
        self.largest_call = max(self.largest_call, peak_bytes)

    def add_wait(self, seconds: float, is_first: bool) -> None:
        self.waited += seconds
        if is_first and self.first_wait:
            self.restart_waits += seconds
        elif is_first:
            self.first_wait = seconds

    def add_laps(self, step: str, laps: dict[str, float]) -> None:
        with self._lock:
            known = self.laps.setdefault(step, {})
            for name, seconds in laps.items():
                known[name] = known.get(name, 0.0) + seconds

    def seconds_by_step(self) -> dict[str, float]:
        """With the calls that ran together told apart."""
        found: dict[str, float] = {}
        with self._lock:
            for step, total in self.seconds.items():
                for name, seconds in self.laps.get(step, {step: total}).items():
                    found[name] = found.get(name, 0.0) + seconds
        return found

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(step, time.perf_counter() - started)
