"""Decides which files are each sample's, from names alone."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from voxfeed.datasets.records.columns import BLOCK, Column, columns_of, identity, natural_ranks
from voxfeed.datasets.records.patterns import Field, Pattern, Values, Wildcard, is_folder, list_folder
from voxfeed.datasets.wording import listed, printable, warn
from voxfeed.errors import MissingFileError
from voxfeed.formats.stack import is_note
from voxfeed.io.listing import natural_key

Columns = Mapping[str, Column]
Source = str | tuple[str, ...]


class Located:
    """One pattern's source for every sample.

    `exceptions` is None wherever filling in the pattern gives it, and an empty text where there is no file.
    """

    def __init__(self, pattern: Pattern, columns: Columns, exceptions: Sequence[str | None]) -> None:
        self.pattern, self.exceptions = pattern, exceptions
        self.columns = {field: columns[field] for field in pattern.fields}

    def __getitem__(self, index: int) -> Source:
        exception = self.exceptions[index]
        if not exception:
            return self.pattern.fill({field: column[index] for field, column in self.columns.items()})
        paths = tuple(map(self.pattern.absolute, exception.split("\0")))
        return paths if len(paths) > 1 else paths[0]

    def lacks(self, index: int) -> bool:
        return self.exceptions[index] == ""

    def matched(self, index: int) -> list[str]:
        """The paths that the pattern matches with this sample's fields."""
        values = {field: column[index] for field, column in self.columns.items()}
        return [path for _, path in self.pattern.matches(list_folder, values)]


def discover(pattern: Pattern) -> dict[str, Column]:
    """Each distinct set of the pattern's fields, in natural order."""
    seen: set[tuple[str, ...]] = set()
    matched = False
    ending = pattern.segments[-1][-1] if pattern.segments[-1] else None
    suffix = os.path.splitext(f"name{ending}")[1] if isinstance(ending, str) else ""
    overlooked: set[str] = set()

    def lister(folder: str) -> list[str]:
        names = list_folder(folder)
        if (other_case := suffix.swapcase()) != suffix:
            overlooked.update(folder + name for name in names if name.endswith(other_case))
        return names

    def rows() -> Iterator[list[str]]:
        nonlocal matched
        for values, path in pattern.matches(lister):
            if isinstance(ending, Field) and is_note(path) and not is_folder(path):
                continue
            matched = True
            if pattern.is_wild:
                if (key := tuple(values.values())) in seen:
                    continue
                seen.add(key)
            yield [values[field] for field in pattern.fields]

    columns = dict(zip(pattern.fields, columns_of(rows(), len(pattern.fields)), strict=True))
    if not matched:
        raise MissingFileError(f"The pattern {pattern.text!r} matches nothing. {pattern.near()}")
    if overlooked:
        names = listed(map(printable, sorted(overlooked)), len(overlooked))
        warn(f"The pattern {pattern.text!r} leaves out {names}, since case counts. Rename them, or end it in '.*'.")
    if not columns:
        return columns
    order = np.lexsort([natural_ranks(column) for column in reversed(columns.values())])
    return {field: column.take(order) for field, column in columns.items()}


def as_discovered(pattern: Pattern, columns: Columns, count: int) -> Located:
    """For an exact pattern with its own fields, whose files need no second look."""
    return Located(pattern, columns, Column(np.zeros(count, bool), np.ones(count, bool)))


def locate(pattern: Pattern, columns: Columns, count: int) -> tuple[Located, dict[int, str]]:
    """The sources, and what is wrong for each sample that has none."""
    finder = _Finder(pattern)
    problems = {}
    parts = []
    for start in range(0, count, BLOCK):
        rows = range(start, min(start + BLOCK, count))
        block = {field: columns[field].block(start) for field in pattern.fields}
        exceptions: list[str | None] = [None] * len(rows)
        for place in finder.in_doubt(block, len(rows)):
            values = {field: cells[place] for field, cells in block.items()}
            try:
                exceptions[place] = finder.exception(values)
            except ValueError as problem:
                if isinstance(problem, _NoFile) or None in values.values():
                    exceptions[place] = ""
                problems[rows[place]] = str(problem)
        parts.append(Column.of(exceptions))
    return Located(pattern, columns, Column.joined(parts)), problems


class _NoFile(ValueError):
    pass


