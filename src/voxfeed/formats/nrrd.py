"""NRRD: `.nrrd`, or `.nhdr` with one data file, a list of them or a numbered pattern.

Raw data is read by window. A gzip, bzip2 or text file is decoded whole; hex is refused. Vector, colour, list and time
axes go to C. The affine comes from `space directions`, or else from `spacings` or the axes' ends, converted to RAS+;
a space that is not anatomical is taken as LPS, as ITK takes it. The header may be 16 MiB long. Needs pynrrd.
"""

import math
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.affines import NO_ORIENTATION
from voxfeed.formats.axes import Axes
from voxfeed.formats.length_units import common_unit, unit_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.stored import Part, StoredArray
from voxfeed.formats.text_headers import LPS_SIGNS, data_files, geometry, header_lines
from voxfeed.io.files import File
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_ENCODINGS = {"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_ENCODINGS |= dict.fromkeys(("ascii", "text", "txt"), "text")
_INTEGER_BITS = {"char": "8", "short": "16", "int": "32", "longlong": "64", "long long": "64"}
_SPACE_KINDS = ("domain", "space", "???", "none")
_SIGNS = {"ras": (1, 1, 1), "right-anterior": (1, 1, 1), "las": (-1, 1, 1), "left-anterior": (-1, 1, 1)}

Fields = dict[str, Any]


class NrrdReader(Reader):
    _tag = Tag("NrrdReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        return cls(source.name, source.file, options) if source.file and source.head.startswith(b"NRRD00") else None

    def __init__(self, name: str, file: File, options: Options) -> None:
        self.name = name
        with file.open() as stream:
            fields, detached = _parse(name, file, header_lines(name, stream))
            starts = [(file, stream.tell())] if detached is None else [(data, 0) for data in detached]
        encoding = _ENCODINGS.get(fields["encoding"].lower())
        if encoding is None:
            raise ReadError(f"{name}: encoding {fields['encoding']!r} cannot be read. Save it as raw or gzip.")
        dtype = _dtype(name, fields, encoding)
        axes = Axes.of(name, fields["sizes"][::-1], options.axes or _letters(name, fields))
        part_bytes = math.prod(axes.stored_shape) * dtype.itemsize // max(1, len(starts))
        parts = [_part(name, fields, encoding, *start, part_bytes) for start in starts]
        self._data = data = StoredArray(name, axes, dtype, encoding, parts)
        self._direct = data.layout
        self.files = tuple(dict.fromkeys((file, *data.files)))
        spacing, affine, unit, doubt = _geometry(fields, axes)
        meta = {"format": "nrrd", "encoding": encoding} | {k: fields[k] for k in ("space", "kinds") if k in fields}
        meta |= unit_meta(unit) | (axes.meta() if options.axes or "T" in axes.letters else {})
        self.header = Header(axes.shape, data.dtype, axes.planar, spacing, affine, meta, data.unit, data.scratch, doubt)

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._data.fill(window, out)


def _parse(name: str, file: File, lines: Iterator[str]) -> tuple[Fields, list[File] | None]:
    """The fields, named without spaces, and the data files if the header is detached."""
    kept, detached = [next(lines)], None
    for line in lines:
        field, _, value = line.partition(":")
        if not line:
            break
        if field.replace(" ", "").lower() == "datafile" and not value.startswith("="):
            detached = data_files(file, value.strip(), lines)  # pynrrd reads no lists and drops letters beyond ASCII
        elif ":=" not in line:  # the user's own pairs may repeat, or share a field's name
            kept.append(f"{field.lower()}:{value}")
    fields = {field.replace(" ", ""): value for field, value in require("nrrd", name).read_header(kept).items()}
    if missing := [field for field in ("type", "dimension", "sizes", "encoding") if field not in fields]:
        raise ReadError(f"{name}: its header lacks {', '.join(missing)}. If it is truncated, copy it again.")
    for field in ("sizes", "kinds", "spacings", "spacedirections", "axismins", "axismaxs"):
        if field in fields and len(fields[field]) != fields["dimension"]:
            raise ReadError(f"{name}: {field} in its header does not have one entry for each axis. Fix the header.")
    return fields, detached


def _dtype(name: str, fields: Fields, encoding: str) -> np.dtype:
    kind = fields["type"].lower()
    integer = re.fullmatch(
        r"(u|unsigned |signed )?(?:int(8|16|32|64)(?:_t)?|(char|short|int|long ?long)(?: int)?)", kind
    )
    if integer:
        sign = "u" if kind.startswith("u") else ""
        dtype = np.dtype(f"{sign}int{integer[2] or _INTEGER_BITS[integer[3]]}")
    elif kind in ("float", "double"):
        dtype = np.dtype(np.float32 if kind == "float" else np.float64)
    else:
        raise ReadError(f"{name}: holds {kind!r} values. Only integers and floats can be read as voxels.")
    if dtype.itemsize == 1 or encoding == "text":
        return dtype
    endian = fields.get("endian", "").lower()
    if endian not in ("little", "big"):
        raise ReadError(f'{name}: its header gives no byte order. Add "endian: little" or "endian: big" to it.')
    return dtype.newbyteorder("<" if endian == "little" else ">")


def _directions(fields: Fields) -> list[np.ndarray | None]:
    """For each axis, fastest first, its step in the world."""
    rows = fields.get("spacedirections", [None] * fields["dimension"])
    return [None if row is None or np.isnan(row).all() else np.asarray(row, float) for row in rows]


def _letters(name: str, fields: Fields) -> str:
    """The three fastest axes that lie in space are X, Y and Z."""
    kinds = [kind.lower() for kind in fields.get("kinds", ["domain"] * fields["dimension"])]
    spatial = [kind in _SPACE_KINDS for kind in kinds]
    if "spacedirections" in fields:
        spatial = [step is not None for step in _directions(fields)]
    elif "kinds" not in fields and np.isfinite(fields.get("spacings", [])).sum() >= 2:
        spatial = np.isfinite(fields["spacings"]).tolist()
    if sum(spatial) < 2:
        raise ReadError(f"{name}: has fewer than two axes in space, so it is no image. Name its axes with axes=.")
    names = iter("XYZ")
    others = ["T" if kinds[axis : axis + 1] == ["time"] else "C" for axis in range(len(spatial))]
    return "".join([next(names, other) if spatial[axis] else other for axis, other in enumerate(others)])[::-1]


def _part(name: str, fields: Fields, encoding: str, file: File, offset: int, nbytes: int) -> Part:
    lines, skip = fields.get("lineskip", 0), fields.get("byteskip", 0)
    if lines < 0 or skip < (-1 if encoding == "raw" else 0):
        raise ReadError(f"{name}: a negative skip cannot be followed in {encoding} data. Save it as raw, or fix that.")
    if lines:
        with file.open() as stream:
            stream.seek(offset)
            for _ in zip(range(lines), header_lines(name, stream), strict=False):
                pass
            offset = stream.tell()
    if encoding != "raw":
        return Part(file, offset, skip)
    return Part(file, max(offset, file.size - nbytes) if skip == -1 else offset + skip)


def _geometry(fields: Fields, axes: Axes) -> tuple[tuple[float, ...], np.ndarray | None, str | None, str | None]:
    """The spacing, the affine, their unit and the doubt."""
    space = [axes.letters[::-1].index(letter) for letter in "XYZ" if letter in axes.letters]
    directions = [step for step in map(_directions(fields).__getitem__, space) if step is not None]
    origin = np.array(fields.get("spaceorigin", np.nan), float)
    if len(directions) == len(space):
        steps = np.array(directions)
        unit, factors = common_unit(_entries(fields, "spaceunits", range(steps.shape[1])))
        doubt = "its header gives no origin" if np.isnan(origin).all() else None
    elif along_axes := _along_axes(fields, space):
        steps, origin = np.diag(along_axes[0]), along_axes[1] if "axismins" in fields else origin
        unit, factors = common_unit(_entries(fields, "units", space))
        doubt = NO_ORIENTATION
    else:
        return (1.0, 1.0, 1.0), None, None, None
    origin = np.nan_to_num([*origin.ravel(), 0, 0, 0][:3]) * [*factors, 1, 1][:3]
    world = fields.get("space", "").lower()
    signs = next((signs for start, signs in _SIGNS.items() if world.startswith(start)), LPS_SIGNS)
    return *geometry((steps * factors).tolist(), origin.tolist(), signs), unit, doubt


def _along_axes(fields: Fields, space: list[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """Each axis's step and first centre. Its ends are the outer faces of cells, or the centres of nodes."""
    unknown = np.full(fields["dimension"], np.nan)
    spacings, low, high = (fields.get(field, unknown)[space] for field in ("spacings", "axismins", "axismaxs"))
    on_node = np.equal(_entries(fields, "centerings" if "centerings" in fields else "centers", space), "node")
    spacings = np.where(np.isnan(spacings), (high - low) / np.maximum(1, fields["sizes"][space] - on_node), spacings)
    if "spacings" not in fields and np.isnan(spacings).all():
        return None
    spacings = np.where(np.isnan(spacings) | (spacings == 0), 1.0, spacings)
    return spacings, low + np.where(on_node, 0, spacings / 2)


def _entries(fields: Fields, field: str, axes: Iterable[int]) -> list[str]:
    """Of a field with a word for each axis, which pynrrd splits under only one of its names. "" where there is none."""
    words = fields.get(field, [])
    words = shlex.split(words) if isinstance(words, str) else words
    return [words[axis] if axis < len(words) else "" for axis in axes]
