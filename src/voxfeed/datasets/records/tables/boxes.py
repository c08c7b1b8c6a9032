"""Boxes from tables: one table for the whole set, or one for each image."""

import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from voxfeed.datasets.records.tables.frames import parquet_header
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import Table, Wanted, loose_name, lower_name
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.volume.boxes import Boxes

_CORNERS = [
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "x1", "y1"),
    ("minx", "miny", "maxx", "maxy"),
    ("left", "top", "right", "bottom"),
]
_SIZES = [("width", "height"), ("w", "h")]
_ORIGINS = [("x", "y"), ("xmin", "ymin"), ("x1", "y1"), ("left", "top")]
_CENTRES = [("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery")]
# Corners come first, since a width beside them is often the image's.
_LAYOUTS = [*_CORNERS, *(point + size for point in _ORIGINS + _CENTRES for size in _SIZES)]
BOX_HEADER = Wanted(frozenset(name for layout in _LAYOUTS for name in layout), 4)

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx")
_SURVEYED = 500
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, str: np.str_}
Kinds = dict[str, type]


def is_box_file(path: str) -> bool:
    if path.lower().endswith((".parquet", ".pq")):
        return _layout(set(map(loose_name, parquet_header(path)))) is not None
    return has_box_suffix(path)


def has_box_suffix(path: str) -> bool:
    return path.lower().endswith(_TEXT_SUFFIXES)


def no_boxes(kinds: Kinds) -> Boxes:
    return Boxes(np.empty((0, 4)), **{name: _array([], kind) for name, kind in kinds.items()})


def _layout(names: Collection[str]) -> tuple[str, ...] | None:
    return next(filter(set(names).issuperset, _LAYOUTS), None)


class BoxTable:
    """A table's boxes, row for row. A row with no coordinates at all says that its image has no box."""

    def __init__(self, table: Table, keys: Collection[str] = ()) -> None:
        titles = {loose_name(title): title for title in table.columns}
        layout = _layout(titles)
        if layout is None and table.columns:
            raise ReadError(
                f"{table.name}: no box columns among {listed(map(repr, table.columns), len(table.columns))}. The "
                "header needs x1,y1,x2,y2 or xmin,ymin,xmax,ymax or x,y,width,height, in any order."
            )
        if layout == _CORNERS[0] and ({"x0", "y0"} <= titles.keys() or {"x3", "y3"} <= titles.keys()):
            raise ReadError(f"{table.name}: has more than two corners for a box. Keep only x1,y1,x2,y2.")
        if layout and layout[2:] in _SIZES and all(name in titles for size in _SIZES for name in size):
            layout = layout[:2] + _smaller_size(table, titles)
        coordinates = [titles[name] for name in layout or ()]
        self.xyxy = _corners(table, coordinates, layout) if layout else np.empty((0, 4), np.float32)
        taken = {*coordinates, *keys, titles.get("xyxy")}
        self.titles = [title for title in table.columns if title not in taken]
        self.columns = {lower_name(title): table.columns[title] for title in self.titles}
        self.kinds = {name: _kind(column) for name, column in self.columns.items()}

    def filled_rows(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.xyxy[:, 0]))

    def boxes(self, rows: np.ndarray, kinds: Kinds | None = None) -> Boxes:
        """With `kinds`, just those columns, as those types."""
        places = rows.tolist()
        arrays = {}
        for name, kind in (self.kinds if kinds is None else kinds).items():
            column = self.columns.get(name)
            values = [None] * len(places) if column is None else [column[place] for place in places]
            arrays[name] = _array(values, _wider(kind, self.kinds.get(name, kind)))
        return Boxes(self.xyxy[rows], **arrays)


def _smaller_size(table: Table, titles: dict[str, str]) -> tuple[str, ...]:
    """Of width,height and w,h, one pair is the size of the image, which no box exceeds."""
    first, second = (_numbers(table, [titles[name] for name in size]) for size in _SIZES)
    if (first > second).any() and (second > first).any():
        raise ReadError(f"{table.name}: both width,height and w,h could be the size of a box. Rename the other pair.")
    return _SIZES[int((first > second).any())]


