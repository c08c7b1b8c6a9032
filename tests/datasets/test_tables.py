import csv
import datetime
import io
import json
import random
import subprocess
import sys
import warnings

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf
from tests.datasets.folders import samples, values, write_text
from voxfeed.datasets.records import arrow
from voxfeed.datasets.records.columns import BLOCK, Column, natural_ranks
from voxfeed.io.listing import natural_key

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")

COLUMNS = {"id": [7, 12], "grade": [2, 0], "weight": [71.5, 1080.25], "site": ["Köln", "Genève"]}
CLEAN = "id,grade,weight,site\n00007,2,71.5,Köln\n00012,0,1080.25,Genève\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1080", "1.080"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1080", "1\N{NO-BREAK SPACE}080"),
    "thousands commas": CLEAN.replace("1080.25", '"1,080.25"'),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "title": "Knee study, wave 2\n\n" + SEMICOLONS,
    "padded title": "Knee study;;;\n;;;\n" + SEMICOLONS,
    "title that is a column's name": "ID\n" + CLEAN,
    "comments": "# exported today\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas index": pd.DataFrame(COLUMNS).to_csv(),
    "two files in one": CLEAN.replace("00012", "id,grade,weight,site\n00012"),
    "lost zeros": CLEAN.replace("0000", "").replace("000", ""),
    "ids as floats": CLEAN.replace("00007", "7.0").replace("00012", "12.0"),
    "zeros kept for Excel": CLEAN.replace("00007", '="00007"').replace("00012", '="00012"'),
    "full-width numbers": CLEAN.replace("71.5", "\uff17\uff11\uff0e\uff15").replace("00007", "\uff10\uff17"),
    "decomposed accents": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}"),
}
EXPECTED = [
    {"id": "00012", "grade": 0, "weight": 1080.25, "site": "Genève"},
    {"id": "00007", "grade": 2, "weight": 71.5, "site": "Köln"},
]


def joined(table):
    return samples(vf.Dataset([{"id": "00012"}, {"id": "00007"}]).join(table, on="id"))


def typed(records):
    return [{name: (type(value), value) for name, value in record.items()} for record in records]


def column_of(tmp_path, cells, separator=";"):
    rows = "".join(f"{number}{separator}{cell}\n" for number, cell in enumerate(cells))
    table = write_text(tmp_path / "t.csv", f"id{separator}v\n{rows}")
    return values(vf.Dataset([{"id": number} for number in range(len(cells))]).join(table, on="id"), "v")


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert typed(joined(write_text(tmp_path / "t.csv", SAVED[name]))) == typed(EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert joined(write_text(tmp_path / "t.txt", SAVED["sep line"], encoding)) == EXPECTED


def test_full_width_digits_match_on_either_side(tmp_path):
    dataset = vf.Dataset([{"id": "\uff10\uff17"}]).join(write_text(tmp_path / "t.csv", "id,v\n\uff17,1\n"), on="id")
    assert values(dataset, "v") == [1]


def test_a_header_gives_its_own_spelling_and_the_lower_case_one(tmp_path):
    table = write_text(tmp_path / "t.csv", " ID ;GRADE;Body Weight\n7;2;1,5\n12;0;2\n")
    assert joined(table)[1] == {"id": "00007", "GRADE": 2, "grade": 2, "Body Weight": 1.5, "body_weight": 1.5}


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        lambda columns: pd.DataFrame(columns).set_index("id"),
        lambda columns: pd.DataFrame(columns).astype({"site": "category", "grade": "Int64"}),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        lambda columns: {name: np.array(cells) for name, cells in columns.items()},
    ],
)
def test_frames(make):
    assert typed(joined(make(COLUMNS))) == typed(EXPECTED)


def test_parquet_is_known_by_its_content(tmp_path):
    pd.DataFrame(COLUMNS, index=[5, 3]).to_parquet(tmp_path / "t.dat")
    assert typed(joined(tmp_path / "t.dat")) == typed(EXPECTED)


