"""Checks that volumes lie on the same grid of voxels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.volume.volume import Volume

TOLERANCE = 0.02  # of a voxel, anywhere in the volume: headers round their geometry


@dataclass(frozen=True)
class Grid:
    """Where a volume's voxels lie, as a plain value. Size and spacing are (z, y, x), in 2D too."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    affine: tuple[tuple[float, ...], ...] | None
    planar: bool
    _tag = Tag("Grid", "size", "spacing", "affine", "planar")

    @classmethod
    def of(cls, volume: Volume) -> "Grid":
        affine = None if volume._affine is None else tuple(map(tuple, volume._affine.tolist()))
        return cls(volume._plan.shape[1:], volume._spacing, affine, volume._planar)

    @property
    def matrix(self) -> np.ndarray | None:
        return None if self.affine is None else np.array(self.affine)

    @property
    def is_measured(self) -> bool:
        """Whether the size of a voxel is known."""
        return self.affine is not None or any(step != 1 for step in self.spacing[self.planar :])


def common_grid(volumes: Mapping[Any, Volume], step: object) -> Volume:
    """The volume whose grid all share. A 2D field beside a 3D one has to line up in Y and X only."""
    key, reference = max(volumes.items(), key=lambda item: (not item[1]._planar, item[1]._affine is not None))
    for other_key, other in volumes.items():
        if other is not reference and (difference := _difference(reference, other)):
            raise UsageError(
                f"{step} treats {key!r} ({reference._name}) and {other_key!r} ({other._name}) together, but "
                f"{difference}. Put them on one grid first, with vf.Resample(like=)."
            )
    return reference


def is_on_grid(volume: Volume, other: Volume) -> bool:
    return not (_difference(volume, other) if other._planar else _difference(other, volume))


def _difference(reference: Volume, other: Volume) -> str | None:
    if reference.shape[1 - other.ndim :] != other.shape[1:]:
        return f"their shapes are {reference.shape} and {other.shape}"
    a, b = reference._affine, other._affine
    if a is None or b is None or reference._planar != other._planar or a.tobytes() == b.tobytes():
        return None
    gap = np.abs(a - b)[:3] @ [*np.subtract(other._plan.shape[:0:-1], 1), 1]
    if gap.max() <= TOLERANCE * min(reference.spacing):
        return None
    return f"their affines differ, by up to {gap.max():.3g} in world units"
