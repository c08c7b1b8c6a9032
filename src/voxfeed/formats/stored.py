"""An array that lies at an offset of one file, or is split over several: raw, compressed or as text."""

import bz2
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.reader import Header, Reader, Source, naming_errors
from voxfeed.formats.scaling import SCALING_SCRATCH, rescale, room_for_stored
from voxfeed.io.files import File
from voxfeed.io.inflate import (
    GZIP_MAGIC,
    MOST_DEFLATE_RATIO,
    Wrapper,
    inflate_head,
    inflate_into,
    inflate_scratch,
    inflating,
    require_inflatable,
)
from voxfeed.io.raw import RAW_SCRATCH, RawArray, RawLayout
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window, cells, relative, size_of, tiles, whole

_PIECE_BYTES = 64 * KIB
_WRAPPERS: dict[str, Wrapper] = {"gzip": "gzip", "zlib": "zlib", "deflate": "raw"}
_MOST_BZIP2_RATIO = 2_000_000
_SCRATCH = {"raw": RAW_SCRATCH, "bzip2": 5 * MIB, "text": 4 * MIB}
_LONGEST_NUMBER = 400


def content_head(source: Source, count: int) -> tuple[bytes, bool]:
    """A file's first bytes, seen through gzip, and whether it is gzipped."""
    if source.file and source.head.startswith(GZIP_MAGIC + b"\x08"):
        return inflate_head(source.file, 0, count), True
    return source.head[:count], False


class Part(NamedTuple):
    """Values that start at `offset`. A compressed stream has `skip` bytes before them and up to `spare` after.

    size: of the compressed stream, where the file goes on after it.
    crc: a ZIP member's CRC-32 after the skipped bytes, and at its end.
    """

    file: File
    offset: int
    skip: int = 0
    spare: int = 0
    size: int | None = None
    crc: tuple[int, int] | None = None


