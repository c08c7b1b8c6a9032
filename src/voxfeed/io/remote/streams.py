"""A remote file as a stream, for parsers that make many small reads, and what is remembered while they open it."""

import contextlib
import contextvars
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from voxfeed.errors import ReadError
from voxfeed.io.files import LONGEST_READ_AHEAD
from voxfeed.memory.sizes import KIB

if TYPE_CHECKING:
    from voxfeed.io.remote.objects import RemoteFile

BLOCK = 16 * KIB
_MOST_REMEMBERED = 512
_seen: contextvars.ContextVar[dict | None] = contextvars.ContextVar("answers while opening", default=None)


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


def recalled(key: Any) -> Any:
    return (_seen.get() or {}).get(key)


class Stream(io.BufferedIOBase):
    """Reads ahead by twice what has been read in sequence, so a header costs little and a long run few requests."""

    mode = "rb"

    def __init__(self, file: "RemoteFile", head: bytes) -> None:
        self.name, self._file = file.path, file
        self.failure: ReadError | None = None
        self._position = self._run_start = self._start = 0
        self._held = memoryview(head)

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
        self._held = remembered((self._file, start, stop), fetch) if stop - start <= BLOCK else fetch()

    def _read_ahead(self) -> int:
        # Voxels are asked for by their exact size, and their neighbours are another unit's.
        least = BLOCK if _seen.get() else KIB
        return min(max(least, 2 * (self._position - self._run_start)), LONGEST_READ_AHEAD)

    def _fetch(self, start: int, out: memoryview) -> None:
        if self.failure:
            raise self.failure
        try:
            self._file.fetch_into(start, out)
        except ReadError as error:
            self.failure = error
            raise
