"""Opening what was found, and reading it to find damage."""

import os
from typing import Any

import voxfeed as vf
from voxfeed.cli.inspection.items import Found, Item, is_centred_in, open_parts
from voxfeed.cli.inspection.naming import suffix_of
from voxfeed.datasets.progress import for_each
from voxfeed.errors import MemoryBudgetError, ReadError, VoxfeedError
from voxfeed.formats.stack import IMAGE_SUFFIXES
from voxfeed.io.chunks import ChunkCache
from voxfeed.io.paths import common_path, is_url, relative_path
from voxfeed.memory.budget import Budget
from voxfeed.memory.limits import require_memory
from voxfeed.memory.sizes import GIB, MIB
from voxfeed.util.progress import with_progress
from voxfeed.util.windows import tiles, whole
from voxfeed.volume.grids import common_grid
from voxfeed.volume.plan.execute import fetch
from voxfeed.volume.plan.workspace import Workspace

CHECKED_BYTES = GIB
_SUFFIXES = {
    *IMAGE_SUFFIXES,
    ".nrrd",
    ".nhdr",
    ".mha",
    ".mhd",
    ".mrc",
    ".mgh",
    ".mgz",
    ".h5",
    ".hdf5",
    ".hdr",
    ".parquet",
    ".fit",
    *(".czi", ".nd2", ".lif", ".b2nd"),
}


def survey(found: Found, options: dict[str, Any]) -> None:
    """Reads headers. Drops the files that are part of another image, or no image at all."""
    items = found.items
    root = common_path([os.path.dirname(item.path) for item in items])
    for item in items:
        item.name = relative_path(item.path, root)
    for_each(lambda at: _open(items[at], options), len(items), "Reading headers")
    opened = [item for item in items if item.volume is not None]
    suffixes = _SUFFIXES | {_kind(item.path) for item in opened} - {""}
    taken: set[str] = set()
    kept = set()
    for item in [*opened, *(item for item in items if item.volume is None)]:
        if not item.is_wanted and item.path in taken:
            continue
        if item.volume is not None:
            taken.update(file.path for file in files_of(item.volume))
        elif not item.is_wanted and _kind(item.path) not in suffixes:
            found.ignored.append(item.name)
            continue
        kept.add(id(item))
    found.items = [item for item in items if id(item) in kept]
    if not found.items:
        raise ReadError(items[0].error if len(items) == 1 else f"{root}: holds no image of a known format.")
    for item in with_progress(found.items, len(found.items), "Reading label maps"):
        if item.volume is not None and item.label_parts:
            _open_label(item, item.volume, found.notes)


def _kind(path: str) -> str:
    return suffix_of(path).removeprefix(".ome").removesuffix(".gz")


def _open(item: Item, options: dict[str, Any]) -> None:
    try:
        item.volume, item.finest = (None, None) if item.error else open_parts(item.parts, **options)
    except VoxfeedError as error:
        item.error = str(error)


def _open_label(item: Item, image: vf.Volume, notes: list[str]) -> None:
    """A label map that was asked for and does not fit is a failure. One that was guessed is only a note."""
    try:
        label, _ = open_parts(item.label_parts, label_map=True)
        if item.finest and is_centred_in(label, image):  # it may have been drawn on any of the channels
            label = vf.Resample(like=image)(label)
    except VoxfeedError as error:
        item.error = f"its label map cannot be read: {error}"
        return
    try:
        common_grid({"image": image, "label": label}, "Training")
        item.label = label
    except VoxfeedError as error:
        if item.is_label_guessed:
            notes.append(str(error))
            item.label_parts = ()
        else:
            item.error = str(error)


def files_of(volume: vf.Volume) -> list[Any]:
    return [file for source in volume._plan.sources() for file in source.reader.files]


def bytes_on_disk(path: str, volume: vf.Volume) -> int:
    """Of a remote Zarr store, whose chunks cannot be counted cheaply, only the metadata."""
    if "zarr" not in volume.meta.get("format", "") or is_url(path):
        return sum(file.size for file in set(files_of(volume)))
    chunks = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(os.path.getsize(chunk) for chunk in chunks if os.path.exists(chunk))


def volumes_of(item: Item) -> list[vf.Volume]:
    return [] if item.error else [volume for volume in (item.volume, item.label) if volume is not None]


def read_through(items: list[Item], wanted: bool | None) -> bool:
    """Decodes every voxel, if that is wanted or cheap. Returns whether it did."""
    if wanted is None:
        nbytes = sum(volume.nbytes for item in items for volume in volumes_of(item))
        wanted = nbytes <= CHECKED_BYTES and not any(is_url(item.path) for item in items)
    if wanted:
        for item in with_progress(items, len(items), "Reading voxels"):
            try:
                for volume in volumes_of(item):
                    _read(volume)
            except (ReadError, MemoryBudgetError) as error:
                item.error = str(error)
    return wanted


def _read(volume: vf.Volume) -> None:
    """Keeps nothing but the unit in hand."""
    plan, chunks = volume._plan, ChunkCache(Budget(0))
    require_memory(max(source.decode_bytes for source in plan.sources()), f"Reading {volume._name}")
    work = Workspace(chunks)
    try:
        for tile in tiles(whole(plan.shape), 8 * MIB // plan.dtype.itemsize, plan.grain):
            fetch(plan, tile, work)
    finally:
        chunks.close()
