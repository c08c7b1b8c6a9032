"""A File that is on a server. Every answer is compared with the object as it was first seen."""

import contextlib
import contextvars
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.io.files import LONGEST_READ_AHEAD, File
from voxfeed.io.remote import clients
from voxfeed.io.remote.retrying import DeniedError, Failure, retried
from voxfeed.memory.sizes import KIB

Sink = Callable[[int, memoryview], None]

_BLOCK = 16 * KIB
_PIECE = 256 * KIB
_MOST_REMEMBERED = 512
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+)")
_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml[^>]*>\s*<ListBucket)", re.IGNORECASE)
_seen: contextvars.ContextVar[dict | None] = contextvars.ContextVar("answers while opening", default=None)


class RemoteFile(File):
    """`modified_ns` is a digest of the ETag and the time that the server gives."""

    __slots__ = ()

    @property
    def is_remote(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[BinaryIO]:
        stream = _Stream(self)
        try:
            yield stream  # type: ignore[misc]
        finally:
            if stream.failure:  # parsers take a failed read for a damaged file, or carry on without it
                raise stream.failure from None

    def read(self, offset: int, count: int) -> bytes:
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(max(0, min(count, self.size - offset)))

    def read_into(self, buffer: Any) -> None:
        with self.open() as stream:
            self.read_exactly(stream, 0, buffer)

    def expect(self, stream: Any, start: int, stop: int) -> None:
        if stop - start <= LONGEST_READ_AHEAD:
            stream.load(start, stop)

    def check(self) -> None:
        self.fetch(0, 1, lambda offset, data: None)

    def fetch(self, start: int, stop: int, sink: Sink) -> None:
        """Hands a range to `sink` in order, piece by piece with its offset. A broken transfer is taken up again."""
        stop = min(stop, self.size)

        async def request() -> None:
            nonlocal start
            async with clients.get(self.path, start, max(stop, 1)) as answer:
                at, size = _extent(answer)
                if size not in (None, self.size) or _version(answer) != self.modified_ns:
                    raise ReadError(
                        f"{self.path}: the object was changed after it was opened. Restore it, or open it again."
                    )
                if at > start:
                    raise Failure("the server sent another range than was asked for", lasting=True)
                while start < stop:
                    data = await answer.read(min(_PIECE, stop - at))
                    if not data:
                        raise Failure("the answer ended early")
                    if at + len(data) > start:
                        sink(start, memoryview(data)[start - at :])
                        start = at + len(data)
                    at += len(data)

        retried(self.path, lambda: clients.run(self.path, request))

    def fetch_into(self, start: int, out: memoryview) -> None:
        def sink(offset: int, data: memoryview) -> None:
            out[offset - start : offset - start + len(data)] = data

        self.fetch(start, start + len(out), sink)


@contextlib.contextmanager
def opening() -> Iterator[None]:
    """Within the block, answers are remembered: several readers look at the same names and headers."""
    token = _seen.set({})
    try:
        yield
    finally:
        _seen.reset(token)


def remembered(key: Any, make: Callable[[], Any]) -> Any:
    memo = _seen.get()
    if memo is None:
        return make()
    if (value := memo.get(key)) is None:
        if len(memo) >= _MOST_REMEMBERED:
            memo.clear()
        value = memo[key] = make()
    return value


def file_at(name: str) -> RemoteFile:
    found = _probe(name)
    if isinstance(found, ReadError):
        raise found
    return found[0]


def exists(name: str) -> bool:
    """False also for what is denied, and for the page with which a server lists a folder or says "not found"."""
    found = _probe(name)
    return not isinstance(found, ReadError) and not _PAGE.match(found[1])


def is_denied(name: str) -> bool:
    return isinstance(_probe(name), DeniedError)


def _probe(name: str) -> tuple[RemoteFile, bytes] | ReadError:
    """A GET, since a signed URL allows no HEAD, and the first bytes are wanted anyway."""

    async def request() -> tuple[RemoteFile, bytes]:
        async with clients.get(name, 0, _BLOCK) as answer:
            at, size = _extent(answer)
            head, count = b"", 0
            while (size is None or count < min(size, _BLOCK)) and (data := await answer.read(_BLOCK)):
                head, count = head + data[: _BLOCK - len(head)], count + len(data)
            if at or (size and not head):
                raise Failure("the answer ended early")
            return RemoteFile(name, count if size is None else size, _version(answer)), head

    def probe() -> tuple[RemoteFile, bytes] | ReadError:
        try:
            return retried(name, lambda: clients.run(name, request))
        except (MissingFileError, DeniedError) as error:
            return error

    return remembered(name, probe)


def _extent(answer: clients.Answer) -> tuple[int, int | None]:
    """Where the body starts in the object, and the object's size if the answer gives it."""
    if answer.status == 416:
        return 0, 0
    if answer.status == 200:
        length = answer.headers.get("content-length")
        return 0, None if length is None else int(length)
    if not (found := _CONTENT_RANGE.match(answer.headers.get("content-range", ""))):
        raise Failure("the server does not say which range it sent, and of how many bytes", lasting=True)
    return int(found[1]), int(found[2])


def _version(answer: clients.Answer) -> int:
    described = answer.headers.get("etag", "").removeprefix("W/"), answer.headers.get("last-modified")
    return int.from_bytes(hashlib.blake2b(ascii(described).encode(), digest_size=7).digest())


class _Stream(io.BufferedIOBase):
    """Reads ahead by twice what has been read in sequence, so a header costs little and a long run few requests."""

    mode = "rb"

    def __init__(self, file: RemoteFile) -> None:
        self.name, self._file = file.path, file
        self.failure: ReadError | None = None
        self._position = self._run_start = self._start = 0
        self._held = memoryview(b"")
        if (memo := _seen.get()) and isinstance(found := memo.get(file.path), tuple) and found[0] == file:
            self._held = memoryview(found[1])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = int(offset) + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        if position != self._position:
            self._position = self._run_start = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        data = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)
        out = out.cast("B")[: max(0, self._file.size - self._position)] if out.nbytes else memoryview(b"")
        count = len(out)
        while len(out):
            if 0 <= (at := self._position - self._start) < len(self._held):
                taken = min(len(out), len(self._held) - at)
                out[:taken] = self._held[at : at + taken]
            elif (ahead := self._read_ahead()) > len(out):
                self.load(self._position, self._position + ahead)
                continue
            else:
                self._fetch(self._position, out)
                taken = len(out)
            self._position += taken
            out = out[taken:]
        return count

    def load(self, start: int, stop: int) -> None:
        def fetch() -> memoryview:
            self._fetch(start, held := memoryview(bytearray(min(stop, self._file.size) - start)))
            return held

        self._held = memoryview(b"")
        self._start = start
        self._held = remembered((self._file, start, stop), fetch) if stop - start <= _BLOCK else fetch()

    def _read_ahead(self) -> int:
        # Voxels are asked for by their exact size, and their neighbours are another unit's.
        least = _BLOCK if _seen.get() else KIB
        return min(max(least, 2 * (self._position - self._run_start)), LONGEST_READ_AHEAD)

    def _fetch(self, start: int, out: memoryview) -> None:
        if self.failure:
            raise self.failure
        try:
            self._file.fetch_into(start, out)
        except ReadError as error:
            self.failure = error
            raise
