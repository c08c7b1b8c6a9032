"""Puts the slices of a series in order along Z and C, and works out its geometry."""

import collections
import itertools
from typing import Any, NamedTuple, NoReturn

import numpy as np

from voxfeed.errors import ReadError
from voxfeed.formats.dicom.choosing import Choice, Slice
from voxfeed.formats.dicom.headers import normal_of

_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_STEP_TOLERANCE = 0.02
_ROUNDING = 0.0101  # mm: many scanners write positions with two decimals
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
ABSENT = -1  # in place of a file's number: a segmentation leaves its empty frames out


class Stack(NamedTuple):
    """All that a reader needs, as the index stores it."""

    depth: int
    spacing: list[float]
    affine: list[list[float]] | None
    modality: str
    encodings: list[Any]
    planes: list[list[float]]  # rows of file, encoding, start, length, slope and intercept; a column a plane, Z fastest
    left_out: dict[str, list[int]]


def arrange(choice: Choice) -> Stack:
    slices = choice.slices if choice.source.listed and not choice.slices[0].frame.position else _by_rank(choice.slices)
    first = slices[0].frame
    orientation = first.orientation or _AXIAL
    normal = np.array(normal_of(orientation))
    pixel_spacing = first.pixel_spacing or (1.0, 1.0)
    step = normal * (abs(first.thickness[0]) if any(first.thickness[:1]) else 1.0)
    places = _by_position(slices, normal, min(pixel_spacing)) if first.position else []
    affine = None
    if len(places) > 1 or (places and first.orientation):
        positions = np.array([place[0].frame.position for place in places])
        if len(places) > 1:
            step = (positions[-1] - positions[0]) / (len(places) - 1)
        if not choice.options.allow_uneven:
            _refuse_uneven(choice, places, positions, normal, min(pixel_spacing))
        affine = np.eye(4)
        across, down = np.reshape(orientation, (2, 3))
        affine[:3] = np.transpose([across * pixel_spacing[1], down * pixel_spacing[0], step, positions[0]])
        channels = _channels(choice, places)
    else:
        channels = _without_positions(choice, slices)
    encodings: dict[Any, int] = {}
    planes = [_plane(one, encodings) for channel in channels for one in channel]
    return Stack(
        len(channels[0]),
        [float(step @ normal), *pixel_spacing],
        None if affine is None else (_LPS_TO_RAS @ affine + 0.0).tolist(),
        slices[0].image.modality,
        list(encodings),
        [list(row) for row in zip(*planes, strict=True)],
        choice.left_out,
    )


def _plane(one: Slice | None, encodings: dict[Any, int]) -> tuple[float, ...]:
    if one is None:
        return ABSENT, 0, 0, 0, 1.0, 0.0
    encoding, frame = encodings.setdefault(one.image.encoding, len(encodings)), one.frame
    return one.number, encoding, frame.start, frame.length, frame.slope, frame.intercept


def _by_rank(slices: list[Slice]) -> list[Slice]:
    """In order of acquisition; ties keep the order of names and of frames."""
    return sorted(slices, key=lambda one: one.image.rank)


def _by_position(slices: list[Slice], normal: np.ndarray, pixel: float) -> list[list[Slice]]:
    heights = np.array([one.frame.position for one in slices]) @ normal
    order = np.argsort(heights, kind="stable")
    place_of = np.empty(len(slices), int)
    place_of[order] = np.cumsum(np.diff(heights[order], prepend=heights[order[0]]) > min(_ROUNDING, pixel / 50))
    places: list[list[Slice]] = [[] for _ in range(place_of.max() + 1)]
    for place, one in zip(place_of.tolist(), slices, strict=True):
        places[place].append(one)
    return places


