"""The parts of OME-XML that tifffile leaves to its callers."""

import math
import os
from typing import Any
from xml.etree import ElementTree

from voxfeed.errors import ReadError
from voxfeed.io.files import File

_MOST_PLANES = 2**21

Spacing = tuple[dict[str, float], dict[str, Any]]  # the steps and their units, by axis letter


def _elements(tiff: Any, tag: str) -> list[ElementTree.Element]:
    xml = tiff.ome_metadata or ""
    try:
        return ElementTree.fromstring(xml).findall(f".//{{*}}{tag}") if tag in xml else []
    except ElementTree.ParseError:
        return []


def refuse_vast_counts(name: str, tiff: Any) -> None:
    """tifffile makes a list with a place for each declared plane. They may be in other files, so size is no guide."""
    for pixels in _elements(tiff, "Pixels"):
        counts = [math.prod(_count(pixels, f"Size{axis}") for axis in "ZCT")]
        counts += [_count(data, field) for data in pixels for field in ("PlaneCount", "NumPlanes")]
        if max(counts) > _MOST_PLANES:
            raise ReadError(
                f"{name}: its OME metadata declares {max(counts):,} planes, and the limit is {_MOST_PLANES:,}. "
                "If it is damaged, copy it again."
            )


def _count(element: ElementTree.Element, field: str) -> int:
    try:
        return abs(int(element.get(field, 1))) or 1
    except ValueError:
        return 1


def metadata_file(tiff: Any) -> str | None:
    """The file that describes the set, if this one only points to it and it is there."""
    for pointer in _elements(tiff, "BinaryOnly"):
        path = os.path.join(tiff.filehandle.dirname, pointer.get("MetadataFile", ""))
        if os.path.isfile(path):
            return path
    return None


def for_member(companion: File, member: File) -> str:
    """A companion file's XML, as it would be inside one file of the set."""
    root = ElementTree.fromstring(companion.read(0, companion.size))
    for uuid in root.findall(".//{*}UUID"):
        if uuid.get("FileName") == os.path.basename(member.path):
            root.set("UUID", uuid.text or "")
    ElementTree.register_namespace("", root.tag[1:].partition("}")[0])
    return ElementTree.tostring(root, encoding="unicode")


def member_files(tiff: Any) -> list[str]:
    names = [uuid.get("FileName") for uuid in _elements(tiff, "UUID")]
    return [os.path.join(tiff.filehandle.dirname, name) for name in dict.fromkeys(names) if name]


def _pixels(tiff: Any, number: int) -> ElementTree.Element:
    images = [pixels for pixels in _elements(tiff, "Pixels") if pixels.find("{*}TiffData") is not None]
    return images[number] if number < len(images) else ElementTree.Element("Pixels")


def channel_names(tiff: Any, number: int) -> list[str | None]:
    return [channel.get("Name") or channel.get("Fluor") for channel in _pixels(tiff, number).findall("{*}Channel")]


def spacing(tiff: Any, number: int) -> Spacing | None:
    given = _pixels(tiff, number).attrib
    steps = {axis: float(size) for axis in "XYZ" if (size := given.get(f"PhysicalSize{axis}"))}
    return (steps, {axis: given.get(f"PhysicalSize{axis}Unit", "um") for axis in steps}) if steps else None
