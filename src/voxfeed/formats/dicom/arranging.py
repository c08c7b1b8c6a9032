"""Puts the slices of a series in order along Z and C, and works out its geometry."""

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.affines import UNEVEN
from voxfeed.formats.dicom.choosing import Choice, Slice
from voxfeed.formats.dicom.headers import Frame, normal_of
from voxfeed.formats.dicom.positions import ROUNDING, Place, places_of, positions_of, unevenness
from voxfeed.formats.dicom.timing import in_order_of_time
from voxfeed.formats.length_units import unit_meta

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
ABSENT = -1  # in place of a file's number: a segmentation leaves its empty frames out
_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_MOST_PLANES = 2**23


class Segmentation(NamedTuple):
    segments: list[tuple[int, str]]  # the number and label of each, in the order of the channels
    background: int  # as in Image
    full: int
    declares_step: bool  # or else the step along Z is a guess from the frames that are there


class Stack(NamedTuple):
    """All that a reader needs, as the index stores it."""

    depth: int
    planar: bool
    spacing: list[float]
    affine: list[list[float]] | None
    doubt: str | None
    meta: dict[str, Any]
    encodings: list[Any]
    # Rows of file, encoding, start, length, frame number, slope and intercept; a column a plane, Z fastest.
    planes: list[list[float]]
    segmentation: Any  # a Segmentation, or None
    left_out: dict[str, list[int]]


def arrange(choice: Choice) -> Stack:
    slices = choice.slices if choice.source.listed and not choice.slices[0].frame.position else _by_rank(choice.slices)
    image, first = slices[0].image, slices[0].frame
    orientation = first.orientation or _AXIAL
    normal = np.array(normal_of(orientation))
    pixel_spacing = first.pixel_spacing or (1.0, 1.0)
    step = normal * (abs(first.thickness[0]) if first.thickness else 1.0)
    places = places_of(slices, normal, min(pixel_spacing)) if first.position else []
    segments = _segments(slices)
    affine = doubt = uneven = None
    if len(places) > 1 or (places and first.orientation):
        start, end = positions_of([places[0], places[-1]])
        if len(places) > 1:
            step = (end - start) / places[-1].z
        if (uneven := unevenness(choice, places, normal, min(pixel_spacing))) and not choice.options.allow_uneven:
            raise ReadError(
                f"{choice.source.name}: {uneven}. Restore what is missing, or pass allow_uneven=True to stack the "
                "slices as they are, with the mean step as spacing."
            )
        affine = affine_of(first, step, start)
        doubt = UNEVEN if uneven else _doubt(first)
        channels = _by_segment(choice, places, segments)
        segments = segments if channels else {}
        channels = channels or [_spread(places, line) for line in _channels(choice, [p.slices for p in places])]
    else:
        channels = _unplaced_segments(choice, slices, segments) if segments else _without_positions(choice, slices)
    encodings: dict[Any, int] = {}
    planes = [_plane(one, encodings) for channel in channels for one in channel]
    depth = len(channels[0])
    # A segmentation that has a position lies in a volume, even if only one slice has anything on it.
    planar = affine is None and depth == 1 if image.is_segmentation else len(planes) == 1
    meta: dict[str, Any] = {"modality": image.modality, **unit_meta("mm" if first.pixel_spacing else None)}
    if uneven:
        meta["slice_positions"] = _spread(places, (positions_of(places) * LPS_TO_RAS.diagonal()[:3] + 0.0).tolist())
    if any(segments.values()):
        meta["channel_names"] = list(segments.values())
    segmentation = None
    if image.is_segmentation:
        declares_step = depth > 1 and any(abs(abs(given) / (step @ normal) - 1) < 0.1 for given in first.thickness)
        named = list(segments.items() if image.full else image.segments)
        segmentation = Segmentation(named, image.background, image.full, declares_step)
    if len(channels) > 1:
        meta["sizes"] = {"C": len(channels)} if segments else _sizes([next(filter(None, line)) for line in channels])
    return Stack(
        depth,
        planar and choice.source.file is not None,
        [float(step @ normal), *pixel_spacing],
        None if affine is None else affine.tolist(),
        doubt,
        meta | _file_order(channels[0]),
        list(encodings),
        [list(row) for row in zip(*planes, strict=True)],
        segmentation,
        choice.left_out,
    )


