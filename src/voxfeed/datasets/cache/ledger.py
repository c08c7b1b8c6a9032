"""The bytes in a cache's folder, kept in a file so that nobody has to ask for the size of every entry.

Beside the total lies a checksum of the names that it covers. A listing then shows whether files came or went behind
the ledger's back, by hand or through a cache with no cap, and only then are they counted again.
"""

import os
import struct
import zlib

from voxfeed.datasets.cache import shelves
from voxfeed.datasets.cache.shelves import LEDGER, Stored
from voxfeed.io.locks import Lock

_LAYOUT = struct.Struct("<BqI")
_VERSION = 2  # the first held the total alone, in 8 bytes


class Ledger:
    """Within its `with` block, no other thread or process has it."""

    SIZE = _LAYOUT.size

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __enter__(self) -> "Ledger":
        self._lock = Lock(os.path.join(self._folder, LEDGER))
        self._lock.take(alone=True)
        self._noted = os.read(self._lock.descriptor, self.SIZE + 1)
        self.is_known = len(self._noted) == self.SIZE and self._noted[0] == _VERSION
        self.total, self._names = _LAYOUT.unpack(self._noted)[1:] if self.is_known else (0, 0)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self.is_known and (data := _LAYOUT.pack(_VERSION, self.total, self._names % 2**32)) != self._noted:
                os.lseek(self._lock.descriptor, 0, os.SEEK_SET)
                os.write(self._lock.descriptor, data)
                os.ftruncate(self._lock.descriptor, self.SIZE)
        finally:
            self._lock.release()

    def check(self) -> None:
        """Makes the total true."""
        paths = [path for shelf in shelves.shelves_in(self._folder) for path in shelves.files_in(shelf)]
        if not self.is_known or (sum(map(_checksum, paths)) - self._names) % 2**32:
            self.is_known, self.total, self._names = False, 0, 0
            files = shelves.stored(paths)
            # What was unfinished when it was listed may have got its final name since.
            gone = set(paths).difference(file.path for file in files)
            finished = {path.rsplit(".", 2)[0] + shelves.ENTRY for path in gone if path.endswith(shelves.PART)}
            for file in files + shelves.stored(finished.difference(paths)):
                self.add(file.path, file.nbytes)
            self.is_known = True

    def add(self, path: str, nbytes: int) -> None:
        self.total += nbytes
        self._names += _checksum(path)

    def remove(self, file: Stored) -> None:
        if shelves.removed(file.path):
            self.total -= file.nbytes
            self._names -= _checksum(file.path)


def _checksum(path: str) -> int:
    """Of the shelf's digest and the sample's, so it is the same while an entry is written and afterwards."""
    shelf, _, name = path.rpartition(os.sep)
    return zlib.crc32((shelf[-32:] + name[:32]).encode())
