"""A file as it was when first seen. Readers reach bytes only through it."""

import array
import contextlib
import io
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from voxfeed import kernels
from voxfeed.errors import MissingFileError, ReadError
from voxfeed.io.paths import absolute, is_url
from voxfeed.memory.sizes import MIB
from voxfeed.util import compat

LONGEST_READ_AHEAD = 4 * MIB  # of a remote file's stream
_REQUEST = struct.Struct("=5q")
_PATHS_AT_ONCE = 64  # each call of Python's would hand the GIL over
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class File(NamedTuple):
    """No descriptor stays open between reads, so any number of files can be in use, from any thread or fork."""

    path: str
    size: int
    modified_ns: int

    @property
    def is_remote(self) -> bool:
        return False

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        if is_url(path):
            from voxfeed.io.remote import objects, urls

            return objects.file_at(urls.name_of(str(path)))
        path = absolute(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise named_os_error(path, error) from error
        return cls(path, status.st_size, status.st_mtime_ns)

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[BinaryIO]:
        """A binary stream. If the file is not as it was, before or after the block, that is the error raised."""
        with naming_os_errors(self.path), open(self.path, "rb", buffering=buffering) as stream:
            self._compare(os.fstat(stream.fileno()))
            try:
                yield stream  # type: ignore[misc]
            except Exception:
                self.check()
                raise
            self.check()

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes; fewer at the end of the file."""
        count = max(0, min(count, self.size - offset))
        try:
            descriptor = os.open(self.path, _READING)
            try:
                if offset:
                    os.lseek(descriptor, offset, os.SEEK_SET)
                data = os.read(descriptor, count)
                while len(data) < count and (more := os.read(descriptor, count - len(data))):
                    data += more
                self._compare(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise named_os_error(self.path, error) from error
        return data

    def read_into(self, buffer: Any) -> None:
        """The whole file, into a uint8 array of its size."""
        if read_at_once(self.path, buffer, self) == self.size:
            return
        try:
            with io.FileIO(self.path) as stream:
                done = count = stream.readinto(buffer)
                while count and done < self.size:
                    done += (count := stream.readinto(buffer[done:]))
                self._compare(os.fstat(stream.fileno()))
        except OSError as error:
            raise named_os_error(self.path, error) from error
        if done < self.size:
            raise ReadError(f"{self.path}: the file is truncated. Copy or download it again.")

    def read_exactly(self, stream: BinaryIO, offset: int, buffer: Any) -> None:
        """Fills a contiguous buffer from a stream that `open` gave."""
        view = memoryview(buffer).cast("B")
        self.require(offset + len(view))
        stream.seek(offset)
        while len(view):
            count = stream.readinto(view)  # type: ignore[attr-defined]
            if not count:
                raise ReadError(f"{self.path}: the file is truncated. Copy or download it again.")
            view = view[count:]

    def expect(self, stream: BinaryIO, start: int, stop: int) -> None:
        """Says that this range of a stream is about to be read in parts, so that one request can fetch it."""

    def require(self, end: int) -> None:
        """Refuses a header that declares bytes up to `end` when the file is shorter."""
        if end > self.size:
            raise ReadError(
                f"{self.path}: the file is truncated: its header declares {end:,} bytes and it has {self.size:,}. "
                "Copy or download it again."
            )

    def check(self) -> None:
        """Raises if the file has gone or changed since it was first seen."""
        try:
            self._compare(os.stat(self.path))
        except OSError as error:
            raise named_os_error(self.path, error) from error

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            change = f"was truncated from {self.size:,} to {status.st_size:,} bytes"
        elif (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            change = "was changed"
        else:
            return
        raise ReadError(f"{self.path}: the file {change} after it was opened. Restore it, or open it again.")


class LatestStream(contextlib.ExitStack):
    """Keeps one file open, unbuffered, until another is asked for or the block ends."""

    _file: File | None = None

    def of(self, file: File) -> BinaryIO:
        if file != self._file:
            self.close()
            self._stream, self._file = self.enter_context(file.open(buffering=0)), file
        return self._stream


def read_at_once(path: str, buffer: np.ndarray, witness: File) -> int:
    """Reads all of a local file and then checks `witness`, in one call: each of Python's would hand the GIL over.

    Returns the size, or -1 if anything is amiss. An ordinary read then finds out what.
    """
    if not kernels.pread.AVAILABLE:
        return -1
    first = os.fsencode(path) + b"\0"
    request = _REQUEST.pack(kernels.rows.address(buffer), len(buffer), len(first), witness.size, witness.modified_ns)
    return kernels.pread.read_file(request, first + os.fsencode(witness.path))


def decode_at_once(codec: str, files: list[tuple[str, np.ndarray]], buffer: np.ndarray, witness: File) -> list[bool]:
    """Decompresses local files, each into a contiguous array, as `read_at_once` reads one. The arrays are of one size.

    Says of each whether it is filled. None is if the kernels lack the codec.
    """
    if not (kernels.pread.AVAILABLE and codec in kernels.decode.CODECS):
        return [False] * len(files)
    number, name = kernels.decode.CODECS[codec]
    if not (function := compat.codec_function(codec, name)):
        return [False] * len(files)
    address = kernels.rows.address
    described = number, function, files[0][1].nbytes, address(buffer), len(buffer), witness.size, witness.modified_ns
    request = array.array("q", [*described, *[address(out) for _, out in files]])
    paths = os.fsencode("\0".join([witness.path, *[path for path, _ in files], ""]))
    is_unchanged = kernels.decode.decode_files(request.buffer_info()[0], paths)
    return [bool(is_unchanged and not left) for left in request[len(described) :]]


def are_absent(paths: Iterable[str]) -> bool:
    """Whether nothing is at any of these local paths, not even a broken link. Of any other fault, a read will tell."""
    if not kernels.pread.AVAILABLE:
        return all(map(_is_absent, paths))
    remaining = iter(paths)
    while some := list(itertools.islice(remaining, _PATHS_AT_ONCE)):
        if not kernels.pread.are_absent(os.fsencode("\0".join([*some, ""]))):
            return False
    return True


def _is_absent(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def any_remote(files: Iterable[File]) -> bool:
    return not {File}.issuperset(map(type, files))  # every open asks this of every file


@contextlib.contextmanager
def naming_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except ReadError:
        raise
    except OSError as error:
        raise named_os_error(path, error) from error


def named_os_error(path: str, error: OSError) -> ReadError:
    """For code that runs for each chunk or picture, where a context manager would cost as much as the call."""
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{path}: no such file or folder. Check the path.")
    return ReadError(f"{path}: cannot be read: {error.strerror or error}.")
