"""Planning a group's samples in blocks, ahead of the batches that take them.

That costs a fraction of planning each, and tells the chunk cache what will be read next.
"""

import contextlib
import time
from collections import deque
from typing import Any

from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.errors import Cancelled
from voxfeed.io.chunks import ChunkCache
from voxfeed.kernels import rows
from voxfeed.volume.plan.execute import Jobs
from voxfeed.volume.volume import Volume

_FIRST_SIZE, _LARGEST_SIZE = 64, 512
_SECONDS_A_BLOCK = 0.004  # the size grows only while a block is quicker, since its batch waits for it


class Blocks:
    """Threads need not wait for each other: a sample that another is planning can be planned again, and is equal."""

    def __init__(self, stage: Stage, draw: SeedKey, chunks: ChunkCache) -> None:
        self._stage, self._draw, self._chunks = stage, draw, chunks
        self.coming: deque[tuple[int, int]] = deque()  # each sample's index and its batch's number
        self.made: dict[int, Any] = {}  # lazy samples, by index
        self.is_possible = True
        self.reads_chunks = False
        self._size = _FIRST_SIZE

    def make_next(self, runner: Runner, head: int) -> None:
        """Those that fail are left out. Each meets its error again when it is made alone, and reports it in turn."""
        numbers: dict[int, int] = {}
        with contextlib.suppress(IndexError):
            for _ in range(self._size):
                index, numbers[index] = self.coming.popleft()
        numbers = {index: number for index, number in numbers.items() if number >= head}
        if not numbers:
            return
        started = time.thread_time()
        try:
            block = self._stage.make_block(list(numbers), self._draw, runner)
        except Cancelled:
            raise
        except Exception:
            block = None
        if block is None:
            self.is_possible = False
            self.coming.clear()
            return
        self.made.update(zip(numbers, block.samples(), strict=True))
        for value in block.sample.values():
            if isinstance(value, Volume) and any(s.grain not in (None, s.shape) for s in value._plan.sources()):
                self._expect(value, list(numbers.values()))
        if time.thread_time() - started < _SECONDS_A_BLOCK:
            self._size = min(4 * self._size, _LARGEST_SIZE)

    def _expect(self, volume: Volume, numbers: list[int]) -> None:
        jobs, uses = Jobs([volume._plan] * len(numbers), range(len(numbers))), set()
        for read in jobs.reads().tolist():
            source, number = jobs.sources[read[rows.STEP]], numbers[read[rows.PATCH]]
            if source.grain:
                window = tuple(map(slice, read[rows.START : rows.STOP], read[rows.STOP : rows.OUT]))
                uses.update([(key, number) for key in source.unit_keys(window)])
        self._chunks.expect(uses)
        self.reads_chunks = True
