"""Making Volumes and annotations of a sample's arrays and paths, at a source and after the user's code."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from voxfeed.datasets.viewing import check_as_viewed
from voxfeed.errors import MissingFileError, UsageError
from voxfeed.formats.channel_meta import without_channel_meta
from voxfeed.formats.sources import source_at
from voxfeed.util.tags import Tag
from voxfeed.util.tree import entries, refill
from voxfeed.util.warning import once_among
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.geometry import Geometry
from voxfeed.volume.masks import is_grey_in_colour
from voxfeed.volume.opening import as_target, open, open_remembered
from voxfeed.volume.volume import Volume


class Kind(NamedTuple):
    """What is kept of a Volume while the user's code has its voxels."""

    name: str
    shape: tuple[int, ...]
    geometry: Geometry
    meta: Mapping[str, Any]
    label_map: bool
    target: bool

    def revive(self, array: Any, function: str) -> Volume:
        """The array as such a volume. Its geometry holds only while its size does."""
        shape = tuple(array.shape)
        has_channels = len(self.shape) == 3 or (shape != self.shape[1:] and shape[0] == self.shape[0])
        axes = "CYX" if len(shape) == 3 and has_channels else "CZYX"[-len(shape) :]
        volume = open(array, label_map=self.label_map, target=self.target, axes=axes)
        meta = self.meta if volume.shape[0] == self.shape[0] else without_channel_meta(self.meta)
        volume = volume._but(name=self.name, meta=meta)
        if volume.shape[1:] != self.shape[1:]:
            meta = {name: value for name, value in meta.items() if name != "unit"}
            return volume._but(meta=meta, geometry=volume._geometry.lost_in(function, self.geometry))
        return volume._but(geometry=self.geometry)


Kinds = dict[Any, Kind | Annotations]  # annotations without their rows


def kinds_of(sample: Any) -> Kinds:
    kinds: Kinds = {}
    for key, value in _entries(sample):
        if isinstance(value, Volume):
            kinds[key] = Kind(value._name, value.shape, value._geometry, value._meta, value._label_map, value._target)
        elif isinstance(value, Annotations):
            kinds[key] = value._emptied()
    return kinds


@dataclasses.dataclass(frozen=True)
class Opening:
    """Which fields to open as Volumes, and how."""

    volumes: tuple[Any, ...] = ()
    label_maps: tuple[Any, ...] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    optional: tuple[Any, ...] = ()
    targets: tuple[Any, ...] = ()
    _warned: set[str] = dataclasses.field(default_factory=set, init=False, compare=False, repr=False)
    _tag = Tag("Opening", "volumes", "label_maps", "options")

    @classmethod
    def of(
        cls, volumes: Any, label_maps: Any, targets: Any, options: Mapping[str, Any] | None = None, optional: Any = ()
    ) -> "Opening":
        named = (volumes, label_maps, targets or (), optional or ())
        volumes, label_maps, targets, optional = ((k,) if isinstance(k, str | int) else tuple(k) for k in named)
        check_roles(label_maps, targets)
        options = checked_options(options or {}, (*volumes, *label_maps, *targets))
        return cls(volumes, label_maps, options, optional, targets)

    @property
    def keys(self) -> tuple[Any, ...]:
        return (*self.volumes, *self.label_maps, *self.targets)

    def lazy(self, sample: Any, kinds: Kinds | None = None, function: str = "A function") -> Any:
        """Opens the named fields, and makes arrays under the keys of `kinds` what they were before `function`."""
        if not (kinds or self.keys or self.optional):
            if type(sample) is dict:
                check_as_viewed(sample, self._warned)
            return sample
        if isinstance(sample, list | tuple) and sample and all(isinstance(part, Mapping) for part in sample):
            return [self.lazy(part, kinds, function) for part in sample]  # on its way to .unbatch
        fields = dict(_entries(sample))
        named = dict.fromkeys(self.keys)
        if isinstance(sample, Mapping):
            fields |= {key: None for key in self.optional if key not in fields}
        if missing := [key for key in named if key not in fields]:
            raise UsageError(
                f"{'targets=' if missing[0] in self.targets else 'volumes= or label_maps='} names {missing}, but the "
                f"sample has the fields {list(fields)}. "
                f"If some samples have none, write optional={missing}."
            )
        for key, kind in (kinds or {}).items():
            value = fields.get(key)
            if isinstance(kind, Kind):
                if (
                    hasattr(value, "dtype")
                    and 2 <= len(getattr(value, "shape", ())) <= 4
                    and not isinstance(value, Volume)
                ):
                    fields[key] = kind.revive(value, function)
            elif value is not None and not isinstance(value, Annotations):
                columns = {name: fields.pop(f"{key}_{name}") for name in kind._columns if f"{key}_{name}" in fields}
                fields[key] = kind._like(value, columns)
        for key in opening_order(named, self.label_maps, self.options):
            if key in self.optional and is_missing(fields[key]):
                fields[key] = None
            else:
                fields[key] = open_field(key, fields[key], key in self.label_maps, self.options, self._warned, fields)
                fields[key] = as_target(fields[key]) if key in self.targets else fields[key]
        if named:
            check_as_viewed({key: fields[key] for key in named}, self._warned)
        if isinstance(sample, Mapping):
            return fields
        if not isinstance(sample, list | tuple):
            return sample
        return refill(sample, list(fields.values()))


