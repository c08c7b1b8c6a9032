"""What happens to each field when its shapes differ within a batch."""

import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from voxfeed.errors import UsageError
from voxfeed.util.tree import entries, is_container, is_named_tuple
from voxfeed.volume.volume import Volume

MODES = ("error", "pad", "bucket", "list")


class Field(NamedTuple):
    """One place in a sample, and the rule there."""

    path: tuple[Hashable, ...]
    mode: str
    pad_value: Any
    pad_value_is_own: bool  # Given for this field by name, and not for all fields.

    @property
    def pads(self) -> bool:
        return self.mode in ("pad", "bucket")

    @property
    def name(self) -> Hashable:
        """The key for this field in a dict of rules."""
        if len(self.path) > 1 and not isinstance(self.path[-1], str):
            return self.path
        return self.path[-1]

    def __str__(self) -> str:
        return "sample" + "".join(f"[{key!r}]" for key in self.path)


class Ragged:
    """The `ragged` and `pad_value` arguments: each one value for all fields, or a dict by field.

    A dict's keys are names at any depth, positions in the sample's own tuple, or whole paths such as `(1, 0)`. A rule
    covers all that lies inside its field, and the innermost rule wins.
    """

    def __init__(self, ragged: str | Mapping[Any, str] = "error", pad_value: Any = 0) -> None:
        self._modes = {key: _mode(mode) for key, mode in ragged.items()} if isinstance(ragged, Mapping) else {}
        self._pads = {key: _number(pad) for key, pad in pad_value.items()} if isinstance(pad_value, Mapping) else {}
        self.root = Field(
            (),
            "error" if isinstance(ragged, Mapping) else _mode(ragged),
            0 if isinstance(pad_value, Mapping) else _number(pad_value),
            False,
        )
        self.buckets = "bucket" in (self.root.mode, *self._modes.values())
        self._unmatched = {*self._modes, *self._pads}  # Only shrinks, so a later batch may lack an optional field.

    def child(self, parent: Field, key: Hashable, position: int | None = None) -> Field:
        """The field under `key`. A named tuple's fields also answer to their `position`."""
        _, mode, pad_value, own = parent
        path = (*parent.path, key)
        if self._modes or self._pads:
            names: list[Hashable] = [path, key] if not parent.path or not isinstance(key, int) else [path]
            if position is not None:
                names.insert(0, (*parent.path, position) if parent.path else position)
            for name in sorted(names, key=lambda name: isinstance(name, tuple)):  # A whole path wins.
                mode = self._modes.get(name, mode)
                pad_value, own = self._pads.get(name, pad_value), own or name in self._pads
                self._unmatched.discard(name)
        return Field(path, mode, pad_value, own)

    def check_keys(self, samples: Any) -> None:
        """Refuse a key that has matched no field: a typing error would otherwise pad with the wrong value."""
        if not self._unmatched:
            return
        names = {field.name: None for sample in samples for field, _ in self._walk(sample, self.root) if field.path}
        for key in self._unmatched.copy():
            argument = "ragged" if key in self._modes else "pad_value"
            known = f"Their fields are {', '.join(map(repr, list(names)[:30]))}." if names else "Give one value."
            raise UsageError(f"{argument} names {key!r}, but the samples have no such field. {known}")

    def bucket_key(self, sample: Any) -> tuple[tuple[int, ...], ...]:
        """The shapes of the bucketed fields: a Volume's without its channels, an array's whole. Reads no voxels."""
        return tuple(
            tuple(value.shape[isinstance(value, Volume) :])
            for field, value in self._walk(sample, self.root)
            if field.mode == "bucket" and isinstance(value, Volume | np.ndarray | torch.Tensor) and value.shape
        )

    def _walk(self, value: Any, field: Field) -> Iterator[tuple[Field, Any]]:
        yield field, value
        for key, item in entries(value) if is_container(value) else ():
            names = (value._fields[key], key) if is_named_tuple(value) else (key,)
            yield from self._walk(item, self.child(field, *names))


def padding_mask(shapes: torch.Tensor) -> torch.Tensor:
    """A bool mask that is True on real data and False on padding.

    `shapes` is a `(B, ndim)` tensor of true sizes, as `return_shapes=True` gives for each field. The mask has the
    padded batch's shape, `(B, *largest sizes)`, and lies on the same device.
    """
    try:
        sizes = torch.as_tensor(shapes)
    except (TypeError, ValueError, RuntimeError):
        sizes = None
    if sizes is None or sizes.ndim != 2 or sizes.is_floating_point() or bool((sizes < 0).any()):
        given = type(shapes).__name__ if sizes is None else f"{sizes.dtype} of shape {tuple(sizes.shape)}"
        raise UsageError(
            f'padding_mask takes a (B, ndim) tensor of sizes, such as shapes["image"], but got {given}. '
            "DataLoader(..., return_shapes=True) yields (batch, shapes)."
        )
    count, ndim = sizes.shape
    mask = torch.ones(count, dtype=torch.bool, device=sizes.device)
    for axis, largest in enumerate(sizes.amax(0).tolist() if count else [0] * ndim):
        inside = torch.arange(largest, device=sizes.device) < sizes[:, axis, None]
        mask = mask[..., None] & inside.reshape(count, *[1] * axis, largest)
    return mask


def _mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise UsageError(f"ragged={mode!r} is not one of {', '.join(map(repr, MODES))}, or a dict of those by field.")
    return mode


def _number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UsageError(f"pad_value={value!r} is not a number, or a dict of numbers by field.")
    return value
