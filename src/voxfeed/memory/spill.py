"""The scratch file that takes open volumes when memory runs short."""

import bisect
import contextlib
import mmap
import os
import tempfile
import threading
from typing import IO

import numpy as np

from voxfeed.errors import MemoryBudgetError
from voxfeed.memory.folders import cache_folder
from voxfeed.memory.sizes import format_size


class SpillFile:
    """One nameless file, so it takes one descriptor and vanishes with the process however that ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._extents: list[tuple[int, int]] = []  # (start, stop) of what is in use, in order

    def write(self, array: np.ndarray) -> int:
        """Stores a C-contiguous array and returns its offset."""
        with self._lock:
            start = 0
            for taken, stop in self._extents:
                if taken - start >= array.nbytes:
                    break
                start = stop + -stop % mmap.ALLOCATIONGRANULARITY
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="voxfeed-", dir=scratch_folder())  # noqa: SIM115
                self._file.seek(start)
                self._file.write(array.reshape(-1).view(np.uint8).data)
                self._file.flush()
            except OSError as error:
                raise MemoryBudgetError(
                    f"An open volume of {format_size(array.nbytes)} fits neither in the memory budget nor in the "
                    f"scratch folder {scratch_folder()} ({error.strerror}). Raise memory=, lower mix=, or set "
                    "VOXFEED_SCRATCH to a folder with room."
                ) from error
            bisect.insort(self._extents, (start, start + array.nbytes))
            return start

    def read(self, offset: int, shape: tuple[int, ...], window: tuple[slice, ...], out: np.ndarray) -> None:
        """Copies a (C, Z, Y, X) window of a stored array, dropping mapped pages as it goes to keep RSS down."""
        assert self._file is not None
        nbytes = int(np.prod(shape)) * out.itemsize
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
            self._extents = [extent for extent in self._extents if extent[0] != offset]
            if not self._extents and self._file is not None:
                with contextlib.suppress(OSError):
                    self._file.close()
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
