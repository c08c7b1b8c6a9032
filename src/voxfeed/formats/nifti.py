"""NIfTI-1, NIfTI-2 and Analyze: single files and .hdr/.img pairs, gzipped or not. nibabel parses the header."""

import math
import os
import re
from typing import Any

import numpy as np

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.channel_meta import fourth_axis_meta
from voxfeed.formats.nifti_geometry import geometry
from voxfeed.formats.reader import Options, Reader, Source
from voxfeed.formats.saved_geometry import PLANAR_MARK
from voxfeed.formats.stored import StoredReader, in_one_file
from voxfeed.io.files import File
from voxfeed.io.inflate import GZIP_MAGIC, inflate_head
from voxfeed.io.paths import is_file, split_mark

_SIZE_1, _SIZE_2 = 348, 540
_SIZES = {size.to_bytes(4, order): size for size in (_SIZE_1, _SIZE_2) for order in ("little", "big")}  # type: ignore[arg-type]
_PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
_MOST_PADDING = 512


def open_nifti(source: Source, options: Options) -> Reader | None:
    if not (file := source.file):
        return None
    described_in = (_name(file).lower().endswith((".img", ".img.gz")) and _partner(file, "hdr")) or file
    head = source.head if described_in is file else described_in.read(0, _SIZE_2)
    if gzipped := head.startswith(GZIP_MAGIC):
        head = inflate_head(described_in, 0, _SIZE_2)
    if (header := _parsed(described_in, head)) is None:
        return None
    axes, stored = _layout(described_in, header)
    offset = int(header.get_data_offset())
    if getattr(header, "is_single", False):
        file, offset = described_in, offset or header.single_vox_offset
    else:
        file = _data_of_pair(file) if described_in is file else file
        raw_size = offset + math.prod(axes.shape) * stored.itemsize
        gzipped = file.read(0, 2) == GZIP_MAGIC and (_name(file).lower().endswith(".gz") or file.size < raw_size)
    if offset < 0:
        raise ReadError(f"{described_in.path}: the header is damaged: its data starts at byte {offset}.")
    rescale = None if "S" in axes.letters else _rescale(header)
    described = geometry(header, axes.shape[1])
    described["meta"]["format"] = "nifti" if hasattr(header, "is_single") else "analyze"
    described["meta"] |= {"rescale": rescale} if rescale else {}
    described["meta"] |= fourth_axis_meta(axes.shape[0]) if axes.letters == "TZYX" else axes.meta()
    data = in_one_file(file, offset, axes, stored, gzipped=gzipped, spare=_MOST_PADDING)
    reader = StoredReader(data, rescale=rescale, **described)
    reader.files = tuple(dict.fromkeys([file, described_in]))
    return reader


def _parsed(file: File, head: bytes) -> Any:
    if not (size := _SIZES.get(head[:4])):
        return None
    if len(head) < size:
        raise ReadError(f"{file.path}: the file is truncated within its header. Copy or download it again.")
    magic = head[344:348] if size == _SIZE_1 else head[4:8]
    if magic[:2] not in (b"n+", b"ni") and (size == _SIZE_2 or not _PAIR_SUFFIX.search(_name(file))):
        return None  # Analyze has no mark of its own, and four bytes alone prove little
    from nibabel import nifti1, nifti2, spm2analyze

    kinds: dict[bytes, Any] = {
        b"n+1\0": nifti1.Nifti1Header,
        b"ni1\0": nifti1.Nifti1PairHeader,
        b"n+2\0": nifti2.Nifti2Header,
        b"ni2\0": nifti2.Nifti2PairHeader,
    }
    byte_order = "<" if head[0] else ">"
    return kinds.get(magic, spm2analyze.Spm2AnalyzeHeader)(head[:size], byte_order)


def _name(file: File) -> str:
    return split_mark(file.path)[0]


def _partner(file: File, suffix: str) -> File | None:
    path, mark = split_mark(file.path)
    stem = _PAIR_SUFFIX.sub("", path)
    endings = dict.fromkeys([path[-3:] if path.lower().endswith(".gz") else "", "", ".gz", ".GZ"])
    # The file's own case first: where names ignore case, any spelling is found, and would then count as another file.
    cases = (suffix, suffix.upper())[:: -1 if path[len(stem) :][:4].isupper() else 1]
    names = [f"{stem}.{case}{ending}{mark}" for ending in endings for case in cases]
    return next((File.at(name) for name in names if is_file(name)), None)


def _data_of_pair(header_file: File) -> File:
    if file := _partner(header_file, "img"):
        return file
    expected = _PAIR_SUFFIX.sub("", os.path.basename(_name(header_file))) + ".img"
    raise MissingFileError(f"{header_file.path}: its voxels belong in {expected}, which is missing. Put it beside it.")


def _layout(file: File, header: Any) -> tuple[Axes, np.dtype]:
    shape = (*header.get_data_shape(), 1)[: max(2, header["dim"][0])][::-1]
    planar = shape[-3:-2] == (1,) and PLANAR_MARK in header.binaryblock
    letters = ("CCCCCYX" if planar else "CCCTZYX")[-len(shape) :]
    dtype = header.get_data_dtype()
    if dtype.names:
        return Axes.of(file.path, (*shape, len(dtype.names)), letters + "S"), np.dtype(np.uint8)
    return Axes.of(file.path, shape, letters), dtype


def _rescale(header: Any) -> tuple[float, float] | None:
    slope, intercept = header.get_slope_inter()
    rescale = (float(slope or 1), float(intercept or 0))
    return None if rescale == (1, 0) else rescale
