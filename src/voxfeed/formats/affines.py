"""What holds for the affine of any format: it is invertible, and it agrees with the spacing."""

import dataclasses
import math
import warnings

import numpy as np

from voxfeed.errors import VoxfeedWarning
from voxfeed.formats.reader import Header

NO_ORIENTATION = "its header gives no orientation"
UNEVEN = "its slices are unevenly spaced, so it misplaces the inner ones"
_ROUNDING = 1e-6
_SIZE_TOLERANCE = 5e-3


def is_usable(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.det(affine[:3, :3]))


def completed(affine: np.ndarray, depth: int) -> np.ndarray:
    """The step along Z of a single slice may be left at 0. It becomes the normal."""
    if depth > 1 or affine[:3, 2].any() or not (normal := np.cross(affine[:3, 0], affine[:3, 1])).any():
        return affine
    affine = affine.copy()
    affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def spacing_of(affine: np.ndarray, stated: tuple[float, ...]) -> tuple[float, ...]:
    """The (z, y, x) steps of an affine, in the `stated` numbers where those say the same.

    Where slices are sheared, as by a tilted gantry, the distance between their planes is a right step too.
    """
    steps = [math.hypot(*column) for column in affine[:3, 2::-1].T.tolist()]
    for axis, given in enumerate(stated):
        if math.isclose(given, steps[axis], rel_tol=_ROUNDING) or math.isclose(
            given, 1 / math.hypot(*np.linalg.inv(affine[:3, :3])[2 - axis]), rel_tol=_ROUNDING
        ):
            steps[axis] = given
    return tuple(steps)


def disagreement(stated: tuple[float, ...], steps: tuple[float, ...], depth: int) -> str | None:
    """The doubt, if a header's spacing and its affine's differ by more than rounding. One slice's Z does not count."""
    first = int(depth == 1)
    if all(abs(a / b - 1) <= _SIZE_TOLERANCE for a, b in zip(stated[first:], steps[first:], strict=True)):
        return None
    a, b = (", ".join([f"{step:.4g}" for step in spacing]) for spacing in (stated, steps))
    return f"its header gives a spacing of ({a}) and an affine with steps of ({b})"


def is_of_spacing(doubt: str | None) -> bool:
    """Whether the doubt falls on the size of the voxels too. Such a clause says so by that word."""
    return doubt is not None and "spacing" in doubt.lower()


def with_sound_geometry(name: str, header: Header) -> Header:
    """What is damaged is dropped. A refusal would keep the user from the voxels, and from giving the right geometry."""
    spacing = tuple([step if 0 < step < math.inf else 1.0 for step in header.spacing])
    is_sound = spacing == tuple(header.spacing)
    if is_sound and header.affine is None:
        return header
    if is_sound and is_usable(affine := completed(np.asarray(header.affine, float), header.shape[1])):
        if (steps := spacing_of(affine, spacing)) == spacing and (affine == header.affine).all():
            return header
        doubt = header.doubt or disagreement(spacing, steps, header.shape[1])
        return dataclasses.replace(header, spacing=steps, affine=affine, doubt=doubt)
    warnings.warn(
        f"{name}: its geometry is damaged, so it has no affine and a spacing of {spacing}. "
        "Give the right one with affine= or spacing=.",
        VoxfeedWarning,
        stacklevel=2,
    )
    return dataclasses.replace(header, spacing=spacing, affine=None, doubt=None)
