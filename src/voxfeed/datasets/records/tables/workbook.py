"""Excel workbooks: the first sheet that has the wanted columns."""

import contextlib
import datetime
import io
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from voxfeed.datasets.records.tables.rows import Row, find_header, text_table
from voxfeed.datasets.records.tables.table import Table, Wanted
from voxfeed.datasets.records.tables.values import typed
from voxfeed.errors import ReadError, VoxfeedError


def read_workbook(name: str, data: bytes, wanted: Wanted, text: Collection[str]) -> Table:
    try:
        import openpyxl
    except ImportError as error:
        raise ReadError(f"{name}: reading xlsx needs openpyxl. Run: pip install 'voxfeed[formats]'") from error
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # It reports the styles that it does not know.
            with contextlib.closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
                sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
                found = find_header(map(_rows, sheets), wanted)
                if found is None:
                    return Table(name, {}, ())
                sheet = sheets[found[0]]
                table = text_table(f"{name}, sheet {sheet.title!r}", _rows(sheet), found[1], "row")
    except VoxfeedError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, in XML parsing or in openpyxl, each its own way.
        raise ReadError(f"{name}: cannot be read as a workbook ({error!r}). Save it again as xlsx or CSV.") from error
    return typed(table, text)


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs declare a smaller sheet than they write.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, list(map(cell_text, values))


def cell_text(value: Any) -> str:
    """A value as a CSV file would hold it, so that one set of rules types both."""
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())
