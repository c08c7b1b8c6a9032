"""Runs of neighbouring samples, each run as one sample."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import (
    RecordStage,
    as_dict,
    describe,
    fields_of,
    filled_column,
    find_fields,
    names_in,
    spellings,
)
from voxfeed.datasets.records.columns import group_numbers, natural_ranks
from voxfeed.datasets.stage import Inputs, Record, SeedKey, Stage
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.opening import concat
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner

_RUNS_TOGETHER = 8
_is_number = re.compile(r"-?[0-9]+(?:\.[0-9]+)?").fullmatch
_has_year_last = re.compile(
    r"[0-9]{1,2}([-./ ])(?:[0-9]{1,2}|[A-Za-z]{3,9})\1(?:19|20)[0-9]{2}\b|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}\b"
).match
_MONTHS = "january february march april may june july august september october november december"
_time_word = re.compile(
    rf"(?<![a-z])({'|'.join(f'{month}|{month[:3]}' for month in _MONTHS.split())}|am|pm)(?![a-z])", re.IGNORECASE
).findall


def _ranks(parent: Stage, field: str) -> np.ndarray:
    values = filled_column(parent, field, "consecutive")
    ranks = natural_ranks(values)
    if not len(values) or not all(isinstance(value, str) for value in values) or all(map(str.isdigit, values)):
        return ranks
    # A dash before every number is a separator, as in frame-1 and frame-2.
    if all(map(_is_number, values)) and not all(value[0] == "-" for value in values):
        by_value = np.column_stack([np.fromiter(map(float, values), float), ranks])
        return np.unique(by_value, axis=0, return_inverse=True)[1].ravel()
    if all(map(_has_year_last, values)) or _differ_in_time_words(values):
        raise UsageError(
            f"consecutive: {field!r} holds dates or times such as {values[0]!r}, which do not sort by time. Write them "
            "as 2024-01-31 14:30, or match the parts in the pattern and pass order=['year', 'month', 'day']."
        )
    return ranks


def _differ_in_time_words(values: Sequence[str]) -> bool:
    """Names of months, and AM and PM."""
    return all(map(_time_word, values)) and len({tuple(_time_word(value.lower())) for value in values}) > 1


class ConsecutiveStage(RecordStage):
    """Sample i joins the parent's samples `order[starts[i] : starts[i] + n]`."""

    _tag = Tag("ConsecutiveStage")

    def __init__(
        self, parent: Stage, n: int, by: str | Iterable[str] | None = None, order: str | Iterable[str] | None = None
    ) -> None:
        if not isinstance(n, int | np.integer) or n < 1:
            raise UsageError(f"consecutive takes the length of a run, 1 or more, not {n!r}.")
        self.parents, self.n = (parent,), int(n)
        by, order = names_in(by), names_in(order)
        fields = find_fields(parent, by + order, "consecutive")
        by, order = fields[: len(by)], fields[len(by) :]
        self.shared = {name for field in by for name in spellings(parent, field)}
        groups = np.zeros(len(parent), np.int64)
        if by:  # The folders 1 and 01 are two sensors, so groups go by their exact text.
            groups = group_numbers([filled_column(parent, field, "consecutive") for field in by], str)
        ranks = [_ranks(parent, field) for field in order]
        self.order = np.lexsort([*reversed(ranks), groups])
        if ranks:
            self._refuse_ties(np.array([groups, *ranks])[:, self.order], order)
        groups = groups[self.order]
        last = groups[self.n - 1 :]
        self.starts = np.flatnonzero(groups[: len(last)] == last)
        self._report_short_groups(groups)

    def _refuse_ties(self, keys: np.ndarray, order: list[str]) -> None:
        if len(ties := np.flatnonzero(~np.diff(keys).any(axis=0))):
            pairs = (" and ".join(describe(self.parents[0], int(i)) for i in self.order[t : t + 2]) for t in ties)
            raise UsageError(
                f"consecutive: samples of one group have the same {' and '.join(order)}, so neither comes first: "
                f"{listed(pairs, len(ties), '; ')}. Add the field that tells them apart to by= or order=."
            )

    def _report_short_groups(self, groups: np.ndarray) -> None:
        _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
        if not len(self.starts):
            raise UsageError(
                f"consecutive: no run of {self.n} fits, since the largest group has "
                f"{counted(int(sizes.max(initial=0)), 'sample')}. Lower n, or name fewer fields in by=."
            )
        if len(short := self.order[firsts[sizes < self.n]]):
            samples = listed((describe(self.parents[0], int(index)) for index in short), len(short), "; ")
            warn(f"consecutive: left out {counted(len(short), 'group')} of under {self.n} samples, from {samples}.")

    def __repr__(self) -> str:
        return f"consecutive({self.n})"

    def __len__(self) -> int:
        return len(self.starts)

    def _members(self, index: int) -> list[int]:
        start = self.starts[index]
        return self.order[start : start + self.n].tolist()

    def record(self, index: int) -> Record:
        return self._merged([fields_of(self.parents[0], member) for member in self._members(index)], join_volumes=False)

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        def member(item: int) -> Record:
            with runner.gathering():
                sample = as_dict(self.parents[0].make(item, draw, runner), "consecutive")
            runner.keep_open(sample)
            return sample

        samples = [
            runner.shared((id(self), item, draw), functools.partial(member, item)) for item in self._members(index)
        ]
        return self._merged(samples, join_volumes=True)

    def group_starts(self) -> np.ndarray:
        """Neighbouring runs share frames. A few of them stay open together, so most frames are decoded just once."""
        numbers = np.arange(len(self))
        stretch_starts = np.maximum.accumulate(numbers * (np.diff(self.starts, prepend=-2) > 1))
        return np.append(np.flatnonzero((numbers - stretch_starts) % _RUNS_TOGETHER == 0), len(self))

    def open_group(self, index: int, draw: SeedKey, runner: "Runner") -> None:
        """Frames are opened by the first run that needs each."""

    def _merged(self, members: list[Record], join_volumes: bool) -> Record:
        merged: dict[str, Any] = {}
        for name in dict.fromkeys(name for member in members for name in member):
            values: list[Any] = [member.get(name) for member in members]
            if name in self.shared:
                merged[name] = values[0]
            elif join_volumes and all(isinstance(value, Volume) for value in values):
                merged[name] = self._joined(name, values)
            elif all(isinstance(value, Annotations) for value in values):
                merged[name] = values[0].concat(values)
            else:
                merged[name] = values
        return merged

    def _joined(self, name: str, frames: list[Volume]) -> Volume:
        try:
            return concat(frames)
        except UsageError as error:
            shape = frames[0].shape
            if math.prod(shape[1:-2]) > 1 or any(f.meta.get("format") != "dicom" or f.shape != shape for f in frames):
                raise
            raise UsageError(
                f"consecutive: {name!r} holds DICOM slices that lie at different places, and their files need not be "
                'in that order. Open each series as one volume, as in vf.from_files({"image": "{series}/*.dcm"}), and '
                f"take neighbours with .slices(context={max(1, self.n // 2)})."
            ) from error

    def parameters(self) -> Any:
        return self.shared

    def trace(self, index: int, inputs: Inputs) -> None:
        for member in self._members(index):
            self.parents[0].trace(member, inputs)
