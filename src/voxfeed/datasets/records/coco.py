"""A COCO file's images, boxes and outlines, checked and held in a few arrays."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.records.columns import Column, identity
from voxfeed.datasets.records.tables.coordinates import warn_of_shares
from voxfeed.errors import ReadError
from voxfeed.formats.drawn import Shapes
from voxfeed.formats.geojson import read_json
from voxfeed.formats.polygons import Polygons
from voxfeed.formats.runs import Runs, edges_of_counts
from voxfeed.io.files import File
from voxfeed.volume.boxes import Boxes


class Coco:
    """Annotations are sorted by image, and within one keep the file's order."""

    def __init__(self, path: str) -> None:
        file = File.at(path)
        self.name, whole = file.path, read_json(file)
        if not isinstance(whole, dict) or not whole.get("images"):
            raise ReadError(f'{self.name}: has no list of "images", so it is no COCO dataset. Give its annotations.')
        images = self._list(whole, "images", "id", "file_name")
        annotations = self._list(whole, "annotations", "image_id", "category_id", "bbox")
        self.ids, self.file_names = (Column.of([image[key] for image in images]) for key in ("id", "file_name"))
        self.sizes = [_size(image.get("height"), image.get("width")) for image in images]
        owners = self._owners(annotations)
        self._rows = np.argsort(owners, kind="stable")
        self._firsts = np.searchsorted(owners[self._rows], np.arange(len(images) + 1))
        self._annotation_ids = Column.of([annotation.get("id") for annotation in annotations])
        self._corners = self._boxes(annotations)
        self._labels, self._names = self._categories(whole, annotations)
        self._crowds = np.array([annotation.get("iscrowd") in (1, "1") for annotation in annotations], np.int64)
        self._take_outlines(annotations, owners)

    def _place(self, row: int) -> str:
        return f"{self.name}, annotations[{row}] (id {self._annotation_ids[row]!r})"

    def _list(self, whole: dict[str, Any], key: str, *needed: str) -> list[dict[str, Any]]:
        entries = whole.get(key) or []
        for row, entry in enumerate(entries if isinstance(entries, list) else [None]):
            if not isinstance(entry, dict) or None in map(entry.get, needed):
                raise ReadError(f"{self.name}, {key}[{row}]: needs {list(needed)}, but is {entry!r:.120}. Correct it.")
        return entries

    def _owners(self, annotations: list[dict[str, Any]]) -> np.ndarray:
        numbers: dict[str, int] = {}
        for number, value in enumerate(self.ids):
            if (first := numbers.setdefault(identity(value), number)) != number:
                raise ReadError(f"{self.name}: images[{first}] and images[{number}] have the id {value!r}. Change one.")
        owners = np.array([numbers.get(identity(annotation["image_id"]), -1) for annotation in annotations], np.int64)
        for row in np.flatnonzero(owners < 0)[:1].tolist():
            entry = annotations[row]
            raise ReadError(
                f"{self.name}, annotations[{row}] (id {entry.get('id')!r}): no image has the id {entry['image_id']!r}. "
                "Add the image, or remove the annotation."
            )
        return owners

    def _boxes(self, annotations: list[dict[str, Any]]) -> np.ndarray:
        boxes = np.empty((len(annotations), 4))
        for row, annotation in enumerate(annotations):
            box = _numbers(annotation["bbox"])
            if len(box) != 4 or box[2] < 0 or box[3] < 0:
                raise ReadError(
                    f"{self._place(row)}: its bbox, {annotation['bbox']!r:.80}, is not x, y, width and height. "
                    "Correct it, or remove the annotation."
                )
            boxes[row] = box
        warn_of_shares(self.name, boxes, "annotations[{}]".format)
        boxes[:, 2:] += boxes[:, :2]
        return boxes

    def _categories(
        self, whole: dict[str, Any], annotations: list[dict[str, Any]]
    ) -> tuple[np.ndarray, dict[int, str]]:
        names = {identity(entry["id"]): str(entry["name"]) for entry in self._list(whole, "categories", "id", "name")}
        labels = [identity(annotation["category_id"]) for annotation in annotations]
        for label in dict.fromkeys(labels):
            if (names and label not in names) or not label.removeprefix("-").isdecimal() or len(label) > 18:
                raise ReadError(
                    f"{self._place(labels.index(label))}: its category_id, {label!r}, is not the number of one of the "
                    '"categories". Correct it, or add the category.'
                )
        return np.array(list(map(int, labels)), np.int64), {int(each): names.get(each, each) for each in set(labels)}

    def _take_outlines(self, annotations: list[dict[str, Any]], owners: np.ndarray) -> None:
        self._runs: dict[int, np.ndarray] = {}
        rings, counts = [], np.zeros(len(annotations) + 1, np.int64)
        for row, annotation in enumerate(annotations):
            outline = annotation.pop("segmentation", None) or []
            if isinstance(outline, Mapping):
                self._runs[row] = self._edges(outline, row, int(owners[row]))
                continue
            for ring in outline if isinstance(outline, list) else [outline]:
                if len(points := _numbers(ring)) < 6 or len(points) % 2:
                    raise ReadError(
                        f"{self._place(row)}: a polygon is a list of x, y for 3 or more points, not {ring!r:.80}. "
                        "Correct it, or remove it."
                    )
                rings.append(points.astype(np.float32))
            counts[row + 1] = len(outline)
        self._points = np.concatenate([np.empty(0, np.float32), *rings]).reshape(-1, 2)
        self._first_points, self._first_rings = np.cumsum([0, *map(len, rings)]) // 2, np.cumsum(counts)
        self.has_outlines = bool(rings or self._runs)
        self.most_instances = int(np.diff(self._firsts).max())

    def _edges(self, runs: Mapping[str, Any], row: int, image: int) -> np.ndarray:
        given = _numbers(runs.get("size"))
        size = _size(*given.tolist()) if len(given) == 2 else None
        self.sizes[image] = self.sizes[image] or size
        if size is None or size != self.sizes[image]:
            raise ReadError(
                f"{self._place(row)}: its mask's size is {runs.get('size')!r:.40}, but the height and width of its "
                f"image are {self.sizes[image]}. Encode the mask again."
            )
        return edges_of_counts(runs.get("counts"), math.prod(size), self._place(row))

    def _rows_of(self, image: int) -> np.ndarray:
        return self._rows[self._firsts[image] : self._firsts[image + 1]]

    def boxes(self, image: int) -> Boxes:
        rows = self._rows_of(image)
        labels = self._labels[rows]
        names = np.array([self._names[label] for label in labels.tolist()], np.str_)
        columns = {"label": labels, "name": names, "iscrowd": self._crowds[rows]}
        instances = {"instance": np.arange(1, len(rows) + 1)} if self.has_outlines else {}
        return Boxes._from_state(self._corners[rows], columns | instances)

    def layers(self, image: int) -> list[Shapes]:
        """The outlines, labelled from 1 in the order of the boxes."""
        layers: list[Shapes] = []
        numbered = enumerate(self._rows_of(image).tolist(), 1)
        for are_runs, group in itertools.groupby(numbered, lambda pair: pair[1] in self._runs):
            values, rows = zip(*group, strict=True)
            if are_runs:
                layers.append(Runs([self._runs[row] for row in rows], (1, *(self.sizes[image] or ())), True, values))
                continue
            rings, starts = [range(*self._first_rings[row : row + 2]) for row in rows], self._first_points
            outlines = [[self._points[starts[ring] : starts[ring + 1]]] for own in rings for ring in own]
            layers.append(Polygons(outlines, np.repeat(values, list(map(len, rings)))))
        return layers


def _size(height: Any, width: Any) -> tuple[int, int] | None:
    is_given = all(isinstance(n, int | float) and 0 < n < 1e9 for n in (height, width))
    return (int(height), int(width)) if is_given else None


def _numbers(values: Any) -> np.ndarray:
    """Empty unless it is a flat list of finite numbers."""
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
    return numbers if numbers.ndim == 1 and np.abs(numbers).max(initial=0) < 1e9 else np.empty(0)
