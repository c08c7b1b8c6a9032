"""pyarrow's kernels for long columns: splitting rows, reading numbers and matching ids.

They take and give texts as a Column keeps them, each followed by a NUL. Short columns are left to Python: importing
pyarrow would delay a first batch, and its calls cost more than an image's few boxes. Arrays are made from buffers,
since `pyarrow.array` imports pandas.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LONG = 50_000  # rows
# Printable ASCII with no space around it, and with a character that no number has.
_SPELLED_ONE_WAY = r"^(?:[!-~][ -~]*)?[!-*,/:-~](?:[ -~]*[!-~])?$"


def split(data: bytes, separator: str, width: int) -> list[str] | None:
    """Each column's cells, without spaces around them. None unless every line is one row of `width` cells."""
    import pyarrow.compute
    import pyarrow.csv

    if b' "' in data:  # pyarrow takes a quote after a space for text
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(data := data.rstrip(b"\r\n") + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string()), check_utf8=False),
        )
    except ValueError:
        return None
    # A quote that is never closed keeps the last line's end.
    if len(table) != data.count(b"\n") or table.columns[-1][-1].as_py().endswith("\n"):
        return None
    return ["".join(map(_text, pyarrow.compute.utf8_trim_whitespace(column).chunks)) for column in table.columns]


def numbers(text: str, kind: type) -> np.ndarray | None:
    """None if one is written in a way that only Python reads, such as with other digits than ASCII's."""
    import pyarrow

    try:
        return _values(_array(text).cast(pyarrow.from_numpy_dtype(np.dtype(kind))), kind)
    except ValueError:
        return None


def id_codes(columns: Sequence[str | np.ndarray], identity: Callable[[str], str]) -> np.ndarray:
    """A number for each of these texts and ints, equal where `identity` is, which is asked only about the unusual."""
    import pyarrow
    from pyarrow import compute

    spelled = []
    for column in columns:
        if isinstance(column, np.ndarray):
            ints = pyarrow.Array.from_buffers(pyarrow.int64(), len(column), [None, pyarrow.py_buffer(column.copy())])
            spelled.append(ints.cast(pyarrow.large_string()))
            continue
        texts = _array(column)
        is_digits = compute.ascii_is_decimal(texts)
        texts = compute.if_else(is_digits, compute.ascii_lpad(compute.ascii_ltrim(texts, "0"), 1, "0"), texts)
        is_unusual = compute.invert(compute.or_(is_digits, compute.match_substring_regex(texts, _SPELLED_ONE_WAY)))
        if unusual := texts.filter(is_unusual).to_pylist():
            texts = compute.replace_with_mask(texts, is_unusual, _array("\0".join(map(identity, unusual)) + "\0"))
        spelled.append(texts)
    return _values(pyarrow.concat_arrays(spelled).dictionary_encode().indices, np.int32)


def _array(text: str) -> Any:
    import pyarrow

    data = text.encode()
    ends = np.flatnonzero(np.frombuffer(b"\0" + data, np.uint8) == 0).astype(np.int64)
    buffers = [None, *map(pyarrow.py_buffer, (ends - np.arange(len(ends)), data.translate(None, b"\0")))]
    return pyarrow.Array.from_buffers(pyarrow.large_string(), len(ends) - 1, buffers)


def _text(array: Any) -> str:
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int64, len(array) + 1)[1:]
    return np.insert(np.frombuffer(data, np.uint8)[: ends.max(initial=0)], ends, 0).tobytes().decode()


def _values(array: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], dtype, len(array)).copy()
