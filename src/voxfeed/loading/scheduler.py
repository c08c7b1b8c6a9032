"""Runs tasks on threads, and grants them bytes, in delivery order.

A task's rank is the number of the batch that needs it, and the head is the batch that the caller wants next.
Nothing deadlocks, because:

- a task that waits for bytes holds none, and gives up its lane, so an earlier task can always start;
- the bytes of batches are granted in order, and a head that must be made again can have later batches dropped;
- everything else that is held can be evicted or spilled.

Ctrl-C can stop the caller's thread at any call. So that thread takes the lock only by `with`, never waits on a
Condition, which could leave the lock in the wrong hands, and drops the whole scheduler after an interrupt.
"""

import bisect
import contextlib
import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from voxfeed.errors import Cancelled
from voxfeed.formats.chunks import ChunkCache
from voxfeed.loading import forking
from voxfeed.memory.budget import Budget
from voxfeed.memory.buffers import BufferPool

T = TypeVar("T")
Task = Callable[[], None]

_IDLE_SECONDS = 1.0  # then a thread ends, so a loader at rest has none
_CLOSING_SECONDS = 2.0


@dataclass
class Grant:
    nbytes: int  # lowered when some are passed on to what the task leaves behind


class Scheduler:
    """With no lanes, tasks run in the caller's thread while it waits."""

    def __init__(self, limit: int, lanes: int) -> None:
        self.budget = Budget(limit)
        self.lock = self.budget.lock
        self.buffers = BufferPool(self.budget)
        self.chunks = ChunkCache(self.budget)
        self.lanes = lanes
        self.head = 0
        self.headroom = 0  # what read-ahead leaves free, so that the head and returning buffers find room
        self.drop_one: Callable[[], bool] | None = None  # frees a finished batch that is not the head, if there is one
        self.closed = False
        self._has_spilled = False
        self._serial = itertools.count()
        self._queued: list[tuple[int, int, Task]] = []
        self._errands: list[tuple[int, int, Task]] = []  # tasks that only the caller may run
        self._started: deque[Task] = deque()
        self._running = 0
        self._calls = 0
        self._away = 0  # of those running
        self._is_still = False
        self._crash: BaseException | None = None
        self._idle = 0
        self._wanting_bytes: list[tuple[int, int]] = []
        self._blocked: list[Callable[[], bool]] = []
        self._caller_awaits: Callable[[], bool] | None = None
        self._threads: set[threading.Thread] = set()
        self._has_task = threading.Condition(self.lock)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        if lanes:
            forking.watch(self)

    def submit(self, rank: int, task: Task) -> None:
        """Call with the lock held. The task handles its own errors."""
        heapq.heappush(self._queued if self.lanes else self._errands, (rank, next(self._serial), task))
        self._dispatch()

    def announce(self) -> None:
        """Says that bytes came free, or that something waited for has happened. Call with the lock held."""
        self.budget.changed.notify_all()
        if self._caller_awaits is not None and self._caller_awaits():
            self._wake_caller()

    def check_open(self) -> None:
        if self.closed:
            raise Cancelled

    def await_room(
        self,
        rank: int,
        need: Callable[[], int],
        reuses: Callable[[], bool] = lambda: False,
        gate: Callable[[], bool] = lambda: True,
        in_turn: Callable[[], bool] = lambda: True,
    ) -> None:
        """Returns when `need()` bytes can be taken. Call with the lock held, and take them before releasing it.

        Read-ahead also leaves the headroom free, unless it `reuses` a spare buffer. `gate` says whether anything else
        that the task needs, such as a worker, is free. A task that is not `in_turn` goes only when no other can.
        """

        def fits() -> bool:
            headroom = 0 if rank <= self.head or reuses() else self.headroom
            return in_turn() and self.budget.obtainable >= need() + headroom

        self.check_open()
        if not (self._wanting_bytes and self._wanting_bytes[0][0] <= rank) and gate() and fits():
            return
        ticket = (rank, next(self._serial))
        bisect.insort(self._wanting_bytes, ticket)
        self.budget.changed.notify_all()  # an earlier task may have been counting on this one to get somewhere
        try:
            while not ((is_first := self._wanting_bytes[0] is ticket and gate()) and fits()):
                stalled = is_first and self._is_stalled()
                if stalled and self.budget.obtainable >= need():
                    break
                # Once the head has had to spill, the batch after it would only have to do so later.
                is_urgent = is_first and in_turn() and rank <= self.head + self._has_spilled
                if (stalled or is_urgent) and self.chunks.spill_one():
                    self._has_spilled = True
                    self.announce()
                elif stalled:
                    if not (self.drop_one and self.drop_one()):
                        break  # only the results of the user's code, which cannot be refused, are in the way
                else:
                    with self._out_of_lane():
                        self.budget.changed.wait(_IDLE_SECONDS)
                self.check_open()
        finally:
            self._wanting_bytes.remove(ticket)
            self.budget.changed.notify_all()
            self._dispatch()

    @contextlib.contextmanager
    def granted(
        self, rank: int, need: Callable[[], int], use: str, calls_at_once: Callable[[], int] | None = None
    ) -> Iterator[Grant]:
        """Bytes for the length of the block. With `calls_at_once`, the block is one of so many calls of user code."""
        with self.lock:
            self.await_room(rank, need, gate=lambda: not calls_at_once or self._calls < calls_at_once())
            grant = Grant(need())
            self.budget.take(grant.nbytes, use)
            self._calls += bool(calls_at_once)
        try:
            yield grant
        finally:
            with self.lock:
                self.budget.give_back(grant.nbytes, use)
                self._calls -= bool(calls_at_once)
                self.announce()

    def has_room(self, rank: int, nbytes: int) -> bool:
        """Whether bytes can be taken now, ahead of nobody. Call with the lock held."""
        return self.budget.obtainable >= nbytes and not (self._wanting_bytes and self._wanting_bytes[0][0] < rank)

    def block_until(self, happened: Callable[[], bool]) -> None:
        """Waits, in a task, for another task's work. Call with the lock held."""
        self._blocked.append(happened)
        try:
            while not happened():
                self.check_open()
                with self._out_of_lane():
                    self.budget.changed.notify_all()
                    self._wait_quietly(happened)
        finally:
            self._blocked.remove(happened)

    def in_caller(self, rank: int, function: Callable[[], T]) -> T:
        """Has the caller run a function the next time that it waits."""
        if not self.lanes:
            return function()
        outcome: list[tuple[Any, Exception | None]] = []

        def errand() -> None:
            try:
                outcome.append((function(), None))
            except Exception as error:
                outcome.append((None, error))

        with self.lock:
            heapq.heappush(self._errands, (rank, next(self._serial), errand))
            self._wake_caller()
            self.block_until(lambda: bool(outcome))
        result, error = outcome.pop()
        if error is not None:
            raise error
        return result

    def wait(self, ready: Callable[[], bool]) -> None:
        """Waits in the caller's thread, running errands meanwhile."""
        while True:
            with self.lock:
                self._caller_awaits = None
                if ready():
                    return
                self.check_open()
                if self._crash is not None:
                    raise self._crash
                errand = heapq.heappop(self._errands)[2] if self._errands else None
                if errand is None:
                    self._caller_awaits = ready
                    if self._wanting_bytes:
                        self.budget.changed.notify_all()
            if errand is None:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=_IDLE_SECONDS)
            else:
                errand()
                del errand
                with self.lock:
                    self.announce()

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Marks a task as being in the user's code, or waiting for it, which a fork does not wait for."""
        with self.lock:
            self._away += 1
            if self._is_still:
                self.budget.changed.notify_all()
        try:
            yield
        finally:
            with self.lock:
                self._away -= 1

    def stand_still(self, deadline: float) -> bool:
        """Waits until no task is at work, and keeps the lock so that none goes on. If True, `carry_on` must follow."""
        if threading.current_thread() in self._threads or not self.lock.acquire(timeout=_CLOSING_SECONDS):
            return False
        self._is_still = True
        try:
            while self._threads and self._running > self._away and time.monotonic() < deadline:
                self.budget.changed.wait(0.01)
        except BaseException:
            self.carry_on()
            raise
        return True

    def carry_on(self) -> None:
        self._is_still = False
        try:
            self._dispatch()
        finally:
            self.lock.release()

    def close(self) -> None:
        """Drops the tasks that have not begun. The collector may call this inside the lock, so it does not insist."""
        self.closed, self.drop_one = True, None
        self._wake_caller()
        if self.budget.is_lock_available(within=0.2):
            with self.lock:
                self._drop_everything()

    def join(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        threads = list(self._threads)
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))

    def _drop_everything(self) -> None:
        self._crash = self._caller_awaits = None
        self._queued.clear()
        self._errands.clear()
        self.buffers.close()
        self.chunks.close()
        self.budget.changed.notify_all()
        self._has_task.notify_all()

    def _wake_caller(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def _wait_quietly(self, happened: Callable[[], bool]) -> None:
        while not (happened() or self.closed):
            self.budget.changed.wait(_IDLE_SECONDS)

    def _is_stalled(self) -> bool:
        """Whether the caller waits, and only the asking task could still get anywhere."""
        if not self.lanes:
            return True
        waits = self._caller_awaits is not None and not self._caller_awaits()
        busy = self._running > 1 or self._errands or self._can_start()
        return waits and not busy and not any(happened() for happened in self._blocked)

    @contextlib.contextmanager
    def _out_of_lane(self) -> Iterator[None]:
        self._running -= 1
        try:
            self._dispatch()
            yield
        finally:
            self._running += 1

    def _can_start(self) -> bool:
        return bool(self._queued) and not (self._wanting_bytes and self._wanting_bytes[0][0] <= self._queued[0][0])

    def _dispatch(self) -> None:
        while self._running < self.lanes and self._can_start() and not (self.closed or self._is_still):
            self._started.append(heapq.heappop(self._queued)[2])
            self._running += 1
            if self._idle >= len(self._started):
                self._has_task.notify()
            else:
                self._idle += 1
                thread = threading.Thread(target=self._work, name="voxfeed", daemon=True)
                thread.start()
                self._threads.add(thread)

    def _work(self) -> None:
        with self.lock:
            while self._started or (not self.closed and self._has_task.wait_for(self._has_news, _IDLE_SECONDS)):
                if not self._started:
                    break
                task = self._started.popleft()
                self._idle -= 1
                self.lock.release()
                try:
                    with contextlib.suppress(Cancelled):
                        task()
                    forking.go_first()
                except BaseException as error:  # no batch will report it, and the caller would wait for ever
                    self._crash = error
                    self._wake_caller()
                finally:
                    del task
                    self.lock.acquire()
                    self._running -= 1
                    self._idle += 1
                    self._dispatch()
                    self.announce()
            self._idle -= 1
            if self.closed:  # what this thread has queued since would hold its batch until a full collection
                self._drop_everything()
            self._threads.discard(threading.current_thread())

    def _has_news(self) -> bool:
        return bool(self._started) or self.closed
