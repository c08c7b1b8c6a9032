"""Measuring this process's memory."""

import gc
import threading

import psutil

from voxfeed.workers.growth import release_free_memory


def settle(young_only: bool = False) -> None:
    """Returns freed memory to the system, so that what is measured next cannot hide in it."""
    gc.collect(1 if young_only else 2)  # a full collection takes 0.1 s once torch is imported
    release_free_memory(collect=False)


def private_bytes() -> int:
    """Resident memory without mapped files, whose pages the system can drop."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class Peak:
    """The resident memory at the start of a block, and the most during it, sampled every 5 ms."""

    def __enter__(self) -> "Peak":
        settle()
        self._process, self._done = psutil.Process(), threading.Event()
        self.start = self.most = int(self._process.memory_info().rss)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def _watch(self) -> None:
        while not self._done.wait(0.005):
            self.most = max(self.most, self._process.memory_info().rss)

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
