"""The Reader: opens a source through the index, and fills windows."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats.dicom import decoding, values
from voxfeed.formats.dicom.arranging import ABSENT, Segmentation, Stack, arrange
from voxfeed.formats.dicom.attributes import attribute_meta, frame_attributes
from voxfeed.formats.dicom.choosing import LEFT_OUT, Choice
from voxfeed.formats.dicom.display import DISPLAY_TAGS, DisplayReader, Voi, voi_of
from voxfeed.formats.dicom.elements import Unreadable
from voxfeed.formats.dicom.encoding import Encoding
from voxfeed.formats.dicom.finding import find_files
from voxfeed.formats.dicom.headers import Image, read_image
from voxfeed.formats.dicom.index import Index
from voxfeed.formats.dicom.timing import without_dates
from voxfeed.formats.reader import Header, Options, Reader, Source, naming_errors
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_scratch
from voxfeed.io.listing import some_names
from voxfeed.io.raw import RAW_SCRATCH, RawPlanes
from voxfeed.memory.scratch import call_allocating
from voxfeed.util.tags import Tag
from voxfeed.util.threads import overlapped
from voxfeed.util.windows import Shape, Window, relative, tiles, whole

_PALETTE = "PALETTE COLOR"


class DicomReader(Reader):
    """A DICOM file or series. A plane is one frame; planes are numbered with Z fastest, then echo or time."""

    _tag = Tag("DicomReader")

    @classmethod
    def open(cls, source: Source, options: Options) -> Reader | None:
        if not (files := find_files(source)):
            return None
        reader = cls.of(source, options, files)
        is_grey = reader._samples == 1 and not (reader._palettes or reader.segmentation)
        return DisplayReader(reader, reader._vois()) if options.display and is_grey else reader

    @classmethod
    def of(cls, source: Source, options: Options, files: tuple[File, ...]) -> "DicomReader":
        stack = _stack_of(source, options, files)
        for reason, numbers in stack.left_out.items():
            names = some_names([files[number].path for number in numbers])
            warnings.warn(f"{source.name}: {LEFT_OUT[reason]}: {names}.", VoxfeedWarning, stacklevel=2)
        polarities = {Encoding(*fields).photometric for fields in stack.encodings}
        if {"MONOCHROME1", "MONOCHROME2"} <= polarities and not options.display:
            warnings.warn(
                f"{source.name}: some slices are MONOCHROME1 and others MONOCHROME2, so they are negatives of each "
                "other. Give display=True, or open a list of the files of one kind.",
                VoxfeedWarning,
                stacklevel=2,
            )
        return cls(source, options, files, stack)

    def __init__(self, source: Source, options: Options, files: Sequence[File], stack: Stack) -> None:
        self.name, self.segmentation = source.name, Segmentation(*stack.segmentation) if stack.segmentation else None
        self._encodings = encodings = [Encoding(*fields) for fields in stack.encodings]
        self._luts = [values.lut_of(encoding) if encoding.lut else None for encoding in encodings]
        self._rescales = np.array(stack.planes[5:])
        table = np.array(stack.planes[:5], np.int64)
        self._plane_files = [None if number == ABSENT else files[number] for number in table[0].tolist()]
        self.files = tuple([file for file in dict.fromkeys(self._plane_files) if file])
        self._plane_encodings, self._spans = table[1].astype(np.int32), table[2:4].copy()
        self._frames = table[4].astype(np.int32)
        first = encodings[0]
        dtype = values.value_dtype(encodings, self._plane_encodings, *self._rescales)
        self._samples, self._palettes = first.samples, {}
        if (options.channels or options.display) and first.photometric == _PALETTE:
            self._palettes = self._read_palettes()
            self._samples, dtype = options.channels or 3, np.dtype(np.uint8)
        elif options.channels and first.samples > 1:
            self._samples = options.channels
        shape = (table.shape[1] // stack.depth * self._samples, stack.depth, first.rows, first.columns)

        self._raw = None
        plain = first.codec == "raw" and first.samples == 1 and first.allocated > 1 and not first.swapped_pairs
        if plain and len(encodings) == 1 and not self._palettes and table[0].min() != ABSENT:
            stored = first.dtype.newbyteorder("<" if first.order == "<" else ">")
            self._raw = RawPlanes(
                [file for file in self._plane_files if file], (table[2] // 8).tolist(), shape[2:], stored
            )
        unchanged = values.is_identity(*self._rescales) and all(e.dtype == dtype and not e.lut for e in encodings)
        self._identity = unchanged or bool(self._palettes)
        self._in_place = dtype.itemsize >= first.dtype.itemsize and not first.lut
        if self._raw and unchanged and first.stored == first.allocated:
            self._direct = self._raw.layout(stack.depth)
        unit, scratch = self._costs(shape)
        photometric = "RGB" if first.photometric.startswith("YBR") else first.photometric
        asked = attribute_meta(self._attributes(options.tags), stack.depth, options.tags) if options.tags else {}
        meta = {"format": "dicom", "photometric_interpretation": photometric, **stack.meta, **asked}
        if self._samples > 1:
            meta["sizes"] = meta.get("sizes", {}) | {"S": self._samples}
        self.header = Header(
            shape,
            dtype,
            planar=stack.planar,
            spacing=tuple(stack.spacing),
            affine=None if stack.affine is None else np.array(stack.affine),
            meta=meta,
            unit=unit,
            scratch=scratch,
            doubt=stack.doubt,
        )

    def stored_slices(self) -> set[int]:
        """Each Z at which any channel has a frame."""
        return {plane % self.header.shape[1] for plane, file in enumerate(self._plane_files) if file}

    def _attributes(self, wanted: Sequence[int]) -> list[dict[int, Any] | None]:
        """Those of each plane; None for an absent one."""
        planes: dict[Any, list[int]] = {}
        for plane, file in enumerate(self._plane_files):
            planes.setdefault(file, []).append(plane)

        def read(file: File) -> dict[int, dict[int, Any]]:
            encoding = self._encodings[self._plane_encodings[planes[file][0]]]
            with naming_problems(file):
                return frame_attributes(file, encoding, self._frames[planes[file]].tolist(), wanted)

        found = dict(zip(self.files, (overlapped if self.files[0].is_remote else map)(read, self.files), strict=True))
        frames = zip(self._plane_files, self._frames.tolist(), strict=True)
        return [found[file][frame] if file else None for file, frame in frames]

    def _vois(self) -> list[Voi]:
        vois = []
        for plane, (file, own) in enumerate(zip(self._plane_files, self._attributes(DISPLAY_TAGS), strict=True)):
            encoding, (slope, intercept) = self._encodings[self._plane_encodings[plane]], self._rescales[:, plane]
            low, high = sorted([float(end * slope + intercept) for end in values.stored_range(encoding)])
            with naming_problems(file or self.files[0]):
                vois.append(voi_of(own or {}, None if encoding.kind == "f" else (low, high), encoding.order))
        return vois

    def _read_palettes(self) -> dict[File, np.ndarray]:
        palettes: dict[File, np.ndarray] = {}
        distinct: dict[bytes, np.ndarray] = {}
        for file in self.files:
            with naming_errors(file.path):
                palette = decoding.read_palette(file, self._encodings[0])
            palettes[file] = distinct.setdefault(palette.tobytes(), palette)
        return palettes

    def _costs(self, shape: Shape) -> tuple[Shape | None, int]:
        """The unit and the scratch."""
        if self._raw:
            return None, RAW_SCRATCH + (0 if self._in_place else values.TILE_SCRATCH)
        frame = max([encoding.frame_bytes for encoding in self._encodings])
        # The frame as read, as joined and as decoded; decoders keep up to an int32 a sample of their own.
        packed = int(self._spans[1].max()) // (8 if all(e.codec in ("raw", "deflate") for e in self._encodings) else 1)
        scratch = 2 * packed + 3 * frame + values.TILE_SCRATCH
        if self._palettes or any(encoding.codec == "jpeg-2000" for encoding in self._encodings):
            scratch += (12 if self._palettes else 4) * self._encodings[0].samples * shape[2] * shape[3]
        if any(encoding.codec == "deflate" for encoding in self._encodings):
            inflated = max([encoding.inflated_bytes for encoding in self._encodings])
            scratch += max([inflate_scratch(file, inflated) for file in self.files])
            if len(self.files) < len(self._plane_files):  # one stream holds many frames, and is inflated once
                return shape, scratch + inflated
        return (self._samples, 1, *shape[2:]), scratch

    def fill(self, window: Window, out: np.ndarray) -> None:
        depth = self.header.shape[1]
        if self._raw:
            for channel, target in zip(range(window[0].start, window[0].stop), out, strict=True):
                planes = slice(channel * depth + window[1].start, channel * depth + window[1].stop)
                self._fill_raw(self._raw, (planes, *window[2:]), target)
        else:
            call_allocating(self.header.scratch, lambda: self._fill_frames(window, out))

    def _fill_frames(self, window: Window, out: np.ndarray) -> None:
        depth = self.header.shape[1]
        inflated: dict[File, np.ndarray] = {}
        channels = range(window[0].start, window[0].stop, self._samples)
        for channel, z in itertools.product(channels, range(window[1].start, window[1].stop)):
            target = out[channel - window[0].start :][: self._samples, z - window[1].start]
            self._fill_decoded(channel // self._samples * depth + z, target, inflated)

    def _fill_raw(self, raw: RawPlanes, window: Window, out: np.ndarray) -> None:
        encoding = self._encodings[0]
        for tile in [window] if self._in_place else tiles(window, values.TILE_VOXELS):
            target = out[relative(tile, window)]
            if self._in_place:  # stored values wait at the end of `out`, and widen towards its start
                stored = target.reshape(-1).view(encoding.dtype)[-target.size :].reshape(target.shape)
            else:
                stored = np.empty(target.shape, encoding.dtype)
            raw.read(tile[0], tile[1], tile[2], stored)
            values.keep_stored_bits(stored, encoding)
            if not self._identity:
                self._convert(stored, 0, tile[0], target)

    def _fill_decoded(self, plane: int, out: np.ndarray, inflated: dict[File, np.ndarray]) -> None:
        file, number = self._plane_files[plane], self._plane_encodings[plane]
        if file is None:
            out[...] = self.segmentation.background if self.segmentation else 0
            return
        encoding, (start, length) = self._encodings[number], self._spans[:, plane].tolist()
        with naming_problems(file):
            stored, is_ybr = decoding.read_frame(file, encoding, start, length, inflated)
            values.keep_stored_bits(stored, encoding)
            if is_ybr:
                decoding.ybr_to_rgb(stored, encoding.stored)
            if self._palettes:
                stored = self._palettes[file].take(stored[0], axis=1, mode="clip")
        stored = decoding.to_grey(stored) if len(stored) > len(out) == 1 else stored[: len(out)]
        if self._identity:
            out[...] = stored
            return
        for sample, tile in itertools.product(range(len(out)), tiles(whole(out.shape[1:]), values.TILE_VOXELS)):
            self._convert(stored[sample][tile], number, slice(plane, plane + 1), out[sample][tile])

    def _convert(self, stored: np.ndarray, number: int, planes: slice, out: np.ndarray) -> None:
        if (lut := self._luts[number]) is not None:
            stored = values.look_up(stored, self._encodings[number], lut)
        values.rescale(stored, self._rescales[0, planes], self._rescales[1, planes], out)


@contextlib.contextmanager
def naming_problems(file: File) -> Iterator[None]:
    with naming_errors(file.path):
        try:
            yield
        except Unreadable as problem:
            raise ReadError(f"{file.path}: {problem}.") from None


def _stack_of(source: Source, options: Options, files: tuple[File, ...]) -> Stack:
    index = Index(source.folder, files)
    question = ("stack", None if options.series is None else str(options.series), options.allow_uneven, source.listed)
    if known := index.load(*question):
        return Stack(*known)
    parsed = index.load("headers")
    for_each = overlapped if files[0].is_remote else map
    images = list(map(Image.from_json, parsed) if parsed else for_each(read_image, files))
    stack = None
    try:
        stack = arrange(Choice(source, options, files, images))
    finally:
        # After a refusal, or with series=, the same files are likely to be opened with other arguments.
        if not parsed and len(files) > 1 and (stack is None or options.series is not None):
            index.save(without_dates(images), "headers")
    if len(files) > 1 or len(stack.planes[0]) > 1:  # for one frame, the index is no quicker than its header
        index.save(stack, *question)
    return stack
