"""Where a Volume's voxels are: in the world, and in the source that it was made from."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.affines import is_of_spacing
from voxfeed.formats.reader import Header
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Shape

XYZ = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])  # between matrices over (z, y, x) and over (x, y, z)
Gap = tuple[int, float, float]  # an axis, where the voxels end along it, and where the image did


class Tie(NamedTuple):
    """Volumes of one group span the same extent on different grids. Steps are measured in those that lead."""

    group: str
    leads: bool


@dataclasses.dataclass(eq=False, slots=True)
class Geometry:
    """Never changed, and shared by the Volumes of one grid. Lengths are in their `meta["unit"]`.

    spacing: (z, y, x), in 2D too. In a block of patches, an entry may be an array with a value for each.
    affine: from index (x, y, z) to the RAS+ world, or None.
    place: from index (z, y, x) to the source's, or None while they are the same.
    source, source_size: name the grid that the steps began from, and give its (Z, Y, X). None in a block.
    gaps: the slivers of the source, in its indices, that resampling to a whole number of voxels has left out.
    has_spacing: a header or the user gave one. Otherwise `spacing` counts the source's voxels.
    doubt: why the affine is no evidence, as a clause.
    is_given: the affine is the user's.
    lost: the function that changed the size, and the spacing that was known until then.
    """

    spacing: tuple[Any, ...] = (1.0, 1.0, 1.0)
    affine: np.ndarray | None = None
    place: np.ndarray | None = None
    source: Hashable | None = None
    source_size: Shape | None = None
    gaps: tuple[Gap, ...] = ()
    has_spacing: bool = False
    doubt: str | None = None
    is_given: bool = False
    lost: tuple[str, tuple[float, ...] | None] | None = None
    tie: Tie | None = None

    @classmethod
    def of(cls, header: Header, source: Hashable) -> "Geometry":
        spacing, affine = tuple(map(float, header.spacing)), header.affine
        has_spacing = spacing != (1, 1, 1) or "unit" in header.meta or (affine is not None and not header.doubt)
        return cls(spacing, affine, None, source, tuple(header.shape[1:]), (), has_spacing, header.doubt)

    def but(self, **changes: Any) -> "Geometry":
        return dataclasses.replace(self, **changes)

    def with_source(self, source: Hashable | None) -> "Geometry":
        """As `but`, in a fifth of the time."""
        known = self.source_size, self.gaps, self.has_spacing, self.doubt, self.is_given, self.lost, self.tie
        return Geometry(self.spacing, self.affine, self.place, source, *known)

    def moved(self, matrices: np.ndarray, is_block: bool = False) -> "Geometry":
        """After a move. Each of `matrices` takes a new (z, y, x) index to an old one."""
        lines = matrices[0, :3].tolist() if len(matrices) == 1 else matrices[:, :3].transpose(1, 2, 0)
        old, lengths = self.spacing, []
        for axis in range(3):  # plain Python is quicker than NumPy for so few numbers
            z, y, x = lines[0][axis] * old[0], lines[1][axis] * old[1], lines[2][axis] * old[2]
            square = z * z + y * y + x * x
            lengths.append(np.sqrt(square) if isinstance(square, np.ndarray) else math.sqrt(square))
        if is_block:
            return Geometry(tuple(lengths), has_spacing=self.has_spacing, lost=self.lost, tie=self.tie)
        affine = None if self.affine is None else self.affine @ matrices[0][XYZ]
        place = matrices[0] if self.place is None else self.place @ matrices[0]
        kept = self.source, self.source_size, self.gaps, self.has_spacing, self.doubt, self.is_given, self.lost
        return Geometry(tuple(lengths), affine, place, *kept, self.tie)

    def before_resize(self, rows: list[list[float]], old: Shape, new: Shape) -> "Geometry":
        """With the gaps that a resize by these rows of a matrix is about to leave."""
        gaps = []
        for axis, (row, length, count) in enumerate(zip(rows, old, new, strict=True)):
            first, last = row[3] - row[axis] / 2, row[3] + row[axis] * (count - 0.5)
            if first > -0.499:
                gaps.append((axis, first, -0.5))
            if last < length - 0.501:
                gaps.append((axis, last, length - 0.5))
        return self.but(gaps=(*self.gaps, *mapped_gaps(gaps, self.to_source))) if gaps else self

    def filled(self, size: Shape) -> "Geometry":
        """For new values all over a frame of this size, which narrow the gaps that it reaches into."""
        frame = mapped_gaps([(axis, -0.5, n - 0.5) for axis, n in enumerate(size)], self.to_source)
        ends = {axis: pair for axis, *pair in frame}
        gaps = []
        for axis, kept, true in self.gaps:
            edge = (max if true > kept else min)(kept, *ends.get(axis, (true,)))
            gaps += [(axis, edge, true)] * ((true - edge) * (true - kept) > 0)
        return self.but(gaps=tuple(gaps))

    def resampled(self, spacing: tuple[float, ...]) -> "Geometry":
        """With the spacing that was asked for, exactly. A field whose affine is in another unit keeps its own."""
        if self.affine is not None and not 0.5 < spacing[2] / self.spacing[2] < 2:
            return self
        return self.but(spacing=spacing, has_spacing=True)

    def lost_in(self, function: str, before: "Geometry") -> "Geometry":
        """This array's, which a function gave for a Volume of another size."""
        return self.but(lost=before.lost or (function, before.spacing if before.has_spacing else None))

    @property
    def to_source(self) -> np.ndarray:
        return np.eye(4) if self.place is None else self.place

    @property
    def source_affine(self) -> np.ndarray:
        """What the affine was before any step."""
        assert self.affine is not None
        return self.affine if self.place is None else self.affine @ np.linalg.inv(self.place)[XYZ]

    def has_source_of(self, other: "Geometry") -> bool:
        return self.source is not None and self.source == other.source

    def loss(self, name: str) -> str:
        assert self.lost
        return (
            f"{self.lost[0]} changed the size of {name}, so its geometry is lost. Put this step before that function, "
            "use vf.Crop, vf.Pad or vf.Resize in its place, or have it return vf.open(array, spacing=..., affine=...)"
        )

    def require(self, step: object, name: str, proportions: Sequence[bool] | None = None) -> None:
        """Refuses a step that needs a spacing which was lost. Some need just the `proportions` of these axes."""
        if self.lost and (spacing := self.lost[1]):
            steps = [length for length, counts in zip(spacing, proportions or (), strict=False) if counts]
            if proportions is None or (steps and max(steps) > 1.01 * min(steps)):
                raise UsageError(f"{step}: {self.loss(name)}.")

    def require_spacing(self, step: object, name: str) -> None:
        """For a step that is all about the spacing."""
        self.require(step, name)
        if is_of_spacing(self.doubt):
            reason = f"is taken to have a spacing of ({', '.join(f'{n:.4g}' for n in self.spacing)}), but {self.doubt}"
        elif not self.has_spacing:
            reason = "has no spacing, so its voxels count as 1 wide"
        else:
            return
        warn_once(
            "an unknown spacing",
            f"{step}: {name} {reason}. Give spacing= where it is opened, or use vf.Resize to reach a size.",
        )

    def stored(self) -> dict[str, Any]:
        """What a cache keeps beside the spacing and the affine."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}
        return fields | {
            "source": self.source if isinstance(self.source, str) else None,
            "tie": self.tie and (*self.tie,),
        }

    def restored(self, stored: dict[str, Any] | None = None) -> "Geometry":
        """Older entries have nothing stored."""
        return self if stored is None else self.but(**stored | {"tie": stored["tie"] and Tie(*stored["tie"])})


def scaling(steps: Any) -> np.ndarray:
    """The mapping whose voxels are `steps` input voxels wide, with the first edges aligned."""
    z, y, x = steps
    return np.array([[[z, 0, 0, (z - 1) / 2], [0, y, 0, (y - 1) / 2], [0, 0, x, (x - 1) / 2], [0, 0, 0, 1]]])


def mapped_gaps(gaps: Sequence[Gap], matrix: np.ndarray) -> list[Gap]:
    """The gaps in the indices that `matrix` gives. Those that it would slant are dropped."""
    mapped = []
    for axis, kept, true in gaps:
        (along,) = np.nonzero(np.abs(matrix[:3, axis]) > 1e-6)
        if len(along) == 1 and np.count_nonzero(np.abs(matrix[along[0], :3]) > 1e-6) == 1:
            step, start = matrix[along[0], [axis, 3]].tolist()
            mapped.append((int(along[0]), step * kept + start, step * true + start))
    return mapped
