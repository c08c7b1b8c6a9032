"""A Source on a server, whose windows are fetched by many requests at once."""

import math
from collections.abc import Hashable

import numpy as np

from voxfeed.formats.chunks import unit_bytes
from voxfeed.formats.files import LONGEST_READ_AHEAD
from voxfeed.formats.overlap import MOST_AT_ONCE, allowing, overlapped
from voxfeed.formats.reader import Reader
from voxfeed.formats.windows import Shape, Window, cells, relative, size_of
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.volume.node import Source, staging_bytes
from voxfeed.volume.workspace import Workspace

_CONNECTION_BYTES = 512 * KIB
_TILES_FOR_REQUESTS = 8  # the scratch that one window's requests may take, in tiles


class RemoteSource(Source):
    def __init__(self, reader: Reader, key: Hashable) -> None:
        super().__init__(reader, key)
        largest = max(file.size for file in reader.files)
        self._buffers = min(largest, _CONNECTION_BYTES) + min(largest, 2 * unit_bytes(reader), LONGEST_READ_AHEAD)

    def scratch(self, size: Shape, tile_bytes: int) -> int:
        requests = self._at_once(size, tile_bytes)
        overlapping = requests * self._request_bytes(tile_bytes) if requests > 1 else self._buffers
        return super().scratch(size, tile_bytes) + overlapping

    def fill(self, window: Window, out: np.ndarray, work: Workspace) -> None:
        requests = self._at_once(size_of(window), work.tile_bytes)
        fill = super().fill
        with allowing(requests):
            parts = list(cells(window, self.grain)) if self.grain and requests > 1 else []
            if not self.grain or len(parts) < 2:
                fill(window, out, work)
                return
            absent = []
            for part in parts:
                if work.chunks.is_decoded(self.unit_key(self._unit_of(part, self.grain))):
                    fill(part, out[relative(part, window)], work)
                else:
                    absent.append(part)
            chunks, tile_bytes = work.chunks, work.tile_bytes
            overlapped(lambda part: fill(part, out[relative(part, window)], Workspace(chunks, tile_bytes)), absent)

    def _staging_bytes(self, tile_bytes: int) -> int:  # type: ignore[override]
        """Raw tiles are fetched one after another, so they are as large as they may be."""
        return staging_bytes(tile_bytes) if self.grain else tile_bytes

    def _request_bytes(self, tile_bytes: int) -> int:
        if self.grain:
            return self._buffers + self.decode_bytes + min(unit_bytes(self.reader), staging_bytes(tile_bytes))
        return self._buffers + self.reader.header.scratch

    def _at_once(self, size: Shape, tile_bytes: int) -> int:
        if self.grain:
            spans = zip(size, self.grain, self.shape, strict=True)
            wanted = math.prod([min((n + step - 2) // step + 1, -(-whole // step)) for n, step, whole in spans])
        else:
            wanted = size[0] * size[1] * (1 + size[2] * self.shape[3] * self.dtype.itemsize // (4 * MIB))
        affordable = _TILES_FOR_REQUESTS * tile_bytes // max(1, self._request_bytes(tile_bytes))
        return max(1, min(wanted, affordable, MOST_AT_ONCE))