def test_a_workbook_with_notes_first_and_the_table_set_in(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet("Data")
    for row in [["Knees"], [], [None, *COLUMNS, "seen"], [None, 7, "2", 71.5, "Köln ", datetime.date(2024, 1, 31)]]:
        sheet.append(row)
    sheet.append([None, "00012", 0, 1080.25, "Genève", datetime.datetime(2024, 2, 1, 9, 30)])
    book.save(tmp_path / "t.xlsx")
    records = joined(tmp_path / "t.xlsx")
    assert [record.pop("seen") for record in records] == ["2024-02-01 09:30:00", "2024-01-31"]
    assert typed(records) == typed(EXPECTED)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "12"], ["007", "12"]),
        (["1", "2.5"], [1.0, 2.5]),
        (["1.234", "2.5"], [1.234, 2.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["\N{MINUS SIGN}3", "+4"], [-3, 4]),
        (["1e-3", "2E2"], [0.001, 200.0]),
        (["12345678901234567890123", "1"], ["12345678901234567890123", "1"]),
        (["1.2.840.10008", "1.2.840.113619"], ["1.2.840.10008", "1.2.840.113619"]),
        (["TRUE", "false"], [True, False]),
        (["None", "mild"], ["None", "mild"]),
    ],
)
def test_a_column_has_one_type(tmp_path, cells, expected):
    found = column_of(tmp_path, cells)
    assert found == expected
    assert list(map(type, found)) == list(map(type, expected))


@pytest.mark.parametrize("empty", ["", " ", "NA", "NaN", "#N/A", "-", "None"])
def test_an_empty_cell_is_none_and_is_reported(tmp_path, empty):
    with pytest.warns(vf.VoxfeedWarning, match=r"column 'v' is empty for 1 sample \(line 3\)"):
        assert column_of(tmp_path, ["1", empty, "0"]) == [1, None, 0]


def test_a_gap_in_pandas_does_not_turn_classes_into_floats(tmp_path):
    frame = pd.DataFrame({"id": [7, 12], "grade": [2, None]})
    for table, place in ((frame, "row 1"), (write_text(tmp_path / "t.csv", frame.to_csv()), "line 3")):
        with pytest.warns(vf.VoxfeedWarning, match=place):
            records = joined(table)
        assert typed(records) == typed([{"id": "00012", "grade": None}, {"id": "00007", "grade": 2}])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,v\n7,1.020\n12,5\n", [5, 1.02]),
        ("id;v;w\n7;1.020;0.5\n12;5;1\n", [5, 1.02]),
        ("id;v;w\n7;1.020;1.500,5\n12;5;1\n", [5, 1020]),
        ('id,v,w\n7,"1,020","1,500.5"\n12,5,1\n', [5, 1020]),
    ],
)
def test_the_rest_of_the_table_settles_what_a_mark_means(tmp_path, text, expected):
    assert [record["v"] for record in joined(write_text(tmp_path / "t.csv", text))] == expected


def test_three_decimals_between_semicolons_are_reported(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match=r"line 2, column 'v': '1.020' is read with a decimal point"):
        assert column_of(tmp_path, ["1.020", "2.500"]) == [1.02, 2.5]


def test_a_stray_word_among_numbers_is_reported(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match=r"line 3, column 'v': '2\?' is not a number"):
        assert column_of(tmp_path, ["1", "2?", "3"]) == ["1", "2?", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Total,2,1151.75,\n", "line 4: the row 'Total'"),
        (CLEAN.replace("site\n", "site\n,-,[kg],\n"), "line 2: .* row of units"),
        (CLEAN.replace("71.5", '"71,5"').replace("1080.25", '"1080,25"'), "decimal comma"),
    ],
)
def test_what_is_worked_around_is_reported(tmp_path, text, message):
    with pytest.warns(vf.VoxfeedWarning, match=message):
        assert typed(joined(write_text(tmp_path / "t.csv", text))) == typed(EXPECTED)


