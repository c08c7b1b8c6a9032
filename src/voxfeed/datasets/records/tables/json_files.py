"""JSON and JSON lines: a list of objects, on its own or under a name, or an object of columns."""

import json
import re
from typing import Any

from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.records.tables.frames import read_frame
from voxfeed.datasets.records.tables.table import Table, Wanted, find_name, loose_name, unknown_name
from voxfeed.datasets.wording import listed
from voxfeed.errors import ReadError, UsageError

# A CSV file may start with a bracket too, as in "[mm],[kg]". JSON below a comment or a fence is refused as JSON.
is_json = re.compile(rb"""\s*(?:(?:```|//|/\*|#).*\n\s*){0,20}(?:\{\s*["'}]|\[\s*["'{\[\]])""").match


def read_json(name: str, data: bytes, wanted: Wanted, rows: str | None) -> Table:
    values, lines = _parsed(name, data.decode())
    if rows is not None:
        if len(values) > 1 or not isinstance(values[0], dict):
            raise UsageError(f"{name} is a list of rows itself, with no list {rows!r} inside. Leave rows= out.")
        return _named_list(name, values[0], wanted, rows)
    if len(values) > 1:
        return _of_objects(name, values, lines)
    (whole,) = values
    return _of_list(name, whole, wanted) if isinstance(whole, list) else _of_object(name, whole, wanted)


def _parsed(name: str, text: str) -> tuple[list[Any], list[int]]:
    """The values that follow one another in the text, and the line on which each starts."""
    decode, next_value = json.JSONDecoder().raw_decode, re.compile(r"\S").search
    values, lines = [], []
    line, start, stop = 1, 0, 0
    try:
        while found := next_value(text, stop):
            line += text.count("\n", start, start := found.start())
            value, stop = decode(text, start)
            values.append(value)
            lines.append(line)
    except (ValueError, RecursionError) as error:
        raise ReadError(f"{name}: this is not valid JSON ({error}). Correct it, or write it again.") from error
    return values, lines


def _of_object(name: str, whole: dict[str, Any], wanted: Wanted) -> Table:
    def score(names: Any) -> int:
        return len(wanted.names.intersection(map(loose_name, names)))

    lists = {key: rows for key, rows in whole.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)}
    scores = {key: score(rows[0]) for key, rows in lists.items()}
    if not lists or score(whole) > max(scores.values()):
        if all(isinstance(cells, list) for cells in whole.values()):
            return read_frame(whole, name)
        if score(whole) and all(isinstance(cells, dict) for cells in whole.values()):  # as pandas writes by default
            index = dict.fromkeys(label for cells in whole.values() for label in cells)
            return read_frame({title: list(map(cells.get, index)) for title, cells in whole.items()}, name)
        return _of_objects(name, [whole], [1])  # JSON lines, with one line
    best = [key for key in lists if scores[key] == max(scores.values())]
    if len(best) > 1:
        raise UsageError(
            f"{name} has several lists of rows: {listed(map(repr, best), len(best))}. "
            f"Name the one to read, as in rows={best[0]!r}."
        )
    return _named_list(name, whole, wanted, best[0])


def _named_list(name: str, whole: dict[str, Any], wanted: Wanted, rows: str) -> Table:
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if not isinstance(rows, str) or (key := find_name(rows, lists)) is None:
        raise UsageError(f"{name} has {unknown_name(str(rows), lists, 'list')}")
    return _of_list(f"{name}, list {key!r}", whole[key], wanted)


def _of_list(name: str, rows: list[Any], wanted: Wanted) -> Table:
    """Bare texts, such as the paths under Decathlon's "test", are the one column that is asked for."""
    if len(wanted.names) == 1 and rows and all(isinstance(row, str) for row in rows):
        return read_frame(dict.fromkeys(wanted.names, rows), name)
    return _of_objects(name, rows)


def _of_objects(name: str, rows: list[Any], lines: list[int] | None = None) -> Table:
    if set(map(type, rows)) - {dict}:
        row = next(row for row, value in enumerate(rows) if not isinstance(value, dict))
        place = f"line {lines[row]}" if lines else f"row {row}"
        raise ReadError(
            f'{name}, {place}: is no object with named cells, such as {{"id": 7}}. Write each row so. A list of bare '
            "texts serves only where one column is needed."
        )
    table = read_frame(rows, name)
    return table._replace(lines=Column.of(lines), unit="line") if lines else table
