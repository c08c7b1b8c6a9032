"""Zeiss CZI, through pylibCZIrw, which decodes the blocks under a window and lays a mosaic's tiles in their places."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channel_meta import channel_meta
from voxfeed.formats.microscopy.scenes import COLOURS, EXTRA, chosen_scene, require_plane_count, spacing_of
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Window

_SIGNATURE = b"ZISRAWFILE"
_FOLDED = "TBVIHRC"  # time, block, view, illumination, phase, rotation and channel, as they join in C
_PIXELS = {
    "Gray8": ("u1", 1),
    "Gray16": ("u2", 1),
    "Gray32Float": ("f4", 1),
    "Bgr24": ("u1", 3),
    "Bgr48": ("u2", 3),
    "Bgr96Float": ("f4", 3),
}
_ENTRY_BYTES = 256  # what the library keeps for each block of an open file


class _Block(NamedTuple):
    """A tile of one plane, at the full size."""

    place: dict[str, int]
    pixels: str
    x: int
    y: int
    width: int
    height: int


class CziReader(Reader):
    _tag = Tag("CziReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not (file := source.file) or not source.head.startswith(_SIGNATURE):
            return None
        if file.is_remote:
            raise ReadError(f"{file.path}: a CZI file cannot be read from a server. Download it first.")
        with _opened(file) as czi:
            blocks, count = _blocks(file.path, czi)
            described = ElementTree.fromstring(czi.raw_metadata or "<ImageDocument/>")
        return cls(file, blocks, count, described, options.series)

    def __init__(self, file: File, blocks: list[_Block], count: int, xml: ElementTree.Element, series: Any) -> None:
        """`count` includes the blocks of the pyramid."""
        self.name, self.files = file.path, (file,)
        scenes = sorted({block.place.get("S", 0) for block in blocks})
        dimensions = "./Metadata/Information/Image/Dimensions"
        names = {scene.get("Index"): scene.get("Name", "") for scene in xml.iterfind(f"{dimensions}/S/Scenes/Scene")}
        number, meta = chosen_scene(self.name, [names.get(str(scene), "") for scene in scenes], series)
        self._scene = scenes[number] if len(scenes) > 1 else None
        blocks = [block for block in blocks if block.place.get("S", 0) == scenes[number]]

        # An axis need not start at 0, and a file that holds some channels of a scan keeps their numbers.
        along = {letter: sorted({block.place.get(letter, 0) for block in blocks}) for letter in _FOLDED}
        depths = [block.place.get("Z", 0) for block in blocks]
        self._along: dict[str, Any] = along | {"Z": range(min(depths), max(depths) + 1)}
        self._lengths = [len(along[letter]) for letter in _FOLDED]
        depth = len(self._along["Z"])
        require_plane_count(self.name, planes := math.prod(self._lengths) * depth)
        if absent := planes - len({tuple([b.place.get(letter, 0) for letter in self._along]) for b in blocks}):
            message = f"{self.name}: {absent} of its {planes} planes were not taken, and read as 0."
            warn_once("absent planes", f"{message} c= and t= can leave them out.")
        self._pixels = {block.place.get("C", 0): block.pixels for block in blocks}
        dtype, self._samples = _pixel_type(self.name, blocks)
        self._left, self._top = min([block.x for block in blocks]), min([block.y for block in blocks])
        height = max([block.y + block.height for block in blocks]) - self._top
        width = max([block.x + block.width for block in blocks]) - self._left
        shape = (math.prod(self._lengths) * self._samples, depth, height, width)

        tile = (self._samples, 1, max([block.height for block in blocks]), max([block.width for block in blocks]))
        decoded = chunk_bytes(self.name, tile, dtype.itemsize)
        # Each fill opens the file and parses its list of blocks, so a unit grows with that list.
        unit = grouped(tile, shape, dtype.itemsize, min(16 * MIB, max(128 * KIB, KIB * count)))
        # A block as stored, as inflated and as a bitmap; and the library's result, which its binding copies once.
        scratch = 3 * decoded + 2 * math.prod(unit) // unit[1] * dtype.itemsize + _ENTRY_BYTES * count

        channels = [channel.get("Name") for channel in xml.iterfind(f"{dimensions}/Channels/Channel")]
        named = [channels[n] if 0 <= n < len(channels) else None for n in along["C"]]
        axes = [*zip(_FOLDED, self._lengths, strict=True), ("S", self._samples)]
        distances = xml.iterfind("./Metadata/Scaling/Items/Distance")
        spacing, length = spacing_of({one.get("Id", ""): float(one.findtext("Value") or 0) * 1e6 for one in distances})
        meta = {"format": "czi"} | meta | length | channel_meta(axes, {"C": named, "S": COLOURS})
        self.header = Header(shape, dtype, depth == 1, spacing, None, meta, unit, scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        area = (self._left + window[3].start, self._top + window[2].start, out.shape[3], out.shape[2])
        at = np.unravel_index(window[0].start // self._samples, self._lengths)
        place = {letter: self._along[letter][n] for letter, n in zip(_FOLDED, at, strict=True)}
        with _opened(self.files[0]) as czi:
            for done, z in zip(itertools.count(), self._along["Z"][window[1]]):
                pixels = czi.read(area, place | {"Z": z}, self._scene, pixel_type=self._pixels[place["C"]])
                out[:, done] = np.moveaxis(pixels, -1, 0)[::-1]  # colours come as blue, green, red
                del pixels


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    library = require("pylibCZIrw.czi", file.path, EXTRA)
    file.check()
    try:
        with naming_errors(file.path), library.open_czi(file.path) as czi:
            yield czi
    finally:
        file.check()


def _blocks(name: str, czi: Any) -> tuple[list[_Block], int]:
    """Those at the full size, and the count of all."""
    blocks: list[_Block] = []
    numbers = itertools.count()

    def note(_: int, info: Any) -> bool:
        next(numbers)
        area, stored = info.logicalRect, info.physicalSize
        if (area.w, area.h) == (stored.w, stored.h) and min(area.w, area.h) > 0:
            blocks.append(_Block(info.coordinate.to_dict(), info.pixelType.name, area.x, area.y, area.w, area.h))
        return True

    czi.enumerate_subblocks(note)
    if (count := next(numbers)) and not blocks:
        raise ReadError(f"{name}: holds only scaled tiles, as a PALM scan does. Export it as OME-TIFF in ZEN.")
    return blocks, count


def _pixel_type(name: str, blocks: list[_Block]) -> tuple[np.dtype, int]:
    """The dtype that holds every channel, and the samples in a pixel."""
    kinds = {block.pixels for block in blocks}
    by_channel = {(block.place.get("C", 0), block.pixels) for block in blocks}
    is_steady = len(dict(by_channel)) == len(by_channel)
    if not (is_steady and kinds <= set(_PIXELS) and len({_PIXELS[kind][1] for kind in kinds}) == 1):
        raise ReadError(
            f"{name}: its pixels are {' and '.join(sorted(kinds))}, which cannot be read as one image. Export the "
            "channels that you need in ZEN."
        )
    return np.result_type(*[_PIXELS[kind][0] for kind in kinds]), _PIXELS[min(kinds)][1]
