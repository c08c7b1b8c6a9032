"""Nikon ND2. The nd2 library parses the metadata, and frames are read here: raw ones by window, deflated ones whole.

The library's own frames are views of a memory map, and zeros where the file lacks one.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.axes import value_dtype
from voxfeed.formats.channel_meta import channel_meta
from voxfeed.formats.microscopy.interleaved import raw_reader
from voxfeed.formats.microscopy.scenes import (
    COLOURS,
    EXTRA,
    BoundedStream,
    chosen_scene,
    require_plane_count,
    spacing_of,
)
from voxfeed.formats.reader import Header, Options, Reader, Source
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_into, inflate_scratch, require_inflatable
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.util import compat
from voxfeed.util.extras import require
from voxfeed.util.tags import Tag
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Window

_SIGNATURE = b"\xda\xce\xbe\x0a"
_LETTERS = {"TimeLoop": "T", "NETimeLoop": "T", "XYPosLoop": "P", "ZStackLoop": "Z"}
_ABSENT = -1


def open_nd2(source: Source, options: Options) -> Reader | None:
    if not (file := source.file) or not source.head.startswith(_SIGNATURE):
        return None
    library = require("nd2", file.path, EXTRA)
    with file.open() as stream, library.ND2File(BoundedStream(stream, file.size)) as nd2:
        loops, frames, meta = _scene(file.path, nd2, options.series)
        attributes, channels, dtype = nd2.attributes, nd2.metadata.channels or [], value_dtype(file.path, nd2.dtype)
    if attributes.compressionType == "lossy":
        raise ReadError(f"{file.path}: its lossy compression cannot be decoded. Save it as lossless in NIS-Elements.")
    components, count = attributes.componentCount, attributes.channelCount or 1
    require_plane_count(file.path, frames.size * components)
    within = np.arange(components)
    names = {"C": [channel.channel.name for channel in channels]}
    if components == 3 * count:  # stored as blue, green, red
        axes, names["S"], within = [("C", count), ("S", 3)], list(COLOURS), within.reshape(-1, 3)[:, ::-1].ravel()
    else:
        axes = [("C", components)]

    steps = {}
    if channels and (volume := channels[0].volume):
        given = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, volume.axesInterpretation, strict=True)
        steps = {letter: step for letter, step, is_known, kind in given if is_known and kind == "distance"}
    spacing, unit = spacing_of(steps)
    meta = {"format": "nd2"} | meta | unit | channel_meta([*loops, *axes], names)
    shape = (len(frames) * components, frames.shape[1], attributes.heightPx, attributes.widthPx)
    header = Header(shape, dtype, shape[1] == 1, spacing, meta=meta)
    pixel_bytes = components * dtype.itemsize
    row_bytes = attributes.widthBytes or shape[3] * pixel_bytes
    if attributes.compressionType == "lossless":
        return _DeflatedFrames(file, header, frames, within.tolist(), row_bytes)
    offsets = frames[:, None] + within[:, None] * dtype.itemsize
    return raw_reader(file, header, offsets.reshape(shape[:2]), row_bytes, pixel_bytes)


def _scene(name: str, nd2: Any, series: Any) -> tuple[list[tuple[str, int]], np.ndarray, dict[str, Any]]:
    """The loops that join in C, the offsets of their frames by (loop, z), and the meta of one stage position."""
    letters = [_LETTERS.get(loop.type, "Q") for loop in nd2.experiment]
    counts = [loop.count for loop in nd2.experiment]
    require_plane_count(name, math.prod(counts))
    stored = compat.nd2_frame_offsets(nd2)
    if len(stored) > math.prod(counts):
        message = f"{name}: holds {len(stored)} frames, and only the {math.prod(counts)} that it describes are read."
        warn_once("surplus frames", message)
    frames = np.array([stored.get(number, _ABSENT) for number in range(math.prod(counts))], np.int64).reshape(counts)

    def first(letter: str) -> np.ndarray:
        """The frames with that loop's axis in front. `letters` loses it."""
        if letter not in letters:
            return frames[None]
        letters.pop(at := letters.index(letter))
        return np.moveaxis(frames, at, 0)

    points = nd2.experiment[letters.index("P")].parameters.points if "P" in letters else []
    frames = first("P")
    scenes = [(points[number].name or "") if number < len(points) else "" for number in range(len(frames))]
    number, meta = chosen_scene(name, scenes, series)
    frames = frames[number, ...]
    frames = _finished(name, first("T"))
    letters.insert(0, "T")
    frames = np.moveaxis(first("Z"), 0, -1)
    return list(zip(letters, frames.shape, strict=False)), frames.reshape(-1, frames.shape[-1]), meta


def _finished(name: str, frames: np.ndarray) -> np.ndarray:
    """A time-lapse that was stopped early still describes all that was planned."""
    is_whole = (frames != _ABSENT).reshape(len(frames), -1).all(axis=1)
    if is_whole.all():
        return frames
    if not (count := int(is_whole.argmin())) or is_whole[count:].any():
        raise ReadError(
            f"{name}: frames of time point {count} are missing. The scan was stopped early, or the file is damaged. "
            "Export the part that is whole in NIS-Elements."
        )
    message = f"{name}: was stopped early, so only {count} of its {len(frames)} time points are read."
    warn_once("stopped early", message)
    return frames[:count]


class _DeflatedFrames(Reader):
    _tag = Tag("_DeflatedFrames")

    def __init__(self, file: File, header: Header, frames: np.ndarray, within: list[int], row_bytes: int) -> None:
        """`within` has the place in a pixel of each of a frame's channels."""
        self.name, self.files = file.path, (file,)
        self._frames, self._within, self._row_bytes = frames, within, row_bytes
        height, width = header.shape[2:]
        if not (height > 0 and 0 < width * len(within) * header.dtype.itemsize <= row_bytes):
            raise ReadError(f"{file.path}: its rows do not fit its width. If it is damaged, copy it again.")
        require_inflatable(file, frames.size * height * row_bytes, file.size)
        scratch = borrowed_bytes(height * row_bytes) + inflate_scratch(file, height * row_bytes)
        self.header = dataclasses.replace(header, unit=(len(within), 1, height, width), scratch=scratch)

    def fill(self, window: Window, out: np.ndarray) -> None:
        count, _, height, width = out.shape
        buffer = borrow(nbytes := height * self._row_bytes)
        offset = int(self._frames[window[0].start // count, window[1].start])
        inflate_into(self.files[0], offset, buffer[:nbytes], wrapper="zlib")
        strides = (out.itemsize, self._row_bytes, count * out.itemsize)
        planes = np.ndarray((count, height, width), out.dtype.newbyteorder("<"), buffer, 0, strides)
        for target, place in zip(out, self._within, strict=True):
            target[0] = planes[place]
        give_back(buffer)
