"""Adds labels that are shipped apart from their images: a COCO file's, and a table's run-length masks."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import RecordStage, as_dict, column, describe, fields_of, find_fields, names_in
from voxfeed.datasets.records.coco import Coco
from voxfeed.datasets.records.columns import Column, natural_ranks
from voxfeed.datasets.records.tables.boxes import require_size
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import Wanted, find_name
from voxfeed.datasets.stage import Inputs, Record, SeedKey, Stage
from voxfeed.datasets.stages.files import TableStage
from voxfeed.datasets.stages.join import Matches
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import MissingFileError, ReadError, UsageError
from voxfeed.formats.runs import Runs, edges_of_pairs
from voxfeed.util.tags import Tag
from voxfeed.volume.label_maps import checked_label, drawn, is_by_columns, label_dtype, size_of_grid
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner


class CocoStage(RecordStage):
    _tag = Tag("CocoStage")

    def __init__(self, path: Any, root: Any, options: dict[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"from_coco takes the path of a JSON file, not {path!r:.80}.")
        self.coco = coco = Coco(os.path.expanduser(path))
        images = {"id": list(coco.ids), "file_name": list(coco.file_names)}
        try:
            self.parents = (TableStage(images, {"image": "{file_name}"}, root, (), (), (), options),)
        except MissingFileError as error:
            raise MissingFileError(f'{coco.name}: some of its "images" are not under {root}. {error}') from None

    def __repr__(self) -> str:
        return f"from_coco({os.path.basename(self.coco.name)!r})"

    def column(self, name: str) -> Column:
        return super().column(name) if name == "boxes" else column(self.parents[0], name)

    def record(self, index: int) -> Record:
        return fields_of(self.parents[0], index) | {"boxes": self.coco.boxes(index)}

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        coco, sample = self.coco, self.parents[0].make(index, draw, runner)
        require_size(f"{coco.name}, images[{index}]", coco.sizes[index], sample["image"])
        labels: Record = {"boxes": coco.boxes(index)}
        if coco.has_outlines:
            labels["mask"] = drawn(coco.name, sample["image"], coco.layers(index), largest=coco.most_instances)
        return sample | labels

    def parameters(self) -> Any:
        return self.coco.has_outlines, label_dtype(self.coco.most_instances).str

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        inputs.add((self.coco.boxes(index), [layer.digest for layer in self.coco.layers(index)]))


class RunsStage(RecordStage):
    """A sample's rows, however many, become one label map on the grid of its field `like`."""

    _tag = Tag("RunsStage")

    def __init__(
        self, parent: Stage, table: Any, on: Any, runs: str, order: str, like: str, into: str, label: Any, z: Any
    ) -> None:
        self.parents, self.by_columns, self.like, self.into = (parent,), is_by_columns(order), like, into
        if not names_in(on) or len(names_in([runs, like, into, *names_in(label), *names_in(z)])) > 5:
            raise UsageError("join_rle takes on=, as .join does, and one name for each of runs=, label= and z=.")
        keys = names_in(on.values() if isinstance(on, Mapping) else on)
        headers = [*keys, runs, *names_in(label), *names_in(z)]
        table = read_table(table, Wanted.all_of(headers), text=[runs])
        if missing := [table.no_column(header) for header in headers if find_name(header, table.columns) is None]:
            raise UsageError("\n".join(missing))
        titles = {header: find_name(header, table.columns) or header for header in headers}
        if len(parent) and into in fields_of(parent, 0):
            raise UsageError(f"The samples have a field {into!r} already. Give into= another name.")
        if any(stage.parents and not isinstance(stage, RecordStage) for stage in parent.walk()):
            raise UsageError("Runs count the pixels of the image as stored. Put .join_rle before .map and .patches.")
        matches = Matches(parent, table, find_fields(parent, names_in(on), "join_rle"), [titles[key] for key in keys])
        if len(rowless := np.flatnonzero(matches.stops == matches.starts).tolist()):
            samples = listed((describe(parent, index) for index in rowless), len(rowless), "; ")
            report = f"{table.name} has no row for {counted(len(rowless), 'sample')}: {samples}. {matches.example()}"
            if len(rowless) == len(parent):
                raise UsageError(f"{report}Make the pattern's field cover the same text, suffix included.")
            warn(f"{report}Their masks are empty. If that is right, give each a row with an empty cell.")
        self.table = table._replace(columns={})
        self.rows, self.starts, self.stops = matches.rows, matches.starts, matches.stops
        self.runs = table.columns[titles[runs]]
        self.slices = table.columns[titles[z]] if z else None
        self.labels = np.ones(len(table.lines), np.int64)
        for row in self.rows.tolist():
            if self.slices is not None and self.slices[row] is None:
                raise ReadError(f"{self._place(row)}: column {z!r} is empty. Fill in the slice.")
            if label and self.runs[row]:
                self.labels[row] = checked_label(table.columns[titles[label]][row], self._place(row))
        self.largest = int(self.labels.max(initial=1))

    def __repr__(self) -> str:
        return f"join_rle({self.into!r})"

    def _place(self, row: int) -> str:
        return f"{self.table.name}, {self.table.place(row)}"

    def _rows_of(self, index: int) -> tuple[list[int], list[int]]:
        """The sample's rows, and the slice of each."""
        rows = self.rows[self.starts[index] : self.stops[index]].tolist()
        planes = [0] * len(rows) if self.slices is None else natural_ranks([self.slices[row] for row in rows]).tolist()
        return rows, planes

    def column(self, name: str) -> Column:
        return column(self.parents[0], name)

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        sample = as_dict(self.parents[0].make(index, draw, runner), "join_rle")
        if not isinstance(image := sample.get(self.like), Volume):
            raise UsageError(f"join_rle: like={self.like!r} is no image among the fields {list(sample)}.")
        size, (rows, planes) = size_of_grid(image), self._rows_of(index)
        if rows and max(planes) + 1 != size[0]:
            raise UsageError(
                f"{self._place(rows[0])}: its sample's rows are for {counted(max(planes) + 1, 'slice')}, but {image} "
                f"has {size[0]}. Name the column that orders the slices with z=, and give each slice a row."
            )
        masks = [edges_of_pairs(self.runs[row], size[1] * size[2], self._place(row)) for row in rows]
        layer = Runs(masks, size, self.by_columns, self.labels[rows], planes)
        return sample | {self.into: drawn(self.table.name, image, [layer], largest=self.largest)}

    def parameters(self) -> Any:
        return self.by_columns, self.like, self.into, label_dtype(self.largest).str

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        rows, planes = self._rows_of(index)
        inputs.add(([self.runs[row] for row in rows], planes, self.labels[rows].tolist()))