def _refuse_uneven(
    choice: Choice, places: list[list[Slice]], positions: np.ndarray, normal: np.ndarray, pixel: float
) -> None:
    def refuse(cause: str) -> NoReturn:
        raise ReadError(
            f"{choice.source.name}: {cause}. Restore what is missing, or pass allow_uneven=True to stack the "
            "slices as they are, with the mean step as spacing."
        )

    def between(at: int) -> str:
        return f"between {_name(choice, places[at][0])} and {_name(choice, places[at + 1][0])}"

    if len(places) < 3:
        return
    steps = np.diff(positions @ normal)
    usual = float(np.sort(steps)[(len(steps) - 1) // 2])
    tolerance = max(_STEP_TOLERANCE * usual, min(_ROUNDING, usual / 4))
    if odd := np.flatnonzero(np.abs(steps - usual) > tolerance).tolist():
        multiples = steps[odd] / usual
        gaps = multiples.min() > 1.5 and np.abs(multiples - multiples.round()).max() < 0.1
        cause = "a slice is missing, so the spacing is uneven" if gaps else "uneven slice spacing"
        found = ", ".join([f"{steps[at]:.4g} mm {between(at)}" for at in odd[:3]])
        refuse(f"{cause}: the usual step is {usual:.4g} mm, but there is a gap of {found}")
    # The affine must put every slice where it is, also within its plane.
    errors = positions - np.linspace(positions[0], positions[-1], len(places))
    along = errors @ normal
    aside = np.linalg.norm(errors - np.outer(along, normal), axis=1)
    for distances, most in ((np.abs(along), usual / 2), (aside, max(pixel / 2, 2 * _ROUNDING))):
        if distances.max() > most:
            name = _name(choice, places[distances.argmax()][0])
            refuse(f"uneven slice positions: {name} lies {distances.max():.3g} mm off the grid of the others")


def _name(choice: Choice, one: Slice) -> str:
    frames = one.image.frames
    return choice.names([one.number]) + (f" (frame {frames.index(one.frame) + 1})" if len(frames) > 1 else "")


def _channels(choice: Choice, places: list[list[Slice]]) -> list[Any]:
    """Slices at one position go to C: by segment, then time, then echo, then order of acquisition."""
    if segments := sorted({one.frame.segment for place in places for one in place} - {0}):
        found = [{one.frame.segment: one for one in place} for place in places]
        if list(map(len, found)) == list(map(len, places)):
            return [[at_place.get(segment) for at_place in found] for segment in segments]
    counts = collections.Counter(map(len, places))
    if list(counts) == [1]:
        return [[place[0] for place in places]]
    if len(counts) > 1:
        usual = counts.most_common(1)[0][0]
        odd = next(place for place in places if len(place) != usual)
        raise _incomplete(choice, f"most positions have {usual} images, and one has {len(odd)}", odd)
    places = [sorted(place, key=lambda one: (one.frame.time, one.frame.echo)) for place in places]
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
        limit = max(min(a.frame.pixel_spacing or (1.0,)) / 2, 2 * _ROUNDING)
        if max([abs(p - q) for p, q in zip(a.frame.position, b.frame.position, strict=True)]) > limit:
            cause = "lie side by side in one plane"
        elif a.number != b.number and a.image.rank[-1] and _identifying(a) == _identifying(b):
            cause = "differ, but have the same position and InstanceNumber"
        else:
            continue
        raise ReadError(
            f"{choice.source.name}: {_name(choice, a)} and {_name(choice, b)} {cause}, so they are not of one volume. "
            "Open a list of the files that you want."
        )


def _identifying(one: Slice) -> tuple:
    return one.image.rank, one.frame.segment, one.frame.time, one.frame.echo, one.frame.contrast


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
            f"{_name(choice, numbers[before])} to {after:g} in {_name(choice, numbers[after])}. Restore it, or pass "
            "allow_uneven=True to stack the slices as they are."
        )
    groups = collections.defaultdict(list)
    for one in slices:
        groups[one.frame.segment, one.frame.time, one.frame.echo].append(one)
    sizes = set(map(len, groups.values()))
    return [groups[key] for key in sorted(groups)] if len(sizes) == 1 and sizes != {1} else [slices]
