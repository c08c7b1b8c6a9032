"""Tables of boxes and of points: which columns hold the coordinates, and what the others hold."""

import abc
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.records.tables.table import Table, Wanted, loose_name, lower_name
from voxfeed.datasets.wording import listed, warn
from voxfeed.errors import ReadError
from voxfeed.volume.annotations import LARGEST_SHARE, Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume

Names = tuple[str, ...]
Kinds = dict[str, type]

_X1, _XMIN = ("x1", "y1", "z1"), ("xmin", "ymin", "zmin")
_CORNERS = [
    (_X1, ("x2", "y2", "z2")),
    (_XMIN, ("xmax", "ymax", "zmax")),
    (("x0", "y0", "z0"), _X1),
    (("minx", "miny", "minz"), ("maxx", "maxy", "maxz")),
    (("left", "top", "front"), ("right", "bottom", "back")),
]
_SIZES = [("width", "height", "depth"), ("w", "h", "d")]
_ORIGINS = [("x", "y", "z"), _XMIN, _X1, ("left", "top", "front")]
_CENTRES = [tuple(map(form.format, "xyz")) for form in ("c{}", "{}c", "{}center", "center{}", "coord{}")]
# Corners come first, since a width beside them is often the image's.
_LAYOUTS = [*_CORNERS, *((point, size) for point in _ORIGINS + _CENTRES for size in _SIZES)]
_is_diameter = re.compile(r"(diam|diameter|radius)\W*(mm|um|nm|a|px|pixels|voxels)?\W*").fullmatch
BOX_HEADER = Wanted(frozenset(name for layout in _LAYOUTS for names in layout for name in names[:2]), 4)
POINT_HEADER = Wanted(frozenset(name for names in (_ORIGINS[0], *_CENTRES) for name in names[:2]), 2)
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, str: np.str_}


def box_layout(names: Collection[str], axes: int = 3) -> tuple[Names, Names] | None:
    """Of these loose names, those of a corner or centre, and those of the other corner, the sizes or a diameter."""
    for first, second in _LAYOUTS:
        if all(name in names for name in first[:2] + second[:2]):
            count = axes if first[2] in names and second[2] in names else 2
            return first[:count], second[:count]
    points, diameter = _point_layouts(names), next(filter(_is_diameter, names), None)
    return (points[0][:axes], (diameter,)) if diameter and len(points) == 1 else None


def _point_layouts(names: Collection[str]) -> list[Names]:
    """The usual names; or else all that differ only in an x, y and z, as in "pos_x_mm"."""
    usual = [found for found in (_ORIGINS[0], *_CENTRES) if found[0] in names and found[1] in names][:1]
    spelled = [
        tuple(name[:at] + letter + name[at + 1 :] for letter in "xyz")
        for name in names
        for at in range(len(name))
        if name[at] == "x"
    ]
    return [found[: 2 + (found[2] in names)] for found in usual or spelled if found[1] in names]


class CoordinateTable(abc.ABC):
    """A table's annotations, row for row. A row with no coordinates at all says that its image has none."""

    values: np.ndarray
    are_round = False  # a centre and a diameter make a box that no turn of the axes widens

    def __init__(self, table: Table, taken: Collection[str | None]) -> None:
        self.titles = [title for title in table.columns if title not in taken]
        self.columns = {lower_name(title): table.columns[title] for title in self.titles}
        self.kinds = {name: _kind(column) for name, column in self.columns.items()}

    @property
    @abc.abstractmethod
    def axes(self) -> int: ...

    @abc.abstractmethod
    def _made(self, values: np.ndarray, columns: Mapping[str, np.ndarray], to_index: np.ndarray | None) -> Annotations:
        """Of some rows of `values`."""

    def fitted_to(self, volumes: Iterable[Volume]) -> "CoordinateTable":
        return self

    def filled_rows(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.values[:, 0]))

    def annotations(self, rows: np.ndarray, kinds: Kinds | None = None, to_index: np.ndarray | None = None) -> Any:
        """With `kinds`, just those columns, as those types. `to_index` maps the table's (x, y, z, 1) to a voxel's."""
        rows = rows[~np.isnan(self.values[rows, 0])]
        arrays = {}
        for name, kind in (self.kinds if kinds is None else kinds).items():
            cells = list(self.columns[name].take(rows)) if name in self.columns else [None] * len(rows)
            arrays[name] = array_of(cells, wider(kind, self.kinds.get(name, kind)))
        return self._made(self.values[rows], arrays, to_index)


