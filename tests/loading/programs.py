"""Training programs as people write them. Each gets a loader class, and gives all that it received."""

import abc
import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import multiprocessing
import os
import random
import re
import sqlite3
import threading
import typing
from unittest import mock

import numpy as np
import torch
from torch.utils import data

CFG = argparse.Namespace(gain=1)
MODE = "train"
REGISTRY = {}
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def needs_fork(function):
    """It relies on something that cannot be sent to a clean worker."""
    function.needs_fork = True
    return function


def epochs(loader, count=2, before=lambda epoch: None):
    received = []
    for epoch in range(count):
        before(epoch)
        received.append(list(loader))
    return received


class Items(data.Dataset):
    def __init__(self, make=int, length=8, **attributes):
        self.make, self.length = make, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Configured(Items):
    offset = 0

    def __getitem__(self, index):
        return index * CFG.gain + self.offset, MODE, os.environ.get("SPLIT", "")


@program
def settings_in_a_module_a_class_and_the_environment(loader_class, folder):
    with contextlib.ExitStack() as changes:

        def change(epoch):
            changes.enter_context(mock.patch.object(CFG, "gain", 5 + epoch))
            changes.enter_context(mock.patch.object(Configured, "offset", 100 * epoch))
            changes.enter_context(mock.patch.dict(globals(), MODE=f"stage {epoch}"))
            changes.enter_context(mock.patch.dict(os.environ, SPLIT=f"fold {epoch}"))

        return epochs(loader_class(Configured(), 3, num_workers=2), before=change)


@program
def settings_in_a_closure_and_a_registry(loader_class, folder):
    @dataclasses.dataclass
    class Options:
        size: int = 2

    options = Options()
    dataset = Items(lambda index: REGISTRY["fill"]((options.size,), index))
    with mock.patch.dict(REGISTRY, fill=functools.partial(np.full, dtype="i2")):
        return epochs(loader_class(dataset, 4, num_workers=2), before=lambda epoch: setattr(options, "size", 3 + epoch))


class Split(enum.Enum):
    TRAIN = 1
    TEST = 2


class Pair(typing.NamedTuple):
    image: np.ndarray
    label: int


class Step(typing.Protocol):
    def __call__(self, value: int) -> int: ...


@dataclasses.dataclass(frozen=True, slots=True)
class Times(Step):
    factor: int

    def __call__(self, value):
        return value * self.factor


class Base(Items, abc.ABC, typing.Generic[typing.AnyStr]):
    pattern, logger, lock = re.compile(r"\d"), logging.getLogger("programs"), threading.Lock()

    @abc.abstractmethod
    def label(self, index): ...

    @functools.cached_property
    def table(self):
        return collections.defaultdict(lambda: -1, {2: 20})

    def __getitem__(self, index):
        with self.lock:
            return Pair(np.full(2, self.table[index]), self.label(index))


class Derived(Base[str]):
    split, step = Split.TRAIN, Times(1)

    def label(self, index):
        return self.step(index) if self.split is Split.TEST and self.pattern.match(str(index)) else 0


@program
def classes_of_every_kind(loader_class, folder):
    with mock.patch.multiple(Derived, split=Split.TEST, step=Times(3)):
        return list(loader_class(Derived(), 4, num_workers=2))


@program
def persistent_workers_keep_the_first_settings(loader_class, folder):
    dataset = Configured()
    loader = loader_class(dataset, 4, num_workers=2, persistent_workers=True)
    return epochs(loader, before=lambda epoch: setattr(dataset, "offset", 10 + epoch))


@program
def a_changed_default_dtype(loader_class, folder):
    torch.set_default_dtype(torch.float64)
    try:
        return list(loader_class(Items(lambda index: torch.ones(2) / 3), 4, num_workers=1))
    finally:
        torch.set_default_dtype(torch.float32)


@program
@needs_fork
def a_patched_library(loader_class, folder):
    with mock.patch("numpy.hanning", np.ones):
        return list(loader_class(Items(lambda index: np.hanning(3)), 4, num_workers=2))


@program
@needs_fork
def open_handles(loader_class, folder):
    (folder / "bytes").write_bytes(bytes(range(8)))
    lock = threading.Lock()
    with contextlib.closing(sqlite3.connect(":memory:")) as table, open(folder / "bytes", "rb") as file:
        table.execute("create table labels as select 7 as label")

        def read(index):
            with lock:
                return os.pread(file.fileno(), 1, index)[0], table.execute("select * from labels").fetchone()

        return epochs(loader_class(Items(read), 3, num_workers=2))


class OpensOnFirstUse(Items):
    array = None

    def __getitem__(self, index):
        if self.array is None:
            self.array = np.load(self.path, mmap_mode="r")
        return np.array(self.array[index])


@program
def a_file_opened_on_first_use_or_mapped_before(loader_class, folder):
    np.save(folder / "rows.npy", np.arange(24).reshape(8, 3))
    lazy, early = OpensOnFirstUse(path=folder / "rows.npy"), OpensOnFirstUse(path=folder / "rows.npy")
    early[0]
    return list(loader_class(lazy + early, 3, num_workers=2)), lazy.array is None


@program
def a_log_file(loader_class, folder):
    logger, handler = logging.getLogger("programs"), logging.FileHandler(folder / "log", "w")
    logger.addHandler(handler)
    try:
        logger.warning("started")
        list(loader_class(Items(lambda index: logger.warning("read %d", index) or index), 2, num_workers=2))
    finally:
        logger.removeHandler(handler)
        handler.close()
    return sorted((folder / "log").read_text().splitlines())


