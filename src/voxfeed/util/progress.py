"""A progress bar for work that turns out to take long."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 2.0
_one_bar = threading.Lock()  # several would write over each other


def with_progress(
    items: Iterable[T], total: int, description: str, amount: Callable[[T], int] = lambda item: 1
) -> Iterator[T]:
    """Quick work shows nothing. Slow work shows a bar on standard error."""
    started, remaining, done = time.monotonic(), iter(items), 0
    for item in remaining:
        yield item
        done += amount(item)
        if time.monotonic() - started > _QUIET_SECONDS and done < total and _one_bar.acquire(blocking=False):
            try:
                from rich.console import Console
                from rich.markup import escape
                from rich.progress import Progress

                console = Console(file=sys.stderr)
                with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
                    task = bar.add_task(escape(description), total=total, completed=done)
                    for later in remaining:
                        yield later
                        bar.advance(task, amount(later))
            finally:
                _one_bar.release()
