"""Filling caches ahead of training, on threads."""

import dataclasses
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.opening import kinds_of
from voxfeed.datasets.progress import with_progress
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.seeding import globals_restored
from voxfeed.datasets.stage import FIXED_SEED_KEY, SeedKey, Stage
from voxfeed.datasets.stages.user_code import Calls
from voxfeed.errors import Cancelled, UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.memory.limits import usable_cores
from voxfeed.util.tree import replaced
from voxfeed.volume.opening import open
from voxfeed.volume.samples import rendered
from voxfeed.volume.volume import Volume

T = TypeVar("T")


class _Caller:
    """The thread that fills the cache. Models run there, since the current device and autocast belong to a thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._errands: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def run(self, function: Callable[[], T]) -> T:
        if threading.get_ident() == self._thread:
            return function()
        outcome: Future[T] = Future()
        self._errands.put((outcome, function))
        return outcome.result()

    def serve_until(self, task: Future[Any], refusing: bool = False) -> None:
        task.add_done_callback(lambda _: self._errands.put(None))
        while not task.done():
            if errand := self._errands.get():
                outcome, function = errand
                try:
                    if not refusing:
                        outcome.set_result(function())
                except Exception as error:
                    outcome.set_exception(error)
                finally:
                    if not outcome.done():
                        outcome.set_exception(Cancelled())


class _FillingRunner(Runner):
    """Reads in parallel with the others. The user's code runs one call at a time, since it shares the generators."""

    def __init__(self, whole_run: Runner, turn: Any, caller: _Caller | None = None) -> None:
        super().__init__()
        self._whole_run, self._turn, self._caller = whole_run, turn, caller

    def once_a_pass(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._whole_run.shared(key, make)

    def apart(self) -> Any:
        return _FillingRunner(self._whole_run, self._turn, self._caller)

    def __enter__(self) -> "_FillingRunner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._shared.clear()

    def call(self, calls: Calls, index: int, draw: SeedKey, given: Any) -> Any:
        arrays = rendered(given)
        with self._turn, globals_restored(calls.generators()):
            sample = calls.run(index, draw, arrays, kinds_of(given))[0]
            return replaced(sample, _own_copy)

    def in_caller(self, step: str, function: Callable[[], T]) -> T:
        def in_turn() -> T:
            with self._turn:
                return function()

        return self._caller.run(in_turn) if self._caller else in_turn()


def fill(stage: Stage, num_workers: int | None) -> None:
    """Fills the last cache on each branch, and with it those before."""
    if not (caches := _last_caches(stage)):
        raise UsageError("fill_cache needs a dataset with a cache. Call .cache(...) first.")
    if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
        raise UsageError(f"fill_cache: num_workers={num_workers!r} must be an int from 0 up.")
    for cache in caches:
        done = _filled(cache, usable_cores() if num_workers is None else num_workers)
        deque(with_progress(done, len(cache), "Filling the cache"), maxlen=0)


def _filled(cache: CacheStage, threads: int) -> Iterator[int]:
    """Each index, once it is stored. A thread takes all the samples that share upstream work."""
    whole_run, turn, caller = Runner(), threading.RLock(), _Caller()
    starts = cache.parents[0].group_starts()
    groups = itertools.starmap(range, itertools.pairwise(range(len(cache) + 1) if starts is None else starts.tolist()))

    def store(group: range) -> range:
        with _FillingRunner(whole_run, turn, caller) as runner:
            for index in group:
                cache.make(index, FIXED_SEED_KEY, runner)
        return group

    # The first group goes alone, so that the code is fingerprinted once, before any of it runs.
    for group in itertools.islice(groups, 1 if threads else None):
        yield from store(group)
    pending: deque[Future[range]] = deque()

    def oldest() -> range:
        caller.serve_until(pending[0])
        return pending.popleft().result()

    with ThreadPoolExecutor(max(threads, 1), thread_name_prefix="voxfeed-cache") as pool:
        try:
            for group in groups:
                pending.append(pool.submit(store, group))
                if len(pending) > 2 * threads:
                    yield from oldest()
            while pending:
                yield from oldest()
        finally:
            for task in [task for task in pending if not task.cancel()]:
                caller.serve_until(task, refusing=True)


def _last_caches(stage: Stage) -> list[CacheStage]:
    if isinstance(stage, CacheStage):
        return [stage]
    return list(dict.fromkeys(cache for parent in stage.parents for cache in _last_caches(parent)))


def _own_copy(value: Any) -> Any:
    """The code may overwrite the array that it returned in its next call, before this one is stored."""
    if isinstance(value, Volume):
        if any(source.reader.files for source in value._node.sources()):
            return value
        return dataclasses.replace(value, _node=open(value._with_z(value.read()))._node)
    return value.clone() if is_tensor(value) else value.copy() if isinstance(value, np.ndarray) else value
