"""FreeSurfer's MGH, and MGZ, which is the same gzipped. Frames go to C. The affine is nibabel's: scanner RAS."""

import math
import struct

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.affines import NO_ORIENTATION
from voxfeed.formats.axes import Axes
from voxfeed.formats.channel_meta import fourth_axis_meta
from voxfeed.formats.length_units import unit_meta
from voxfeed.formats.reader import Options, Reader, Source
from voxfeed.formats.stored import StoredReader, content_head, in_one_file
from voxfeed.memory.sizes import MIB

_DATA_START = 284
_LAYOUT = struct.Struct(">2xBB4ii4xh")  # intent, version, X, Y, Z and frames, type, and whether there is a geometry
_USED_BYTES = 90
_TYPES = {0: "u1", 1: ">i4", 3: ">f4", 4: ">i2", 10: ">u2"}
_LONGEST_FOOTER = 16 * MIB  # scan parameters, command lines and a colour table follow the voxels


def open_mgh(source: Source, options: Options) -> Reader | None:
    head, gzipped = content_head(source, _DATA_START)
    if not (file := source.file) or len(head) < _USED_BYTES or any(head[:2]):
        return None
    _, version, *sizes, kind, is_placed = _LAYOUT.unpack_from(head)
    if version != 1 or min(sizes) < 1 or kind not in range(12) or abs(is_placed) > 1:
        return None
    if kind not in _TYPES:
        raise ReadError(f"{file.path}: holds MGH values of type {kind}. Convert it with mri_convert -odt float.")
    dtype = np.dtype(_TYPES[kind])
    is_named = file.path.lower().endswith((".mgh", ".mgz"))
    if not (gzipped or is_named or file.size >= _DATA_START + math.prod(sizes) * dtype.itemsize):
        return None  # the format has no mark of its own
    from nibabel.freesurfer.mghformat import MGHHeader

    # nibabel takes FreeSurfer's -1 for a yes, and has a default geometry only for 0.
    header = MGHHeader(head[:_USED_BYTES] if is_placed > 0 else head[:28].ljust(_USED_BYTES, b"\0"), check=False)
    with np.errstate(all="ignore"):  # a damaged geometry is dropped later
        affine = header.get_affine().astype(float)
    axes = Axes.of(file.path, sizes[::-1], "CZYX")
    return StoredReader(
        in_one_file(file, _DATA_START, axes, dtype, gzipped=gzipped, spare=_LONGEST_FOOTER),
        spacing=tuple(np.abs(header["delta"][::-1]).tolist()),
        affine=affine,
        meta={"format": "mgh", **unit_meta("mm" if is_placed > 0 else None), **fourth_axis_meta(sizes[3])},
        doubt=None if is_placed > 0 else NO_ORIENTATION,
    )
