"""MetaImage: `.mha`, or `.mhd` with one data file, a list of slices or a numbered pattern.

Raw data is read by window. A compressed or text file is decoded whole. Channels and a fourth axis go to C. The affine
is ITK's, converted to RAS+. The function from elements to intensities is applied. The header may be 16 MiB long.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.affines import NO_ORIENTATION
from voxfeed.formats.axes import Axes
from voxfeed.formats.length_units import parse_length, unit_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.scaling import SCALING_SCRATCH, rescale, room_for_stored
from voxfeed.formats.stored import Part, StoredArray
from voxfeed.formats.text_headers import data_files, geometry, header_lines
from voxfeed.io.files import File
from voxfeed.io.inflate import GZIP_MAGIC
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_START = re.compile(rb"(\xef\xbb\xbf)?([^\0]*?\n)?[ \t]*(NDims[ \t]*=|ObjectType[ \t]*=[ \t]*Image)")
_TYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4", "DOUBLE": "f8"}
_TYPES |= {f"U{name}": code.replace("i", "u") for name, code in _TYPES.items() if "i" in code}
_MATRIX, _ORIGIN = ("TransformMatrix", "Rotation", "Orientation"), ("Offset", "Position", "Origin")

Fields = dict[str, str]


class MetaImageReader(Reader):
    _tag = Tag("MetaImageReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        return cls(source.name, source.file, options) if source.file and _START.match(source.head) else None

    def __init__(self, name: str, file: File, options: Options) -> None:
        self.name = name
        with file.open() as stream:
            lines = header_lines(name, stream)
            fields = _parse(name, lines)
            if fields["ElementDataFile"].upper() == "LOCAL":
                starts = [(file, stream.tell())]
            else:
                starts = [(data, 0) for data in data_files(file, fields["ElementDataFile"], lines)]
        axes = _axes(name, fields, options)
        dtype = _dtype(name, fields)
        part_bytes = math.prod(axes.stored_shape) * dtype.itemsize // max(1, len(starts))
        parts = [_part(fields, *start, part_bytes) for start in starts]
        encoding = "raw" if _flag(fields, "BinaryData", default=True) else "text"
        if _flag(fields, "CompressedData") and parts:
            encoding = "gzip" if parts[0].file.read(parts[0].offset, 2) == GZIP_MAGIC else "zlib"
        self._data = data = StoredArray(name, axes, dtype, encoding, parts)
        self.files = tuple(dict.fromkeys((file, *data.files)))
        unit, factor = parse_length(fields.get("DistanceUnits")) or (None, 1.0)
        spacing, affine = _geometry(name, fields, axes, factor)
        meta: dict[str, Any] = {"format": "metaimage", "encoding": encoding, **unit_meta(unit)}
        meta |= axes.meta() if options.axes else {}
        dtype, scratch = data.dtype, data.scratch
        slope, intercept = (float(fields.get(f"ElementToIntensityFunction{term}") or 0) for term in ("Slope", "Offset"))
        if (slope or 1, intercept) != (1, 0):
            meta["rescale"] = (slope or 1.0, intercept)
            dtype, scratch = np.result_type(dtype, np.float32), scratch + SCALING_SCRATCH
        else:
            self._direct = data.layout
        self.header = Header(axes.shape, dtype, axes.planar, spacing, affine, meta, data.unit, scratch, _doubt(fields))

    def fill(self, window: Window, out: np.ndarray) -> None:
        stored = room_for_stored(out, self._data.dtype)
        self._data.fill(window, stored)
        if "rescale" in self.header.meta:
            rescale(stored, out, *self.header.meta["rescale"])


def _parse(name: str, lines: Iterator[str]) -> Fields:
    fields = {}
    for line in lines:
        field, _, value = line.removeprefix("\ufeff").partition("=")
        fields[field.strip()] = value.strip()
        if "ElementDataFile" in fields:  # always the last
            break
    if missing := [field for field in ("NDims", "DimSize", "ElementType", "ElementDataFile") if field not in fields]:
        raise ReadError(f"{name}: its header lacks {', '.join(missing)}. If it is truncated, copy it again.")
    return fields


def _flag(fields: Fields, *names: str, default: bool = False) -> bool:
    return next((fields[name][:1] in ("T", "t", "1") for name in names if name in fields), default)


def _axes(name: str, fields: Fields, options: Options) -> Axes:
    shape = [int(size) for size in reversed(fields["DimSize"].split())]
    if len(shape) != int(fields["NDims"]) or len(shape) < 2:
        raise ReadError(f"{name}: DimSize = {shape[::-1]} and NDims do not describe an image. Fix the header.")
    letters = "ZYX"[-len(shape) :].rjust(len(shape), "T")
    if (channels := int(fields.get("ElementNumberOfChannels", 1))) != 1:
        shape, letters = [*shape, channels], letters + "C"
    return Axes.of(name, shape, options.axes or letters)


def _dtype(name: str, fields: Fields) -> np.dtype:
    code = _TYPES.get(fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY"))
    if code is None:
        raise ReadError(f"{name}: holds {fields['ElementType']!r} values. Only integers and floats can be read.")
    return np.dtype((">" if _flag(fields, "BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<") + code)


def _part(fields: Fields, file: File, offset: int, nbytes: int) -> Part:
    header_size = int(fields.get("HeaderSize", 0))
    if header_size == -1:  # the data ends the file
        if _flag(fields, "CompressedData"):
            nbytes = int(fields.get("CompressedDataSize", file.size))
        header_size = file.size - nbytes
    return Part(file, max(offset, header_size))


def _doubt(fields: Fields) -> str | None:
    if any(map(fields.get, _MATRIX)):
        return None
    if not "RAI".startswith(anatomy := fields.get("AnatomicalOrientation", "").strip("?")[:3].upper()):
        return f"its AnatomicalOrientation is {anatomy!r}, and it has no TransformMatrix that says so"
    return None if any(map(fields.get, _ORIGIN)) else NO_ORIENTATION


def _geometry(name: str, fields: Fields, axes: Axes, factor: float) -> tuple[tuple[float, ...], np.ndarray | None]:
    rank = int(fields["NDims"])

    def numbers(default: np.ndarray, *names: str) -> np.ndarray:
        field = next((field for field in names if fields.get(field)), None)
        found = [float(word) for word in fields[field].replace(",", ".").split()] if field else default.ravel()
        if len(found) < default.size:
            raise ReadError(f"{name}: {field} has {len(found)} numbers and needs {default.size}. Fix the header.")
        return np.reshape(found[: default.size], default.shape)

    spacing = numbers(np.ones(rank), "ElementSpacing", "ElementSize") * factor
    steps = numbers(np.eye(rank), *_MATRIX) * spacing[:, None]
    space = [rank - 1 - axes.letters.index(letter) for letter in "XYZ" if letter in axes.letters]
    if min(space) < 0:  # axes= made an axis in space of the channels
        return (1.0, 1.0, 1.0), None
    return geometry(steps[space].tolist(), (numbers(np.zeros(rank), *_ORIGIN) * factor).tolist())
