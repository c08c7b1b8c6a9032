"""An array stored in one block of one file, raw or deflated, as in NIfTI, .npy and .npz."""

import math
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes, value_dtype
from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.io.inflate import Wrapper, inflate_into, inflate_scratch, require_inflatable
from voxfeed.io.raw import RAW_SCRATCH, RawArray
from voxfeed.memory.sizes import KIB
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window, relative, size_of, tiles

_PIECE_VALUES = 64 * KIB
# Covers a piece in float64, and the offsets of a piece whose rows are single values.
_PIECE_BYTES = 32 * _PIECE_VALUES


class Deflated(NamedTuple):
    """A compressed block. The array starts `skip` inflated bytes in, and up to `spare` bytes may follow it.

    crc: a ZIP member's CRC-32 after the skipped bytes, and at its end.
    """

    wrapper: Wrapper
    size: int
    skip: int
    spare: int = 0
    crc: tuple[int, int] | None = None


class BlockReader(Reader):
    _tag = Tag("BlockReader")

    def __init__(
        self,
        file: File,
        offset: int,
        axes: Axes,
        stored: np.dtype,
        *,
        deflated: Deflated | None = None,
        fortran: bool = False,
        rescale: tuple[float, float] | None = None,
        **described: Any,
    ) -> None:
        """`rescale` is a slope and an intercept. `described` holds the spacing, affine and meta of the Header."""
        self.name, self.files = file.path, (file,)
        self._offset, self._axes, self._deflated = offset, axes, deflated
        self._fortran, self._rescale = fortran, rescale
        self._unscaled = value_dtype(self.name, stored)
        self._stored = self._unscaled if stored.isnative else stored
        nbytes = math.prod(axes.shape) * stored.itemsize
        unit = axes.shape if deflated else None
        if deflated:
            require_inflatable(file, deflated.skip + nbytes, deflated.size)
            scratch = inflate_scratch(file, deflated.skip + nbytes + deflated.spare) + nbytes * fortran
        else:
            self._raw = RawArray(file, offset, axes.stored_shape[:: -1 if fortran else 1], self._stored)
            self._direct = None if fortran or rescale else self._raw.layout(axes.strides)
            scratch = RAW_SCRATCH
        scratch += axes.scratch(stored, unit)
        if fortran or rescale or axes.reorders:
            scratch += min(_PIECE_BYTES, 32 * nbytes)
        dtype = np.result_type(self._unscaled, np.float32) if rescale else self._unscaled
        self.header = Header(axes.shape, dtype, axes.planar, unit=unit, scratch=scratch, **described)

    def fill(self, window: Window, out: np.ndarray) -> None:
        read = self._read_fortran if self._fortran else self._read
        if not self._rescale:
            self._axes.fill(window, out, read, decoded=bool(self._deflated))
            return
        # The stored values wait at the end of `out`, where the wider results reach them only after they are used.
        flat = out.reshape(-1)
        unscaled = flat.view(self._unscaled)[-flat.size :]
        self._axes.fill(window, unscaled.reshape(out.shape), read, decoded=bool(self._deflated))
        slope, intercept = self._rescale
        for start in range(0, flat.size, _PIECE_VALUES):
            piece = slice(start, start + _PIECE_VALUES)
            flat[piece] = np.multiply(unscaled[piece], slope, dtype=np.float64) + intercept

    def _read_fortran(self, window: Window, out: np.ndarray) -> None:
        window = window[::-1]
        for tile in [window] if self._deflated else tiles(window, _PIECE_VALUES):
            buffer = np.empty(size_of(tile), out.dtype)
            self._read(tile, buffer)
            out.T[relative(tile, window)] = buffer

    def _read(self, window: Window, out: np.ndarray) -> None:
        if not (deflated := self._deflated):
            self._raw.read(window, out)
            return
        flat = out.reshape(-1)
        inflate_into(
            self.files[0], self._offset, flat, wrapper=deflated.wrapper, skip=deflated.skip, spare=deflated.spare
        )
        if deflated.crc:
            self._check_crc(flat, *deflated.crc)
        if not self._stored.isnative:
            np.copyto(flat, flat.view(self._stored))

    def _check_crc(self, values: np.ndarray, before: int, expected: int) -> None:
        from isal import isal_zlib

        if isal_zlib.crc32(values.view(np.uint8).data, before) != expected:
            raise ReadError(f"{self.name}: the data is damaged: its checksum is wrong. Copy or download it again.")
