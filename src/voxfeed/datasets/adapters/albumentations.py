"""albumentations, which takes channels last, and boxes and points in the format that its pipeline declares.

Each box and point carries its number along in a last column, by which its own columns are found again.
"""

from typing import Any

import numpy as np

from voxfeed.datasets.opening import Kind, Kinds
from voxfeed.errors import UsageError
from voxfeed.formats.array import as_numpy, is_tensor
from voxfeed.util import compat
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.points import Points

_ROLES = {(3, False): "image", (3, True): "mask", (4, False): "volume", (4, True): "mask3d"}
_OWN_FORMATS = {"bboxes": "albumentations", "keypoints": "xyzas"}  # which its transforms take without a declaration


def call_albumentations(transform: Any, sample: dict[Any, Any], kinds: Kinds) -> Any:
    volumes = {key: kind for key, kind in kinds.items() if isinstance(kind, Kind)}
    names = _names(transform, volumes)
    given = {names[key]: _channels_last(sample[key], kind) for key, kind in volumes.items()}
    main = next(key for key, name in names.items() if name in ("image", "volume"))
    rows = [_Rows(name, transform, sample, kinds, volumes[main].shape[:-3:-1]) for name in _OWN_FORMATS]
    for each in rows:
        given |= each.given()
    result = transform(**given)
    sample = sample | {key: _channels_first(result[names[key]], kind, sample[key]) for key, kind in volumes.items()}
    for each in rows:
        sample |= each.taken_back(result, sample[main].shape[:-3:-1])
    return sample


def _is_mask(kind: Kind) -> bool:
    """A target is one too, since intensity steps must spare it."""
    return kind.label_map or kind.target


def _names(transform: Any, volumes: dict[Any, Kind]) -> dict[Any, str]:
    """The argument for each field. Further images and masks are declared to the pipeline, unless they are already."""
    if all(map(_is_mask, volumes.values())):
        raise UsageError(
            f"albumentations needs an image, and the sample's volumes are {list(volumes)}. Name it, as in "
            'vf.Dataset(items, volumes=["image"]).'
        )
    names: dict[Any, str] = {}
    for key, kind in sorted(volumes.items(), key=lambda item: item[0] not in _ROLES.values()):
        role = _ROLES[len(kind.shape), _is_mask(kind)]
        names[key] = f"{role} {key}" if role in names.values() else role
        if names[key] != role and names[key] not in compat.additional_targets(transform):
            transform.add_targets({names[key]: role})
    return names


def _channels_last(values: np.ndarray, kind: Kind) -> np.ndarray:
    if kind.label_map and values.dtype.kind in "iu" and values.itemsize > 2 and values.max() < 2**31:
        values = values.astype(np.int32)  # the widest that OpenCV has
    return values[0] if _is_mask(kind) and len(values) == 1 else np.ascontiguousarray(np.moveaxis(values, 0, -1))


def _channels_first(result: Any, kind: Kind, before: np.ndarray) -> np.ndarray:
    values = as_numpy(result)
    if values.ndim < before.ndim:
        values = values[None]
    elif not is_tensor(result) or (_is_mask(kind) and values.ndim == 3 and values.shape[-1] == len(before)):
        values = np.moveaxis(values, -1, 0)  # which ToTensorV2 does itself, except for a mask
    return np.ascontiguousarray(values, before.dtype if kind.label_map else None)


def _keeps_rows(kind: Annotations) -> bool:
    return isinstance(kind, Points) and kind._keep


class _Rows:
    """All of a sample's boxes, or all of its points. Sizes are (width, height)."""

    def __init__(self, name: str, transform: Any, sample: dict[Any, Any], kinds: Kinds, size: tuple[int, ...]) -> None:
        self._name, self._sample, self._size, self._are_boxes = name, sample, size, name == "bboxes"
        self._kinds = {
            key: kind
            for key, kind in kinds.items()
            if isinstance(kind, Annotations) and isinstance(kind, Boxes) == self._are_boxes
        }
        params = getattr(getattr(transform, "processors", {}).get(name), "params", None)
        self._is_declared, self._format = params is not None, params.format if params else _OWN_FORMATS[name]
        self._label_fields = list((params and params.label_fields) or ())

    def given(self) -> dict[str, Any]:
        if not (self._kinds or self._is_declared):
            return {}
        parts, first = [np.empty((0, 5 if self._are_boxes else len(self._format) + 1))], 0
        for key, kind in self._kinds.items():
            coordinates = self._sample[key].astype(np.float64)
            if self._are_boxes and coordinates.shape[1] == 6:
                raise UsageError(f"albumentations has no 3D boxes, which {key!r} holds. Use voxfeed's own transforms.")
            numbers = np.flatnonzero(self._sample[f"{key}_visible"] if _keeps_rows(kind) else np.ones(len(coordinates)))
            parts.append(np.column_stack([self._theirs(coordinates[numbers]), first + numbers]))
            first += len(coordinates)
        rows = np.concatenate(parts).astype(np.float32)
        return {self._name: rows} | {field: [0] * len(rows) for field in self._label_fields}

    def taken_back(self, result: dict[str, Any], size: tuple[int, ...]) -> dict[Any, Any]:
        if not self._kinds:
            return {}
        rows = np.asarray(result[self._name], np.float64)
        rows = rows.reshape(-1, rows.shape[-1] if rows.size else 5 if self._are_boxes else len(self._format) + 1)
        fields, first = dict[Any, Any](), 0
        for key, kind in self._kinds.items():
            before, numbers = self._sample[key], np.rint(rows[:, -1]).astype(np.int64) - first
            is_own = (numbers >= 0) & (numbers < len(before))
            numbers, first = numbers[is_own], first + len(before)
            coordinates = self._ours(rows[is_own], before[numbers], size)
            columns = {name: self._sample[f"{key}_{name}"] for name in kind._columns}
            if _keeps_rows(kind):
                found, firsts = np.unique(numbers, return_index=True)
                moved, coordinates, numbers = coordinates[firsts], before.astype(np.float64), np.arange(len(before))
                coordinates[found], columns["visible"] = moved, columns["visible"] * np.isin(numbers, found)
            whole = kind._like(coordinates, {name: values[numbers] for name, values in columns.items()})
            fields |= whole._cut((np.iinfo(np.int32).max, *size[::-1])).fields(key)
        return fields

    def _theirs(self, coordinates: np.ndarray) -> np.ndarray:
        if not self._are_boxes:
            columns = dict(zip("xyz", np.maximum(coordinates, 0).T, strict=False))
            return np.column_stack([columns.get(letter, np.zeros(len(coordinates))) for letter in self._format])
        low, high = np.hsplit(np.clip(coordinates, 0, self._size * 2), 2)
        pair = {"coco": (low, high - low), "yolo": ((low + high) / 2, high - low)}.get(self._format, (low, high))
        return np.hstack(pair) / (self._size * 2 if self._format in ("yolo", "albumentations") else 1)

    def _ours(self, rows: np.ndarray, before: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        if not self._are_boxes:
            columns = dict(zip("xyz", before.T, strict=False))
            columns |= {
                letter: values for letter, values in zip(self._format, rows.T, strict=False) if letter in columns
            }
            return np.column_stack(list(columns.values()))
        a, b = np.hsplit(rows[:, :4] * (size * 2 if self._format in ("yolo", "albumentations") else 1), 2)
        return np.hstack({"coco": (a, a + b), "yolo": (a - b / 2, a + b / 2)}.get(self._format, (a, b)))
