"""Runs tasks on threads, and reserves bytes for them, in the order in which batches are delivered.

Each task has the number of the batch that needs it. The head is the batch that is wanted next, and the main thread is
the one that asks for it. Nothing deadlocks, because:

- a task that waits makes way for another, and one that waits for bytes holds none;
- batches get their bytes in order, and a head that must be made again can have later batches dropped;
- everything else that is held can be evicted or spilled.

Ctrl-C can stop the main thread at any call. So that thread takes the lock only by `with`, never waits on a Condition,
which could leave the lock in the wrong hands, and drops the whole scheduler after an interrupt.
"""

import bisect
import contextlib
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from voxfeed.errors import Cancelled
from voxfeed.io.chunks import ChunkCache
from voxfeed.loading.report import SCRATCH
from voxfeed.memory.budget import Budget, Reservation
from voxfeed.memory.buffers import BufferPool, capacity
from voxfeed.util import forking
from voxfeed.util.once import this_thread

T = TypeVar("T")
_Test = Callable[[], bool]

_IDLE_SECONDS = 1.0  # then a thread ends, so a loader at rest has none. Waits also look up, as Ctrl-C may lose a notice
_CLOSING_SECONDS = 2.0


class _Entry(NamedTuple):
    """A task that is to start, or with `resume`, one that is to go on."""

    batch_number: int
    serial: int
    task: Callable[[], None] | None
    when: _Test | None = None
    resume: threading.Condition | None = None


