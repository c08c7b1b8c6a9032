"""Shared and exclusive locks on a file, between threads and processes."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _kernel = ctypes.WinDLL("kernel32")

    def _call(function: Callable[..., int], descriptor: int, *flags: int) -> None:
        """On one byte at 1 GiB, since Windows lets nobody else read or write the bytes that are locked."""
        overlapped = ctypes.create_string_buffer(bytes(2 * ctypes.sizeof(ctypes.c_void_p)) + b"\0\0\0\x40", 32)
        if not function(ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), *flags, 0, 1, 0, overlapped):
            raise OSError("The file is locked, or its file system has no locks.")

    def _lock(descriptor: int, alone: bool, wait: bool) -> None:
        _call(_kernel.LockFileEx, descriptor, 2 * alone + (not wait))

    def _unlock(descriptor: int) -> None:
        _call(_kernel.UnlockFileEx, descriptor)

else:
    import fcntl

    def _lock(descriptor: int, alone: bool, wait: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


class Lock:
    """Held until `release`, or until nothing refers to it. A process that dies lets go."""

    def __init__(self, path: str) -> None:
        binary = getattr(os, "O_BINARY", 0)
        try:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | binary, 0o666)
        except OSError:
            if not os.path.exists(path):
                raise
            self.descriptor = os.open(path, os.O_RDONLY | binary)
        self._path, self._close = path, weakref.finalize(self, os.close, self.descriptor)

    def take(self, *, alone: bool, wait: bool = True) -> bool:
        """False if others hold it, or the file system has no locks."""
        try:
            _lock(self.descriptor, alone, wait)
        except OSError:
            return False
        return True

    def release(self) -> None:
        """Closing alone would leave the lock with a child that was forked meanwhile, for as long as that lives."""
        if self._close.alive:
            with contextlib.suppress(OSError):
                _unlock(self.descriptor)
            self._close()

    def remove(self) -> None:
        """Removes the file, which is held alone. Windows refuses while anyone has it open, which is as safe."""
        if sys.platform == "win32":
            self.release()
        os.unlink(self._path)
