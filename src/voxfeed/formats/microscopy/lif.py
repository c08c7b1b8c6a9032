"""Leica LIF. liffile finds the images and their blocks, and the voxels are read by window.

An image gives a stride in bytes for each dimension and an offset for each channel. Going by those alone, every order
of dimensions reads right, wavelength sweeps among them.
"""

import math
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.channel_meta import channel_meta
from voxfeed.formats.length_units import conversion, parse_length
from voxfeed.formats.microscopy.interleaved import raw_reader
from voxfeed.formats.microscopy.scenes import (
    COLOURS,
    EXTRA,
    BoundedStream,
    chosen_scene,
    require_plane_count,
    spacing_of,
)
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.io.files import File
from voxfeed.util.extras import require

# By DimID. E and L are the wavelengths of emission and of the laser, R is rotation, and M the tiles of a mosaic.
_LETTERS = {1: "X", 2: "Y", 3: "Z", 4: "T", 5: "E", 6: "R", 9: "L", 10: "M"}
_DESCRIPTION = "./Data/Image/ImageDescription"


class _Dimension(NamedTuple):
    letter: str
    length: int
    stride: int
    first: float = 0.0  # in micrometres, as is the step. Both are 0 if it is not a length
    step: float = 0.0


def open_lif(source: Source, options: Options) -> Reader | None:
    if not (file := source.file) or (source.head[:4], source.head[8:9]) != (b"\x70\0\0\0", b"\x2a"):
        return None
    liffile = require("liffile", file.path, EXTRA)
    file.require(13 + 2 * int.from_bytes(source.head[9:13], "little"))
    with file.open() as stream, liffile.LifFile(BoundedStream(stream, file.size)) as lif:
        scenes = [(image, tile, name) for image in lif.images for tile, name in enumerate(_scene_names(file, image))]
        number, meta = chosen_scene(file.path, [name for _, _, name in scenes], options.series)
        image, tile, name = scenes[number]
        if image.is_flim:
            raise ReadError(f"{file.path}: {name!r} holds the photons of a FLIM scan. Export an image of it in LAS X.")
        try:
            block = image.memory_block
        except KeyError:
            raise ReadError(f"{file.path}: the file is truncated before {name!r}. Copy or download it again.") from None
        return _reader(file, image, tile, block, {"format": "lif"} | meta)


def _scene_names(file: File, image: Any) -> list[str]:
    """The tiles of a mosaic overlap, and only LAS X can stitch them, so each is a scene."""
    tiles = math.prod([one.length for one in _dimensions(image.xml_element) if one.letter == "M"])
    require_plane_count(file.path, tiles)
    return [f"{image.path}/tile {tile}" for tile in range(tiles)] if tiles > 1 else [image.path]


def _dimensions(image: Element) -> list[_Dimension]:
    """Those that are longer than 1: time first, and then as they are stored."""
    found = []
    for element in image.iterfind(f"{_DESCRIPTION}/Dimensions/DimensionDescription"):
        given = element.attrib
        if (length := int(given["NumberOfElements"])) != 1:
            unit = parse_length(given.get("Unit"))
            scale = unit.factor * conversion(unit.unit, "um") if unit else 0.0
            first, span = (float(given.get(field, 0)) * scale for field in ("Origin", "Length"))
            letter = _LETTERS.get(int(given["DimID"]), "Q")
            found.append(_Dimension(letter, length, int(given["BytesInc"]), first, span / (length - 1)))
    return sorted(found, key=lambda one: (one.letter != "T", -one.stride))


def _channels(image: Element) -> tuple[str, list[int], list[str]]:
    """The letter of their axis, their offsets and their names."""
    channels = image.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    by_colour = {channel.get("ChannelTag"): int(channel.attrib["BytesInc"]) for channel in channels}
    if len(channels) == 3 and set(by_colour) == set("123"):
        return "S", [by_colour[tag] for tag in "123"], list(COLOURS)
    channels.sort(key=lambda channel: int(channel.attrib["BytesInc"]))
    names = [
        channel.findtext("./ChannelProperty[Key='DyeName']/Value", "").removeprefix("Leica/")
        or channel.get("LUTName", "")
        for channel in channels
    ]
    return "C", [int(channel.attrib["BytesInc"]) for channel in channels], names


def _reader(file: File, image: Any, tile: int, block: Any, meta: dict[str, Any]) -> Reader:
    dtype, dimensions = image.dtype.newbyteorder("="), _dimensions(image.xml_element)
    letter, channels, names = _channels(image.xml_element)
    by_letter = {one.letter: one for one in dimensions}
    x = by_letter.get("X", _Dimension("X", 1, dtype.itemsize))
    y = by_letter.get("Y", _Dimension("Y", 1, x.length * x.stride))
    z = by_letter.get("Z", _Dimension("Z", 1, 0))
    folded = [one for one in dimensions if one.letter not in "ZYXM"]
    count = math.prod([one.length for one in folded]) * len(channels)
    require_plane_count(file.path, count * z.length)

    end = max(channels) + sum([(one.length - 1) * one.stride for one in dimensions]) + dtype.itemsize
    nbytes = math.prod([one.length for one in dimensions]) * len(channels) * dtype.itemsize
    is_sound = min(channels) >= 0 and all(one.length > 0 and one.stride > 0 for one in dimensions)
    if not is_sound or max(end, nbytes) > block.size:
        raise ReadError(
            f"{file.path}: {image.path!r} declares {max(end, nbytes):,} bytes and holds {block.size:,}. The scan was "
            "stopped early, or the file is damaged. Export it again in LAS X."
        )
    offsets = np.array(block.offset + (tile and tile * by_letter["M"].stride), np.int64)
    for one in folded:
        offsets = np.add.outer(offsets, np.arange(one.length) * one.stride)
    offsets = np.add.outer(np.add.outer(offsets, channels), np.arange(z.length) * z.stride)

    labels = {
        one.letter: [f"{(one.first + n * one.step) * 1000:.6g} nm" for n in range(one.length)]
        for one in folded
        if one.letter in "EL" and one.step
    }
    axes = [*[(one.letter, one.length) for one in folded], (letter, len(channels))]
    spacing, unit = spacing_of({one.letter: one.step for one in (z, y, x)})
    meta |= unit | channel_meta(axes, labels | {letter: names})
    header = Header((count, z.length, y.length, x.length), dtype, z.length == 1, spacing, meta=meta)
    return raw_reader(file, header, offsets.reshape(count, z.length), y.stride, x.stride)
