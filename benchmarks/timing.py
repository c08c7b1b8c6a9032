"""Times the epochs of one side, inside its process."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.results import Result
from benchmarks.workload import Batch, Workload

MIN_EPOCHS = 3
# Read-ahead cannot flatter a window of this many seconds, so a slow side may stop short of MIN_EPOCHS.
LONG_WINDOW = 12.0


@dataclass
class _Counts:
    epochs: int = 0
    batches: int = 0
    samples: int = 0
    distinct: int = 0
    stepping: float = 0.0
    first_batch_at: float = 0.0


def time_epochs(workload: Workload, make_loader: Callable[[], Iterable[Batch]], seconds: float | None) -> Result:
    """Runs a first epoch, then whole epochs for at least `seconds`; None stops after the first.

    Nothing pauses between epochs, so a loader is no further ahead when the window opens than when it closes.
    """
    start = time.perf_counter()
    loader = make_loader()
    first, later = _Counts(), _Counts()
    try:
        _run_epoch(workload, loader, first)
        opened = now = time.perf_counter()
        while seconds is not None and not _is_enough(later, now - opened, seconds, workload.min_samples):
            _run_epoch(workload, loader, later)
            now = time.perf_counter()
    finally:
        if hasattr(loader, "close"):
            loader.close()
    if later.samples != later.epochs * first.samples:
        raise ValueError(f"the first epoch had {first.samples} samples, and the next {later.epochs} {later.samples}")
    window = now - opened
    return Result(
        first_batch=first.first_batch_at - start,
        first_epoch=opened - start,
        rate=later.samples / window if later.epochs else 0.0,
        epochs=later.epochs,
        samples=later.samples,
        waiting_share=1 - later.stepping / window if later.epochs else 0.0,
        distinct=later.distinct / max(later.batches, 1),
    )


def _is_enough(counts: _Counts, window: float, seconds: float, min_samples: int) -> bool:
    return (
        window >= seconds and counts.samples >= min_samples and (counts.epochs >= MIN_EPOCHS or window >= LONG_WINDOW)
    )


def _run_epoch(workload: Workload, loader: Iterable[Batch], counts: _Counts) -> None:
    counted, before = next(iter(workload.batch)), counts.samples
    for batch in loader:
        if not counts.batches:
            counts.first_batch_at = time.perf_counter()
            _check_fields(workload, batch)
        counts.batches += 1
        counts.samples += len(batch[counted])
        if workload.distinct:
            counts.distinct += len(set(batch[workload.distinct].tolist()))
        if workload.step_seconds:
            step_start = time.perf_counter()
            time.sleep(workload.step_seconds)
            counts.stepping += time.perf_counter() - step_start
    if counts.samples == before:
        raise ValueError("an epoch had no samples")
    counts.epochs += 1


def _check_fields(workload: Workload, batch: Batch) -> None:
    for key, (dtype, shape) in workload.batch.items():
        found_dtype, found_shape = str(batch[key].dtype).removeprefix("torch."), tuple(batch[key].shape)
        fits = len(found_shape) == len(shape) and all(
            wanted in (None, found) for wanted, found in zip(shape, found_shape, strict=True)
        )
        if found_dtype != dtype or not fits:
            raise ValueError(f"{key} is {found_dtype} {found_shape}, but every side must yield {dtype} {shape}")
