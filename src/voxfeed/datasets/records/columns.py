"""A compact column of plain values, and the ways in which values are compared across tables and paths."""

import collections
import contextlib
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from voxfeed.datasets.records import arrow

T = TypeVar("T")

BLOCK = 4096
END = "\0"  # follows each text in a column
_NUMBER = re.compile(r"\+?(-?[0-9]+)(?:\.([0-9]*?)0*)?")
_DIGITS = re.compile(r"0*([0-9]+)")
_KINDS = {"b": bool, "i": int, "f": float, "O": object}


def blocks_of(values: Iterable[T], size: int = BLOCK) -> Iterator[list[T]]:
    values = iter(values)
    return iter(lambda: list(itertools.islice(values, size)), [])


class Column(Sequence[Any]):
    """Values kept without a Python object for each, so that a million cost megabytes. Look-ups are O(1).

    Texts are joined into `text`, and `array` says where each starts. Numbers of one type lie in `array`, and so does
    anything else, as objects. `empty` marks the values that are None, whose places in a column of numbers hold 0.
    """

    def __init__(self, data: str | np.ndarray, empty: np.ndarray | None = None) -> None:
        if isinstance(data, str):
            encoding, unit = ("ascii", "u1") if data.isascii() else ("utf-32-le", "<u4")
            ends = np.flatnonzero(np.frombuffer((END + data).encode(encoding, "surrogatepass"), unit) == 0)
            self.kind: type = str
            self.text, self.array = data, ends.astype(np.min_scalar_type(len(data)))
        else:
            self.kind, self.text, self.array = _KINDS[data.dtype.kind], "", data
        self.empty = np.zeros(len(self.array) - (self.kind is str), bool) if empty is None else empty

    @staticmethod
    def of(values: Iterable[Any]) -> "Column":
        return values if isinstance(values, Column) else Column.joined(list(map(_packed, blocks_of(values))))

    @staticmethod
    def joined(parts: Sequence["Column"]) -> "Column":
        if len(parts) < 2:
            return parts[0] if parts else Column("")
        empty = np.concatenate([part.empty for part in parts])
        kinds = {part.kind for part in parts if not part.empty.all()} or {bool}
        if len(kinds) > 1 or kinds == {object}:
            return Column(np.fromiter(itertools.chain(*parts), object, len(empty)), empty)
        (kind,) = kinds
        if kind is str:
            return Column("".join([part.text or END * len(part) for part in parts]), empty)
        arrays = [part.array if part.kind is kind else np.zeros(len(part), kind) for part in parts]
        return Column(np.concatenate(arrays), empty)

    def __len__(self) -> int:
        return len(self.empty)

    def __getitem__(self, index: Any) -> Any:
        if self.empty.item(index):
            return None
        item = self.array.item
        if self.kind is not str:
            return item(index)
        index %= len(self.empty)
        return self.text[item(index) : item(index + 1) - 1]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(self.block, range(0, len(self), BLOCK)))

    def block(self, start: int) -> list[Any]:
        """BLOCK values, or as many as are left."""
        stop = min(start + BLOCK, len(self))
        if self.kind is str:
            values: Any = self.text[self.array.item(start) : self.array.item(stop) - 1].split(END)
        else:
            values = self.array[start:stop].tolist()
        for place in self.empty[start:stop].nonzero()[0].tolist():
            values[place] = None
        return values

    def take(self, indices: np.ndarray) -> "Column":
        if len(indices) == len(self) and np.array_equal(indices, np.arange(len(self))):
            return self
        if self.kind is not str:
            return Column(self.array[indices], self.empty[indices])
        text, parts = self.text, []
        for first in range(0, len(indices), BLOCK):
            block = indices[first : first + BLOCK]
            spans = zip(self.array[block].tolist(), self.array[block + 1].tolist(), strict=True)
            parts.append("".join([text[start:stop] for start, stop in spans]))
        return Column("".join(parts), self.empty[indices])


