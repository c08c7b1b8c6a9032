"""Putting a Volume on another grid, by the best evidence: two affines, a common source, or else their edges."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.length_units import unit_meta
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Shape
from voxfeed.volume.advice import by_sizes, seems_padded, spans_agree, to_share_an_affine
from voxfeed.volume.geometry import Gap, mapped_gaps
from voxfeed.volume.moves import Fill, Move, shift
from voxfeed.volume.relating import ROUNDING, Grid, distance, stretch
from voxfeed.volume.volume import Volume

_NEARLY_WHOLE = 0.02  # of a voxel
_IDENTITY = np.eye(4)


@dataclasses.dataclass(frozen=True)
class Onto:
    """The ways of a sample's `volumes` onto `target`. `key` is the target's field, if it is one of the sample."""

    target: Grid
    volumes: dict[Any, Volume]
    key: Any
    step: Hashable

    def volume(self, volume: Volume, fill: Fill, refined: Callable[[Move], Move]) -> Volume:
        """`refined` chooses how a move interpolates."""
        guide = self._guide(volume)
        if move := self.move(guide, is_flat=volume._planar or self.target.planar):
            step = (self.step, self.target, Grid.of(guide))
            gaps = [] if move.resize or volume._plan.is_view else _gaps(Grid.of(guide), self.target, move.matrix)
            volume = _bridging(refined(move), [gap for gap in gaps if gap[0] >= volume._planar], volume, fill, step)
        return self._arrived(volume)

    def move(self, volume: Volume, is_flat: bool) -> Move | None:
        """None for a volume that is on the grid already. `is_flat` says that 2D fields are to follow."""
        own, target = Grid.of(volume), self.target
        keeps_z = own.planar or target.planar
        size = (own.size[0], *target.size[1:]) if keeps_z else target.size
        found = by_affines = own.by_affines(target)
        if found is None:
            found = own.by_places(target) if self._began_on_it(own) else None
            if found is None or distance(found[keeps_z:], stretch(own.size, size)[keeps_z:], size) < 1e-6:
                if found is None:
                    self._check_edges(volume, own, int(keeps_z))
                return None if own.size == size else Move(stretch(own.size, size)[None], size, resize=True)
        is_rounding = own.size == size and distance(found[keeps_z:], _IDENTITY[keeps_z:], size) < ROUNDING
        matrix = _tidied(found, size)
        if is_flat and np.abs([*matrix[0, 1:3] * size[1:], *matrix[1:3, 0] * size[0]]).max() > ROUNDING:
            raise UsageError(
                f"{self.step}: the planes of {volume._name} are tilted against those of like=, so 2D fields cannot "
                "follow."
            )
        if is_rounding:
            return None
        if keeps_z:
            matrix[0] = (1, 0, 0, 0)
        if by_affines is not None:
            self._check_affines(volume, own, own.meets(size, matrix))
        return Move(matrix[None], size)

    def _guide(self, volume: Volume) -> Volume:
        """A field that knows nothing of the target lies where another of its shape does."""
        geometry, target = volume._geometry, self.target._geometry
        if geometry.affine is not None or geometry.has_source_of(target):
            return volume
        alike = [
            other
            for other in self.volumes.values()
            if other.shape[1 - volume.ndim :] == volume.shape[1:]
            and (not geometry.has_spacing or set(volume.spacing) == {1} or other.spacing == volume.spacing)
        ]
        related = [other for other in alike if other._geometry.has_source_of(target)]
        if related or Grid.of(volume).is_measured:
            return related[0] if related else volume
        return next((other for other in alike if Grid.of(other).is_measured), volume)

    def _began_on_it(self, own: Grid) -> bool:
        """Two fields of one size are one grid. If they still have one size, a step may have been meant to mend them."""
        a, b = own._geometry, self.target._geometry
        is_partner = self.key is not None and a.source_size == b.source_size and own.size != self.target.size
        is_lost = a.lost or b.lost or not a.source_size
        return own.planar == self.target.planar and (a.has_source_of(b) or (is_partner and not is_lost))

    def _key_of(self, volume: Volume) -> Any:
        return next((key for key, each in self.volumes.items() if each is volume and len(self.volumes) > 1), None)

    def _check_affines(self, volume: Volume, own: Grid, meets: bool) -> None:
        has_labels = any(each._label_map or each._target for each in self.volumes.values())
        if found := own.made_up(self.target, has_labels):
            keys = (self._key_of(volume), self.key) if found[0] is own else (self.key, self._key_of(volume))
            shared = to_share_an_affine(*(keys if None not in keys else (0, 0))) * (own.size == self.target.size)
            warn_once(
                "a made-up affine",
                f"{self.step} moves {volume._name} by the affines, but that of {found[0]._name} may be made up: "
                f"{found[1]}. Give the true one with affine= where it is opened. {shared}".rstrip(),
            )
        elif not meets:
            warn_once(
                "outside the grid",
                f"By their affines, {volume._name} lies outside the grid of like=, so Resample gives only fill. If an "
                "affine is wrong, give vf.open the right affine=.",
            )

    def _check_edges(self, volume: Volume, own: Grid, first: int) -> None:
        """Edges are about to be aligned. What speaks against that is refused, and what casts doubt on it is said."""
        target, doubt = self.target, None
        has_its_size = own.size[first:] == target.size[first:]
        for grid in () if has_its_size else (own, target):
            grid._geometry.require(self.step, grid._name)
            doubt = f"{grid._geometry.loss(grid._name)}." if grid._geometry.lost else doubt
        measured = own.is_measured + target.is_measured
        if measured > has_its_size and not spans_agree(own, target, first):
            ours, theirs = (np.multiply(grid.size, grid.spacing)[first:].round(4).tolist() for grid in (own, target))
            raise UsageError(
                f"{self.step}: {volume._name} spans {ours} and like= spans {theirs}. "
                + by_sizes(target, self._key_of(volume), volume)
            )
        is_mended = has_its_size and own._geometry.source_size != target._geometry.source_size
        if is_mended or (not has_its_size and own._geometry.has_spacing and target._geometry.has_spacing):
            return
        if not own.shows_part_of(target):
            doubt = (
                "steps have cropped, padded or turned one of them otherwise than the other. If both began on one grid, "
                "open both with affine=numpy.eye(4). If both show the same region now, use vf.Resize with keys=."
            )
        elif not has_its_size and (volume._label_map or volume._target):
            is_turned = sorted(own.size[first:]) == sorted(target.size[first:])
            if is_turned or seems_padded(target, volume):
                doubt = f"their sizes are {own.size[first:]} and {target.size[first:]}. "
                doubt += by_sizes(target, self._key_of(volume), volume)
        if doubt:
            message = f"{self.step} aligns the edges of {volume._name} with those of {target._name}, but {doubt}"
            warn_once("aligned edges", message)

    def _arrived(self, volume: Volume) -> Volume:
        """With exactly the target's geometry and unit, as far as it has its axes."""
        target, own, meta = self.target, Grid.of(volume), volume._meta
        if volume._planar != target.planar:
            spacing = (own.spacing[0], *np.multiply(target.spacing[1:], own.unit_factor(target)).tolist())
            geometry = volume._geometry.but(spacing=spacing, has_spacing=target._geometry.has_spacing)
            return volume._but(geometry=geometry)
        if target._unit or not target._geometry.has_spacing:
            meta = {name: value for name, value in meta.items() if name != "unit"} | unit_meta(target._unit)
        is_there = (own.size, own.spacing, own.affine) == (target.size, target.spacing, target.affine)
        key = volume._key if is_there else volume._key and (volume._key, target)
        return volume._but(geometry=target._geometry, meta=meta, key=key)


