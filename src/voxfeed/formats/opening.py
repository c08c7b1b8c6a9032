"""Finds the reader for a source. Content decides, not the suffix."""

import importlib
import importlib.util
import operator
from typing import Any, TypeVar

from voxfeed.errors import UsageError
from voxfeed.formats.array import ArrayReader
from voxfeed.formats.channels import with_channels
from voxfeed.formats.reader import Options, Reader, Source, naming_errors
from voxfeed.formats.sources import is_path, listed_source, source_at, unreadable

ReaderClass = TypeVar("ReaderClass", bound=type[Reader])

_SELECTORS = ("series", "key", "level", "axes")
# In the order of trial, each with the selectors that it honours.
_BUILT_IN = (
    ("zarr", "ZarrReader", ("key", "level", "axes")),
    ("dicom", "DicomReader", ("series",)),
    ("tiff", "TiffReader", ("series", "level", "axes")),
    ("png", "PngReader", ()),
    ("picture", "PictureReader", ()),
    ("npy", "NpyReader", ("axes",)),
    ("npy", "NpzReader", ("key", "axes")),
    ("nifti", "NiftiReader", ()),
    ("hdf5", "Hdf5Reader", ("key", "axes")),
    ("nrrd", "NrrdReader", ("axes",)),
    ("metaimage", "MetaImageReader", ("axes",)),
    ("fits", "FitsReader", ("key", "axes")),
    ("parquet", "ParquetReader", ("key",)),
    ("mrc", "MrcReader", ("axes",)),
)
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
    if not is_path(source) and not isinstance(source, list | tuple):
        return with_channels(_open_array(source, options), options.channels)
    found = source_at(source) if is_path(source) else listed_source(source)
    reader = _recognise(found, options)
    if reader is None and not found.file and importlib.util.find_spec("voxfeed.formats.stack"):
        reader = importlib.import_module("voxfeed.formats.stack").open_stack(found, options, _recognise)
    if reader is None:
        raise unreadable(found)
    return reader


def _recognise(source: Source, options: Options) -> Reader | None:
    built_in = [
        (getattr(importlib.import_module(f"voxfeed.formats.{module}"), name, Reader), honoured)
        for module, name, honoured in _BUILT_IN
        if importlib.util.find_spec(f"voxfeed.formats.{module}")
    ]
    with naming_errors(source.name):
        for reader_class, honoured in [(own, _SELECTORS) for own in _registered] + built_in:
            if (reader := reader_class.open(source, options)) is not None:
                _refuse_unhonoured(reader, options, honoured)
                return with_channels(reader, options.channels)
    return None


def _open_array(array: Any, options: Options) -> Reader:
    if not all(hasattr(array, attribute) for attribute in ("shape", "dtype", "__getitem__")):
        raise UsageError(
            f"vf.open cannot open a {type(array).__name__}. Give a path, a glob, a list of slice files, or an "
            "object with shape, dtype and slicing."
        )
    reader = ArrayReader(array, options.axes)
    _refuse_unhonoured(reader, options, ("axes",))
    return reader


def _check(options: Options) -> None:
    if options.channels not in (None, 1, 3):
        raise UsageError(f"channels={options.channels!r} is not possible. Use 1 for grey, or 3 for RGB.")
    if not hasattr(options.level, "__index__") or operator.index(options.level) < 0:
        raise UsageError(f"level={options.level!r} is not a level. 0 is the full size, 1 the next smaller, and so on.")


def _refuse_unhonoured(reader: Reader, options: Options, honoured: tuple[str, ...]) -> None:
    for selector in _SELECTORS:
        value = getattr(options, selector)
        if value != getattr(Options, selector) and selector not in honoured:
            kind = reader.header.meta.get("format", "such")
            takes = f"It takes {', '.join(f'{name}=' for name in honoured)}." if honoured else "Leave it out."
            raise UsageError(f"{reader.name}: {selector}={value!r} has no meaning for {kind} data. {takes}")
