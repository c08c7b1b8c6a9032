"""Blosc2's arrays, `.b2nd`, in which nnU-Net keeps what it has preprocessed. Read by chunk.

The frame's header and its list of chunks are parsed here, and imagecodecs decodes the chunks. `blosc2.open` would
evaluate what a file says of other arrays and servers, and hold the GIL while it decodes.
"""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.reader import GridReader, Header, Options, Reader, Source, naming_errors
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.formats.zarr_codecs import parts_by_cell
from voxfeed.io.files import File
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window

_SIGNATURE = b"\x9e\xa8b2frame\0"
# The lengths of the header and the frame, the kind of frame, and the stored length of its chunks.
_FRAME = struct.Struct(">11xixq2xB12xq")
_LAYERS_START = 87
_LAYER = b"\xa4b2nd\xd2"
# A chunk's length as decoded, that of a block, and its length as stored; its filters and its codec.
_CHUNK = struct.Struct("<4xiii6sB9x")
_FIRST_PLUGIN = 32
_NAN = 2  # in the top byte of a negative offset, which marks a chunk of one value. The others are 0
_MOST_CHUNKS = 2**22


class _Layout(NamedTuple):
    shape: Shape
    chunk: Shape
    block: Shape
    dtype: np.dtype


class B2ndReader(GridReader):
    _tag = Tag("B2ndReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        return cls(source.file, source.head, options) if source.file and source.head.startswith(_SIGNATURE) else None

    def __init__(self, file: File, head: bytes, options: Options) -> None:
        self.name, self.files = file.path, (file,)
        self._start, length, is_sparse, stored = _FRAME.unpack_from(head)
        if is_sparse:
            raise ReadError(f"{self.name}: its chunks are files of their own. Save it again with contiguous=True.")
        file.require(max(length, self._start + stored))
        self._layout = layout = _layout(self.name, file.read(0, min(self._start, MIB)))
        self._axes = axes = Axes.of(self.name, layout.shape, options.axes)
        dtype = value_dtype(self.name, layout.dtype)
        self._counts = tuple([-(-n // step) for n, step in zip(layout.shape, layout.chunk, strict=True)])
        self._blocks = tuple([-(-n // step) for n, step in zip(layout.chunk, layout.block, strict=True)])
        self._nbytes = chunk_bytes(self.name, (*self._blocks, *layout.block), dtype.itemsize)
        if (count := math.prod(self._counts)) > _MOST_CHUNKS:
            raise ReadError(f"{self.name}: declares {count:,} chunks, and the limit is {_MOST_CHUNKS:,}.")
        self._offsets = np.empty(self._counts, "<i8")
        self._decode(self._start + stored, self._offsets.reshape(-1).view(np.uint8))
        unit = grouped(axes.unit(layout.chunk), axes.shape, dtype.itemsize)
        # A chunk as stored and as decoded, and the library's buffers for one block.
        scratch = 2 * borrowed_bytes(self._nbytes + KIB) + 4 * math.prod(layout.block) * dtype.itemsize + 192 * KIB
        meta = {"format": "b2nd", "chunks": layout.chunk} | axes.meta()
        self.header = Header(axes.shape, dtype, axes.planar, meta=meta, unit=unit, scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        self._read(self._axes.pieces(window, out))

    def fill_channels(self, numbers: list[int], space: Window, out: np.ndarray) -> None:
        self._read(self._axes.picked_pieces(numbers, space, self._layout.chunk, out))

    def _read(self, pieces: Iterable[tuple[Window, np.ndarray]]) -> None:
        with naming_errors(self.name):
            for stored, target in pieces:
                for at, part, place in parts_by_cell(stored, self._layout.chunk):
                    self._read_chunk(int(self._offsets[at]), part, target[place])

    def _read_chunk(self, offset: int, part: Window, out: np.ndarray) -> None:
        if offset < 0:
            self.files[0].check()
            out[...] = math.nan if (offset >> 56) & 7 == _NAN else 0
            return
        block, dtype, rank = self._layout.block, self._layout.dtype, len(self._blocks)
        buffer = borrow(self._nbytes)
        self._decode(self._start + offset, buffer[: self._nbytes])
        # Blocks follow each other whole, padded at the chunk's edge.
        blocks = np.ndarray((*self._blocks, *block), dtype, buffer)
        blocks = blocks.transpose([axis + side for axis in range(rank) for side in (0, rank)])
        for runs in itertools.product(*map(_runs, part, block)):
            given = blocks[tuple([each for numbers, inside, _ in runs for each in (numbers, inside)])]
            wanted = out[tuple([place for *_, place in runs])].reshape(given.shape)  # only splits axes, so a view
            if wanted.strides[-1] == dtype.itemsize and out.dtype == dtype:  # NumPy is slow on short rows
                given, wanted = (array.view(f"V{given.shape[-1] * dtype.itemsize}") for array in (given, wanted))
            wanted[...] = given
        give_back(buffer)

    def _decode(self, offset: int, out: np.ndarray) -> None:
        import imagecodecs

        file = self.files[0]
        file.require(offset + _CHUNK.size)
        decoded, block, stored, filters, codec = _CHUNK.unpack(file.read(offset, _CHUNK.size))
        # The library trusts these, and would read or allocate as much as they say.
        if decoded != len(out) or not 0 < block <= max(decoded, 32) or not _CHUNK.size <= stored <= decoded + KIB:
            raise ReadError(f"{self.name}: the chunk at byte {offset:,} is damaged. Copy or download the file again.")
        if max(*filters, codec) >= _FIRST_PLUGIN:
            raise ReadError(
                f"{self.name}: its chunks need a plug-in of Blosc2. Save it with a plain codec such as zstd, or use "
                "vf.open(blosc2.open(path))."
            )
        buffer = borrow(stored)
        data: Any = buffer[:stored]
        with file.open(buffering=0) as stream:
            file.read_exactly(stream, offset, data)
        if len(imagecodecs.blosc2_decode(data, numthreads=1, out=out.data)) != len(out):
            raise ReadError(f"{self.name}: the chunk at byte {offset:,} ends early. Copy or download the file again.")
        give_back(buffer)


def _runs(span: slice, block: int) -> Iterator[tuple[slice, slice, slice]]:
    """A span as runs of blocks of which it takes the same part: their numbers, that part, and its place in the span."""
    at = span.start
    while at < span.stop:
        first, start = divmod(at, block)
        count = 1 if start else max((span.stop - at) // block, 1)
        length = min(block - start, span.stop - at)
        yield (
            slice(first, first + count),
            slice(start, start + length),
            slice(at - span.start, at - span.start + count * length),
        )
        at += count * length


def _layout(name: str, header: bytes) -> _Layout:
    """The header is MessagePack in which every number has a fixed width, so each follows one byte for its type."""
    named = header.find(_LAYER, _LAYERS_START)
    if named < 0 or any(mark in header for mark in (b"LazyArray", b"proxy-source", b"\xa3b2o\xd2")):
        raise ReadError(f"{name}: is a Blosc2 file that does not hold an array's own values. Save them as a .b2nd.")
    at = struct.unpack_from(">i", header, named + len(_LAYER))[0] + 5
    rank = header[at + 2]
    fields = struct.Struct(f">3xx{'xq' * rank}x{'xi' * rank}x{'xi' * rank}xxI")
    *numbers, length = fields.unpack_from(header, at)
    shape, chunk, block = (tuple(numbers[n * rank : (n + 1) * rank]) for n in range(3))
    if min(shape, default=0) > 0 and min(*chunk, *block) < 1:
        raise ReadError(f"{name}: its chunks have no size. If it is damaged, copy it again.")
    return _Layout(shape, chunk, block, np.dtype(header[at + fields.size :][:length].decode()))
