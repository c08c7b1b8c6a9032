"""Parquet frames: a table with one column for each column of pixels, or one list column that holds the rows.

Columns keep the order of the file. A pandas index is left out. Columns of different number types are widened to one
that holds them all. `key=` picks a list column from among others. pandas saves NaN as null, so its floats get their
NaN back. Other nulls, rows of unequal length and columns that are not numbers are refused. A frame is decoded whole,
and may have 2**31 pixels.
"""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.io.files import File
from voxfeed.io.listing import natural_key
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the footer's length, and the magic again
_MOST_PIXELS = 2**31
_BLOCK_PIXELS = 128 * KIB  # decoded at once: few enough to be transposed inside the CPU's cache
_BLOCK_BYTES_A_PIXEL = 32
_PAGE_READ_BYTES = 64 * KIB
_PARSED_FOOTER_RATIO = 24
# As pandas stores an index, and as reset_index, a trip through CSV or polars' with_row_index name one.
_INDEX = re.compile(r"__index_level_\d+__|index|level_0|Unnamed: 0|row_nr")


class ParquetReader(Reader):
    """Keeps nothing of the footer, which is megabytes once parsed: thousands of frames may be open."""

    _tag = Tag("ParquetReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        return cls(source.name, source.file, options.key) if source.file and source.head.startswith(_MAGIC) else None

    def __init__(self, name: str, file: File, key: str | int | None) -> None:
        self.name, self.files = name, (file,)
        footer = _footer(file)
        table = _parse(footer)
        schema, metadata = table.schema_arrow, table.metadata
        fields = _pixel_fields(name, schema, key)
        self._columns = _leaf_columns(table, schema, fields)
        types = schema.types
        kinds = {types[field] for field in fields}
        # Never ask a group for its `column`: where that is damaged, pyarrow aborts the process.
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        height = metadata.num_rows
        if height < 1:
            raise ReadError(f"{name}: the table has no rows, so there is no image to read.")

        self._lists = len(fields) == 1 and _is_list(types[fields[0]])
        if height != sum(group.num_rows for group in groups):
            raise ReadError(f"{name}: its footer disagrees with itself on the number of rows. Write the file again.")
        width = self._first_row_length(metadata) if self._lists else len(fields)
        if not 0 < height * width <= _MOST_PIXELS:
            raise ReadError(f"{name}: declares {height:,} x {width:,} pixels; the limit is 2**31. Save it as Zarr.")
        dtypes = {kind: _dtype(kind.value_type if self._lists else kind) for kind in kinds}
        if any(dtype is None for dtype in dtypes.values()):
            raise _not_numbers(name, schema, [field for field in fields if dtypes[types[field]] is None])
        dtype = np.result_type(*dtypes.values())
        self._from_pandas = b"pandas" in (schema.metadata or {})
        self._uniform = len(kinds) == 1 and str(next(iter(kinds))) not in ("bool", "halffloat")

        chunk = max(0, *[group.total_byte_size for group in groups]) // len(fields)
        scratch = file.size + _PARSED_FOOTER_RATIO * len(footer) + chunk
        scratch += _BLOCK_BYTES_A_PIXEL * max(min(_BLOCK_PIXELS, height * width), width if self._lists else height)
        shape = (1, 1, height, width)
        self.header = Header(shape, dtype, planar=True, meta={"format": "parquet"}, unit=shape, scratch=scratch)

    def _first_row_length(self, metadata: Any) -> int:
        """Decodes one page."""
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetReader()
        with self.files[0].open() as stream, naming_errors(self.name):
            table.open(stream, metadata=metadata, pre_buffer=False, buffer_size=_PAGE_READ_BYTES)
            rows = next(table.iter_batches(1, range(table.num_row_groups), self._columns, use_threads=False)).column(0)
        if not (length := len(rows.flatten())):
            raise self._ragged()
        return length

    def fill(self, window: Window, out: np.ndarray) -> None:
        file = self.files[0]
        with naming_errors(self.name):
            table = _parse(file.read(0, file.size))
            (self._fill_rows if self._lists else self._fill_columns)(table, out[0, 0])

    def _fill_columns(self, table: Any, out: np.ndarray) -> None:
        step = max(1, _BLOCK_PIXELS // len(out))
        for left in range(0, len(self._columns), step):
            block = table.read_all(self._columns[left : left + step], use_threads=False)
            if block.num_rows != len(out):
                raise ReadError(f"{self.name}: has {block.num_rows:,} of its {len(out):,} rows. Write the file again.")
            top = 0
            for batch in block.to_batches():
                self._copy(batch, out[top : top + len(batch), left : left + step])
                top += len(batch)

    def _copy(self, batch: Any, out: np.ndarray) -> None:
        if self._uniform:
            try:
                out[...] = batch.to_tensor().to_numpy()
                return
            except TypeError:  # nulls, which are found below
                pass
        for number, (column, label) in enumerate(zip(batch.columns, batch.schema.names, strict=True)):
            out[:, number] = self._values(column, label)

    def _fill_rows(self, table: Any, out: np.ndarray) -> None:
        height, width = out.shape
        top = 0
        groups = range(table.num_row_groups)
        for batch in table.iter_batches(max(1, _BLOCK_PIXELS // width), groups, self._columns, use_threads=False):
            rows, label = batch.column(0), batch.schema.names[0]
            if rows.null_count:
                raise self._nulls(label)
            if not hasattr(rows.type, "list_size") and (np.diff(self._values(rows.offsets, label)) != width).any():
                raise self._ragged()
            out[top : top + len(rows)] = self._values(rows.flatten(), label).reshape(len(rows), width)
            top += len(rows)
        if top != height:
            raise ReadError(f"{self.name}: has {top:,} of its {height:,} rows. Write the file again.")

    def _values(self, array: Any, label: str) -> np.ndarray:
        if array.null_count:
            if not (self._from_pandas and np.dtype(_dtype(array.type)).kind == "f"):
                raise self._nulls(label)
            return array.to_numpy(zero_copy_only=False)
        # `to_numpy` would import pandas.
        data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        data = np.unpackbits(data, bitorder="little") if array.type.bit_width == 1 else data
        return np.frombuffer(data, _dtype(array.type), array.offset + len(array))[array.offset :]

    def _nulls(self, label: str) -> ReadError:
        return ReadError(
            f"{self.name}: column {label!r} has nulls, and every pixel needs a value. Fill them before saving "
            "(fill_null in polars; fillna in pandas)."
        )

    def _ragged(self) -> ReadError:
        return ReadError(f"{self.name}: its rows are null or of unequal length, so they make no image. Pad them first.")


def _footer(file: File) -> bytes:
    tail = file.read(max(0, file.size - _TAIL_BYTES), _TAIL_BYTES)
    length = int.from_bytes(tail[:4], "little") + _TAIL_BYTES + len(_MAGIC)
    if not tail.endswith(_MAGIC) or length > file.size:
        raise ReadError(
            f"{file.path}: the file is truncated: its Parquet footer is missing. Copy or download it again."
        )
    return file.read(file.size - length, length)


def _parse(data: bytes) -> Any:
    """The reader under `ParquetFile`, which would add Python work for each column. Pre-buffering starts threads."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetReader()
    table.open(pyarrow.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
    return table


def _pixel_fields(name: str, schema: Any, key: str | int | None) -> list[int]:
    labels = schema.names
    if key is not None:
        if key not in (lists := [field.name for field in schema if _is_list(field.type)]):
            raise no_such_key(name, key, lists)
        return [labels.index(key)]
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = [n for n, label in enumerate(labels) if label not in index and not _INDEX.fullmatch(label)]
    if not fields:
        raise ReadError(f"{name}: the table has no columns, so there is no image to read.")
    _warn_of_text_order(name, [labels[field] for field in fields])
    return fields


def _warn_of_text_order(name: str, labels: list[str]) -> None:
    if len(set(map(len, labels))) > 1 and labels == sorted(labels) != sorted(labels, key=natural_key):
        warnings.warn(
            f"{name}: its columns are sorted as text ({', '.join(labels[:4])}, ...), and are read in that order. If "
            "their numbers are the order of the pixels, sort them by number and save the file again.",
            VoxfeedWarning,
            stacklevel=2,
        )


def _leaf_columns(table: Any, schema: Any, fields: list[int]) -> Sequence[int]:
    """Parquet numbers the leaves of nested columns. A range costs no memory."""
    if table.metadata.num_columns != len(schema):
        roots = [path[0] for path in table.column_paths]
        fields = [roots.index(schema.field(field).name) for field in fields]
    span = range(fields[0], fields[-1] + 1)
    return span if len(span) == len(fields) else fields


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _dtype(kind: Any) -> np.dtype | None:
    from pyarrow import types

    for is_kind, code in ((types.is_unsigned_integer, "u"), (types.is_signed_integer, "i"), (types.is_floating, "f")):
        if is_kind(kind):
            return np.dtype(f"{code}{kind.bit_width // 8}")
    return np.dtype(np.uint8) if types.is_boolean(kind) else None


def _not_numbers(name: str, schema: Any, fields: list[int]) -> ReadError:
    first = schema.field(fields[0])
    lists = [field.name for field in schema if _is_list(field.type) and _dtype(field.type.value_type) is not None]
    if len(lists) > 1:
        return choose_a_key(name, lists)
    way_out = f"To read the list column as rows, pass key={lists[0]!r}." if lists else "Save only the pixel columns."
    found = "only nulls" if str(first.type) == "null" else f"{str(first.type)!r} values"
    return ReadError(f"{name}: is no frame of pixels: column {first.name!r} holds {found}. {way_out}")
