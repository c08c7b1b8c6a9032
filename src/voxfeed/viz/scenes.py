"""From a Volume, a sample or a batch to what is drawn: images, the label maps on them, and annotations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.opening import open
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume

_LABEL_NAME = re.compile("label|mask|seg|ink|target|truth|^gt$|^y$|pred", re.IGNORECASE)
_FEW_VALUES = 16
Fields = dict[Any, Any]


@dataclass
class Scene:
    title: str
    images: dict[Any, Volume] = field(default_factory=dict)
    labels: dict[Any, Volume] = field(default_factory=dict)
    annotations: list[tuple[Annotations, list[str]]] = field(default_factory=list)  # with a name for each row


def scenes_of(
    data: Any, label: Any, boxes: Any, spacing: Any, batched: bool | None, limit: int, points: Any = None
) -> list[Scene]:
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"show: limit={limit!r} must be a positive int.")
    is_list = isinstance(data, list) and bool(data) and all(isinstance(each, Mapping) for each in data)
    samples = [_fields(each) for each in (data[:limit] if is_list else [data])]
    label_keys = _chosen(samples, label, "label")
    marked = {Boxes: _chosen(samples, boxes, "boxes"), Points: _chosen(samples, points, "points")}
    if not is_list and (_is_batch(samples[0]) if batched is None else batched):
        samples = _unbatched(samples[0], limit)
    return [
        _scene(str(number) if len(samples) > 1 else "", sample, label_keys, marked, spacing)
        for number, sample in enumerate(samples)
    ]


def _fields(data: Any) -> Fields:
    if isinstance(data, Mapping):
        return dict(data)
    if not isinstance(data, list | tuple):
        return {"": data}
    if data and isinstance(data[0], Mapping):  # (batch, shapes)
        return dict(data[0])
    fields: Fields = {}
    for position, value in enumerate(data):  # as in (image, {"boxes": ...})
        fields.update(value if isinstance(value, Mapping) else {position: value})
    return fields


def _chosen(samples: list[Fields], choice: Any, argument: str) -> list[Any] | None:
    """The keys that `label=`, `boxes=` or `points=` picks. A value given there becomes a field."""
    if choice is None:
        return None
    if choice is False:
        return []
    if isinstance(choice, str | int):
        if any(choice not in sample for sample in samples):
            raise UsageError(f"show: {argument}={choice!r} is not one of the fields {list(samples[0])}.")
        return [choice]
    for sample in samples:
        sample[argument] = choice
    return [argument]


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _annotation_kind(key: Any, value: Any) -> type[Annotations] | None:
    if isinstance(value, Annotations):
        return type(value)
    if not (_is_array(value) and value.ndim == 2):
        return None
    is_float = "float" in str(value.dtype) and (value.shape[1] == 4 or key not in ("", 0, "image"))
    for kind, word, widths in (Boxes, "box", (4, 6)), (Points, "point", (2, 3)):
        if value.shape[1] in widths and (word in str(key).lower() or is_float):
            return kind
    return None


def _is_picture(key: Any, value: Any) -> bool:
    if isinstance(value, Volume):
        return True
    is_filled = _is_array(value) and value.ndim >= 2 and min(value.shape) > 0
    return is_filled and key != "corner" and not _annotation_kind(key, value)


def _is_batch(fields: Fields) -> bool:
    if any(isinstance(value, list) and value and _is_picture(key, value[0]) for key, value in fields.items()):
        return True
    first = next((value for key, value in fields.items() if _is_picture(key, value)), None)
    if first is None or isinstance(first, Volume) or first.ndim != 4:
        return first is not None and first.ndim == 5
    # (B, C, Y, X) or (C, Z, Y, X). Loaders give tensors, and collate plain values into lists and tensors.
    others = [value for key, value in fields.items() if not _is_picture(key, value)]
    if not is_tensor(first) or any(isinstance(v, str | int | float) or getattr(v, "ndim", 1) == 0 for v in others):
        return False
    if any(hasattr(value, "__len__") and len(value) == len(first) for value in others):
        return True
    return first.shape[1] <= 4 or first.shape[0] > 4


def _unbatched(fields: Fields, limit: int) -> list[Fields]:
    columns = {k: v for k, v in fields.items() if isinstance(v, list | tuple) or (_is_array(v) and v.ndim)}
    count = next((len(v) for key, v in columns.items() if len(v) and _is_picture(key, v[0])), 0)
    if not count:
        raise UsageError(f"show: none of the fields {list(fields)} holds a batch of images.")
    columns = {key: column for key, column in columns.items() if len(column) == count}
    return [fields | {key: column[at] for key, column in columns.items()} for at in range(min(count, limit))]


def _numpy(value: Any) -> np.ndarray:
    if is_tensor(value):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _is_label(key: Any, value: Any, is_first: bool) -> bool:
    if isinstance(value, Volume):
        return value.label_map
    named = bool(_LABEL_NAME.search(str(key)))
    if is_first and not named:
        return False
    values = np.unique(value.reshape(-1)[:: 1 + value.size // 200_000])
    return (named or len(values) <= _FEW_VALUES) and bool((values.astype(float) % 1 == 0).all())


def _as_volume(value: Any, image: Volume | None, spacing: Any) -> Volume:
    """A bare 3D array of up to four planes is (C, Y, X). More are slices, as a 2.5D sample's channels are."""
    if isinstance(value, Volume):
        return value
    axes = "ZYX" if value.ndim == 3 else None
    if value.ndim == 3 and not (image and value.shape == image.shape[1:]):
        if len(value) <= 4 or (image and image.ndim == 3 and value.shape[1:] == image.shape[1:]):
            axes = "CYX"
        elif value.shape[-1] in (3, 4):
            axes = "YXC"
    volume = open(value.view(np.uint8) if value.dtype == bool else value, axes=axes)
    if spacing is None:
        return volume
    return open(volume, spacing=tuple(spacing)[1 - volume.ndim :] if np.ndim(spacing) else spacing)


