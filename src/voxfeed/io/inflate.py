"""Inflates gzip, zlib or raw deflate data from a file into a buffer, in bounded memory and without the GIL."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB
from voxfeed.util import compat

Wrapper = Literal["gzip", "zlib", "raw"]

GZIP_MAGIC = b"\x1f\x8b"
# One match of 258 bytes takes at least 2 bits.
MOST_DEFLATE_RATIO = 1032
_READ_BYTES = 128 * KIB
_PIECE_BYTES = 256 * KIB
_DECODER_BYTES = 128 * KIB


def inflate_scratch(file: File, inflated: int) -> int:
    """The most that inflating so many bytes from a file allocates."""
    return 3 * _read_bytes(file) + 2 * min(max(inflated, _read_bytes(file)), _PIECE_BYTES) + _DECODER_BYTES


def _read_bytes(file: File) -> int:
    return min(max(file.size, KIB), _READ_BYTES)


def require_inflatable(file: File, declared: int, compressed: int, ratio: int = MOST_DEFLATE_RATIO) -> None:
    """Refuses a header that declares more bytes than `compressed` bytes could hold. Call it on opening."""
    if declared > ratio * compressed:
        raise ReadError(
            f"{file.path}: its header declares {declared:,} bytes, more than its {max(compressed, 0):,} compressed "
            "bytes could hold. The file is truncated or damaged. Copy or download it again."
        )


def inflate_into(
    file: File, offset: int, out: Any, *, wrapper: Wrapper = "gzip", skip: int = 0, spare: int = 0
) -> None:
    """Fills the contiguous buffer `out` from the stream at `offset`, after its first `skip` inflated bytes.

    The stream must end, with a right checksum, at most `spare` bytes later. Allocates `inflate_scratch` at most.
    """
    if wrapper == "gzip" and _inflate_clean_gzip(file, offset, _bytes_of(out), skip):
        return
    with inflating(file, offset, wrapper) as stream:
        stream.skip(skip)
        stream.read_into(out)
        stream.finish(spare)


def _inflate_clean_gzip(file: File, offset: int, out: np.ndarray, skip: int) -> bool:
    """isal's own reader writes straight into `out`, but cannot say what is wrong with a stream that is not clean."""
    with file.open(buffering=0) as stream, contextlib.suppress(Exception):
        stream.seek(offset)
        reader = compat.gzip_reader(stream, 4 * _read_bytes(file))
        return reader.seek(skip, 0) == skip and reader.readinto(out.data) == len(out) and not reader.read(1)
    return False


def _bytes_of(buffer: Any) -> np.ndarray:
    return buffer.reshape(-1).view(np.uint8) if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)


def inflate_head(file: File, offset: int, count: int, wrapper: Wrapper = "gzip") -> bytes:
    """The first `count` inflated bytes; fewer if the stream ends before."""
    with inflating(file, offset, wrapper) as stream:
        return stream.read(count)


@contextlib.contextmanager
def inflating(file: File, offset: int, wrapper: Wrapper = "gzip") -> Iterator["Inflater"]:
    """The stream at `offset`, for readers that take it piece by piece."""
    from isal import isal_zlib

    with file.open(buffering=0) as stream:
        stream.seek(offset)
        try:
            yield Inflater(file, stream, wrapper)
        except isal_zlib.error as error:  # type: ignore[misc]
            raise ReadError(
                f"{file.path}: the compressed data is damaged ({error}). Copy or download it again."
            ) from error


class Inflater:
    """A forward-only stream of inflated bytes. Gzip members that follow each other are one stream."""

    _pending: bytes

    def __init__(self, file: File, stream: BinaryIO, wrapper: Wrapper) -> None:
        self._name, self._stream, self._wrapper = file.path, stream, wrapper
        self._read_bytes = _read_bytes(file)
        self._start_member(b"")

    def read(self, count: int) -> bytes:
        """`count` bytes; fewer at the end of the stream."""
        data = b""
        while len(data) < count and (piece := self._piece(count - len(data))):
            data += piece
        return data

    def read_into(self, out: Any) -> None:
        """Fills a contiguous buffer."""
        target = _bytes_of(out)
        done = 0
        for piece in self._pieces(len(target)):
            target[done : done + len(piece)] = np.frombuffer(piece, np.uint8)  # NumPy copies without the GIL
            done += len(piece)

    def skip(self, count: int) -> None:
        for _ in self._pieces(count):
            pass

    def finish(self, spare: int = 0) -> None:
        """Reads to the end, where the checksum is, and refuses more than `spare` further bytes."""
        while piece := self._piece(spare + 1):
            spare -= len(piece)
            if spare < 0:
                raise ReadError(
                    f"{self._name}: the compressed data inflates past the size that its header declares, so one of "
                    "them is damaged. Copy or write the file again."
                )

    def _pieces(self, count: int) -> Iterator[bytes]:
        while count > 0:
            piece = self._piece(count)
            if not piece:
                raise self._truncated()
            count -= len(piece)
            yield piece

    def _piece(self, most: int) -> bytes:
        """Some bytes, or none at the end of the stream."""
        while not self._decoder.eof or self._next_member():
            data, self._pending = self._pending, b""
            starved = False
            if not data and self._decoder.needs_input:
                data = self._stream.read(self._read_bytes)
                starved = not data
            if piece := self._decoder.decompress(data, min(most, _PIECE_BYTES)):
                return piece
            if starved and not self._decoder.eof:
                raise self._truncated()
        return b""

    def _next_member(self) -> bool:
        if self._wrapper != "gzip":
            return False
        following = self._decoder.unused_data + self._stream.read(len(GZIP_MAGIC))
        if not following.startswith(GZIP_MAGIC):
            return False  # padding, which gzip ignores too
        self._start_member(following)
        return True

    def _start_member(self, data: bytes) -> None:
        from isal import igzip_lib

        flag = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB, "raw": igzip_lib.DECOMP_DEFLATE}
        self._decoder = igzip_lib.IgzipDecompressor(flag[self._wrapper])
        self._pending = data

    def _truncated(self) -> ReadError:
        return ReadError(
            f"{self._name}: the file is truncated: its compressed data ends early. Copy or download it again."
        )