def _packed(values: list[Any]) -> Column:
    kinds, empty, filled = set(map(type, values)), None, values
    has_gaps = NoneType in kinds
    kinds.discard(NoneType)
    kind = object if len(kinds) > 1 else next(iter(kinds), bool)
    if has_gaps:
        empty = np.array([value is None for value in values])
    if has_gaps and kind in (str, int, float, bool):
        nothing = kind()
        filled = [nothing if value is None else value for value in values]
    if kind is str and (text := END.join(filled) + END).count(END) == len(values):
        return Column(text, empty)
    if kind in (float, bool) or (kind is int and min(filled) >= -(2**63) and max(filled) < 2**63):
        return Column(np.array(filled, kind), empty)
    return Column(np.fromiter(values, object, len(values)), empty)


def columns_of(rows: Iterable[Sequence[Any]], width: int) -> list[Column]:
    blocks = [[_packed(list(values)) for values in zip(*block, strict=True)] for block in blocks_of(rows)]
    return [Column.joined([block[place] for block in blocks]) for place in range(width)]


def plain_column(values: Iterable[Any], convert: Callable[[Any], Any]) -> Column:
    """NaN becomes None. Unless all values are plain texts, or plain numbers of one type, each is converted."""
    column = Column.of(values)
    if column.kind is object:
        return Column.of(map(convert, column))
    if column.kind is float and (gaps := np.isnan(column.array)).any():
        return Column(np.where(gaps, 0.0, column.array), column.empty | gaps)
    return column


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as a Python value, and NaN as None."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return None if isinstance(value, float) and value != value else value


def identity(value: Any) -> str:
    """One text for all spellings of an id: 7, "7", "7.0" and "00007". No value gives the empty text."""
    if type(value) is int:
        return str(value)
    if type(value) is not str:
        value = plain(value)
        value = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    value = value.strip()
    if value.isascii():
        if value.isdigit():
            return value.lstrip("0") or "0"
        if value[:1].isalpha():
            return value
    elif value.isdecimal():  # full-width digits
        value = unicodedata.normalize("NFKC", value)
    if number := _NUMBER.fullmatch(value):
        whole = ("-" if number[1][0] == "-" else "") + (number[1].lstrip("-0") or "0")
        return f"{whole}.{number[2]}" if number[2] else whole
    return unicodedata.normalize("NFC", value)


def shared_codes(columns: Sequence[Column], spelling: Callable[[Any], str] = identity) -> np.ndarray:
    """A number for each value of these columns, one column after another, equal where the values are spelled alike."""
    if all(column.kind is int and not column.empty.any() for column in columns):
        return np.concatenate([column.array for column in columns])
    is_plain = all(column.kind in (int, str) and not column.empty.any() for column in columns)
    if is_plain and spelling is identity and sum(map(len, columns)) >= arrow.LONG:
        with contextlib.suppress(UnicodeError):  # a file's name need not be Unicode
            return arrow.id_codes([column.text if column.kind is str else column.array for column in columns], identity)
    codes = collections.defaultdict[str, int](itertools.count().__next__)
    return np.fromiter(map(codes.__getitem__, map(spelling, itertools.chain(*columns))), np.int64)


def row_codes(codes: Sequence[np.ndarray]) -> np.ndarray:
    """One number for each row of these columns of numbers, equal where rows are."""

    def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first, second = (np.unique(each, return_inverse=True)[1] for each in (first, second))
        return first * len(second) + second

    return functools.reduce(paired, codes)


def group_numbers(columns: Sequence[Column], spelling: Callable[[Any], str] = identity) -> np.ndarray:
    """0, 1, 2 and so on for the distinct rows, in the order in which they first appear."""
    keys = row_codes([shared_codes([column], spelling) for column in columns])
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def natural_ranks(values: Sequence[Any]) -> np.ndarray:
    """Each value's place in natural order (2 before 10), the same for equal values."""
    if set(map(type, values)) <= {int, float, bool}:
        return np.unique(np.array(list(values)), return_inverse=True)[1]
    # Byte strings sort inside NumPy, where a million tuples of parts would take hundreds of megabytes.
    keys = map(functools.lru_cache(BLOCK)(_natural_bytes), map(str, values))
    return np.unique(np.concatenate([np.array(block, "S") for block in blocks_of(keys)]), return_inverse=True)[1]


def _natural_bytes(text: str) -> bytes:
    """Each number is led by its length, so that it sorts by value."""
    parts = _DIGITS.split(text.casefold())
    parts[1::2] = [f"\1{chr(len(digits))}{digits}" for digits in parts[1::2]]
    return "".join(parts).encode(errors="surrogatepass")
