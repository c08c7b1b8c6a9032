"""The scratch file that takes open volumes when memory runs short."""

import bisect
import contextlib
import mmap
import os
import tempfile
import threading
import weakref
from typing import IO

import numpy as np

from voxfeed.errors import MemoryBudgetError
from voxfeed.memory.folders import cache_folder
from voxfeed.memory.sizes import format_size

_PAGE = mmap.ALLOCATIONGRANULARITY


class SpillFile:
    """One nameless file, so it takes one descriptor and vanishes with the process however that ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._stops: dict[int, int] = {}  # by start, of what is in use
        self._gaps: list[tuple[int, int]] = []  # (start, stop) of what is free below `_end`, in order
        self._end = 0

    def write(self, array: np.ndarray) -> int:
        """Stores a C-contiguous array and returns its offset."""
        data = array.reshape(-1).view(np.uint8).data
        with self._lock:
            start = self._take(max(1, -(-len(data) // _PAGE)) * _PAGE)
            try:
                if self._file is None:
                    # Without a buffer, neither a failed write nor a forked child has anything to flush later.
                    self._file = tempfile.TemporaryFile(buffering=0, prefix="voxfeed-", dir=scratch_folder())  # noqa: SIM115
                    self._close = weakref.finalize(self, self._file.close)
                    self._close.atexit = False
                self._file.seek(start)
                while len(data):
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._give_back(start)
                raise MemoryBudgetError(
                    f"An open volume of {format_size(array.nbytes)} fits neither in the memory budget nor in the "
                    f"scratch folder {scratch_folder()} ({error.strerror}). Raise memory=, lower mix=, or set "
                    "VOXFEED_SCRATCH to a folder with room."
                ) from error
            return start

    def read(self, offset: int, shape: tuple[int, ...], window: tuple[slice, ...], out: np.ndarray) -> None:
        """Copies a (C, Z, Y, X) window of a stored array, dropping mapped pages as it goes to keep RSS down."""
        assert self._file is not None
        nbytes = int(np.prod(shape)) * out.itemsize
        with self._lock:  # on Windows, mapping moves the file's position, from under a write
            mapped = mmap.mmap(self._file.fileno(), nbytes, offset=offset, access=mmap.ACCESS_READ)
        source = np.frombuffer(mapped, out.dtype).reshape(shape)[window]
        slices_a_step = max(1, (4 << 20) // source.strides[1])
        for channel in range(len(source)):
            for z in range(0, source.shape[1], slices_a_step):
                out[channel, z : z + slices_a_step] = source[channel, z : z + slices_a_step]
                if hasattr(mmap, "MADV_DONTNEED"):
                    mapped.madvise(mmap.MADV_DONTNEED)

    def free(self, offset: int) -> None:
        with self._lock:
            self._give_back(offset)

    def _take(self, nbytes: int) -> int:
        place = next((n for n, (start, stop) in enumerate(self._gaps) if stop - start >= nbytes), None)
        if place is None:
            start, self._end = self._end, self._end + nbytes
        else:
            start, stop = self._gaps[place]
            self._gaps[place : place + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        self._stops[start] = start + nbytes
        return start

    def _give_back(self, start: int) -> None:
        stop, gaps = self._stops.pop(start), self._gaps
        place = bisect.bisect(gaps, (start, stop))
        if place < len(gaps) and gaps[place][0] == stop:
            stop = gaps.pop(place)[1]
        if place and gaps[place - 1][1] == start:
            place -= 1
            start = gaps.pop(place)[0]
        if stop == self._end:
            self._end = start
        else:
            gaps.insert(place, (start, stop))
        if not self._stops and self._file is not None:
            with contextlib.suppress(OSError):
                self._close()
            self._file = None


def scratch_folder() -> str:
    """The first usual place that is on a real disk: spilling to tmpfs would only move the memory."""
    if chosen := os.environ.get("VOXFEED_SCRATCH"):
        return chosen
    import psutil

    mounts = sorted(psutil.disk_partitions(all=True), key=lambda mount: len(mount.mountpoint))
    for usual in (tempfile.gettempdir(), "/var/tmp", str(cache_folder().parent), "."):
        folder = os.path.realpath(usual)
        kinds = [m.fstype for m in mounts if (folder + os.sep).startswith(m.mountpoint.rstrip(os.sep) + os.sep)]
        if os.access(folder, os.W_OK) and kinds[-1:] not in (["tmpfs"], ["ramfs"]):
            return folder
    return tempfile.gettempdir()
