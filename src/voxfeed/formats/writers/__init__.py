"""Streams an image to a file, atomically. The suffix picks the format."""

import os

import numpy as np

from voxfeed.errors import VoxfeedError, WriteError
from voxfeed.formats.reader import Header
from voxfeed.formats.writers import nifti, npy, png, tiff, zarr
from voxfeed.formats.writers.atomic import replacing
from voxfeed.formats.writers.stream import Read
from voxfeed.util.windows import Window

__all__ = ["write"]

_WRITERS = {
    ".nii": nifti.write,
    ".nii.gz": nifti.write_compressed,
    ".tif": tiff.write,
    ".tiff": tiff.write,
    ".zarr": zarr.write,
    ".npy": npy.write,
    ".png": png.write,
}


def write(path: str | os.PathLike[str], header: Header, read: Read) -> None:
    """`read` gives any (C, Z, Y, X) window in the header's dtype. What it raises is passed on unchanged."""
    name = os.fspath(path)
    target = os.path.abspath(os.path.expanduser(name))
    suffix = next((suffix for suffix in _WRITERS if target.lower().endswith(suffix)), None)
    if "://" in name:
        raise WriteError(f"{name}: cannot write to a URL. Save to a local path, then copy the result.")
    if suffix is None:
        raise WriteError(f"{name}: the suffix names no format that can be written. Use one of {', '.join(_WRITERS)}.")
    read_errors = []

    def watched_read(window: Window) -> np.ndarray:
        try:
            return read(window)
        except Exception as error:
            read_errors.append(error)
            raise

    try:
        with replacing(target, store=suffix == ".zarr") as temporary:
            _WRITERS[suffix](temporary, header, watched_read)
    except Exception as error:
        if error in read_errors:
            raise
        if isinstance(error, VoxfeedError):
            raise WriteError(f"{name}: {str(error).removeprefix(os.path.basename(target) + ': ')}") from error
        cause = getattr(error, "strerror", None) or error
        raise WriteError(f"{name}: cannot be written ({cause}). Check the path, its permissions and space.") from error
