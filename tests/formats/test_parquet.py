import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.formats.conformance import check_reader, read_all
from tests.formats.samples import noise, opened, refusal
from voxfeed.errors import VoxfeedWarning

FRAME = noise((40, 50))


def save(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4"])
def test_polars_frames(tmp_path, dtype):
    array = noise((40, 50), dtype)
    pl.DataFrame(array).write_parquet(path := tmp_path / "a.parquet")
    header = check_reader(path, array[None, None]).header
    assert header.dtype == array.dtype and header.planar


@pytest.mark.parametrize(
    "index",
    [None, pd.Index(np.arange(40)[::-1] ** 2), pd.Index(list("ab" * 20), name="row"), [np.arange(40), np.ones(40)]],
    ids=["range", "numbers", "named", "two levels"],
)
def test_a_pandas_index_is_no_pixel_column(tmp_path, index):
    pd.DataFrame(FRAME, index, map(str, range(50))).to_parquet(path := tmp_path / "a.parquet")
    assert check_reader(path, FRAME[None, None]).header.dtype == FRAME.dtype


def test_an_index_that_became_a_column_is_no_pixel_column(tmp_path):
    pd.DataFrame(FRAME).rename(columns=str).reset_index().to_parquet(path := tmp_path / "a.parquet")
    check_reader(path, FRAME[None, None])
    pl.DataFrame(FRAME).with_row_index().write_parquet(path)
    check_reader(path, FRAME[None, None])


def test_columns_sorted_as_text_are_reported(tmp_path):
    pd.DataFrame(FRAME).rename(columns=str).sort_index(axis=1).to_parquet(path := tmp_path / "a.parquet")
    with pytest.warns(VoxfeedWarning, match=r"a\.parquet.*sorted as text \(0, 1, 10"):
        opened(path)


@pytest.mark.parametrize("kind", [None, pa.list_(pa.uint16()), pa.large_list(pa.uint16()), pa.list_(pa.uint16(), 50)])
def test_many_blocks_and_row_groups(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("voxfeed.formats.parquet._BLOCK_PIXELS", 300)
    columns = {"rows": pa.array(list(FRAME), kind)} if kind else {f"c{n}": c for n, c in enumerate(FRAME.T)}
    check_reader(save(tmp_path / "a.parquet", columns, row_group_size=17), FRAME[None, None])


def test_mixed_types_widen_and_bool_is_uint8(tmp_path):
    path = save(tmp_path / "a.parquet", {"a": np.uint8([255, 1]), "b": np.int16([-3, 4]), "c": [True, False]})
    assert check_reader(path, np.array([[[[255, -3, 1], [1, 4, 0]]]])).header.dtype == np.int16
    pl.DataFrame(FRAME > 30000).write_parquet(path)
    assert check_reader(path, (FRAME > 30000)[None, None]).header.dtype == np.uint8


def test_key_picks_a_list_column(tmp_path):
    path = save(tmp_path / "a.parquet", {"where": [{"a": 1, "b": 2}] * 40, "rows": list(FRAME)})
    refusal(path, "key='rows'")
    refusal(path, "'rows'", key="other")
    check_reader(path, FRAME[None, None], key="rows")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"a": [1, 2], "b": [3, None]}, "'b' has nulls"),
        ({"a": [1.0, 2.0], "b": [3.0, None]}, "'b' has nulls"),
        ({"a": [1, 2], "b": [None, None]}, "'b' holds only nulls"),
        ({"a": [[1, 2], [3, None]]}, "nulls"),
        ({"a": [[1], None]}, "nulls"),
        ({"a": [[1], []]}, "unequal length"),
        ({"a": [[1, 2], [3]]}, "unequal length"),
        ({"a": [[1, 2, 3], [4]]}, "unequal length"),
        ({"a": [1, 2], "name": ["x", "y"]}, "'name' holds 'string'"),
        ({"a": pa.array([], pa.uint8())}, "no rows"),
    ],
)
def test_refusals(tmp_path, columns, cause):
    refusal(save(tmp_path / "bad.parquet", columns), cause)


def test_an_open_frame_keeps_no_footer(tmp_path):
    pl.DataFrame(noise((8, 1024))).write_parquet(path := tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    read_all(reader := opened(path))
    assert len(pickle.dumps(reader)) < 1024 and pa.total_allocated_bytes() <= before


COUNTING_THREADS = """
import sys, numpy, psutil, pyarrow.parquet
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

before = psutil.Process().num_threads()
for path in sys.argv[1:]:
    reader = open_reader(path, Options())
    reader.fill((), numpy.empty(reader.header.shape, reader.header.dtype))
print(psutil.Process().num_threads() - before, "pandas" in sys.modules)
"""


def test_reading_starts_no_threads_and_imports_no_pandas(tmp_path):
    paths = [save(tmp_path / "a", {"a": [1], "b": [2]}), save(tmp_path / "b", {"rows": list(FRAME)})]
    result = subprocess.run([sys.executable, "-c", COUNTING_THREADS, *paths], capture_output=True, check=True)
    assert result.stdout.split() == [b"0", b"False"]


@pytest.mark.parametrize("as_rows", [False, True])
def test_nan_saved_by_pandas_reads_as_nan(tmp_path, as_rows):
    frame = noise((40, 50), "f4")
    frame[3, 4] = frame[:, 9] = np.nan
    pd.DataFrame({"rows": list(frame)} if as_rows else frame).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_all(opened(tmp_path / "a.parquet"))[0, 0], frame, strict=True)
