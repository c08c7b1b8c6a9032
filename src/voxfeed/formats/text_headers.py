"""What NRRD and MetaImage share: a header of text lines that names data files, and ITK's geometry."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.formats.affines import completed
from voxfeed.io import paths
from voxfeed.io.files import File
from voxfeed.memory.sizes import MIB

LPS_SIGNS = (-1, -1, 1)
_LONGEST_HEADER = 16 * MIB
_NUMBERED = re.compile(r"([^%]*%0?\d{0,2}d[^%]*?)\s+(-?\d+)\s+(-?\d+)(?:\s+(-?\d+)(?:\s+\d+)?)?")


def header_lines(name: str, stream: BinaryIO) -> Iterator[str]:
    """Stripped lines. After each, the stream stands at the start of the next."""
    while line := stream.readline(_LONGEST_HEADER):
        if stream.tell() > _LONGEST_HEADER:
            raise ReadError(f"{name}: its header does not end within 16 MiB. If it is damaged, copy it again.")
        yield line.decode("utf-8", "surrogateescape").strip()


def data_files(header: File, value: str, following: Iterable[str]) -> list[File]:
    """The files named by one name, by `LIST` and the `following` lines, or by `name%03d first last step`."""
    names: Iterable[str] = [value]
    if re.fullmatch(r"LIST(\s+\d+D?)?", value, re.IGNORECASE):
        names = filter(None, following)
    elif numbered := _NUMBERED.fullmatch(value):
        first, last, step = int(numbered[2]), int(numbered[3]), int(numbered[4] or 1) or 1
        names = (numbered[1] % number for number in range(first, last + (1 if step > 0 else -1), step))
    return [_data_file(header, name) for name in names]


def _data_file(header: File, name: str) -> File:
    path = os.path.join(os.path.dirname(header.path), name)
    if header.is_remote:
        path = paths.join(header.path, f"../{name}")
    elif not os.path.exists(path):
        # The header may be a link, as in a folder of links to the chosen cases.
        path = os.path.join(os.path.dirname(os.path.realpath(header.path)), name)
    if not paths.is_file(path):
        raise MissingFileError(
            f"{header.path}: its data file {name!r} is missing. Put it beside the header, or correct the name there."
        )
    return File.at(path)


def geometry(
    steps: Sequence[Sequence[float]], origin: Sequence[float], signs: Sequence[int] = LPS_SIGNS
) -> tuple[tuple[float, ...], np.ndarray]:
    """The (z, y, x) spacing and the RAS+ affine, from the step in the world along x, y and perhaps z."""
    affine = np.eye(4)
    for axis, step in enumerate(steps):
        affine[:3, axis] = [*step, 0.0][:3]
    affine[:3, 3] = [*origin, 0.0][:3]
    if len(steps) == 2 and len(steps[0]) > 2:
        affine[:3, 2] = 0
        affine = completed(affine, 1)
    affine[:3] = affine[:3] * np.array(signs)[:, None] + 0.0
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    return tuple(float(length) if length > 0 else 1.0 for length in lengths[::-1]), affine
