"""From a table's physical coordinates to the voxels of a sample's image."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.datasets.wording import warn
from voxfeed.errors import UsageError
from voxfeed.formats.length_units import UNITS, conversion, parse_length, unit_of
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.volume import Volume

_SIGNS = {"RAS": (1, 1, 1), "LPS": (-1, -1, 1)}


@dataclass(frozen=True)
class World:
    """What the coordinates of the table `name` mean. With no `system` they are voxels."""

    name: str
    system: str | None
    unit: str | None
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.system not in (None, *_SIGNS):
            raise UsageError(
                f'join: world={self.system!r} must be "LPS", as in DICOM and ITK, or "RAS", as in NIfTI. Leave it out '
                "if the coordinates are voxels."
            )
        if self.unit is not None and not (self.system and parse_length(self.unit)):
            raise UsageError(f"join: unit={self.unit!r} must be one of {list(UNITS)}, and goes with world=.")

    def placed(self, make: Callable[[np.ndarray | None], Annotations], image: Volume | None, axes: int) -> Annotations:
        """`make` takes the matrix from the table's coordinates to voxels, or None if they are the same."""
        if image is None:
            if self.system:
                raise UsageError(f"{self.name}: world= places rows on an image, but the sample has none.")
            return make(None)
        annotations = make(self._to_index(image, axes))
        size = image._plan.shape[1:]
        if image._planar and annotations._axes == 3 and len(annotations):
            raise UsageError(f"{self.name}: has a column for z, but {image} is 2D. Remove or rename the column.")
        is_checked = self.system or axes == 3 or annotations._kind != "boxes"  # 2D boxes often lie around a crop
        if is_checked and "outside" not in self._warned and 2 * len(annotations._inside(size)) < len(annotations):
            self._warn(
                "outside",
                f"{self.name}: most of the {annotations._kind} of {image} lie outside it. "
                f"{self._advice(make, image, axes)}",
            )
        return annotations._marked(size)._but(_size=size[-axes:] if self.system else None)

    def _to_index(self, image: Volume, axes: int) -> np.ndarray | None:
        if self.system is None:
            return None
        geometry = image._geometry
        affine, signs = geometry.affine, _SIGNS[self.system]
        if geometry.lost:
            raise UsageError(f"{self.name}: {geometry.lost} lost the geometry of {image}. Put .join before it.")
        if affine is None:  # its own axes are all the world that it has
            if set(image.spacing) == {1} and not unit_of(image._meta):
                raise UsageError(
                    f"{self.name}: world= needs the geometry of {image._name}, which has none. Give it spacing= or "
                    "affine= where it is opened, or leave world= out if the coordinates are voxels."
                )
            affine, signs = np.diag([*geometry.spacing[::-1], 1.0]), (1, 1, 1)
        elif geometry.doubt:
            self._warn("doubt", f"{self.name}: world= relies on {image._name}, but {geometry.doubt}. Give it affine=.")
        if axes == 2 and (np.abs(affine[:2, 2]) > 1e-3 * abs(affine[2, 2])).any():
            raise UsageError(f"{self.name}: x and y alone give no voxel of {image._name}, which is tilted. Add z.")
        kept = [*range(axes), 3]
        to_world = np.diag([*np.multiply(signs, self._factor(image)), 1])
        return np.linalg.solve(affine[np.ix_(kept, kept)], to_world[np.ix_(kept, kept)])

    def _factor(self, image: Volume) -> float:
        if (length := parse_length(self.unit)) is None:
            return 1.0
        if (unit := unit_of(image._meta)) is None:
            raise UsageError(
                f"{self.name}: unit={self.unit!r} cannot be converted, since {image._name} does not state its own. "
                "If the two are the same, leave unit= out."
            )
        return length.factor * conversion(length.unit, unit)

    def _advice(self, make: Callable[[Any], Annotations], image: Volume, axes: int) -> str:
        """The first other reading by which all rows lie inside, and not in one voxel."""
        units = dict.fromkeys([self.unit, None, *(UNITS if unit_of(image._meta) else ())])
        for unit, system in [*itertools.product(units, _SIGNS), (None, None)]:
            try:
                annotations = make(World(self.name, system, unit, {"doubt"})._to_index(image, axes))
            except UsageError:
                continue
            inside = annotations._inside(image._plan.shape[1:])
            if len(inside) == len(annotations) and inside._centre_voxels().any():
                arguments = f"world={system!r}" + (f", unit={unit!r}" if unit else "")
                return f"With .join(..., {arguments}) all would lie inside."
        return "Check that the columns are x, y, z, and that world= says whether they are voxels or physical."

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)
