"""Transforms for label maps alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxfeed.transforms.base import Fields, Transform, is_number
from voxfeed.util.tags import Tag
from voxfeed.volume.plan.functions import Relabel, holds
from voxfeed.volume.plan.steps import Plan, edited
from voxfeed.volume.volume import Volume

_WIDER = {"f": ("f4", "f8"), "i": ("i2", "i4", "i8"), "u": ("i2", "i4", "i8")}


@dataclass(frozen=True, repr=False)
class MapLabels(Transform):
    """Replaces labels, all at once: `{1: 2, 2: 1}` swaps. Others stay. The dtype widens if a new label needs it."""

    mapping: Any
    _tag = Tag("MapLabels", "keys", "mapping")

    def _check(self) -> None:
        pairs = self.mapping
        if not isinstance(pairs, tuple) or not all(
            isinstance(pair, tuple) and len(pair) == 2 and all(is_number(n) and n == int(n) for n in pair)
            for pair in pairs
        ):
            self._refuse("give a dict from whole numbers to whole numbers, as in MapLabels({4: 3})")
        object.__setattr__(self, "mapping", tuple(sorted({int(old): int(new) for old, new in pairs}.items())))

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        maps = {key: value for key, value in chosen.items() if isinstance(value, Volume) and value._label_map}
        may_lack = self.keys is None and any(value is None for value in sample.values())
        if not (maps or may_lack) or (self.keys is not None and len(maps) < len(chosen)):
            others = [key for key in chosen if key not in maps]
            self._refuse(f"{others} are not label maps. Open them with label_map=True, or name them in label_maps=")
        return {key: labels._changed(self._plan(labels), self._step) for key, labels in maps.items()}

    def _plan(self, labels: Volume) -> Plan:
        dtype = self._dtype(labels)
        return edited(labels._plan, Relabel(dict(self.mapping), dtype), dtype=dtype)

    def _dtype(self, labels: Volume) -> np.dtype:
        own = np.promote_types(labels.dtype, np.float32) if labels.dtype.kind == "f" else labels.dtype
        wider = [own, *[np.dtype(name) for name in _WIDER[own.kind] if np.can_cast(own, name)]]
        fitting = [dtype for dtype in wider if all(holds(dtype, new) for _, new in self.mapping)]
        if not fitting:
            self._refuse(f"no dtype holds both the new labels and the {own} values of {labels._name}")
        return fitting[0]
