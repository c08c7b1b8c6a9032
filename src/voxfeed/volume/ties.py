"""Fields that span one extent on different grids, as those of a patch cut with `on=` do, and how they move together."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.util.windows import Shape
from voxfeed.volume.displacement import DisplacementField
from voxfeed.volume.geometry import Tie
from voxfeed.volume.grids import common_grid, is_on_grid
from voxfeed.volume.moves import Move
from voxfeed.volume.volume import Volume


def tied(volume: Volume, group: str, leads: bool) -> Volume:
    return volume._but(geometry=volume._geometry.but(tie=Tie(group, leads)))


def leading_grid(volumes: Mapping[Any, Volume], step: object) -> Volume:
    """The volume in whose voxels a step is measured. Each other one is tied to it, or on the grid of one that is."""
    ties = {key: tie for key, volume in volumes.items() if (tie := volume._geometry.tie)}
    if not ties:
        return common_grid(volumes, step)
    first = max(ties, key=lambda key: (ties[key].leads, not volumes[key]._planar, math.prod(volumes[key].shape[1:])))
    group = [volumes[key] for key, tie in ties.items() if tie.group == ties[first].group]
    for key, volume in volumes.items():
        if volume not in group and not any(is_on_grid(volume, other) for other in group):
            common_grid({first: volumes[first], key: volume}, step)  # which says what differs
    return volumes[first]


def followed(move: Move, lead: Volume, volume: Volume, keeps_ratio: bool = True) -> Move:
    """The lead's move, in the voxels of another. Without `keeps_ratio`, a resize gives it the lead's new size."""
    before, own = lead._plan.shape[1:], volume._plan.shape[1:]
    own = (before[0], *own[1:]) if volume._planar else own
    if own == before:
        return move
    if move.exact:
        return _shifted(move, before, own)
    scale = np.divide(own, before)
    size = tuple([max(1, _rounded(n * s)) for n, s in zip(move.size, scale, strict=True)])
    if not keeps_ratio:
        size = (size[0], *move.size[1:]) if lead._planar else move.size
    after, old = np.divide(size, move.size), move.matrices
    matrices = old.copy()
    matrices[:, :3, :3] = linear = old[:, :3, :3] * (scale[:, None] / after)
    edges = old[:, :3, 3] + (1 - old[:, :3, 0] - old[:, :3, 1] - old[:, :3, 2]) / 2  # where the first corner lies
    matrices[:, :3, 3] = edges * scale - (1 - linear[..., 0] - linear[..., 1] - linear[..., 2]) / 2
    return dataclasses.replace(move, matrices=matrices, size=size, bend=move.bend and _scaled(move.bend, after))


def _shifted(move: Move, before: Shape, own: Shape) -> Move:
    """Each end of the frame goes to the nearest edge of its own voxels."""
    matrices, size = move.matrices.copy(), [0, 0, 0]
    for source, (*signs, start) in enumerate(move.matrix[:3].tolist()):
        axis = [abs(sign) for sign in signs].index(1)
        length, scale = move.size[axis], own[source] / before[source]
        low = start if signs[axis] > 0 else start + 1 - length
        first, stop = _rounded(low * scale), _rounded((low + length) * scale)
        first = min(first, max(stop, 1) - 1)
        size[axis] = max(1, stop - first)
        # The patches of a block differ by flips and turns of their whole frame, and in nothing else.
        matrices[:, source, 3] = first + (matrices[:, source, :3].sum(axis=1) < 0) * (size[axis] - 1)
    return dataclasses.replace(move, matrices=matrices, size=tuple(size))


def _scaled(bend: DisplacementField, scale: np.ndarray) -> DisplacementField:
    """In real arithmetic, which rounds alike for one patch and for a block."""
    shifts = bend.vectors * (0.5 / scale - 0.5)
    phases = (shifts[..., 0] + shifts[..., 1] + shifts[..., 2])[..., None]
    cos, sin, real, imaginary = np.cos(phases), np.sin(phases), bend.amplitudes.real, bend.amplitudes.imag
    parts = np.stack([(real * cos - imaginary * sin) * scale, (real * sin + imaginary * cos) * scale], axis=-1)
    return DisplacementField(bend.vectors / scale, parts.view(complex)[..., 0])


def _rounded(value: float) -> int:
    return math.floor(value + 0.5)
