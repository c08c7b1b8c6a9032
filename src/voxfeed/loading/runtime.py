"""What a loader has running: its pipeline and its workers. None of it refers back to the loader."""

import functools
import os
from typing import Any

import torch

from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages.user_code import Calls, UserStage
from voxfeed.io.paths import is_url
from voxfeed.loading.batch_sampler import BatchSampler, Stream
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.pipelines.base import Pipeline, UserCalls
from voxfeed.loading.pipelines.torch_datasets import Fetcher, IterablePipeline, MapStylePipeline
from voxfeed.loading.pipelines.volumes import VolumePipeline
from voxfeed.loading.report import Stats
from voxfeed.util.introspect import reachable
from voxfeed.util.tree import leaves
from voxfeed.volume.volume import Volume
from voxfeed.workers import UserCodeExecutor

_REMOTE_THREADS = 12
_SHARING_MODULES = ("multiprocessing.", "ctypes")


class Runtime:
    def __init__(
        self, config: LoaderConfig, batches: BatchSampler, stats: Stats, torchs_seeds: torch.Generator | None = None
    ) -> None:
        self.config, self._batches = config, batches
        # With no seed of the loader's own, a worker_init_fn that seeds gets the numbers that it would get under torch.
        may_seed = config.asks_for_workers and config.worker_init_fn and not isinstance(config.dataset, Dataset)
        self._torchs_seeds = torchs_seeds if may_seed else None
        self._start_afresh(stats)

    def _start_afresh(self, stats: Stats) -> None:
        config, dataset = self.config, self.config.dataset
        self._pid, self.stats = os.getpid(), stats
        self.pipeline: Pipeline | None = None
        self._calls: list[Calls] = []
        code: Any = Fetcher.of(config)
        worker_init_fn, has_unsent_code = config.worker_init_fn, False
        if self._torchs_seeds is not None:
            worker_init_fn = functools.partial(code.initialize, worker_init_fn)
        if isinstance(dataset, Dataset):
            stages = [stage for stage in dataset._stage.walk() if isinstance(stage, UserStage)]
            code = self._calls = list(dict.fromkeys(stage.calls for stage in stages))
            has_unsent_code = any(stage.user_code() and stage not in stages for stage in dataset._stage.walk())
            dataset = next((calls.calls[0].code for calls in code if calls.calls[0].is_source), None)
        # A model or a lazy function is never sent, so changes to it arrive even where workers persist.
        self._may_change = has_unsent_code or (
            bool(code) and (not config.persistent_workers or _holds_shared_memory(code))
        )
        self.executor: UserCodeExecutor | None = None
        self._user_calls: UserCalls | None = None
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
                on_call=stats.add_call,
            )
            self._user_calls = UserCalls(self.executor, config.memory)

    @property
    def runs_on(self) -> bool:
        """Whether the next epoch can be begun early: the user's code or sampler may change between passes."""
        return self.config.has_own_order and bool(self.config.num_workers) and not self._may_change

    def start_over_if_forked(self) -> None:
        """A fork copies neither threads nor workers."""
        if self._pid != os.getpid():
            self._start_afresh(Stats())

    def stream_ahead(self, draw: SeedKey, first: int) -> Stream | None:
        """The stream being worked on, if it has run on to just this place."""
        if self.pipeline is None:
            return None
        self.pipeline.of_pass.clear()
        batch = self.pipeline.stream.at(0) if self.runs_on else None
        return self.pipeline.stream if batch and (batch.draw, batch.number) == (draw, first) else None

    def serve(self, stream: Stream, draw: SeedKey) -> Pipeline:
        """The pipeline, working on this stream. Work on any other is dropped."""
        if self.pipeline is not None and self.pipeline.scheduler.closed:  # by a pause that was interrupted
            self.pause()
        if self.pipeline is not None and self.pipeline.stream is not stream:
            if self.pipeline.jobs or self.config.is_iterable:
                self.pause()
            else:
                self.rest()
        if self._user_calls is not None and not self._user_calls.executor.is_started:
            self._user_calls.of_sending.clear()
            self._user_calls.executor.start(self._base_seed(draw))
        if self.pipeline is None:
            self.pipeline = self._new_pipeline()
        self.pipeline.stream = stream
        return self.pipeline

    def rest(self) -> None:
        """After a whole pass."""
        if self.pipeline is not None:
            self.pipeline.of_pass.clear()
        if self.executor is not None and not self.config.persistent_workers:
            self.executor.stop()

    def pause(self) -> None:
        """Drops all work under way, and ends the threads."""
        pipeline = self.pipeline
        if self._pid == os.getpid():
            if pipeline is not None:
                pipeline.close()
            self.pipeline = None
            self.rest()
            if pipeline is not None:
                pipeline.scheduler.join()

    def close(self) -> None:
        if self._pid == os.getpid():
            if self.pipeline is not None:
                self.pipeline.close()
            if self.executor is not None:
                self.executor.stop()
            self.pause()

    def _base_seed(self, draw: SeedKey) -> int:
        """A stream is replayed on resume, so its workers' seeds must follow from the position."""
        if (seeds := self._torchs_seeds) is None or self.config.is_iterable:
            return draw.number("workers") >> 1
        return int(torch.empty((), dtype=torch.int64, device=seeds.device).random_(generator=seeds))

    def _new_pipeline(self) -> Pipeline:
        config, calls = self.config, self._user_calls
        if isinstance(config.dataset, Dataset):
            threads = _thread_count(config.dataset, config.num_workers)
            return VolumePipeline(config, self.stats, threads, self._batches.starts, calls, self._calls)
        assert calls is not None
        if config.is_iterable:
            return IterablePipeline(config, self.stats, calls)
        return MapStylePipeline(config, self.stats, calls, takes_turns=self._torchs_seeds is not None)


def _thread_count(dataset: Dataset, workers: int) -> int:
    """A thread that reads from a server mostly waits, so cores do not limit them. The first record stands for all."""
    if not workers or dataset._stage.follows_user_code():
        return workers
    sources = [stage for stage in dataset._stage.walk() if not stage.parents and len(stage)]
    return max(workers, _REMOTE_THREADS) if any(_is_remote(stage.record(0)) for stage in sources) else workers


def _is_remote(value: Any) -> bool:
    return any(leaf._plan.is_remote if isinstance(leaf, Volume) else is_url(leaf) for leaf in leaves(value))


def _holds_shared_memory(code: Any) -> bool:
    """That is how programs tell persistent workers of a new epoch."""
    return any(
        str(type(item).__module__).startswith(_SHARING_MODULES)
        or (type(item) is torch.Tensor and item.layout is torch.strided and item.is_cpu and item.is_shared())
        for item in reachable(code)
    )
