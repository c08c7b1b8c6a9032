"""Windows of the pages of one image, by offset where they are raw and by strip or tile where they are not.

A window here has six axes: page, separate sample, depth, row, column, interleaved sample.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.codestreams import jpeg_2000_size, jpeg_size
from voxfeed.formats.reader import naming_errors
from voxfeed.formats.tiff.series import Level
from voxfeed.formats.units import chunk_bytes
from voxfeed.io.files import File
from voxfeed.io.inflate import MOST_DEFLATE_RATIO
from voxfeed.memory.sizes import KIB
from voxfeed.util.windows import Shape, Window, cells, relative

_LEAST_BAND_BYTES = 128 * KIB
_LEAST_TILE_BYTES = 16 * KIB
# The most that one stored byte can give, by compression code: none, LZW, deflate, PackBits, LZMA and Zstandard.
_MOST_RATIO = {1: 1, 5: 4096, 8: MOST_DEFLATE_RATIO, 32946: MOST_DEFLATE_RATIO, 32773: 64, 34925: 2**14, 50000: 2**16}
_MOST_OTHER_RATIO = 2**24
_PICTURE_SIZES = dict.fromkeys((7, 34892), jpeg_size) | dict.fromkeys((33003, 33004, 33005, 34712), jpeg_2000_size)
_MOST_PICTURE_PADDING = 64  # JPEG is coded in whole blocks
_MOST_PADDING = 16  # LZW without its end code gives a few stray bytes


def raw_places(level: Level, files: list[File]) -> list[tuple[File, int]] | None:
    """The file and offset of every plane, if all are raw and of one byte order."""
    first = level.pages[0].keyframe
    for page in level.pages:
        if not (page.keyframe.is_final and page.is_contiguous and page.parent.byteorder == first.parent.byteorder):
            return None
        if not page.dataoffsets[0] or not page.databytecounts[0]:
            return None  # sparse
    plane_bytes = first.nbytes // math.prod(first.shaped[:2])
    run_bytes = math.prod(level.shape) * first.dtype.itemsize if level.run else first.nbytes
    places = []
    for page, file in zip(level.pages, files, strict=True):
        start = int(page.dataoffsets[0])
        file.require(start + run_bytes)
        if not level.run and not first.is_lsm and sum(page.databytecounts) < run_bytes:
            raise _too_short(file, run_bytes, sum(page.databytecounts))
        places += [(file, offset) for offset in range(start, start + run_bytes, plane_bytes)]
    return places


class _Page(NamedTuple):
    file: File
    offsets: np.ndarray
    sizes: np.ndarray
    segment: Shape  # depth, rows, columns
    decode: Callable[..., Any]
    jpeg: dict[str, bytes | None]
    empty: float


class CodedPages:
    """Holds tifffile's decoders, which keep no state and no file, and so serve any number of threads."""

    def __init__(self, level: Level, files: list[File]) -> None:
        first = level.pages[0].keyframe
        self._shape = first.shaped
        self._pages = [_indexed(page, file) for page, file in zip(level.pages, files, strict=True)]
        pixel_bytes = self._shape[-1] * first.dtype.itemsize
        depth, rows, columns = (max(page.segment[axis] for page in self._pages) for axis in range(3))
        segment_bytes = depth * rows * columns * pixel_bytes
        if first.is_tiled:
            times = math.ceil(math.sqrt(_LEAST_TILE_BYTES / segment_bytes))
            rows, columns = rows * times, columns * times
        else:
            rows *= math.ceil(_LEAST_BAND_BYTES / segment_bytes)
        self.unit = (1, depth, rows, columns, self._shape[-1])
        # The decoder's output, and one copy of it to unpack bits, swap bytes or undo a predictor.
        self.scratch = 2 * segment_bytes + 2 * max(int(page.sizes.max()) for page in self._pages) + 64 * KIB

    def read(self, numbers: np.ndarray, window: Window, out: np.ndarray) -> None:
        for number, target in zip(numbers, out, strict=True):
            page = self._pages[number]
            with page.file.open(buffering=0) as stream, naming_errors(page.file.path):
                self._read_page(page, stream, window, target)

    def _read_page(self, page: _Page, stream: Any, window: Window, out: np.ndarray) -> None:
        segment = (1, *page.segment)
        grid = [math.ceil(n / step) for n, step in zip(self._shape, segment, strict=False)]
        parts = {}
        for part in cells(window[:4], segment):
            index = 0
            for span, step, count in zip(part, segment, grid, strict=True):
                index = index * count + span.start // step
            parts[index] = part
        if page.file.is_remote:
            starts, sizes = page.offsets[list(parts)], page.sizes[list(parts)]
            if 0 < (starts + sizes).max() - starts.min() <= sizes.sum() * 1.1:
                page.file.expect(stream, int(starts.min()), int((starts + sizes).max()))
        for index, part in parts.items():
            target = out[relative(part, window[:4])]
            if not page.offsets[index] or not page.sizes[index]:
                target[...] = page.empty
                continue
            data = bytearray(int(page.sizes[index]))
            page.file.read_exactly(stream, int(page.offsets[index]), data)
            within = [slice(s.start % n, s.start % n + s.stop - s.start) for s, n in zip(part, segment, strict=True)]
            target[0] = page.decode(data, index, **page.jpeg)[0][*within[1:], window[4]]


