"""Reads rows of raw files with system calls made from compiled code. Linux only.

There are two ways. `pread` costs a system call for each row or band. A short-lived map costs page faults instead,
which are few where the page cache holds the file in large folios. The map is never touched from here: the system
copies out of it, so a file that has shrunk gives an error code and not SIGBUS.
"""

import ctypes
import mmap
import os
import sys
from typing import Any

import numpy as np
from numba import types

from voxfeed.kernels.jit import Kernel, dense, helper

_open: Any = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close: Any = types.ExternalFunction("close", types.intc(types.intc))
_pread: Any = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))
_statx: Any = types.ExternalFunction("statx", types.intc(types.intc, types.uintp, types.intc, types.uintc, types.uintp))
_mmap: Any = types.ExternalFunction("mmap", types.intp(*[types.intp] * 2, *[types.intc] * 3, types.int64))
_munmap: Any = types.ExternalFunction("munmap", types.intc(types.intp, types.intp))
_madvise: Any = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_gather: Any = types.ExternalFunction("process_vm_writev", types.intp(types.intc, *[types.uintp] * 5))
_getpid: Any = types.ExternalFunction("getpid", types.intc())

_READ_ONLY, _SHARED = getattr(mmap, "PROT_READ", 0), getattr(mmap, "MAP_SHARED", 0)
_HUGE_PAGE = 2 << 20  # a map that starts at a multiple of this can take a whole one in a single fault
_MAP_BYTES = 4 * _HUGE_PAGE
# What a map brings in from the disk is then cached in huge pages, which makes every later map of it cheap.
_PREFER_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
WIDEST_MAPPED_ROW = _HUGE_PAGE
_MOST_PIECES = 1024
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)  # saves a tenth of each small read; only the owner may ask for it
# Unlike stat, statx has one layout on every architecture. Fields are counted here in 64-bit words.
_AT_EMPTY_PATH = 0x1000
_WANT_MTIME_AND_SIZE = 0x40 | 0x200
_STATX_WORDS, _SIZE, _MTIME_SECONDS, _MTIME_NANOSECONDS = 32, 5, 14, 15


def _has_statx() -> bool:
    if sys.platform != "linux" or sys.maxsize < 2**32 or sys.byteorder != "little":
        return False
    statx = getattr(ctypes.CDLL(None), "statx", None)
    status = ctypes.create_string_buffer(8 * _STATX_WORDS)
    return statx is not None and statx(0, b"/", 0, _WANT_MTIME_AND_SIZE, status) == 0


AVAILABLE = _has_statx()


@helper
def _read_fully(descriptor: int, address: int, count: int, offset: int) -> bool:
    done = 0
    while done < count:
        got = _pread(descriptor, np.uintp(address + done), count - done, offset + done)
        if got <= 0:
            return False
        done += got
    return True


@helper
def _read_plane(descriptor: int, offset: int, stride: int, out: np.ndarray, band: np.ndarray) -> bool:
    rows, width = out.shape
    address = np.intp(out.ctypes.data)
    if stride == width:
        return _read_fully(descriptor, address, rows * width, offset)
    rows_a_band = band.size // stride
    if rows_a_band < 2:
        row = 0
        while row < rows and _read_fully(descriptor, address + row * width, width, offset + row * stride):
            row += 1
        return row == rows
    for first in range(0, rows, rows_a_band):
        count = min(rows_a_band, rows - first)
        if not _read_fully(
            descriptor, np.intp(band.ctypes.data), (count - 1) * stride + width, offset + first * stride
        ):
            return False
        for row in range(count):
            source, target = dense(band[row * stride :]), dense(out[first + row])
            for x in range(width):
                target[x] = source[x]
    return True


@helper
def _copy_pieces(pieces: np.ndarray, count: int, address: int, nbytes: int) -> bool:
    """`pieces[:count]` are (address, length) in a map. The last row of `pieces` is used to describe the target."""
    pieces[-1, 0], pieces[-1, 1] = address, nbytes
    one, none = np.uintp(1), np.uintp(0)
    return _gather(_getpid(), pieces.ctypes.data, np.uintp(count), pieces[-1].ctypes.data, one, none) == nbytes


@helper
def _read_mapped(descriptor: int, offsets: np.ndarray, stride: int, out: np.ndarray, pieces: np.ndarray) -> bool:
    planes, rows, width = out.shape
    target = np.intp(out.ctypes.data)
    done = 0
    while done < planes * rows:
        plane, row = divmod(done, rows)
        start = (offsets[plane] + row * stride) // _HUGE_PAGE * _HUGE_PAGE
        address = _mmap(0, _MAP_BYTES, _READ_ONLY, _SHARED, descriptor, start)
        if address == -1:
            return False
        _madvise(address, _MAP_BYTES, _PREFER_HUGE_PAGES)
        good, count = True, _MOST_PIECES
        while good and count == _MOST_PIECES:
            count = 0
            while count < _MOST_PIECES and plane < planes:
                within = offsets[plane] + row * stride - start
                if not 0 <= within <= _MAP_BYTES - width:
                    break
                pieces[count, 0], pieces[count, 1] = address + within, width
                count += 1
                plane, row = (plane, row + 1) if row + 1 < rows else (plane + 1, 0)
            good = _copy_pieces(pieces, count, target + done * width, count * width)
            done += count
        _munmap(address, _MAP_BYTES)
        if not good:
            return False
    return True


@Kernel
def read_rows(
    paths: np.ndarray,
    files: np.ndarray,
    plane_files: np.ndarray,
    offsets: np.ndarray,
    stride: int,
    band_bytes: int,
    mapped: bool,
    out: np.ndarray,
) -> bool:
    """Fills the contiguous bytes `out[plane, row]` from `offsets[plane] + row * stride` of each plane's file.

    `paths` holds NUL-ended paths, and a row of `files` is a path's start, the file's size and its time in ns.
    Unless `mapped`, rows are read `band_bytes` at a time, gaps included, or one by one where that is 0.
    Returns False if a file is missing, changed or short.
    """
    status = np.zeros(_STATX_WORDS, np.int64)
    band = np.empty(0 if mapped else band_bytes, np.uint8)
    pieces = np.empty((_MOST_PIECES + 1 if mapped else 0, 2), np.intp)
    empty_path = paths[-1:]
    plane = 0
    while plane < len(offsets):
        file = plane_files[plane]
        path = paths[files[file, 0] :].ctypes.data
        descriptor = _open(path, _OPEN_FLAGS | _NO_ACCESS_TIME)
        if descriptor < 0:
            descriptor = _open(path, _OPEN_FLAGS)
        if descriptor < 0:
            return False
        first = plane
        while plane < len(offsets) and plane_files[plane] == file:
            plane += 1
        good = True
        if mapped:
            good = _read_mapped(descriptor, offsets[first:plane], stride, out[first:plane], pieces)
        else:
            for each in range(first, plane):
                good = good and _read_plane(descriptor, offsets[each], stride, out[each], band)
        # Checked after the read, so that a write during it is noticed too.
        failed = _statx(descriptor, empty_path.ctypes.data, _AT_EMPTY_PATH, _WANT_MTIME_AND_SIZE, status.ctypes.data)
        _close(descriptor)
        modified = status[_MTIME_SECONDS] * 1_000_000_000 + (status[_MTIME_NANOSECONDS] & 0xFFFFFFFF)
        if failed or not good or status[_SIZE] != files[file, 1] or modified != files[file, 2]:
            return False
    return True