def test_total_can_be_a_label(tmp_path):
    table = write_text(tmp_path / "t.csv", "implant,id\npartial,7\ntotal,12\n")
    assert [record["implant"] for record in joined(table)] == ["total", "partial"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id;v\n7;1\n12;1,234\n", r"line 3, column 'v': '1,234' is ambiguous.*decimal points"),
        (b"id;v;w\n7;1.234;0,5\n12;5;1\n", r"line 2, column 'v': '1.234' is ambiguous"),
        (b"id;v\n7;5\n12;1.020\n", r"line 3, column 'v': '1.020' is ambiguous"),
        (b"id v\n7 1\n", "no column 'id'.*separated by commas"),
        (b"id,v\n7,1\n12,1,5\n", r"line 3: '5' stands beyond"),
        (b'id,v\n7,"a\n12,b\n', "line 2: a double quote is never closed"),
        (b"id,v,V\n7,1,2\n12,1,2\n", "same name: 'v', 'V'"),
        (b"subject,v\n7,1\n", "no column 'id'. The columns are: 'subject', 'v'"),
        (b"", "is empty, so it has no column 'id'"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a table"),
        (b"id,v\n7,a\0\n12,b\n", "line 2 holds a NUL"),
        (b"\xd0\xcf\x11\xe0\0\0", "xlsx or CSV"),
        (b"PK\3\4 cut short", "workbook"),
        (b"PAR1\0 cut short", "Parquet"),
    ],
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(vf.VoxfeedError, match=rf"t\.csv.*{message}"):
        joined(tmp_path / "t.csv")


def test_what_is_no_table_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        joined(tmp_path / "absent.csv")
    with pytest.raises(vf.VoxfeedError, match="not a table"):
        joined(7)
    with pytest.raises(vf.VoxfeedError, match="differ in length"):
        joined({"id": [7, 12], "v": [1]})


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frame_given_as_items_is_sent_to_from_table(frame):
    with pytest.raises(vf.VoxfeedError, match="from_table"):
        vf.Dataset(frame(COLUMNS))


@given(
    st.lists(st.tuples(st.integers(-(10**15), 10**15), st.floats(allow_nan=False), st.text('ab,;"\t|\né')), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path, rows, separator):
    rows = [(number, whole, real, f"x{text}x") for number, (whole, real, text) in enumerate(rows)]
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([("id", "whole", "real", "text"), *rows])
    dataset = vf.Dataset([{"id": row[0]} for row in rows]).join(write_text(tmp_path / "t.csv", stream.getvalue()), "id")
    assert [tuple(sample.values()) for sample in samples(dataset)] == rows


@given(st.one_of(*(st.lists(st.none() | kind, min_size=1) for kind in (st.integers(), st.text(), st.booleans()))))
def test_a_packed_column_equals_the_list(cells):
    cells = cells * (BLOCK // len(cells) + 2)
    column = Column.of(cells)
    assert list(column) == cells
    chosen = np.random.default_rng(0).integers(len(cells), size=BLOCK + 5)
    assert list(column.take(chosen)) == [cells[index] for index in chosen]
    for index in (0, 1, BLOCK - 1, BLOCK, -1, -BLOCK, -len(cells)):
        assert (type(column[index]), column[index]) == (type(cells[index]), cells[index])
    for index in (len(cells), -len(cells) - 1, 5 * len(cells)):
        with pytest.raises(IndexError):
            column[index]


@given(st.lists(st.text("aB0129_.-", max_size=6), min_size=1))
def test_samples_sort_as_slices_do(names):
    in_order = [natural_key(names[index])[0] for index in np.argsort(natural_ranks(names))]
    assert in_order == sorted(in_order)


@pytest.mark.parametrize("late", ["text", 1.5, 7, True, 2**70, "with\0nul"])
@pytest.mark.parametrize("early", [None, "é", 3])
def test_a_packed_column_may_change_its_type_on_the_way(early, late):
    cells = [early] * BLOCK + [late, None]
    assert [(type(cell), cell) for cell in Column.of(cells)] == [(type(cell), cell) for cell in cells]


def test_a_cell_may_be_of_any_length(tmp_path):
    cells, limit = ["4 2", "17 3 " * 40_000 + "9 1"], csv.field_size_limit()
    assert column_of(tmp_path, cells, ",") == column_of(tmp_path, [f'"{cell}"' for cell in cells]) == cells
    assert csv.field_size_limit() == limit < len(cells[1])


def test_run_lengths_that_look_like_thousands_are_reported_and_can_stay_text(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match=r"line 3, column 'v': '3 120' is read as one number.*text='v'"):
        assert column_of(tmp_path, ["-1", "3 120", "5 200 640 110"]) == [-1, 3120, 5200640110]
    dataset = vf.Dataset([{"id": 0}, {"id": 1}])
    assert values(dataset.join(tmp_path / "t.csv", on="id", text="V"), "v") == ["-1", "3 120"]
    assert values(dataset.join({"id": [0, 1], "v": [5, 6]}, on="id", text=["v"]), "v") == ["5", "6"]
    with pytest.warns(match="text='v'"), pytest.raises(vf.VoxfeedError, match=r"text=: .*t\.csv has no column 'w'"):
        dataset.join(tmp_path / "t.csv", on="id", text="w")


def test_spaces_that_can_mean_only_one_thing_are_not_reported(tmp_path):
    assert column_of(tmp_path, ["1 500", "12 000"]) == [1500, 12000]
    assert column_of(tmp_path, ["1 500", "2,5"]) == [1500, 2.5]
    assert column_of(tmp_path, ["1 500", "2 300", "40 7"]) == ["1 500", "2 300", "40 7"]


ROWS = pd.DataFrame(COLUMNS).to_dict("records")
JSON = {
    "a list": json.dumps(ROWS, indent=2),
    "lines": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "columns": json.dumps(COLUMNS),
    "pandas": pd.DataFrame(COLUMNS).to_json(),
    "inside an object": json.dumps({"id": 1, "authors": [{"name": "a"}], "test": ["x"], "training": ROWS}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", JSON)
def test_json(tmp_path, name, encoding):
    assert typed(joined(write_text(tmp_path / "t.json", JSON[name], encoding))) == typed(EXPECTED)


def test_the_lists_of_a_decathlon_file(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full((2, 2), number))
    lists = {"training": [{"image": "./0.npy"}], "validation": [{"image": "./1.npy"}], "test": ["./2.npy"]}
    path = write_text(tmp_path / "dataset.json", json.dumps({"labels": {"0": "background"}} | lists))
    for number, rows in enumerate(lists):
        assert vf.from_table(path, {"image": "{image}"}, root=tmp_path, rows=rows).sample(0)["image"].max() == number
    for rows, message in {None: "several lists.*rows='training'", "trainig": "Did you mean 'training'"}.items():
        with pytest.raises(vf.VoxfeedError, match=rf"dataset\.json.*{message}"):
            vf.from_table(path, {"image": "{image}"}, root=tmp_path, rows=rows)


@pytest.mark.parametrize(
    ("text", "rows", "message"),
    [
        ('{"id": 7}\n{"id": 12,}', None, "not valid JSON.*line 2"),
        ('{"id": 7}\n\n[12]', None, "line 3: is no object"),
        ('{"id": 7, "v": 1}', None, "no row for 1 sample: id='00012'"),
        ("[" * 100_000, None, "not valid JSON"),
        ('[{"id": 7}]', "training", "a list of rows itself"),
        ("id,v\n7,1\n", "training", "Leave rows= out"),
    ],
    ids=range(6),
)
def test_bad_json_is_refused_with_its_name_and_the_cause(tmp_path, text, rows, message):
    with pytest.raises(vf.VoxfeedError, match=rf"t\.json.*{message}"):
        vf.Dataset([{"id": "00012"}]).join(write_text(tmp_path / "t.json", text), on="id", rows=rows)


def test_a_long_table_reads_as_a_short_one_does(tmp_path, monkeypatch):
    kinds = [["1", "-40"], ["1.5", "1e5", "inf", "+3", "1.", "1\u0663"], ["é", " x ", '"a,b"', ' "q"', '"x\ny"', '5"']]

    def outcome(path, ids):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = typed(samples(vf.Dataset([{"id": each} for each in ids]).join(path, on="id")))
            except vf.VoxfeedError as error:
                result = str(error)
        return result, [str(warning.message) for warning in caught]

    for seed in range(150):
        rng = random.Random(seed)
        spellings = rng.choices(["{}", "0{}", "{}.0", " {}", "é{}"], [4, 4, 2, 2, 1], k=2)
        columns = [[*kind * 5, "", "NA", '"'] for kind in rng.choices(kinds, k=2)]
        lines = ["id,a,b", *(",".join([spellings[0].format(row), *map(rng.choice, columns)]) for row in range(4))]
        if rng.random() < 0.4:
            lines.insert(rng.randrange(6), rng.choice(["", "# note", ",,", "id,a,b", "9,1,2,3"]))
        path = write_text(tmp_path / "t.csv", rng.choice(["\n", "\r\n"]).join(lines))
        ids = [spellings[1].format(row) for row in (3, 0, 2, 1)]
        short = outcome(path, ids)
        with monkeypatch.context() as patch:
            patch.setattr(arrow, "LONG", 1)
            assert outcome(path, ids) == short, lines


def test_a_short_table_does_not_wait_for_pyarrow(tmp_path):
    path = write_text(tmp_path / "t.csv", CLEAN)
    script = f"import sys, voxfeed as vf; vf.Dataset([dict(id=7)]).join({str(path)!r}, 'id'); print(*sys.modules)"
    assert b"pyarrow" not in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
