"""What inspect has found."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import voxfeed as vf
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
    return source if isinstance(source, str) else os.path.commonpath(source)


def files_in(parts: Sequence[Part]) -> list[str]:
    return [path for part in parts for path in ([part.source] if isinstance(part.source, str) else part.source)]


def open_parts(parts: Sequence[Part], **options: Any) -> Volume:
    volumes = [vf.open(part.source, **options) for part in parts]
    return volumes[0] if len(volumes) == 1 else vf.concat(volumes)