class Scheduler:
    """At most `threads` tasks are at work at once. With none, tasks run in the main thread while it waits."""

    def __init__(self, limit: int, threads: int) -> None:
        self.budget = Budget(limit)
        self.chunks = ChunkCache(self.budget)
        self.buffers = BufferPool(self.budget)
        self.threads = threads
        self.head = 0
        self.headroom = 0  # what read-ahead leaves free, so that the head and returning buffers find room
        self.drop_one: _Test | None = None  # frees a finished batch that is not the head, if there is one
        self.closed = False
        self._lock, self._serial = self.budget.lock, itertools.count()
        self._queue: list[_Entry] = []  # in order, as are the next two
        self._main_thread_tasks: list[_Entry] = []
        self._wanting_bytes: list[tuple[int, int]] = []
        self._started: deque[_Entry] = deque()  # for idle threads to pick up
        self._current = threading.local()  # a thread's `batch_number`
        self._threads: set[threading.Thread] = set()
        self._running = self._idle = self._calls = self._away = 0
        self._has_spilled = self._is_still = False
        self._crash: BaseException | None = None
        self._main_thread_awaits: _Test | None = None
        self._has_task = threading.Condition(self._lock)
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        if threads:
            forking.watch(self)

    # For any thread

    def submit(self, batch_number: int, task: Callable[[], None], when: _Test | None = None) -> None:
        """The task handles its own errors. `when` is a quick test of whether earlier tasks have done what it needs."""
        with self._lock:
            entry = _Entry(batch_number, next(self._serial), task, when)
            bisect.insort(self._queue if self.threads else self._main_thread_tasks, entry)
            self._dispatch()

    def notify(self) -> None:
        """Says that something waited for may have happened. The end of a task says so too."""
        with self._lock:
            self._dispatch()
            if self._wanting_bytes:
                self.budget.changed.notify_all()
            if self._main_thread_awaits is not None and self._main_thread_awaits():
                self._wake_main_thread()

    def check_open(self) -> None:
        if self.closed:
            raise Cancelled

    # For tasks

    def reserve(self, nbytes: int, use: str) -> Reservation:
        """Waits for room."""
        reservation = Reservation(self.budget, use)
        with self._lock:
            self._await_room(lambda: nbytes)
            reservation.resize(nbytes)
        return reservation

    def reserve_batch(self, batch: Reservation, sizes: Sequence[int], scratch: Reservation, extra: int) -> list[Any]:
        """Waits for room for a batch's buffers and `extra` bytes of scratch, and takes both at once."""
        nbytes = sum(map(capacity, sizes))
        with self._lock:
            self.headroom = nbytes
            self._await_room(lambda: nbytes + extra, reuses=lambda: self.buffers.has_spares_for(sizes))
            buffers = self.buffers.lend(sizes, batch)
            scratch.resize(extra)
        return buffers

    @contextlib.contextmanager
    def reserve_call(self, need: Callable[[], int], use: str, at_once: Callable[[], int]) -> Iterator[Reservation]:
        """Room for one of so many calls of the user's code. Both numbers may change as other calls are measured."""
        reservation = Reservation(self.budget, use)
        with self._lock:
            self._await_room(need, gate=lambda: self._calls < at_once())
            reservation.resize(need())
            self._calls += 1
        try:
            yield reservation
        finally:
            with self._lock:
                self._calls -= 1
                reservation.release()
                self.notify()

    def share_out(self, work: Callable[[Iterable[T]], None], shares: Sequence[T], scratch: int = 0) -> None:
        """Works through the shares on this thread, and on each other that is free and finds room for `scratch`.

        Each thread calls `work` once, with the shares that it gets to first.
        """
        todo, number = deque(shares), self._batch_number()
        working, crashes = list[None](), list[BaseException]()

        def taken() -> Iterator[T]:
            with contextlib.suppress(IndexError):
                while not self.closed:
                    yield todo.popleft()

        def help_out() -> None:
            with Reservation(self.budget, SCRATCH) as reservation:
                with self._lock:
                    if not todo or self.budget.obtainable < scratch or self._bytes_wanted_from() < number:
                        return
                    reservation.resize(scratch)
                    working.append(None)
                try:
                    with contextlib.suppress(Cancelled):
                        work(taken())
                except BaseException as error:
                    crashes.append(error)
                working.pop()

        helpers = min(self.threads, len(shares)) - 1
        for _ in range(helpers):
            self.submit(number, help_out)
        work(taken())
        if helpers > 0:
            with self._lock:
                self._queue = [entry for entry in self._queue if entry.task is not help_out]
            self.wait_until(lambda: not working)
        self.check_open()
        if crashes:
            raise crashes.pop()

    def wait_until(self, happened: _Test) -> None:
        """Waits for another task's work."""
        with self._lock:
            if happened():
                return
            resume = threading.Condition(self._lock)
            entry = _Entry(self._batch_number(), next(self._serial), None, happened, resume)
            bisect.insort(self._queue, entry)
            self._running -= 1
            self.notify()
            while entry in self._queue and not self.closed:
                resume.wait(_IDLE_SECONDS)
            if entry in self._queue:  # it was not resumed, but closed
                self._queue.remove(entry)
                self._running += 1
            self.check_open()

    def in_main_thread(self, function: Callable[[], T]) -> T:
        """Has the main thread run a function the next time that it waits."""
        if not self.threads:
            return function()
        outcome: list[tuple[Any, Exception | None]] = []

        def task() -> None:
            try:
                outcome.append((function(), None))
            except Exception as error:
                outcome.append((None, error))

        with self._lock:
            bisect.insort(self._main_thread_tasks, _Entry(self._batch_number(), next(self._serial), task))
            self._wake_main_thread()
            self.wait_until(lambda: bool(outcome))
        result, error = outcome.pop()
        if error is not None:
            raise error
        return result

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Marks a task as being in the user's code, or waiting for it, which a fork does not wait for."""
        with self._lock:
            self._away += 1
        try:
            yield
        finally:
            with self._lock:
                self._away -= 1

    # For the main thread

    def serve_until(self, ready: _Test) -> None:
        """Waits, running main-thread tasks meanwhile."""
        while True:
            with self._lock:
                self._main_thread_awaits = None
                if ready():
                    return
                self.check_open()
                if self._crash is not None:
                    raise self._crash
                task = self._main_thread_tasks.pop(0).task if self._main_thread_tasks else None
                if task is None:
                    self._main_thread_awaits = ready
                    self.notify()  # a task that waits for bytes may now know that none will come
            if task is None:
                with contextlib.suppress(queue.Empty):
                    self._wake_ups.get(timeout=_IDLE_SECONDS)
            else:
                task()
                del task
                self.notify()

    def stand_still(self, deadline: float) -> bool:
        """Waits until no task is at work, and keeps the lock so that none goes on. If True, `carry_on` must follow."""
        if threading.current_thread() in self._threads or not self._lock.acquire(timeout=_CLOSING_SECONDS):
            return False
        self._is_still = True
        try:
            while self._threads and self._running > self._away and time.monotonic() < deadline:
                self.budget.changed.wait(0.005)
        except BaseException:
            self.carry_on()
            raise
        return True

    def carry_on(self) -> None:
        self._is_still = False
        try:
            self._dispatch()
        finally:
            self._lock.release()

    def close(self) -> None:
        """Drops the tasks that have not begun. The collector may call this inside the lock, so it does not insist."""
        self.closed, self.drop_one = True, None
        self._wake_main_thread()
        self.budget.unless_busy(self._drop_everything, within=0.2)

    def join(self) -> None:
        deadline, threads = time.monotonic() + _CLOSING_SECONDS, list(self._threads)
        for thread in () if threading.current_thread() in threads else threads:
            thread.join(max(0, deadline - time.monotonic()))

    # With the lock held

    def _await_room(self, need: Callable[[], int], reuses: _Test = lambda: False, gate: _Test = lambda: True) -> None:
        """Returns when `need()` bytes can be taken, and whatever else the task needs has opened the `gate`.

        Read-ahead also leaves the headroom free, unless it `reuses` a spare buffer.
        """
        number, budget = self._batch_number(), self.budget

        def fits() -> bool:
            return budget.obtainable >= need() + (0 if number <= self.head or reuses() else self.headroom)

        self.check_open()
        if self._bytes_wanted_from() > number and gate() and fits():
            return
        ticket = (number, next(self._serial))
        bisect.insort(self._wanting_bytes, ticket)
        budget.changed.notify_all()  # an earlier task may have been counting on this one to get somewhere
        try:
            while not ((is_first := self._wanting_bytes[0] is ticket and gate()) and fits()):
                stalled = is_first and self._is_stalled()
                if stalled and budget.obtainable >= need():
                    break
                # Once the head has had to spill, the batch after it would only have to do so later.
                is_urgent = is_first and number <= self.head + self._has_spilled
                if (stalled or is_urgent) and self.chunks.spill_one():
                    self._has_spilled = True
                    self.notify()
                elif not stalled:
                    self._running -= 1
                    self._dispatch()
                    budget.changed.wait(_IDLE_SECONDS)
                    self._running += 1
                elif not (self.drop_one and self.drop_one()):
                    break  # only the results of the user's code, which cannot be refused, are in the way
                self.check_open()
        finally:
            self._wanting_bytes.remove(ticket)
            self.notify()

    def _batch_number(self) -> int:
        return getattr(self._current, "batch_number", self.head)

    def _bytes_wanted_from(self) -> float:
        """The earliest batch that waits for bytes."""
        return self._wanting_bytes[0][0] if self._wanting_bytes else math.inf

    def _is_stalled(self) -> bool:
        """Whether the main thread waits, and only the asking task could still get anywhere."""
        waits = self._main_thread_awaits is not None and not self._main_thread_awaits()
        return not self.threads or (waits and not (self._running > 1 or self._main_thread_tasks or self._next_entry()))

    def _next_entry(self) -> _Entry | None:
        """No task starts behind one that waits for bytes, or threads would pile up there."""
        bound = self._bytes_wanted_from()
        for entry in self._queue:
            if (entry.resume or entry.batch_number < bound) and (entry.when is None or entry.when()):
                return entry
        return None

    def _dispatch(self) -> None:
        while self._running < self.threads and not (self.closed or self._is_still) and (entry := self._next_entry()):
            self._queue.remove(entry)
            self._running += 1
            if entry.resume:
                entry.resume.notify()
                continue
            self._started.append(entry)
            if self._idle >= len(self._started):
                self._has_task.notify()
            else:
                self._idle += 1
                thread = threading.Thread(target=self._work, name="voxfeed", daemon=True)
                thread.start()
                self._threads.add(thread)

    def _work(self) -> None:
        this_thread.team = self
        with self._lock:
            while self._has_task.wait_for(lambda: self._started or self.closed, _IDLE_SECONDS) and self._started:
                self._current.batch_number, _, task, *_ = self._started.popleft()
                self._idle -= 1
                self._lock.release()
                try:
                    with contextlib.suppress(Cancelled):
                        task()  # type: ignore[misc]
                    forking.go_first()
                except BaseException as error:  # no batch will report it, and the main thread would wait for ever
                    self._crash = error
                    self._wake_main_thread()
                finally:
                    del task, _
                    self._lock.acquire()
                    self._running -= 1
                    self._idle += 1
                    self.notify()
            self._idle -= 1
            if self.closed:  # what this thread has queued since would hold its batch until a full collection
                self._drop_everything()
            self._threads.discard(threading.current_thread())

    def _drop_everything(self) -> None:
        self._crash = self._main_thread_awaits = None
        self._queue, self._main_thread_tasks = [entry for entry in self._queue if entry.resume], []
        for condition in [
            self.budget.changed,
            self._has_task,
            *(entry.resume for entry in self._queue if entry.resume),
        ]:
            condition.notify_all()
        self.buffers.close()
        self.chunks.close()

    def _wake_main_thread(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)
