"""Boxes from tables: one table for the whole set, or one for each image."""

import contextlib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.records.tables.box_formats import BoxFile, read_voc, read_yolo, starts_as_yolo
from voxfeed.datasets.records.tables.delimited import as_utf8
from voxfeed.datasets.records.tables.frames import parquet_header
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import Table, Wanted, loose_name, lower_name
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.io.files import File
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.label_maps import LARGEST_SHARE
from voxfeed.volume.volume import Volume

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

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xml")
_SURVEYED = 500
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, str: np.str_}
Kinds = dict[str, type]


def is_box_file(path: str) -> bool:
    if path.lower().endswith((".parquet", ".pq")):
        return _layout(set(map(loose_name, parquet_header(path)))) is not None
    if path.lower().endswith(".xml"):  # other XML may be an image's header, for a reader of the user's
        with contextlib.suppress(ReadError):
            return b"<annotation" in File.at(path).read(0, 4096).replace(b"\0", b"")
    return has_box_suffix(path)


def has_box_suffix(path: str) -> bool:
    return path.lower().endswith(_TEXT_SUFFIXES)


def no_boxes(kinds: Kinds) -> Boxes:
    return Boxes(np.empty((0, 4)), **{name: _array([], kind) for name, kind in kinds.items()})


def _read_file(path: str) -> BoxFile:
    if path.lower().endswith((".xml", ".txt")):
        data = (file := File.at(path)).read(0, file.size)
        if path.lower().endswith(".xml"):
            return read_voc(file.path, data)
        text = as_utf8(file.path, data).decode()
        headers = (set(map(loose_name, re.split('[,;\t|"]', line))) for line in text.splitlines()[:100])
        if starts_as_yolo(text) and not any(map(_layout, headers)):
            return read_yolo(file.path, text)
    return BoxFile(read_table(path, BOX_HEADER))


def _layout(names: Collection[str]) -> tuple[str, ...] | None:
    return next(filter(set(names).issuperset, _LAYOUTS), None)


class BoxTable:
    """A table's boxes, row for row. A row with no coordinates at all says that its image has no box."""

    def __init__(self, table: Table, keys: Collection[str] = (), in_shares: bool = False) -> None:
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
        self.xyxy = _corners(table, coordinates, layout, in_shares) if layout else np.empty((0, 4), np.float32)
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


def _corners(table: Table, titles: list[str], layout: tuple[str, ...], in_shares: bool) -> np.ndarray:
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
    if not in_shares:
        warn_of_shares(table.name, values, table.place)
    if layout[:2] in _CENTRES:
        values[:, :2] -= values[:, 2:] / 2
    if layout[2:] in _SIZES:
        values[:, 2:] += values[:, :2]
    return values if in_shares else values.astype(np.float32, order="C")


def warn_of_shares(name: str, values: np.ndarray, place: Callable[[int], str]) -> None:
    """Row by row, since a table may be merged from several. 0, 0, 1, 1 is a pixel, and often a placeholder."""
    small = (np.abs(values) < LARGEST_SHARE).all(axis=1)
    small[small] = (values[small] % 1 > 0).any(axis=1)
    if len(rows := np.flatnonzero(small).tolist()):
        warn(
            f"{name}: no coordinate is much above 1 on {listed(map(place, rows), len(rows))}, but boxes are in pixels. "
            "If they are fractions of the image, multiply them by its width and height."
        )


def require_size(place: str, size: tuple[float, float] | None, image: Volume) -> None:
    """Labels that were drawn at another size would miss their objects."""
    if size is not None and size != image.shape[-2:]:
        hint = " If EXIF turns the picture, add display=True." if size[::-1] == image.shape[-2:] else ""
        raise ReadError(
            f"{place}: is for an image {size[1]:g} wide and {size[0]:g} high, but its image is {image}. Use the images "
            f"that were labelled, or correct the size and the coordinates.{hint}"
        )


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
                    table = box_file_table(path_of(index))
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


def box_file_table(path: str) -> BoxTable:
    """For its columns. Its corners may be shares."""
    file = _read_file(path)
    return BoxTable(file.table, in_shares=file.in_shares)


def box_values(source: Any, name: str) -> list[Any] | None:
    """One column of what a record has for boxes: Boxes, or the paths of their files. None if it is neither."""
    if isinstance(source, Annotations):
        return list(source.columns[name].tolist()) if name in source.columns else [None] * len(source)
    if isinstance(source, list):
        parts = [box_values(part, name) for part in source]
        return None if None in parts else [value for part in parts for value in part or ()]
    if not (isinstance(source, str) and is_box_file(source)):
        return None
    table = box_file_table(source)
    return box_values(table.boxes(table.filled_rows()), name)


def read_box_file(path: str, kinds: Kinds, sample: Mapping[str, Any]) -> Boxes:
    """The boxes belong to the sample's first image."""
    file = _read_file(path)
    table = BoxTable(file.table, in_shares=file.in_shares)
    volumes = [value for value in sample.values() if isinstance(value, Volume)]
    if volumes:
        image = min(volumes, key=lambda volume: volume.label_map)
        require_size(path, file.size, image)
        if file.in_shares:
            table.xyxy = (table.xyxy.clip(0, 1) * (image.shape[:-3:-1] * 2)).astype(np.float32)
    elif file.in_shares:
        raise ReadError(f"{path}: YOLO boxes are shares of an image, but the sample has none. Add its pattern.")
    if extra := [name for name in table.columns if name not in kinds]:
        warn(f"{path}: the other box files lack the columns {extra}, so they are left out. Add them to every file.")
    return table.boxes(table.filled_rows(), kinds)
