"""The check that volumes lie on one grid: refusing before a step treats them together, and warning on delivery."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.util.tree import entries
from voxfeed.util.warning import warn_once, warned_topics
from voxfeed.volume.advice import advice, is_turned_for_viewing
from voxfeed.volume.relating import ROUNDING, Grid, between, distance
from voxfeed.volume.volume import Volume

_OFF_ITS_IMAGE = "a label map off its image"


def common_grid(volumes: Mapping[Any, Volume], step: object) -> Volume:
    """The volume whose grid all share. A 2D field beside a 3D one has to line up in Y and X only."""
    key, reference = max(volumes.items(), key=_how_well_placed)
    for other_key, other in volumes.items():
        if other is not reference and not is_on_grid(reference, other):
            if reference._label_map > other._label_map and reference._planar == other._planar:
                key, reference, other_key, other = other_key, other, key, reference  # the advice moves the labels
            raise UsageError(
                f"{step} treats {key!r} ({reference._name}) and {other_key!r} ({other._name}) together, but "
                f"{_mismatch(key, reference, other_key, other)}"
            )
    return reference


def check_labels(sample: Any, *, same_size_only: bool = False) -> None:
    """Warns of a label map that lies on none of the sample's images.

    The user's code may well bring two sizes together, so it is checked only for what it cannot see.
    """
    if not isinstance(sample, Mapping | list | tuple) or _OFF_ITS_IMAGE in (warned_topics.get() or ()):
        return
    volumes = {key: value for key, value in entries(sample) if isinstance(value, Volume)}
    images = {key: volume for key, volume in volumes.items() if not volume._label_map}
    for label_key, label in volumes.items() if images else ():
        if label._label_map and not any(_may_go_with(image, label, same_size_only) for image in images.values()):
            key, image = max(images.items(), key=lambda item: _have_one_size(item[1], label))
            warn_once(
                _OFF_ITS_IMAGE,
                f"The label map {label_key!r} ({label._name}) does not lie on its image {key!r} ({image._name}): "
                f"{_mismatch(key, image, label_key, label)}",
            )
            return


def is_on_grid(a: Volume, b: Volume) -> bool:
    if not _have_one_size(a, b):
        return False
    first, second = a._geometry, b._geometry
    if first.affine is None or second.affine is None or a._planar != b._planar:
        return True
    if first.affine.tobytes() == second.affine.tobytes():
        return True
    factor = 1.0 if a._meta.get("unit") == b._meta.get("unit") else Grid.of(a).unit_factor(Grid.of(b))
    if distance(between(first.affine, second.affine, factor), np.eye(4), a._plan.shape[1:]) < ROUNDING:
        return True
    # Rounding stays rounding, however finely both are resampled.
    if first.source_size and first.source_size == second.source_size and np.allclose(first.to_source, second.to_source):
        matrix = between(first.source_affine, second.source_affine, factor)
        return distance(matrix, np.eye(4), first.source_size) < ROUNDING
    return False


def _how_well_placed(item: tuple[Any, Volume]) -> tuple[bool, ...]:
    geometry = item[1]._geometry
    return not item[1]._planar, geometry.affine is not None, geometry.has_spacing


def _have_one_size(a: Volume, b: Volume) -> bool:
    first = 2 if a._planar or b._planar else 1
    return a._plan.shape[first:] == b._plan.shape[first:]


def _may_go_with(image: Volume, label: Volume, same_size_only: bool) -> bool:
    """Steps may give them two resolutions on purpose. A photo that viewers turn was warned of when it was opened."""
    if _have_one_size(image, label):
        return is_on_grid(image, label)
    both = image._geometry, label._geometry
    if same_size_only or any(geometry.lost or geometry.tie for geometry in both) or is_turned_for_viewing(image, label):
        return True
    if all(geometry.place is None for geometry in both):
        return False
    grid, own = Grid.of(image), Grid.of(label)
    if (matrix := own.by_affines(grid)) is None or own.planar != grid.planar:
        return own.shows_part_of(grid)
    return own.fills(grid, matrix) and bool((np.diag(matrix) > 1e-3).all())


def _mismatch(key: Any, image: Volume, other_key: Any, other: Volume) -> str:
    if _have_one_size(image, other):
        matrix = Grid.of(other).by_affines(Grid.of(image))
        assert matrix is not None
        found = f"their affines differ, by up to {distance(matrix, np.eye(4), image._plan.shape[1:]):.3g} voxels"
    else:
        found = f"their shapes are {image.shape} and {other.shape}"
    return f"{found}. {advice(key, image, other_key, other)}"
