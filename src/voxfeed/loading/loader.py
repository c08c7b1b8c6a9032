"""DataLoader: when and where samples are made.

The arguments become a `LoaderConfig`. For each pass, a `LoaderIterator` asks the `BatchSampler` which samples make each
batch, has the `Runtime`'s `Pipeline` make them, and moves the `Position` on.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from voxfeed.errors import UsageError
from voxfeed.loading.batch_sampler import BatchSampler
from voxfeed.loading.config import LoaderConfig
from voxfeed.loading.iterator import LoaderIterator
from voxfeed.loading.ranks import count_local_ranks
from voxfeed.loading.report import Report, Stats, report_of
from voxfeed.loading.runtime import Runtime
from voxfeed.loading.state import EpochSampler, Position, is_skipping, shell_setting
from voxfeed.loading.wrappers import as_loaded, choices_in
from voxfeed.memory.limits import local_ranks


class _Setting:
    """An attribute that shows the config. As in torch, what makes the order is fixed; the rest can be assigned."""

    def __init__(self, *, is_fixed: bool = False) -> None:
        self._is_fixed = is_fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "DataLoader | None", owner: type) -> Any:
        if loader is None:
            return self
        if is_skipping(sys._getframe(1)):
            return shell_setting(loader, self._name)
        return loader._shown[self._name] if self._name in loader._shown else getattr(loader._config, self._name)

    def __set__(self, loader: "DataLoader", value: Any) -> None:
        if "_runtime" not in vars(loader):  # a subclass, before it calls __init__
            vars(loader).setdefault("_shown", {})[self._name] = value
        elif self._is_fixed:
            raise UsageError(f"DataLoader: {self._name} cannot be changed; make a new loader.")
        else:
            loader._reconfigure(**{self._name: value})


class DataLoader:
    """Batches from a voxfeed Dataset or a torch Dataset. It takes the arguments of torch's DataLoader, and these:

    memory: bounds all sample data that the loader holds: bytes, "2GB", "512MiB", or "auto".
    ragged: what to do with unequal shapes: "error", "pad", "bucket" or "list", or a dict of those by field.
    pad_value: a number, or a dict by field. return_shapes: yield `(batch, shapes)`, with each array's true sizes.
    mix: how many volumes' patches are interleaved when shuffling, or "all".
    seed: with the epoch, decides the order and all randomness. None draws one from torch's generator.
    workers: where the user's code runs: "auto", "processes", "threads", or "caller" for this thread.
    device: where batches are delivered. batch_transform: a function that is applied to them there.
    on_error: "raise", or "skip" to warn and put in another sample.
    shard: under torch.distributed, "auto" for equal steps, "exact" for each sample once, or False.
    """

    dataset = _Setting(is_fixed=True)
    batch_size = _Setting(is_fixed=True)
    sampler = _Setting(is_fixed=True)
    batch_sampler = _Setting(is_fixed=True)
    drop_last = _Setting(is_fixed=True)
    collate_fn = _Setting()
    num_workers = _Setting()
    prefetch_factor = _Setting()
    pin_memory = _Setting()
    persistent_workers = _Setting()
    timeout = _Setting()
    worker_init_fn = _Setting()
    memory = _Setting()
    generator = _Setting()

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
        count_local_ranks(wait=False)
        self._loaded = as_loaded(dataset, bool(shuffle))
        self._choices = None if self._loaded is dataset else choices_in(dataset)
        config = LoaderConfig.of(self._arguments | {"dataset": self._loaded})
        self._torchs_seeds: torch.Generator | None = None  # draws what torch's loader would draw for its workers
        if seed is None:
            source = torch.default_generator if generator is None else generator
            self._torchs_seeds = torch.Generator(source.device).set_state(source.get_state())
            seed = int(torch.empty((), dtype=torch.int64, device=source.device).random_(2**53, generator=source))
        self.batch_transform = batch_transform
        self._position = Position(int(seed))
        self._batches = BatchSampler(config, self._position)
        # Frameworks call set_epoch on `.sampler` and `.batch_sampler.sampler`, so one of them must reach the loader.
        epochs = EpochSampler(self._position, self._batches.order, sampler)
        self._shown: dict[str, Any] = {"sampler": epochs}
        if sampler is not None:
            batches = torch.utils.data.BatchSampler(epochs, config.batch_size or 1, config.drop_last)
            self._shown = {"batch_sampler": batches}
        self._shown["dataset"] = dataset
        self._use(config, Stats())
        self._batches.agree_on_seed()

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self)

    def __len__(self) -> int:
        if self._choices is not None and len(self._loaded) != len(self._arguments["dataset"]):
            self._follow_dataset(self._position.version)
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, each pass is the next epoch."""
        self._position.set_epoch(epoch)
        for sampler in self._config.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as plain data that is the same on all ranks."""
        self._batches.agree_on_seed()
        return self._position.state(self._batches.signature())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give the rest of the state's epoch."""
        self._batches.agree_on_seed()
        self._follow_dataset(state.get("version") if isinstance(state, Mapping) else None)
        length = len(self._batches) if self._config.has_own_order else None
        version = self._position.version
        self._position.restore(state, self._batches.signature(), length)
        if self._position.version != version:  # what was read ahead is in another order
            self._runtime.pause()

    def report(self) -> Report:
        """Where time and memory have gone so far."""
        return report_of(self._runtime)

    def close(self) -> None:
        """Ends threads and workers and frees what is held. A later pass starts them again."""
        self._runtime.close()

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy has the arguments and the position, and none of the work under way."""
        draw, batch = self._position.next_pass()
        return {**self._arguments, "seed": draw.seed, "generator": None}, draw.epoch, batch, self._position.version

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        DataLoader.__init__(self, **state[0])
        self._position.epoch, self._position.batch = state[1:3]
        self._position.version = state[3] if len(state) > 3 else 1
        self._follow_dataset(self._position.version)

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runtime_for_a_pass(self) -> Runtime:
        """Launchers may start or reveal the other ranks after the loader is made, so its share is settled here."""
        self._follow_dataset(self._position.version)
        has_a_share = self._arguments["memory"] == "auto" or self._arguments["num_workers"] is None
        count_local_ranks(wait=has_a_share)
        if has_a_share and self._config.local_ranks != local_ranks():
            self._reconfigure()
        return self._runtime

    def _follow_dataset(self, version: Any) -> None:
        """A Subset's indices may have been changed. In order version 1, torch's wrappers are the user's own code."""
        given = self._arguments["dataset"]
        if self._choices is None:
            return
        choices = [] if version == 1 else choices_in(given)
        if choices != self._choices:
            self.close()
            self._choices = choices
            self._loaded = as_loaded(given, self._config.shuffle) if choices else given
            self._batches.forget_dataset()
            self._reconfigure()

    def _reconfigure(self, **changes: Any) -> None:
        """Applies from the next pass."""
        config = LoaderConfig.of(self._arguments | changes | {"dataset": self._loaded})
        self._arguments.update(changes)
        self.close()
        self._use(config, self._runtime.stats)

    def _use(self, config: LoaderConfig, stats: Stats) -> None:
        runtime = Runtime(config, self._batches, stats, self._torchs_seeds)
        weakref.finalize(self, runtime.close)
        self._config = self._batches.config = config
        self._runtime = runtime