def affine_of(frame: Frame, step: np.ndarray, start: np.ndarray) -> np.ndarray:
    directions = np.reshape(frame.orientation or _AXIAL, (2, 3))
    across, down = directions / np.linalg.norm(directions, axis=1, keepdims=True)  # they are rounded
    between_rows, between_columns = frame.pixel_spacing or (1.0, 1.0)
    affine = np.eye(4)
    affine[:3] = np.transpose([across * between_columns, down * between_rows, step, start])
    return LPS_TO_RAS @ affine + 0.0


def _doubt(frame: Frame) -> str | None:
    if not frame.orientation:
        return "its slices have no ImageOrientationPatient, so they were taken to be axial"
    if not frame.pixel_spacing:
        return "its slices have no PixelSpacing, so that was taken to be 1"
    if abs(np.dot(frame.orientation[:3], frame.orientation[3:])) > 0.02:
        return "the two directions of its ImageOrientationPatient are not at right angles"
    return None


def _file_order(channel: list[Any]) -> dict[str, str]:
    """How Z runs against the files' names, or their list. Masks named like the slices are stacked in that order."""
    numbers = [one.number for one in channel if one]
    if len(set(numbers)) < max(2, len(channel)):
        return {}
    ascending = sorted(numbers)
    return {"file_order": "same" if numbers == ascending else "opposite" if numbers == ascending[::-1] else "mixed"}


def _sizes(firsts: list[Slice]) -> dict[str, int]:
    """What C is made of, from a slice of each channel. Images that are of one echo and type are taken for time."""
    kinds = [(one.frame.echo, one.frame.contrast, one.frame.segment) for one in firsts]
    distinct = list(dict.fromkeys(kinds))
    times = len(kinds) // len(distinct)
    if len(distinct) == 1:
        return {"T": times}
    if times > 1 and kinds == distinct * times:
        return {"T": times, "C": len(distinct)}
    if times > 1 and kinds == [kind for kind in distinct for _ in range(times)]:
        return {"C": len(distinct), "T": times}
    return {"C": len(kinds)}


def _plane(one: Slice | None, encodings: dict[Any, int]) -> tuple[float, ...]:
    if one is None:
        return ABSENT, 0, 0, 0, 0, 1.0, 0.0
    encoding, frame = encodings.setdefault(one.image.encoding, len(encodings)), one.frame
    return one.number, encoding, frame.start, frame.length, one.frame_number, frame.slope, frame.intercept


def _by_rank(slices: list[Slice]) -> list[Slice]:
    """In order of acquisition; ties keep the order of names and of frames."""
    return sorted(slices, key=lambda one: one.image.rank)


def _segments(slices: list[Slice]) -> dict[int, str]:
    """The label of each segment, by number. One without any frame keeps its channel, or later ones would move."""
    if not (used := {one.frame.segment for one in slices} - {0}):
        return {}
    images = {one.number: one.image for one in slices}.values()
    labels = dict.fromkeys(used, "") | {number: label for image in images for number, label in image.segments if number}
    return dict(sorted(labels.items()))


def _by_segment(choice: Choice, places: list[Place], segments: dict[int, str]) -> list[list[Any]]:
    """A channel a segment; none if a segment has several frames at one position."""
    found = [{one.frame.segment: one for one in place.slices} for place in places]
    if list(map(len, found)) != [len(place.slices) for place in places]:
        return []
    if len(segments) * (depth := places[-1].z + 1) > _MOST_PLANES:
        raise ReadError(
            f"{choice.source.name}: declares {len(segments):,} segments over {depth:,} slices, and the limit is "
            f"{_MOST_PLANES:,} planes. Check that it is not damaged."
        )
    return [_spread(places, [at_place.get(segment) for at_place in found]) for segment in segments]


def _spread(places: list[Place], slices: list[Any]) -> list[Any]:
    """One slice for each place becomes one for each Z, with None where there is no place."""
    spread = [None] * (places[-1].z + 1)
    for place, one in zip(places, slices, strict=True):
        spread[place.z] = one
    return spread


