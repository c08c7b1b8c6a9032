"""Which files of a source make the volume, and which are left out."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from voxfeed.errors import ReadError
from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.elements import free_text, read_elements, text
from voxfeed.formats.dicom.finding import DICOM_SUFFIXES, name_pattern
from voxfeed.formats.dicom.headers import Frame, Image, normal_of
from voxfeed.formats.reader import Options, Source
from voxfeed.io.files import File
from voxfeed.io.listing import some_names

LEFT_OUT = {
    "localizer": "left out localizer (scout) images",
    "duplicate": "left out exact duplicates of other files",
    "stripped": "left out files that describe an image and hold no pixels",
    "pixel-less": "left out listed files that hold no image",
}
_PLANES = ("sagittal", "coronal", "axial")
_MOST_LISTED = 20
_ANY_SERIES = "*"


class Slice(NamedTuple):
    number: int  # of its file
    image: Image
    frame: Frame
    frame_number: int


class Choice:
    """The slices of one series, all of one size and orientation."""

    def __init__(self, source: Source, options: Options, files: Sequence[File], images: Sequence[Image]) -> None:
        if str(options.series).partition("#")[0] == _ANY_SERIES:
            images = [image._replace(series=_ANY_SERIES) if image.series else image for image in images]
        self.source, self.options, self.files, self._images = source, options, files, images
        self.left_out: dict[str, list[int]] = {}
        self._refuse_damaged()
        series: dict[str, list[int]] = {}
        for number in self._of_kind("image", "localizer"):
            series.setdefault(images[number].series, []).append(number)
        if not series:
            raise ReadError(
                f"{source.name}: this DICOM data has no pixels ({self.names(range(len(files)))}). It is a report, "
                "a structure set, a directory or the like, or it is truncated. Open the images instead, or give "
                "a structure set like=, with its image."
            )
        numbers, part = self._one_series(series)
        for number in numbers:
            self._refuse_problem(number)
        numbers = self._without_duplicates(numbers)
        slices = [Slice(n, images[n], frame, at) for n in numbers for at, frame in enumerate(images[n].frames)]
        self.slices = self._one_part(slices, part)
        self._note_pixel_less()

    def names(self, numbers: Iterable[int]) -> str:
        return some_names([self.files[number].path for number in dict.fromkeys(numbers)], 3)

    def name_of(self, one: Slice) -> str:
        return self.names([one.number]) + (f" (frame {one.frame_number + 1})" if len(one.image.frames) > 1 else "")

    def _of_kind(self, *kinds: str) -> list[int]:
        return [number for number, image in enumerate(self._images) if image.kind in kinds]

    def _refuse_problem(self, number: int) -> None:
        if problem := self._images[number].problem:
            raise ReadError(f"{self.files[number].path}: {problem}.")

    def _refuse_damaged(self) -> None:
        """A file that may be a slice of any series must be readable, or an end slice would vanish unnoticed."""
        for number, image in enumerate(self._images):
            if not image.series:
                self._refuse_problem(number)
        for path in [self.files[number].path for number in self._of_kind("foreign")]:
            if self.source.listed or self._is_named_like_slice(path) or path.lower().endswith(DICOM_SUFFIXES):
                raise ReadError(
                    f"{path}: stands among DICOM slices and is not DICOM, so it is truncated, damaged or out of "
                    "place. Copy it again, or remove it."
                )

    @functools.cached_property
    def _slice_names(self) -> set[tuple[str, str]]:
        paths = [self.files[number].path for number in self._of_kind("image")]
        return {(os.path.dirname(path), name_pattern(path)) for path in paths}

    def _is_named_like_slice(self, path: str) -> bool:
        return (os.path.dirname(path), name_pattern(path)) in self._slice_names

    def _one_series(self, series: dict[str, list[int]]) -> tuple[list[int], str]:
        """The files of the series that `series=` names, and what follows its "#"."""
        chosen, part = series, ""
        if self.options.series is not None:
            wanted = str(self.options.series).strip()
            labels = {key: self._label(numbers[0]) for key, numbers in series.items()}
            if "#" in wanted and not any(label.answers_to(wanted) for label in labels.values()):
                wanted, _, part = wanted.rpartition("#")
            chosen = {key: series[key] for key, label in labels.items() if not wanted or label.answers_to(wanted)}
            if not chosen:
                raise self._several(f"has no series {self.options.series!r}", series)
        numbers = sorted([number for numbers in chosen.values() for number in numbers])
        proper = [number for number in numbers if self._images[number].kind == "image"] or numbers
        keys = dict.fromkeys([self._images[number].series for number in proper])
        if len(keys) > 1:
            fitting = "" if self.options.series is None else f" that fit series={self.options.series!r}"
            raise self._several(f"holds {len(keys)} DICOM series{fitting}, not one", {k: series[k] for k in keys})
        if len(proper) < len(numbers):
            self.left_out["localizer"] = sorted(set(numbers) - set(proper))
        return proper, part

    def _several(self, cause: str, series: dict[str, list[int]]) -> ReadError:
        lines = []
        for numbers in list(series.values())[:_MOST_LISTED]:
            label, first = self._label(numbers[0]), self.files[numbers[0]].path
            where = os.path.relpath(first, self.source.folder) if self.source.folder else os.path.basename(first)
            lines.append(
                f"\n  series={label.uid or label.number!r}: number {label.number!r}, {label.description!r}, modality "
                f"{label.modality!r}, {len(numbers)} files from {where!r}"
            )
        more = f"\n  and {len(series) - _MOST_LISTED:,} more" if len(series) > _MOST_LISTED else ""
        advice = "Pick one with series=, by UID, number or description:"
        if len(series) > 1 and all(len(numbers) == 1 for numbers in series.values()):
            cause += f". If its files are the slices of one volume, series={_ANY_SERIES!r} joins them"
        return ReadError(f"{self.source.name}: {cause}. {advice}{''.join(lines)}{more}")

    def _label(self, number: int) -> "_Label":
        """Read again when needed, since a UID or a description may identify a patient and is not in the index."""
        file = self.files[number]
        with file.open(buffering=0) as stream:
            elements = read_elements(file, stream)
        values = elements.values if elements else {}
        description = free_text(values, tags.SERIES_DESCRIPTION, text(values, tags.CHARACTER_SET))
        uid, series_number, modality = (text(values, t) for t in (tags.SERIES_UID, tags.SERIES_NUMBER, tags.MODALITY))
        return _Label(uid, series_number, description, modality)

    def _without_duplicates(self, numbers: list[int]) -> list[int]:
        kept: list[int] = []
        alike: dict[tuple, list[int]] = {}
        for number in numbers:
            image = self._images[number]
            placed = image.frames[0].position and image.rank[-1]  # then a copy under a new UID is known too
            key = (placed or image.identity, image.rank, image.encoding, tuple([frame[1:] for frame in image.frames]))
            twins = alike.setdefault(key, [])
            # Only the last few are compared: files that nothing tells apart would take quadratic time.
            if (placed or image.identity) and any(self._same_pixels(number, twin) for twin in twins[-4:]):
                self.left_out.setdefault("duplicate", []).append(number)
            else:
                twins.append(number)
                kept.append(number)
        return kept

    def _same_pixels(self, one: int, other: int) -> bool:
        pairs = zip(self._images[one].frames, self._images[other].frames, strict=True)
        return all(self._stored(one, a) == self._stored(other, b) for a, b in pairs)

    def _stored(self, number: int, frame: Frame) -> bytes:
        file, codec = self.files[number], self._images[number].encoding.codec
        if codec == "deflate":
            return file.read(0, file.size)
        return file.read(frame.start // 8, -(-frame.length // 8)) if codec == "raw" else file.read(*frame[:2])

    def _one_part(self, slices: list[Slice], wanted: str) -> list[Slice]:
        parts: list[tuple[_Grid, list[Slice]]] = []
        members: dict[Any, list[Slice]] = {}
        for one in slices:
            encoding, frame = one.image.encoding, one.frame
            grid = (encoding[1:4], frame.orientation, frame.pixel_spacing, bool(frame.position))
            if grid not in members:
                known = _Grid(*grid)
                members[grid] = next((part for other, part in parts[:256] if other.is_close_to(known)), [])
                if not members[grid]:
                    parts.append((known, members[grid]))
            members[grid].append(one)
        fitting = [part for at, (grid, part) in enumerate(parts, 1) if wanted.lower() in ("", str(at), grid.plane)]
        if len(fitting) == 1:
            return fitting[0]
        causes = ("sizes", "orientations", "pixel spacings")
        differing = [cause for at, cause in enumerate(causes) if len({grid[at] for grid, _ in parts}) > 1]
        cause = f"its slices have different {' and '.join(differing)}" if differing else "some slices have no position"
        prefix = "" if self.options.series is None else str(self.options.series).removesuffix(f"#{wanted}")
        lines = [
            f"\n  series={f'{prefix}#{at}'!r}: {len(part)} {grid}, in {self.names([one.number for one in part])}"
            for at, (grid, part) in enumerate(parts[:_MOST_LISTED], 1)
        ]
        raise ReadError(
            f"{self.source.name}: {cause if fitting else f'the series has no part {wanted!r}'}. "
            f"Pick one part of the series with series=:{''.join(lines)}"
        )

    def _note_pixel_less(self) -> None:
        series, positions = self.slices[0].image.series, {one.frame.position for one in self.slices}
        for number in self._of_kind("stripped"):
            image = self._images[number]
            if image.series == series:
                position, path = image.frames[0].position, self.files[number].path
                needed = position not in positions if position else self._is_named_like_slice(path)
                if needed and not self.options.allow_uneven:
                    raise ReadError(
                        f"{path}: is a slice of the series and ends before its pixels, so it is "
                        "truncated. Copy it again, or pass allow_uneven=True to leave it out."
                    )
                self.left_out.setdefault("stripped", []).append(number)
        if self.source.listed and (numbers := self._of_kind("pixel-less")):
            self.left_out["pixel-less"] = numbers


class _Label(NamedTuple):
    uid: str
    number: str
    description: str
    modality: str

    def answers_to(self, wanted: str) -> bool:
        same_number = wanted.isdecimal() and self.number.isdecimal() and int(wanted) == int(self.number)
        return same_number or wanted in (self.uid, _ANY_SERIES) or wanted.casefold() == self.description.casefold()


class _Grid(NamedTuple):
    size: tuple[int, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    positioned: bool

    @property
    def plane(self) -> str:
        normal = [abs(part) for part in normal_of(self.orientation)] if self.orientation else []
        return _PLANES[normal.index(max(normal))] if normal else "unoriented"

    def is_close_to(self, other: "_Grid") -> bool:
        """Scanners round each slice's numbers separately."""
        mine, theirs = self.orientation + self.pixel_spacing, other.orientation + other.pixel_spacing
        same = (self.size, self.positioned, len(mine)) == (other.size, other.positioned, len(theirs))
        scales = (1.0,) * len(self.orientation) + self.pixel_spacing
        return same and all(abs(a - b) <= 1e-3 * scale for a, b, scale in zip(mine, theirs, scales, strict=True))

    def __str__(self) -> str:
        return f"{self.plane} slices of {self.size[0]} x {self.size[1]}{'' if self.positioned else ' without position'}"