@program
def edits_in_place(loader_class, folder):
    images = np.full((8, 2), 255.0)
    dataset = Items(lambda index: np.divide(images[index], 255, out=images[index]))
    return epochs(loader_class(dataset, 2, num_workers=2), 3), images.tolist()


def draw(index):
    return random.random(), np.random.rand(), torch.rand(())


def seed_worker(worker):
    """The recipe of torch's notes on reproducibility."""
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed() % 2**32)


@program
def seeding_from_torchs_seed(loader_class, folder):
    generator = torch.Generator().manual_seed(3)
    return epochs(loader_class(Items(draw), 2, num_workers=2, worker_init_fn=seed_worker, generator=generator))


@program
def seeding_by_the_workers_number(loader_class, folder):
    torch.manual_seed(4)
    return epochs(
        loader_class(Items(draw), 3, num_workers=2, worker_init_fn=lambda worker: np.random.seed(42 + worker))
    )


class HasGenerator(Items):
    def __getitem__(self, index):
        return self.rng.random(2)


@program
def a_generator_for_each_worker(loader_class, folder):
    def give_generator(worker):
        data.get_worker_info().dataset.rng = np.random.default_rng(worker)

    return epochs(
        loader_class(HasGenerator(), 2, num_workers=2, worker_init_fn=give_generator, persistent_workers=True)
    )


@program
def seeding_for_each_sample(loader_class, folder):
    return list(loader_class(Items(lambda index: np.random.seed(index) or np.random.rand()), 3, num_workers=2))


@program
def samplers_with_their_own_generators(loader_class, folder):
    generator = torch.Generator().manual_seed(5)
    samplers = [
        data.RandomSampler(range(8), generator=generator),
        data.WeightedRandomSampler(range(1, 9), 12, generator=torch.Generator().manual_seed(6)),
        data.SubsetRandomSampler([1, 3, 5, 7], generator=torch.Generator().manual_seed(7)),
    ]
    return [epochs(loader_class(Items(), 3, sampler=sampler, num_workers=1), 3) for sampler in samplers]


@program
def a_distributed_sampler(loader_class, folder):
    sampler = data.DistributedSampler(Items(), num_replicas=3, rank=1, seed=2)
    return epochs(
        loader_class(Items(), 2, sampler=sampler, num_workers=2), 3, before=lambda epoch: sampler.set_epoch(7 * epoch)
    )


@program
def buckets_and_a_padding_collate(loader_class, folder):
    buckets = [[7, 6], [0, 1, 2], [4]]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-1)
    loader = loader_class(Items(torch.arange), batch_sampler=buckets, collate_fn=pad, num_workers=2)
    return epochs(loader, before=lambda epoch: buckets.reverse())


class Strided(data.IterableDataset):
    start, end = 0, 11

    def __iter__(self):
        info = data.get_worker_info()
        yield from range(self.start + info.id, self.end, info.num_workers)


@program
def a_stream_that_shards_itself(loader_class, folder):
    stream = Strided()
    return epochs(
        loader_class(stream + Strided(), 2, num_workers=3), before=lambda epoch: setattr(stream, "start", epoch)
    )


class Span(Strided):
    def __iter__(self):
        return iter(range(self.start, self.end))


@program
def a_stream_sharded_in_worker_init_fn(loader_class, folder):
    def shard(worker):
        stream = data.get_worker_info().dataset
        stream.start, stream.end = 10 * worker, 10 * worker + 3 + 4 * worker

    return epochs(loader_class(Span(), 2, num_workers=2, worker_init_fn=shard))


class Shuffled(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        info = data.get_worker_info()
        return iter(self.rng.sample(range(12), 12)[info.id :: info.num_workers])


@program
def a_stream_whose_workers_share_a_shuffle(loader_class, folder):
    return epochs(loader_class(Shuffled(), 2, num_workers=2, persistent_workers=True), 3)


def share_tensors(loader_class, strategy):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        epoch, visits = torch.zeros(()).share_memory_(), torch.zeros(8).share_memory_()
        dataset = Items(lambda index: visits[index].add_(1) + 10 * epoch)
        return epochs(
            loader_class(dataset, 2, num_workers=2, persistent_workers=True), 3, before=epoch.fill_
        ), visits.clone()
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


@program
def tensors_shared_by_descriptor(loader_class, folder):
    return share_tensors(loader_class, "file_descriptor")


@program
def tensors_shared_by_name(loader_class, folder):
    return share_tensors(loader_class, "file_system")


@program
@needs_fork
def a_shared_value_and_a_queue(loader_class, folder):
    epoch, seen = multiprocessing.Value("i", 0), multiprocessing.SimpleQueue()
    loader = loader_class(
        Items(lambda index: seen.put(index) or epoch.value), 4, num_workers=2, persistent_workers=True
    )
    received = epochs(loader, before=lambda number: setattr(epoch, "value", number))
    return received, sorted(seen.get() for _ in range(16)), seen.empty()


@program
def a_model_in_the_dataset(loader_class, folder):
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    return epochs(
        loader_class(Items(lambda index: model(torch.ones(1) * index)), 4, num_workers=1), before=model.weight.fill_
    )


@program
def two_loaders_in_step_and_a_pass_cut_short(loader_class, folder):
    long, short = loader_class(Items(length=20), 2, num_workers=2), loader_class(Items(float), 2, num_workers=1)
    return [list(zip(long, short, strict=False)) for _ in range(2)], next(iter(long)), len(long)
