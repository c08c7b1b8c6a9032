"""Planning fixed steps once for all files of one shape. For a small picture, planning costs a third of decoding it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from voxfeed.transforms.base import Fields, Transform
from voxfeed.volume.geometry import Geometry
from voxfeed.volume.plan.steps import Plan, Step
from voxfeed.volume.volume import Volume

_PLAIN = (str, int, float, bool, type(None))


def outline_of(sample: Any) -> Hashable | None:
    """All that a step without a look at voxels or `meta` can know of a sample. None if it could know more."""
    if type(sample) is not dict:
        return None
    outline: list[Any] = []
    for key, value in sample.items():
        if type(value) is not Volume:
            if type(value) not in _PLAIN:
                return None
            outline.append((key, value is None))
            continue
        plan, place = value._plan, value._geometry
        if len(plan.steps) > 1 or place.affine is not None or place.place is not None:
            return None
        kind = value._planar, value._label_map, value._target, plan.shape, plan.dtype, plan.grain, plan.is_remote
        known = place.spacing, place.source_size, place.gaps, place.has_spacing, place.doubt, place.lost, place.tie
        outline.append((key, kind, known, place.is_given, value._meta.get("unit")))
    return tuple(outline)


class _Edit(NamedTuple):
    steps: tuple[Step, ...]
    geometry: Geometry


class Template(NamedTuple):
    """What some `transforms` do to the Volumes of any sample with one outline."""

    transforms: tuple[Transform, ...]
    edits: dict[Any, _Edit]

    def extended(self, transform: Transform, first: Fields, before: Fields, after: Fields) -> "Template | None":
        """By a transform that made `after` of `before`, in turn made of `first`. None if that was for this sample."""
        is_ours = type(transform).__module__.startswith("voxfeed.")
        if not (is_ours and transform._takes_blocks(before) and list(after) == list(first)):
            return None
        edits = {}
        for key, new in after.items():
            if new is (old := first[key]):
                continue
            if not (isinstance(old, Volume) and isinstance(new, Volume) and _is_only_planned(old, new)):
                return None
            edits[key] = _Edit(new._plan.steps[1:], new._geometry)
        return Template((*self.transforms, transform), edits)

    def applied(self, sample: Fields) -> Fields:
        result = dict(sample)
        for key, (steps, geometry) in self.edits.items():
            old = sample[key]
            plan = Plan(old._plan.steps + steps, 1, old._plan.is_remote)
            place, new_key = geometry.with_source(old._geometry.source), old._key and (old._key, self.transforms)
            result[key] = Volume._of(
                plan, old._name, old._planar, place, old._meta, old._label_map, new_key, old._target
            )
        return result


def _is_only_planned(old: Volume, new: Volume) -> bool:
    own, *added = new._plan.steps
    kinds = [(each._planar, each._label_map, each._target, each._geometry.source, each._name) for each in (old, new)]
    is_same = own is old._plan.steps[0] and new._meta is old._meta and kinds[0] == kinds[1]
    return is_same and not any(step.source or step.measurement or step.function for step in added)
