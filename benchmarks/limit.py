"""What runs a `limit` side: one bare step on every core, with no planning, collating, allocation or budget."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from benchmarks.peers import CORES
from benchmarks.workload import Batch


class BareLoop:
    """Each core fills its own copy of `batch` again and again, by `fill(index, **that sample's part of each field)`.

    With `whole_batches`, for samples so small that a call would count, it is `fill(first index, **the batch)`.
    Batches are only there to be counted: they come in any order, and are overwritten while in hand.
    """

    def __init__(
        self, fill: Callable[..., None], samples: int, whole_batches: bool = False, **batch: np.ndarray
    ) -> None:
        self._whole_batches = whole_batches
        self._fill, self._size = fill, len(next(iter(batch.values())))
        self._steps = samples // self._size
        self._numbers, self._is_closed = itertools.count(), False
        self._done: queue.Queue[Batch | Exception] = queue.Queue(CORES)
        self._threads = [threading.Thread(target=self._work, args=[batch], daemon=True) for _ in range(CORES)]
        for thread in self._threads:
            thread.start()

    def _work(self, template: dict[str, np.ndarray]) -> None:
        batch = {key: array.copy() for key, array in template.items()}
        slots = [{key: array[slot, ...] for key, array in batch.items()} for slot in range(self._size)]
        if self._whole_batches:
            slots = [batch]
        try:
            while not self._is_closed:
                for index, slot in enumerate(slots, start=next(self._numbers) % self._steps * self._size):
                    self._fill(index, **slot)
                self._done.put(batch)
        except Exception as error:
            self._done.put(error)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._steps):
            if isinstance(batch := self._done.get(), Exception):
                raise batch
            yield batch

    def close(self) -> None:
        self._is_closed = True
        while any(thread.is_alive() for thread in self._threads):
            with suppress(queue.Empty):
                self._done.get(timeout=0.01)
