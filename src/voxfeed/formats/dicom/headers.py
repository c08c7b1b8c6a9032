"""What one file says of its frames, as plain values that identify nobody."""

import functools
import hashlib
import math
import re
import struct
from typing import Any, BinaryIO, NamedTuple

from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.elements import TRUNCATED, Elements, Unreadable, Values, free_text, read_elements, text
from voxfeed.formats.dicom.encoding import Encoding, encoding_of, frame_spans, unsigned
from voxfeed.formats.dicom.mosaics import refuse_mosaic
from voxfeed.io.files import File

FRAME_COUNT_LIMIT = 200_000
Numbers = tuple[float, ...]
_PIXEL_SPACINGS = (tags.PIXEL_SPACING, tags.IMAGER_PIXEL_SPACING, tags.RT_PIXEL_SPACING, tags.SCANNED_PIXEL_SPACING)
_CENTIMETRES = 3
_TIME = re.compile(rb"(\d\d):?(\d\d)?:?(\d\d(?:\.\d*)?)?")


class Clocks(NamedTuple):
    """When a frame was taken, by each clock that it has, the most telling first."""

    offset: Numbers  # from the start of the series
    acquisition: Numbers  # YYYYMMDD and HHMMSS
    trigger: Numbers
    cardiac_phase: Numbers
    respiratory_phase: Numbers


class Frame(NamedTuple):
    """Numbers that a file lacks are empty tuples."""

    start: int
    length: int
    position: Numbers
    orientation: Numbers
    pixel_spacing: Numbers
    thickness: Numbers  # the spacing between slices, then the thickness of one
    slope: float
    intercept: float
    segment: int
    time: Numbers
    echo: Numbers
    contrast: str  # a digest of whatever else tells images at one position apart
    clocks: Clocks


class Image(NamedTuple):
    """One file. `kind` is "image", "localizer", "stripped" (an image without its pixels), "pixel-less" or "foreign"."""

    kind: str
    series: str = ""  # digests, not the UIDs
    identity: str = ""
    modality: str = ""
    rank: tuple[Numbers, ...] = ()  # its place in the order of acquisition; the last is InstanceNumber
    encoding: Any = None
    frames: tuple[Frame, ...] = ()
    problem: str = ""  # raised only if the file's series is the one to be read
    segments: tuple[tuple[int, str], ...] = ()  # the number and label of each
    background: int = 0  # the value of a segmentation's omitted frames
    full: int = 1  # the value of a voxel that lies wholly in a segment; 0 where values are the segments' numbers

    @property
    def is_segmentation(self) -> bool:
        return self.modality == "SEG" or bool(self.frames[0].segment)

    @classmethod
    def from_json(cls, fields: list) -> "Image":
        image = cls(*_as_tuples(fields))
        encoding = image.encoding and Encoding(*image.encoding)
        frames = [Frame._make([*frame[:-1], Clocks._make(frame[-1])]) for frame in image.frames]
        return image._replace(encoding=encoding, frames=tuple(frames))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def read_image(file: File) -> Image:
    with file.open(buffering=0) as stream:
        try:
            elements = read_elements(file, stream)
        except Unreadable as problem:
            return Image("image", problem=str(problem))
        if elements is None:
            return Image("foreign")
        try:
            return _image(stream, file.size, elements)
        except Unreadable as problem:
            return Image("image", _series(elements.values), problem=str(problem))


def _image(stream: BinaryIO, size: int, elements: Elements) -> Image:
    values, order, pixels = elements.values, elements.order, elements.pixels
    series = _series(values)
    if pixels is None or not pixels.length:
        if not _is_image_class(text(values, tags.SOP_CLASS) or text(values, tags.MEDIA_CLASS)):
            return Image("pixel-less")
        if not series:
            raise Unreadable(TRUNCATED)
        return Image("stripped", series, frames=(_frame(values, order, 0, 0),))
    encoding = encoding_of(elements, pixels)
    image_type = values.get(tags.IMAGE_TYPE, b"").upper()
    refuse_mosaic(values, encoding)
    if unsigned(values, tags.TOTAL_COLUMNS, order) > encoding.columns:
        raise Unreadable("its frames are tiles of a whole-slide image. Convert it to a tiled TIFF or OME-Zarr")
    (count,) = _required(values, tags.NUMBER_OF_FRAMES, "NumberOfFrames") or (1,)
    if not 0 <= count <= FRAME_COUNT_LIMIT:
        raise Unreadable(f"it declares {count:,.0f} frames, and the limit is {FRAME_COUNT_LIMIT:,}. Export it again")
    spans = frame_spans(stream, size, pixels, encoding, int(count) or 1)
    if len(spans) == 1 and tags.SHARED_GROUPS not in values and tags.FRAME_GROUPS not in values:
        frames = [_frame(values, order, *spans[0])]
    else:
        frames = _frames(values, order, spans)
    concatenated = (unsigned(values, tags.CONCATENATION_NUMBER, order),)
    rank = (_numbers(values.get(tags.ACQUISITION_NUMBER)), concatenated, _numbers(values.get(tags.INSTANCE_NUMBER)))
    kind = "localizer" if b"LOCALIZER" in image_type else "image"
    identity, modality = _digest(values.get(tags.SOP_INSTANCE)), text(values, tags.MODALITY)[:16]
    return Image(kind, series, identity, modality, rank, encoding, tuple(frames), "", *_segments(values, order))


