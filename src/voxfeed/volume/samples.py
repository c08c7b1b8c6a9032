"""Samples in their two forms: lazy, with Volumes and annotations, and rendered, with arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.util.tree import is_builtin, leaves, replaced
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.volume import Volume


def volumes_in(sample: Any) -> list[Volume]:
    return [value for value in leaves(sample) if isinstance(value, Volume)]


def refuse_nested(fields: Any, step: object) -> None:
    """Steps act on fields. A Volume deeper down would silently stay where it is while the others move."""
    for key, value in fields.items():
        if is_builtin(value) and any(isinstance(leaf, Volume | Annotations) for leaf in leaves(value)):
            raise UsageError(
                f"{step}: the field {key!r} holds volumes, boxes or points inside a {type(value).__name__}. Give each "
                "a field of its own, or join them with vf.concat."
            )


def rendered(sample: Any, read: Callable[[Volume], np.ndarray] = Volume.read) -> Any:
    """The sample with arrays in place of its Volumes and annotations. It shares no array with the lazy one."""
    if isinstance(sample, dict) and any(isinstance(value, Annotations) for value in sample.values()):
        fields: dict[Any, Any] = {}
        for key, value in sample.items():
            fields.update(value.fields(key) if isinstance(value, Annotations) else {key: value})
        sample = fields

    def render(value: Any) -> Any:
        if isinstance(value, Volume):
            return read(value)
        if isinstance(value, Annotations):
            return value._array()
        return value.copy() if isinstance(value, np.ndarray) else value.clone() if is_tensor(value) else value

    return replaced(sample, render)
