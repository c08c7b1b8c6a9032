"""Reads rows of raw files with system calls made from compiled code. Linux only."""

import ctypes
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

_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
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


@Kernel
def read_rows(
    paths: np.ndarray,
    files: np.ndarray,
    plane_files: np.ndarray,
    offsets: np.ndarray,
    stride: int,
    band_bytes: int,
    out: np.ndarray,
) -> bool:
    """Fills the contiguous bytes `out[plane, row]` from `offsets[plane] + row * stride` of each plane's file.

    `paths` holds NUL-ended paths, and a row of `files` is a path's start, the file's size and its time in ns.
    Rows are read `band_bytes` at a time, gaps included, or one by one where that is 0.
    Returns False if a file is missing, changed or short.
    """
    status = np.zeros(_STATX_WORDS, np.int64)
    band = np.empty(band_bytes, np.uint8)
    empty_path = paths[-1:]
    plane = 0
    while plane < len(offsets):
        file = plane_files[plane]
        descriptor = _open(paths[files[file, 0] :].ctypes.data, _OPEN_FLAGS)
        if descriptor < 0:
            return False
        good = True
        while good and plane < len(offsets) and plane_files[plane] == file:
            good = _read_plane(descriptor, offsets[plane], stride, out[plane], band)
            plane += 1
        # Checked after the read, so that a write during it is noticed too.
        failed = _statx(descriptor, empty_path.ctypes.data, _AT_EMPTY_PATH, _WANT_MTIME_AND_SIZE, status.ctypes.data)
        _close(descriptor)
        modified = status[_MTIME_SECONDS] * 1_000_000_000 + (status[_MTIME_NANOSECONDS] & 0xFFFFFFFF)
        if failed or not good or status[_SIZE] != files[file, 1] or modified != files[file, 2]:
            return False
    return True
