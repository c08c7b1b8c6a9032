"""What lies outside each field: the arguments `fill=` and `label_fill=`, for every step that takes them."""

from collections.abc import Mapping
from typing import Any

from voxfeed.errors import UsageError
from voxfeed.transforms.base import Fields, _hashable, by_name, images_of
from voxfeed.volume.moves import FILL_MODES, Fill
from voxfeed.volume.volume import Volume


def checked_fills(fill: Any, label_fill: Any, step: object) -> tuple[Any, Any]:
    """The two arguments as plain values that can be hashed. A dict becomes its pairs."""
    fill, label_fill = _hashable(fill), _hashable(label_fill)
    named = by_name(fill)
    for value in (*([fill] if named is None else named.values()), 0 if label_fill is None else label_fill):
        if not isinstance(value, int | float) and value not in FILL_MODES:
            raise UsageError(
                f'{step}: fill and label_fill must be numbers, "edge" or "reflect", not {value!r}. fill may also be a '
                'dict of those by field, as in fill={"image": -1000, "label": 255}.'
            )
    return fill, label_fill


def fills_for(
    chosen: Fields, fill: Any, label_fill: Any, step: object, sample: Mapping | None = None
) -> dict[Any, Fill]:
    """The fill of each chosen Volume, from checked arguments. `sample` has all fields, if only some are chosen."""
    volumes = {key: value for key, value in chosen.items() if isinstance(value, Volume)}
    named = by_name(fill)
    if named is not None:
        fields = chosen if sample is None else sample
        if unknown := [key for key in named if key not in fields or not isinstance(fields[key], Volume | None)]:
            names = [key for key, value in fields.items() if isinstance(value, Volume)]
            raise UsageError(f"{step}: fill= names {unknown}, which are not among the sample's volumes, {names}.")
        return {key: named.get(key, (label_fill or 0) if value._label_map else 0) for key, value in volumes.items()}
    if label_fill is None:  # a mirrored image needs its labels mirrored, but its value is no label
        label_fill = fill if fill in FILL_MODES or all(value._label_map for value in volumes.values()) else 0
    target_fill = fill if fill in FILL_MODES or not images_of(volumes) else 0  # a dose is not in the image's units
    return {key: label_fill if v._label_map else target_fill if v._target else fill for key, v in volumes.items()}
