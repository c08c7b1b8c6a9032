"""What a loader has running: its engine and its workers. None of it refers back to the loader."""

import functools
import math
import os
from typing import Any

import torch

from voxfeed.batching.device import Transfer
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages.batched import BatchStage
from voxfeed.datasets.stages.user_code import Calls, UserStage, name_of
from voxfeed.io.paths import is_url
from voxfeed.loading.batch_sampler import BatchSampler, Stream
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.engine import Engine, Settings
from voxfeed.loading.fetching import Fetcher, FetchingEngine, IteratingEngine, TurnTakingEngine
from voxfeed.loading.groups import Groups
from voxfeed.loading.hosting import ScheduledCalls
from voxfeed.loading.rendering import RenderingEngine
from voxfeed.loading.runner import Site
from voxfeed.loading.scheduler import Scheduler
from voxfeed.loading.tally import Tally
from voxfeed.util.introspect import reachable
from voxfeed.util.tree import leaves
from voxfeed.volume.volume import Volume
from voxfeed.workers import UserCodeExecutor

_MOST_GROUPS_AHEAD = 16
_REMOTE_THREADS = 12
_SHARING_MODULES = ("multiprocessing.", "ctypes")


class Runtime:
    def __init__(
        self, config: LoaderConfig, batches: BatchSampler, tally: Tally, torchs_seeds: torch.Generator | None = None
    ) -> None:
        self.config, self._batches = config, batches
        # With no seed of the loader's own, a worker_init_fn that seeds gets the numbers that it would get under torch.
        may_seed = config.asks_for_workers and config.worker_init_fn and not isinstance(config.dataset, Dataset)
        self._torchs_seeds = torchs_seeds if may_seed else None
        self._settings = Settings(
            config.rules, config.collate_fn, config.is_batched, config.return_shapes, config.skips
        )
        self._start_afresh(tally)

    def _start_afresh(self, tally: Tally) -> None:
        config, dataset = self.config, self.config.dataset
        self._pid, self.tally = os.getpid(), tally
        self.engine: Engine | None = None
        self.of_pass: dict[Any, Any] = {}
        self._calls: list[Calls] = []
        code: Any = Fetcher(dataset, self._settings, config.batch_size or 1, config.drop_last)
        worker_init_fn, has_model = config.worker_init_fn, False
        if self._torchs_seeds is not None:
            worker_init_fn = functools.partial(code.initialize, worker_init_fn)
        if isinstance(dataset, Dataset):
            stages = [stage for stage in dataset._stage.walk() if isinstance(stage, UserStage)]
            code = self._calls = list(dict.fromkeys(stage.calls for stage in stages))
            has_model = any(isinstance(stage, BatchStage) for stage in dataset._stage.walk())
            dataset = next((calls.calls[0].code for calls in code if calls.calls[0].is_source), None)
        # A model is never sent, so changes to it arrive even where workers persist.
        self._may_change = has_model or (bool(code) and (not config.persistent_workers or _holds_shared_memory(code)))
        self.executor: UserCodeExecutor | None = None
        self.host: ScheduledCalls | None = None
        if code:
            self.executor = UserCodeExecutor(
                code,
                dataset,
                count=config.num_workers,
                limit=config.memory,
                workers=config.workers,
                were_asked_for=config.asks_for_workers,
                multiprocessing_context=config.multiprocessing_context,
                worker_init_fn=worker_init_fn,
                timeout=config.timeout,
                on_call=tally.add_call,
            )
            self.host = ScheduledCalls(self.executor, config.memory)

    @property
    def runs_on(self) -> bool:
        """Whether the next epoch can be begun early: the user's code or sampler may change between passes."""
        return self.config.has_own_order and bool(self.config.num_workers) and not self._may_change

    def start_over_if_forked(self) -> None:
        """A fork copies neither threads nor workers."""
        if self._pid != os.getpid():
            self._start_afresh(Tally())

    def stream_ahead(self, draw: SeedKey, first: int) -> Stream | None:
        """The stream being worked on, if it has run on to just this place."""
        self.of_pass.clear()
        batch = self.engine.stream.at(0) if self.engine and self.runs_on else None
        return self.engine.stream if self.engine and batch and (batch.draw, batch.number) == (draw, first) else None

    def serve(self, stream: Stream, draw: SeedKey) -> Engine:
        """The engine, working on this stream. Work on any other is dropped."""
        if self.engine is not None and self.engine.scheduler.closed:  # by a pause that was interrupted
            self.pause()
        if self.engine is not None and self.engine.stream is not stream:
            if self.engine.jobs or self.config.is_iterable:
                self.pause()
            else:
                self.rest()
        if self.host is not None and not self.host.executor.is_started:
            self.host.of_sending = {}
            self.host.executor.start(self._base_seed(draw))
        if self.engine is None:
            self.engine = self._new_engine()
        self.engine.stream = stream
        return self.engine

    def rest(self) -> None:
        """After a whole pass."""
        self.of_pass.clear()
        if self.executor is not None and not self.config.persistent_workers:
            self.executor.stop()

    def pause(self) -> None:
        """Drops all work under way, and ends the threads."""
        engine = self.engine
        if self._pid == os.getpid():
            if engine is not None:
                engine.close()
            self.engine = None
            self.rest()
            if engine is not None:
                engine.scheduler.join()

    def close(self) -> None:
        if self._pid == os.getpid():
            if self.engine is not None:
                self.engine.close()
            if self.executor is not None:
                self.executor.stop()
            self.pause()

    def _base_seed(self, draw: SeedKey) -> int:
        """A stream is replayed on resume, so its workers' seeds must follow from the position."""
        if (seeds := self._torchs_seeds) is None or self.config.is_iterable:
            return draw.number("workers") >> 1
        return int(torch.empty((), dtype=torch.int64, device=seeds.device).random_(generator=seeds))

    def _new_engine(self) -> Engine:
        self.of_pass = {}  # or work that the last engine's threads drop would be awaited
        config, threads = self.config, _thread_count(self.config.dataset, self.config.num_workers)
        # A thread that calls the user's code mostly waits for it, and must not keep batches from being rendered.
        scheduler = Scheduler(config.memory, 2 * threads if self._calls else threads)
        scheduler.chunks.counts_requests = True
        # The user's collate_fn gets its samples on the CPU, and the iterator moves its result.
        to_device = Transfer() if config.collates_late else Transfer(config.device, config.pin_memory)
        in_flight = max(1, config.prefetch_factor * threads)
        if not isinstance(config.dataset, Dataset):
            assert self.host is not None
            parts = scheduler, self.tally, to_device, in_flight, self.host, f"Dataset({name_of(config.dataset)})"
            if config.is_iterable:
                return IteratingEngine(config.batch_size or 1, *parts)
            return TurnTakingEngine(*parts) if self._torchs_seeds else FetchingEngine(*parts)
        stage, starts = config.dataset._stage, self._batches.starts
        site = Site(scheduler, self.tally, self.host, self._calls, self.of_pass)
        count = 1 if starts is None else len(starts) - 1
        at_once = min(count, config.mix if isinstance(config.mix, int) else count) if config.shuffle else 1
        ahead = max(threads + 1, min(at_once + 1, _MOST_GROUPS_AHEAD)) if threads else 0
        groups = Groups(stage, site, starts, at_once, ahead, may_cut=config.has_own_order)
        # Samples are shared out among the threads, so a few batches keep many of them busy.
        depth = max(config.prefetch_factor, math.ceil(in_flight / (config.batch_size or 1))) + 1 if threads else 1
        return RenderingEngine(stage, site, self._settings, groups, to_device, depth)


def _thread_count(dataset: Any, workers: int) -> int:
    """A thread that reads from a server mostly waits, so cores do not limit them. The first record stands for all."""
    if not workers or not isinstance(dataset, Dataset) or dataset._stage.follows_user_code():
        return workers
    sources = [stage for stage in dataset._stage.walk() if not stage.parents and len(stage)]
    return max(workers, _REMOTE_THREADS) if any(_is_remote(stage.record(0)) for stage in sources) else workers


def _is_remote(value: Any) -> bool:
    return any(leaf._node.is_remote if isinstance(leaf, Volume) else is_url(leaf) for leaf in leaves(value))


def _holds_shared_memory(code: Any) -> bool:
    """That is how programs tell persistent workers of a new epoch."""
    return any(
        str(type(item).__module__).startswith(_SHARING_MODULES)
        or (type(item) is torch.Tensor and item.layout is torch.strided and item.is_cpu and item.is_shared())
        for item in reachable(code)
    )
