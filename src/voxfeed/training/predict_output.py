"""Where the finished cells of a prediction go: into an array, or by way of a scratch file to `out`."""

import bisect
import contextlib
import itertools
import math
import os
import tempfile
import threading
from collections.abc import Iterator

import numpy as np

from voxfeed.errors import MemoryBudgetError, WriteError
from voxfeed.formats.channel_meta import without_channel_meta
from voxfeed.formats.reader import Header
from voxfeed.formats.writers import write
from voxfeed.memory.limits import require_memory
from voxfeed.memory.spill import scratch_folder
from voxfeed.util.windows import Shape, Window, overlap, relative, size_of
from voxfeed.volume.geometry import Geometry, scaling
from voxfeed.volume.opening import open as open_volume
from voxfeed.volume.volume import Volume


class InMemory:
    """What no cell covers is 0."""

    def __init__(self, header: Header) -> None:
        self._header = header
        try:
            require_memory(math.prod(header.shape) * header.dtype.itemsize, "The prediction")
        except MemoryBudgetError as error:
            raise MemoryBudgetError(
                f'{str(error).partition(". ")[0]}. Stream it to a file with out="prediction.zarr", or keep only the '
                'labels with reduce="argmax".'
            ) from None
        self._array = np.zeros(header.shape, header.dtype)

    def put(self, cell: Window, values: np.ndarray) -> None:
        self._array[(slice(None), *cell)] = values

    def finish(self) -> Volume:
        return described(open_volume(self._array, axes="CZYX"), self._header, "prediction")

    def close(self) -> None:
        del self._array


class _RehearsalOver(Exception):
    pass


class ToFile:
    """Cells gather in a scratch file, and `out` is written when all are there."""

    def __init__(self, header: Header, out: str | os.PathLike[str], starts: list[list[int]]) -> None:
        self._header, self._out = header, out
        self._rehearse()
        self._scratch = Scratch(header.shape, header.dtype, starts)
        self.put, self.close = self._scratch.put, self._scratch.close

    def finish(self) -> Volume:
        header = self._header
        write(self._out, header, self._scratch.__getitem__)
        volume = open_volume(self._out)
        if volume._plan.shape != header.shape:  # .npy does not name its axes
            volume = open_volume(self._out, axes="CYX" if header.planar else "CZYX")
        return described(volume, header, volume._name)

    def _rehearse(self) -> None:
        """Begins to write, so that a path or format that will not do is refused now, not after hours."""

        def stop(window: Window) -> np.ndarray:
            raise _RehearsalOver

        with contextlib.suppress(_RehearsalOver):
            write(self._out, self._header, stop)


class Scratch:
    """A (C, Z, Y, X) array whose cells are appended to a nameless file, which no crash can leave behind.

    starts: where cells begin along Z, Y and X. What no cell covers is 0.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, starts: list[list[int]]) -> None:
        self.shape, self.dtype, self._starts = shape, dtype, starts
        self._offsets = np.full([len(axis) for axis in starts], -1, np.int64)
        self._lock = threading.Lock()
        with self._naming_scratch():
            self._file = tempfile.TemporaryFile(prefix="voxfeed-", dir=scratch_folder())  # noqa: SIM115

    def put(self, cell: Window, values: np.ndarray) -> None:
        place = tuple(bisect.bisect_left(axis, s.start) for axis, s in zip(self._starts, cell, strict=True))
        with self._naming_scratch():
            self._offsets[place] = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def __getitem__(self, window: Window) -> np.ndarray:
        out = np.zeros(size_of(window), self.dtype)
        channels, space = window[0], window[1:]
        along = []
        for starts, wanted, length in zip(self._starts, space, self.shape[1:], strict=True):
            places = range(bisect.bisect_right(starts, wanted.start) - 1, bisect.bisect_left(starts, wanted.stop))
            along.append([(at, slice(starts[at], [*starts[at + 1 : at + 2], length][0])) for at in places])
        for found in itertools.product(*along):
            place, cell = zip(*found, strict=True)
            part = overlap(cell, space)
            if part is not None and self._offsets[place] >= 0:
                for channel, target in enumerate(out[(slice(None), *relative(part, space))], channels.start):
                    self._read_part(int(self._offsets[place]), channel, cell, part, target)
        return out

    def _read_part(self, offset: int, channel: int, cell: Window, part: Window, out: np.ndarray) -> None:
        """Reads from the part's first voxel to its last in one go."""
        size, itemsize = size_of(cell), out.itemsize
        steps = (size[1] * size[2], size[2], 1)
        first = sum(s.start * step for s, step in zip(relative(part, cell), steps, strict=True))
        count = 1 + sum((n - 1) * step for n, step in zip(out.shape, steps, strict=True))
        with self._lock, self._naming_scratch():
            self._file.seek(offset + (channel * math.prod(size) + first) * itemsize)
            run = self._file.read(count * itemsize)
        out[...] = np.ndarray(out.shape, out.dtype, run, strides=[step * itemsize for step in steps])

    @contextlib.contextmanager
    def _naming_scratch(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteError(
                f"The prediction cannot be gathered in the scratch folder {scratch_folder()} "
                f"({error.strerror}). Set VOXFEED_SCRATCH to a folder with room."
            ) from error


def header_of(volume: Volume, channels: int) -> Header:
    """Of scores on the volume's grid."""
    shape = (channels, *[1] * volume._planar, *volume.shape[1:])
    meta = {"label_map": False} | {name: value for name, value in volume.meta.items() if name == "unit"}
    return Header(
        shape, np.dtype(np.float32), volume._planar, volume._spacing, volume.affine, meta, doubt=volume._geometry.doubt
    )


def placed(scores: Volume, source: Volume, steps: tuple[float, ...]) -> Volume:
    """Knowing its place in the source, whose voxels its own are `steps` times as large as."""
    geometry = source._geometry if set(steps) == {1} else source._geometry.moved(scaling(steps))
    geometry = geometry.filled(scores._plan.shape[1:]).but(spacing=scores._spacing, affine=scores._affine)
    return scores._but(geometry=geometry)


def described(volume: Volume, header: Header, name: str) -> Volume:
    """With the header's geometry exactly, whatever a format can keep of it."""
    affine = None if header.affine is None else header.affine.tobytes()
    return volume._but(
        name=name,
        meta={
            **without_channel_meta(volume.meta),
            **{key: value for key, value in header.meta.items() if key == "unit"},
        },
        planar=header.planar,
        geometry=Geometry.of(header, volume._key),
        label_map=header.meta["label_map"],
        key=(volume._key, "prediction", header.spacing, affine),
    )
