"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import contextlib
import functools
import io
import struct
import zipfile
import zlib
from typing import NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.axis_names import warn_of_channels_last
from voxfeed.formats.keys import choose_a_key, no_such_key
from voxfeed.formats.reader import Options, Reader, Source
from voxfeed.formats.saved_geometry import PLANAR_MARK
from voxfeed.formats.stored import Part, StoredArray, StoredReader
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_head
from voxfeed.util.windows import Shape

_MOST_HEADER_BYTES = 12 + 10_000  # NumPy's own limit
_PARSING_RETRIES = 4
_ZIP_ENTRY = struct.Struct("<26xHH")


class _Array(NamedTuple):
    shape: Shape
    fortran: bool
    dtype: np.dtype
    header_bytes: bytes

    @classmethod
    def described_by(cls, head: bytes) -> "_Array":
        start = 10 if head[6:7] == b"\1" else 12
        head = head[: start + int.from_bytes(head[8:start], "little")]
        # NumPy parses with `ast`, which before Python 3.11.8 fails at times if another thread parses too (gh-106905).
        for _ in range(_PARSING_RETRIES):
            with contextlib.suppress(SystemError):
                return cls._parsed(head)
        return cls._parsed(head)

    @classmethod
    @functools.lru_cache(maxsize=64)
    def _parsed(cls, head: bytes) -> "_Array":
        stream = io.BytesIO(head)
        old = np.lib.format.read_magic(stream) == (1, 0)
        described = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
        return cls(*described, head[: stream.tell()])

    def reader(self, part: Part, options: Options, meta: dict) -> Reader:
        file = part.file
        if self.dtype.hasobject:
            raise ReadError(f"{file.path}: holds pickled Python objects, which are never loaded. Save a plain array.")
        letters = options.axes or ("CYX" if PLANAR_MARK in self.header_bytes else None)
        if not letters:
            warn_of_channels_last(file.path, self.shape)
        axes = Axes.of(file.path, self.shape, letters)
        data = StoredArray(file.path, axes, self.dtype, "deflate" if part.crc else "raw", [part], fortran=self.fortran)
        return StoredReader(data, meta=meta | axes.meta())


def open_npy(source: Source, options: Options) -> Reader | None:
    if not source.file or not source.head.startswith(b"\x93NUMPY"):
        return None
    array = _Array.described_by(source.file.read(0, _MOST_HEADER_BYTES))
    return array.reader(Part(source.file, len(array.header_bytes)), options, {"format": "npy"})


def open_npz(source: Source, options: Options) -> Reader | None:
    if not (file := source.file) or not source.head.startswith(b"PK\x03\x04"):
        return None
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    if not members:
        return None
    key = _chosen_key(file, members, options.key)
    info, meta = members[key], {"format": "npz", "key": key}
    start, array = _locate(file, info)
    skip = len(array.header_bytes)
    if info.compress_type == zipfile.ZIP_DEFLATED:
        part = Part(file, start, skip, size=info.compress_size, crc=(zlib.crc32(array.header_bytes), info.CRC))
    else:
        part = Part(file, start + skip)
    reader = array.reader(part, options, meta)
    if skip + array.dtype.itemsize * np.prod(array.shape, dtype=object) != info.file_size:
        raise ReadError(f"{file.path}: {key!r} is damaged: its shape does not fit its size. Write the file again.")
    return reader


def _chosen_key(file: File, members: dict[str, zipfile.ZipInfo], key: str | int | None) -> str:
    if key in members:
        return str(key)
    if isinstance(key, int | np.integer) and 0 <= key < len(members):
        return list(members)[key]
    arrays = {name: _locate(file, info)[1] for name, info in members.items()}
    # An affine or a table of spacings beside the image is no rival to it.
    images = [name for name, array in arrays.items() if len(array.shape) >= 2 and array.dtype.kind in "biuf"]
    images = [name for name in images if max(arrays[name].shape) > 4] or images or list(arrays)
    if key is None and len(images) == 1:
        return images[0]
    raise choose_a_key(file.path, images) if key is None else no_such_key(file.path, key, images)


def _locate(file: File, info: zipfile.ZipInfo) -> tuple[int, _Array]:
    """Where a member's bytes start, and its array's header."""
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ReadError(f"{file.path}: is encrypted, or compressed in a way that np.savez never is. Unpack it first.")
    lengths = _ZIP_ENTRY.unpack(file.read(info.header_offset, _ZIP_ENTRY.size))
    start = info.header_offset + _ZIP_ENTRY.size + sum(lengths)
    file.require(start + info.compress_size)
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return start, _Array.described_by(inflate_head(file, start, _MOST_HEADER_BYTES, "raw"))
    return start, _Array.described_by(file.read(start, _MOST_HEADER_BYTES))
