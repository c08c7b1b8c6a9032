"""MRC and CCP4 maps (`.mrc`, `.map`, `.rec`, `.st`, `.mrcs`), in either byte order, plain or gzipped.

Modes 0, 1, 2, 6, 12 and 16 (RGB) are read; complex and 4-bit modes are refused. Mode 0 is signed, unless IMOD marked
it unsigned. Plain files are read by window; a gzipped one is inflated whole. Axes stay in stored order, with spacing
(in angstroms) and affine permuted to match. As in ITK, the affine takes the map's X, Y, Z as LPS. It starts at the
`origin` field or, where that is 0, at the index of the first voxel, `meta["start"]`. A stack of volumes goes to C.
Needs mrcfile.
"""

import math
import struct
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.length_units import unit_meta
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.formats.stored import content_head, in_one_file
from voxfeed.formats.text_headers import geometry
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_HEADER_BYTES = 1024
_MODES = {0: "i1", 1: "i2", 2: "f4", 6: "u2", 12: "f2", 16: "u1"}
_RGB_MODE = 16
_REFUSED_MODES = {3: "complex", 4: "complex", 101: "4-bit"}
_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES, _IMOD_USUAL_ORIGIN = 1, 4
_VOLUME_STACKS = range(401, 631)


class MrcReader(Reader):
    _tag = Tag("MrcReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if source.file is None:
            return None
        head, gzipped = content_head(source, _HEADER_BYTES)
        order = _byte_order(head, None if gzipped else source.file.size)
        return cls(source.name, source.file, head, order, gzipped, options) if order else None

    def __init__(self, name: str, file: File, head: bytes, order: str, gzipped: bool, options: Options) -> None:
        self.name, self.files = name, (file,)
        fields = np.frombuffer(head, require("mrcfile.dtypes", name).HEADER_DTYPE.newbyteorder(order))[0]
        mode, offset = int(fields["mode"]), _HEADER_BYTES + int(fields["nsymbt"])
        if mode in _REFUSED_MODES:
            raise ReadError(f"{name}: holds {_REFUSED_MODES[mode]} values (mode {mode}). Convert it to mode 0, 1 or 2.")
        stamp, flags = struct.unpack_from(f"{order}2i", head, 152)
        unsigned = mode == 0 and stamp == _IMOD_STAMP and not flags & _IMOD_SIGNED_BYTES
        dtype = np.dtype(order + ("u1" if unsigned else _MODES[mode]))
        shape, letters = _layout(fields)
        axes = Axes.of(name, shape, options.axes or letters)
        self._data = data = in_one_file(file, offset, axes, dtype, gzipped=gzipped, spare=KIB)
        self._direct = data.layout
        steps = _steps(fields)
        start = [int(fields[f"n{axis}start"]) for axis in "xyz"]  # the first column, row and section
        origin, doubt = _origin(fields["origin"], np.array(steps), start)
        if stamp == _IMOD_STAMP and not flags & _IMOD_USUAL_ORIGIN and fields["origin"].tolist() != (0, 0, 0):
            doubt = "IMOD wrote it, and gives the origin the opposite sign to other programs"
        if not (is_measured := all(_voxel_sizes(fields)[:2])):
            doubt = "its header gives no voxel size"
        named = dict(zip(axes.letters, letters, strict=True))  # axes= may rename the stored axes
        steps = [steps["XYZ".index(named[a])] if named[a] in "XYZ" else [0.0] * 3 for a in "XYZ" if a in named]
        spacing, affine = geometry(steps, origin)
        meta = {"format": "mrc", "mode": mode, "start": tuple(start[::-1])}
        meta |= unit_meta("angstrom" if is_measured else None) | (axes.meta() if options.axes else {})
        self.header = Header(axes.shape, data.dtype, axes.planar, spacing, affine, meta, data.unit, data.scratch, doubt)

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._data.fill(window, out)


def _byte_order(head: bytes, size: int | None) -> str | None:
    """The order in which this is an MRC header, if there is one. Files older than the "MAP" mark must add up."""
    if len(head) < _HEADER_BYTES:
        return None
    readings = []
    for order in "<>":
        *shape, mode = struct.unpack_from(f"{order}4i", head)
        (extended,) = struct.unpack_from(f"{order}i", head, 92)
        if min(shape) < 1 or extended < 0 or mode not in _MODES | _REFUSED_MODES:
            continue
        nbytes = math.prod(shape) * int(_MODES.get(mode, "u1")[1]) * (3 if mode == _RGB_MODE else 1)
        if head[208:211] == b"MAP" or _HEADER_BYTES + extended + nbytes == size:
            readings.append((nbytes, order))
    # The machine stamp is often wrong or empty. Mode 0 reads alike in both orders, and the wrong one gives vast sizes.
    return min(readings)[1] if readings else None


def _layout(fields: Any) -> tuple[list[int], str]:
    depth, height, width, sampling, group = (int(fields[field]) for field in ("nz", "ny", "nx", "mz", "ispg"))
    shape, letters = [depth, height, width], "ZYX"
    if group in _VOLUME_STACKS and sampling > 0 and depth % sampling == 0:
        shape, letters = [depth // sampling, sampling, height, width], "CZYX"
    elif group == 0 and depth == 1:
        shape, letters = [height, width], "YX"
    return ([*shape, 3], letters + "C") if fields["mode"] == _RGB_MODE else (shape, letters)


def _origin(field: Any, steps: np.ndarray, start: list[int]) -> tuple[list[float], str | None]:
    """Crystallography places a map by its start indices, and microscopy by its origin. Viewers prefer the origin."""
    origin, by_start = np.array(field.tolist(), float), start @ steps
    if not origin.any():
        return by_start.tolist(), None
    disagree = any(start) and np.abs(origin - by_start).max() > np.linalg.norm(steps, axis=1).min() / 10
    return origin.tolist(), "its origin and its start indices disagree" if disagree else None


def _voxel_sizes(fields: Any) -> list[float]:
    """Along the map's X, Y and Z; 0 where unknown."""
    cell = zip(fields["cella"].tolist(), [int(fields[field]) for field in ("mx", "my", "mz")], strict=True)
    return [length / count if 0 < length < math.inf and count > 0 else 0.0 for length, count in cell]


def _steps(fields: Any) -> list[list[float]]:
    """The step in the map's space along columns, rows and sections."""
    sizes = np.array([size or 1.0 for size in _voxel_sizes(fields)])
    edges = np.eye(3)
    angles = fields["cellb"].tolist()
    if angles != (90, 90, 90) and all(0 < angle < 180 for angle in angles):
        alpha, beta, gamma = np.cos(np.radians(angles))
        sine = math.sqrt(1 - gamma**2)
        lean = (alpha - beta * gamma) / sine
        if (height := 1 - beta**2 - lean**2) > 0:
            edges = np.array([[1, 0, 0], [gamma, sine, 0], [beta, lean, math.sqrt(height)]])
    order = [int(fields[field]) - 1 for field in ("mapc", "mapr", "maps")]
    return (edges * sizes[:, None])[order if sorted(order) == [0, 1, 2] else [0, 1, 2]].tolist()
