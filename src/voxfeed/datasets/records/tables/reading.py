"""Reads any table. Content decides the format, not the suffix."""

import os
from collections.abc import Collection
from typing import Any

from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.records.tables.delimited import as_utf8, read_delimited
from voxfeed.datasets.records.tables.frames import of_one_type, read_frame, read_parquet
from voxfeed.datasets.records.tables.json_files import is_json, read_json
from voxfeed.datasets.records.tables.table import Table, Wanted, find_name, loose_name
from voxfeed.datasets.records.tables.workbook import read_workbook
from voxfeed.datasets.wording import printable
from voxfeed.errors import ReadError, UsageError
from voxfeed.io.files import File, naming_os_errors
from voxfeed.io.paths import is_url

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as xlsx or CSV, without a password.",
    b"\x1f\x8b": "is compressed. Unpack it, or read it with pandas or polars and pass the frame.",
}


def read_table(source: Any, wanted: Wanted, rows: str | None = None, text: Collection[str] = ()) -> Table:
    """`rows` names the list inside a JSON file. The columns named in `text` are not taken for numbers."""
    table = _read(source, wanted, rows, text)
    for name in text if table.columns else ():
        if (title := find_name(name, table.columns)) is None:
            raise UsageError(f"text=: {table.no_column(name)}")
        if (cells := table.columns[title]).kind is not str:
            table.columns[title] = Column.of(None if cell is None else str(cell) for cell in cells)
    for title in [title for title, cells in table.columns.items() if cells.kind is object]:
        table.columns[title] = of_one_type(table, title, is_key=loose_name(title) in wanted.names)
    return table


def _read(source: Any, wanted: Wanted, rows: str | None, text: Collection[str]) -> Table:
    if not isinstance(source, str | os.PathLike):
        _refuse_rows("the table", rows)
        return read_frame(source)
    name, data = _contents(os.path.expanduser(source))
    if data.startswith(b"PAR1") and b"\0" in data:
        _refuse_rows(name, rows)
        return read_parquet(name, data)
    if data.startswith(b"PK\3\4"):
        _refuse_rows(name, rows)
        return read_workbook(name, data, wanted, text)
    for mark, reason in _REFUSED.items():
        if data.startswith(mark):
            raise ReadError(f"{name}: this {reason}")
    data = as_utf8(name, data)
    if is_json(data):
        return read_json(name, data, wanted, rows)
    _refuse_rows(name, rows)
    return read_delimited(name, data, wanted, text)


def _refuse_rows(name: str, rows: str | None) -> None:
    if rows is not None:
        raise UsageError(f"rows={rows!r} names a list inside a JSON file, which {name} is not. Leave rows= out.")


def _contents(path: str) -> tuple[str, bytes]:
    """The file's name for messages, and its bytes."""
    if is_url(path):
        file = File.at(path)
        return file.path, file.read(0, file.size)
    name = path if path.isprintable() else printable(path)
    with naming_os_errors(name), open(path, "rb", buffering=0) as stream:
        return name, stream.read()
