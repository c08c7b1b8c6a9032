"""Any bytes give a table or a ReadError that names the file, and a written table is read back."""

import csv
import io
import random

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from tests.fuzz.effort import for_all, seeds, untimed_in_a_soak
from tests.fuzz.mutations import mutated
from voxfeed.datasets.records.tables.boxes import is_box_file
from voxfeed.datasets.records.tables.coordinates import BOX_HEADER, BoxTable
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import Wanted
from voxfeed.errors import ReadError

pytestmark = [*untimed_in_a_soak, pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")]

COLUMNS = {"x1": [1, 2], "y1": [3.5, 4], "x2": [5, 6], "y2": [7, 8], "label": ["car", None]}
CELLS = [
    *("", " ", "0", "007", "-1", "+1", "1.5", "1,5", "1.234", "1,234", "1 234", "1.234,5", "1,234.5", "1.", ".", ",5"),
    *("1e5", "1e", "1.0e+999", "inf", "-Infinity", "nan", "NA", "-", "true", "total", "mm", "#", "a", '"', '""', "\r"),
    *("²", "٣", "1٣", "\N{MINUS SIGN}1", "9" * 19, "9" * 400, "1" + " 000" * 7, "1" + " 000" * 1500, "\x1a", "\ufeff"),
]
STARTS = ["", "x1,y1,x2,y2,label\n", "x1,y1,x2,y2\n1,2,3,4\n", "a\n", "a,b\n", ",\n", "sep=,\n", "sep= \n", "sep=a\n"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]


def assert_read_or_refused(path, data):
    path.write_bytes(data)
    is_box_file(str(path))
    try:
        table = read_table(path, BOX_HEADER)
        for column in table.columns.values():
            assert len(column) == len(table.lines)
            assert len(set(map(type, column)) - {type(None)}) <= 1
        boxes = BoxTable(table)
        boxes.annotations(boxes.filled_rows())
    except ReadError as error:
        assert str(path) in str(error)


def test_any_text(tmp_path):
    def check(start, rows, separator, encoding):
        text = start.replace(",", separator) + "\n".join(map(separator.join, rows))
        assert_read_or_refused(tmp_path / "a.csv", text.encode(encoding, "replace"))

    cell = st.sampled_from(CELLS)
    row = st.lists(cell, max_size=5) | cell.map(lambda last: ["1", "2", "3", "4", last])
    starts, encodings = st.sampled_from(STARTS), st.sampled_from(ENCODINGS)
    for_all(check, starts, st.lists(row, max_size=4), st.sampled_from(",;\t|"), encodings, examples=300, share=0.04)


def test_a_written_table_is_read_back(tmp_path):
    def check(rows, separator, encoding, ending):
        text = io.StringIO()
        csv.writer(text, delimiter=separator, lineterminator=ending).writerows([("id", "size", "note"), *rows])
        (tmp_path / "a.csv").write_bytes(text.getvalue().encode(encoding))
        table = read_table(tmp_path / "a.csv", Wanted.all_of(["id"]))
        assert list(zip(*table.columns.values(), strict=True)) == rows

    notes = st.text('ab é,;|\t"#1', max_size=6).map("<{}>".format)
    row = st.tuples(st.integers(-(10**17), 10**17), st.floats(allow_nan=False), notes)
    rows, endings = st.lists(row, min_size=1, max_size=4), st.sampled_from(["\n", "\r\n", "\r"])
    for_all(check, rows, st.sampled_from(",;\t|"), st.sampled_from(ENCODINGS), endings, examples=100)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_mutated_tables(tmp_path, suffix):
    path, rows = tmp_path / f"a.{suffix}", [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(COLUMNS), path)
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        path.write_text("".join(";".join(map(str, row)) + "\n" for row in rows))
    sound = path.read_bytes()
    for seed in seeds(60, share=0.02):
        data, how = mutated(sound, random.Random(seed))
        try:
            assert_read_or_refused(path, data)
        except Exception as error:
            error.add_note(f"seed {seed}: {how}")
            raise


def test_thousands_of_digits_stay_text(tmp_path):
    (tmp_path / "a.csv").write_text("a\n" + (cell := "1" + " 000" * 1500))
    assert list(read_table(tmp_path / "a.csv", Wanted.all_of(["a"])).columns["a"]) == [cell]


@pytest.mark.parametrize("text", [b"car", b"label"])
def test_parquet_with_text_that_is_not_unicode(tmp_path, text):
    pyarrow.parquet.write_table(pyarrow.table(COLUMNS), path := tmp_path / "a.parquet", store_schema=False)
    path.write_bytes(path.read_bytes().replace(text, b"\x80" * len(text)))
    is_box_file(str(path))
    with pytest.raises(ReadError, match=r"a\.parquet: cannot be read as Parquet"):
        read_table(path, BOX_HEADER)
