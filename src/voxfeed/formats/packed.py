"""An array that follows a simple header: in one file or split over several, raw, compressed or as text."""

import bz2
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.reader import Source, naming_errors
from voxfeed.io.files import File
from voxfeed.io.inflate import (
    GZIP_MAGIC,
    MOST_DEFLATE_RATIO,
    inflate_head,
    inflate_scratch,
    inflating,
    require_inflatable,
)
from voxfeed.io.raw import RAW_SCRATCH, RawArray
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Shape, Window, cells, relative

_PIECE_BYTES = 64 * KIB
_MOST_RATIO = {"gzip": MOST_DEFLATE_RATIO, "zlib": MOST_DEFLATE_RATIO, "bzip2": 2_000_000}
_SCRATCH = {"raw": RAW_SCRATCH, "bzip2": 5 * MIB, "text": 4 * MIB}
_LONGEST_NUMBER = 400


def content_head(source: Source, count: int) -> tuple[bytes, bool]:
    """A file's first bytes, seen through gzip, and whether it is gzipped."""
    if source.file and source.head.startswith(GZIP_MAGIC + b"\x08"):
        return inflate_head(source.file, 0, count), True
    return source.head[:count], False


class Part(NamedTuple):
    """Values that start at `offset`. A compressed stream has `skip` bytes before them and up to `spare` after."""

    file: File
    offset: int
    skip: int = 0
    spare: int = 0


class PackedArray:
    """A C-ordered array whose slowest axes are split evenly over `parts`. An encoded part is one decode unit."""

    def __init__(self, name: str, axes: Axes, dtype: np.dtype, encoding: str, parts: Sequence[Part]) -> None:
        """`dtype` has the byte order of the files. `encoding` is raw, gzip, zlib, bzip2 or text."""
        self._axes, self._stored, self._encoding, self._parts = axes, dtype, encoding, tuple(parts)
        self._part_shape = _part_shape(name, axes.stored_shape, len(parts))
        self.dtype = value_dtype(name, dtype)
        self.unit = None if encoding == "raw" else axes.unit(self._part_shape)
        nbytes = math.prod(self._part_shape) * dtype.itemsize
        own = _SCRATCH.get(encoding) or max(inflate_scratch(p.file, p.skip + nbytes + p.spare) for p in parts)
        self.scratch = own + 2 * axes.scratch(self.dtype, None)
        self.files = tuple(dict.fromkeys(part.file for part in parts))
        for part in parts:
            self._require_room(part)

    def fill(self, window: Window, out: np.ndarray) -> None:
        if self.unit is None:
            self._axes.fill(window, out, self._read_raw)
            return
        part = self._part_at(self._axes.pieces(window, out)[0][0])
        with naming_errors(part.file.path), self._stream(part) as stream:
            stream.skip(part.skip)
            # The window is the whole part, so its tiles are asked for in the order of the stream.
            self._axes.fill(window, out, lambda _, buffer: stream.read_into(buffer))
            stream.finish(part.spare)
        if not self._stored.isnative and self._encoding != "text":
            out.byteswap(inplace=True)

    def _read_raw(self, window: Window, out: np.ndarray) -> None:
        for cell in cells(window, self._part_shape):
            part = self._part_at(cell)
            firsts = [s.start % n for s, n in zip(cell, self._part_shape, strict=True)]
            inside = tuple([slice(first, first + s.stop - s.start) for first, s in zip(firsts, cell, strict=True)])
            RawArray(part.file, part.offset, self._part_shape, self._stored).read(inside, out[relative(cell, window)])

    def _part_at(self, window: Window) -> Part:
        number = 0
        for s, size, part_size in zip(window, self._axes.stored_shape, self._part_shape, strict=True):
            number = number * (size // part_size) + s.start // part_size
        return self._parts[number]

    @contextlib.contextmanager
    def _stream(self, part: Part) -> Iterator[Any]:
        if self._encoding in ("gzip", "zlib"):
            with inflating(part.file, part.offset, "gzip" if self._encoding == "gzip" else "zlib") as inflater:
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
            declared = part.skip + count * self.dtype.itemsize
            require_inflatable(part.file, declared, part.file.size - part.offset, _MOST_RATIO[self._encoding])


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
            flat[: len(words)] = np.array([parse(word) for word in words], object)  # refuses what does not fit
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