def _segments(values: Values, order: str) -> tuple[tuple[tuple[int, str], ...], int, int]:
    if tags.SEGMENTS not in values:
        return (), 0, 1
    characters = text(values, tags.CHARACTER_SET)
    declared = {
        unsigned(item, tags.DECLARED_SEGMENT, order): free_text(item, tags.SEGMENT_LABEL, characters)
        for item in values[tags.SEGMENTS]
    }
    if (kind := text(values, tags.SEGMENTATION_TYPE)) != "LABELMAP":
        full = (unsigned(values, tags.FULL_FRACTION, order) or 255) if kind == "FRACTIONAL" else 1
        return tuple(declared.items()), 0, full
    padding = unsigned(values, tags.PADDING_VALUE, order)  # it names the segment that is the background
    return tuple(declared.items()), padding if padding in declared else 0, 0


def _series(values: Values) -> str:
    """Where an anonymiser has removed the UID, the number still keeps two series apart."""
    return _digest(values.get(tags.SERIES_UID) or values.get(tags.SERIES_NUMBER))


def _is_image_class(uid: str) -> bool:
    from pydicom.uid import UID

    return not uid or "Image Storage" in UID(uid, validation_mode=0).name


def _frames(values: Values, order: str, spans: list[tuple[int, int]]) -> list[Frame]:
    common = values | _flattened(values.get(tags.SHARED_GROUPS, []))
    if b"RECON TOMO" in values.get(tags.IMAGE_TYPE, b""):  # nuclear medicine keeps its geometry with the detector
        common |= _flattened(values.get(tags.DETECTORS, []))
    own = [_flattened([item]) for item in values.get(tags.FRAME_GROUPS, [])] or [{}] * len(spans)
    own = own[:1] if len(spans) == 1 else own  # tools that keep the first frame leave the others' descriptions
    if len(own) != len(spans):
        raise Unreadable(f"it holds {len(spans):,} frames and describes {len(own):,}. Export it again")
    frames = [_frame(common | one, order, *span) for one, span in zip(own, spans, strict=True)]
    if len(frames) == 1 or tags.FRAME_GROUPS in values:
        return frames
    # One position for many frames is that of the first. The others follow along the normal, if the file says how.
    first = frames[0]
    offsets = _numbers(common.get(tags.FRAME_OFFSETS))
    if len(offsets) != len(frames):
        timed = text(values, tags.MODALITY) in ("US", "XA", "RF")
        step = () if timed else _numbers(common.get(tags.SPACING_BETWEEN_SLICES))
        offsets = tuple([step[0] * index for index in range(len(frames))]) if step and step[0] else ()
    if not (offsets and first.position and first.orientation):
        return [frame._replace(position=()) for frame in frames]
    along = list(zip(first.position, normal_of(first.orientation), strict=True))
    positions = [tuple([start + (offset - offsets[0]) * step for start, step in along]) for offset in offsets]
    return [frame._replace(position=position) for frame, position in zip(frames, positions, strict=True)]


def _flattened(items: list[Values]) -> Values:
    """The values of the first item, with those of the functional groups inside it."""
    flat: Values = {}
    for tag, value in items[0].items() if items else ():
        if tag in tags.FUNCTIONAL_GROUPS:
            flat |= _flattened(value)
        elif value:
            flat[tag] = value
    return flat


