"""How a field lies over another, the lead, whose voxels may be larger or smaller."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.util.warning import warn_once
from voxfeed.volume.advice import seems_padded
from voxfeed.volume.geometry import scaling
from voxfeed.volume.grids import is_on_grid
from voxfeed.volume.moves import Move, shift
from voxfeed.volume.relating import Grid, is_upright
from voxfeed.volume.volume import Volume

ROUNDING = 1e-3  # of a voxel: headers round their geometry


class Overlay(NamedTuple):
    """`volume` has its axes turned as the lead's. Along each, the lead's edge `e` is its edge `start + scale * e`.

    Voxel `i` spans the edges `i` to `i + 1`. A 2D lead spans all of Z, and a 2D volume lies in every slice.
    """

    volume: Volume
    scale: tuple[float, ...] = (1, 1, 1)
    start: tuple[float, ...] = (0, 0, 0)

    @classmethod
    def of(cls, volume: Volume, lead: Volume, others: Iterable[Volume], step: object) -> "Overlay":
        """A field with neither spacing nor affine lies where one of the `others` does that has its shape."""
        if is_on_grid(volume, lead):
            return cls(volume, (volume._plan.shape[1] if lead._planar else 1, 1, 1))
        matrix = _mapping(_guide(volume, others), _guide(lead, others), step)
        if volume._planar or lead._planar:
            depth = volume._plan.shape[1]
            matrix[0] = (depth, 0, 0, (depth - 1) / 2)
        size, lead_size = np.array(volume._plan.shape[1:]), lead._plan.shape[1:]
        axes = np.abs(matrix[:3, :3]).argmax(axis=0).tolist()  # the volume's, along each of the lead's
        slopes = matrix[axes, (0, 1, 2)]
        if not is_upright(matrix, lead_size):
            raise UsageError(
                f"{step}: {volume._name} is tilted against {lead._name}, so no window of it has a patch's extent. "
                "Put it on that grid first, with vf.Resample(like=)."
            )
        size, start = size[axes], matrix[axes, 3] + (1 - slopes) / 2
        if axes != [0, 1, 2] or slopes.min() < 0:
            turn = shift((slopes < 0) * (size - 1), tuple(size.tolist()), "kept", np.sign(slopes), axes)
            volume = turn.volume(volume, 0, ("turned", *axes, *(slopes < 0).tolist()))
            start = np.where(slopes < 0, size - start, start)
        if ((start >= size) | (start + np.abs(slopes) * lead_size <= 0)).any():
            warn_once(
                "fields that do not meet",
                f"{step}: by their affines, {volume._name} lies outside {lead._name}, so its patches are only fill. "
                "If an affine is wrong, give vf.open the right affine=.",
            )
        return cls(volume, tuple(np.abs(slopes).tolist()), tuple(start.tolist()))

    def edges(self, axis: int, lead_edges: Any) -> np.ndarray:
        edges = self.start[axis] + self.scale[axis] * np.asarray(lead_edges, float)
        return np.where(np.abs(edges - edges.round()) < ROUNDING, edges.round(), edges)

    def voxel_at(self, lead_voxel: Sequence[int]) -> list[int]:
        """The one that holds its centre."""
        return [math.floor(a + s * (i + 0.5)) for i, s, a in zip(lead_voxel, self.scale, self.start, strict=True)]

    def lead_voxel_in(self, voxel: Sequence[int], rng: np.random.Generator) -> list[int]:
        """Any of those whose centres it holds, or else the one that holds its own."""
        drawn = []
        for i, scale, start in zip(voxel, self.scale, self.start, strict=True):
            low, high = math.ceil((i - start) / scale - 0.5), math.ceil((i + 1 - start) / scale - 0.5)
            if high <= low:
                low = math.floor((i + 0.5 - start) / scale)
            drawn.append(low + int(rng.integers(high - low)) if high - low > 1 else low)
        return drawn

    def framed(self, starts: Sequence[int], stops: Sequence[int], fill: Any = 0) -> "Overlay":
        """Cropped or padded to that window of its voxels."""
        frame = shift(starts, tuple([b - a for a, b in zip(starts, stops, strict=True)]), "wall")
        start = tuple([a - b for a, b in zip(self.start, starts, strict=True)])
        return Overlay(frame.volume(self.volume, fill, ("framed", *starts, *stops)), self.scale, start)

    def over(self, lead: Volume) -> "Overlay":
        """Without what lies beyond the lead."""
        size, starts, stops = self.volume._plan.shape[1:], [], []
        for axis, (n, length) in enumerate(zip(size, lead._plan.shape[1:], strict=True)):
            low, high = self.edges(axis, (0, length)).tolist()
            starts.append(max(math.floor(low), 0))
            stops.append(max(min(math.ceil(high), n), starts[-1] + 1) if high > 0 else 0)
            starts[-1] = min(starts[-1], stops[-1] - 1)  # where they do not meet, that is one voxel of fill
        return self if not any(starts) and tuple(stops) == size else self.framed(starts, stops)

    def onto(self, other: "Overlay") -> Volume:
        """Its nearest voxels on the other's grid. Where one of the two is 2D, it keeps its Z."""
        scale = np.divide(self.scale, other.scale)
        start, size = self.start - scale * other.start, other.volume._plan.shape[1:]
        if self.volume._planar or other.volume._planar:
            scale[0], start[0], size = 1, 0, (self.volume._plan.shape[1], *size[1:])
        if (scale == 1).all() and not start.any() and size == self.volume._plan.shape[1:]:
            return self.volume
        matrix = scaling(scale)[0]
        matrix[:3, 3] += start
        labels = self.volume._but(label_map=True)
        return Move(matrix[None], size).volume(labels, 0, ("nearest", matrix.tobytes(), size))


