"""Running a function over many records, on threads, with a progress bar once it takes long."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from voxfeed.memory.limits import usable_cores

T = TypeVar("T")
_QUIET_SECONDS = 2.0


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Quick work shows nothing. Slow work shows a bar on standard error."""
    started = time.monotonic()
    remaining = iter(items)
    for done, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() - started > _QUIET_SECONDS and done < total:
            from rich.console import Console
            from rich.progress import Progress

            with Progress(console=Console(file=sys.stderr), transient=True) as bar:
                yield from bar.track(remaining, total=total, completed=done, description=description)


def for_each(function: Callable[[int], T], count: int, description: str, *, threads: bool = True) -> list[T]:
    """`[function(i) for i in range(count)]`. More threads than cores, since reading headers mostly waits."""
    if not threads or count < 4:
        return list(with_progress(map(function, range(count)), count, description))
    workers = min(16, 2 * usable_cores())
    with ThreadPoolExecutor(workers, thread_name_prefix="voxfeed-headers") as pool:
        rounds = (range(count)[start : start + 16 * workers] for start in range(0, count, 16 * workers))
        return list(with_progress((r for part in rounds for r in pool.map(function, part)), count, description))
