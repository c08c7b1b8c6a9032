"""The files of boxes that have no header, YOLO's and Pascal VOC's, as tables."""

import math
import re
from typing import NamedTuple
from xml.etree import ElementTree

from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.records.tables.table import Table
from voxfeed.errors import ReadError

_YOLO_START = re.compile(r"\s*\S+[ \t]+[-+]?\.?\d").match
_YOLO_COLUMNS = ("label", "cx", "cy", "w", "h", "score")
_YOLO_SLACK = 0.05  # tools round, and let boxes reach over the edge
_VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class BoxFile(NamedTuple):
    table: Table
    in_shares: bool = False  # of the image's width and height
    size: tuple[float, float] | None = None  # the (Y, X) of the image, where the file says


def starts_as_yolo(text: str) -> bool:
    return _YOLO_START(text) is not None


def read_yolo(name: str, text: str) -> BoxFile:
    """A line is a class, a centre and a size, and in a prediction a score."""
    rows = {line: words for line, row in enumerate(text.splitlines(), 1) if (words := row.partition("#")[0].split())}
    width = 6 if len(next(iter(rows.values()), ())) == 6 else 5
    values = []
    for line, words in rows.items():
        place, numbers = f"{name}, line {line}", list(map(_number, words))
        if len(words) != width or not all(map(math.isfinite, numbers)) or numbers[0] % 1 or not 0 <= numbers[0] < 1e9:
            raise ReadError(
                f"{place}: {' '.join(words)!r:.80} is no YOLO box, which is a class number, cx, cy, width and height, "
                "and on all lines or none a score. Correct it, export boxes without outlines or key points, or, if "
                "this is a table, separate its cells by commas and add a header such as x1,y1,x2,y2."
            )
        if not all(-_YOLO_SLACK <= share <= 1 + _YOLO_SLACK for share in numbers[1:5]) or min(numbers[3:5]) < 0:
            raise ReadError(
                f"{place}: {' '.join(words)!r:.80} is not in shares of the image, from 0 to 1, as a YOLO box is. If "
                "these are pixels, separate the cells by commas and add a header such as label,cx,cy,w,h."
            )
        values.append([int(numbers[0]), *numbers[1:]])
    return BoxFile(_table(name, _YOLO_COLUMNS[:width], values, list(rows), "line"), in_shares=True)


def read_voc(name: str, data: bytes) -> BoxFile:
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ReadError(f"{name}: this is not valid XML ({error}). Correct it, or export it again.") from error
    if root.tag != "annotation":
        raise ReadError(f"{name}: starts with <{root.tag}>, not with Pascal VOC's <annotation>. Export it as VOC.")
    # The challenge's own files count pixels from 1, the last included. Labelling tools write the corners as they are.
    source = " ".join(root.findtext(f"source/{tag}", "") for tag in ("database", "annotation"))
    first = 1 if re.search(r"VOC ?20\d\d", source) else 0
    rows = []
    for number, item in enumerate(root.findall("object"), 1):
        texts = {tag: item.findtext(f"bndbox/{tag}") for tag in _VOC_CORNERS}
        x1, y1, x2, y2 = corners = list(map(_number, texts.values()))
        label = item.findtext("name", "").strip()
        if not (label and all(map(math.isfinite, corners))):
            raise ReadError(
                f"{name}, object {number}: needs a <name> and a <bndbox> of four numbers, but has {label!r} and "
                f"{texts!r:.120}. Correct it, or remove the object."
            )
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
        rows.append([x1 - first, y1 - first, x2, y2, label, int(is_difficult)])
    table = _table(name, (*_VOC_CORNERS, "label", "difficult"), rows, list(range(1, len(rows) + 1)), "object")
    height, width = (_number(root.findtext(f"size/{tag}")) for tag in ("height", "width"))
    return BoxFile(table, size=(height, width) if height > 0 and width > 0 else None)


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan


def _table(name: str, titles: tuple[str, ...], rows: list[list], places: list[int], unit: str) -> Table:
    return Table(name, {title: Column.of([row[n] for row in rows]) for n, title in enumerate(titles)}, places, unit)
