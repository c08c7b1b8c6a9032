"""MONAI and TorchIO. The axes stay (C, Z, Y, X), so their affines take the index in that order: (y, x, z) in 2D."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.datasets.opening import Kind, Kinds, Opening
from voxfeed.formats.array import as_numpy
from voxfeed.volume.geometry import XYZ

_ORDERS = {4: [0, 1, 2, 3], 3: [1, 2, 0, 3]}  # their axes among (z, y, x, 1), by the length of a shape
_ROUNDING = 0.1  # of a voxel, anywhere in the volume


def call_monai(transform: Any, sample: dict[Any, Any], kinds: Kinds) -> Any:
    meta_tensor = sys.modules["monai"].data.MetaTensor
    volumes = {key: kind for key, kind in kinds.items() if isinstance(kind, Kind)}
    affines = _affines(volumes)
    for key, kind in volumes.items():
        # Of a 2D image MONAI takes the first two rows and columns, which say nothing of a tilted plane.
        if len(kind.shape) == 3 and (affines[key][2, :2].any() or affines[key][:2, 2].any()):
            affines[key] = np.diag([*kind.geometry.spacing[1:], 1.0, 1.0])

    def taken_back(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        found = {key: (part[key], part[key].affine) for key in volumes if isinstance(part.get(key), meta_tensor)}
        return {**part, **_revived(found, volumes, affines)}

    result = transform(sample | {key: meta_tensor(sample[key], affine=affines[key].copy()) for key in volumes})
    return [taken_back(part) for part in result] if isinstance(result, list) else taken_back(result)


def call_torchio(transform: Any, sample: dict[Any, Any], kinds: Kinds) -> Any:
    torchio = sys.modules["torchio"]
    volumes = {key: kind for key, kind in kinds.items() if isinstance(kind, Kind)}
    included, labels = (getattr(transform, name, None) or () for name in ("include", "label_keys"))
    if any(key not in volumes and sample.get(key) is not None for key in included):
        return transform(sample)  # of plain arrays, it makes images itself
    if sizes := [volumes[key].shape[1:] for key in included if key in volumes]:  # it would refuse any other in passing
        volumes = {key: kind for key, kind in volumes.items() if kind.shape[1:] in sizes}
    affines, images = _affines(volumes), {}
    for key, kind in volumes.items():
        given = {
            "tensor": sample[key] if len(kind.shape) == 4 else sample[key][..., None],
            "affine": affines[key].copy(),
        }
        if kind.target:  # its intensity steps spare any other type
            images[key] = torchio.Image(type="target", **given)
        else:
            images[key] = (torchio.LabelMap if kind.label_map or key in labels else torchio.ScalarImage)(**given)
    result = dict(transform(torchio.Subject(sample | images)))
    found = {}
    for key, image in result.items():
        if isinstance(image, torchio.Image) and key not in volumes:
            result[key] = image.data
        elif isinstance(image, torchio.Image):
            is_flat = len(volumes[key].shape) == 3 and image.data.shape[-1] == 1
            found[key] = image.data[..., 0] if is_flat else image.data, image.affine
    return result | _revived(found, volumes, affines)


def _affines(volumes: Mapping[Any, Kind]) -> dict[Any, np.ndarray]:
    """Volumes on one grid get the very same, since TorchIO takes a header's rounding for a difference."""
    affines: dict[Any, np.ndarray] = {}
    for key, kind in sorted(volumes.items(), key=lambda item: item[1].geometry.affine is None):
        geometry, order = kind.geometry, _ORDERS[len(kind.shape)]
        if geometry.affine is None:
            affine = np.diag(np.array([*geometry.spacing, 1.0])[order])
        else:
            affine = geometry.affine[:, XYZ[1][0]][:, order]
        far = np.array([*kind.shape[1:], 1, 1][:4])
        for other, known in affines.items():
            is_unknown = geometry.affine is None and all(step == 1 for step in geometry.spacing)
            is_near = (np.abs(known - affine) @ far).max() < _ROUNDING * min(geometry.spacing)
            if volumes[other].shape[1:] == kind.shape[1:] and (is_unknown or is_near):
                affine = known
                break
        affines[key] = affine
    return affines


def _revived(found: Mapping[Any, tuple[Any, Any]], volumes: Mapping[Any, Kind], affines: Mapping[Any, Any]) -> Any:
    """Volumes of their arrays, each moved as its affine has changed."""
    arrays, kinds = {}, {}
    for key, (values, affine) in found.items():
        arrays[key], kinds[key] = as_numpy(values), (kind := volumes[key])
        if values.ndim == len(kind.shape):
            order, matrix = _ORDERS[values.ndim], np.eye(4)
            matrix[np.ix_(order, order)] = np.linalg.solve(affines[key], as_numpy(affine))
            matrix = np.where(np.abs(matrix - matrix.round()) < 1e-9, matrix.round(), matrix)
            if values.ndim == 3:
                matrix[0] = matrix[:, 0] = (1, 0, 0, 0)
            geometry = kind.geometry if (matrix == np.eye(4)).all() else kind.geometry.moved(matrix[None], False)
            kinds[key] = kind._replace(shape=(kind.shape[0], *values.shape[1:]), geometry=geometry)
    return Opening().lazy(arrays, dict(kinds))
