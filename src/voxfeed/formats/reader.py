"""The protocol behind every format: describe an image, and fill a window of it."""

import abc
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, VoxfeedError
from voxfeed.io.files import File
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window


@dataclass(frozen=True)
class Header:
    """What is known of an image without reading its voxels.

    shape: (C, Z, Y, X). One 2D image has Z = 1 and `planar` set.
    dtype: of the values that `fill` gives: an integer or float type in native byte order, never bool.
    spacing: (z, y, x), with 1.0 where unknown.
    affine: index (x, y, z) to RAS+ world, or None.
    meta: small plain values. "format" names the format, and "unit" the unit of `spacing` and `affine`, if known.
    unit: the (C, Z, Y, X) block that must be decoded whole, or None if any window can be read at its own cost.
    scratch: the most bytes that one `fill` allocates beside `out`.
    doubt: why the affine is no evidence of where the voxels are, as a clause: "its header gives no orientation".

    Where there is an affine, `spacing` is made to agree with it.
    """

    shape: Shape
    dtype: np.dtype
    planar: bool = False
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    affine: np.ndarray | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    unit: Shape | None = None
    scratch: int = 0
    doubt: str | None = None


@dataclass(frozen=True)
class Options:
    """The arguments of `vf.open` that readers act on."""

    series: str | int | None = None
    key: Any = None  # a name or number, or a tuple of them for segments
    level: int = 0
    axes: str | None = None
    channels: int | None = None
    allow_uneven: bool = False
    tags: tuple[int, ...] = ()
    display: bool = False  # as `display=`, but never for a label map, which is only turned
    upright: bool = False
    like: Any = None  # a Like
    c: Any = None  # these two are picked from what a reader gives, which never sees them
    t: Any = None
    _tag = Tag("Options", "series", "key", "level", "axes", "channels", "allow_uneven")


@dataclass(frozen=True)
class Source:
    """What the user pointed at: one file, a folder, or several files from a glob or a list.

    name: as messages should show it.
    file, head: the file and its first bytes, if it is one file.
    folder: its absolute path, if it is a folder.
    paths: the visible files of the folder or glob in natural order, or those of the list in its order.
    listed: the user listed `paths`, so their order stands and none may be left out silently.
    """

    name: str
    file: File | None = None
    head: bytes = b""
    folder: str | None = None
    paths: tuple[str, ...] = ()
    listed: bool = False


class Reader(abc.ABC):
    """One opened image. Immutable, small when pickled, and safe to use from many threads."""

    name: str
    header: Header
    files: tuple[File, ...] = ()  # every file that the values depend on
    _held_bytes = 0  # what it keeps in memory beside its header, such as outlines
    has_unlisted_files = False  # there are too many to list, so `files` cannot tell whether the values have changed
    _units_at_once = 1  # how many `_fill_units` can wait for together, without a thread for each
    _direct: Any = None  # a RawLayout or a (C, Z, Y, X) array of the same values, which the engine then reads itself

    @classmethod
    def open(cls, source: Source, options: Options) -> "Reader | None":
        """Reads the headers. Returns None, cheaply, if the content is not of this format."""
        return None

    @abc.abstractmethod
    def fill(self, window: Window, out: np.ndarray) -> None:
        """Writes a window, which is in bounds and not empty, into a C-contiguous array of the header's dtype.

        Where the header has a unit, the window is exactly one unit, cut short at the image's edge. The chunk
        cache above decides what to keep.
        """

    def _fill_units(self, units: list[Window], outs: list[np.ndarray]) -> None:
        """As `fill`, for a reader that can share work among several."""
        for unit, out in zip(units, outs, strict=True):
            self.fill(unit, out)


class SparseReader(Reader):
    """A reader that can tell cheaply that a window is not stored, so that it is neither decoded nor cached."""

    fill_value: np.generic  # of every voxel that is not stored

    @abc.abstractmethod
    def stored_windows(self) -> list[Window] | None:
        """The units that hold anything stored, in C order, at a cost that follows their count. None if not known."""

    @abc.abstractmethod
    def blank_value(self, window: Window) -> np.generic | None:
        """The value of all its voxels, or None if it has to be read."""


class GridReader(Reader):
    """A reader of chunks in a grid of any rank. Its unit may span chunks that hold only other channels."""

    @abc.abstractmethod
    def fill_channels(self, numbers: list[int], space: Window, out: np.ndarray) -> None:
        """Writes some channels of one unit, and decodes only their chunks. It may borrow as much as the unit."""


class naming_errors(contextlib.AbstractContextManager):
    """Gives the file's name to whatever a library raises while it parses or decodes.

    A class, since a generator costs twice the calls for each picture and chunk.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, VoxfeedError):
            cause = f"{type(error).__name__}: {error}"
            raise ReadError(
                f"{self._name}: cannot be read ({cause}). If it is damaged or truncated, copy it again."
            ) from error
