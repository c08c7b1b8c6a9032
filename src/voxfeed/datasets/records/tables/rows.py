"""Finds the table among rows of text, from a text file or a sheet: below a title, between empty rows."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from voxfeed.datasets.records.columns import END, Column, blocks_of
from voxfeed.datasets.records.tables.table import Table, Wanted, check_header, loose_name
from voxfeed.datasets.wording import warn
from voxfeed.errors import ReadError

Row = tuple[int, list[str]]
"""A line number, and cells as they were written."""
Splitter = Callable[[int, int], list[str] | None]
"""Given a line and a width, the columns from that line on, if each line is one row of that width."""

HEADER_DEPTH = 100
ROWS_AT_ONCE = 256  # few enough to stay in the CPU's cache, and to be gone before the collector looks at them
_is_unit = re.compile(r"[^0-9]+|[^0-9]*m\^?[23][^0-9]*").fullmatch
_is_figure = re.compile(r"[-+]?[0-9][0-9.,]*").fullmatch
_TOTALS = frozenset(["total", "totals", "grand total", "sum", "summe", "gesamt"])


def find_header(readings: Iterable[Iterator[Row]], wanted: Wanted) -> tuple[int, int] | None:
    """Which reading (a separator, a sheet) holds the header, and on which line. None if there is no text at all.

    The header is the first row with the most wanted names and, among those, the most cells.
    """
    best, best_score = None, (0, 0)
    for reading, rows in enumerate(readings):
        for line, cells in _stripped(itertools.islice(rows, HEADER_DEPTH)):
            hits = len(wanted.names.intersection(map(loose_name, cells)))
            width = len(cells) - cells.count("")
            if hits and hits >= wanted.enough and width > 1:
                return reading, line
            if (hits, width) > best_score:
                best, best_score = (reading, line), (hits, width)
    return best


def text_table(name: str, rows: Iterator[Row], header_line: int, unit: str, at_once: Splitter | None = None) -> Table:
    """The rows below the header, as columns of text. Columns without a name, such as pandas' index, are left out."""
    header = next(cells for line, cells in _stripped(rows) if line == header_line)
    check_header(name, [title for title in header if title])
    where = f"{name}, {unit}"
    top = _without_units(where, list(itertools.islice(_data_rows(where, rows, header), 2)))
    if at_once and top and (whole := at_once(top[0][0], len(header))) and _are_all_data(whole, header):
        lines, parts = [top[0][0] + np.arange(whole[0].count(END))], [whole]
    else:
        lines, parts = [np.empty(0, np.int64)], []
        for block in blocks_of(itertools.chain(top, rows), ROWS_AT_ONCE):
            if {len(cells) for _, cells in block} != {len(header)} or not _are_all_data(texts := _texts(block), header):
                block = list(_data_rows(where, block, header))
                texts = _texts(block)
            if block:
                lines.append(np.array([line for line, _ in block]))
                parts.append(texts)
    columns = {title: Column("".join([part[at] for part in parts])) for at, title in enumerate(header) if title}
    return _without_totals(Table(name, columns, Column(np.concatenate(lines)), unit))


def _stripped(rows: Iterable[Row]) -> Iterator[Row]:
    return ((line, list(map(str.strip, cells))) for line, cells in rows)


def _texts(block: list[Row]) -> list[str]:
    """Each column's cells, joined as a Column keeps them."""
    return [END.join(map(str.strip, column)) + END for column in zip(*[cells for _, cells in block], strict=False)]


def _are_all_data(texts: list[str], header: list[str]) -> bool:
    """Whether these columns show at a glance that `_data_rows` would pass every row as it is."""
    columns = list(zip(header, texts, strict=True))
    if any(text.strip(END) for _, text in itertools.takewhile(lambda column: not column[0], reversed(columns))):
        return False
    # No row is empty, or the header again, if there is a column in which no cell is.
    return any(all(END + cell + END not in END + text for cell in ("", title)) for title, text in columns)


def _data_rows(where: str, rows: Iterable[Row], header: list[str]) -> Iterator[Row]:
    width = len(header)
    while not header[width - 1]:
        width -= 1
    for line, cells in _stripped(rows):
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


def _without_units(where: str, top: list[Row]) -> list[Row]:
    """A first row holds units if each of its cells is empty, or has no digit and stands above a number."""
    if len(top) == 2 and len(top[0][1]) > 1:
        (line, cells), (_, below) = top
        if all(_is_unit(cell) and _is_figure(under) for cell, under in zip(cells, below, strict=False) if cell):
            warn(f"{where} {line}: {cells} is taken for a row of units and left out.")
            return top[1:]
    return top


def _without_totals(table: Table) -> Table:
    """The word alone could be a label, so a column has to add up as well."""
    first = next(iter(table.columns.values()))
    if len(first) < 2 or first[-1].lower().rstrip(":") not in _TOTALS or first.count(first[-1]) > 1:
        return table
    if not any(map(_adds_up, table.columns.values())):
        return table
    count = len(first) - 1
    warn(f"{table.name}, {table.place(count)}: the row {first[-1]!r} holds the sums of the others and is left out.")
    kept = np.arange(count)
    columns = {name: cells.take(kept) for name, cells in table.columns.items()}
    return table._replace(columns=columns, lines=Column.of(table.lines).take(kept))


def _adds_up(cells: Sequence[str]) -> bool:
    try:
        *numbers, total = (float(cell.replace(",", ".") or 0) for cell in cells)
    except ValueError:
        return False
    return total != 0 and math.isclose(sum(numbers), total, rel_tol=1e-6)
