"""DataLoader: when and where samples are made."""

import dataclasses
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset

from voxfeed.batching.device import Transfer
from voxfeed.batching.ragged import Ragged
from voxfeed.errors import UsageError
from voxfeed.loading.engine import Settings
from voxfeed.loading.passes import Pass
from voxfeed.loading.planner import Planner
from voxfeed.loading.plant import Plant
from voxfeed.loading.position import EpochSampler, Position
from voxfeed.loading.report import Report, report_of
from voxfeed.memory.limits import auto_budget, usable_cores
from voxfeed.memory.sizes import parse_size

_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last")
_ADJUSTABLE = (
    "collate_fn",
    "num_workers",
    "prefetch_factor",
    "pin_memory",
    "persistent_workers",
    "timeout",
    "worker_init_fn",
    "memory",
)


class DataLoader:
    """Batches from a voxfeed Dataset or a torch Dataset. It takes the arguments of torch's DataLoader, and these:

    memory: bounds all sample data that the loader holds: bytes, "2GB", "512MiB", or "auto".
    ragged: what to do with unequal shapes: "error", "pad", "bucket" or "list", or a dict of those by field.
    pad_value: a number, or a dict by field. return_shapes: yield `(batch, shapes)`, with each array's true sizes.
    mix: how many volumes' patches are interleaved when shuffling, or "all".
    seed: with the epoch, decides the order and all randomness. None draws one from torch's generator.
    workers: where the user's code runs: "auto", "processes" or "threads".
    device: where batches are delivered. batch_transform: a function that is applied to them there.
    on_error: "raise", or "skip" to warn and put in another sample.
    shard: under torch.distributed, "auto" for equal steps, "exact" for each sample once, or False.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory: int | str = "auto",
        ragged: str | Mapping[Any, str] = "error",
        pad_value: Any = 0,
        return_shapes: bool = False,
        mix: int | str = 16,
        seed: int | None = None,
        workers: str = "auto",
        device: Any = None,
        batch_transform: Callable[[Any], Any] | None = None,
        on_error: str = "raise",
        shard: bool | str = "auto",
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        is_iterable = isinstance(dataset, IterableDataset)
        if num_workers is None:
            # Each worker iterates over all of an IterableDataset, unless it was written to share itself out.
            num_workers = 1 if is_iterable else usable_cores()
        is_batched = batch_size is not None or batch_sampler is not None
        rules = Ragged(ragged, pad_value)
        has_sampler = sampler is not None or batch_sampler is not None
        _refuse(
            (not is_iterable and not hasattr(dataset, "__getitem__"), f"a {type(dataset).__name__} is not a dataset"),
            (batch_size is not None and not _is_count(batch_size, 1), "batch_size must be a positive int or None"),
            (not _is_count(num_workers, 0), "num_workers must be an int from 0 up"),
            (prefetch_factor is not None and not _is_count(prefetch_factor, 1), "prefetch_factor must be 1 or more"),
            (timeout < 0, "timeout must be 0 or more"),
            (bool(shuffle) and has_sampler, "a sampler replaces the order, so leave out shuffle"),
            (
                batch_sampler is not None and (batch_size != 1 or sampler is not None or drop_last),
                "batch_sampler goes without batch_size, sampler and drop_last",
            ),
            (not is_batched and drop_last, "batch_size=None goes without drop_last"),
            (is_iterable and (bool(shuffle) or has_sampler), "an IterableDataset takes no shuffle and no sampler"),
            (is_iterable and rules.buckets, 'an IterableDataset cannot be bucketed; use ragged="pad"'),
            (
                is_iterable and on_error == "skip",
                'an IterableDataset has no other sample for on_error="skip" to put in',
            ),
            (
                (collate_fn is not None or not is_batched) and (return_shapes or ragged not in ("error", "bucket")),
                "ragged and return_shapes need voxfeed's own collating: a batch_size, and no collate_fn",
            ),
            (mix != "all" and not _is_count(mix, 1), 'mix must be a positive int or "all"'),
            (seed is not None and not isinstance(seed, numbers.Integral), "seed must be an int or None"),
            (workers not in ("auto", "threads", "processes"), 'workers must be "auto", "threads" or "processes"'),
            (on_error not in ("raise", "skip"), 'on_error must be "raise" or "skip"'),
            (shard not in ("auto", "exact", True, False), 'shard must be "auto", "exact" or False'),
        )
        if seed is None:
            where = "cpu" if generator is None else generator.device
            seed = int(torch.empty((), dtype=torch.int64, device=where).random_(2**53, generator=generator))

        self.dataset = dataset
        self.batch_size = None if batch_size is None or batch_sampler is not None else int(batch_size)
        self.batch_sampler, self.drop_last, self.collate_fn = batch_sampler, bool(drop_last), collate_fn
        self.num_workers, self.prefetch_factor = int(num_workers), prefetch_factor or 2
        self.pin_memory, self.persistent_workers, self.timeout = pin_memory, persistent_workers, timeout
        self.worker_init_fn, self.generator, self.batch_transform = worker_init_fn, generator, batch_transform
        self.memory = auto_budget() if memory == "auto" else parse_size(memory)

        self._planner = planner = Planner(
            dataset,
            Position(int(seed)),
            rules,
            self.batch_size,
            self.drop_last,
            bool(shuffle),
            mix if mix == "all" else int(mix),
            shard,
            sampler,
            batch_sampler,
            is_iterable,
            self.num_workers,
            on_error == "skip",
        )
        self.sampler = EpochSampler(planner.position, planner.order) if sampler is None else sampler
        if sampler is not None:  # Lightning sets the epoch here as well, which is how it reaches the loader
            epochs = EpochSampler(planner.position, planner.order, sampler)
            self.batch_sampler = BatchSampler(epochs, self.batch_size or 1, self.drop_last)
        self._plant = Plant(
            planner,
            Settings(rules, collate_fn, is_batched, return_shapes, on_error == "skip"),
            self.memory,
            self.num_workers,
            self.prefetch_factor,
            workers,
            worker_init_fn,
            timeout,
            persistent_workers,
            None if device is None else Transfer(device),
            pin_memory,
        )
        weakref.finalize(self, self._plant.close)
        planner.agree_on_seed()

    def __setattr__(self, name: str, value: Any) -> None:
        """As in torch, what makes the order is fixed, and other settings apply from the next pass."""
        is_built = "_plant" in vars(self)
        _refuse((is_built and name in _FIXED, f"{name} cannot be changed; make a new loader"))
        if is_built and name in _ADJUSTABLE:
            arguments: dict[str, Any] = {**self._arguments, name: value, "seed": 0, "shard": False}
            checked = DataLoader(**arguments)
            self._arguments[name], value = value, getattr(checked, name)
            self.close()
            self._planner.num_workers = checked.num_workers
            self._plant = dataclasses.replace(checked._plant, planner=self._planner, tally=self._plant.tally)
            weakref.finalize(self, self._plant.close)
        super().__setattr__(name, value)

    def __iter__(self) -> Pass:
        return Pass(self)

    def __len__(self) -> int:
        return len(self._planner)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, each pass is the next epoch."""
        self._planner.position.set_epoch(epoch)
        given: tuple[Any, ...] = (
            self._planner.sampler,
            self.batch_sampler,
            getattr(self.batch_sampler, "sampler", None),
        )
        for sampler in given:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as plain data that is the same on all ranks."""
        self._planner.agree_on_seed()
        return self._planner.position.state(self._planner.shape())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give the rest of the state's epoch."""
        self._planner.agree_on_seed()
        self._planner.restore(state)

    def report(self) -> Report:
        """Where time and memory have gone so far."""
        return report_of(self._plant)

    def close(self) -> None:
        """Ends threads and workers and frees what is held. A later pass starts them again."""
        self._plant.close()

    def __getstate__(self) -> tuple[dict[str, Any], int, int]:
        """A copy has the arguments and the position, and none of the work under way."""
        position = self._planner.position
        draw, batch = position.next_pass()
        return {**self._arguments, "seed": draw.seed, "generator": None}, draw.epoch, batch

    def __setstate__(self, state: tuple[dict[str, Any], int, int]) -> None:
        DataLoader.__init__(self, **state[0])
        self._planner.position.epoch, self._planner.position.batch = state[1:]

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _refuse(*checks: tuple[bool, str]) -> None:
    if reasons := [reason for is_wrong, reason in checks if is_wrong]:
        raise UsageError(f"DataLoader: {'; '.join(reasons)}.")
