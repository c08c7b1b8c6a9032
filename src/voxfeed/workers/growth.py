"""A worker's watch over its own memory: the peak of each call, and growth that does not stop."""

import contextlib
import ctypes
import gc
import mmap
import os
import resource
from collections import Counter
from typing import NamedTuple

import psutil


class Growth(NamedTuple):
    step: str
    bytes_per_sample: float
    total: int


class Gauge:
    """Reads this process's memory in a few microseconds. Without /proc, a peak is only the rise from start to end."""

    def __init__(self) -> None:
        self._statm = _open("/proc/self/statm", os.O_RDONLY)
        self._peak_reset = _open("/proc/self/clear_refs", os.O_WRONLY)
        self._before = (0, 0)

    def private(self) -> int:
        return self._read()[0]

    def start(self) -> None:
        if self._peak_reset is not None:
            try:
                os.write(self._peak_reset, b"5")
            except OSError:
                self._peak_reset = None
        self._before = self._read()

    def peak(self) -> int:
        """How far private memory rose since `start`."""
        private, shared = self._read()
        if self._peak_reset is not None:
            highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            private = max(private, highest - max(shared, self._before[1]))
        return max(private - self._before[0], 0)

    def _read(self) -> tuple[int, int]:
        """Private and shared resident bytes."""
        if self._statm is None:
            return psutil.Process().memory_info().rss, 0
        _, resident, shared, _ = os.pread(self._statm, 128, 0).split(None, 3)
        return (int(resident) - int(shared)) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


class GrowthWatch:
    """Tells a leak from warming up.

    Each step's first call is warm-up. After that a worker has outgrown the limit when it has risen by more, and at
    least half the limit is left without its two largest jumps, which a late import or a lazily read table explains.
    """

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._size = gauge.private()
        self._grown = 0
        self._highest = 0
        self._jumps = [0, 0]
        self._rise_of: Counter[str] = Counter()
        self._samples_of: Counter[str] = Counter()

    def note_new_code(self) -> None:
        """Loading code is not growth, but what leaked outside the old code still counts."""
        self._highest = self._grown = max(self._grown + min(self._change(), 0), 0)
        self._jumps = [0, 0]

    def note_call(self, step: str, samples: int, limit: float) -> Growth | None:
        """Call this once the argument and the result are freed."""
        if step not in self._samples_of:
            self._samples_of[step] = 0
            release_free_memory(collect=False)
            self._change()
            return None
        self._samples_of[step] += samples
        self._add(step)
        if self._grown > self._highest:
            self._jumps = sorted([*self._jumps, self._grown - self._highest])[1:]
            self._highest = self._grown
        if not self._outgrows(limit):
            return None
        release_free_memory()  # garbage, and what malloc keeps, are no leak
        self._add(step)
        if not self._outgrows(0.9 * limit):  # the margin keeps collections rare
            return None
        worst, rise = self._rise_of.most_common(1)[0]
        return Growth(worst, rise / max(self._samples_of[worst], 1), self._grown)

    def _outgrows(self, limit: float) -> bool:
        return self._grown > limit and self._grown - sum(self._jumps) > limit / 2

    def _add(self, step: str) -> None:
        change = self._change()
        self._grown += change
        self._rise_of[step] += change

    def _change(self) -> int:
        before, self._size = self._size, self._gauge.private()
        return self._size - before


def release_free_memory(collect: bool = True) -> None:
    if collect:
        gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


def _open(path: str, flags: int) -> int | None:
    try:
        return os.open(path, flags)
    except OSError:
        return None
