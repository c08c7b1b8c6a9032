"""Calls that mostly wait for a network, made at the same time."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 32
_allowed = contextvars.ContextVar("calls at once", default=MOST_AT_ONCE)


@contextlib.contextmanager
def allowing(count: int) -> Iterator[None]:
    """Limits `overlapped` within the block, to the calls for which there is memory."""
    token = _allowed.set(count)
    try:
        yield
    finally:
        _allowed.reset(token)


def overlapped(function: Callable[[T], R], items: Iterable[T], each: int = 1) -> list[R]:
    """As `list(map(...))`, with the first item's error if several fail. Nested calls share what is allowed.

    One item counts for `each` calls.
    """
    todo = list(items)
    count = min(_allowed.get() // each, len(todo))
    if count < 2:
        return list(map(function, todo))
    share = _allowed.get() // count
    results: list[Any] = [None] * len(todo)
    failures: dict[int, BaseException] = {}
    numbers, lock = iter(range(len(todo))), threading.Lock()

    def work() -> None:
        _allowed.set(share)
        while not failures:
            with lock:
                number = next(numbers, None)
            if number is None:
                return
            try:
                results[number] = function(todo[number])
            except BaseException as error:
                failures[number if isinstance(error, Exception) else -1] = error

    # Threads of its own leave no pool to be lost in a fork, and cost little beside a round trip.
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name="voxfeed-fetch", daemon=True)
        for _ in range(count - 1)
    ]
    for thread in threads:
        thread.start()
    contextvars.copy_context().run(work)
    for thread in threads:
        thread.join()
    if failures:
        raise failures[min(failures)]
    return results
