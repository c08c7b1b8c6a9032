"""Files of boxes, one for each image."""

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.records.tables.box_formats import BoxFile, read_voc, read_yolo, starts_as_yolo
from voxfeed.datasets.records.tables.coordinates import (
    BOX_HEADER,
    BoxTable,
    CoordinateTable,
    Kinds,
    array_of,
    box_layout,
    wider,
)
from voxfeed.datasets.records.tables.delimited import as_utf8
from voxfeed.datasets.records.tables.frames import parquet_header
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import loose_name
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.io.files import File
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.volume import Volume

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xml")
_SURVEYED = 500


def is_box_file(path: str) -> bool:
    if path.lower().endswith((".parquet", ".pq")):
        return box_layout(set(map(loose_name, parquet_header(path)))) is not None
    if path.lower().endswith(".xml"):  # other XML may be an image's header, for a reader of the user's
        with contextlib.suppress(ReadError):
            return b"<annotation" in File.at(path).read(0, 4096).replace(b"\0", b"")
    return has_box_suffix(path)


def has_box_suffix(path: str) -> bool:
    return path.lower().endswith(_TEXT_SUFFIXES)


class BoxForm(NamedTuple):
    """What all of a pattern's files give, the empty ones too."""

    kinds: Kinds
    axes: int = 2

    def no_boxes(self) -> Boxes:
        columns = {name: array_of([], kind) for name, kind in self.kinds.items()}
        return Boxes._from_state(np.empty((0, 2 * self.axes)), columns)


def _read_file(path: str) -> BoxFile:
    if path.lower().endswith((".xml", ".txt")):
        data = (file := File.at(path)).read(0, file.size)
        if path.lower().endswith(".xml"):
            return read_voc(file.path, data)
        text = as_utf8(file.path, data).decode()
        headers = (set(map(loose_name, re.split('[,;\t|"]', line))) for line in text.splitlines()[:100])
        if starts_as_yolo(text) and not any(map(box_layout, headers)):
            return read_yolo(file.path, text)
    return BoxFile(read_table(path, BOX_HEADER))


def require_size(place: str, size: tuple[float, float] | None, image: Volume) -> None:
    """Labels that were drawn at another size would miss their objects."""
    if size is not None and size != image.shape[-2:]:
        hint = " If EXIF turns the picture, add display=True." if size[::-1] == image.shape[-2:] else ""
        raise ReadError(
            f"{place}: is for an image {size[1]:g} wide and {size[0]:g} high, but its image is {image}. Use the images "
            f"that were labelled, or correct the size and the coordinates.{hint}"
        )


def survey_box_files(path_of: Callable[[int], str], count: int) -> tuple[BoxForm, list[str]]:
    """The columns that a dataset's box files have between them, and what is wrong with those that were read.

    Of many files only an even spread is read, and then as many more as it takes to see one box.
    """
    kinds: Kinds = {}
    problems: list[str] = []
    unlabelled: list[str] = []
    step, seen_box, axes = -(-count // _SURVEYED), False, 2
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
            seen_box, axes = seen_box or len(rows) > 0, max(axes, table.axes)
            for name, kind in table.kinds.items():
                kinds[name] = wider(kinds.get(name, kind), kind)
                if table.columns[name].empty[rows].any():
                    unlabelled.append(f"{name!r} in {path_of(index)}")
        if seen_box or problems:
            break
    if unlabelled:
        places = listed(unlabelled, len(unlabelled))
        warn(f"Empty cells, which are None, stand in {counted(len(unlabelled), 'column')} of boxes: {places}.")
    return BoxForm(kinds, axes), problems


def box_file_table(path: str) -> BoxTable:
    """For its columns. Its corners may be shares."""
    file = _read_file(path)
    return BoxTable(file.table, in_shares=file.in_shares)


def box_values(source: Any, name: str) -> list[Any] | None:
    """One column of what a record has: annotations, or the paths of files of boxes. None if it is neither."""
    if isinstance(source, Annotations):
        return list(source.columns[name].tolist()) if name in source.columns else [None] * len(source)
    if isinstance(source, list):
        parts = [box_values(part, name) for part in source]
        return None if None in parts else [value for part in parts for value in part or ()]
    if not (isinstance(source, str) and is_box_file(source)):
        return None
    table = box_file_table(source)
    return box_values(table.annotations(table.filled_rows()), name)


def read_box_file(path: str, form: BoxForm, sample: Mapping[str, Any]) -> Boxes:
    """The boxes belong to the sample's first image."""
    file, kinds = _read_file(path), form.kinds
    if not file.table.columns:
        return form.no_boxes()
    table: CoordinateTable = BoxTable(file.table, in_shares=file.in_shares)
    volumes = [value for value in sample.values() if isinstance(value, Volume)]
    if volumes:
        image = min(volumes, key=lambda volume: volume.label_map)
        require_size(path, file.size, image)
        if (flat := table.fitted_to(volumes)) is not table:
            table, kinds = flat, flat.kinds | kinds
        if file.in_shares:
            table.values = (table.values.clip(0, 1) * (image.shape[:-3:-1] * 2)).astype(np.float32)
    elif file.in_shares:
        raise ReadError(f"{path}: YOLO boxes are shares of an image, but the sample has none. Add its pattern.")
    if extra := [name for name in table.columns if name not in kinds]:
        warn(f"{path}: the other box files lack the columns {extra}, so they are left out. Add them to every file.")
    return table.annotations(table.filled_rows(), kinds)
