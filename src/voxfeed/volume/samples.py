"""Samples in their two forms: lazy, with Volumes and Boxes, and rendered, with arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from voxfeed.volume.boxes import Boxes
from voxfeed.volume.volume import Volume


def leaves(sample: Any) -> Iterator[Any]:
    """The values in a sample, through dicts, lists and tuples."""
    if isinstance(sample, dict | list | tuple):
        for value in sample.values() if isinstance(sample, dict) else sample:
            yield from leaves(value)
    else:
        yield sample


def volumes_in(sample: Any) -> list[Volume]:
    return [value for value in leaves(sample) if isinstance(value, Volume)]


def replaced(sample: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the sample's dicts, lists and tuples, with `change` applied to each value in them."""
    if type(sample) is dict:
        return {key: replaced(value, change) for key, value in sample.items()}
    if type(sample) in (list, tuple):
        return type(sample)([replaced(value, change) for value in sample])
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return type(sample)(*[replaced(value, change) for value in sample])
    return change(sample)


def rendered(sample: Any, read: Callable[[Volume], np.ndarray] = Volume.read) -> Any:
    """The sample with arrays in place of its Volumes and Boxes. It shares no array with the lazy one."""
    if isinstance(sample, dict) and any(isinstance(value, Boxes) for value in sample.values()):
        fields: dict[Any, Any] = {}
        for key, value in sample.items():
            fields.update(value.fields(key) if isinstance(value, Boxes) else {key: value})
        sample = fields

    def render(value: Any) -> Any:
        if isinstance(value, Volume):
            return read(value)
        return value.xyxy if isinstance(value, Boxes) else value.copy() if isinstance(value, np.ndarray) else value

    return replaced(sample, render)
