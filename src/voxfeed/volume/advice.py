"""What differs between two grids that should be one, and the step that is right for that."""

import math
from typing import Any

import numpy as np

from voxfeed.util.windows import Shape
from voxfeed.volume.relating import ROUNDING, Grid, distance, is_upright
from voxfeed.volume.volume import Volume

_NEARLY = 4 / 3  # sizes that are closer than this are more often cut or padded than scaled


def advice(key: Any, image: Volume, other_key: Any, other: Volume) -> str:
    """Sentences on how `other` lies to `image`, and on how to put it there."""
    grid, own = Grid.of(image), Grid.of(other)
    onto = f"vf.Resample(like={key!r})" if isinstance(key, str) else "vf.Resample(like=the_first)"
    for each in (own, grid):
        if each._geometry.lost:
            return f"Before that, {each._geometry.lost[0]} changed the size of {each._name}. Have it treat both alike."
    if is_turned_for_viewing(image, other):
        return "Viewers turn just one of them, by its EXIF orientation. To read it as they do, give display=True."
    matrix = own.by_affines(grid) if own.planar == grid.planar else None
    if matrix is None and own._geometry.has_source_of(grid._geometry):
        return f"They have one source, but went through different steps. Bring them together with {onto}."
    if matrix is None:
        return by_sizes(grid, other_key, other, onto)
    if found := own.made_up(grid, image._label_map or other._label_map):
        wrong, right = (other_key, key) if found[0] is own else (key, other_key)
        said = f"The affine of {wrong!r} may be made up: {found[1]}."
        if own.size == grid.size:
            return f"{said} {to_share_an_affine(wrong, right)}"
        return f"{said} Give the true one with affine= where it is opened. {by_sizes(grid, other_key, other, onto)}"
    if not own.meets(grid.size, matrix):
        shared = f" {to_share_an_affine(other_key, key)}" * (own.size == grid.size)
        return f"By their affines they do not meet, so {onto} would give only fill. Check the files.{shared}"
    return f"By their affines, {other_key!r} {_by_matrix(grid, own, matrix)}. Put them on one grid first, with {onto}."


def to_share_an_affine(wrong: Any, right: Any) -> str:
    in_dataset = f"give the dataset affine={{{wrong!r}: {right!r}}}, or " * isinstance(right, str)
    return f"If they match voxel for voxel, {in_dataset}open it with vf.open(path, affine=the_other_volume)."


def is_turned_for_viewing(image: Volume, other: Volume) -> bool:
    return image._meta.get("exif_orientation") != other._meta.get("exif_orientation")


def _by_matrix(grid: Grid, own: Grid, matrix: np.ndarray) -> str:
    """`matrix` takes an index of `grid` to one of `own`."""
    linear = matrix[:3, :3]
    if not is_upright(matrix, grid.size):
        columns = linear * np.array(own.spacing)[:, None]
        cosine = (np.abs(columns).max(axis=0) / np.linalg.norm(columns, axis=0)).min()
        return f"is another view, at {math.degrees(math.acos(min(cosine, 1))):.3g} degrees"
    axes = np.abs(linear).argmax(axis=0)
    steps, found = linear[axes, (0, 1, 2)], []
    if axes.tolist() != [0, 1, 2]:
        found.append("has its axes in another order, as another view does")
    if (steps < 0).any():
        found.append(f"is flipped along {_letters(steps < 0)}")
    if (np.abs(np.abs(steps) - 1) * grid.size >= ROUNDING).any():
        found.append(f"is at another scale, with voxels {_numbers(1 / np.abs(steps[grid.planar :]))} times as large")
    if found:
        return " and ".join(found)
    if distance(matrix, np.eye(4), grid.size) < ROUNDING:
        return _far_end(grid.size, own.size)
    return f"is shifted by {_numbers(-matrix[:3, 3])} voxels along (Z, Y, X)"


