"""The containers that samples and batches are made of, rebuilt as torch's DataLoader rebuilds them."""

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def is_container(value: Any) -> bool:
    return isinstance(value, Mapping) or is_sequence(value)


def contents(container: Any) -> list[Any]:
    return [container[key] for key in container] if isinstance(container, Mapping) else list(container)


def refill(template: Any, values: Sequence[Any], keys: Any = None) -> Any:
    """A container like `template` that holds `values`: for a mapping, under `keys` or its own keys.

    A subclass keeps its type and attributes where it can be copied or constructed, and is a dict or a list otherwise.
    """
    kind = type(template)
    if isinstance(template, Mapping):
        items = dict(zip(template if keys is None else keys, values, strict=True))
        if kind is dict:
            return items
        try:
            if not isinstance(template, MutableMapping):
                return kind(items)
            mapping = copy.copy(template)
            mapping.update(items)
        except TypeError:
            return items
        return mapping
    if is_named_tuple(template):
        return kind(*values)
    try:
        if kind is list or not isinstance(template, MutableSequence):
            return kind(values)
        sequence = copy.copy(template)
        for position, value in enumerate(values):
            sequence[position] = value
    except TypeError:
        return list(values)
    return sequence
