"""A compact column of plain values, and the ways in which values are compared across tables and paths."""

import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

BLOCK = 4096
_NUMBER = re.compile(r"\+?(-?[0-9]+)(?:\.([0-9]*?)0*)?")
_DIGITS = re.compile(r"0*([0-9]+)")


class Column(Sequence[Any]):
    """Values kept without a Python object for each, so that a million cost megabytes. Look-ups are O(1)."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._blocks: list[_Block] = []
        self._tail: list[Any] = []
        self.extend(values)

    def append(self, value: Any) -> None:
        self._tail.append(value)
        if len(self._tail) == BLOCK:
            self.extend(())

    def extend(self, values: Iterable[Any]) -> None:
        values = iter(values)
        while True:
            self._tail.extend(itertools.islice(values, BLOCK - len(self._tail)))
            if len(self._tail) < BLOCK:
                return
            self._blocks.append(_Block(self._tail))
            self._tail = []

    def __len__(self) -> int:
        return len(self._blocks) * BLOCK + len(self._tail)

    def __getitem__(self, index: Any) -> Any:
        if not self._blocks:
            return self._tail[index]
        block, place = divmod(index if index >= 0 else index + len(self), BLOCK)
        if 0 <= block < len(self._blocks):
            return self._blocks[block].get(place)
        return self._tail[index - len(self._blocks) * BLOCK if index >= 0 else index]

    def __iter__(self) -> Iterator[Any]:
        if not self._blocks:
            return iter(self._tail)
        return itertools.chain(itertools.chain.from_iterable(map(_Block.unpack, self._blocks)), self._tail)


class _Block:
    """Texts joined into one, or numbers in an array; anything else stays as it is."""

    def __init__(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        self.empty = bytes(value is None for value in values) if type(None) in kinds else b""
        kinds.discard(type(None))
        kind = object if len(kinds) > 1 else next(iter(kinds), bool)
        if self.empty and kind in (str, int, float, bool):
            values = [kind() if value is None else value for value in values]
        self.text = "".join(values) if kind is str else None
        if self.text is not None:
            self.array = np.cumsum([0, *map(len, values)]).astype(np.min_scalar_type(len(self.text)))
        elif kind in (float, bool) or (kind is int and max(map(abs, values)) < 2**63):
            self.array = np.array(values, kind)
        else:
            self.array = np.fromiter(values, object, len(values))

    def get(self, place: int) -> Any:
        if self.empty and self.empty[place]:
            return None
        item = self.array.item
        return item(place) if self.text is None else self.text[item(place) : item(place + 1)]

    def unpack(self) -> list[Any]:
        values = self.array.tolist()
        if self.text is not None:
            values = [self.text[start:stop] for start, stop in itertools.pairwise(values)]
        if self.empty:
            values = [None if empty else value for value, empty in zip(values, self.empty, strict=True)]
        return values


def take(values: Sequence[Any], indices: np.ndarray) -> Column:
    if np.array_equal(indices, np.arange(len(values))) and isinstance(values, Column):
        return values
    return Column(map(values.__getitem__, map(int, indices)))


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


def fingerprints(columns: Sequence[Iterable[Any]], spelling: Any = identity) -> np.ndarray:
    """16 bytes for each row, equal where rows are. Sorting these takes far less memory than a dict of the rows."""
    texts = map("\0".join, zip(*(map(spelling, column) for column in columns), strict=True))
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest() for text in texts)
    return np.fromiter(digests, "S16")


def codes_of(keys: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on for the distinct keys, in the order in which they first appear."""
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def natural_ranks(values: Sequence[Any]) -> np.ndarray:
    """Each value's place in natural order (2 before 10), the same for equal values."""
    if set(map(type, values)) <= {int, float, bool}:
        return np.unique(np.array(list(values)), return_inverse=True)[1]
    # Byte strings sort inside NumPy, where a million tuples of parts would take hundreds of megabytes.
    keys = map(functools.lru_cache(BLOCK)(_natural_bytes), map(str, values))
    blocks = iter(lambda: list(itertools.islice(keys, BLOCK)), [])
    return np.unique(np.concatenate([np.array(block, "S") for block in blocks]), return_inverse=True)[1]


def _natural_bytes(text: str) -> bytes:
    """Each number is led by its length, so that it sorts by value."""
    parts = _DIGITS.split(text.casefold())
    parts[1::2] = [f"\1{chr(len(digits))}{digits}" for digits in parts[1::2]]
    return "".join(parts).encode(errors="surrogatepass")
