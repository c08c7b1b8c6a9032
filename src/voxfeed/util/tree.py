"""The one walk over nested samples and batches. Containers are rebuilt as torch's DataLoader rebuilds them.

Samples are entered through dicts, lists and tuples alone, since another Mapping or Sequence may be an open file.
Batches are entered as torch enters them, with `enters=is_container`.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def is_container(value: Any) -> bool:
    return isinstance(value, Mapping) or is_sequence(value)


def is_builtin(value: Any) -> bool:
    return isinstance(value, (dict, list, tuple))


def leaves(tree: Any, enters: Callable[[Any], bool] = is_builtin) -> Iterator[Any]:
    if enters(tree):
        for value in contents(tree):
            yield from leaves(value, enters)
    else:
        yield tree


def replaced(
    tree: Any, change: Callable[[Any], Any], enters: Callable[[Any], bool] = is_builtin, *, copies: bool = True
) -> Any:
    """The tree with `change` applied to each leaf. Without `copies`, a container in which nothing changes is kept."""
    if not enters(tree):
        return change(tree)
    if copies and type(tree) is dict:  # most samples
        return {key: replaced(value, change, enters) for key, value in tree.items()}
    old = contents(tree)
    new = [replaced(value, change, enters, copies=copies) for value in old]
    is_kept = (not copies or isinstance(tree, tuple)) and all(map(operator.is_, old, new))
    return tree if is_kept else refill(tree, new)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    """Each value with its key or position."""
    return zip(container, contents(container), strict=True) if isinstance(container, Mapping) else enumerate(container)


def contents(container: Any) -> list[Any]:
    if type(container) is dict:
        return list(container.values())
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
            for key, value in items.items():  # a Counter's `update` would add
                mapping[key] = value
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
