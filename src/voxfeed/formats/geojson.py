"""The outlines in GeoJSON, as QuPath, shapely and GeoPandas give it, or in plain arrays."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from voxfeed.errors import ReadError, UsageError
from voxfeed.formats.array import as_numpy
from voxfeed.io.files import File

_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
_CLASS_PROPERTIES = ("classification", "class", "label", "name")


class Feature(NamedTuple):
    """One object. Each of its polygons is a list of rings. A point or a line has none."""

    place: str
    polygons: list[list[Any]]
    properties: Mapping[str, Any]
    plane: Mapping[str, Any] | None  # QuPath's "z" and "t". None for an array, which cannot say.

    @property
    def class_name(self) -> Any:
        """QuPath's classification, or else the first of the usual properties."""
        value = next((self.properties[key] for key in _CLASS_PROPERTIES if self.properties.get(key) is not None), None)
        if isinstance(value, Mapping):
            value = value.get("name", value.get("names"))
        return ": ".join(map(str, value)) if isinstance(value, list | tuple) else value


def read_json(file: File) -> Any:
    try:
        return json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        raise ReadError(f"{file.path}: this is not valid JSON ({error}). Correct it, or export it again.") from error


def features_in(source: Any, name: str) -> list[Feature]:
    """`source` is GeoJSON, one (N, 2) array, or a list of either."""
    source = as_numpy(getattr(source, "__geo_interface__", source))
    if isinstance(source, Mapping):
        source = source.get("features") if source.get("type") == "FeatureCollection" else [source]
    try:
        items = [as_numpy(getattr(item, "__geo_interface__", item)) for item in source]
    except TypeError:
        raise UsageError(f"{name}: polygons are (N, 2) arrays of x, y, or GeoJSON, not {source!r:.80}.") from None
    if items and _is_point(items[0]):
        items = [source]
    return [_feature(item, f"{name}, polygon {number}") for number, item in enumerate(items)]


def _is_point(item: Any) -> bool:
    try:
        return not isinstance(item, Mapping | str) and not getattr(item[0], "ndim", hasattr(item[0], "__len__"))
    except (TypeError, IndexError):
        return False


def _feature(item: Any, place: str) -> Feature:
    try:
        if not isinstance(item, Mapping):
            return Feature(place, [[_ring(item, place)]], {}, None)
        geometry = item["geometry"] if item["type"] == "Feature" else item
        if geometry is None:
            return Feature(place, [], {}, {})
        properties, plane = dict(item.get("properties") or {}), dict(geometry.get("plane") or {})
        return Feature(place, list(_polygons(geometry, place)), properties, plane)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise ReadError(
            f"{place}: {item!r:.80} is neither rows of x, y nor a GeoJSON feature or geometry. Correct or remove it."
        ) from None


def _polygons(geometry: Mapping[str, Any], place: str) -> Iterator[list[Any]]:
    if (kind := geometry["type"]) == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part, place)
    elif kind not in _WITHOUT_AREA:
        coordinates = geometry["coordinates"]
        for rings in {"Polygon": [coordinates], "MultiPolygon": coordinates}[kind]:
            if len(rings):
                yield [_level(_ring(ring, place)) for ring in rings]


def _ring(points: Any, place: str) -> Any:
    if len(points) < 3:
        raise ReadError(f"{place}: an outline needs 3 or more rows of x, y, not {points!r:.80}. Correct or remove it.")
    return points


def _level(points: Any) -> Any:
    """GeoJSON's points may have a height."""
    return [point[:2] for point in points] if len(points[0]) == 3 else points
