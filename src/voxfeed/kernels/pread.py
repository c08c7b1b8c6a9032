"""Reads windows of raw files, and small files whole, by system calls from compiled code. Linux only.

A window has three ways. A lasting map is quickest, but its pages count as memory. Without one, `pread` costs a system
call for each row or band, and a short-lived map costs page faults, which are few where the page cache holds the file in
large folios. Either can be twice as quick as the other, so each array times both.
"""

import ctypes
import errno
import functools
import mmap
import os
import platform
import sys
import time
from typing import Any

from numba import types

from voxfeed.kernels.guard import FAULTS, READ_ONLY, guard_state, map_memory, take_post
from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import address_of, call, copy_items, ints, local_words, octets, shift, words
from voxfeed.kernels.rows import *

_open: Any = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_close: Any = types.ExternalFunction("close", types.intc(types.intc))
_pread: Any = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_statx: Any = types.ExternalFunction("statx", types.intc(types.intc, types.intp, types.intc, types.uintc, types.intp))
_munmap: Any = types.ExternalFunction("munmap", types.intc(types.intp, types.intp))
_madvise: Any = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_errno: Any = types.ExternalFunction("__errno_location", types.intp())
string_length: Any = types.ExternalFunction("strlen", types.intp(types.intp))
_clock: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))

_SHARED, _MONOTONIC = getattr(mmap, "MAP_SHARED", 0), getattr(time, "CLOCK_MONOTONIC", 0)
_HUGE_PAGE = 2 << 20  # a map that starts at a multiple of this can take a whole one in a single fault
_MAP_BYTES = 4 * _HUGE_PAGE
# What a map brings in from the disk is then cached in huge pages, which makes every later map of it cheap.
_PREFER_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_BAND_BYTES, _BAND_WORDS = 1 << 16, 1 << 13
_SMALL_GAP = 2048  # copying a gap of this size costs about as much as the system call that would skip it
_FEWEST_ROWS_TO_TIME, _RETRY_EVERY = 256, 32
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)  # saves a tenth of each small read; only the owner may ask for it
# Unlike stat, statx has one layout on every architecture. Fields are counted here in 64-bit words.
_WANT_MTIME_AND_SIZE = 0x40 | 0x200
_NO_FOLLOWING, _NO_SUCH_FILE = 0x100, errno.ENOENT
_STATX_WORDS, _SIZE, _MTIME_SECONDS, _MTIME_NANOSECONDS = 32, 5, 14, 15


def _has_statx() -> bool:
    if sys.platform != "linux" or sys.maxsize < 2**32 or platform.machine() not in ("x86_64", "aarch64"):
        return False
    statx = getattr(ctypes.CDLL(None), "statx", None)
    status = ctypes.create_string_buffer(8 * _STATX_WORDS)
    return statx is not None and statx(0, b"/", 0, _WANT_MTIME_AND_SIZE, status) == 0


AVAILABLE = _has_statx()


@functools.cache
def _libc() -> Any:
    """Python's own maps would each keep a descriptor open."""
    libc, size = ctypes.CDLL(None), ctypes.c_ssize_t
    libc.mmap.restype, libc.mmap.argtypes = size, [size, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, size]
    libc.munmap.argtypes, libc.madvise.argtypes = [size, size], [size, size, ctypes.c_int]
    return libc


