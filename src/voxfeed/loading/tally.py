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
    away: float = 0.0  # seconds that it spent between one batch and asking for the next
    seconds: dict[str, float] = field(default_factory=dict)  # by step, summed over threads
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

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(step, time.perf_counter() - started)
