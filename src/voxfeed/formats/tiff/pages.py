"""Windows of the pages of one image, by offset where they are raw and by strip or tile where they are not.

A window here has six axes: page, separate sample, depth, row, column, interleaved sample.
"""

import copy
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.codestreams import jpeg_2000_size, jpeg_size
from voxfeed.formats.reader import naming_errors
from voxfeed.formats.tiff.series import Level
from voxfeed.formats.units import chunk_bytes
from voxfeed.io.files import File, LatestStream
from voxfeed.io.inflate import MOST_DEFLATE_RATIO
from voxfeed.memory.scratch import borrow, borrowed_bytes, call_allocating, give_back
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Shape, Window, cells, relative

_LEAST_BAND_BYTES = 128 * KIB
_LEAST_TILE_BYTES = 16 * KIB
# The most that one stored byte can give, by compression code: none, LZW, deflate, PackBits, LZMA and Zstandard.
_MOST_RATIO = {1: 1, 5: 4096, 8: MOST_DEFLATE_RATIO, 32946: MOST_DEFLATE_RATIO, 32773: 64, 34925: 2**14, 50000: 2**16}
_MOST_OTHER_RATIO = 2**24
_JPEG, _JPEG_2000 = (7, 34892), (33003, 33004, 33005, 34712)
_PICTURE_SIZES = dict.fromkeys(_JPEG, jpeg_size) | dict.fromkeys(_JPEG_2000, jpeg_2000_size)
_WEBP = (34927, 50001)
_MOST_PICTURE_PADDING = 64  # JPEG is coded in whole blocks
_MOST_PADDING = 16  # LZW without its end code gives a few stray bytes
_NATIVE = "<" if sys.byteorder == "little" else ">"
_CODING = "voxfeed_coding"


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
    longest: int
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
        depth, rows, columns = map(max, zip(*{page.segment for page in self._pages}, strict=True))
        segment_bytes = depth * rows * columns * pixel_bytes
        if first.is_tiled:
            times = math.ceil(math.sqrt(_LEAST_TILE_BYTES / segment_bytes))
            rows, columns = rows * times, columns * times
        else:
            rows *= math.ceil(_LEAST_BAND_BYTES / segment_bytes)
        self.unit = (1, depth, rows, columns, self._shape[-1])
        self._stored_bytes = max([page.longest for page in self._pages])
        keys = {page.keyframe for page in level.pages}
        self._plain_bytes = segment_bytes + _MOST_PADDING + 1 if any(map(_is_inflated, keys)) else 0
        self._library_bytes = max([_library_bytes(key, segment_bytes, self._stored_bytes) for key in keys])
        self.scratch = borrowed_bytes(self._stored_bytes) + borrowed_bytes(self._plain_bytes) + self._library_bytes

    def read(self, numbers: np.ndarray, window: Window, out: np.ndarray, latest: LatestStream) -> None:
        for number, target in zip(numbers, out, strict=True):
            page = self._pages[number]
            stream = latest.of(page.file)
            with naming_errors(page.file.path):
                call_allocating(self._library_bytes, functools.partial(self._read_page, page, stream, window, target))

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
        stored, plain = borrow(self._stored_bytes), borrow(self._plain_bytes)
        for index, part in parts.items():
            target = out[relative(part, window[:4])]
            if not page.offsets[index] or not page.sizes[index]:
                target[...] = page.empty
                continue
            page.file.read_exactly(stream, int(page.offsets[index]), data := stored[: page.sizes[index]])
            if (decoded := page.decode(data, plain, index, **page.jpeg)) is None:
                raise ReadError(
                    f"{page.file.path}: a strip or tile inflates past its declared size. Copy or write it again."
                )
            within = [slice(s.start % n, s.start % n + s.stop - s.start) for s, n in zip(part, segment, strict=True)]
            target[0] = decoded[0][*within[1:], window[4]]
            del decoded
        give_back(stored)
        give_back(plain)


def _is_inflated(key: Any) -> bool:
    """Whether its codec gives plain bytes, into a buffer of ours."""
    return key.compression in _MOST_RATIO and key.compression != 1 and key.fillorder == 1


def _library_bytes(key: Any, segment_bytes: int, stored_bytes: int) -> int:
    """What tifffile and its codec allocate for one strip or tile."""
    if _is_inflated(key):
        is_as_stored = _bits(key) == (8 * key.dtype.itemsize,) and key.parent.byteorder == _NATIVE
        # A copy unpacks bits, swaps bytes or undoes the predictor of floats. LZMA has a window.
        copies = (not is_as_stored) + (key.predictor > 2) + (key.compression == 34925)
        return copies * segment_bytes + 192 * KIB
    samples = segment_bytes // key.dtype.itemsize
    if key.compression in _JPEG_2000:  # OpenJPEG holds 32 bits a sample, and the state of each code block
        return segment_bytes + 5 * samples + 3 * stored_bytes + MIB
    # The picture and a copy. JPEG XL and others work on 32-bit samples, of which they hold two or three.
    work = 0 if key.compression in (1, 6, *_JPEG, *_WEBP) else 12 * samples
    return 2 * segment_bytes + 2 * stored_bytes + work + (samples if key.compression in _WEBP else 0) + 64 * KIB


