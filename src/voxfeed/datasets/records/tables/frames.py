"""Tables whose values have types already: Parquet, pandas, polars, Arrow, a dict of columns, a list of dicts."""

import datetime
import decimal
import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from voxfeed.datasets.records.columns import BLOCK, END, Column, blocks_of, plain, plain_column
from voxfeed.datasets.records.tables.table import Table, check_header
from voxfeed.datasets.records.tables.values import restored_ints
from voxfeed.datasets.records.tables.workbook import cell_text
from voxfeed.datasets.wording import warn
from voxfeed.errors import ReadError, UsageError, VoxfeedError


def read_parquet(name: str, data: bytes) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)) as file:
            return read_frame(file.read(use_threads=False), name)
    except VoxfeedError:
        raise
    except Exception as error:  # Bad text and impossible dates fail only as they become Python values.
        raise ReadError(f"{name}: cannot be read as Parquet ({error!r}). Copy or write it again.") from error


def parquet_header(path: str) -> list[str]:
    """The names of the columns; none if the file cannot be read, which whoever reads it then reports."""
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_schema(path).names
    except (pyarrow.ArrowException, OSError, ValueError):
        return []


def read_frame(frame: Any, name: str = "the table") -> Table:
    named = [(str(title).strip(), values) for title, values in _columns(frame)]
    named = [(title, values) for title, values in named if title and not title.startswith("__index_level_")]
    check_header(name, [title for title, _ in named])
    columns = {title: _typed(values) for title, values in named}
    lengths = {title: len(column) for title, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"The columns of {name} differ in length: {lengths}. Give each one value for every row.")
    return Table(name, columns, range(max(lengths.values(), default=0)), "row")


def _columns(frame: Any) -> list[tuple[Any, Iterable[Any]]]:
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        return [(title, _pandas_values(series)) for title, series in frame.items()]
    if hasattr(frame, "collect_schema"):
        return [(series.name, _polars_values(series)) for series in frame.lazy().collect().get_columns()]
    if hasattr(frame, "column_names") and hasattr(frame, "schema"):
        return list(zip(frame.column_names, map(_arrow_values, frame.columns), strict=True))
    if isinstance(frame, Mapping):
        if all(isinstance(values, Iterable) and not isinstance(values, str | Mapping) for values in frame.values()):
            return list(frame.items())
    elif isinstance(frame, Sequence) and all(issubclass(kind, Mapping) for kind in set(map(type, frame))):
        titles = dict.fromkeys(itertools.chain.from_iterable(frame))
        return [(title, [row.get(title) for row in frame]) for title in titles]
    raise UsageError(
        f"This {type(frame).__name__} is not a table. Pass the path of a CSV, TSV, JSON, Parquet or xlsx file; a "
        "pandas, polars or Arrow frame; a dict of columns; or a list of dicts."
    )


def _pandas_values(series: Any) -> Iterable[Any]:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return series.to_numpy()
    values = series.to_numpy(object, copy=True)
    values[series.isna().to_numpy()] = None
    return values


def _polars_values(series: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(series.slice(at, BLOCK).to_list() for at in range(0, len(series), BLOCK))


def _arrow_values(array: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(array.slice(at, BLOCK).to_pylist() for at in range(0, len(array), BLOCK))


def _typed(values: Iterable[Any]) -> Column:
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biufU":
        values = values.tolist()
    column = plain_column(values, _value)
    if column.kind is not str:
        return restored_ints(column)
    blocks = (END.join(map(str.strip, filled)) + END for filled in blocks_of(Column(column.text)))
    column = Column(unicodedata.normalize("NFC", "".join(blocks)))
    return Column(column.text, np.diff(column.array) == 1)


def _value(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, str | datetime.date | datetime.time | os.PathLike):
        return cell_text(value) or None
    value = plain(float(value) if isinstance(value, decimal.Decimal) else value)
    return cell_text(value) if isinstance(value, datetime.date) else value


def of_one_type(table: Table, title: str, is_key: bool) -> Column:
    """Ints among floats become floats, and numbers among texts become texts. A key matches however it is spelled."""
    column = table.columns[title]
    counts = Counter(type(value) for value in column if value is not None)
    if len(counts) < 2 or not counts.keys() <= {int, float, str}:
        return column
    if 0 < counts[str] <= counts.total() / 2 and not is_key:
        row = next(row for row, value in enumerate(column) if type(value) is str)
        warn(
            f"{table.name}, {table.place(row)}, column {title!r}: {column[row]!r} is a text among numbers, so the "
            f"whole column is read as text. Write a number or leave it empty, or pass text={title!r} if that is meant."
        )
    kind = str if counts[str] else float
    return Column.of(None if value is None else kind(value) for value in column)
