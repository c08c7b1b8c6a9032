"""A watch over the memory of the process that runs the user's code: each call's peak, and growth that does not stop."""

import contextlib
import ctypes
import gc
import os
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from voxfeed.formats.array import is_tensor
from voxfeed.volume.samples import leaves
from voxfeed.volume.volume import Volume

_STATUS = re.compile(rb"VmHWM:\s*(\d+) kB\s*VmRSS:\s*(\d+) kB\s*RssAnon:\s*(\d+)")
_CALLS_PROBED = 4


class Growth(NamedTuple):
    step: str
    bytes_per_sample: float
    total: int


class Gauge:
    """Reads this process's memory in microseconds. On macOS, a peak is only the rise from start to end.

    The system keeps one high-water mark for a process. Unless that may be reset, only a new record shows as a peak.
    """

    def __init__(self, resets_peak: bool) -> None:
        self._status = self._open("/proc/self/status", os.O_RDONLY) if hasattr(os, "pread") else None
        self._peak_reset = self._open("/proc/self/clear_refs", os.O_WRONLY) if resets_peak else None
        self._before = (0, 0, 0)

    def private(self) -> int:
        return self._read()[0]

    def start(self) -> None:
        if self._peak_reset is not None:
            with contextlib.suppress(OSError):
                os.write(self._peak_reset, b"5")
        self._before = self._read()

    def peak(self) -> int:
        """How far private memory rose since `start`."""
        private, shared, highest = self._read()
        if highest > self._before[2]:
            private = max(private, highest - max(shared, self._before[1]))
        return max(private - self._before[0], 0)

    def _read(self) -> tuple[int, int, int]:
        """Private and shared resident bytes, and the most that they have been together."""
        found = None if self._status is None else _STATUS.search(os.pread(self._status, 1 << 14, 0))
        if found is None:
            memory = psutil.Process().memory_info()
            return memory.rss, 0, getattr(memory, "peak_wset", 0)  # which Windows has
        highest, resident, private = (int(kilobytes) * 1024 for kilobytes in found.groups())
        return private, resident - private, highest

    def _open(self, path: str, flags: int) -> int | None:
        if sys.platform != "linux":
            return None
        try:
            descriptor = os.open(path, flags)
        except OSError:
            return None
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor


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


class LeakProbe:
    """Finds a leak in the trainer's own process, where growth is as likely to be the trainer's.

    Once it has grown past the limit, a few calls are weighed exactly, to see what they keep beside their results.
    """

    def __init__(self, gauge: Gauge, limit: int) -> None:
        self._gauge, self._due = gauge, float(limit)
        self._start: int | None = None
        self._samples = 0
        self._kept: list[float] = []

    def run(self, call: Callable[[], Any], step: str, samples: int) -> tuple[Any, Growth | None]:
        before = self._gauge.private()
        if self._start is None and self._samples:  # the first call is warm-up
            self._start = before
        self._samples += samples
        if self._start is None or (before - self._start <= self._due and not self._kept):
            return call(), None
        release_free_memory(collect=False)
        before, result = self._gauge.private(), call()
        release_free_memory(collect=False)
        after = self._gauge.private()
        self._kept.append((after - before - sum(map(_bytes_of, leaves(result)))) / samples)
        if len(self._kept) < _CALLS_PROBED:
            return result, None
        rate, self._kept = sum(sorted(self._kept)[:-1]) / (_CALLS_PROBED - 1), []  # one jump is no leak
        is_leak = rate * self._samples > self._due / 2
        self._due = float("inf") if is_leak else max(self._due, 1.5 * (after - self._start))
        return result, Growth(step, rate, after - self._start) if is_leak else None


def _bytes_of(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return max(value.nbytes, getattr(value.base, "nbytes", 0))
    if is_tensor(value) and not value.is_sparse:
        return value.untyped_storage().nbytes()
    return value.nbytes if isinstance(value, Volume) else sys.getsizeof(value)


def release_free_memory(collect: bool = True) -> None:
    if collect:
        gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)
