"""Named segments of a SEG, or structures of an RTSTRUCT, as channels on an image's grid."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, UsageError
from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.elements import read_elements, text
from voxfeed.formats.dicom.finding import find_files
from voxfeed.formats.dicom.placing import Part, PlacedReader
from voxfeed.formats.dicom.reader import DicomReader, naming_problems
from voxfeed.formats.dicom.structures import StructureSet
from voxfeed.formats.like import Like
from voxfeed.formats.reader import Options, Reader, Source
from voxfeed.io.files import File
from voxfeed.io.listing import some_names
from voxfeed.util.warning import warn_once

Named = Sequence[tuple[int, str]]
_SIDES = re.compile(r"\b(?:l|r|lt|rt|left|right)\b|\d+")


def open_segments(source: Source, options: Options) -> Reader | None:
    """None unless `like=` or `key=` is given, and the source holds a SEG or an RTSTRUCT."""
    if options.like is None and options.key is None:
        return None
    found: dict[str, list[File]] = {"SEG": [], "RTSTRUCT": []}
    for file in find_files(source):
        found.get(_modality(file), []).append(file)
    segmentations, sets = found.values()
    if sets and len(sets + segmentations) > 1:
        names = some_names([file.path for file in sets + segmentations])
        raise ReadError(f"{source.name}: holds several sets of structures or segments: {names}. Open one of them.")
    if sets:
        with naming_problems(sets[0]):
            return _structures(sets[0], options)
    if segmentations:
        lenient = dataclasses.replace(options, allow_uneven=True) if options.like else options  # its slices have a say
        return _segments(DicomReader.of(source, lenient, tuple(segmentations)), options)
    return None


def holds_segments(source: Source) -> bool:
    return any(_modality(file) in ("SEG", "RTSTRUCT") for file in find_files(source))


def _modality(file: File) -> str:
    with naming_problems(file), file.open(buffering=0) as stream:
        elements = read_elements(file, stream)
    return text(elements.values, tags.MODALITY) if elements else ""


def _structures(file: File, options: Options) -> Reader:
    if (like := options.like) is None:
        raise UsageError(f"{file.path}: is an RTSTRUCT, which has outlines and no grid. Add like=, with its image.")
    if options.series is not None or options.tags:
        raise UsageError(f"{file.path}: series= and tags= have no meaning for an RTSTRUCT. Give them for its image.")
    _require_placed(file.path, like)
    structures = StructureSet(file)
    chosen, meta = _choose(file.path, structures.rois, options.key)
    reader, points = structures.on_grid(like, chosen, {"format": "dicom", "modality": "RTSTRUCT"} | meta)
    _warn_if_apart(file.path, like, points)
    return reader


def _segments(planes: DicomReader, options: Options) -> Reader:
    name, header, segmentation = planes.name, planes.header, planes.segmentation
    segments = [(number, label) for number, label in segmentation.segments] if segmentation else []
    if not (segmentation and segments and header.shape[0] == (len(segments) if segmentation.full else 1)):
        raise ReadError(f"{name}: does not give each segment one frame a slice, so open it without like= and key=.")
    if options.key is None and not segmentation.full:
        segments = [segment for segment in segments if segment[0] != segmentation.background]
    chosen, meta = _choose(name, segments, options.key)
    numbers = [number for number, _ in segments]
    parts = [[Part(numbers.index(n)) if segmentation.full else Part(0, n) for n in own] for own in chosen]
    like, to_planes, plane_at = options.like or Like.of(name, header), np.eye(4), None
    if options.like and (header.affine is None or like.affine is None) and header.shape[1:] == (1, *like.size[1:]):
        if like.size[0] > 1:
            raise ReadError(f"{name}: has one frame, and nothing says on which slice of {like.name} it lies.")
    elif options.like:
        _require_placed(name, like)
        if header.affine is None:
            raise ReadError(f"{name}: its frames have no positions, so they cannot be placed. Open it without like=.")
        corners = itertools.product(*[(0, n - 1) for n in header.shape[:0:-1]], [1])
        _warn_if_apart(name, like, (np.array(list(corners)) @ header.affine.T)[:, :3])
        affine, plane_at = _frames_on_slices(planes, header.affine, segmentation.declares_step, like)
        to_planes = np.linalg.inv(affine) @ like.matrix
    kept = {key: value for key, value in header.meta.items() if key not in ("file_order", "slice_positions", "sizes")}
    return PlacedReader(planes, parts, like, to_planes, kept | meta, plane_at, segmentation.full or 1)


def _frames_on_slices(
    planes: DicomReader, affine: np.ndarray, declares_step: bool, like: Like
) -> tuple[np.ndarray, dict[int, int] | None]:
    """An affine for the frames and, if it has the Z of the image's slices, the frame on each of those.

    Their own step holds if the file declares it, or if three in a row suggest it and the slices are not known to be
    those that they were drawn on. Otherwise the frames between, or around a single one, may have been left out.
    """
    stored, own = planes.stored_slices(), planes.header.meta.get("slice_positions")
    is_even = not (own or like.positions)
    if is_even and (declares_step or (not like.series and any({z + 1, z + 2} <= stored for z in stored))):
        return affine, None
    numbers = np.array(sorted(stored))
    starts = np.array([own[z] for z in numbers]) if own else affine[:3, 3] + np.outer(numbers, affine[:3, 2])
    slices, moves = like.slices_at(starts)
    grid, found = np.array(like.series) if like.series else like.matrix, ~np.isnan(slices)
    origins = (starts + moves - np.outer(slices, grid[:3, 2]))[found]
    is_parallel = np.abs((np.linalg.inv(grid) @ affine)[2, :2]).max() < 1e-3
    # An uneven series may lack a few slices.
    are_on_slices = is_parallel and found.mean() >= (0.5 if like.positions else 1)
    if are_on_slices and np.ptp(origins, axis=0).max() < min(planes.header.spacing[1:]) / 2:
        on_slices = affine.copy()
        on_slices[:3, 2], on_slices[:3, 3] = grid[:3, 2], origins[0]
        return on_slices, dict(zip(slices[found].astype(int).tolist(), numbers[found].tolist(), strict=True))
    if not is_even:
        raise ReadError(
            f"{planes.name}: its frames do not lie on the slices of {like.name}, and one of the two is unevenly "
            "spaced. Give like= the series that it was drawn on."
        )
    return affine, None


def _require_placed(name: str, like: Like) -> None:
    if like.affine is None:
        raise UsageError(f"{name}: cannot be placed on {like.name}, which has no affine. Give like= the DICOM series.")
    if like.doubt:
        warn_once(
            "like= in doubt",
            f"{name}: is placed by the affine of {like.name}, but {like.doubt}. Give like= the DICOM series, or give "
            "the image its affine=.",
        )


def _warn_if_apart(name: str, like: Like, points: np.ndarray) -> None:
    """UIDs cannot tell whose image it is, since converters and anonymisers make up new ones."""
    if like.extent and len(points):
        low, high = np.array(like.extent)
        if (points.min(axis=0) > high).any() or (points.max(axis=0) < low).any():
            warn_once(
                "labels beside their image",
                f"{name}: lies wholly outside {like.name}, so every channel is empty. Give like= the image that it "
                "was drawn on.",
            )


def _choose(name: str, named: Named, key: Any) -> tuple[list[list[int]], dict[str, Any]]:
    """The numbers that go into each channel, and the meta that names the channels."""
    if key is None:
        if not named:
            raise ReadError(f"{name}: holds no structure. Name the channels with key=, and they will be empty.")
        return [[number] for number, _ in named], {"channel_names": [label for _, label in named], "absent": []}
    keys, labels = key if isinstance(key, tuple) else (key,), dict(named)
    chosen = [
        [number for number, label in named if one in (number, label)]
        or [number for number, label in named if isinstance(one, str) and _words(one) == _words(label)]
        for one in keys
    ]
    absent = [one for one, numbers in zip(keys, chosen, strict=True) if not numbers]
    others = [label for number, label in named if not any(number in numbers for numbers in chosen)]
    for one, label in itertools.product(absent, others):
        if isinstance(one, str) and _may_mean(_words(one), _words(label)):
            warn_once(
                f"a name like {one}",
                f"{name}: has {label!r} and no {one!r}, so that channel is empty. If they are the same, put {label!r} "
                "in key=.",
            )
    names = [one if isinstance(one, str) else labels.get(one, str(one)) for one in keys]
    return chosen, {"channel_names": names, "absent": absent}


def _words(label: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|\d+|[+<>]", label.casefold()))


def _may_mean(asked: str, found: str) -> bool:
    """A slip, or a side or number that only one of them has. Left is no slip for right, nor 1 for 2."""
    if _SIDES.search(asked) and _SIDES.search(found) and _SIDES.findall(asked) != _SIDES.findall(found):
        return False
    asked, found = (_SIDES.sub("", words).replace(" ", "") for words in (asked, found))
    if len(asked) == len(found) <= 4:  # short names, such as GTVp and GTVn, differ by one letter on purpose
        return asked == found
    return difflib.SequenceMatcher(None, asked, found).ratio() >= 0.8