def _frame(values: Values, order: str, start: int, length: int) -> Frame:
    get = values.get
    orientation = _required(values, tags.ORIENTATION, "ImageOrientationPatient", 6)
    steps = _numbers(get(tags.SPACING_BETWEEN_SLICES))[:1] + _numbers(get(tags.SLICE_THICKNESS))[:1]
    (slope,) = _required(values, tags.DOSE_SCALING, "DoseGridScaling") or (
        _required(values, tags.SLOPE, "RescaleSlope") or (1.0,)
    )
    (intercept,) = _required(values, tags.INTERCEPT, "RescaleIntercept") or (0.0,)
    time = (unsigned(values, tags.TEMPORAL_INDEX, order),) if get(tags.TEMPORAL_INDEX) else ()
    echo = _floats(get(tags.EFFECTIVE_ECHO_TIME), order + "d")
    return Frame(
        start,
        length,
        _required(values, tags.POSITION, "ImagePositionPatient", 3),
        orientation if orientation and any(normal_of(orientation)) else (),
        _pixel_spacing(values, order),
        tuple(filter(None, steps)),
        slope or 1.0,  # writers put 0 for "none"
        intercept,
        unsigned(values, tags.SEGMENT_NUMBER, order),
        time or _numbers(get(tags.TEMPORAL_POSITION)),
        echo or _numbers(get(tags.ECHO_NUMBER)) + _numbers(get(tags.ECHO_TIME)),
        _digest(get(tags.FRAME_TYPE) or get(tags.IMAGE_TYPE), get(tags.B_VALUE), get(tags.GRADIENT)),
        Clocks(
            _numbers(get(tags.FRAME_REFERENCE_TIME)) or _floats(get(tags.TIME_OFFSET), order + "d"),
            _acquired(values),
            _floats(get(tags.CARDIAC_DELAY), order + "d") or _numbers(get(tags.TRIGGER_TIME)),
            _floats(get(tags.CARDIAC_PHASE), order + "f"),
            _floats(get(tags.RESPIRATORY_PHASE), order + "f"),
        ),
    )


def _pixel_spacing(values: Values, order: str) -> Numbers:
    """Between rows, then between columns, in millimetres."""
    for tag in _PIXEL_SPACINGS:
        if (spacing := _numbers(values.get(tag))) and min(spacing) > 0:
            return (spacing * 2)[:2]
    # An ultrasound picture has a scale for each region. Traces and spectra have other units.
    scales = {
        _floats(region.get(tags.REGION_DELTA_Y), order + "d") + _floats(region.get(tags.REGION_DELTA_X), order + "d")
        for region in values.get(tags.ULTRASOUND_REGIONS, ())
        if unsigned(region, tags.REGION_UNIT_X, order) == unsigned(region, tags.REGION_UNIT_Y, order) == _CENTIMETRES
    }
    scale = scales.pop() if len(scales) == 1 else ()
    return tuple([10 * abs(step) for step in scale]) if len(scale) == 2 and all(scale) else ()


def _acquired(values: Values) -> Numbers:
    get = values.get
    date, time = get(tags.ACQUISITION_DATE), get(tags.ACQUISITION_TIME)
    if moment := get(tags.FRAME_MOMENT) or (not time and get(tags.ACQUISITION_MOMENT)):
        date, time = moment[:8], moment[8:]
    if not (time and (parts := _TIME.match(time.lstrip()))):
        return ()
    hours, minutes, seconds = parts.groups(b"00")
    return (_numbers(date) or (0.0,))[0], float(hours + minutes + seconds)


def _floats(raw: bytes | None, code: str) -> Numbers:
    """One binary number; none if it is not finite."""
    numbers = struct.unpack(code, raw) if raw and len(raw) == struct.calcsize(code) else ()
    return numbers if math.isfinite(sum(numbers)) else ()


@functools.lru_cache(64)
def normal_of(orientation: Numbers) -> Numbers:
    a, b, c, d, e, f = orientation
    normal = (b * f - c * e, c * d - a * f, a * e - b * d)
    length = math.hypot(*normal) or 1.0
    return tuple([part / length for part in normal])


@functools.lru_cache(256)  # most values repeat in every slice
def _numbers(raw: bytes | None) -> Numbers:
    """The decimal strings of a value; none if any is not a finite number."""
    try:
        numbers = tuple(map(float, raw.strip(b"\0 \\").replace(b",", b".").split(b"\\"))) if raw else ()
    except ValueError:
        return ()
    return numbers if math.isfinite(sum(numbers)) else ()


def _required(values: Values, tag: int, name: str, count: int = 1) -> Numbers:
    """Numbers that may be absent, but that would give wrong voxels if a garbled value were taken for absent."""
    raw = values.get(tag)
    if not raw:
        return ()
    numbers = _numbers(raw)
    if len(numbers) != count and raw.strip(b"\0 \\"):
        raise Unreadable(f"its {name} is not {count} valid number{'s' * (count > 1)}. Export it again")
    return numbers


@functools.lru_cache(64)
def _digest(*raws: bytes | None) -> str:
    joined = b"|".join([raw.strip(b"\0 ") for raw in raws if raw])
    return hashlib.blake2b(joined, digest_size=8).hexdigest() if joined else ""
