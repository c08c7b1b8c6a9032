"""An RTSTRUCT's contours, filled on an image's grid."""

import itertools
from collections.abc import Sequence

import numpy as np

from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.arranging import LPS_TO_RAS
from voxfeed.formats.dicom.elements import TRUNCATED, Unreadable, Values, free_text, read_elements, text
from voxfeed.formats.dicom.placing import Part, PlacedReader
from voxfeed.formats.like import ON_A_SLICE, Like
from voxfeed.formats.polygons import Polygons
from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Window

_FARTHEST = 1e6  # mm
_SAME_PLANE = 0.05  # mm
_ON_A_CENTRE = 0.02  # of a pixel
_LONGEST_TRACE = 2**22  # pixels


class StructureSet:
    """The number and name of each ROI, in the file's order, and its closed contours."""

    def __init__(self, file: File) -> None:
        with file.open(buffering=0) as stream:
            elements = read_elements(file, stream, to_the_end=True)
        values = elements.values if elements else {}
        if tags.ROIS not in values or tags.ROI_CONTOURS not in values:
            raise Unreadable(f"it lacks its structures or their contours, so {TRUNCATED}")
        self._file, characters = file, text(values, tags.CHARACTER_SET)
        self.rois = [
            (int(text(roi, tags.ROI_NUMBER)), free_text(roi, tags.ROI_NAME, characters)) for roi in values[tags.ROIS]
        ]
        self._contours: dict[int, list[Values]] = {}
        for roi in values[tags.ROI_CONTOURS]:
            closed = [one for one in roi.get(tags.CONTOURS, ()) if text(one, tags.CONTOUR_TYPE).startswith("CLOSED")]
            self._contours.setdefault(int(text(roi, tags.CONTOURED_ROI)), []).extend(closed)

    def outlines(self, number: int) -> list[np.ndarray]:
        """(N, 3) points in RAS. One that is stored twice would cancel itself, and counts once."""
        found = {}
        for at, contour in enumerate(self._contours.get(number, ()), 1):
            if not (data := contour.get(tags.CONTOUR_DATA, b"").strip(b"\0 \\")):
                continue
            try:
                points = np.array(list(map(float, data.replace(b",", b".").split(b"\\")))).reshape(-1, 3)
            except ValueError:
                points = np.full((1, 3), np.nan)
            if not (np.abs(points) < _FARTHEST).all():
                name = dict(self.rois).get(number)
                raise Unreadable(f"contour {at} of {name!r} is not a list of x, y, z in a patient. Export it again")
            found[data] = points * LPS_TO_RAS.diagonal()[:3]
        return list(found.values())

    def on_grid(self, like: Like, chosen: Sequence[Sequence[int]], meta: dict) -> tuple[Reader, np.ndarray]:
        """A channel for each list of ROI numbers, and a few points of the contours."""
        numbers = list(dict.fromkeys(itertools.chain(*chosen)))
        outlines = [_evened(like, self.outlines(number)) for number in numbers]
        every = list(itertools.chain(*outlines))
        to_grid, size = _towards_planes(like, every)
        middles = np.array([outline.mean(axis=0) for outline in every]).reshape(-1, 3)
        to_planes = to_grid @ np.linalg.inv(like.matrix)
        first, step = self._planes(like, to_planes, middles) if every else (0.0, 1.0)
        rescaling = np.eye(4)
        rescaling[2, 2:] = 1 / step, -first / step
        heights = _moved(rescaling @ to_planes, middles)[:, 2].round()
        rescaling[2, 3] -= heights.min(initial=0)
        to_grid, to_planes = rescaling @ to_grid, rescaling @ to_planes
        depth = int(heights.max(initial=0) - heights.min(initial=0)) + 1
        names = dict(self.rois)
        filled = [
            _Filled(names[number], [_moved(to_planes, outline) for outline in own], size)
            for number, own in zip(numbers, outlines, strict=True)
        ]
        planes = _ContourReader(self._file, filled, (depth, *size))
        parts = [[Part(numbers.index(number)) for number in own] for own in chosen]
        return PlacedReader(planes, parts, like, to_grid, meta), middles

    def _planes(self, like: Like, to_planes: np.ndarray, middles: np.ndarray) -> tuple[float, float]:
        """The height of one plane of contours, and the step between them, in the grid's slices.

        A contour stands for the slice that it was drawn on, which may be thicker than the grid's or thinner.
        """
        if like.series:
            row = (to_planes @ like.series)[2]
            heights = (_moved(to_planes, middles)[:, 2] - row[3]) / (row[2] or 1)
            if np.abs(row[:2]).max() < 1e-2 * abs(row[2]) and np.abs(heights - heights.round()).max() <= ON_A_SLICE:
                return float(row[3]), abs(float(row[2]))
        least = _SAME_PLANE * np.linalg.norm(to_planes[2, :3])
        # All ROIs are asked, so that a channel does not depend on which others are chosen.
        by_roi = [[_moved(to_planes, one)[:, 2] for one in self.outlines(number)] for number in self._contours]
        levels = [_distinct([z.mean() for z in own if np.ptp(z) < ON_A_SLICE + least], 2 * least) for own in by_roi]
        heights = _distinct(np.concatenate(levels), 2 * least)
        gaps = np.diff(heights)
        on_slices = np.abs(heights - heights.round()).max(initial=0) <= ON_A_SLICE
        if not len(gaps) or (on_slices and gaps.min() < 1.5):
            return 0.0, 1.0
        runs = [np.diff(own) < 1.5 * gaps.min() for own in levels]
        if on_slices and not any((run[1:] & run[:-1]).any() for run in runs):
            return 0.0, 1.0  # nothing shows that the planes between are not just empty
        counts = np.round(gaps / gaps[gaps < 1.5 * gaps.min()].mean())
        return float(heights[0]), float(gaps.sum() / counts.sum())


