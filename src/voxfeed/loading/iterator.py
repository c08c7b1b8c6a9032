"""One pass over a loader."""

import contextlib
import contextvars
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import default_convert

from voxfeed.batching.device import arrived, pin
from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.errors import Cancelled, UsageError, VoxfeedWarning
from voxfeed.loading.batch_sampler import BatchIndices, Stream, turns
from voxfeed.loading.pipelines.base import Job
from voxfeed.loading.pipelines.torch_datasets import END
from voxfeed.loading.ranks import rank_and_world_size

if TYPE_CHECKING:
    from voxfeed.loading.loader import DataLoader

_MOST_SKIPS_LISTED = 10_000


class LoaderIterator:
    """Does nothing until the first batch is asked for. Letting go of it before its end stops the work ahead."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader, self._runtime = loader, loader._runtime  # the loader must outlive its pass
        self._position = loader._position
        self._token = object()
        self._stream: Stream | None = None
        self._is_over = False
        self._first: int | None = None  # None for where the position stands
        self._to_replay = 0
        self._given = 0  # batches of the epoch, counting those before a restored position
        self._asked: tuple[BatchIndices, int] | None = None  # on its way out, and the batches before it
        self._ended_workers: set[int] = set()
        self._left_at: float | None = None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def start_at(self, number: int) -> None:
        """Leaves out the epoch's batches before that one. Once the pass has begun, this does nothing."""
        self._first = number

    def __next__(self) -> Any:
        self._asked, context = None, contextvars.copy_context()
        try:
            return self._timed_batch()
        except Exception:
            raise
        except BaseException:
            self._take_back()
            _restore(context)
            raise

    def _take_back(self) -> None:
        """Ctrl-C can leave any count half made. So the work is dropped, and a batch not handed over is owed again."""
        self._runtime.pause()
        if self._asked is not None and self._stream is not None:
            asked, self._given = self._asked
            self._stream.put_back(asked)
            self._position.move(self._token, self._given)
            self._is_over = False

    def _timed_batch(self) -> Any:
        stats, asked_at = self._runtime.stats, time.perf_counter()
        if self._left_at is not None:
            stats.away += asked_at - self._left_at
        try:
            return self._delivered(self._next_job())
        finally:
            stats.add_wait(time.perf_counter() - asked_at, is_first=self._left_at is None)
            self._left_at = time.perf_counter()

    def __del__(self) -> None:
        pipeline = self._runtime.pipeline
        if not self._is_over and pipeline is not None and pipeline.stream is self._stream:
            ahead = pipeline.stream.undelivered
            if not (ahead and ahead[0].draw != self._draw):  # or else only the end of the loop was left
                self._runtime.pause()

    def _begin(self) -> Stream:
        runtime, batches = self._runtime, self._loader._batches
        batches.agree_on_seed()
        self._draw, first = self._position.begin(self._token, self._first)
        self._given = first
        ahead = runtime.stream_ahead(self._draw, first)
        if runtime.config.is_iterable:
            self._to_replay = first
            return Stream(turns(self._draw, max(1, runtime.config.num_workers), self._ended_workers))
        return ahead or batches.stream(self._draw, first, runtime.runs_on)

    def _next_job(self) -> Job:
        if self._stream is None:
            self._runtime = self._loader._runtime_for_a_pass()
        runtime = self._runtime
        runtime.start_over_if_forked()
        if self._stream is None:
            self._stream = self._begin()
        elif (
            not self._is_over
            and runtime.config.is_iterable
            and getattr(runtime.pipeline, "stream", None) is not self._stream
        ):
            raise UsageError("This pass over an IterableDataset was ended by a newer one, an interrupt, or close().")
        while not self._is_over and (asked := self._stream.at(0)) and asked.draw == self._draw:
            self._asked = asked, self._given
            try:
                job = runtime.serve(self._stream, self._draw).take()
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
                self._position.move(self._token, self._given)
                # The next pass may take the stream over before this one is asked again.
                following = self._stream.undelivered
                self._is_over = bool(following) and following[0].draw != self._draw
                return job
        self._asked = None
        if not self._is_over and getattr(runtime.pipeline, "stream", None) is self._stream:
            runtime.rest()
        self._is_over = True
        self._position.finish(self._token)
        raise StopIteration

    def _delivered(self, job: Job) -> Any:
        runtime, config, stats = self._runtime, self._runtime.config, self._runtime.stats
        batch, error, job.batch, job.error = job.batch, job.error, None, None
        for index, reason in job.skipped:
            stats.skips += 1
            if index not in stats.skipped and len(stats.skipped) < _MOST_SKIPS_LISTED:
                stats.skipped[index] = reason
                warnings.warn(f"Skipped sample {index}, and put in another. {reason}", VoxfeedWarning, stacklevel=3)
        if error is not None and isinstance(config.dataset, Dataset):
            runtime.pause()  # an open volume may keep the error, whose traceback is about to refer to the loader
        if isinstance(error, StopIteration):  # which would end the epoch silently
            raise UsageError("The dataset raised StopIteration while a batch was made.") from error
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback would keep this pass alive through this frame
        stats.batches += 1
        stats.samples += (config.batch_size or 1) if config.is_iterable else len(job.plan.indices)
        if config.collates_late:
            with _seeded(job.plan, "collate_fn") if config.collate_fn else contextlib.nullcontext():
                batch = (config.collate_fn or default_convert)(batch if config.is_batched else batch[0])
            batch = pin(batch) if config.pin_memory and config.device is None else batch
        if config.device is not None:
            batch = arrived(batch, config.device)
        if self._loader.batch_transform is not None:
            with stats.timing("batch_transform"), _seeded(job.plan, "batch_transform"):
                batch = self._loader.batch_transform(batch)
        return (batch, job.shapes) if config.return_shapes else batch


def _restore(context: contextvars.Context) -> None:
    """Ctrl-C can come between the setting of a variable and the block that would have put it back."""
    for variable in contextvars.copy_context():
        with contextlib.suppress(LookupError):  # it had neither a value nor a default
            variable.set(context.run(variable.get))


@contextlib.contextmanager
def _seeded(batch: BatchIndices, step: str) -> Iterator[None]:
    """Random code that runs on a whole batch, such as mixup, must repeat on resume too."""
    with globals_restored():
        seed_globals(batch.draw_of(0).number(step, batch.indices, rank_and_world_size()[0]))
        yield