def _indexed(page: Any, file: File) -> _Page:
    key = page.keyframe
    if (coding := vars(key).get(_CODING)) is None:  # made once for all the pages that are like it
        coding = vars(key)[_CODING] = _coding_of(key, file)
    segment, count, decode = coding
    if min(len(page.dataoffsets), len(page.databytecounts)) < count:
        raise ReadError(
            f"{file.path}: the file is truncated or damaged: its header declares {count:,} strips or tiles and "
            f"locates {len(page.dataoffsets):,}. Copy or download it again."
        )
    offsets, sizes = page.dataoffsets[:count], page.databytecounts[:count]
    file.require(int(max(map(operator.add, offsets, sizes))))
    written = sum(map(all, zip(offsets, sizes, strict=True)))
    if not written and count == 1:
        raise _too_short(file, key.nbytes, 0)
    # Sparse files leave segments out; the last written one may be cut short by the image's edge.
    declared = key.size * min(_bits(key)) // 8 * written // count
    if declared // (1 if written == count else 2) > _MOST_RATIO.get(key.compression, _MOST_OTHER_RATIO) * sum(sizes):
        raise _too_short(file, declared, int(sum(sizes)))
    jpeg = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
    places = np.array([offsets, sizes], np.int64)
    return _Page(file, places[0], places[1], int(max(sizes)), segment, decode, jpeg, key.nodata)


def _bits(key: Any) -> tuple[int, ...]:
    return key.bitspersample if isinstance(key.bitspersample, tuple) else (key.bitspersample,)


def _coding_of(key: Any, file: File) -> tuple[Shape, int, Callable[..., Any]]:
    """The shape of a strip or tile, their count and their decoder."""
    try:
        key.decode(None, 0)
    except (ValueError, NotImplementedError) as error:
        way_out = "Save it in another, or try a newer tifffile and imagecodecs"
        raise ReadError(f"{file.path}: this kind of TIFF cannot be decoded: {error}. {way_out}.") from error
    segment = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, key.imagewidth)
    if key.is_tiled:  # unlike a strip, a tile may be larger than its image
        chunk_bytes(file.path, segment, key.shaped[-1] * key.dtype.itemsize)
    count = key.shaped[0] * math.prod(math.ceil(n / step) for n, step in zip(key.shaped[1:], segment, strict=False))
    return segment, count, _decoder(key, segment)


def _decoder(key: Any, segment: Shape) -> Callable[..., Any]:
    """tifffile's decoder, behind a check of the decompressed size: some of its codecs cut a surplus off unnoticed.

    It takes the stored bytes and a buffer to decompress into, and gives None if they inflate too far.
    """
    if key.compression in _PICTURE_SIZES and key.jpegheader is None:
        return _picture_decoder(key, segment)
    if not _is_inflated(key):
        unchecked = key.decode
        return lambda data, buffer, index, **jpeg: unchecked(bytes(data), index, **jpeg)
    import tifffile

    uncompressed = copy.copy(key)
    uncompressed.compression = 1
    for cached in ("decode", "hash"):
        vars(uncompressed).pop(cached, None)
    decompress, unpack = tifffile.TIFF.DECOMPRESSORS[key.compression], uncompressed.decode
    most = segment[0] * segment[1] * math.ceil(segment[2] * key.shaped[-1] * max(_bits(key)) / 8) + _MOST_PADDING

    def decode(data: np.ndarray, buffer: np.ndarray, index: int, **_: Any) -> Any:
        plain = decompress(data, out=buffer[: most + 1])
        return unpack(plain, index) if len(plain) <= most else None

    return decode


def _picture_decoder(key: Any, segment: Shape) -> Callable[..., Any]:
    size_of, unchecked, samples = _PICTURE_SIZES[key.compression], key.decode, max(4, key.shaped[-1])
    most = segment[0] * (segment[1] + _MOST_PICTURE_PADDING) * (segment[2] + _MOST_PICTURE_PADDING) * samples

    def decode(data: np.ndarray, buffer: np.ndarray, index: int, **jpeg: Any) -> Any:
        stored = bytes(data)
        return unchecked(stored, index, **jpeg) if math.prod(size_of(stored)[0] or ()) <= most else None

    return decode


def _too_short(file: File, declared: int, stored: int) -> ReadError:
    return ReadError(
        f"{file.path}: its header declares a page of {declared:,} bytes, more than its {stored:,} stored bytes could "
        "hold. The file is truncated or damaged. Copy or download it again."
    )
