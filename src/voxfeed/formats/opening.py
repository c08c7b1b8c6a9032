"""Finds the reader for a source. Content decides, not the suffix."""

import dataclasses
import operator
from typing import Any, TypeVar

import numpy as np

from voxfeed.errors import ReadError, UsageError
from voxfeed.formats.affines import with_sound_geometry
from voxfeed.formats.array import ArrayReader, is_of, is_tensorstore
from voxfeed.formats.axis_names import letters_of, warn_of_channels_last, warn_of_colours_first
from voxfeed.formats.b2nd import B2ndReader
from voxfeed.formats.channels import with_channels
from voxfeed.formats.dicom import DicomReader, holds_segments, open_segments
from voxfeed.formats.fits import FitsReader
from voxfeed.formats.hdf5 import Hdf5Reader
from voxfeed.formats.like import Like
from voxfeed.formats.metaimage import MetaImageReader
from voxfeed.formats.mgh import open_mgh
from voxfeed.formats.microscopy import CziReader, open_lif, open_nd2
from voxfeed.formats.mrc import MrcReader
from voxfeed.formats.n5 import N5Reader
from voxfeed.formats.nifti import open_nifti
from voxfeed.formats.npy import open_npy, open_npz
from voxfeed.formats.nrrd import NrrdReader
from voxfeed.formats.parquet import ParquetReader
from voxfeed.formats.picked import with_picks
from voxfeed.formats.picture import PictureReader, open_pillow
from voxfeed.formats.png import PngReader
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.formats.slice_names import named_after
from voxfeed.formats.sources import asking_once, is_path, listed_source, source_at, unreadable
from voxfeed.formats.stack import Recognise, open_stack
from voxfeed.formats.tiff import TiffReader
from voxfeed.formats.upright import upright
from voxfeed.formats.zarr import ZarrReader

ReaderClass = TypeVar("ReaderClass", bound=type[Reader])

_LONGEST_AXIS = 10**15  # the kernels hold positions as doubles
_SELECTORS = ("series", "key", "level", "axes", "tags")
# In the order of trial, each with the selectors that it honours.
_BUILT_IN: dict[Recognise, tuple[str, ...]] = {
    ZarrReader.open: ("key", "level", "axes"),
    N5Reader.open: ("key", "level", "axes"),
    open_segments: ("series", "key", "tags"),
    DicomReader.open: ("series", "tags"),
    TiffReader.open: ("series", "level", "axes"),
    PngReader.open: (),
    PictureReader.open: (),
    open_npy: ("axes",),
    open_npz: ("key", "axes"),
    open_nifti: (),
    CziReader.open: ("series",),
    open_nd2: ("series",),
    open_lif: ("series",),
    B2ndReader.open: ("axes",),
    Hdf5Reader.open: ("key", "axes"),
    NrrdReader.open: ("axes",),
    MetaImageReader.open: ("axes",),
    FitsReader.open: ("key", "axes"),
    ParquetReader.open: ("key",),
    MrcReader.open: ("axes",),
    open_mgh: (),
}
_registered: list[type[Reader]] = []


def register_reader(reader_class: ReaderClass) -> ReaderClass:
    """Adds a format. The newest reader is tried first, and all before the built-in ones. Works as a decorator."""
    if not (isinstance(reader_class, type) and issubclass(reader_class, Reader)):
        raise UsageError(f"register_reader takes a subclass of vf.Reader, not {reader_class!r}.")
    _registered.insert(0, reader_class)
    return reader_class


def open_reader(source: Any, options: Options) -> Reader:
    """Opens a file, folder, glob, list of slice files or array-like. Reads headers only."""
    _check(options)
    if options.c is None and options.t is None:
        return _open_whole(source, options)
    unpicked = dataclasses.replace(options, c=None, t=None)
    whole = _open_whole(source, dataclasses.replace(unpicked, channels=None))
    if (picked := with_picks(whole, options.c, options.t)) is not whole:
        return with_channels(picked, options.channels)
    return _open_whole(source, unpicked) if options.channels else whole  # only its reader knows a picture's colours


def _open_whole(source: Any, options: Options) -> Reader:
    if not is_path(source) and not isinstance(source, list | tuple):
        if options.like:
            raise _no_use_for_like("an array")
        return _presented(_open_array(source, options), options)
    with asking_once(source):
        return _open_files(source, options)


def _open_files(source: Any, options: Options) -> Reader:
    found = source_at(source) if is_path(source) else listed_source(source)
    if options.like:
        with naming_errors(found.name):
            if not holds_segments(found):
                return _on_slices(_open_files(source, dataclasses.replace(options, like=None)), options)
    reader = _recognise(found, options)
    if reader is None and not found.file:
        reader = open_stack(found, options, _recognise)
    if reader is None:
        raise unreadable(found)
    if max(reader.header.shape) > _LONGEST_AXIS:
        raise ReadError(
            f"{reader.name}: declares the shape {reader.header.shape}, and the limit for an axis is {_LONGEST_AXIS:,}. "
            "Its header is damaged. Copy or write it again."
        )
    if (sound := with_sound_geometry(reader.name, reader.header)) is not reader.header:
        reader.header = sound
    return reader


