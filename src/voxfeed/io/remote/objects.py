"""A File that is on a server. Every answer is compared with the object as it was first seen."""

import contextlib
import hashlib
import os
import re
import tempfile
import typing
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.io.files import LONGEST_READ_AHEAD, File, naming_os_errors
from voxfeed.io.remote import clients, encodings
from voxfeed.io.remote.clients import PIECE, Answer
from voxfeed.io.remote.retrying import DeniedError, Failure
from voxfeed.io.remote.streams import BLOCK, Stream, recalled, remembered
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import GIB, MIB, format_size

Sink = Callable[[int, memoryview], None]

_MOST_ASKS = 32  # for the replica that was first seen
_ROOM_FOR_COPIES, _MOST_COPIES = 4 * GIB, 64
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml[^>]*>\s*<ListBucket)", re.IGNORECASE)
_replicas = Memo(4 * MIB)  # pairs of a file and another version that is known to stand for it
_copies = Memo(_ROOM_FOR_COPIES + MIB)


class RemoteFile(File):
    """`modified_ns` is a digest of the ETag and the time that the server gives."""

    __slots__ = ()

    @property
    def is_remote(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[BinaryIO]:
        found = recalled(self.path)
        stream = Stream(self, found.head if isinstance(found, Found) and found.file == self else b"")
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
        clients.run(self.path, self.verify)

    async def verify(self) -> None:
        await self._transfer(0, 1, lambda offset, data: None)

    def fetch(self, start: int, stop: int, sink: Sink) -> None:
        """Hands a range to `sink` in order, piece by piece with its offset. A broken transfer is taken up again."""
        clients.run(self.path, lambda: self._transfer(start, stop, sink))

    async def bytes_at(self, start: int, count: int) -> memoryview:
        await self._transfer(start, start + count, _sink_into(start, out := memoryview(bytearray(count))))
        return out

    async def _transfer(self, start: int, stop: int, sink: Sink) -> None:
        stop = min(stop, self.size)

        async def request() -> None:
            nonlocal start
            async with self._answer((start, max(stop, 1)), self.size) as answer:
                at, size = _extent(answer)
                if at > start:
                    raise Failure("the server sent another range than was asked for", lasting=True)
                if size is None and encodings.coding_of(answer) and not encodings.is_gzip_name(self.path):
                    raise Failure("the server compresses only some of its answers")
                while start < stop:
                    data = await answer.read(min(PIECE, stop - at))
                    if not data:
                        raise Failure("the answer ended early")
                    if at + len(data) > start:
                        sink(start, memoryview(data)[start - at :])
                        start = at + len(data)
                    at += len(data)

        await clients.persist(self.path, request)

    @contextlib.asynccontextmanager
    async def _answer(self, span: tuple[int, int] | None, size: int | None) -> AsyncIterator[Answer]:
        """About the object as it was. After a change its first ETag never comes back, and among replicas it does."""
        others: dict[int, str | None] = {}
        for _ in range(_MOST_ASKS):
            async with clients.get(self.path, span) as answer:
                if size is not None and _extent(answer)[1] not in (None, size):
                    break
                version, time = _version(answer), answer.headers.get("last-modified")
                if version == self.modified_ns or _replicas.get((self, version)):
                    for other in [other for other in others if time and others[other] == time]:
                        _replicas.put((self, other), True, len(self.path))
                    yield answer
                    return
                others[version] = time
        raise self._changed()

    def _changed(self) -> ReadError:
        return ReadError(f"{self.path}: the object was changed after it was opened. Restore it, or open it again.")

    def fetch_into(self, start: int, out: memoryview) -> None:
        self.fetch(start, start + len(out), _sink_into(start, out))


class _EncodedFile(RemoteFile):
    """Kept with a Content-Encoding, and read from a decoded copy in a temporary file. `size` is that of the copy."""

    __slots__ = ()

    async def verify(self) -> None:
        async def request() -> None:
            async with self._answer((0, 1), None):
                pass

        await clients.persist(self.path, request)

    async def _transfer(self, start: int, stop: int, sink: Sink) -> None:
        async def request() -> _Copy:
            async with self._answer(None, None) as answer:
                file, copy = await _copied(self.path, answer)
            if file.size != self.size:
                raise self._changed()
            return copy.kept_for(self)

        copy = _copies.get((os.getpid(), self))
        if copy is None:
            copy = await clients.shared((self, "copy"), lambda: clients.persist(self.path, request))
        copy.stream.seek(start)  # only the event loop's thread uses it
        for at in range(start, min(stop, self.size), PIECE):
            sink(at, memoryview(copy.stream.read(min(PIECE, stop - at))))


class _Copy:
    def __init__(self) -> None:
        self.stream = tempfile.SpooledTemporaryFile(BLOCK)  # noqa: SIM115
        weakref.finalize(self, self.stream.close)

    def kept_for(self, file: RemoteFile) -> "_Copy":
        self.stream.flush()  # or a fork would write the rest again
        _copies.put((os.getpid(), file), self, max(file.size, _ROOM_FOR_COPIES // _MOST_COPIES))
        return self


async def _copied(name: str, answer: Answer) -> tuple[RemoteFile, _Copy]:
    copy, size = _Copy(), 0
    async for piece in encodings.decoded(answer):
        if (size := size + len(piece)) > _ROOM_FOR_COPIES:
            raise ReadError(
                f"{name}: is kept with a Content-Encoding, so it is fetched whole, and the limit for that is "
                f"{format_size(_ROOM_FOR_COPIES)}. Download it, or upload it without the encoding."
            )
        with naming_os_errors(tempfile.gettempdir()):
            copy.stream.write(piece)
    return _EncodedFile(name, size, _version(answer)), copy


def _sink_into(start: int, out: memoryview) -> Sink:
    def sink(offset: int, data: memoryview) -> None:
        out[offset - start : offset - start + len(data)] = data

    return sink


class Found(NamedTuple):
    file: RemoteFile
    head: bytes
    ignores_ranges: bool = False


async def find(name: str, count: int = BLOCK) -> Found:
    """By a GET, since a signed URL allows no HEAD, and the first `count` bytes are wanted anyway."""

    async def ask(span: tuple[int, int] | None) -> Found | None:
        async with clients.get(name, span) as answer:
            at, size = _extent(answer)
            head = b""
            while len(head) < count and (data := await answer.read(count - len(head))):
                head += data
            if at or (size and not head):
                raise Failure("the answer ended early")
            is_encoded = encodings.is_encoded(name, answer, head)
            if answer.status == 206 and (is_encoded or size is None):
                return None
            if is_encoded:
                file, copy = await _copied(name, _rewound(answer, head))
                copy.kept_for(file).stream.seek(0)
                return Found(file, copy.stream.read(count))
            if size is None:
                size = len(head)
                while data := await answer.read(PIECE):
                    size += len(data)
            return Found(RemoteFile(name, size, _version(answer)), head, bool(span) and answer.status == 200)

    async def request() -> Found:
        return await ask((0, count)) or typing.cast(Found, await ask(None))

    return await clients.persist(name, request)


def _rewound(answer: Answer, head: bytes) -> Answer:
    unread = [head]

    async def read(count: int) -> bytes:
        return unread.pop() if unread else await answer.read(count)

    return answer._replace(read=read)


async def content(name: str, most_bytes: int, shown: str) -> bytes | None:
    """A small object, or None if it is not there. Reading stops once it is past `most_bytes`. Errors name `shown`."""

    async def request() -> bytes:
        pieces, size = [], 0
        async with clients.get(name) as answer, contextlib.aclosing(encodings.decoded(answer)) as body:
            async for piece in body:
                pieces.append(piece)
                if (size := size + len(piece)) > most_bytes:
                    break
        return b"".join(pieces)

    try:
        return await clients.persist(shown, request)
    except MissingFileError:
        return None


def file_at(name: str) -> RemoteFile:
    found = _probe(name)
    if isinstance(found, ReadError):
        raise found
    return found.file


def exists(name: str) -> bool:
    """False also for what is denied, and for the page with which a server lists a folder or says "not found"."""
    found = _probe(name)
    return not isinstance(found, ReadError) and not _PAGE.match(found.head)


def is_denied(name: str) -> bool:
    return isinstance(_probe(name), DeniedError)


def _probe(name: str) -> Found | ReadError:
    def probe() -> Found | ReadError:
        try:
            return clients.run(name, lambda: find(name))
        except (MissingFileError, DeniedError) as error:
            return error

    return remembered(name, probe)


def _extent(answer: Answer) -> tuple[int, int | None]:
    """Where the body starts in the object, and the object's size if the answer gives it."""
    if answer.status == 416:
        return 0, 0
    if answer.status == 200:
        length = answer.headers.get("content-length")
        return 0, None if length is None else int(length)
    if not (found := _CONTENT_RANGE.match(answer.headers.get("content-range", ""))):
        raise Failure("the server does not say which range it sent", lasting=True)
    return int(found[1]), None if found[2] == "*" else int(found[2])


def _version(answer: Answer) -> int:
    described = answer.headers.get("etag", "").removeprefix("W/"), answer.headers.get("last-modified")
    return int.from_bytes(hashlib.blake2b(ascii(described).encode(), digest_size=7).digest())
