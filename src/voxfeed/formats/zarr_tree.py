"""Finds the array that is meant in a Zarr hierarchy, and what OME-Zarr says of it."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxfeed.errors import ReadError
from voxfeed.formats.files import File
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.memory.sizes import MIB

_LONGEST_METADATA = 64 * MIB
_DEEPEST_SEARCH = 6
_MOST_LISTED = 50


class Node(NamedTuple):
    """A group or an array. `files[0]` holds `metadata`."""

    location: str
    metadata: dict[str, Any]
    attributes: dict[str, Any]
    files: tuple[File, ...]

    @property
    def is_array(self) -> bool:
        return "shape" in self.metadata

    @property
    def multiscale(self) -> dict[str, Any]:
        """The OME description of the image that this group is, or an empty dict."""
        ome = self.attributes.get("ome")
        found = (ome if isinstance(ome, dict) else self.attributes).get("multiscales")
        return found[0] if found and isinstance(found, list) and not self.is_array else {}

    def child(self, path: str) -> "Node | None":
        location = os.path.normpath(os.path.join(self.location, path.strip("/")))
        return node_at(location) if location.startswith(os.path.join(self.location, "")) else None


class Image(NamedTuple):
    """An array, and the OME-Zarr image of which it is a level, if any."""

    array: Node
    group: Node | None = None
    level: int = 0


def node_at(location: str) -> Node | None:
    def found(*names: str) -> list[File]:
        return [File.at(path) for name in names if os.path.isfile(path := os.path.join(location, name))]

    if not (files := found("zarr.json", ".zarray", ".zgroup")[:1]):
        return None
    metadata = _load(files[0])
    if metadata.get("zarr_format") == 3:
        return Node(location, metadata, metadata.get("attributes") or {}, tuple(files))
    files += found(".zattrs")
    return Node(location, metadata, _load(files[1]) if files[1:] else {}, tuple(files))


def find_image(name: str, root: Node, key: str | int | None, level: int) -> Image:
    node = _select(name, root, key)
    levels = node.multiscale.get("datasets", [None])
    if level >= len(levels):
        raise ReadError(f"{name}: has no level={level}. Its levels are 0 to {len(levels) - 1}.")
    if node.is_array:
        return _with_parent(node)
    array = node.child(levels[level]["path"])
    if array is None or not array.is_array:
        raise ReadError(
            f"{name}: level {level} should be the array {levels[level]['path']!r}, which is missing. "
            "Copy the whole store, or choose another level=."
        )
    return Image(array, node, level)


def _select(name: str, root: Node, key: str | int | None) -> Node:
    node = root if key is None else root.child(str(key)) or root.child(f"labels/{key}")
    if node is None:
        raise no_such_key(name, key, _listing(root, root))
    if node.is_array or node.multiscale:
        return node
    images = [path for path in _listing(root, node) if "/labels/" not in path] or _listing(root, node)
    if len(images) != 1:
        raise choose_a_key(name, images)
    return _select(name, root, images[0])


def _listing(root: Node, node: Node) -> list[str]:
    images = zip(range(_MOST_LISTED), _images_under(node, _DEEPEST_SEARCH), strict=False)
    return [os.path.relpath(image.location, root.location).replace(os.sep, "/") for _, image in images]


def _images_under(group: Node, depth: int) -> Iterator[Node]:
    if group.is_array or not depth:
        return
    for entry in ["labels"] if group.multiscale else sorted(os.listdir(group.location)):
        if child := group.child(entry):
            if child.multiscale or len(child.metadata.get("shape", ())) >= 2:
                yield child
            yield from _images_under(child, depth - 1)


def _with_parent(array: Node) -> Image:
    """A level that was opened by its own path still has the axes and the scale that its image gives it."""
    location = array.location
    for _ in range(2):
        location = os.path.dirname(location)
        group = node_at(location)
        for level, dataset in enumerate(group.multiscale.get("datasets", ()) if group else ()):
            if os.path.normpath(os.path.join(location, dataset["path"])) == array.location:
                return Image(array, group, level)
    return Image(array)


def _load(file: File) -> dict[str, Any]:
    try:
        found = json.loads(file.read(0, _LONGEST_METADATA))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ReadError(f"{file.path}: is not a JSON object of at most 64 MiB. If it is truncated, copy it again.")
    return found