class StoredArray:
    """An array whose slowest axes are split evenly over `parts`. An encoded part is one decode unit."""

    def __init__(
        self, name: str, axes: Axes, dtype: np.dtype, encoding: str, parts: Sequence[Part], *, fortran: bool = False
    ) -> None:
        """`dtype` has the files' byte order. `encoding` is raw, gzip, zlib, deflate, bzip2 or text.

        Only an array of one part can be in `fortran` order.
        """
        self.axes, self._encoding, self._parts, self._fortran = axes, encoding, tuple(parts), fortran
        self.dtype = value_dtype(name, dtype)
        self._stored = self.dtype if dtype.isnative or encoding == "text" else dtype
        self._part_shape = _part_shape(name, axes.stored_shape, len(parts))
        self.unit = None if encoding == "raw" else axes.unit(self._part_shape)
        self.files = tuple(dict.fromkeys(part.file for part in parts))
        nbytes = math.prod(self._part_shape) * dtype.itemsize
        own = _SCRATCH.get(encoding) or max(inflate_scratch(p.file, p.skip + nbytes + p.spare) for p in parts)
        self.scratch = own + 2 * axes.scratch(self.dtype, self.unit if fortran else None)
        if fortran:
            self.scratch += nbytes if self.unit else min(32 * _PIECE_BYTES, 32 * nbytes)  # a piece, and its offsets
        for part in parts:
            self._require_room(part)
        self._whole = self._raw(parts[0]) if encoding == "raw" and len(parts) == 1 else None

    @property
    def layout(self) -> RawLayout | None:
        """For a reader that gives these values unchanged."""
        return self._whole.layout(self.axes.strides) if self._whole and not self._fortran else None

    def fill(self, window: Window, out: np.ndarray) -> None:
        if self.unit is None:
            self.axes.fill(window, out, self._in_c_order(self._read_raw))
            return
        part = self._part_at(self.axes.pieces(window, out)[0][0])
        with naming_errors(part.file.path):
            if self._encoding in _WRAPPERS and (self._fortran or not self.axes.reorders):
                self.axes.fill(window, out, self._in_c_order(functools.partial(self._inflate, part)), decoded=True)
            else:
                self._stream(part, window, out)
        if not self._stored.isnative:
            np.copyto(flat := out.reshape(-1), flat.view(self._stored))  # unlike byteswap, this releases the GIL

    def _in_c_order(self, read: Callable[[Window, np.ndarray], None]) -> Callable[[Window, np.ndarray], None]:
        def transposed(window: Window, out: np.ndarray) -> None:
            window = window[::-1]
            for tile in [window] if self.unit else tiles(window, _PIECE_BYTES):
                read(tile, buffer := np.empty(size_of(tile), out.dtype))
                out.T[relative(tile, window)] = buffer

        return transposed if self._fortran else read

    def _raw(self, part: Part) -> RawArray:
        return RawArray(part.file, part.offset, self._part_shape[:: -1 if self._fortran else 1], self._stored)

    def _read_raw(self, window: Window, out: np.ndarray) -> None:
        if self._whole:
            self._whole.read(window, out)
            return
        for cell in cells(window, self._part_shape):
            firsts = [s.start % n for s, n in zip(cell, self._part_shape, strict=True)]
            inside = tuple([slice(first, first + s.stop - s.start) for first, s in zip(firsts, cell, strict=True)])
            self._raw(self._part_at(cell)).read(inside, out[relative(cell, window)])

    def _part_at(self, window: Window) -> Part:
        number = 0
        for s, size, part_size in zip(window, self.axes.stored_shape, self._part_shape, strict=True):
            number = number * (size // part_size) + s.start // part_size
        return self._parts[number]

    def _inflate(self, part: Part, _: Window, out: np.ndarray) -> None:
        """In one call, which is the quicker way."""
        inflate_into(part.file, part.offset, out, wrapper=_WRAPPERS[self._encoding], skip=part.skip, spare=part.spare)
        _check_crc(part, [out])

    def _stream(self, part: Part, window: Window, out: np.ndarray) -> None:
        """The window is the whole part, so its tiles are asked for in the order of the stream."""
        with self._opened(part) as stream:
            stream.skip(part.skip)
            self.axes.fill(window, out, lambda _, buffer: stream.read_into(buffer))
            stream.finish(part.spare)
        stored = [view for _, view in self.axes.pieces(window, out)]
        _check_crc(part, (view[tile] for view in stored for tile in tiles(whole(view.shape), _PIECE_BYTES // 8)))

    @contextlib.contextmanager
    def _opened(self, part: Part) -> Iterator[Any]:
        if self._encoding in _WRAPPERS:
            with inflating(part.file, part.offset, _WRAPPERS[self._encoding]) as inflater:
                yield inflater
            return
        with part.file.open() as stream:
            stream.seek(part.offset)
            yield (_Bzip2Stream if self._encoding == "bzip2" else _TextStream)(part.file.path, stream)

    def _require_room(self, part: Part) -> None:
        count = math.prod(self._part_shape)
        if self._encoding == "raw":
            part.file.require(part.offset + count * self.dtype.itemsize)
        elif self._encoding == "text":
            part.file.require(part.offset + 2 * count - 1)
        else:
            size = part.file.size - part.offset if part.size is None else part.size
            ratio = _MOST_BZIP2_RATIO if self._encoding == "bzip2" else MOST_DEFLATE_RATIO
            require_inflatable(part.file, part.skip + count * self.dtype.itemsize, size, ratio)


class StoredReader(Reader):
    """A stored array and what its header says, which is all that NIfTI, MGH, .npy and .npz need."""

    _tag = Tag("BlockReader")

    def __init__(self, data: StoredArray, *, rescale: tuple[float, float] | None = None, **described: Any) -> None:
        """`rescale` is a slope and an intercept. `described` holds the spacing, affine and meta of the Header."""
        self.name, self.files, self._data, self._rescale = data.files[0].path, data.files, data, rescale
        self._direct = None if rescale else data.layout
        dtype = np.result_type(data.dtype, np.float32) if rescale else data.dtype
        scratch = data.scratch + (SCALING_SCRATCH if rescale else 0)
        self.header = Header(data.axes.shape, dtype, data.axes.planar, unit=data.unit, scratch=scratch, **described)

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._data.fill(window, stored := room_for_stored(out, self._data.dtype))
        if self._rescale:
            rescale(stored, out, *self._rescale)


def in_one_file(file: File, offset: int, axes: Axes, dtype: np.dtype, *, gzipped: bool, spare: int) -> StoredArray:
    """The array at an offset of a file's content, which may be gzipped as a whole and then go on for `spare` bytes."""
    part = Part(file, 0, offset, spare) if gzipped else Part(file, offset)
    return StoredArray(file.path, axes, dtype, "gzip" if gzipped else "raw", [part])


def _check_crc(part: Part, pieces: Iterable[np.ndarray]) -> None:
    if part.crc:
        from isal import isal_zlib

        crc, expected = part.crc
        for piece in pieces:
            crc = isal_zlib.crc32(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data, crc)
        if crc != expected:
            raise ReadError(f"{part.file.path}: the data is damaged: its checksum is wrong. Copy or download it again.")


def _part_shape(name: str, shape: Shape, parts: int) -> Shape:
    part_shape, left = list(shape), parts
    for axis, size in enumerate(shape):
        if not left or (size % left and left % size):
            break
        part_shape[axis], left = max(1, size // left), max(1, left // size)
        if left == 1:
            return tuple(part_shape)
    raise ReadError(f"{name}: names {parts} data files, which cannot share sizes {shape[::-1]} evenly. Fix the header.")


def _ends_early(name: str) -> ReadError:
    return ReadError(f"{name}: the file is truncated: its data ends early. Copy or download it again.")


def _runs_on(name: str) -> ReadError:
    return ReadError(f"{name}: the data runs past the size that its header declares. Copy or write the file again.")


class _Bzip2Stream:
    def __init__(self, name: str, stream: BinaryIO) -> None:
        self._name, self._stream = name, bz2.BZ2File(stream)

    def skip(self, count: int) -> None:
        self._stream.seek(count)

    def read_into(self, out: np.ndarray) -> None:
        flat = out.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _PIECE_BYTES):
            piece = flat[start : start + _PIECE_BYTES]
            if self._stream.readinto(piece.data) < len(piece):
                raise _ends_early(self._name)

    def finish(self, spare: int) -> None:
        if len(self._stream.read(spare + 1)) > spare:
            raise _runs_on(self._name)


class _TextStream:
    """Numbers apart by white space or commas."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self._name, self._stream = name, stream
        self._words: list[bytes] = []
        self._unfinished = b""

    def skip(self, count: int) -> None:
        self._stream.seek(count, 1)

    def read_into(self, out: np.ndarray) -> None:
        flat = out.reshape(-1)
        parse = float if out.dtype.kind == "f" else int
        while len(flat):
            if not self._refill():
                raise _ends_early(self._name)
            words, self._words = self._words[: len(flat)], self._words[len(flat) :]
            numbers = [parse(word) for word in words]
            flat[: len(words)] = np.array(numbers, object)
            if parse is int and flat[: len(words)].tolist() != numbers:  # NumPy 1 wraps what NumPy 2 refuses
                raise OverflowError(f"a number is out of bounds for {out.dtype}")
            flat = flat[len(words) :]

    def finish(self, spare: int) -> None:
        if self._refill():
            raise _runs_on(self._name)

    def _refill(self) -> bool:
        while not self._words:
            piece = self._stream.read(_PIECE_BYTES)
            text = self._unfinished + piece.replace(b",", b" ")
            self._words = text.split()
            self._unfinished = self._words.pop() if piece and not text[-1:].isspace() else b""
            if len(self._unfinished) > _LONGEST_NUMBER:
                raise ReadError(f"{self._name}: its header declares numbers as text, and the data is not. Fix it.")
            if not piece:
                break
        return bool(self._words)
