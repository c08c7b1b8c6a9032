"""Rows of raw planes, fetched in few ranges at once and copied into place as they arrive."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.io.files import File
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.threads import overlapped

# Fetching a gap of this size costs about as much as the request that would skip it.
_SMALL_GAP = 128 * KIB
_LONGEST_RANGE = 4 * MIB


class _Band(NamedTuple):
    start: int
    stop: int
    out: np.ndarray  # (rows, bytes)


def read_rows(files: Sequence[File], offsets: Sequence[int], stride: int, out: np.ndarray) -> None:
    """Plane `i` of `out`, (planes, rows, bytes), starts at `offsets[i]` of `files[i]`."""
    _, rows, width = out.shape
    rows_a_band = 1 if stride - width > _SMALL_GAP else max(1, _LONGEST_RANGE // stride)
    ranges: list[tuple[Any, list[_Band]]] = []
    for file, offset, plane in zip(files, offsets, out, strict=True):
        for first in range(0, rows, rows_a_band):
            target, start = plane[first : first + rows_a_band], offset + first * stride
            band = _Band(start, start + (len(target) - 1) * stride + width, target)
            if ranges and ranges[-1][0] == file and _continues(ranges[-1][1], band):
                ranges[-1][1].append(band)
            else:
                ranges.append((file, [band]))
    overlapped(lambda wanted: _fetch(*wanted, stride), ranges)


def _continues(bands: list[_Band], band: _Band) -> bool:
    return 0 <= band.start - bands[-1].stop <= _SMALL_GAP and band.stop - bands[0].start <= _LONGEST_RANGE


def _fetch(file: Any, bands: list[_Band], stride: int) -> None:
    stops = [band.stop for band in bands]

    def sink(offset: int, piece: memoryview) -> None:
        data = np.frombuffer(piece, np.uint8)
        for number in range(bisect.bisect_right(stops, offset), len(bands)):
            start, stop, target = bands[number]
            if start >= offset + len(data):
                break
            _scatter(data[max(0, start - offset) : stop - offset], max(0, offset - start), stride, target)

    file.fetch(bands[0].start, bands[-1].stop, sink)


def _scatter(data: np.ndarray, at: int, stride: int, out: np.ndarray) -> None:
    """Copies the wanted bytes of a piece that starts `at` bytes into a band."""
    width = out.shape[1]
    while len(data):
        row, column = divmod(at, stride)
        if not column and (rows := len(data) // stride):
            count = rows * stride
            out[row : row + rows] = data[:count].reshape(rows, stride)[:, :width]
        else:
            count = min(len(data), stride - column)
            out[row, column : column + count] = data[: max(0, min(count, width - column))]
        data, at = data[count:], at + count
