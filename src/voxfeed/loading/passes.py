"""One pass over a loader."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import default_convert

from voxfeed.batching.device import Pending, move, pin
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.errors import Cancelled, UsageError, VoxfeedWarning
from voxfeed.loading.engine import Job
from voxfeed.loading.fetching import END
from voxfeed.loading.planner import turns
from voxfeed.loading.plans import Plan, Stream
from voxfeed.loading.ranks import rank_and_world_size

if TYPE_CHECKING:
    from voxfeed.loading.loader import DataLoader

_MOST_SKIPS_LISTED = 10_000


class Pass:
    """Does nothing until the first batch is asked for. Letting go of it before its end stops the work ahead."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader, self._plant = loader, loader._plant  # the loader must outlive its pass
        self._token = object()
        self._stream: Stream | None = None
        self._is_over = False
        self._to_replay = 0
        self._given = 0  # batches of the epoch, counting those before a restored position
        self._asked: tuple[Plan, int] | None = None  # the plan that is on its way out, and the batches before it
        self._ended_workers: set[int] = set()
        self._left_at: float | None = None

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._asked = None
        try:
            return self._timed_batch()
        except Exception:
            raise
        except BaseException:
            self._take_back()
            raise

    def _take_back(self) -> None:
        """Ctrl-C can leave any count half made. So the work is dropped, and a batch not handed over is owed again."""
        self._plant.pause()
        if self._asked is not None and self._stream is not None:
            plan, self._given = self._asked
            self._stream.put_back(plan)
            self._plant.planner.position.move(self._token, self._given)
            self._is_over = False

    def _timed_batch(self) -> Any:
        tally, asked_at = self._plant.tally, time.perf_counter()
        if self._left_at is not None:
            tally.away += asked_at - self._left_at
        try:
            return self._delivered(self._next_job())
        finally:
            tally.add_wait(time.perf_counter() - asked_at, is_first=self._left_at is None)
            self._left_at = time.perf_counter()

    def __del__(self) -> None:
        engine = self._plant.engine
        if not self._is_over and engine is not None and engine.stream is self._stream:
            ahead = engine.stream.undelivered
            if not (ahead and ahead[0].draw != self._draw):  # or else only the end of the loop was left
                self._plant.pause()

    def _begin(self) -> Stream:
        plant, planner = self._plant, self._plant.planner
        planner.agree_on_seed()
        self._draw, first = planner.position.begin(self._token)
        self._given = first
        ahead = plant.stream_ahead(self._draw, first)
        if planner.is_iterable:
            self._to_replay = first
            return Stream(turns(self._draw, max(1, plant.num_workers), self._ended_workers))
        return ahead or planner.stream(self._draw, first, plant.runs_on)

    def _next_job(self) -> Job:
        plant = self._plant
        plant.start_over_if_forked()
        if self._stream is None:
            self._stream = self._begin()
        elif (
            not self._is_over
            and plant.planner.is_iterable
            and getattr(plant.engine, "stream", None) is not self._stream
        ):
            raise UsageError("This pass over an IterableDataset was ended by a newer one, an interrupt, or close().")
        while not self._is_over and (plan := self._stream.at(0)) and plan.draw == self._draw:
            self._asked = plan, self._given
            try:
                job = plant.serve(self._stream, self._draw).take()
            except Cancelled:
                raise UsageError("The loader was closed while a batch was awaited.") from None
            except Exception:
                self._take_back()
                raise
            if job.batch is END:
                self._ended_workers.add(job.plan.indices[0])
            elif self._to_replay:
                self._to_replay -= 1
            else:
                self._given += 1
                plant.planner.position.move(self._token, self._given)
                # The next pass may take the stream over before this one is asked again.
                following = self._stream.undelivered
                self._is_over = bool(following) and following[0].draw != self._draw
                return job
        self._asked = None
        if not self._is_over and getattr(plant.engine, "stream", None) is self._stream:
            plant.rest()
        self._is_over = True
        plant.planner.position.finish(self._token)
        raise StopIteration

    def _delivered(self, job: Job) -> Any:
        plant, settings, tally = self._plant, self._plant.settings, self._plant.tally
        batch, error, job.batch, job.error = job.batch, job.error, None, None
        for index, reason in job.skipped:
            tally.skips += 1
            if index not in tally.skipped and len(tally.skipped) < _MOST_SKIPS_LISTED:
                tally.skipped[index] = reason
                warnings.warn(f"Skipped sample {index}, and put in another. {reason}", VoxfeedWarning, stacklevel=3)
        if error is not None and isinstance(plant.planner.dataset, Dataset):
            plant.pause()  # an open volume may keep the error, whose traceback is about to refer to the loader
        if isinstance(error, StopIteration):  # which would end the epoch silently
            raise UsageError("The dataset raised StopIteration while a batch was made.") from error
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback would keep this pass alive through this frame
        tally.batches += 1
        tally.samples += (plant.planner.batch_size or 1) if plant.planner.is_iterable else len(job.plan.indices)
        if plant.transfer is not None and isinstance(batch, Pending):
            batch = plant.transfer.finish(batch)
        if isinstance(plant.planner.dataset, Dataset) and (settings.collate_fn or not settings.is_batched):
            with _seeded(job.plan, "collate_fn") if settings.collate_fn else contextlib.nullcontext():
                batch = (settings.collate_fn or default_convert)(batch if settings.is_batched else batch[0])
            batch = move(batch, plant.transfer.device) if plant.transfer else pin(batch) if plant.pins else batch
        if self._loader.batch_transform is not None:
            with tally.timing("batch_transform"), _seeded(job.plan, "batch_transform"):
                batch = self._loader.batch_transform(batch)
        return (batch, job.shapes) if settings.wants_shapes else batch


@contextlib.contextmanager
def _seeded(plan: Plan, step: str) -> Iterator[None]:
    """Random code that runs on a whole batch, such as mixup, must repeat on resume too."""
    with globals_restored():
        seed_globals(plan.draw_of(0).number(step, plan.indices, rank_and_world_size()[0]))
        yield