class _Finder:
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.lister = functools.lru_cache(None if pattern.is_in_bucket else 64)(list_folder)
        is_wild = [any(isinstance(token, Wildcard) for token in segment) for segment in pattern.segments]
        self.wild_depth = len(is_wild) - is_wild.index(True) if pattern.is_wild else 0
        wild_part = [token for segment in pattern.segments[len(is_wild) - self.wild_depth :] for token in segment]
        self.glob_may_overreach = any(isinstance(token, Field) for token in wild_part)
        self.is_whole_folder = wild_part == [Wildcard("*")]
        self.may_nest = pattern.is_wild or pattern.is_in_bucket
        self.stacks = any(isinstance(token, Wildcard) and token.text != "**" for token in wild_part)

    @functools.cached_property
    def _by_identity(self) -> dict[str, dict[tuple[str, ...], list[str]]]:
        """All that the pattern matches, by the fields' identity and then by their spelling."""
        found: dict[str, dict[tuple[str, ...], list[str]]] = {}
        previous, paths = None, []
        for values, path in self.pattern.matches(self.lister):
            if values is not previous:
                previous = values
                paths = found.setdefault(self._identity(values), {}).setdefault(tuple(values.values()), [])
            paths.append(path)
        return found

    def _identity(self, values: Mapping[str, Any]) -> str:
        return "\0".join(map(identity, values.values()))

    def in_doubt(self, block: Mapping[str, list[Any]], count: int) -> Sequence[int]:
        """The rows that need a closer look. Most name a file that is there, which is quicker to see in bulk."""
        if self.pattern.is_wild or self.pattern.is_in_bucket or not block:
            return range(count)
        try:
            filled = enumerate(self.pattern.fill_all(block))
            return [place for place, path in filled if "://" not in path and not os.access(path, os.F_OK)]
        except ValueError:
            return range(count)

    def exception(self, values: dict[str, Any]) -> str | None:
        """What Located keeps. Raises ValueError where there is no source, or no single one."""
        filled = self.pattern.fill(values)
        is_listed = self.pattern.is_in_bucket and filled.startswith(self.pattern.root)
        if not is_listed and ("://" in filled or (not self.pattern.is_wild and os.path.lexists(filled))):
            return None
        spelled = self._by_identity.get(self._identity(values), {})
        fields = self.pattern.fields
        exact = [key for key in spelled if self.pattern.fill(dict(zip(fields, key, strict=True))) == filled]
        if not exact and (paths := self._matching(values)):  # A table's value may hold several folders.
            source = self._source(values, paths)
        elif len(keys := exact or list(spelled)) == 1:
            source = self._source(dict(zip(fields, keys[0], strict=True)), spelled[keys[0]])
        elif keys:
            raise ValueError(f"{printable(filled)} could mean {_paths([spelled[key][0] for key in keys])}")
        elif (slashed := {field: _with_slashes(value) for field, value in values.items()}) != values:
            return self.exception(slashed) or self._relative(self.pattern.fill(slashed))
        else:
            raise _NoFile(f"{printable(filled)} is missing")
        return None if source == [filled] else "\0".join(map(self._relative, source))

    def _relative(self, path: str) -> str:
        rest = path.removeprefix(self.pattern.root)
        return path if os.path.isabs(rest) else rest

    def _matching(self, values: Mapping[str, Any]) -> list[str]:
        return [path for _, path in self.pattern.matches(self.lister, values)] if self.may_nest else []

    def _source(self, values: Values, paths: list[str]) -> list[str]:
        """A stack goes by its folder or glob where it can: vf.open then checks its numbering for holes."""
        if len(paths) == 1:
            return paths
        glob = self.pattern.fill(values)
        if not self.stacks or all(is_folder(path, self.lister) for path in paths):
            raise ValueError(f"{printable(glob)} could mean {_paths(paths)}; add a field that tells them apart")
        if self.is_whole_folder:
            return [os.path.dirname(glob)]
        has_brackets = "[" in "".join(glob.split(os.sep)[-self.wild_depth :])
        if has_brackets or (self.glob_may_overreach and len(self._matching(values)) != len(paths)):
            return sorted((path for path in paths if not is_folder(path, self.lister)), key=natural_key)
        return [glob]


def _with_slashes(value: Any) -> Any:
    """A path from a table that was made on Windows."""
    return value.replace("\\", "/") if isinstance(value, str) else value


def _paths(paths: list[str]) -> str:
    return listed(map(printable, paths), len(paths), " or ")