def _indexed(page: Any, file: File) -> _Page:
    key = page.keyframe
    try:
        key.decode(None, 0)
    except (ValueError, NotImplementedError) as error:
        raise ReadError(f"{file.path}: this kind of TIFF cannot be decoded: {error}. Save it in another.") from error
    segment = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, key.imagewidth)
    if key.is_tiled:  # unlike a strip, a tile may be larger than its image
        chunk_bytes(file.path, segment, key.shaped[-1] * key.dtype.itemsize)
    count = key.shaped[0] * math.prod(math.ceil(n / step) for n, step in zip(key.shaped[1:], segment, strict=False))
    if min(len(page.dataoffsets), len(page.databytecounts)) < count:
        raise ReadError(
            f"{file.path}: the file is truncated or damaged: its header declares {count:,} strips or tiles and "
            f"locates {len(page.dataoffsets):,}. Copy or download it again."
        )
    offsets, sizes = np.array(page.dataoffsets[:count], np.int64), np.array(page.databytecounts[:count], np.int64)
    file.require(int((offsets + sizes).max()))
    written = np.count_nonzero(offsets * (sizes > 0))
    if not written and count == 1:
        raise _too_short(file, key.nbytes, 0)
    # Sparse files leave segments out; the last written one may be cut short by the image's edge.
    declared = key.size * int(np.min(key.bitspersample)) // 8 * written // count
    if declared // (1 if written == count else 2) > _MOST_RATIO.get(key.compression, _MOST_OTHER_RATIO) * sizes.sum():
        raise _too_short(file, declared, int(sizes.sum()))
    jpeg = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
    return _Page(file, offsets, sizes, segment, _decoder(key, file, segment), jpeg, key.nodata)


def _decoder(key: Any, file: File, segment: Shape) -> Callable[..., Any]:
    """tifffile's decoder, behind a check of the decompressed size: some of its codecs cut a surplus off unnoticed."""
    if key.compression in _PICTURE_SIZES and key.jpegheader is None:
        return _picture_decoder(key, file, segment)
    if key.compression == 1 or key.compression not in _MOST_RATIO or key.fillorder != 1:
        return key.decode
    import tifffile

    uncompressed = copy.copy(key)
    uncompressed.compression = 1
    for cached in ("decode", "hash"):
        vars(uncompressed).pop(cached, None)
    decompress, unpack = tifffile.TIFF.DECOMPRESSORS[key.compression], uncompressed.decode
    row_bytes = math.ceil(segment[2] * key.shaped[-1] * int(np.max(key.bitspersample)) / 8)
    most = segment[0] * segment[1] * row_bytes + _MOST_PADDING

    def decode(data: bytearray, index: int, **_: Any) -> Any:
        plain = decompress(data, out=np.empty(most + 1, np.uint8))
        if len(plain) > most:
            raise _too_long(file)
        return unpack(plain, index)

    return decode


def _picture_decoder(key: Any, file: File, segment: Shape) -> Callable[..., Any]:
    size_of, unchecked, samples = _PICTURE_SIZES[key.compression], key.decode, max(4, key.shaped[-1])
    most = segment[0] * (segment[1] + _MOST_PICTURE_PADDING) * (segment[2] + _MOST_PICTURE_PADDING) * samples

    def decode(data: bytearray, index: int, **jpeg: Any) -> Any:
        if math.prod(size_of(data)[0] or ()) > most:
            raise _too_long(file)
        return unchecked(data, index, **jpeg)

    return decode


def _too_long(file: File) -> ReadError:
    return ReadError(f"{file.path}: a strip or tile inflates past its declared size. Copy or write it again.")


def _too_short(file: File, declared: int, stored: int) -> ReadError:
    return ReadError(
        f"{file.path}: its header declares a page of {declared:,} bytes, more than its {stored:,} stored bytes could "
        "hold. The file is truncated or damaged. Copy or download it again."
    )