def _moved(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def _evened(like: Like, outlines: list[np.ndarray]) -> list[np.ndarray]:
    """Moved to where the affine of an uneven series has their slices. Those of a missing slice are left out."""
    if not (like.positions and outlines):
        return outlines
    slices, moves = like.slices_at(np.array([outline.mean(axis=0) for outline in outlines]))
    if np.isnan(slices).mean() > 0.5:
        raise Unreadable(f"its contours lie between the slices of {like.name}. Give like= the series that has them")
    return [outline + move for outline, z, move in zip(outlines, slices, moves, strict=True) if not np.isnan(z)]


def _distinct(heights: Sequence[float] | np.ndarray, least: float) -> np.ndarray:
    ordered = np.sort(heights)
    return ordered[np.diff(ordered, prepend=-np.inf) > least]


def _towards_planes(like: Like, outlines: list[np.ndarray]) -> tuple[np.ndarray, tuple[int, int]]:
    """From the grid's index to one with two of the same axes and a Z that is constant along a contour; their sizes."""
    to_index = np.linalg.inv(like.matrix)
    largest = sorted(outlines, key=lambda outline: -np.ptp(outline, axis=0).sum())[:16]
    points = [_moved(to_index, outline) for outline in largest]
    spread = np.concatenate([np.zeros((3, 3)), *[own - own.mean(axis=0) for own in points]])
    extents, directions = np.linalg.eigh(spread.T @ spread)
    normal = directions[:, 0] if extents[1] > 1e-6 else np.array([0.0, 0.0, 1.0])
    axis = int(np.abs(normal).argmax())
    others = [other for other in range(3) if other != axis]
    matrix = np.eye(4)[[*others, axis, 3]]
    if np.ptp(spread[:, axis]) > ON_A_SLICE:  # or else the slope is that of rounded numbers
        matrix[2, :3] = normal / normal[axis]
    return matrix, (like.size[2 - others[1]], like.size[2 - others[0]])


class _Filled:
    """One ROI. On a plane, a contour within another is a hole."""

    def __init__(self, name: str, outlines: list[np.ndarray], size: tuple[int, int]) -> None:
        rings: dict[int, list[np.ndarray]] = {}
        traces = [np.empty(0, np.int64)]
        for outline in outlines:
            z, points = round(outline[:, 2].mean()), outline[:, :2]
            if np.abs(outline[:, 2] - z).max() > 2 * ON_A_SLICE:
                raise Unreadable(
                    f"the contours of {name!r} do not lie on parallel, evenly spaced planes. Give like= the series "
                    "that they were drawn on, or leave that name out of key="
                )
            # A contour that was traced from a mask runs through the centres of its outermost pixels.
            if np.abs(points - points.round()).max() < _ON_A_CENTRE:
                points = points.round()
                x, y = _pixels_along(points.astype(np.int64)).T
                inside = (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])
                traces.append(((z * size[0] + y) * size[1] + x)[inside])
            rings.setdefault(z, []).append(points + 0.5)
        self.polygons = Polygons(rings.values(), 1, list(rings))
        self.traces = np.unique(np.concatenate(traces))  # flat indices


def _pixels_along(corners: np.ndarray) -> np.ndarray:
    moves = np.roll(corners, -1, axis=0) - corners
    counts = np.maximum(np.gcd(*moves.T), 1)
    if counts.sum() > _LONGEST_TRACE:
        raise Unreadable(f"a contour is over {_LONGEST_TRACE:,} pixels long. Check that the file is not damaged")
    edges = np.repeat(np.arange(len(counts)), counts)
    steps = np.arange(len(edges)) - (np.cumsum(counts) - counts)[edges]
    return corners[edges] + (moves // counts[:, None])[edges] * steps[:, None]


class _ContourReader(Reader):
    """Its unit is one plane."""

    _tag = Tag("_ContourReader")

    def __init__(self, file: File, rois: list[_Filled], size: tuple[int, ...]) -> None:
        scratch = max([roi.polygons.scratch(size[2]) for roi in rois], default=0) + 8 * size[1] * size[2]
        self.name, self.files, self._rois = file.path, (file,), rois
        self.header = Header((len(rois), *size), np.dtype(np.uint8), unit=(1, 1, *size[1:]), scratch=scratch)
        self._held_bytes = sum([roi.polygons.points.nbytes + roi.traces.nbytes for roi in rois])

    def fill(self, window: Window, out: np.ndarray) -> None:
        roi, start = self._rois[window[0].start], window[1].start * out.size
        out.fill(0)
        roi.polygons.paint(window[1:], out[0])
        out.reshape(-1)[roi.traces[slice(*roi.traces.searchsorted([start, start + out.size]))] - start] = 1