def _numbers(table: Table, titles: list[str]) -> np.ndarray:
    numbers = np.empty((len(titles), len(table.lines)))
    for values, title in zip(numbers, titles, strict=True):
        column = table.columns[title]
        if column.kind in (int, float):
            values[:] = column.array
            values[column.empty] = np.nan
        else:
            _require_numbers(table, title)
            values[:] = np.array(list(column), np.float64)
    return numbers.T


def _corners(table: Table, titles: list[str], layout: tuple[str, ...]) -> np.ndarray:
    values = _numbers(table, titles)
    usable = np.abs(values) < 1e30
    if not usable.all():
        rows = np.flatnonzero(~usable.all(axis=1) & ~np.isnan(values).all(axis=1))
        if len(rows):
            places = (f"{table.place(row)} (column {titles[usable[row].argmin()]!r})" for row in rows.tolist())
            raise ReadError(
                f"{table.name}: a coordinate is empty or infinite on {listed(places, len(rows))}. "
                "Fill it in, or remove the row."
            )
    if not (values > 1).any() and (values % 1 > 0).any():
        warn(
            f"{table.name}: no coordinate is above 1, but boxes are in pixels. If they are fractions of the image, "
            "multiply them by its width and height."
        )
    if layout[:2] in _CENTRES:
        values[:, :2] -= values[:, 2:] / 2
    if layout[2:] in _SIZES:
        values[:, 2:] += values[:, :2]
    return values.astype(np.float32, order="C")


def _require_numbers(table: Table, title: str) -> None:
    """Coordinates can be texts and still be numbers, as 007 is."""
    for row, value in enumerate(table.columns[title]):
        try:
            float(0 if value is None else value)
        except (TypeError, ValueError):
            raise ReadError(
                f"{table.name}, {table.place(row)}, column {title!r}: {value!r} is not a plain number. "
                "Correct it, or remove the row."
            ) from None


def _kind(column: Iterable[Any]) -> type:
    for value in column:
        if value is not None:
            return type(value)
    return type(None)


def _wider(first: type, second: type) -> type:
    if first is second or second is type(None):
        return first
    if first is type(None):
        return second
    return float if {first, second} == {int, float} else str


def _array(values: list[Any], kind: type) -> np.ndarray:
    if kind not in _DTYPES:
        return np.fromiter(values, object, len(values))
    if None in values:
        return np.array([None if value is None else kind(value) for value in values], object)
    return np.array(values, _DTYPES[kind])


def survey_box_files(path_of: Callable[[int], str], count: int) -> tuple[Kinds, list[str]]:
    """The columns that a dataset's box files have between them, and what is wrong with those that were read.

    Of many files only an even spread is read, and then as many more as it takes to see one box.
    """
    kinds: Kinds = {}
    problems: list[str] = []
    unlabelled: list[str] = []
    step, seen_box = -(-count // _SURVEYED), False
    for start in range(step):
        for index in range(start, count, step):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", VoxfeedWarning)  # They are given when the file is used.
                    table = BoxTable(read_table(path_of(index), BOX_HEADER))
            except ReadError as error:
                problems.append(str(error))
                continue
            rows = table.filled_rows()
            seen_box |= len(rows) > 0
            for name, kind in table.kinds.items():
                kinds[name] = _wider(kinds.get(name, kind), kind)
                if table.columns[name].empty[rows].any():
                    unlabelled.append(f"{name!r} in {path_of(index)}")
        if seen_box or problems:
            break
    if unlabelled:
        places = listed(unlabelled, len(unlabelled))
        warn(f"Empty cells, which are None, stand in {counted(len(unlabelled), 'column')} of boxes: {places}.")
    return kinds, problems


def read_box_file(path: str, kinds: Kinds) -> Boxes:
    table = BoxTable(read_table(path, BOX_HEADER))
    if extra := [name for name in table.columns if name not in kinds]:
        warn(f"{path}: the other box files lack the columns {extra}, so they are left out. Add them to every file.")
    return table.boxes(table.filled_rows(), kinds)
