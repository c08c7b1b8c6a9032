"""Putting the axes in another order: a given one, or that of a named orientation."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.formats.affines import UNEVEN
from voxfeed.transforms.base import Fields
from voxfeed.transforms.geometry import Geometry
from voxfeed.util.tags import Tag
from voxfeed.util.warning import warn_once
from voxfeed.volume.grids import is_on_grid
from voxfeed.volume.moves import Move, shift
from voxfeed.volume.relating import Grid
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class Transpose(Geometry):
    """Puts the axes in this order: `"xzy"` makes the old X the first. Two letters leave Z where it is."""

    axes: Any
    _tag = Tag("Transpose", "axes")

    def _check(self) -> None:
        if sorted(self._order()) != [0, 1, 2]:
            self._refuse('name all axes in their new order, as in Transpose("xzy"), or Transpose("xy") for a picture')

    def _order(self) -> list[int]:
        return [0, *self._axis_numbers(self.axes, (2, 3))][-3:]

    @property
    def _tilts(self) -> bool:
        return self._order()[0] != 0

    def _move(self, grid: Volume, rng: Any) -> Move:
        if self._tilts and grid._planar:
            self._refuse(f'{grid._name} is a 2D image, without Z. Write Transpose("xy")')
        order = self._order()
        return shift((0, 0, 0), tuple(grid._plan.shape[1 + axis] for axis in order), "kept", (1, 1, 1), order)


@dataclass(frozen=True, repr=False)
class Reorient(Geometry):
    """Flips and transposes until x, y and z point as near as they can to `codes`, as nibabel's `as_reoriented`.

    Each volume with an affine is turned on its own, so fields that were saved in different orientations come to agree.
    """

    codes: Any = "RAS"
    _tag = Tag("Reorient", "keys", "fill", "label_fill", "codes")

    def _check(self) -> None:
        letters = "".join(map(str, self.codes)).upper() if isinstance(self.codes, str | tuple) else ""
        if len(letters) != 3 or not all(set(letters) & set(pair) for pair in ("RL", "AP", "SI")):
            self._refuse('codes must be one each of R or L, A or P, and S or I, as in "RAS" or "LPS"')
        object.__setattr__(self, "codes", letters)

    def _takes_blocks(self, sample: Fields) -> bool:
        return False

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        self._check_evidence([value for value in chosen.values() if isinstance(value, Volume)])
        placed = {k: v for k, v in chosen.items() if isinstance(v, Volume) and v._affine is not None and not v._planar}
        if len(placed) < len(chosen) or any(v._geometry.tie for v in placed.values()):  # the others can only follow
            return super()._changes(chosen, sample, rng)
        return {key: self._move(volume, rng).volume(volume, 0, self._step) for key, volume in placed.items()}

    def _check_evidence(self, volumes: list[Volume]) -> None:
        placed = [volume for volume in volumes if volume._affine is not None]
        doubts = [(volume._name, volume._geometry.doubt) for volume in placed]
        for label, image in itertools.product(placed, placed):
            if label._label_map > image._label_map and not is_on_grid(image, label):
                found = Grid.of(label).made_up(Grid.of(image), has_labels=True)
                doubts += [(found[0]._name, found[1])] if found else []
        doubts = [doubt for doubt in doubts if doubt[1] not in (None, UNEVEN)]  # uneven slices point the right way
        if doubts and any(np.diag(self._move(volume, None).matrix).min() < 1 for volume in placed):
            warn_once(
                "a made-up affine",
                f"{self}: turns by the affines, but that of {doubts[0][0]} may be made up: {doubts[0][1]}. Give the "
                "true one with affine= where it is opened.",
            )

    def _moved(self, chosen: Fields, grid: Volume, move: Move, fills: Fields) -> Fields:
        flat = [key for key, value in chosen.items() if value._planar]
        if flat and not move.matrix[0, 0]:
            self._refuse(f"it would turn Z into the plane that the 2D fields {flat} lie in")
        return super()._moved(chosen, grid, move, fills)

    def _move(self, grid: Volume, rng: Any) -> Move:
        from nibabel import orientations

        if grid._affine is None:
            grid._geometry.require(self, grid._name)
            self._refuse(f"{grid._name} has no affine, so its orientation is unknown. Give vf.open an affine=")
        wanted = orientations.axcodes2ornt(self.codes)
        axes, signs = [0, 0, 0], [1, 1, 1]
        for old, (new, sign) in enumerate(
            orientations.ornt_transform(orientations.io_orientation(grid._affine), wanted)
        ):
            axes[2 - int(new)], signs[2 - int(new)] = 2 - old, int(sign)  # nibabel counts x, y, z
        size = tuple(grid._plan.shape[1 + axis] for axis in axes)
        starts = tuple(n - 1 if sign < 0 else 0 for n, sign in zip(size, signs, strict=True))
        return shift(starts, size, "kept", signs, axes)
