"""CSV and its kin, in any usual encoding and with any usual separator."""

import codecs
import io
import itertools
import operator
import re
import unicodedata
from collections.abc import Collection, Iterator

from voxfeed.datasets.records import arrow
from voxfeed.datasets.records.columns import blocks_of
from voxfeed.datasets.records.tables.rows import ROWS_AT_ONCE, Row, find_header, text_table
from voxfeed.datasets.records.tables.table import Table, Wanted
from voxfeed.datasets.records.tables.values import typed
from voxfeed.errors import ReadError
from voxfeed.util import compat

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
_csv = compat.new_csv_parser()
_csv.field_size_limit(2**31 - 1)


def read_delimited(name: str, data: bytes, wanted: Wanted, text: Collection[str]) -> Table:
    """`data` is UTF-8."""
    data = _KEPT_ZEROS.sub(b"", data)
    if hint := _HINT.match(data):
        separators, data = [hint[1].decode()], data[hint.end() :]
    else:
        separators = [separator for separator in ",;\t|" if separator.encode() in data] or [","]
    found = find_header((_rows(name, data, separator, trial=True) for separator in separators), wanted)
    if found is None:
        return Table(name, {}, ())
    separator = separators[found[0]]

    def at_once(line: int, width: int) -> list[str] | None:
        if data.count(b"\n") < arrow.LONG or (b"\r" in data and data.count(b"\r") != data.count(b"\r\n")):
            return None
        return arrow.split(data.split(b"\n", line - 1)[-1], separator, width)

    return typed(text_table(name, _rows(name, data, separator), found[1], "line", at_once), text, separator)


def as_utf8(name: str, data: bytes) -> bytes:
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
    line = data.count(b"\n", 0, data.find(0)) + 1
    cause = "" if encodings else f": line {line} holds a NUL character"
    raise ReadError(
        f"{name}: this is not a table, or it is damaged{cause}. Save it as CSV, TSV, JSON, Parquet or xlsx."
    )


def _rows(name: str, data: bytes, separator: str, trial: bool = False) -> Iterator[Row]:
    """On trial the separator may be the wrong one, so a fault only ends the rows."""
    # The parser lets an unclosed quote swallow the rest of the file; the end mark shows when it has.
    lines = itertools.chain(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), [_END])
    reader = _csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # A quoted cell can span lines, so the reader is asked before each row. No Python runs for a row here.
    numbers = map(operator.add, map(operator.attrgetter("line_num"), itertools.repeat(reader)), itertools.repeat(1))

    def blocks() -> Iterator[list[Row]]:
        for block in blocks_of(zip(numbers, reader, strict=False), ROWS_AT_ONCE):
            line, cells = block[-1]
            is_last = bool(cells) and cells[-1].endswith(_END)
            yield block[:-1] if is_last else block
            if is_last and cells != [_END] and not trial:
                raise ReadError(f"{name}, line {line}: a double quote is never closed. Close or remove it.")

    return itertools.chain.from_iterable(blocks())
