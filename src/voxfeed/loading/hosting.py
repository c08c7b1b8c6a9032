"""The scheduler's side of calls of the user's code: the bytes to set aside for one, and how many run at once."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from voxfeed.loading.scheduler import Scheduler
from voxfeed.memory.sizes import MIB
from voxfeed.workers import UserCodeExecutor

USE = "the user's code"
_FIRST_GUESS = 512 * MIB


class ScheduledCalls:
    def __init__(self, executor: UserCodeExecutor, limit: int) -> None:
        self.executor, self._limit = executor, limit
        self.of_sending: dict[Any, Any] = {}  # work that holds for as long as the executor has this state of the code
        self._recent: dict[str, deque[int]] = {}  # by step: the bytes that its latest calls took

    def expected_bytes(self, step: str) -> int:
        """What a call will take, going by the latest ones."""
        return min(max(self._recent.get(step, [0])), self._limit)

    def calls_at_once(self, step: str) -> int:
        """Until a call has been measured, a small budget admits just one."""
        count = self.executor.count
        return max(1, count if step in self._recent else min(count, self._limit // _FIRST_GUESS))

    def record(self, step: str, nbytes: int) -> None:
        """Call with the scheduler's lock held."""
        self._recent.setdefault(step, deque(maxlen=4)).append(nbytes)

    def run(
        self, scheduler: Scheduler, rank: int, function: Callable[..., Any], argument: Callable[[str], Any], **how: Any
    ) -> tuple[Any, int | None]:
        """`UserCodeExecutor.run`, in a task of this scheduler."""
        scheduler.check_open()
        in_caller = functools.partial(scheduler.in_caller, rank)
        return self.executor.run(function, argument, in_caller=in_caller, away=scheduler.away, **how)