class BoxTable(CoordinateTable):
    """`values` are corners: in voxels, unless they are `in_shares` of the image or `in_world` units."""

    def __init__(
        self, table: Table, keys: Collection[str] = (), in_shares: bool = False, in_world: bool = False, axes: int = 3
    ) -> None:
        titles = {loose_name(title): title for title in table.columns}
        layout = box_layout(titles, axes)
        if layout is None and table.columns:
            raise ReadError(
                f"{table.name}: no box columns among {listed(map(repr, table.columns), len(table.columns))}. The "
                "header needs x1,y1,x2,y2 or xmin,ymin,xmax,ymax or x,y,width,height or x,y,diameter, in any order, "
                "and in 3D their like for z. Join a table of points with points=."
            )
        first, second = layout or ((), ())
        if first[:1] + second[:1] == ("x1", "x2") and ({"x0", "y0"} <= titles.keys() or {"x3", "y3"} <= titles.keys()):
            raise ReadError(f"{table.name}: has more than two corners for a box. Keep only x1,y1,x2,y2.")
        if second[:1] in (("width",), ("w",)) and all(name in titles for size in _SIZES for name in size[:2]):
            larger = _larger_size(table, titles)
            first, second = box_layout([name for name in titles if name not in larger], axes) or ((), ())
        coordinates = [titles[name] for name in first + second]
        super().__init__(table, {*coordinates, *keys, titles.get("xyxy")})
        self.are_round = len(second) == 1
        self._flat = functools.partial(BoxTable, table, keys, axes=2) if len(second) == 3 and not in_world else None
        values = _coordinates(table, coordinates) if layout else np.empty((0, 4))
        if not (in_shares or in_world):
            warn_of_shares(table.name, values, table.place)
        if self.are_round:
            if len(rows := np.flatnonzero(values[:, -1] < 0).tolist()):
                places = listed(map(table.place, rows), len(rows))
                raise ReadError(f"{table.name}: {coordinates[-1]!r} is below 0 on {places}. Correct or remove the row.")
            sizes = values[:, -1:].repeat(len(first), axis=1) * (2 if second[0].startswith("radius") else 1)
            values = np.hstack([values[:, :-1], sizes])
        starts, ends = np.hsplit(values, 2)
        if self.are_round or first[:2] in [names[:2] for names in _CENTRES]:
            starts -= ends / 2
        if self.are_round or second[:1] in (("width",), ("w",)):
            ends += starts
        self.values = values if in_shares or in_world else values.astype(np.float32, order="C")

    @property
    def axes(self) -> int:
        return self.values.shape[1] // 2

    def fitted_to(self, volumes: Iterable[Volume]) -> CoordinateTable:
        """Beside 2D images, columns for Z are columns like any other."""
        return self._in_2d if self._flat and {volume._planar for volume in volumes} == {True} else self

    @functools.cached_property
    def _in_2d(self) -> CoordinateTable:
        return self._flat() if self._flat else self

    def _made(self, values: np.ndarray, columns: Mapping[str, np.ndarray], to_index: np.ndarray | None) -> Annotations:
        if to_index is not None:
            (starts, ends), linear = np.hsplit(values, 2), to_index[:-1, :-1]
            centres, halves = (starts + ends) / 2 @ linear.T + to_index[:-1, -1] + 0.5, np.abs(ends - starts) / 2
            halves = halves * np.linalg.norm(linear, axis=1) if self.are_round else halves @ np.abs(linear).T
            values = np.hstack([centres - halves, centres + halves])
        return Boxes._from_state(values, columns)


class PointTable(CoordinateTable):
    def __init__(self, table: Table, keys: Collection[str], in_world: bool, keep: bool) -> None:
        titles = {loose_name(title): title for title in table.columns if title not in keys}
        if len(layouts := _point_layouts(titles)) != 1:
            found = " and ".join(",".join(titles[name] for name in layout) for layout in layouts)
            raise ReadError(
                f"{table.name}: {f'each of {found} could be the points' if layouts else 'no columns of points'} among "
                f"{listed(map(repr, table.columns), len(table.columns))}. Name their columns x,y or x,y,z."
            )
        coordinates = [titles[name] for name in layouts[0]]
        super().__init__(table, {*coordinates, *keys})
        self.values, self._keep = _coordinates(table, coordinates), keep
        filled = self.filled_rows()
        self._classes = tuple(dict.fromkeys(self.columns["label"].take(filled))) if "label" in self.columns else ()
        if not in_world and (np.abs(self.values[filled]) < LARGEST_SHARE).all() and (self.values[filled] % 1).any():
            warn(
                f"{table.name}: no coordinate is much above 1, but points are in pixels. If they are fractions of the "
                "image, multiply them by its width and height."
            )

    @property
    def axes(self) -> int:
        return self.values.shape[1]

    def _made(self, values: np.ndarray, columns: Mapping[str, np.ndarray], to_index: np.ndarray | None) -> Annotations:
        xyz = values if to_index is None else values @ to_index[:-1, :-1].T + to_index[:-1, -1]
        return Points._from_state(xyz, columns, self._keep, self._classes, "label")


def _larger_size(table: Table, titles: dict[str, str]) -> Names:
    """Of width,height and w,h, one pair is the size of the image, which no box exceeds."""
    first, second = (_numbers(table, [titles[name] for name in size[:2]]) for size in _SIZES)
    if (first > second).any() and (second > first).any():
        raise ReadError(f"{table.name}: both width,height and w,h could be the size of a box. Rename the other pair.")
    return _SIZES[not (first > second).any()]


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


def _coordinates(table: Table, titles: list[str]) -> np.ndarray:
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
    return values


def warn_of_shares(name: str, values: np.ndarray, place: Callable[[int], str]) -> None:
    """Row by row, since a table may be merged from several. 0, 0, 1, 1 is a pixel, and often a placeholder."""
    small = (np.abs(values) < LARGEST_SHARE).all(axis=1)
    small[small] = (values[small] % 1 > 0).any(axis=1)
    if len(rows := np.flatnonzero(small).tolist()):
        warn(
            f"{name}: no coordinate is much above 1 on {listed(map(place, rows), len(rows))}, but boxes are in pixels. "
            "If they are fractions of the image, multiply them by its width and height."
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


def wider(first: type, second: type) -> type:
    if first is second or second is type(None):
        return first
    if first is type(None):
        return second
    return float if {first, second} == {int, float} else str


def array_of(values: list[Any], kind: type) -> np.ndarray:
    if kind not in _DTYPES:
        return np.fromiter(values, object, len(values))
    if None in values:
        return np.array([None if value is None else kind(value) for value in values], object)
    return np.array(values, _DTYPES[kind])
