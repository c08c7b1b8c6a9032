"""Finds the table among rows of text, from a text file or a sheet: below a title, between empty rows."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from voxfeed.datasets.records.columns import BLOCK, Column
from voxfeed.datasets.records.tables.table import Table, Wanted, check_header, loose_name
from voxfeed.datasets.wording import warn
from voxfeed.errors import ReadError

Row = tuple[int, list[str]]
"""A line number, and cells without spaces around them."""

HEADER_DEPTH = 100
_is_unit = re.compile(r"[^0-9]+|[^0-9]*m\^?[23][^0-9]*").fullmatch
_is_figure = re.compile(r"[-+]?[0-9][0-9.,]*").fullmatch
_TOTALS = frozenset(["total", "totals", "grand total", "sum", "summe", "gesamt"])


def find_header(readings: Iterable[Iterator[Row]], wanted: Wanted) -> tuple[int, int] | None:
    """Which reading (a separator, a sheet) holds the header, and on which line. None if there is no text at all.

    The header is the first row with the most wanted names and, among those, the most cells.
    """
    best, best_score = None, (0, 0)
    for reading, rows in enumerate(readings):
        for line, cells in itertools.islice(rows, HEADER_DEPTH):
            hits = len(wanted.names.intersection(map(loose_name, cells)))
            width = len(cells) - cells.count("")
            if hits and hits >= wanted.enough and width > 1:
                return reading, line
            if (hits, width) > best_score:
                best, best_score = (reading, line), (hits, width)
    return best


def text_table(name: str, rows: Iterator[Row], header_line: int, unit: str) -> Table:
    """The rows below the header, as columns of text. Columns without a name, such as pandas' index, are left out."""
    header = next(cells for line, cells in rows if line == header_line)
    check_header(name, [title for title in header if title])
    columns = {title: Column() for title in header if title}
    lines = Column()
    data = _without_units(f"{name}, {unit}", _data_rows(f"{name}, {unit}", rows, header))
    while block := list(itertools.islice(data, BLOCK)):
        numbers, cells = zip(*block, strict=True)
        lines.extend(numbers)
        for title, texts in zip(header, zip(*cells, strict=False), strict=False):
            if title:
                columns[title].extend(texts)
    return _without_totals(Table(name, dict(columns), lines, unit))


def _data_rows(where: str, rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    width = len(header)
    while not header[width - 1]:
        width -= 1
    for line, cells in rows:
        if not any(cells) or (width > 1 and (cells == header or (len(cells) == 1 and cells[0][0] == "#"))):
            continue
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and any(cells[width:]):
            raise ReadError(
                f"{where} {line}: {next(filter(None, cells[width:]))!r} stands beyond the header's last column, "
                f"{header[width - 1]!r}. Give its column a name or, if a value holds the separator (a decimal "
                "comma, say), put that value in double quotes."
            )
        yield line, cells


def _without_units(where: str, rows: Iterator[Row]) -> Iterator[Row]:
    """A first row holds units if each of its cells is empty, or has no digit and stands above a number."""
    top = list(itertools.islice(rows, 2))
    if len(top) == 2 and len(top[0][1]) > 1:
        (line, cells), (_, below) = top
        if all(_is_unit(cell) and _is_figure(under) for cell, under in zip(cells, below, strict=False) if cell):
            warn(f"{where} {line}: {cells} is taken for a row of units and left out.")
            del top[0]
    return itertools.chain(top, rows)


def _without_totals(table: Table) -> Table:
    """The word alone could be a label, so a column has to add up as well."""
    first = next(iter(table.columns.values()))
    if len(first) < 2 or first[-1].lower().rstrip(":") not in _TOTALS or first.count(first[-1]) > 1:
        return table
    if not any(map(_adds_up, table.columns.values())):
        return table
    count = len(first) - 1
    warn(f"{table.name}, {table.place(count)}: the row {first[-1]!r} holds the sums of the others and is left out.")
    return table._replace(
        columns={name: Column(itertools.islice(cells, count)) for name, cells in table.columns.items()},
        lines=Column(itertools.islice(table.lines, count)),
    )


def _adds_up(cells: Sequence[str]) -> bool:
    try:
        *numbers, total = (float(cell.replace(",", ".") or 0) for cell in cells)
    except ValueError:
        return False
    return total != 0 and math.isclose(sum(numbers), total, rel_tol=1e-6)
