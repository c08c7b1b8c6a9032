"""What inspect has found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import voxfeed as vf
from voxfeed.errors import UsageError
from voxfeed.io.paths import common_path
from voxfeed.volume.volume import Volume

Source = str | tuple[str, ...]
CUT = "\0"  # No path holds this.


class Part(NamedTuple):
    """What one `vf.open` takes. Several are joined as channels, each with a `name`.

    `cut` is its path with CUT around what names the channel and the plane, and * for the plane's number.
    """

    source: Source
    name: str = ""
    cut: str = ""

    @property
    def path(self) -> str:
        return self.cut.replace(CUT, "") if self.cut and not isinstance(self.source, str) else path_of(self.source)


@dataclass(eq=False)
class Item:
    """One image. It has a `volume` or an `error` once it has been surveyed."""

    parts: tuple[Part, ...]
    label_parts: tuple[Part, ...] = ()
    is_label_guessed: bool = False
    is_wanted: bool = True  # False for a file that merely lies in a folder, and may be no image at all
    stem: str = ""  # its path without what names a channel or a plane
    assumed: str = ""
    name: str = ""
    volume: Volume | None = None
    finest: Part | None = None  # of channels that lie on different grids
    label: Volume | None = None
    error: str | None = None

    @classmethod
    def of(cls, source: Source, **fields: Any) -> "Item":
        return cls((Part(source),), **fields)

    @property
    def path(self) -> str:
        return self.parts[0].path


@dataclass
class Found:
    items: list[Item]
    notes: list[str] = field(default_factory=list)
    patterns: dict[str, str] = field(default_factory=dict)  # the user's own, for from_files
    ignored: list[str] = field(default_factory=list)


def path_of(source: Source) -> str:
    return source if isinstance(source, str) else common_path(source)


def files_in(parts: Sequence[Part]) -> list[str]:
    return [path for part in parts for path in ([part.source] if isinstance(part.source, str) else part.source)]


def open_parts(parts: Sequence[Part], **options: Any) -> tuple[Volume, Part | None]:
    """Also gives the channel on whose grid the others had to be put, as a PET on that of its CT."""
    volumes = [vf.open(part.source, **options) for part in parts]
    try:
        return volumes[0] if len(volumes) == 1 else vf.concat(volumes), None
    except UsageError:
        is_placed = all(volume.affine is not None and not volume._geometry.doubt for volume in volumes)
        if options.get("label_map") or not is_placed or len({volume.spacing for volume in volumes}) == 1:
            raise
        finest = min(volumes, key=lambda volume: math.prod(volume.spacing))
        if not all(is_centred_in(volume, finest) or is_centred_in(finest, volume) for volume in volumes):
            raise
    return vf.concat([vf.Resample(like=finest)(volume) for volume in volumes]), parts[volumes.index(finest)]


def is_centred_in(volume: Volume, other: Volume) -> bool:
    """Whether their affines put the middle of one inside the other."""
    if volume.affine is None or other.affine is None:
        return False
    own, size = (np.array(each._plan.shape[:0:-1]) for each in (volume, other))
    middle = np.linalg.solve(other.affine, volume.affine @ [*(own - 1) / 2, 1])[:3]
    return bool(((middle > -0.5) & (middle < size - 0.5)).all())
