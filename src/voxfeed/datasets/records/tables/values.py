"""Gives columns of text their types, whichever way their numbers are written."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from voxfeed.datasets.records import arrow
from voxfeed.datasets.records.columns import BLOCK, END, Column
from voxfeed.datasets.records.tables.table import Table, find_name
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
_AS_ONES = bytes.maketrans(b"23456789", b"11111111")
_BYTES_AT_ONCE = 1 << 16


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

    def read(self, cells: Column, forms: set[str]) -> Column:
        kind = float if any(map(self.is_fraction, forms - _NO_NUMBER)) else int
        empty = None if forms.isdisjoint(_NO_NUMBER) else _among(cells, _NO_NUMBER)
        return _numbers(Column(cells.text.translate(self.to_python)), kind, empty)


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")
_is_whole = re.compile(r"-?(?:0|[1-9][0-9]{0,17})").fullmatch
_is_plain = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?").fullmatch
_is_word = re.compile(r"[A-Za-z/]").match
_SPECIAL_WORDS = frozenset([*map(str.lower, _NO_NUMBER), *_TRUTH, "inf", "infinity"])
_has_mark = re.compile("[.,]").search
_is_list = re.compile(r"-?[0-9]+(?: +[0-9]+)*").fullmatch
_could_be_list = re.compile(r"-?[0-9]+(?: [1-9][0-9]*)*").fullmatch


def typed(table: Table, text: Collection[str], separator: str = "") -> Table:
    """The same table, with each column of texts as ints, floats, bools or texts. Those named in `text` stay texts."""
    kept = {find_name(name, table.columns) for name in text}
    table = table._replace(columns=dict(table.columns))
    columns: dict[str, Column] = {}
    fitting: dict[str, list[_Notation]] = {}
    filled: dict[str, set[str]] = {}
    all_forms: dict[str, set[str]] = {}
    for name, cells in table.columns.items():
        if name in kept:
            columns[name] = _emptied(cells, {""})
            continue
        forms = _forms(cells)
        if _is_full_width(forms):
            cells = table.columns[name] = Column(cells.text.translate(_FULL_WIDTH))
            forms = _forms(cells)
        if all(map(_is_whole, forms)):
            columns[name] = _numbers(cells, int)
        elif separator == "," and all(map(_is_plain, forms)):
            columns[name] = _numbers(cells, float)
        elif all(map(_is_word, forms)) and _SPECIAL_WORDS.isdisjoint(map(str.lower, forms)):
            columns[name] = cells
        elif (some := forms - _NO_NUMBER) and (
            fits := [each for each in (_POINT, _COMMA) if all(map(each.fits, some))]
        ):
            fitting[name], filled[name], all_forms[name] = fits, some, forms
        else:
            columns[name] = _read_words(table, name, forms)
    proven = {name: notations[0] for name, notations in fitting.items() if len(notations) == 1}
    for name, notations in fitting.items():
        if notations == [_COMMA] and separator == ",":
            warn(
                f"{_cell(table, name, lambda cell: ',' in cell)} is read as a number with a decimal comma. If it "
                f"is a list, pass text={name!r}."
            )
        if all(map(_could_be_list, filled[name])) and any(" " in form for form in filled[name]):
            warn(
                f"{_cell(table, name, lambda cell: ' ' in cell)} is read as one number, with spaces between its "
                f"thousands. If it is a list, such as run lengths, pass text={name!r}; if not, remove the spaces."
            )
        notation = notations[0] if len(notations) == 1 else _choose(table, name, filled, proven, separator)
        columns[name] = restored_ints(notation.read(table.columns[name], all_forms[name]))
    return table._replace(columns={name: columns[name] for name in table.columns})


def _forms(cells: Column) -> set[str]:
    """The distinct cells, with 1 for every digit but 0. No rule tells those apart, and numbers have few forms."""
    data, start = cells.text.encode().translate(_AS_ONES), 0
    forms: set[str] = set()
    while start < len(data):
        stop = data.index(0, min(start + _BYTES_AT_ONCE, len(data) - 1))
        forms.update(data[start:stop].decode().split(END))
        start = stop + 1
    return forms


def _among(cells: Column, texts: Collection[str]) -> np.ndarray:
    return np.fromiter(map(texts.__contains__, cells), bool, len(cells))


def _numbers(cells: Column, kind: type, empty: np.ndarray | None = None) -> Column:
    filled = cells if empty is None or not empty.any() else cells.take(np.flatnonzero(~empty))
    if len(filled) < arrow.LONG or (values := arrow.numbers(filled.text, kind)) is None:
        values = np.fromiter(map(kind, filled), kind, len(filled))
    if empty is None:
        return Column(values)
    numbers: np.ndarray = np.zeros(len(cells), kind)
    numbers[~empty] = values
    return Column(numbers, empty)


def _emptied(cells: Column, nothing: Collection[str]) -> Column:
    return Column(cells.text, _among(cells, nothing))


def restored_ints(column: Column) -> Column:
    """pandas turns a column of ints into floats as soon as one is missing."""
    if column.kind is float and column.empty.any():
        values = column.array
        if (np.abs(values) <= 2**53).all() and (values == np.floor(values)).all():
            return Column(values.astype(np.int64), column.empty)
    return column


def _is_full_width(forms: set[str]) -> bool:
    """Numbers that were typed in full-width characters. Other text stays, since it may name a file."""
    return not all(map(str.isascii, forms)) and all(
        _is_number(form.translate(_FULL_WIDTH)) for form in forms - _NO_NUMBER
    )


def _choose(
    table: Table, name: str, filled: dict[str, set[str]], proven: dict[str, _Notation], separator: str
) -> _Notation:
    """For a column in which every mark, as in 1,234, could be a decimal mark or stand between thousands.

    `filled` has the forms of each column of numbers, and `proven` the columns that fit only one notation.
    """
    marks = {mark and mark[0] for mark in map(_has_mark, filled[name])}
    used, known = marks - {None}, set(proven.values())
    if not used or (used == {"."} and _COMMA not in known and (known or separator != ";")):
        return _POINT
    if used == {","} and known == {_COMMA}:
        return _COMMA
    for other, notation in proven.items():
        if (known, used) == ({notation}, {notation.thousands}) and any(
            notation.thousands in cell for cell in filled[other]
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


def _read_words(table: Table, name: str, forms: set[str]) -> Column:
    cells, filled = table.columns[name], forms - _NO_NUMBER
    if filled and all(form.lower() in _TRUTH for form in filled):
        return Column(_among(cells, {form for form in filled if _TRUTH[form.lower()]}), _among(cells, _NO_NUMBER))
    if any(map(_is_number, filled)) and not all(map(str.isdigit, filled)) and not _are_lists(filled):
        _warn_of_stray_text(table, name)
    return cells if forms.isdisjoint(_EMPTY) else _emptied(cells, _EMPTY)


def _are_lists(forms: set[str]) -> bool:
    """Such as run lengths, of which a few may look like one number."""
    return all(map(_is_list, forms)) and any(" " in form and not _is_number(form) for form in forms)


def _is_number(cell: str) -> bool:
    return cell.isdigit() or bool(_POINT.fits(cell) or _COMMA.fits(cell))


def _warn_of_stray_text(table: Table, name: str) -> None:
    filled = (cell for cell in table.columns[name] if cell not in _NO_NUMBER)
    numbers = bytes(map(functools.lru_cache(BLOCK)(_is_number), filled))
    if all(numbers):
        stray = _cell(table, name, lambda cell: cell not in _NO_NUMBER and not _POINT.fits(cell))
        warn(f"{stray} is not written like the other numbers, so the whole column is read as text. Write them alike.")
    elif sum(numbers) > len(numbers) / 2:
        stray = _cell(table, name, lambda cell: cell not in _NO_NUMBER and not _is_number(cell))
        warn(f"{stray} is not a number, so the whole column is read as text. If it should be one, correct it.")


def _cell(table: Table, name: str, test: Callable[[str], Any]) -> str:
    row, cell = next((row, cell) for row, cell in enumerate(table.columns[name]) if test(cell))
    return f"{table.name}, {table.place(row)}, column {name!r}: {cell!r}"
