"""Gives columns of text their types, whichever way their numbers are written."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.records.tables.table import Table
from voxfeed.datasets.wording import warn
from voxfeed.errors import ReadError

_EXCEL_ERRORS = ("#N/A", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
_EMPTY = frozenset(["", "NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NAN", "null", "NULL", *_EXCEL_ERRORS])
# Among words these can be classes, so they are empty only among numbers.
_NO_NUMBER = _EMPTY | {"None", "none", "na", "-", "--", ".", "?", "\N{EN DASH}", "\N{EM DASH}"}
_TRUTH = {"true": True, "false": False}
_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGN = "[-+\N{MINUS SIGN}]?"
_FULL_WIDTH = {ord(character) + 0xFEE0: character for character in "0123456789.,+-"}


class _Notation:
    def __init__(self, decimal: str, thousands: str) -> None:
        self.thousands = thousands
        groups = rf"[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}}){{1,5}}"
        # 007 is an id, whose zeros matter, and 12e3456 is a hash.
        number = rf"(?:(?:0|[1-9]\d{{0,17}}|{groups})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d{{1,2}})?"
        self.fits = re.compile(
            rf"{_SIGN}(?:{number}|\d[{decimal}]\d+[eE][-+]\d{{3}}|\de-\d{{3}}|[iI]nf(?:inity)?)"
        ).fullmatch
        self.is_fraction = re.compile(f"[{decimal}eEf]").search
        self.to_python = str.maketrans(f"{decimal}\N{MINUS SIGN}", ".-", thousands + _SPACES)

    def read(self, cells: Sequence[str]) -> Column:
        kind = float if any(map(self.is_fraction, _filled(cells))) else int
        return _converted(cells, lambda cell: kind(cell.translate(self.to_python)))


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")
_is_whole = re.compile(r"-?(?:0|[1-9][0-9]{0,17})").fullmatch
_is_plain = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?").fullmatch
_is_word = re.compile(r"[A-Za-z/]").match
_SPECIAL_WORDS = frozenset([*map(str.lower, _NO_NUMBER), *_TRUTH, "inf", "infinity"])
_has_mark = re.compile("[.,]").search


def typed(table: Table, separator: str = "") -> Table:
    """The same table, with each column of texts as ints, floats, bools or texts."""
    table = table._replace(columns={name: _narrowed(cells) for name, cells in table.columns.items()})
    columns: dict[str, Sequence[Any]] = {}
    fitting: dict[str, list[_Notation]] = {}
    for name, cells in table.columns.items():
        if all(map(_is_whole, cells)):
            columns[name] = Column(map(int, cells))
        elif separator == "," and all(map(_is_plain, cells)):
            columns[name] = Column(map(float, cells))
        elif all(map(_is_word, cells)) and _SPECIAL_WORDS.isdisjoint(map(str.lower, cells)):
            columns[name] = cells
        elif notations := [notation for notation in (_POINT, _COMMA) if all(map(notation.fits, _filled(cells)))]:
            fitting[name] = notations
        else:
            columns[name] = _read_words(table, name)
    proven = {name: notations[0] for name, notations in fitting.items() if len(notations) == 1}
    for name, notations in fitting.items():
        cells = table.columns[name]
        if next(_filled(cells), None) is None:
            columns[name] = _read_words(table, name)
            continue
        if notations == [_COMMA] and separator == ",":
            warn(
                f"{_cell(table, name, lambda cell: ',' in cell)} is read as a number with a decimal comma. If it "
                "is a list, pass the table as a frame, whose types are kept."
            )
        notation = notations[0] if len(notations) == 1 else _choose(table, name, proven, separator)
        columns[name] = restored_ints(notation.read(cells))
    return table._replace(columns={name: columns[name] for name in table.columns})


def restored_ints(column: Column) -> Column:
    """pandas turns a column of ints into floats as soon as one is missing."""
    if None in column and all(value is None or _is_whole_float(value) for value in column):
        return Column(None if value is None else int(value) for value in column)
    return column


def _is_whole_float(value: Any) -> bool:
    return type(value) is float and value.is_integer() and abs(value) <= 2**53


def _narrowed(cells: Sequence[str]) -> Sequence[str]:
    """Numbers that were typed in full-width characters. Other text stays, since it may name a file."""
    if all(map(str.isascii, cells)) or not all(_is_number(cell.translate(_FULL_WIDTH)) for cell in _filled(cells)):
        return cells
    return Column(cell.translate(_FULL_WIDTH) for cell in cells)


def _filled(cells: Sequence[str]) -> Iterator[str]:
    return (cell for cell in cells if cell not in _NO_NUMBER)


def _converted(cells: Sequence[str], convert: Callable[[str], Any]) -> Column:
    return Column(None if cell in _NO_NUMBER else convert(cell) for cell in cells)


def _choose(table: Table, name: str, proven: dict[str, _Notation], separator: str) -> _Notation:
    """For a column in which every mark, as in 1,234, could be a decimal mark or stand between thousands.

    `proven` has the columns that fit only one notation.
    """
    marks = {mark and mark[0] for mark in map(_has_mark, _filled(table.columns[name]))}
    used, known = marks - {None}, set(proven.values())
    if not used or (used == {"."} and _COMMA not in known and (known or separator != ";")):
        return _POINT
    if used == {","} and known == {_COMMA}:
        return _COMMA
    for other, notation in proven.items():
        if (known, used) == ({notation}, {notation.thousands}) and any(
            notation.thousands in cell for cell in _filled(table.columns[other])
        ):
            return notation
    cell = _cell(table, name, lambda cell: cell not in _NO_NUMBER and _has_mark(cell))
    remedy = "without thousands separators, or read it with pandas or polars and pass the frame."
    # Semicolons come from countries that write 1.020 for 1020, but three decimals in every cell are a fixed format.
    if marks == {"."} and not known:
        warn(f"{cell} is read with a decimal point. If the point stands between thousands, save the table {remedy}")
        return _POINT
    raise ReadError(
        f"{cell} is ambiguous: the mark may be a decimal mark or stand between thousands. Save the table with commas "
        f"between cells, decimal points and {remedy}"
    )


def _read_words(table: Table, name: str) -> Column:
    cells = table.columns[name]
    if next(_filled(cells), None) and all(cell.lower() in _TRUTH for cell in _filled(cells)):
        return _converted(cells, lambda cell: _TRUTH[cell.lower()])
    if any(map(_is_number, cells)):
        _warn_of_stray_text(table, name)
    return Column(None if cell in _EMPTY else cell for cell in cells)


def _is_number(cell: str) -> bool:
    return cell.isdigit() or bool(_POINT.fits(cell) or _COMMA.fits(cell))


def _warn_of_stray_text(table: Table, name: str) -> None:
    cells = table.columns[name]
    if all(map(str.isdigit, _filled(cells))):
        return
    numbers = bytes(map(_is_number, _filled(cells)))
    if all(numbers):
        stray = _cell(table, name, lambda cell: cell not in _NO_NUMBER and not _POINT.fits(cell))
        warn(f"{stray} is not written like the other numbers, so the whole column is read as text. Write them alike.")
    elif sum(numbers) > len(numbers) / 2:
        stray = _cell(table, name, lambda cell: cell not in _NO_NUMBER and not _is_number(cell))
        warn(f"{stray} is not a number, so the whole column is read as text. If it should be one, correct it.")


def _cell(table: Table, name: str, test: Callable[[str], Any]) -> str:
    row, cell = next((row, cell) for row, cell in enumerate(table.columns[name]) if test(cell))
    return f"{table.name}, {table.place(row)}, column {name!r}: {cell!r}"
