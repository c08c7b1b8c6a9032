"""Where a Volume's voxels are: in the world, and in the source that it was made from."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from voxfeed.formats.reader import Header
from voxfeed.util.windows import Shape

XYZ = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])  # between matrices over (z, y, x) and over (x, y, z)


class Tie(NamedTuple):
    """Volumes of one group span the same extent on different grids. Steps are measured in those that lead."""

    group: str
    leads: bool


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Geometry:
    """Lengths are in the Volume's `meta["unit"]`. A step that keeps the grid hands the same object on.

    spacing: (z, y, x), in 2D too. In a block of patches, an entry may be an array with a value for each.
    affine: from index (x, y, z) to the RAS+ world, or None.
    doubt: why the affine is no evidence, as a clause.
    source, source_size: name the grid that the steps began from, and give its (Z, Y, X). None in a block.
    place: from index (z, y, x) to the source's, or None while they are the same.
    lost: the function that changed the size, after which nothing is known.
    """

    spacing: tuple[Any, ...] = (1.0, 1.0, 1.0)
    affine: np.ndarray | None = None
    doubt: str | None = None
    source: Hashable | None = None
    source_size: Shape | None = None
    place: np.ndarray | None = None
    lost: str | None = None
    tie: Tie | None = None

    @classmethod
    def of(cls, header: Header, source: Hashable) -> "Geometry":
        return cls(tuple(map(float, header.spacing)), header.affine, header.doubt, source, header.shape[1:])

    def but(self, **changes: Any) -> "Geometry":
        return dataclasses.replace(self, **changes)

    def moved(self, matrices: np.ndarray, is_block: bool) -> "Geometry":
        """After a move. Each of `matrices` takes a new (z, y, x) index to an old one."""
        lines = matrices[0, :3].tolist() if len(matrices) == 1 else matrices[:, :3].transpose(1, 2, 0)
        spacing = []
        for axis in range(3):  # plain Python is quicker than NumPy for so few numbers
            z, y, x = [line[axis] * step for line, step in zip(lines, self.spacing, strict=False)]
            square = z * z + y * y + x * x
            spacing.append(np.sqrt(square) if isinstance(square, np.ndarray) else math.sqrt(square))
        if is_block:
            return Geometry(tuple(spacing), lost=self.lost, tie=self.tie)
        affine = None if self.affine is None else self.affine @ matrices[0][XYZ]
        place = matrices[0] if self.place is None else self.place @ matrices[0]
        return Geometry(tuple(spacing), affine, self.doubt, self.source, self.source_size, place, self.lost, self.tie)
