"""Taking samples from a dataset, and noting what each is like."""

import functools
import itertools
import math
import numbers
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from voxfeed.cli.doctor.script import described
from voxfeed.cli.meter import private_bytes, settle
from voxfeed.datasets.dataset import Dataset
from voxfeed.loading.loader import DataLoader
from voxfeed.volume.annotations import Annotations

_FEWEST_SAMPLES = 3
_FEWEST_FOR_GROWTH = 8
_LONGEST_LIST = 16  # of one that is looked into, entry by entry


@dataclass
class Field:
    """`shapes` and `types` give the first sample that had each."""

    shapes: dict[tuple[int, ...], int] = field(default_factory=dict)
    types: dict[str, int] = field(default_factory=dict)
    present: set[int] = field(default_factory=set)
    not_finite: list[int] = field(default_factory=list)
    is_on_cuda: bool = False
    is_foreign: bool = False  # of a type that torch does not collate


@dataclass
class Exam:
    length: int | None
    collates_itself: bool
    may_differ_in_shape: bool  # since its loader pads, or takes one sample at a time
    listed: set[str]  # the fields of annotations, which are never stacked
    fields: dict[str, Field] = field(default_factory=dict)
    taken: set[int] = field(default_factory=set)
    errors: dict[int, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # after each sample
    largest_bytes: int = 0
    uses_cuda: bool = False

    @property
    def usual_seconds(self) -> float:
        return statistics.median(self.seconds) if self.seconds else 0.0

    @property
    def growth(self) -> int | None:
        """Bytes a sample. The first quarter warms up, and both halves of the rest must grow."""
        if len(self.memory) < _FEWEST_FOR_GROWTH:
            return None
        rest = self.memory[len(self.memory) // 4 :]
        half = (len(rest) - 1) // 2
        return max(0, min(rest[half] - rest[0], rest[2 * half] - rest[half]) // half)


def examine(source: Any, most: int, seconds: float) -> Exam:
    is_loader = hasattr(source, "dataset") and hasattr(source, "collate_fn")
    dataset = source.dataset if is_loader else source
    collates_itself = is_loader and source.collate_fn not in (None, torch.utils.data.default_collate)
    collates_itself |= isinstance(source, DataLoader) and isinstance(source._arguments["ragged"], Mapping)
    is_indexed = not isinstance(dataset, torch.utils.data.IterableDataset) and hasattr(dataset, "__getitem__")
    length = len(dataset) if is_indexed and hasattr(dataset, "__len__") else None
    exam = Exam(length, collates_itself, is_loader and _takes_any_shape(source), _fields_of_annotations(dataset))
    deadline = time.monotonic() + seconds
    for index, take in _takers(dataset, is_indexed, exam.length, most):
        if len(exam.seconds) >= _FEWEST_SAMPLES and time.monotonic() > deadline:
            break
        allocations, started = _cuda_allocations(), time.perf_counter()
        try:
            sample = take()
        except (Exception, SystemExit) as error:
            if exam.length is None and isinstance(error, IndexError if is_indexed else StopIteration):
                break
            exam.errors[index] = described(error)
            sample = None
        exam.seconds.append(time.perf_counter() - started)
        exam.uses_cuda |= _cuda_allocations() > allocations
        if index not in exam.errors:
            exam.taken.add(index)
            exam.largest_bytes = max(exam.largest_bytes, _note(exam, "sample", sample, index))
        del sample
        settle(young_only=True)
        exam.memory.append(private_bytes())
    return exam


def _takes_any_shape(loader: Any) -> bool:
    if isinstance(loader, DataLoader) and loader._config.rules.root.mode != "error":
        return True
    return loader.batch_size == 1 or (loader.batch_size is None and loader.batch_sampler is None)


def _fields_of_annotations(dataset: Any) -> set[str]:
    if not isinstance(dataset, Dataset):
        return set()
    try:
        boxes = {key: value for key, value in dataset.lazy(0).items() if isinstance(value, Annotations)}
    except Exception:  # taking the sample reports it
        return set()
    return {f"sample[{name!r}]" for key, value in boxes.items() for name in value.fields(key)}


def _takers(dataset: Any, is_indexed: bool, length: int | None, most: int) -> Iterator[tuple[int, Callable[[], Any]]]:
    if not is_indexed:
        stream = itertools.chain.from_iterable([dataset])  # calls iter() at the first sample, where errors are caught
        return ((index, stream.__next__) for index in range(most))
    indices = list(range(most if length is None else min(length, most)))
    if length is not None and length > most:  # spread over all, with the first and the last
        indices = [index * (length - 1) // max(1, most - 1) for index in indices]
        np.random.default_rng(0).shuffle(indices)  # so that a run cut short is spread too
    return ((index, functools.partial(dataset.__getitem__, index)) for index in indices)


def _cuda_allocations() -> int:
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0) if torch.cuda.is_initialized() else 0


def _note(exam: Exam, name: str, value: Any, index: int) -> int:
    """Returns the bytes of the arrays in it."""
    if isinstance(value, Mapping):
        return sum(_note(exam, f"{name}[{key!r}]", entry, index) for key, entry in value.items())
    is_list = isinstance(value, list | tuple)
    is_record = is_list and (name == "sample" or isinstance(value, tuple)) and len(value) <= _LONGEST_LIST
    if is_record:
        return sum(_note(exam, f"{name}[{at}]", entry, index) for at, entry in enumerate(value))
    own = exam.fields.setdefault(name, Field())
    own.present.add(index)
    kind, nbytes, is_finite = type(value).__name__, 0, True
    if is_list:
        own.shapes.setdefault((len(value),), index)
        nbytes = sum(_note(exam, f"{name}[:]", entry, index) for entry in value)
    elif isinstance(value, torch.Tensor):
        own.shapes.setdefault(tuple(value.shape), index)
        own.is_on_cuda |= value.is_cuda
        kind, nbytes = str(value.dtype), value.numel() * value.element_size()
        is_finite = not value.is_floating_point() or value.is_meta or value.is_sparse or bool(value.isfinite().all())
    elif isinstance(value, np.ndarray):
        own.shapes.setdefault(value.shape, index)
        own.is_foreign |= value.dtype.kind not in "biufc"
        kind, nbytes = f"numpy.{value.dtype}", value.nbytes
        is_finite = value.dtype.kind != "f" or bool(np.isfinite(value).all())
    elif isinstance(value, numbers.Real):
        is_finite = isinstance(value, numbers.Integral) or math.isfinite(value)
    elif not isinstance(value, str | bytes | np.generic):
        own.is_foreign = True
    own.types.setdefault(kind, index)
    if not is_finite and index not in own.not_finite:
        own.not_finite.append(index)
    return nbytes
