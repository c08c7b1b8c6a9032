"""A tile-compressed FITS image, decoded by astropy."""

import contextlib
import io
import math
import os
import threading
from typing import Any, BinaryIO

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import Axes
from voxfeed.formats.reader import naming_errors
from voxfeed.formats.units import chunk_bytes, grouped
from voxfeed.io.files import File
from voxfeed.io.inflate import MOST_DEFLATE_RATIO
from voxfeed.memory.sizes import MIB
from voxfeed.util.extras import require
from voxfeed.util.windows import Window

# astropy loads the whole compressed table for any tile, so an image is cut into few units.
_MOST_UNITS = 16
_SMALLEST_UNIT = 4 * MIB
_MOST_PIXELS_A_BYTE = {"PLIO_1": 1 << 20, "HCOMPRESS_1": 1 << 20}

# astropy releases the GIL around C code that keeps global state, for HCOMPRESS and for the dither of floats.
_one_at_a_time = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_at_a_time.acquire, after_in_parent=_one_at_a_time.release, after_in_child=_one_at_a_time.release
    )


class TiledImage:
    """Gives stored values, before BSCALE and BZERO."""

    def __init__(self, file: File, number: int, cards: Any, offset: int, axes: Axes, dtype: np.dtype) -> None:
        self._file, self._number, self._axes = file, number, axes
        self.dtype = dtype.newbyteorder("=")
        self._uses_globals = cards["ZCMPTYPE"] == "HCOMPRESS_1" or dtype.kind == "f"
        shape = axes.stored_shape
        tile = tuple(cards.get(f"ZTILE{axis}", shape[-1] if axis == 1 else 1) for axis in range(len(shape), 0, -1))
        self._tile, self._heap = tile, offset + cards.get("THEAP", cards["NAXIS1"] * cards["NAXIS2"])
        self._gzips = cards["ZCMPTYPE"].startswith("GZIP")
        table_bytes = cards["NAXIS1"] * cards["NAXIS2"] + cards["PCOUNT"]
        file.require(offset + table_bytes)
        tiles = math.prod(-(-n // t) for n, t in zip(shape, tile, strict=True))
        most = table_bytes * _MOST_PIXELS_A_BYTE.get(cards["ZCMPTYPE"], MOST_DEFLATE_RATIO)
        if tiles != cards["NAXIS2"] or math.prod(shape) > most:
            raise ReadError(
                f"{file.path}: its header declares shape {shape}, which its {cards['NAXIS2']:,} compressed tiles "
                "cannot hold. The file is damaged. Copy or download it again."
            )
        chunk_bytes(file.path, tuple(map(min, tile, shape)), dtype.itemsize)
        least = max(_SMALLEST_UNIT, math.prod(shape) * dtype.itemsize // _MOST_UNITS)
        self.unit = grouped(axes.unit(tile), axes.shape, dtype.itemsize, least)
        tile_scratch = 48 * math.prod(map(min, tile, shape))  # quantised values pass through float64 several times
        self.scratch = 3 * table_bytes + 2 * math.prod(self.unit) * dtype.itemsize + tile_scratch + MIB

    def fill(self, window: Window, out: np.ndarray) -> None:
        fits = require("astropy.io.fits", self._file.path)
        options = {"memmap": False, "do_not_scale_image_data": True, "uint": False, "ignore_blank": True}
        with (
            naming_errors(self._file.path),
            self._file.open() as stream,
            _one_at_a_time if self._uses_globals else contextlib.nullcontext(),
        ):
            hdus = fits.open(stream, **options)
            try:
                for stored, target in self._axes.pieces(window, out):
                    self._refuse_overlong_tiles(stream, hdus[self._number].compressed_data, stored)
                    np.copyto(target, hdus[self._number].section[stored], casting="equiv")
            finally:
                hdus.close(closed=False)

    def _refuse_overlong_tiles(self, stream: BinaryIO, table: Any, window: Window) -> None:
        """astropy inflates gzip tiles without a bound. Tiles that could not be quantised have a column of their own."""
        from isal import igzip

        most = 8 * math.prod(map(min, self._tile, self._axes.stored_shape))
        grid = [-(-n // t) for n, t in zip(self._axes.stored_shape, self._tile, strict=True)]
        spans = [range(s.start // t, -(-s.stop // t)) for s, t in zip(window, self._tile, strict=True)]
        rows = np.ravel_multi_index(np.ix_(*spans), grid).ravel()
        columns = {"GZIP_COMPRESSED_DATA", "COMPRESSED_DATA"} if self._gzips else {"GZIP_COMPRESSED_DATA"}
        for column in columns & set(table.dtype.names):
            for size, start in np.array(table[column])[rows].tolist():
                if size * MOST_DEFLATE_RATIO <= max(most, MIB):
                    continue
                stream.seek(self._heap + start)
                if igzip.IGzipFile(fileobj=io.BytesIO(stream.read(min(size, self._file.size)))).seek(most + 1) > most:
                    raise ReadError(f"{self._file.path}: a tile inflates past its declared size. Write the file again.")
