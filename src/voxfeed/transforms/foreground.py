"""Keeping what lies where a field has something: by a crop, or by a mask."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.transforms.base import Fields, Transform, as_float32, images_of, is_number, per_axis
from voxfeed.transforms.fields import Threshold
from voxfeed.transforms.geometry import Crop
from voxfeed.util.once import Once
from voxfeed.util.tags import Tag
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import size_of, tiles, whole
from voxfeed.volume.grids import common_grid
from voxfeed.volume.moves import shift
from voxfeed.volume.plan import steps
from voxfeed.volume.plan.execute import fetch
from voxfeed.volume.plan.functions import Masked
from voxfeed.volume.plan.scanning import Scan
from voxfeed.volume.room import current_room
from voxfeed.volume.volume import Volume

_BLOCK_VOXELS = 1 << 18
_remembered, _finding = Memo(16 * MIB), Once(keep="nothing")


@dataclass(frozen=True, repr=False)
class Mask(Transform):
    """Sets images to `fill` wherever the field `source`, of one channel, does not exceed `above`.

    channels: the numbers of those to mask; all by default.
    """

    source: Any
    above: float = 0
    fill: float = 0
    channels: Any = field(default=None, kw_only=True)
    _images_only: ClassVar[bool] = True
    _tag = Tag("Mask", "source")

    def _check(self) -> None:
        if not isinstance(self.source, str | int):
            object.__setattr__(self, "source", ...)  # an array would fill the message
            self._refuse('source is the name of a field, as in Mask("brain")')
        if not is_number(self.above) or not isinstance(self.fill, int | float):
            self._refuse('above and fill must be numbers, as in Mask("body", above=0, fill=-1000)')
        if self.channels is not None and not (
            isinstance(self.channels, tuple) and all(type(n) is int and n >= 0 for n in self.channels)
        ):
            self._refuse('channels is a list of numbers from 0 up, as in Mask("brain", channels=[0, 2])')

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        source = sample["volume"] if list(sample) == ["volume"] else sample.get(self.source)
        if source is None and self.source in sample:
            return as_float32(images_of(chosen))
        if not isinstance(source, Volume):
            self._refuse(f"{self.source!r} is not among the sample's volumes")
        if source.shape[0] > 1:
            self._refuse(f"{source._name} has {source.shape[0]} channels. Make them one with vf.Channels or vf.Argmax")
        return {key: self._masked(image, source) for key, image in images_of(chosen).items()}

    def _masked(self, image: Volume, source: Volume) -> Volume:
        common_grid({"image": image, self.source: source}, self)
        count, inside = image.shape[0], Threshold(self.above)(source)._plan
        if max(self.channels or (0,)) >= count:
            self._refuse(f"{image._name} has {count} channels")
        if source._planar and not image._planar:
            repeated = source._but(plan=steps.extended(inside, mirrors=False), planar=False)
            inside = shift((0, 0, 0), image._plan.shape[1:], "view").volume(repeated)._plan
        elif image._planar and not source._planar:
            self._refuse(f"{image._name} is a 2D image, and {source._name} is not. Leave it out with keys=")
        both = steps.joined([steps.as_float32(image._plan), inside])
        masked = Masked(range(count) if self.channels is None else self.channels, self.fill)
        return image._changed(steps.filtered(both, masked, steps.FLOAT32, count), source._key and (self, source._key))


@dataclass(frozen=True, repr=False)
class CropForeground(Transform):
    """Crops to the smallest box around the voxels of the field `source` that exceed `above` in any channel.

    margin: voxels to keep on both sides, as far as the volume has them; one number, or one for each axis.
    """

    source: Any
    above: float = 0
    margin: Any = 0
    _tag = Tag("CropForeground", "source")

    def _check(self) -> None:
        if not isinstance(self.source, str | int):
            object.__setattr__(self, "source", ...)  # an array would fill the message
            self._refuse('source is the name of a field, as in CropForeground("image")')
        if not is_number(self.above):
            self._refuse('above must be a number, as in CropForeground("image", above=-500)')
        margins = self.margin if isinstance(self.margin, tuple) else (self.margin,)
        if not all(n is None or (type(n) is int and n >= 0) for n in margins):
            self._refuse("margin is in voxels: an int from 0 up, or one for each axis, as in margin=(2, 10, 10)")

    def _takes_blocks(self, sample: Fields) -> bool:
        return False

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        source = sample["volume"] if list(sample) == ["volume"] else sample.get(self.source)
        volumes = {key: value for key, value in sample.items() if isinstance(value, Volume)}
        if not isinstance(source, Volume):
            self._refuse(f"{self.source!r} is not among the sample's volumes, {list(volumes)}")
        grid = common_grid({key: v for key, v in volumes.items() if key in chosen or v is source}, self)
        spans = _bounds(source, self.above)
        if not spans:
            warn_once(
                "no foreground", f"{self!r}: no voxel of {source._name} exceeds {self.above}, so it is not cropped."
            )
            return {}
        ends = zip(spans, per_axis(self.margin, grid, self, "margin"), grid._plan.shape[1:], strict=True)
        z, y, x = [(max(start - (margin or 0), 0), min(stop + (margin or 0), n)) for (start, stop), margin, n in ends]
        is_flat = source._planar or all(volumes[key]._planar for key in chosen if key in volumes)
        return Crop(None if is_flat else z, y, x, keys=self.keys)._changes(chosen, sample, rng)


def _bounds(volume: Volume, above: float) -> tuple[tuple[int, int], ...]:
    """The (start, stop) of the foreground along Z, Y and X, or nothing if there is none."""
    key = volume._key and (volume._key, above)

    def find() -> tuple[tuple[int, int], ...]:
        if (spans := _remembered.get(key)) is None:
            places = [np.flatnonzero(axis) for axis in _shadows(volume, above)]
            spans = tuple([(int(found[0]), int(found[-1]) + 1) for found in places if len(found)])
            _remembered.put(key, spans, 0)
        return spans

    return find() if key is None else _finding.get(key, find)


def _shadows(volume: Volume, above: float) -> list[np.ndarray]:
    """For each index along Z, Y and X, whether there is foreground at it."""
    plan, description = volume._plan, f"Finding the foreground of {os.path.basename(volume._name)}"
    shadows = [np.zeros(length, bool) for length in plan.shape[1:]]
    largest = size_of(next(tiles(whole(plan.shape), _BLOCK_VOXELS, plan.grain)))
    nbytes = min(math.prod(plan.shape), _BLOCK_VOXELS) * (plan.dtype.itemsize + 3)
    with current_room.get()([(volume, largest)], nbytes) as work:
        for tile, is_blank in Scan(plan, _BLOCK_VOXELS, description).tiles(whole(plan.shape)):
            read = (tile[0], *[slice(s.start, s.start + 1) for s in tile[1:]]) if is_blank else tile
            marked = fetch(plan, read, work) > above
            lines: Any = marked.any(axis=(0, 3))
            shadows[0][tile[1]] |= lines.any(axis=1)
            shadows[1][tile[2]] |= lines.any(axis=0)
            shadows[2][tile[3]] |= marked.any(axis=(0, 1, 2))
    return shadows