def map_file(path: str, size: int, modified_ns: int) -> int:
    """The address of a lasting map, or 0 if the file cannot be mapped or is not as it was. A read then says why."""
    try:
        with open(path, "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            if (status.st_size, status.st_mtime_ns) != (size, modified_ns):
                return 0
            start = max(_libc().mmap(0, size, READ_ONLY, _SHARED, stream.fileno(), 0), 0)
    except OSError:
        return 0
    if start:
        _libc().madvise(start, size, _PREFER_HUGE_PAGES)
    return start


def unmap(maps: list[tuple[int, int]]) -> None:
    for start, size in maps:
        _libc().munmap(start, size)


@subroutine
def _opened(path: int) -> int:
    descriptor = _open(path, _OPEN_FLAGS | _NO_ACCESS_TIME)
    return descriptor if descriptor >= 0 else _open(path, _OPEN_FLAGS)


@subroutine
def is_as_it_was(path: int, size: int, modified_ns: int) -> bool:
    """Whether the file at that path has this size and time."""
    status = local_words(_STATX_WORDS)
    if _statx(0, path, 0, _WANT_MTIME_AND_SIZE, address_of(status)):
        return False
    modified = status[_MTIME_SECONDS] * 1_000_000_000 + (status[_MTIME_NANOSECONDS] & 0xFFFFFFFF)
    return status[_SIZE] == size and modified == modified_ns


@subroutine
def read_all(path: int, buffer: int, room: int) -> int:
    """The file's size, or -1 if it cannot be read or is over the room."""
    descriptor, beyond, done, got = _opened(path), local_words(1), 0, 1
    if descriptor < 0:
        return -1
    while got > 0 and done < room:
        got = _pread(descriptor, buffer + done, room - done, done)
        done += max(got, 0)
    if got > 0:
        got = _pread(descriptor, address_of(beyond), 1, done)
    _close(descriptor)
    return done if got == 0 else -1


@Operation
def read_file(request: Any, paths: Any) -> int:
    """All of the file at the first of two paths. Returns its size, or -1 if anything is amiss.

    The request is an address and the room there; then where the second path starts, and that file's size and time. It
    is checked afterwards, and must be as it was.
    """
    size = read_all(address_of(paths), request[0], request[1])
    return size if is_as_it_was(address_of(paths) + request[2], request[3], request[4]) else -1


@Operation
def are_absent(paths: Any, _: Any) -> int:
    """Whether no file or link has any of these paths. Each ends in a zero byte, and an empty one ends them."""
    path, status = address_of(paths), local_words(_STATX_WORDS)
    while octets(path)[0]:
        if not _statx(0, path, _NO_FOLLOWING, 0, address_of(status)) or ints(_errno())[0] != _NO_SUCH_FILE:
            return 0
        path += string_length(path) + 1
    return 1


@subroutine
def _read_fully(descriptor: int, address: int, count: int, offset: int) -> bool:
    while count > 0:
        got = _pread(descriptor, address, count, offset)
        if got <= 0:
            return False
        address, count, offset = address + got, count - got, offset + got
    return True


@subroutine
def _read_plane(part: Any, offset: int, descriptor: int, post: Any, mapped: Any) -> bool:
    """`mapped` is the address, offset and length of the map at hand. A length of 0 asks for `pread`."""
    strides, size = words(part[NUMBERS] + 8 * STRIDES), 1 << (part[SOURCE_TYPE] & 3)
    down, across, out, band = strides[2], strides[3], part[OUT], local_words(_BAND_WORDS)
    height, width = part[STOP + 2], part[STOP + 3]
    is_as_stored = part[SOURCE_TYPE] == part[OUT_TYPE] and not part[GAIN] and across == size == part[OUT_STRIDES + 3]
    if is_as_stored and descriptor >= 0 and (height == 1 or down == width * size == part[OUT_STRIDES + 2]):
        return _read_fully(descriptor, out, height * width * size, offset)
    room = 1 << 62 if descriptor < 0 else _MAP_BYTES - _HUGE_PAGE if mapped[2] else _BAND_BYTES
    good, columns = True, min(width, room // across)
    for x in range(0, width, columns):
        part[STOP + 3] = min(columns, width - x)
        span = (part[STOP + 3] - 1) * across + size
        pitch = part[SOURCE_STRIDES + 2] = down if mapped[2] or down - span <= _SMALL_GAP else span
        rows = min(height, (room - span) // pitch + 1)
        for y in range(0, height, rows):
            count = part[STOP + 2] = min(rows, height - y)
            start, nbytes = offset + y * down + x * across, (count - 1) * pitch + span
            if not mapped[2]:
                part[SOURCE] = address_of(band)
                for line in range(1 if pitch == down else count):
                    length = nbytes if pitch == down else span
                    good = good and _read_fully(descriptor, part[SOURCE] + line * span, length, start + line * down)
            else:
                if descriptor >= 0 and not (mapped[0] and mapped[1] <= start <= mapped[1] + _MAP_BYTES - nbytes):
                    post[2] = 0
                    if mapped[0]:
                        _munmap(mapped[0], _MAP_BYTES)
                    mapped[1] = start // _HUGE_PAGE * _HUGE_PAGE
                    mapped[0] = max(map_memory(0, _MAP_BYTES, READ_ONLY, _SHARED, descriptor, mapped[1]), 0)
                    if not mapped[0]:
                        return False
                    _madvise(mapped[0], _MAP_BYTES, _PREFER_HUGE_PAGES)
                part[SOURCE] = mapped[0] + start - mapped[1]
                post[2] = 0
                post[1], post[2] = mapped[0], mapped[0] + mapped[2]
            part[OUT] = out + y * part[OUT_STRIDES + 2] + x * part[OUT_STRIDES + 3]
            call(part[THEN], part)
    return good


@subroutine
def _read_window(row: Any, post: Any, wants_maps: bool) -> bool:
    raw, maps, part = words(row[NUMBERS]), words(row[SPACE]), local_words(ROW_WORDS)
    mapped, faults = local_words(3), guard_state()[FAULTS]
    # After a fault a lasting map may hold zeros, so it is used only while there has been none since it was made.
    has_maps = row[SPACE] != 0 and address_of(post) != 0 and maps[0] == faults
    depth, number, descriptor, good = row[STOP + 1] - row[START + 1], -1, -1, True
    planes = (row[STOP] - row[START]) * depth
    copy_items(part, row, ROW_WORDS)
    part[START + 2] = part[START + 3] = part[BOX_START + 2] = part[BOX_START + 3] = 0
    part[SOURCE_STRIDES], part[SOURCE_STRIDES + 1], part[SOURCE_STRIDES + 3] = 0, 0, raw[STRIDES + 3]
    for plane in range(planes + 1):
        c, z = row[START] + plane // depth, row[START + 1] + plane % depth
        block = words(raw[BLOCKS] + 16 * (c * raw[BLOCK_STEPS] + z * raw[BLOCK_STEPS + 1]))
        is_over = plane == planes or not good
        if number >= 0 and (is_over or block[0] != number):
            if descriptor >= 0:
                if mapped[0]:
                    post[2] = 0
                    _munmap(mapped[0], _MAP_BYTES)
                _close(descriptor)
            file = words(raw[FILES] + 24 * number)
            # Checked after the read, so that a write during it is noticed, and by path, in case it is replaced.
            good, number = good and is_as_it_was(file[0], file[1], file[2]), -1
        if is_over or not good:
            break
        if number < 0:
            number, descriptor = block[0], -1
            file = words(raw[FILES] + 24 * number)
            mapped[0], mapped[1], mapped[2] = maps[1 + number] if has_maps else 0, 0, file[1]
            if not mapped[0]:
                mapped[2], descriptor = _MAP_BYTES if wants_maps else 0, _opened(file[0])
                if descriptor < 0:
                    return False
        offset = block[1] + c * raw[STRIDES] + z * raw[STRIDES + 1]
        offset += row[START + 2] * raw[STRIDES + 2] + row[START + 3] * raw[STRIDES + 3]
        part[START], part[STOP], part[START + 1], part[STOP + 1] = c, c + 1, z, z + 1
        part[STOP + 2], part[STOP + 3] = row[STOP + 2] - row[START + 2], row[STOP + 3] - row[START + 3]
        part[OUT] = row[OUT] + (c - row[START]) * row[OUT_STRIDES] + (z - row[START + 1]) * row[OUT_STRIDES + 1]
        good = _read_plane(part, offset, descriptor, post, mapped)
    return good and guard_state()[FAULTS] == faults


@Operation
def read_raw(row: Any, _: Any) -> int:
    """Copies a window of the raw array at NUMBERS, by the operation THEN. Not 0 if a file is missing, changed or short.

    SPACE is 0, or the count of faults when lasting maps were made, and then the address of each file's map or 0.
    """
    raw, times, timings = words(row[NUMBERS]), local_words(4), words(words(row[NUMBERS])[TIMINGS])
    rows = (row[STOP] - row[START]) * (row[STOP + 1] - row[START + 1]) * (row[STOP + 2] - row[START + 2])
    is_timed = rows >= _FEWEST_ROWS_TO_TIME and raw[STRIDES + 2] > (row[STOP + 3] - row[START + 3]) * raw[STRIDES + 3]
    timings[2] += is_timed
    way = is_timed and (timings[1] < timings[0]) != (timings[2] % _RETRY_EVERY == 0)
    post = take_post() if way or row[SPACE] else words(0)
    _clock(_MONOTONIC, address_of(times))
    good = _read_window(row, post, way and address_of(post) != 0)
    if is_timed:
        _clock(_MONOTONIC, address_of(shift(times, 2)))
        each = ((times[2] - times[0]) * 1_000_000_000 + times[3] - times[1]) * 16 // rows + 1 if good else 1 << 40
        # One slow read may be only a wait for the disk, so the estimate rises slowly.
        former = timings[int(way)]
        timings[int(way)] = min(each, former + former // 10 + 1) if former and good else each
    if address_of(post):
        post[2] = 0
        post[0] = 0
    return 0 if good else 1
