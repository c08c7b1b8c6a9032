"""What a loader has running: its engine and its workers. None of it refers back to the loader."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from voxfeed.batching.device import Transfer, pin
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.stage import Draw
from voxfeed.datasets.stages.batched import BatchStage
from voxfeed.datasets.stages.user_code import Calls, UserStage, name_of
from voxfeed.loading.engine import Engine, Settings
from voxfeed.loading.fetching import END, Fetcher, FetchingEngine, IteratingEngine
from voxfeed.loading.groups import Groups
from voxfeed.loading.hosting import Host
from voxfeed.loading.lanes import lanes_for
from voxfeed.loading.planner import Planner
from voxfeed.loading.plans import Stream
from voxfeed.loading.rendering import RenderingEngine
from voxfeed.loading.runner import Site
from voxfeed.loading.scheduler import Scheduler
from voxfeed.loading.tally import Tally
from voxfeed.util.introspect import reachable

_MOST_GROUPS_AHEAD = 16
_SHARING_MODULES = ("multiprocessing.", "ctypes")


@dataclass
class Plant:
    planner: Planner
    settings: Settings
    limit: int
    num_workers: int
    prefetch_factor: int
    workers: str
    worker_init_fn: Callable[[int], None] | None
    timeout: float
    persistent: bool
    transfer: Transfer | None
    pins: bool
    tally: Tally = field(default_factory=Tally)
    engine: Engine | None = None
    of_pass: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._pid = os.getpid()
        dataset, planner = self.planner.dataset, self.planner
        self._calls: list[Calls] = []
        code: Any = Fetcher(dataset, self.settings, planner.batch_size or 1, planner.drop_last)
        has_model = False
        if isinstance(dataset, Dataset):
            stages = [stage for stage in dataset._stage.walk() if isinstance(stage, UserStage)]
            code = self._calls = list(dict.fromkeys(stage.calls for stage in stages))
            has_model = any(isinstance(stage, BatchStage) for stage in dataset._stage.walk())
            dataset = next((calls.calls[0].code for calls in code if calls.calls[0].is_source), None)
        # A model is never sent, so changes to it arrive even where workers persist.
        self._may_change = has_model or (bool(code) and (not self.persistent or _holds_shared_memory(code)))
        self.host = (
            Host(
                code,
                dataset,
                workers=self.workers,
                count=self.num_workers,
                init=self.worker_init_fn,
                timeout=self.timeout,
                limit=self.limit,
                tally=self.tally,
            )
            if code
            else None
        )

    @property
    def runs_on(self) -> bool:
        """Whether the next epoch can be begun early: the user's code or sampler may change between passes."""
        return self.planner.has_own_order and bool(self.num_workers) and not self._may_change

    def start_over_if_forked(self) -> None:
        """A fork copies neither threads nor workers."""
        if self._pid != os.getpid():
            self.engine, self.tally = None, Tally()
            self.__post_init__()

    def stream_ahead(self, draw: Draw, first: int) -> Stream | None:
        """The stream being worked on, if it has run on to just this place."""
        self.of_pass.clear()
        plan = self.engine.stream.at(0) if self.engine and self.runs_on else None
        return self.engine.stream if self.engine and plan and (plan.draw, plan.number) == (draw, first) else None

    def serve(self, stream: Stream, draw: Draw) -> Engine:
        """The engine, working on this stream. Work on any other is dropped."""
        if self.engine is not None and self.engine.scheduler.closed:  # by a pause that was interrupted
            self.pause()
        if self.engine is not None and self.engine.stream is not stream:
            if self.engine.jobs or self.planner.is_iterable:
                self.pause()
            else:
                self.rest()
        if self.host is not None and not self.host.is_started:
            self.host.start(draw.number("workers") >> 1)
        if self.engine is None:
            self.engine = self._new_engine()
        self.engine.stream = stream
        return self.engine

    def rest(self) -> None:
        """After a whole pass."""
        self.of_pass.clear()
        if self.host is not None and not self.persistent:
            self.host.stop()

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
            if self.host is not None:
                self.host.stop()
            self.pause()

    def _new_engine(self) -> Engine:
        self.of_pass = {}  # or work that the last engine's threads drop would be awaited
        planner, lanes = self.planner, lanes_for(self.planner.dataset, self.num_workers)
        # A lane that calls the user's code mostly waits for it, and must not keep batches from being rendered.
        scheduler = Scheduler(self.limit, 2 * lanes if self._calls else lanes)
        scheduler.chunks.counts_requests = True
        send_off = _send_off(self.transfer, self.pins)
        in_flight = max(1, self.prefetch_factor * lanes)
        if not isinstance(planner.dataset, Dataset):
            assert self.host is not None
            kind = IteratingEngine if planner.is_iterable else FetchingEngine
            return kind(scheduler, self.tally, send_off, in_flight, self.host, f"Dataset({name_of(planner.dataset)})")
        stage, starts = planner.dataset._stage, planner.starts
        site = Site(scheduler, self.tally, self.host, self._calls, self.of_pass)
        count = 1 if starts is None else len(starts) - 1
        at_once = min(count, planner.mix if isinstance(planner.mix, int) else count) if planner.shuffle else 1
        ahead = max(lanes + 1, min(at_once + 1, _MOST_GROUPS_AHEAD)) if lanes else 0
        groups = Groups(stage, site, starts, at_once, ahead, may_cut=planner.has_own_order)
        # Samples are shared out among the lanes, so a few batches keep many of them busy.
        depth = max(self.prefetch_factor, math.ceil(in_flight / (planner.batch_size or 1))) + 1 if lanes else 1
        return RenderingEngine(stage, site, self.settings, groups, send_off, depth)


def _holds_shared_memory(code: Any) -> bool:
    """That is how programs tell persistent workers of a new epoch."""
    return any(
        str(type(item).__module__).startswith(_SHARING_MODULES)
        or (type(item) is torch.Tensor and item.layout is torch.strided and item.is_cpu and item.is_shared())
        for item in reachable(code)
    )


def _send_off(transfer: Transfer | None, pins: bool) -> Callable[[Any], Any]:
    """What is done to a finished batch while it waits for the caller."""
    gpu = torch.device("cuda", torch.cuda.current_device()) if pins and torch.cuda.is_available() else None

    def send_off(batch: Any) -> Any:
        if batch is END:
            return batch
        return transfer.start(batch) if transfer else pin(batch, gpu) if pins else batch

    return send_off
