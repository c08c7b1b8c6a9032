"""Adds a table's columns, or its boxes or points, to the samples that its rows belong to."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import RecordStage, as_dict, column, fields_of, look_for_fields, names_in
from voxfeed.datasets.records.columns import Column, row_codes, shared_codes
from voxfeed.datasets.records.tables.coordinates import BOX_HEADER, POINT_HEADER, BoxTable, CoordinateTable, PointTable
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import Table, Wanted, as_fields, find_name, lower_name, warn_of_empty_cells
from voxfeed.datasets.records.tables.world import World
from voxfeed.datasets.stage import Inputs, Record, SeedKey, Stage
from voxfeed.datasets.stages.expanding import ExpandingStage
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import UsageError
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner


class Matches:
    """Sample i has the rows `rows[starts[i] : stops[i]]`, in the table's order."""

    def __init__(self, parent: Stage, table: Table, fields: list[str], titles: list[str]) -> None:
        self.table = table
        self.sample_keys = {field: column(parent, field) for field in fields}
        self.row_keys = {title: table.columns[title] for title in titles}
        pairs = zip(titles, fields, strict=True)
        codes = row_codes([shared_codes([self.row_keys[title], self.sample_keys[field]]) for title, field in pairs])
        distinct, codes = np.unique(codes, return_inverse=True)
        keys, wanted = np.split(codes, [len(table.lines)])
        # An empty key matches nothing, not even another empty one.
        self.keyed = ~np.logical_or.reduce([cells.empty for cells in self.row_keys.values()])
        rows = np.argsort(keys, kind="stable")
        self.rows = rows[self.keyed[rows]]
        counts = np.bincount(keys[self.keyed], minlength=len(distinct))
        self.stops = np.cumsum(counts)[wanted]
        self.starts = self.stops - counts[wanted]

    def single_rows(self) -> np.ndarray:
        counts = self.stops - self.starts
        problems = []
        if len(missing := np.flatnonzero(counts == 0).tolist()):
            samples = listed((_key(self.sample_keys, index) for index in missing), len(missing), "; ")
            problems.append(
                f"{self.table.name} has no row for {counted(len(missing), 'sample')}: {samples}. {self.example()}"
                "Add the rows, or .filter those samples out before the join."
            )
        if len(doubled := np.flatnonzero(counts > 1).tolist()):
            samples = listed(map(self._with_places, doubled), len(doubled), "; ")
            problems.append(
                f"{self.table.name} has several rows for {counted(len(doubled), 'sample')}: {samples}. Remove the "
                "extra rows, join on more fields, or, if each row is a box or a point, pass boxes='name' or "
                "points='name'."
            )
        if problems:
            raise UsageError("\n".join(problems))
        return self.rows[self.starts]

    def example(self) -> str:
        """A row that no sample has, since it often shows how the two spellings differ."""
        used = np.zeros(len(self.rows) + 1, np.int64)
        np.add.at(used, self.starts, 1)
        np.add.at(used, self.stops, -1)
        rows = self.rows[np.cumsum(used)[:-1] == 0]
        if not len(rows):
            return ""
        row = rows.min()
        return f"No sample has, for example, {_key(self.row_keys, row)} ({self.table.place(row)}). "

    def _with_places(self, index: int) -> str:
        rows = self.rows[self.starts[index] : self.stops[index]]
        return f"{_key(self.sample_keys, index)} ({listed(map(self.table.place, rows), len(rows))})"


def _key(columns: Mapping[str, Sequence[Any]], index: int) -> str:
    return ", ".join(f"{name}={cells[index]!r}" for name, cells in columns.items())


def joined(
    parent: Stage,
    source: Any,
    on: Any,
    boxes: Any,
    points: Any,
    world: Any,
    unit: Any,
    keep: bool,
    rows: Any,
    text: Any,
) -> Stage:
    for name, value in ("boxes", boxes), ("points", points):
        if not isinstance(value, str | None):
            raise UsageError(f"join: {name}= is the name of the new field, such as {name}={name!r}, not {value!r}.")
    if boxes is not None and points is not None:
        raise UsageError("join takes boxes= or points=. For both, join the table twice.")
    if (keep and points is None) or ((world or unit) and boxes is None and points is None):
        raise UsageError("join: world= and unit= go with boxes='name' or points='name', and keep= with points=.")
    names = names_in(on)
    if not names:
        raise UsageError("join needs on=, the field that samples and rows share, such as on='id'.")
    headers = names_in(on.values()) if isinstance(on, Mapping) else names
    wanted, key = Wanted.all_of(headers), boxes if points is None else points
    if key is not None:
        more = BOX_HEADER if points is None else POINT_HEADER
        wanted = Wanted(wanted.names | more.names, wanted.enough + more.enough)
    table = read_table(source, wanted, rows, names_in(text))
    if key is not None and not table.columns:  # An empty file holds no rows, as a bare header does.
        coordinates = ["x1", "y1", "x2", "y2"] if points is None else ["x", "y", "z"]
        table = table._replace(columns=dict.fromkeys([*headers, *coordinates], Column.of(())))
    fields, problems = look_for_fields(parent, names)
    titles = [title for header in headers if (title := find_name(header, table.columns)) is not None]
    problems += [table.no_column(header) for header in headers if find_name(header, table.columns) is None]
    if problems:
        hint = ["Where the two names differ, write on={'field': 'column'}."] if table.columns else []
        raise UsageError("\n".join(problems + hint))
    matches = Matches(parent, table, fields, titles)
    if key is None:
        return JoinStage(parent, table, titles, matches.single_rows())
    meaning = World(table.name, world.upper() if isinstance(world, str) else world, unit)
    if points is None:
        return AnnotationJoinStage(parent, key, BoxTable(table, titles, in_world=bool(world)), matches, meaning)
    return AnnotationJoinStage(parent, key, PointTable(table, titles, bool(world), bool(keep)), matches, meaning)