def _guide(volume: Volume, others: Iterable[Volume]) -> Volume:
    if Grid.of(volume).is_measured:
        return volume
    alike = (v for v in others if v.shape[1 - volume.ndim :] == volume.shape[1:] and Grid.of(v).is_measured)
    return next(alike, volume)


def _mapping(volume: Volume, lead: Volume, step: object) -> np.ndarray:
    """From a (z, y, x) index of the lead to one of the volume."""
    own, theirs = Grid.of(volume), Grid.of(lead)
    if own._geometry.has_source_of(theirs._geometry):
        return own.by_places(theirs) if (matrix := own.by_affines(theirs)) is None else matrix
    doubts, measured = [], [grid for grid in (own, theirs) if grid._geometry.has_spacing]
    if (matrix := own.by_affines(theirs)) is not None:
        if own._bareness() == theirs._bareness() == 2 and own.size != theirs.size and own.spacing == theirs.spacing:
            doubts = ["both affines are the identity"]
        elif found := own.made_up(theirs, volume._label_map or lead._label_map):
            doubts = [f"{found[0]._name} may have a made-up affine: {found[1]}"]
        else:
            return matrix
        measured = [grid for grid in measured if set(grid.spacing) != {1}]
    first = int(volume._planar or lead._planar)
    size, lead_size = np.array(own.size[first:]), np.array(theirs.size[first:])
    spacing = np.multiply(theirs.spacing, own.unit_factor(theirs))[first:]
    scale = spacing / own.spacing[first:]
    if (np.abs(scale * lead_size - size) > np.maximum(scale, 1) - ROUNDING).any():
        if len(measured) == 2:
            raise UsageError(
                f"{step}: {volume._name} spans {(size * own.spacing[first:]).round(4).tolist()} and {lead._name} spans "
                f"{(lead_size * spacing).round(4).tolist()}, and without a true affine for each, nothing says where "
                "one lies in the other. Give vf.open the right spacing= or affine=."
            )
        scale = size / lead_size
        if seems_padded(theirs, volume) or _is_distorted(size[-2:], lead_size[-2:]):
            doubts.append(f"their shapes, {volume.shape} and {lead.shape}, look padded, cropped or transposed")
        if not own.shows_part_of(theirs):
            doubts.append("steps have cropped, padded or turned one of them otherwise than the other")
    if doubts:
        warn_once(
            "taken for one region",
            f"{step}: {volume._name} is taken to show the same region as {lead._name}, but {doubts[0]}. If it does, "
            f"open it with spacing={tuple((spacing / scale).round(6).tolist())}, or both with their true affine=. "
            "If not, correct it first, as with vf.Crop(keys=).",
        )
    return scaling([1.0] * first + scale.tolist())[0]


def _is_distorted(size: np.ndarray, other: np.ndarray) -> bool:
    """Whether Y and X differ by factors that are neither the same, to a voxel, nor whole."""
    is_whole = not (size % other).any() or not (other % size).any()
    return not is_whole and abs(size[0] * other[1] - size[1] * other[0]) > max(size.sum(), other.sum())
