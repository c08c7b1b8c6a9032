"""The chunks of a Zarr array on a server: fetched in the background, and decoded by the thread that wants them."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxfeed.errors import MissingFileError, ReadError, VoxfeedError
from voxfeed.formats.zarr_chunks import Layout, unreadable
from voxfeed.formats.zarr_codecs import Chunk, Shard, parts_by_cell
from voxfeed.io import paths
from voxfeed.io.remote import clients, objects
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Window

UNITS_AT_ONCE = 8
_MOST_CHECKSUMS = 2**16
_shards = Memo(8 * MIB)  # their files and indexes

Route = tuple[tuple[Sequence[int], Window], ...]  # to a piece's place in a window: orders of axes, each with a cut


class _Piece(NamedTuple):
    path: str
    route: Route
    part: Window
    chunk: Chunk | None = None  # None if it is absent
    data: bytes | memoryview = b""


class RemoteChunks:
    """Windows are in the array's own axes. `file` holds the metadata."""

    def __init__(self, name: str, location: str, layout: Layout, file: objects.RemoteFile) -> None:
        self._name, self._location, self._layout, self._file = name, location, layout, file
        self._folder, self._mark = paths.split_mark(paths.join(location, ""))
        self._identity = uuid.uuid4().hex  # a store that is opened again is looked at afresh
        self._checksums: dict[int, int] = {}

    def __reduce__(self) -> tuple:
        return RemoteChunks, (self._name, self._location, self._layout, self._file)

    def read(self, pieces: list[tuple[Window, np.ndarray]]) -> None:
        """Fills an array, which may be strided, from each window."""
        fetched = clients.run(self._name, lambda: self._fetch([window for window, _ in pieces]))
        for window, out in pieces:
            self._decode(fetched.pop(0), out)
            self._require_as_before(window, out)

    def _decode(self, pieces: list[_Piece], out: np.ndarray) -> None:
        for path, route, part, chunk, data in pieces:
            target = out
            for order, cut in route:
                target = target.transpose(order)[cut]
            if chunk is None:
                target[...] = self._layout.blank
                continue
            try:
                chunk.decode(np.frombuffer(data, np.uint8), part, target)
            except Exception as error:
                raise unreadable(path, error) from error

    def _require_as_before(self, window: Window, values: np.ndarray) -> None:
        """By its voxels, since replicas give one chunk several ETags."""
        from isal import isal_zlib

        if len(self._checksums) >= _MOST_CHECKSUMS:
            self._checksums = {}
        checksum = isal_zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        if self._checksums.setdefault(hash(tuple([(s.start, s.stop) for s in window])), checksum) != checksum:
            raise ReadError(f"{self._name}: a chunk was changed after it was first read. Restore it, or open it again.")

    async def _fetch(self, windows: list[Window]) -> list[list[_Piece]]:
        """A store that is gone would read as fill values, so its metadata is looked at meanwhile."""
        look = clients.shared(self._file, self._file.verify)
        try:
            return await clients.all_of(list(map(self._fetch_window, windows)))
        finally:
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                await look
            look.cancel()

    async def _fetch_window(self, window: Window) -> list[_Piece]:
        layout, axes = self._layout, range(len(window))
        cells = [
            self._fetch_cell(layout.prefix + layout.separator.join(map(str, at)), ((axes, cut),), part)
            for at, part, cut in parts_by_cell(window, layout.cell.shape)
        ]
        return [piece for pieces in await clients.all_of(cells) for piece in pieces]

    async def _fetch_cell(self, key: str, route: Route, part: Window) -> list[_Piece]:
        path, cell = f"{self._folder}/{key}{self._mark}", self._layout.cell
        if isinstance(cell, Shard):
            file = _shards.get((self._identity, path)) or await self._open_shard(path)
            try:
                if file is not None:
                    return await self._fetch_inner(file, cell, 0, file.size, route, part)
            except VoxfeedError:
                raise
            except ValueError as error:
                raise unreadable(path, error) from error
        elif (data := await objects.content(path, cell.most_bytes, self._name)) is not None:
            return [_Piece(path, route, part, cell, data)]
        return [_Piece(path, route, part)]

    async def _open_shard(self, path: str) -> objects.RemoteFile | None:
        try:
            found = await clients.shared((self._identity, path), lambda: objects.find(path, 2))
        except MissingFileError:
            return None
        if found.ignores_ranges:
            raise ReadError(
                f"{self._name}: the server ignores Range headers, which a sharded store needs. Download it."
            )
        _shards.put((self._identity, path), found.file, 0)
        return found.file

    async def _fetch_inner(
        self, file: objects.RemoteFile, shard: Shard, start: int, size: int, route: Route, part: Window
    ) -> list[_Piece]:
        key = (self._identity, file, start, size)
        if (places := _shards.get(key)) is None:
            places = await clients.shared(key, lambda: _fetch_index(file, shard, start, size))
            _shards.put(key, places, places.nbytes)
        absent, stored = [], []
        for span, inner, cut in shard.parts(places, size, part):
            piece = _Piece(file.path, (*route, (shard.order, cut)), inner)
            if span is None:
                absent.append(piece)
            else:
                stored.append((start + span[0], span[1], piece))
        if isinstance(cell := shard.inner, Shard):
            requests = [self._fetch_inner(file, cell, at, count, p.route, p.part) for at, count, p in stored]
        else:
            requests = [_fetch_run(file, cell, run) for run in _runs(stored)]
        return absent + [piece for pieces in await clients.all_of(requests) for piece in pieces]


async def _fetch_index(file: objects.RemoteFile, shard: Shard, start: int, size: int) -> np.ndarray:
    data = await file.bytes_at(start + shard.index_offset(size), shard.index_bytes)
    return shard.places_in(np.frombuffer(data, np.uint8))


def _runs(stored: list[tuple[int, int, _Piece]]) -> list[list[tuple[int, int, _Piece]]]:
    """Chunks that lie one after another share a request."""
    runs, end = [], None
    for entry in sorted(stored, key=lambda entry: entry[0]):
        if entry[0] != end:
            runs.append(run := list[tuple[int, int, _Piece]]())
        run.append(entry)
        end = entry[0] + entry[1]
    return runs


async def _fetch_run(file: objects.RemoteFile, chunk: Chunk, run: list[tuple[int, int, _Piece]]) -> list[_Piece]:
    for _, count, _ in run:
        chunk.require_size(count)
    first = run[0][0]
    data = await file.bytes_at(first, run[-1][0] + run[-1][1] - first)
    return [piece._replace(chunk=chunk, data=data[at - first : at - first + count]) for at, count, piece in run]
