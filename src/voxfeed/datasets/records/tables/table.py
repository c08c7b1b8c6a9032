"""A table of typed columns, and the rules for the names of columns."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import ReadError

_GAPS = re.compile(r"[\s_-]+")


@functools.lru_cache(4096)
def loose_name(name: str) -> str:
    """What a column is found by: "Patient ID", "patient_id" and "PatientID" are one name."""
    return _GAPS.sub("", unicodedata.normalize("NFKC", name).casefold()).lstrip("#")


@functools.lru_cache(4096)
def lower_name(name: str) -> str:
    """The second name of a column's field: "KL Grade" gives "kl_grade"."""
    return "_".join(name.lower().split())


def find_name(name: str, names: Collection[Any]) -> str | None:
    if name in names:
        return name
    alike = [other for other in names if isinstance(other, str) and loose_name(other) == loose_name(name)]
    return alike[0] if len(set(map(lower_name, alike))) == 1 else None


def unknown_name(name: str, names: Collection[Any], noun: str) -> str:
    texts = [str(other) for other in names]
    close = difflib.get_close_matches(name, texts, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"no {noun} {name!r}. The {noun}s are: {listed(map(repr, texts), len(texts)) or 'none'}.{hint}"


class Wanted(NamedTuple):
    """Loose names that mark a row as the header, and how many of them settle it."""

    names: frozenset[str]
    enough: int

    @classmethod
    def all_of(cls, names: Iterable[str]) -> "Wanted":
        loose = frozenset(map(loose_name, names))
        return cls(loose, len(loose))


class Table(NamedTuple):
    """Each column holds values of one type, and None for empty cells. `lines` are the rows' places in the source."""

    name: str
    columns: dict[str, Column]
    lines: Sequence[int]
    unit: str = "line"

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def no_column(self, name: str) -> str:
        if not self.columns:
            return f"{self.name} is empty, so it has no column {name!r}. Check that it was saved in full."
        hint = " Cells are separated by commas, semicolons, tabs or |." if len(self.columns) == 1 else ""
        return f"{self.name} has {unknown_name(name, self.columns, 'column')}{hint}"


def check_header(source: str, names: Sequence[str]) -> None:
    lowered = list(map(lower_name, names))
    if len(set(lowered)) < len(lowered):
        doubled = [name for name, lower in zip(names, lowered, strict=True) if lowered.count(lower) > 1]
        raise ReadError(
            f"{source}: several columns have the same name: {listed(map(repr, doubled), len(doubled))}. "
            "Rename or remove all but one."
        )


def as_fields(columns: dict[str, Column]) -> dict[str, Column]:
    """Each column under its header as written and, where that differs, under its lower-case name too."""
    return {field: column for name, column in columns.items() for field in (name, lower_name(name))}


def warn_of_empty_cells(table: Table, names: Iterable[str], rows: np.ndarray) -> None:
    """Training on a label that is None fails far from its cause, so the cause is named here."""
    reports = []
    for name in names:
        if count := len(empty := rows[table.columns[name].empty[rows]]):
            places = listed(map(table.place, empty), count)
            reports.append(f"column {name!r} is empty for {counted(count, 'sample')} ({places})")
    if reports:
        warn(
            f"{table.name}: {listed(reports, len(reports), '; ')}. Those fields are None. If one is a label, fill "
            "it in, or leave its samples out with .filter(lambda record: record[name] is not None)."
        )