def check_roles(label_maps: Collection[Any], targets: Collection[Any]) -> None:
    if both := [key for key in targets if key in label_maps]:
        raise UsageError(
            f"{both} are in both label_maps= and targets=. Keep classes in label_maps=, and values that may be "
            "interpolated in targets=."
        )


def checked_options(options: Mapping[str, Any], keys: Collection[Any]) -> dict[str, Any]:
    """A copy of the options of `vf.open`, each of which may be a dict by field."""
    for name, value in options.items():
        if isinstance(value, Mapping) and (unknown := [key for key in value if key not in keys]):
            raise UsageError(f"{name}= names {unknown}, but the fields that are opened are {list(keys)}.")
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in options.items()}


def opening_order(keys: Collection[Any], label_maps: Collection[Any], options: Mapping[str, Any]) -> Collection[Any]:
    """A field that is placed like another, or takes its affine, comes after it."""
    if "like" not in options and "affine" not in options:
        return keys

    def waits(key: Any) -> bool:
        like, affine = (_partner_of(name, key, key in label_maps, options) for name in ("like", "affine"))
        return like is not None or isinstance(affine, str | int)

    return sorted(keys, key=waits)


def _partner_of(name: str, key: Any, label_map: bool, options: Mapping[str, Any]) -> Any:
    """An option that may name another field. Unless it is given by field, it is then for the label maps."""
    value = options.get(name)
    return value.get(key) if type(value) is dict else value if label_map else None


def open_field(
    key: Any, source: Any, label_map: bool, options: Mapping[str, Any], warned: set[str], opened: Mapping[Any, Any]
) -> Volume:
    """Opens a field with its dataset's options, in which `like=` and `affine=` may name a field of `opened`.

    `warned` has the topics of the dataset's warnings so far.
    """
    lender = _partner_of("affine", key, label_map or isinstance(options.get("affine"), Volume), options)
    if isinstance(lender, str | int | Volume) or isinstance(options.get("affine"), str | int):
        others = {name: value for name, value in options.items() if name != "affine"}
        volume = open_field(key, source, label_map, others, warned, opened)
        if lender is not None and not isinstance(image := opened.get(lender, lender), Volume):
            raise UsageError(f"affine= must name the image that {key!r} lies on, and {lender!r} is no such field.")
        return volume if lender is None else open(volume, affine=image)
    own = {name: value[key] for name, value in options.items() if type(value) is dict and key in value}
    if isinstance(source, Volume):
        return open(source, label_map=label_map, **own)
    if source is None:
        raise UsageError(
            f"The field {key!r} is None, so it cannot be opened. If that is meant, write optional=[{key!r}]."
        )
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    chosen = {name: value for name, value in options.items() if type(value) is not dict}
    # Unless they are given by field, like= and a list in key= are for the labels, and tags= is not.
    if label_map:
        chosen.pop("tags", None)
    if (like := _partner_of("like", key, label_map, options)) is not None:
        own["like"] = opened.get(like) if isinstance(like, str | int) else like
        if not isinstance(own["like"], Volume):
            raise UsageError(f"like= must name the image that {key!r} lies on, and {like!r} is no such field.")
    elif not label_map:
        chosen.pop("like", None)
        if isinstance(chosen.get("key"), list | tuple):
            del chosen["key"]
    chosen |= own
    with once_among(warned):
        if not label_map:
            return open_remembered(source, **chosen)
        if "c" not in own:  # it counts the images' channels
            chosen.pop("c", None)
        if "channels" not in own:
            # It is for the pictures. It would merge colours that are classes, or turn indices into colours.
            channels = chosen.pop("channels", None)
            if channels == 1 and is_grey_in_colour(open_remembered(source, **chosen)):
                chosen["channels"] = 1
        return open_remembered(source, label_map=True, **chosen)


def is_missing(source: Any) -> bool:
    """An empty cell, or a path at which there is nothing. A broken link is a fault, and not missing."""
    if isinstance(source, list | tuple):
        return all(map(is_missing, source))
    if not isinstance(source, str | os.PathLike):
        return source is None or (isinstance(source, float) and source != source)
    if not (path := os.path.expanduser(source)).strip():
        return True
    if os.path.lexists(path):
        return False
    try:
        source_at(path)
    except MissingFileError:
        return True
    return False


def with_like_annotations(items: Sequence[Any], optional: Sequence[Any]) -> Sequence[Any]:
    """The items' annotations learn of each other's classes. Those that lack an optional field get empty ones."""
    first = items[0] if items and isinstance(items[0], Mapping) else {}
    for key in dict.fromkeys([*optional, *[key for key, value in first.items() if isinstance(value, Annotations)]]):
        values: dict[int, Any] = {at: item.get(key) for at, item in enumerate(items) if isinstance(item, Mapping)}
        if isinstance(model := next((value for value in values.values() if value is not None), None), Annotations):
            if key in optional:
                values |= dict.fromkeys([at for at, value in values.items() if value is None], model._emptied())
            places, items = [at for at, value in values.items() if type(value) is type(model)], list(items)
            for at, value in zip(places, model._of_one_dataset([values[at] for at in places]), strict=True):
                if value is not items[at].get(key):
                    items[at] = {**items[at], key: value}
    return items


def _entries(sample: Any) -> list[tuple[Any, Any]]:
    return list(entries(sample)) if isinstance(sample, Mapping | list | tuple) else []
