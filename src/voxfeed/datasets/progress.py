"""Running a function over many records, on threads, with a progress bar once it takes long."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from voxfeed.memory.limits import usable_cores
from voxfeed.util.progress import with_progress

T = TypeVar("T")


def for_each(function: Callable[[int], T], count: int, description: str, *, threads: bool = True) -> list[T]:
    """`[function(i) for i in range(count)]`. More threads than cores, since reading headers mostly waits."""
    if not threads or count < 4:
        return list(with_progress(map(function, range(count)), count, description))
    workers = min(16, 2 * usable_cores())
    with ThreadPoolExecutor(workers, thread_name_prefix="voxfeed-headers") as pool:
        rounds = (range(count)[start : start + 16 * workers] for start in range(0, count, 16 * workers))
        return list(with_progress((r for part in rounds for r in pool.map(function, part)), count, description))