def _gaps(grid: Grid, target: Grid, matrix: np.ndarray) -> list[Gap]:
    """In the target's indices, the slivers that a coarser spacing rounded off at the edges which it still has."""
    own, size, to_target = grid._geometry, target.size, np.linalg.inv(matrix)
    frames = mapped_gaps([(axis, -0.5, n - 0.5) for axis, n in enumerate(grid.size)], to_target)
    noted = mapped_gaps(own.gaps, to_target @ np.linalg.inv(own.to_source)) if own.gaps else []
    gaps = []
    for (axis, *ends), sign in itertools.product(frames, (-1, 1)):
        # Positions are multiplied by the side's sign, so that they grow outwards.
        opposite, edge = sorted(sign * end for end in ends)
        start, stop = sorted((sign * -0.5, sign * (size[axis] - 0.5)))
        side = [(sign * kept, sign * true) for at, kept, true in noted if at == axis and sign * (true - kept) > 0]
        # A saved or rebuilt volume has no notes, but the grid that it was made from can be recognised.
        is_aligned = abs(opposite - start) < _NEARLY_WHOLE and not own.has_source_of(target._geometry)
        if is_aligned and 0 < stop - edge <= np.abs(to_target[axis, :3]).max() / 2 + 1e-6:
            side.append((edge, stop))
        if side and opposite < min(side)[0] <= edge + 1e-6:
            kept, true = min(side)
            for later in sorted(side):
                true = max(true, later[1]) if later[0] <= true + 1e-6 else true
            gaps.append((axis, sign * kept, sign * true))
    return gaps


def falls_short(own: Grid, target: Grid) -> bool:
    """Whether, by their affines, the one is the other at a spacing that has rounded an edge off."""
    return (matrix := own.by_affines(target)) is not None and bool(_gaps(own, target, matrix))


def _tidied(matrix: np.ndarray, size: Shape) -> np.ndarray:
    """Undoes the rounding in headers: an axis that all but moves by whole voxels does, and all but no slant is none."""
    errors = np.abs(matrix - matrix.round()) * (*size, 1)
    return np.where((errors.sum(axis=1, keepdims=True) <= _NEARLY_WHOLE) | (errors < 1e-6), matrix.round(), matrix)


def _bridging(move: Move, gaps: Sequence[Gap], volume: Volume, fill: Fill, step: Hashable) -> Volume:
    """Moves the volume, and repeats its last voxels across the gaps, where fill would lose slices of the image."""
    held, shown = np.array([[0, 0, 0], move.size]), np.array([[0, 0, 0], move.size])
    for axis, kept, true in gaps:
        is_far = true > kept
        inner, outer = (math.ceil(end + (-1e-4 if is_far else 1e-4)) for end in (kept, true))
        if inner != outer and 0 < inner < move.size[axis]:
            held[int(is_far), axis], shown[int(is_far), axis] = inner, min(max(outer, 0), move.size[axis])
    if (held == shown).all() or (held[1] <= held[0]).any():
        return move.volume(volume, fill, step)
    sizes = [tuple((box[1] - box[0]).tolist()) for box in (held, shown)]
    matrices = move.matrices @ shift(held[0], sizes[0]).matrix
    volume = dataclasses.replace(move, matrices=matrices, size=sizes[0]).volume(volume, fill, step)
    volume = shift(shown[0] - held[0], sizes[1], "wall").volume(volume, "edge", "across gaps")
    return shift(-shown[0], move.size, "wall").volume(volume, fill, "beyond gaps")
