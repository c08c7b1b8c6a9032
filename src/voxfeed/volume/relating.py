"""A grid of voxels as a plain value, and how two of them lie to each other."""

from dataclasses import dataclass, field

import numpy as np

from voxfeed.formats.length_units import conversion, unit_of
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape
from voxfeed.volume.geometry import XYZ, Geometry, scaling
from voxfeed.volume.volume import Volume

ROUNDING = 0.1  # of a voxel, anywhere in the volume: headers round their geometry
Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Grid:
    """Size and spacing are (z, y, x), in 2D too. `place` is set where no affine says which part of its source it is."""

    size: Shape
    spacing: tuple[float, ...]
    affine: Rows | None
    planar: bool
    place: Rows | None = field(default=None, repr=False)
    _unit: str | None = field(default=None, repr=False)
    _geometry: Geometry = field(default_factory=Geometry, compare=False, repr=False)
    _name: str = field(default="", compare=False, repr=False)
    _tag = Tag("Grid", "size", "spacing", "affine", "planar")

    @classmethod
    def of(cls, volume: Volume) -> "Grid":
        geometry, size, place = volume._geometry, volume._plan.shape[1:], None
        if geometry.affine is None and geometry.place is not None and geometry.source_size:
            is_whole = distance(geometry.place, stretch(geometry.source_size, size), size) < 1e-6
            place = None if is_whole else _rows(geometry.place)
        affine = None if geometry.affine is None else _rows(geometry.affine)
        return cls(size, geometry.spacing, affine, volume._planar, place, unit_of(volume._meta), geometry, volume._name)

    @property
    def is_measured(self) -> bool:
        """Whether its voxels have a size, if only in those of its source."""
        return self.affine is not None or any(step != 1 for step in self.spacing[self.planar :])

    def unit_factor(self, other: "Grid") -> float:
        """Turns the other's lengths into its own. Where all their numbers agree, one unit is just misnamed."""
        if not (self._unit and other._unit) or self._unit == other._unit:
            return 1.0
        is_misnamed = self.size == other.size and np.allclose(self.spacing, other.spacing, rtol=0.01, atol=0)
        return 1.0 if is_misnamed else conversion(other._unit, self._unit)

    def by_affines(self, other: "Grid") -> np.ndarray | None:
        """From the other's (z, y, x) index to its own."""
        own, theirs = self._geometry.affine, other._geometry.affine
        return None if own is None or theirs is None else between(own, theirs, self.unit_factor(other))

    def by_places(self, other: "Grid") -> np.ndarray:
        """The same, for two that began on one grid."""
        return np.linalg.solve(self._geometry.to_source, other._geometry.to_source)

    def fills(self, other: "Grid", matrix: np.ndarray) -> bool:
        """Whether by `matrix`, from the other's index to its own, both cover one box, to half of the larger voxel."""
        middle, reach = box_of(matrix, other.size)
        slack = 0.5 * np.maximum(np.abs(matrix[:3, :3]).max(axis=1), 1) + ROUNDING
        ends = np.abs([middle - reach + 0.5, middle + reach + 0.5 - self.size])
        return is_upright(matrix, other.size) and bool((ends <= slack).all())

    def meets(self, size: Shape, matrix: np.ndarray) -> bool:
        """Whether `matrix` may take the centre of any voxel of a grid of that size into this one."""
        half = np.subtract(size, 1) / 2
        middle, reach = matrix[:3] @ [*half, 1], np.abs(matrix[:3, :3]) @ half
        return not ((middle + reach < -0.5) | (middle - reach > np.subtract(self.size, 0.5))).any()

    def shows_part_of(self, other: "Grid") -> bool:
        """Whether both show the same share of their sources, the same way round, to a voxel."""
        a, b = self._geometry, other._geometry
        if not (a.source_size and b.source_size) or (self.place is None and other.place is None):
            return True
        matrix = np.linalg.solve(a.to_source, stretch(a.source_size, b.source_size) @ b.to_source)
        flat = int(self.planar or other.planar)
        expected = stretch(self.size, other.size)
        return distance(matrix[flat:], expected[flat:], other.size) < max(*np.diag(expected)[flat:]) - 1e-6

    def made_up(self, other: "Grid", has_labels: bool) -> "tuple[Grid, str] | None":
        """The one of two whose affine is no evidence, and why. Two that cover one box back each other."""
        if self._geometry.has_source_of(other._geometry) or (matrix := self.by_affines(other)) is None:
            return None
        is_backed = self.fills(other, matrix)
        for grid in (self, other):
            # A header without an orientation gets a centred affine, which any centred one backs, flipped or not.
            if grid._geometry.doubt and not (is_backed and (np.diag(matrix) > 1e-3).all()):
                return grid, grid._geometry.doubt
        if has_labels and not is_backed:
            is_alike = self._geometry.source_size == other._geometry.source_size
            (steps, bare), (others, _) = sorted([(g._bareness(), g) for g in (self, other)], key=lambda e: -e[0])
            if steps > others and (is_alike or (steps == 2 and not bare._geometry.is_given)):
                return bare, "its affine is the identity" if steps == 2 else "its affine holds nothing but a spacing"
        return None

    def _bareness(self) -> int:
        """2 for the identity, and 1 for a spacing alone, in RAS or in ITK's LPS: what tools write if told nothing."""
        affine = self._geometry.source_affine
        steps = np.diag(affine)
        if np.abs(affine - np.diag(steps)).max() > 1e-6 or steps[2] < 0 or steps[0] * steps[1] < 0:
            return 0
        return 1 + bool(np.allclose(np.abs(steps), 1))


def between(own: np.ndarray, other: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """From the (z, y, x) index of one affine, whose lengths are `factor` times the first's, to that of the first."""
    return np.linalg.solve(own, other if factor == 1 else np.diag([factor, factor, factor, 1]) @ other)[XYZ]


def stretch(size: Shape, other: Shape) -> np.ndarray:
    """From the index of a grid of the `other` size to that of one of `size`, with their edges aligned."""
    return scaling([n / m for n, m in zip(size, other, strict=True)])[0]


def distance(matrix: np.ndarray, other: np.ndarray, size: Shape) -> float:
    """The most by which two mappings differ along an axis, over a grid of this size."""
    half, difference = np.subtract(size, 1) / 2, matrix - other
    return float((np.abs(difference @ [*half, 1]) + np.abs(difference[:, :3]) @ half).max())


def box_of(matrix: np.ndarray, size: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The middle of a mapped grid, and how far its outer edges reach along each axis."""
    return matrix[:3] @ [*np.subtract(size, 1) / 2, 1], np.abs(matrix[:3, :3]) @ size / 2


def is_upright(matrix: np.ndarray, size: Shape) -> bool:
    """Whether each axis runs along one of the other grid's."""
    slopes = np.abs(matrix[:3, :3])
    slants = np.where(slopes == slopes.max(axis=0), 0, slopes) @ np.subtract(size, 1)
    return len(set(slopes.argmax(axis=0).tolist())) == 3 and bool(slants.max() < 2 * ROUNDING)


def _rows(matrix: np.ndarray) -> Rows:
    return tuple(map(tuple, matrix.tolist()))
