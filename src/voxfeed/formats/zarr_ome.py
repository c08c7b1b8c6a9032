"""What OME-Zarr says of an array's axes and of its place in space.

Up to 0.5 an image has axes, and a scale and a translation for each level and for all. From 0.6 it has named coordinate
systems: each level is mapped to the image's own, and further transformations may lead from there to others.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.axis_names import letters_of
from voxfeed.formats.length_units import common_unit, unit_meta
from voxfeed.formats.zarr_tree import Image
from voxfeed.util.warning import warn_once

Entry = dict[str, Any]


class Geometry(NamedTuple):
    spacing: tuple[float, ...]
    affine: np.ndarray | None
    meta: dict[str, Any]
    doubt: str | None = None


def axis_letters(image: Image, rank: int) -> str | None:
    return (
        _letters(_own_axes(image), rank)
        or letters_of(image.array.metadata.get("dimension_names"), rank)
        or letters_of(image.array.attributes.get("_ARRAY_DIMENSIONS"), rank)
    )


def channel_names(image: Image) -> list[Any]:
    attributes = image.group.attributes if image.group else {}
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # they are optional, and only for display
        return [channel.get("label") for channel in attributes.get("ome", attributes)["omero"]["channels"]]
    return []


def geometry(name: str, image: Image, axes: Axes) -> Geometry:
    if image.group is None:
        return Geometry((1.0, 1.0, 1.0), None, {})
    multiscale, world, rank = image.group.multiscale, _own_axes(image), len(axes.stored_shape)
    units = {axis.get("name"): axis["unit"] for axis in world if "unit" in axis}
    meta = {"levels": len(multiscale["datasets"]), "units": units}
    has_systems = "coordinateSystems" in multiscale
    steps = _steps(multiscale["datasets"][image.level]) + ([] if has_systems else _steps(multiscale))
    matrix = _matrix(name, {"transformations": steps}, rank)
    if matrix is None:
        warn_once(
            "OME transformation",
            f"{name}: its OME transformation is not linear, or is kept in another array, so it has no affine and a "
            "spacing of 1. Give them with affine= or spacing=.",
        )
    if matrix is None or not steps:
        return Geometry((1.0, 1.0, 1.0), None, meta)
    rows = columns = list(axes.spatial(range(rank), -1))[::-1][: 3 - axes.planar]  # of x, y and z
    if has_systems and (onward := _onward(name, image, rank)):
        matrix, world = onward[0] @ matrix, onward[1]
        if (letters := _letters(world, rank)) and ("Z" not in letters) == axes.planar:
            rows = [letters.index(letter) for letter in "XYZ"[: len(columns)]]
    unit, factors = common_unit([world[row].get("unit") if len(world) == rank else None for row in rows])
    affine, count = np.eye(4), len(rows)
    affine[:count, [*range(count), 3]] = matrix[np.ix_(rows, [*columns, rank])] * np.array(factors)[:, None]
    for axis in np.flatnonzero(~affine[:3, :3].any(axis=0)):
        affine[axis, axis] = 1.0
    spacing = tuple([math.hypot(*column) for column in affine[:3, 2::-1].T.tolist()])
    is_placeholder = not unit and np.array_equal(affine, np.eye(4))  # the format demands a scale, known or not
    return Geometry(spacing, affine, meta | unit_meta(unit), "its scale is 1, in no unit" if is_placeholder else None)


def _letters(axes: list[Entry], rank: int) -> str | None:
    space = iter("ZYX"[-sum(axis.get("type") == "space" for axis in axes) :])
    by_name = ["T" if axis.get("type") == "time" else axis.get("name") for axis in axes]
    by_type = [next(space, "C") if axis.get("type") == "space" else axis.get("type") for axis in axes]
    return letters_of(by_name, rank) or letters_of(by_type, rank)


def _steps(holder: Entry) -> list[Entry]:
    return list(holder.get("coordinateTransformations") or ())


def _system_name(end: Any) -> str | None:
    """Drafts of 0.6 give just the name. One with a path is of another image."""
    return end if not isinstance(end, dict) else None if end.get("path") else end.get("name")


def _systems(image: Image) -> tuple[str | None, dict[str | None, list[Entry]]]:
    """The name of the image's own coordinate system, and the axes of each."""
    multiscale = image.group.multiscale if image.group else {}
    systems = {system.get("name"): system["axes"] for system in multiscale.get("coordinateSystems") or ()}
    steps = _steps(multiscale["datasets"][image.level]) if systems else []
    own = _system_name(steps[-1].get("output")) if steps else None
    return own if own in systems else next(iter(systems), None), systems


def _own_axes(image: Image) -> list[Entry]:
    own, systems = _systems(image)
    if systems or not image.group:
        return systems.get(own, [])
    axes = image.group.multiscale.get("axes", "tczyx")  # they were fixed until 0.3
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]


def _onward(name: str, image: Image, rank: int) -> tuple[np.ndarray, list[Entry]] | None:
    """The way on from the image's own system, and the axes there, if there is just one and it is linear."""
    assert image.group
    own, systems = _systems(image)
    ways = [
        (step, axes)
        for step in _steps(image.group.multiscale)
        if _system_name(step.get("input")) == own and (axes := systems.get(_system_name(step.get("output"))))
    ]
    if len(ways) != 1 or len(ways[0][1]) != rank or (matrix := _matrix(name, ways[0][0], rank)) is None:
        return None
    return matrix, ways[0][1]


def _matrix(name: str, step: Entry, rank: int) -> np.ndarray | None:
    """In homogeneous coordinates, in the order of the axes. None if it cannot be told."""

    def numbers(field: str, *shape: int) -> np.ndarray:
        if (found := np.array(step[field], float)).shape != shape:
            raise ReadError(f"{name}: its OME {field} does not have {rank} numbers, one an axis. Fix it.")
        return found

    matrix = np.eye(rank + 1)
    if step.get("type") == "bijection":
        return _matrix(name, step["forward"], rank)
    if "transformations" in step and step.get("type") != "byDimension":
        for inner in step["transformations"]:
            if (following := _matrix(name, inner, rank)) is None:
                return None
            matrix = following @ matrix
    elif "scale" in step or "translation" in step:
        matrix[:rank, :rank] = np.diag(numbers("scale", rank)) if "scale" in step else np.eye(rank)
        matrix[:rank, rank] = numbers("translation", rank) if "translation" in step else 0
    elif "affine" in step:
        matrix[:rank] = numbers("affine", rank, rank + 1)
    elif "rotation" in step:
        matrix[:rank, :rank] = numbers("rotation", rank, rank)
    elif isinstance(step.get("mapAxis"), list):
        matrix[:rank] = matrix[numbers("mapAxis", rank).astype(int)]
    elif step.get("type") != "identity":
        return None
    return matrix
