"""Where the slices of a series lie along Z, and whether one affine can say so."""

from typing import NamedTuple

import numpy as np

from voxfeed.formats.dicom.choosing import Choice, Slice
from voxfeed.formats.dicom.headers import FRAME_COUNT_LIMIT

ROUNDING = 0.0101  # mm: many scanners write positions with two decimals
_COARSE_ROUNDING = 0.1001  # and some with one
_STEP_TOLERANCE = 0.02


class Place(NamedTuple):
    """The slices at one position, and its index along Z."""

    z: int
    slices: list[Slice]


def places_of(slices: list[Slice], normal: np.ndarray, pixel: float) -> list[Place]:
    """In ascending order. Only a segmentation may skip a Z, since it leaves its empty frames out."""
    heights = np.array([one.frame.position for one in slices]) @ normal
    order = np.argsort(heights, kind="stable")
    group_of = np.empty(len(slices), int)
    group_of[order] = np.cumsum(np.diff(heights[order], prepend=heights[order[0]]) > min(ROUNDING, pixel / 50))
    groups: list[list[Slice]] = [[] for _ in range(group_of.max() + 1)]
    for group, one in zip(group_of.tolist(), slices, strict=True):
        groups[group].append(one)
    places = list(map(Place, range(len(groups)), groups))
    if len(places) > 1 and slices[0].image.is_segmentation:
        return list(map(Place, _indices_with_gaps(positions_of(places), normal, slices[0].frame.thickness), groups))
    return places


def positions_of(places: list[Place]) -> np.ndarray:
    return np.array([place.slices[0].frame.position for place in places])


def _indices_with_gaps(positions: np.ndarray, normal: np.ndarray, declared: tuple[float, ...]) -> list[int]:
    """On the first grid that has all the positions: that of a declared step, or else that of the nearest two."""
    moves = np.diff(positions, axis=0)
    heights, distances = moves @ normal, np.linalg.norm(moves, axis=1)  # a tilted gantry's step may be either
    grids = [(abs(step), gaps) for step in declared for gaps in (heights, distances)]
    single = heights[heights < 1.5 * heights.min()].mean()
    for step, gaps in (*grids, (single, heights)):
        counts = np.round(gaps / step)
        fits = np.abs(gaps - counts * step) <= min(step / 4, _COARSE_ROUNDING + 1e-3 * step * counts.max())
        if fits.all() and counts.min() > 0 and counts.sum() < FRAME_COUNT_LIMIT:
            return [0, *np.cumsum(counts, dtype=int).tolist()]
    return list(range(len(positions)))


def unevenness(choice: Choice, places: list[Place], normal: np.ndarray, pixel: float) -> str | None:
    """Why no affine puts every slice where it is, also within its plane."""
    if len(places) < 3:
        return None
    positions, indices = positions_of(places), np.array([place.z for place in places])
    errors = positions - positions[0] - np.outer(indices / indices[-1], positions[-1] - positions[0])
    steps = np.diff(positions @ normal) / np.diff(indices)
    if _is_rounding(positions, errors) and steps.max() < 1.75 * steps.min():
        return None

    def between(at: int) -> str:
        return f"between {choice.name_of(places[at].slices[0])} and {choice.name_of(places[at + 1].slices[0])}"

    usual = float(np.sort(steps)[(len(steps) - 1) // 2])
    tolerance = max(_STEP_TOLERANCE * usual, min(ROUNDING, usual / 4))
    along = errors @ normal
    aside = np.linalg.norm(errors - np.outer(along, normal), axis=1)
    if odd := np.flatnonzero(np.abs(steps - usual) > tolerance).tolist():
        multiples = steps[odd] / usual
        gaps = multiples.min() > 1.5 and np.abs(multiples - multiples.round()).max() < 0.1
        cause = "a slice is missing, so the spacing is uneven" if gaps else "uneven slice spacing"
        found = ", ".join([f"{steps[at]:.4g} mm {between(at)}" for at in odd[:3]])
        return f"{cause}: the usual step is {usual:.4g} mm, but there is a gap of {found}"
    for distances, most in ((np.abs(along), usual / 2), (aside, max(pixel / 2, 2 * ROUNDING))):
        if distances.max() > most:
            name = choice.name_of(places[distances.argmax()].slices[0])
            return f"uneven slice positions: {name} lies {distances.max():.3g} mm off the grid of the others"
    return None


def _is_rounding(positions: np.ndarray, errors: np.ndarray) -> bool:
    """Whether each coordinate is as near the line through the ends as its decimals, and theirs, let it be."""
    coarse = np.abs(positions - positions.round(1)) < 1e-4
    slack = np.where(coarse, _COARSE_ROUNDING, ROUNDING) / 2
    return bool((np.abs(errors) <= slack + slack[[0, -1]].max(axis=0)).all())
