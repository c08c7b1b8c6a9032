"""From the stored bytes of a Zarr chunk or shard to its voxels. What cannot be decoded is a ValueError."""

import bz2
import functools
import io
import lzma
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from voxfeed.memory.scratch import borrow, borrowed_bytes, call_allocating, give_back
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Shape, Window, whole

Span = tuple[int, int]  # an offset and a count of bytes

_ABSENT = 2**64 - 1  # in a shard's index
_CHECKSUM_BYTES = 4
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # decoded and stored
_STREAM_PIECE = 64 * KIB


@functools.cache
def _imagecodecs() -> Any:
    import imagecodecs

    return imagecodecs


def _blosc(data: np.ndarray, out: np.ndarray) -> int:
    # The library trusts its header, and would read past the end of a truncated chunk.
    if len(data) < _BLOSC_SIZES.size or _BLOSC_SIZES.unpack_from(data.data)[1] > len(data):
        raise ValueError("the Blosc data ends early")
    return len(_imagecodecs().blosc_decode(data, numthreads=1, out=out))


def _streamed(decompressor: Callable[[], Any], data: np.ndarray, out: np.ndarray) -> int:
    """imagecodecs would cut a surplus off unnoticed, and skip the checksum of a truncated stream."""
    stream, done = decompressor(), 0
    for start in range(0, len(data), _STREAM_PIECE):
        given = data[start : start + _STREAM_PIECE].tobytes()
        while not stream.eof and (given or not stream.needs_input):
            piece, given = stream.decompress(given, _STREAM_PIECE), b""
            if done + len(piece) > len(out):
                raise ValueError("the data inflates past the size of a chunk")
            out[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
            done += len(piece)
    if not stream.eof:
        raise ValueError("the compressed data ends early")
    return done


# Each decodes into the start of `out`, never past its end, and gives the count of bytes.
_DECOMPRESSORS: dict[str, Callable[[np.ndarray, np.ndarray], int]] = {
    "blosc": _blosc,
    "zstd": lambda data, out: len(_imagecodecs().zstd_decode(data, out=out)),
    "gzip": lambda data, out: len(_imagecodecs().gzip_decode(data, out=out)),
    "zlib": lambda data, out: len(_imagecodecs().deflate_decode(data, out=out)),
    "lz4": lambda data, out: len(_imagecodecs().lz4_decode(data, header=True, out=out)),
    "bz2": functools.partial(_streamed, bz2.BZ2Decompressor),
    "lzma": functools.partial(_streamed, lzma.LZMADecompressor),
}


def _library_bytes(codec: str, nbytes: int) -> int:
    """What a decompressor allocates for itself: its state, and Blosc's blocks or the others' windows."""
    blocks = {"blosc": 2 * min(nbytes, MIB), "bz2": 5 * min(nbytes, MIB), "lzma": min(nbytes, 64 * MIB)}
    return 192 * KIB + blocks.get(codec, 0)


def _without_checksum(data: np.ndarray) -> np.ndarray:
    import google_crc32c

    content = data[:-_CHECKSUM_BYTES]
    if google_crc32c.value(content).to_bytes(_CHECKSUM_BYTES, "little") != data[-_CHECKSUM_BYTES:].tobytes():
        raise ValueError("its checksum is wrong")
    return content


def _read_exactly(stream: io.FileIO, start: int, out: np.ndarray) -> None:
    if start:  # only a stream that has just been opened is read from 0
        stream.seek(start)
    done = stream.readinto(out.data) or 0
    while done < len(out):
        if not (count := stream.readinto(out[done:].data)):
            raise ValueError("the file ends early")
        done += count


class Chunk:
    """How each chunk is stored. `shape` is in the array's order of axes, and `order` is the stored one."""

    def __init__(self, shape: Shape, order: Sequence[int], dtype: np.dtype, steps: Sequence[str]) -> None:
        if unknown := [step for step in steps if step != "crc32c" and step not in _DECOMPRESSORS]:
            raise ValueError(f"the codec {unknown[0]!r} is not known")
        self.shape = self.innermost = shape
        self._order = None if list(order) == sorted(order) else tuple(order)
        self._stored_shape, self._dtype = tuple([shape[axis] for axis in order]), dtype
        self._steps = tuple(reversed(steps))
        self._nbytes = nbytes = math.prod(shape) * dtype.itemsize
        compressors = [step for step in steps if step != "crc32c"]
        self.is_compressed = bool(compressors)
        self.only_codec = steps[0] if len(steps) == 1 and not self._order else None  # between voxels and stored bytes
        # No codec makes noise longer than this.
        self.most_bytes = nbytes + _CHECKSUM_BYTES * steps.count("crc32c") + len(compressors) * (nbytes // 16 + 4 * KIB)
        self._library_bytes = max([_library_bytes(step, nbytes) for step in compressors], default=0)
        # Blosc mostly touches a part of its blocks, and is too quick to be given a thread.
        self._arena_bytes = self._library_bytes if {"bz2", "lzma"} & set(steps) else 0
        stored = max(1, len(compressors)) * borrowed_bytes(self.most_bytes)
        self.scratch = stored + borrowed_bytes(nbytes) + self._library_bytes

    def read(self, stream: io.FileIO, start: int, size: int, part: Window, out: np.ndarray) -> None:
        """Decodes the `size` bytes at `start`, and writes a part of the chunk to `out`, which may be strided."""
        self.require_size(size)
        self._write(functools.partial(self._read_whole, stream, start, size), part, out)

    def decode(self, data: np.ndarray, part: Window, out: np.ndarray) -> None:
        """As `read`, of bytes that are at hand."""
        self.require_size(len(data))
        self._write(functools.partial(self._decode_whole, data), part, out)

    def is_as_stored(self, out: np.ndarray) -> bool:
        """Whether the whole chunk's bytes are those of this array."""
        return out.nbytes == self._nbytes and out.flags.c_contiguous and out.dtype == self._dtype

    def require_size(self, size: int) -> None:
        if size > self.most_bytes or (size < self.most_bytes and not self.is_compressed):
            raise ValueError(f"{size:,} bytes are stored for a chunk of {self._nbytes:,}")

    def _write(self, fill: Callable[[np.ndarray], None], part: Window, out: np.ndarray) -> None:
        if self._order:
            part, out = tuple([part[axis] for axis in self._order]), out.transpose(self._order)
        if self.is_as_stored(out):
            fill(out.ravel().view(np.uint8))
            return
        buffer = borrow(self._nbytes)
        fill(plain := buffer[: self._nbytes])
        out[...] = plain.view(self._dtype).reshape(self._stored_shape)[part]
        give_back(buffer)

    def stored_chunks(self, stream: io.FileIO, start: int, size: int) -> Iterator[Shape]:
        yield (0,) * len(self.shape)

    def _read_whole(self, stream: io.FileIO, start: int, size: int, out: np.ndarray) -> None:
        if not self._steps:
            _read_exactly(stream, start, out)
            return
        buffer = borrow(size)
        _read_exactly(stream, start, data := buffer[:size])
        self._decode_whole(data, out)
        give_back(buffer)

    def _decode_whole(self, data: np.ndarray, out: np.ndarray) -> None:
        if self._arena_bytes:
            call_allocating(self._arena_bytes, lambda: self._undo_steps(data, out))
        else:
            self._undo_steps(data, out)

    def _undo_steps(self, data: np.ndarray, out: np.ndarray) -> None:
        last = len(self._steps) - 1
        for number, step in enumerate(self._steps):
            if step == "crc32c":
                data = _without_checksum(data)
            else:
                target = out if number == last else borrow(self.most_bytes)
                data = target[: _DECOMPRESSORS[step](data, target)]
        if len(data) != len(out):
            raise ValueError(f"it decodes to {len(data):,} bytes, and a chunk has {len(out):,}")
        if not self._steps or self._steps[last] == "crc32c":
            out[:] = data


class Shard:
    """Several chunks, or smaller shards, with an index of their places."""

    def __init__(self, shape: Shape, order: Sequence[int], settings: dict[str, Any], blank: np.generic) -> None:
        stored_shape, inner = [shape[axis] for axis in order], sizes(settings["chunk_shape"], len(shape))
        if any(n % step for n, step in zip(stored_shape, inner, strict=True)):
            raise ValueError(f"chunks of {inner} do not divide a shard of {shape}")
        counts = [n // step for n, step in zip(stored_shape, inner, strict=True)]
        self.shape, self.order, self._blank = shape, tuple(order), blank
        self._to_array = tuple(np.argsort(order).tolist())
        self.inner = v3_cell(inner, settings["codecs"], blank)
        index = v3_cell((*counts, 2), settings["index_codecs"], np.uint64(_ABSENT))
        if not isinstance(index, Chunk) or index.is_compressed:
            raise ValueError("a shard's index must be of a fixed size")
        self._index = index
        self._index_is_first = {"start": True, "end": False}[settings.get("index_location", "end")]
        self.innermost: Shape = tuple([self.inner.innermost[axis] for axis in self._to_array])
        self.index_bytes = index.most_bytes
        self.scratch: int = self.inner.scratch + index.scratch + index.most_bytes

    def read(self, stream: io.FileIO, start: int, size: int, part: Window, out: np.ndarray) -> None:
        out = out.transpose(self.order)
        for span, inner, target in self.parts(self._places(stream, start, size), size, part):
            if span is None:
                out[target] = self._blank
            else:
                self.inner.read(stream, _rewound(stream, start + span[0]), span[1], inner, out[target])

    def parts(self, places: np.ndarray, size: int, part: Window) -> Iterator[tuple[Span | None, Window, Window]]:
        """As `parts_by_cell` in the stored order of axes, with each cell's bytes, or None if it is absent."""
        for at, inner, target in parts_by_cell([part[axis] for axis in self.order], self.inner.shape):
            offset, count = places[at].tolist()
            yield None if offset == count == _ABSENT else _within(size, offset, count), inner, target

    def stored_chunks(self, stream: io.FileIO, start: int, size: int) -> Iterator[Shape]:
        """The first voxel of each innermost chunk that is stored."""
        places = self._places(stream, start, size)
        for at in np.argwhere((places != _ABSENT).any(axis=-1)).tolist():
            offset, count = _within(size, *places[tuple(at)].tolist())
            for first in self.inner.stored_chunks(stream, _rewound(stream, start + offset), count):
                yield tuple([at[axis] * self.inner.shape[axis] + first[axis] for axis in self._to_array])

    def index_offset(self, size: int) -> int:
        return _within(size, 0 if self._index_is_first else size - self.index_bytes, self.index_bytes)[0]

    def places_in(self, index: np.ndarray) -> np.ndarray:
        """The offset and the length of each cell, from the index's bytes."""
        places = np.empty(self._index.shape, np.uint64)
        self._index.decode(index, whole(places.shape), places)
        return places

    def _places(self, stream: io.FileIO, start: int, size: int) -> np.ndarray:
        start = _rewound(stream, start + self.index_offset(size))
        _read_exactly(stream, start, index := np.empty(self.index_bytes, np.uint8))
        return self.places_in(index)


def _within(size: int, offset: int, count: int) -> Span:
    if not 0 <= offset <= size - count:
        raise ValueError("the shard is shorter than its index says")
    return offset, count


def _rewound(stream: io.FileIO, start: int) -> int:
    """A read from 0 does not seek."""
    if not start:
        stream.seek(0)
    return start


def parts_by_cell(window: Sequence[slice], cell: Shape) -> list[tuple[Shape, Window, Window]]:
    """For each cell of a grid that a window touches: its number, the part within it, and that part in the window."""
    parts: list[tuple[Shape, Window, Window]] = [((), (), ())]
    for span, step in zip(window, cell, strict=True):
        start, stop, before, parts = span.start, span.stop, parts, []
        for first in range(start - start % step, stop, step):
            low, high = start if start > first else first, stop if stop < first + step else first + step
            at, inner, outer = (
                (first // step,),
                (slice(low - first, high - first),),
                (slice(low - start, high - start),),
            )
            for part in before:
                parts.append((part[0] + at, part[1] + inner, part[2] + outer))
    return parts


def sizes(given: Any, rank: int) -> Shape:
    if len(given) != rank or not all(int(n) == n > 0 for n in given):
        raise ValueError(f"{given!r} is not the shape of a chunk with {rank} axes")
    return tuple(map(int, given))


def named(entry: Any) -> tuple[str, dict[str, Any]]:
    """The name and the settings of a codec or the like in v3."""
    return (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration") or {})


def v3_cell(shape: Shape, codecs: Sequence[Any], blank: np.generic) -> Chunk | Shard:
    """`blank` is the fill value, in the array's dtype."""
    order, rest = list(range(len(shape))), [named(codec) for codec in codecs]
    while rest and rest[0][0] == "transpose":
        given = rest.pop(0)[1]["order"]
        turn = {"C": range(len(shape)), "F": range(len(shape))[::-1]}[given] if isinstance(given, str) else given
        if sorted(turn) != sorted(order):
            raise ValueError(f"{given!r} is not an order of {len(shape)} axes")
        order = [order[axis] for axis in turn]
    (layout, settings), *steps = rest
    if layout == "sharding_indexed" and not steps:
        return Shard(shape, order, settings, blank)
    if layout != "bytes":
        raise ValueError(f"the codec {layout!r} is not known, or not in this place")
    endian = {"little": "<", "big": ">"}[settings["endian"]] if blank.itemsize > 1 else "="
    dtype = blank.dtype.newbyteorder(endian)  # type: ignore[arg-type]
    return Chunk(shape, order, dtype, [name.removeprefix("numcodecs.") for name, _ in steps])
