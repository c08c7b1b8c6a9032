"""A loader's settings, checked and with their defaults worked out."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from voxfeed.batching.device import resolve_device
from voxfeed.batching.ragged import Ragged
from voxfeed.datasets.dataset import Dataset
from voxfeed.errors import UsageError
from voxfeed.memory.limits import auto_budget, local_ranks, usable_cores
from voxfeed.memory.sizes import parse_size


@dataclass(frozen=True, eq=False)
class LoaderConfig:
    """Fields are named as DataLoader's arguments. A setting is changed by making a new config."""

    dataset: Any
    batch_size: int | None  # None with a batch sampler, as in torch
    shuffle: bool
    sampler: Any
    batch_sampler: Any
    drop_last: bool
    mix: int | str
    shard: bool | str
    collate_fn: Callable[[Any], Any] | None
    rules: Ragged  # from ragged and pad_value
    return_shapes: bool
    skips: bool  # from on_error
    memory: int
    num_workers: int
    asks_for_workers: bool  # num_workers was given, and is not 0
    prefetch_factor: int
    workers: str
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    timeout: float
    persistent_workers: bool
    pin_memory: bool
    generator: torch.Generator | None
    device: torch.device | None
    local_ranks: int  # among which the default memory and workers were divided

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "LoaderConfig":
        """From all of DataLoader's arguments, by name."""
        given = SimpleNamespace(**arguments)
        rules = Ragged(given.ragged, given.pad_value)
        _check(given, rules)
        num_workers = given.num_workers
        if num_workers is None:
            # Each worker iterates over all of an IterableDataset, unless it was written to share itself out.
            num_workers = 1 if isinstance(given.dataset, IterableDataset) else usable_cores()
        worked_out = {
            "batch_size": int(given.batch_size) if given.batch_size and given.batch_sampler is None else None,
            "shuffle": bool(given.shuffle),
            "drop_last": bool(given.drop_last),
            "mix": given.mix if given.mix == "all" else int(given.mix),
            "rules": rules,
            "skips": given.on_error == "skip",
            "memory": auto_budget() if given.memory == "auto" else parse_size(given.memory),
            "num_workers": int(num_workers),
            "asks_for_workers": bool(given.num_workers),
            "prefetch_factor": given.prefetch_factor or 2,
            "device": None if given.device is None else resolve_device(given.device),
            "local_ranks": local_ranks(),
        }
        values = arguments | worked_out
        return cls(*(values[field.name] for field in fields(cls)))

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def collates_late(self) -> bool:
        """Whether samples arrive apart, for the caller's thread to collate. A torch Dataset's workers do that."""
        return isinstance(self.dataset, Dataset) and (self.collate_fn is not None or not self.is_batched)

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def has_own_order(self) -> bool:
        return not self.has_sampler and not self.is_iterable

    @property
    def samplers(self) -> tuple[Any, ...]:
        """The user's, with None for those not given."""
        return self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)

    @property
    def sampler_shards(self) -> bool:
        """As a DistributedSampler does."""
        return any(hasattr(sampler, "num_replicas") for sampler in self.samplers)

    @property
    def is_exact(self) -> bool:
        return self.shard == "exact"


def _check(given: SimpleNamespace, rules: Ragged) -> None:
    dataset, batch_size, prefetch = given.dataset, given.batch_size, given.prefetch_factor
    is_iterable = isinstance(dataset, IterableDataset)
    is_batched = batch_size is not None or given.batch_sampler is not None
    has_sampler = given.sampler is not None or given.batch_sampler is not None
    faults = {
        f"a {type(dataset).__name__} is not a dataset": not is_iterable and not hasattr(dataset, "__getitem__"),
        "batch_size must be a positive int or None": batch_size is not None and not _is_count(batch_size, 1),
        "num_workers must be an int from 0 up": given.num_workers is not None and not _is_count(given.num_workers, 0),
        "prefetch_factor must be 1 or more": prefetch is not None and not _is_count(prefetch, 1),
        "timeout must be 0 or more": given.timeout < 0,
        "a sampler replaces the order, so leave out shuffle": given.shuffle and has_sampler,
        "batch_sampler goes without batch_size, sampler and drop_last": (
            given.batch_sampler is not None and (batch_size != 1 or given.sampler is not None or given.drop_last)
        ),
        "batch_size=None goes without drop_last": not is_batched and given.drop_last,
        "an IterableDataset takes no shuffle and no sampler": is_iterable and (given.shuffle or has_sampler),
        'an IterableDataset cannot be bucketed; use ragged="pad"': is_iterable and rules.buckets,
        'an IterableDataset has no other sample for on_error="skip" to put in': (
            is_iterable and given.on_error == "skip"
        ),
        "ragged and return_shapes need voxfeed's own collating: a batch_size, and no collate_fn": (
            (given.collate_fn is not None or not is_batched)
            and (given.return_shapes or given.ragged not in ("error", "bucket"))
        ),
        'mix must be a positive int or "all"': given.mix != "all" and not _is_count(given.mix, 1),
        "seed must be an int or None": given.seed is not None and not isinstance(given.seed, numbers.Integral),
        'workers must be "auto", "threads", "processes" or "caller"': (
            given.workers not in ("auto", "threads", "processes", "caller")
        ),
        'on_error must be "raise" or "skip"': given.on_error not in ("raise", "skip"),
        'shard must be "auto", "exact" or False': given.shard not in ("auto", "exact", True, False),
    }
    if reasons := [reason for reason, is_wrong in faults.items() if is_wrong]:
        raise UsageError(f"DataLoader: {'; '.join(reasons)}.")


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