def _recognise(source: Source, options: Options) -> Reader | None:
    with naming_errors(source.name):
        for reader_class in _registered:
            if (reader := reader_class.open(source, options)) is not None:
                _check_description(reader)
                return _presented(reader, options)
        for open_format, honoured in _BUILT_IN.items():
            if (reader := open_format(source, options)) is not None:
                _refuse_unhonoured(reader, options, honoured)
                return _presented(reader, options)
    return None


def _presented(reader: Reader, options: Options) -> Reader:
    return with_channels(upright(reader) if options.upright else reader, options.channels)


def _on_slices(masks: Reader, options: Options) -> Reader:
    """Stacks 2D masks again, each at the Z of the DICOM slice that it is named after."""
    like: Like = options.like
    paths, shape = [file.path for file in masks.files], masks.header.shape
    if masks.header.affine is not None or len(paths) != shape[1] or not like.slices:
        raise _no_use_for_like(masks.name)
    if shape[1:] != like.size:
        raise ReadError(
            f"{masks.name}: its size is {shape[1:]}, and that of {like.name} is {like.size}. Give each slice a mask."
        )
    if (ordered := named_after(like.slices, paths)) is None:
        raise ReadError(
            f"{masks.name}: these masks are not named after the slices of {like.name}, such as {like.slices[0]}. "
            "Leave like= out, and give a list of them in the order of Z."
        )
    reader = _open_files(ordered, dataclasses.replace(options, like=None))
    own = reader.header
    reader.name, reader.header = (
        masks.name,
        like.header(shape[0], own.dtype, own.meta, unit=own.unit, scratch=own.scratch),
    )
    return reader


def _no_use_for_like(name: str) -> UsageError:
    return UsageError(
        f"{name}: like= places a DICOM SEG or RTSTRUCT on an image, or 2D masks on the slices of a DICOM series as it "
        "was opened. For anything else, use vf.Resample(like=)."
    )


def _open_array(array: Any, options: Options) -> Reader:
    if is_of(array, "PIL.Image", "Image"):
        _refuse_unhonoured(picture := open_pillow(array, options.channels), options, ())
        return picture
    if not all(hasattr(array, attribute) for attribute in ("shape", "dtype", "__getitem__")):
        raise UsageError(
            f"vf.open cannot open a {type(array).__name__}. Give a path, a glob, a list of slice files, or an "
            "object with shape, dtype and slicing."
        )
    letters = options.axes or (letters_of(array.domain.labels, array.rank) if is_tensorstore(array) else None)
    reader = ArrayReader(array, letters)
    if options.channels and not letters and len(array.shape) == 3 and array.shape[2] in (3, 4):
        raise UsageError(
            f'{reader.name}: channels= is given, but the last axis would be X. Add axes="YXC" for a picture, or '
            'axes="ZYX" for a volume.'
        )
    _refuse_unhonoured(reader, options, ("axes",))
    if not letters:
        warn_of_channels_last(reader.name, array.shape)
        warn_of_colours_first(reader.name, array.shape)
    return reader


def _check(options: Options) -> None:
    if options.channels not in (None, 1, 3):
        raise UsageError(f"channels={options.channels!r} is not possible. Use 1 for grey, or 3 for RGB.")
    if not hasattr(options.level, "__index__") or operator.index(options.level) < 0:
        raise UsageError(f"level={options.level!r} is not a level. 0 is the full size, 1 the next smaller, and so on.")


def _check_description(reader: Reader) -> None:
    header = getattr(reader, "header", None)
    if not (hasattr(reader, "name") and isinstance(header, Header)):
        raise UsageError(f"{type(reader).__name__} must set `name` to a string and `header` to a vf.Header.")
    shapes_fit = all(len(shape) == 4 and min(shape) > 0 for shape in (header.shape, header.unit or header.shape))
    dtype_fits = isinstance(header.dtype, np.dtype) and header.dtype.isnative and header.dtype.kind in "iuf"
    if not (shapes_fit and dtype_fits and len(header.spacing) == 3):
        raise UsageError(
            f"{reader.name}: {type(reader).__name__} gave {header}. The shape and unit must be (C, Z, Y, X), the "
            "spacing (z, y, x), and the dtype an integer or float np.dtype in native byte order."
        )


def _refuse_unhonoured(reader: Reader, options: Options, honoured: tuple[str, ...]) -> None:
    for selector in _SELECTORS:
        value = getattr(options, selector)
        if value != getattr(Options, selector) and selector not in honoured:
            given = f"{selector}=" if selector == "tags" else f"{selector}={value!r}"
            kind = reader.header.meta.get("format", "such")
            takes = f"It takes {', '.join(f'{name}=' for name in honoured)}." if honoured else "Leave it out."
            raise UsageError(f"{reader.name}: {given} has no meaning for {kind} data. {takes}")
