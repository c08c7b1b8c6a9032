"""Finds the array that is meant in a Zarr hierarchy, and what OME-Zarr says of it."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxfeed.errors import ReadError
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.io import paths
from voxfeed.io.files import File
from voxfeed.io.listing import visible_folders
from voxfeed.memory.sizes import MIB
from voxfeed.util.threads import overlapped

_LONGEST_METADATA = 64 * MIB
_DEEPEST_SEARCH = 6
_MOST_LISTED = 50
_DESCRIPTIONS = ("zarr.json", ".zarray", ".zgroup")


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
        location = paths.join(self.location, path.strip("/"))
        return None if _relative(location, self.location).split("/")[0] in (".", "..") else node_at(location)


class Image(NamedTuple):
    """An array, and the OME-Zarr image of which it is a level, if any."""

    array: Node
    group: Node | None = None
    level: int = 0


def is_store(location: str) -> bool:
    return bool(files_in(location, *_DESCRIPTIONS))


def node_at(location: str) -> Node | None:
    if not (files := files_in(location, *_DESCRIPTIONS)[:1]):
        return None
    metadata = load_json(files[0])
    if metadata.get("zarr_format") == 3:
        return Node(location, metadata, metadata.get("attributes") or {}, tuple(files))
    files += files_in(location, ".zattrs")
    if len(files) == 1 and files[0].is_remote:
        from voxfeed.io.remote.objects import is_denied

        # A denial stands for "not there" only on a server that says it of all that is not there.
        if is_denied(attributes := paths.join(location, ".zattrs")) and not is_denied(
            paths.join(location, "zarr.json")
        ):
            files.append(File.at(attributes))
    return Node(location, metadata, load_json(files[1]) if files[1:] else {}, tuple(files))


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


def files_in(location: str, *names: str) -> list[File]:
    def found(name: str) -> File | None:
        return File.at(path) if paths.is_file(path := paths.join(location, name)) else None

    return list(filter(None, overlapped(found, names) if paths.is_url(location) else map(found, names)))


def _relative(location: str, root: str) -> str:
    return os.path.relpath(paths.split_mark(location)[0], paths.split_mark(root)[0]).replace(os.sep, "/")


def _select(name: str, root: Node, key: str | int | None) -> Node:
    node = root if key is None else root.child(str(key)) or root.child(f"labels/{key}")
    if node is None:
        raise no_such_key(name, key, [] if paths.is_web(root.location) else _listing(root, root))
    if node.is_array or node.multiscale:
        return node
    images = [path for path in _listing(root, node) if "/labels/" not in path] or _listing(root, node)
    if len(images) != 1:
        raise choose_a_key(name, images)
    return _select(name, root, images[0])


def _listing(root: Node, node: Node) -> list[str]:
    images = zip(range(_MOST_LISTED), _images_under(node, _DEEPEST_SEARCH), strict=False)
    return [_relative(image.location, root.location) for _, image in images]


def _images_under(group: Node, depth: int) -> Iterator[Node]:
    if group.is_array or not depth:
        return
    for entry in ["labels"] if group.multiscale else sorted(map(os.path.basename, visible_folders(group.location))):
        if child := group.child(entry):
            if child.multiscale or len(child.metadata.get("shape", ())) >= 2:
                yield child
            yield from _images_under(child, depth - 1)


def _with_parent(array: Node) -> Image:
    """A level that was opened by its own path still has the axes and the scale that its image gives it."""
    location = array.location
    for _ in range(2):
        location = paths.join(location, "..")
        group = node_at(location)
        for level, dataset in enumerate(group.multiscale.get("datasets", ()) if group else ()):
            if paths.join(location, dataset["path"]) == array.location:
                return Image(array, group, level)
    return Image(array)


def load_json(file: File) -> dict[str, Any]:
    try:
        found = json.loads(file.read(0, _LONGEST_METADATA))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ReadError(f"{file.path}: is not a JSON object of at most 64 MiB. If it is truncated, copy it again.")
    return found