def by_sizes(grid: Grid, key: Any, other: Volume, onto: str | None = None) -> str:
    """Without two affines. `onto` is the call to Resample, unless that is what asks."""
    own = Grid.of(other)
    first = int(grid.planar or own.planar)
    size, sizes, keys = grid.size[first:], own.size[first:], "" if key is None else f", keys=[{key!r}]"
    name, resize = "it" if key is None else repr(key), f"vf.Resize({size}{keys})"
    if own.planar and not grid.planar and onto and size == sizes:
        return "One is a 2D image and the other a volume."
    if sorted(size) == sorted(sizes):
        return (
            f'The axes of {name} seem to be in another order. Name them with axes=, as in axes="{"XYZ"[: len(size)]}".'
        )
    has_spacings = own._geometry.has_spacing and grid._geometry.has_spacing
    spacing = np.multiply(grid.spacing, own.unit_factor(grid))[first:]
    has_its_voxels = has_spacings and np.allclose(own.spacing[first:], spacing, rtol=1e-3, atol=0)
    if has_its_voxels or (not has_spacings and seems_padded(grid, other)):
        ends = list(zip("zyx"[first:], size, sizes, strict=True))
        crop = ", ".join(f"{letter}=(0, {n})" for letter, n, m in ends if m > n)
        pad = ", ".join(f"{letter}=(0, {n - m})" for letter, n, m in ends if m < n)
        calls = " and ".join(f"vf.{step}({spans}{keys})" for step, spans in (("Crop", crop), ("Pad", pad)) if spans)
        # A round length is as good as proof. Otherwise, say what the usual step would do.
        is_round = all(max(n, m) % 16 == 0 for _, n, m in ends if n != m)
        stretches = f" {onto} would stretch it." if onto and not (is_round or has_spacings) else ""
        return (
            f"It seems that {name} {_far_end(size, sizes)}. If their first voxels match, use {calls}.{stretches} "
            f"Only if it was scaled to show the same region, use {resize}."
        )
    if onto and (spans_agree(own, grid, first) if own.is_measured or grid.is_measured else _is_scaled(size, sizes)):
        return f"It seems that {name} shows the same region at another scale. Put them on one grid first, with {onto}."
    then = f", and use {onto}" if onto else ""
    return (
        "Without an affine for each, nothing says where one lies in the other. Give the true spacing= or affine= where "
        f"they are opened{then}; or, if both show the same region, use {resize}."
    )


def spans_agree(own: Grid, other: Grid, first: int) -> bool:
    """To half a voxel, from axis `first` on."""
    spacing = np.multiply(other.spacing, own.unit_factor(other))
    differences = np.abs(np.multiply(own.size, own.spacing) - other.size * spacing)
    return bool((differences <= 0.501 * np.maximum(own.spacing, spacing))[first:].all())


def seems_padded(grid: Grid, other: Volume) -> bool:
    """Whether the two sizes speak for padding, as to whole chunks, more than for a scale."""
    first = int(grid.planar or other._planar)
    shape, chunk = other._plan.shape[1:], (other._plan.grain or other._plan.shape)[1:]
    is_chunked = chunk != shape or "zarr" in str(other._meta.get("format"))
    differing = [(n, m, c) for n, m, c in list(zip(grid.size, shape, chunk, strict=True))[first:] if n != m]
    if all(_is_a_level(n, m) for n, m, _ in differing) or len({n < m for n, m, _ in differing}) > 1:
        return False
    return all(1 / _NEARLY < n / m < _NEARLY or (is_chunked and m % c == 0 and 0 < m - n < c) for n, m, c in differing)


def _is_a_level(n: int, m: int) -> bool:
    """Of a pyramid: one is a whole factor of the other, rounded either way."""
    small, large = sorted((n, m))
    return (factor := round(large / small)) > 1 and abs(large - factor * small) < factor


def _is_scaled(size: Shape, other: Shape) -> bool:
    pairs = [(n, m) for n, m in zip(size, other, strict=True) if n != m]
    ratio = max(pairs)[0] / max(pairs)[1]
    is_even = len(pairs) > 1 and all(abs(n - m * ratio) <= max(ratio, 1) for n, m in pairs)
    return is_even or all(_is_a_level(n, m) for n, m in pairs)


def _far_end(size: Shape, other: Shape) -> str:
    more = np.subtract(other, size)
    kind = "is padded" if (more >= 0).all() else "is cut short" if (more <= 0).all() else "has another length"
    return f"{kind} at the far end of {_letters(more != 0)}"


def _letters(chosen: np.ndarray) -> str:
    return " and ".join(letter for letter, is_chosen in zip("ZYX"[-len(chosen) :], chosen, strict=True) if is_chosen)


def _numbers(values: np.ndarray) -> str:
    return f"({', '.join(f'{round(value, 3) + 0:.4g}' for value in values.tolist())})"
