"""CSV and its kin, in any usual encoding and with any usual separator."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator

from voxfeed.datasets.records.tables.rows import Row, find_header, text_table
from voxfeed.datasets.records.tables.table import Table, Wanted
from voxfeed.datasets.records.tables.values import typed
from voxfeed.errors import ReadError

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HINT = re.compile(rb'"?sep=([^"\r\n])"?[,;\t ]*(?=[\r\n]|$)', re.IGNORECASE)
_KEPT_ZEROS = re.compile(rb'=(?<![^,;\t|\r\n]=)(?="[0-9]+")')  # Exports write ="007" so that Excel keeps the zeros.
_END = "\0"


def read_delimited(name: str, data: bytes, wanted: Wanted) -> Table:
    data = _KEPT_ZEROS.sub(b"", _as_utf8(name, data))
    if hint := _HINT.match(data):
        separators, data = [hint[1].decode()], data[hint.end() :]
    else:
        separators = [separator for separator in ",;\t|" if separator.encode() in data] or [","]
    found = find_header((_rows(name, data, separator, trial=True) for separator in separators), wanted)
    if found is None:
        return Table(name, {}, ())
    separator = separators[found[0]]
    return typed(text_table(name, _rows(name, data, separator), found[1], "line"), separator)


def _as_utf8(name: str, data: bytes) -> bytes:
    encodings = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)][:1]
    if not encodings and 0 in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252", "latin-1"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", text).encode().rstrip(b"\x1a")
    raise ReadError(f"{name}: this is not a table, or it is damaged. Save it as CSV, TSV, Parquet or xlsx.")


def _rows(name: str, data: bytes, separator: str, trial: bool = False) -> Iterator[Row]:
    """On trial the separator may be the wrong one, so a fault only ends the rows."""
    # The csv module lets an unclosed quote swallow the rest of the file; the end mark shows when it has.
    lines = itertools.chain(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), [_END])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(_END):
                if cells == [_END]:
                    return
                break
            yield line, list(map(str.strip, cells))
            line = reader.line_num + 1
    except csv.Error:
        pass
    if not trial:
        raise ReadError(
            f"{name}, line {line}: a double quote is never closed, or a cell is longer than "
            f"{csv.field_size_limit():,} characters. Close or remove the quote, or save the table as Parquet."
        )