class JoinStage(RecordStage):
    """Sample i gets the columns of row `rows[i]`."""

    def __init__(self, parent: Stage, table: Table, titles: list[str], rows: np.ndarray) -> None:
        self.parents = (parent,)
        existing = {lower_name(str(name)): name for name in parent.record(0)} if len(parent) else {}
        added: dict[str, Column] = {}
        for title, cells in table.columns.items():
            if title in titles:
                continue
            if (field := existing.get(lower_name(title))) is None:
                added[title] = cells.take(rows)
                continue
            own, given = column(parent, field), cells.take(rows)
            if (differs := np.not_equal(*np.split(shared_codes([own, given]), 2))).any():
                index = int(differs.argmax())
                raise UsageError(
                    f"{table.name}, {table.place(rows[index])}, column {title!r}: {given[index]!r} would replace the "
                    f"field {field}={own[index]!r} of sample {index}. Rename the column or the field."
                )
        self.columns = as_fields(added)
        warn_of_empty_cells(table, added, rows)

    def __repr__(self) -> str:
        return f"join({list(self.columns)})"

    def _fields(self, index: int) -> Record:
        return {name: cells[index] for name, cells in self.columns.items()}

    def column(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else column(self.parents[0], name)

    def record(self, index: int) -> Record:
        return fields_of(self.parents[0], index) | self._fields(index)

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        return as_dict(self.parents[0].make(index, draw, runner), "join") | self._fields(index)

    def parameters(self) -> None:
        return None

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        inputs.add(self._fields(index))


class AnnotationJoinStage(RecordStage):
    """A sample's rows, however many, become the field `key`. A record has them in the table's coordinates."""

    def __init__(self, parent: Stage, key: str, coordinates: CoordinateTable, matches: Matches, world: World) -> None:
        self.parents, self.key, self.coordinates, self.world = (parent,), key, coordinates, world
        self.rows, self.starts, self.stops = matches.rows, matches.starts, matches.stops
        table, filled = matches.table, coordinates.filled_rows()
        kind = coordinates.annotations(filled[:0])._kind
        if len(parent) and key in parent.record(0):
            raise UsageError(f"The samples have a field {key!r} already. Give {kind}= another name.")
        if len(keyless := filled[~matches.keyed[filled]]):
            raise UsageError(
                f"{table.name}: the {kind} on {listed(map(table.place, keyless), len(keyless))} belong to no image, "
                f"since {' or '.join(map(repr, matches.row_keys))} is empty there. Fill it in on every row."
            )
        if len(parent) and len(matches.rows) and not (matches.stops > matches.starts).any():
            raise UsageError(
                f"No row of {table.name} belongs to any sample. The first sample has {_key(matches.sample_keys, 0)}. "
                f"{matches.example()}Make the pattern's field cover the same text, suffix included."
            )
        steps = [stage for stage in parent.walk() if stage.parents and not isinstance(stage, RecordStage)]
        if any(not world.system or stage.is_random or isinstance(stage, ExpandingStage) for stage in steps):
            warn(
                f"{kind.title()} do not follow the steps before their join. Put .join(..., {kind}=) before .map and "
                ".patches."
            )
        warn_of_empty_cells(table, coordinates.titles, filled)

    def __repr__(self) -> str:
        return f"join({[self.key]})"

    def _rows_of(self, index: int) -> np.ndarray:
        return self.rows[self.starts[index] : self.stops[index]]

    def _fields(self, index: int) -> Record:
        return {self.key: self.coordinates.annotations(self._rows_of(index))}

    def column(self, name: str) -> Column:
        return super().column(name) if name == self.key else column(self.parents[0], name)

    def record(self, index: int) -> Record:
        return fields_of(self.parents[0], index) | self._fields(index)

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        sample = as_dict(self.parents[0].make(index, draw, runner), "join")
        volumes = [value for value in sample.values() if isinstance(value, Volume)]
        table = self.coordinates.fitted_to(volumes)
        image = min(volumes, key=lambda v: (v._planar and table.axes == 3, v._label_map, v._target), default=None)
        make = functools.partial(table.annotations, self._rows_of(index), None)
        return sample | {self.key: self.world.placed(make, image, table.axes)}

    def parameters(self) -> None:
        return None

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        inputs.add(self._fields(index))
        if self.world.system:
            inputs.add((self.world.system, self.world.unit, self.coordinates.are_round))
