"""Reads any table. Content decides the format, not the suffix."""

import os
from typing import Any

from voxfeed.datasets.records.tables.delimited import read_delimited
from voxfeed.datasets.records.tables.frames import read_frame, read_parquet
from voxfeed.datasets.records.tables.table import Table, Wanted
from voxfeed.datasets.records.tables.workbook import read_workbook
from voxfeed.datasets.wording import printable
from voxfeed.errors import ReadError
from voxfeed.io.files import File, naming_os_errors
from voxfeed.io.paths import is_url

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as xlsx or CSV, without a password.",
    b"\x1f\x8b": "is compressed. Unpack it, or read it with pandas or polars and pass the frame.",
}


def read_table(source: Any, wanted: Wanted) -> Table:
    if not isinstance(source, str | os.PathLike):
        return read_frame(source)
    name, data = _contents(os.path.expanduser(source))
    if data.startswith(b"PAR1") and b"\0" in data:
        return read_parquet(name, data)
    if data.startswith(b"PK\3\4"):
        return read_workbook(name, data, wanted)
    for mark, reason in _REFUSED.items():
        if data.startswith(mark):
            raise ReadError(f"{name}: this {reason}")
    return read_delimited(name, data, wanted)


def _contents(path: str) -> tuple[str, bytes]:
    """The file's name for messages, and its bytes."""
    if is_url(path):
        file = File.at(path)
        return file.path, file.read(0, file.size)
    name = path if path.isprintable() else printable(path)
    with naming_os_errors(name), open(path, "rb", buffering=0) as stream:
        return name, stream.read()
