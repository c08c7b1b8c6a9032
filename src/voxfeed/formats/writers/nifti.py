"""NIfTI-1, or NIfTI-2 where an axis is too long for it. Channels lie along the fourth axis."""

import shutil
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from voxfeed.formats.length_units import conversion, unit_of
from voxfeed.formats.nifti_geometry import FINER_UNITS, UNIT_CODES
from voxfeed.formats.reader import Header
from voxfeed.formats.saved_geometry import PLANAR_MARK
from voxfeed.formats.writers.stream import Read, is_sequential, write_array
from voxfeed.memory.sizes import MIB

_LONGEST_NIFTI1_AXIS = 32767


def write(path: Path, header: Header, read: Read) -> None:
    with open(path, "wb") as stream:
        _write(stream, header, read)


def write_compressed(path: Path, header: Header, read: Read) -> None:
    from isal import igzip

    with open(path, "wb") as file, igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as stream:
        if is_sequential(header):
            _write(cast(BinaryIO, stream), header, read)
            return
        # gzip cannot seek back, and a pass over the disk costs less than making the source's values twice.
        with open(path.with_name("staged"), "w+b") as staged:
            _write(staged, header, read)
            staged.seek(0)
            shutil.copyfileobj(staged, stream, MIB)


def _write(stream: BinaryIO, header: Header, read: Read) -> None:
    import nibabel

    channels, depth, height, width = header.shape
    dtype = np.dtype(np.float32) if header.dtype == np.float16 else header.dtype  # NIfTI has no half floats
    nifti = nibabel.Nifti1Header() if max(header.shape) <= _LONGEST_NIFTI1_AXIS else nibabel.Nifti2Header()
    rank = 4 if channels > 1 else 2 if header.planar else 3
    nifti.set_data_shape((width, height, depth, channels)[:rank])
    nifti.set_data_dtype(dtype)
    _set_geometry(nifti, header)
    if header.meta.get("label_map"):
        nifti.set_intent("label")
    if header.planar and channels > 1:
        nifti["intent_name"] = PLANAR_MARK
    nifti.write_to(stream)
    write_array(stream, int(nifti["vox_offset"]), header, read, dtype)


def _set_geometry(nifti: Any, header: Header) -> None:
    unit, factor = unit_of(header.meta), 1.0
    if unit in FINER_UNITS:
        nifti["descrip"] = FINER_UNITS[unit]
        unit, factor = "um", conversion(unit, "um")
    nifti["xyzt_units"] = UNIT_CODES[unit] if unit else 0
    spacing = np.array(header.spacing[::-1], float) * factor
    if header.affine is not None:
        affine = np.diag([factor, factor, factor, 1]) @ header.affine
        nifti.set_sform(affine, "scanner")
        lengths = np.linalg.norm(affine[:3, :3], axis=0)
        if header.planar and lengths[2]:
            spacing[2] = lengths[2]
        directions = affine[:3, :3] / spacing
        if np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):  # a qform cannot hold a shear
            nifti.set_qform(affine, "scanner")
    nifti["pixdim"][1:4] = spacing