def _unplaced_segments(choice: Choice, slices: list[Slice], segments: dict[int, str]) -> list[list[Any]]:
    channels: list[list[Any]] = [[one for one in slices if one.frame.segment == segment] for segment in segments]
    if len(depths := set(map(len, channels)) - {0}) > 1:
        raise ReadError(
            f"{choice.source.name}: its segments have different numbers of frames and no positions, so nothing says "
            "which frames belong together. Export it again with its empty frames."
        )
    return [channel or [None] * max(depths) for channel in channels]


def _channels(choice: Choice, places: list[list[Slice]]) -> list[Any]:
    """Slices at one position go to C: by time point, then echo, then time or order of acquisition."""
    counts = collections.Counter(map(len, places))
    if list(counts) == [1]:
        return [[place[0] for place in places]]
    if len(counts) > 1:
        usual = counts.most_common(1)[0][0]
        odd = next(place for place in places if len(place) != usual)
        raise _incomplete(choice, f"most positions have {usual} images, and one has {len(odd)}", odd)
    places = in_order_of_time([sorted(place, key=lambda one: (one.frame.time, one.frame.echo)) for place in places])
    for place in places:
        _refuse_ambiguous(choice, place)
    # Only what varies at one position labels a channel. Each position must have the first one's labels.
    varying = [
        f for f in ("time", "echo", "contrast") if any(len({getattr(s.frame, f) for s in p}) > 1 for p in places)
    ]

    def label(one: Slice) -> tuple:
        return tuple([getattr(one.frame, field) for field in varying])

    labels = list(map(label, places[0]))
    for at, place in enumerate(places):
        waiting = collections.defaultdict(list)
        for one in reversed(place):
            waiting[label(one)].append(one)
        places[at] = [waiting[wanted].pop() for wanted in labels if waiting[wanted]]
        if len(places[at]) != len(place):
            raise _incomplete(choice, "its positions do not all have the same echoes, times or image types", place)
    return list(zip(*places, strict=True))


def _refuse_ambiguous(choice: Choice, place: list[Slice]) -> None:
    for a, b in itertools.pairwise(place):
        limit = max(min(a.frame.pixel_spacing or (1.0,)) / 2, 2 * ROUNDING)
        if max([abs(p - q) for p, q in zip(a.frame.position, b.frame.position, strict=True)]) > limit:
            cause = "lie side by side in one plane"
        elif a.number != b.number and a.image.rank[-1] and _identifying(a) == _identifying(b):
            cause = "differ, but have the same position and InstanceNumber"
        else:
            continue
        raise ReadError(
            f"{choice.source.name}: {choice.name_of(a)} and {choice.name_of(b)} {cause}, so they are not of one "
            "volume. Open a list of the files that you want."
        )


def _identifying(one: Slice) -> tuple:
    return one.image.rank, one.frame.segment, one.frame.time, one.frame.echo, one.frame.contrast, one.frame.clocks


def _incomplete(choice: Choice, cause: str, place: list[Slice]) -> ReadError:
    return ReadError(
        f"{choice.source.name}: {cause} ({choice.names([one.number for one in place])}), so a slice is missing or "
        "extra. Restore or remove it, or open a list of the files of one echo or time point."
    )


def _without_positions(choice: Choice, slices: list[Slice]) -> list[list[Slice]]:
    if not choice.source.listed:
        slices = sorted(slices, key=lambda one: (one.image.rank[-1], one.number))
    numbers = {one.image.rank[-1][0]: one for one in slices if one.image.rank[-1]}
    gaps = [(a, b) for a, b in itertools.pairwise(sorted(numbers)) if b - a != 1]
    if gaps and 2 * len(gaps) < len(numbers) - 1 and not (choice.options.allow_uneven or choice.source.listed):
        before, after = gaps[0]
        raise ReadError(
            f"{choice.source.name}: a slice is missing: InstanceNumber goes from {before:g} in "
            f"{choice.name_of(numbers[before])} to {after:g} in {choice.name_of(numbers[after])}. Restore it, or pass "
            "allow_uneven=True to stack the slices as they are."
        )
    groups = collections.defaultdict(list)
    for one in slices:
        groups[one.frame.time, one.frame.echo].append(one)
    sizes = set(map(len, groups.values()))
    return [groups[key] for key in sorted(groups)] if len(sizes) == 1 and sizes != {1} else [slices]