def _scene(title: str, sample: Fields, label_keys: list | None, marked: dict[Any, list | None], spacing: Any) -> Scene:
    kinds = {
        key: kind
        for kind, keys in marked.items()
        for key in ([k for k, v in sample.items() if _annotation_kind(k, v) is kind] if keys is None else keys)
    }
    pictures = {
        key: value if isinstance(value, Volume) else _numpy(value)
        for key, value in sample.items()
        if key not in kinds and _is_picture(key, value)
    }
    if not pictures or any(key not in pictures for key in label_keys or ()):
        found = {key: type(value).__name__ for key, value in sample.items()}
        raise UsageError(
            f"show draws a Volume, an array, a sample or a batch, and label= is an image too. Got {found}."
        )
    guessed = [key for at, (key, value) in enumerate(pictures.items()) if _is_label(key, value, at == 0)]
    labels = guessed if label_keys is None else label_keys
    scene = Scene(" ".join(filter(None, [title, *_captions(sample)])))
    for key in [key for key in pictures if key not in guessed and key not in labels]:
        scene.images[key] = _as_volume(pictures[key], None, spacing)
    image = next(iter(scene.images.values()), None)
    for key in labels:
        volume = _as_volume(pictures[key], image, spacing)
        if image is None or lies_on(volume, image):
            scene.labels[key] = volume
        elif label_keys:
            raise UsageError(
                f"show: the label map's shape {volume.shape} does not fit the image's {image.shape}. "
                "Put them on one grid first, with vf.Resample(like=)."
            )
        else:
            scene.images[key] = volume
    scene.annotations = [_named(kind, key, sample) for key, kind in kinds.items()]
    return scene


def lies_on(label: Volume, image: Volume) -> bool:
    """A 2D label map beside a 3D image lines up with Y and X."""
    return label._plan.shape[1:] == image._plan.shape[1:] or (label.ndim == 3 and label.shape[1:] == image.shape[-2:])


def _captions(sample: Fields) -> list[str]:
    """The first plain value, which is usually an id or a class."""
    plain = (
        f"{key}={value.item() if _is_array(value) else value}"
        for key, value in sample.items()
        if isinstance(value, str | int) or (_is_array(value) and value.ndim == 0 and "int" in str(value.dtype))
    )
    return list(plain)[:1]


def _named(kind: Any, key: Any, sample: Fields) -> tuple[Annotations, list[str]]:
    """The rows that can be seen, and their names."""
    value = sample[key]
    rows = value._visible() if isinstance(value, Annotations) else kind([])._like(_numpy(value), {})

    def column(name: str, default: Any, other: Any = None) -> np.ndarray:
        values = rows._columns.get(name, sample.get(f"{key}_{name}", other))
        return (
            _numpy(values) if values is not None and np.shape(values) == (len(rows),) else np.full(len(rows), default)
        )

    seen = column("visible", True).astype(bool) | (kind is Boxes)
    return rows._taken(seen, rows._coordinates[seen]), list(map(str, column("label", "", sample.get("labels"))[seen]))
