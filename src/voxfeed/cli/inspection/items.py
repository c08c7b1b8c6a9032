"""What inspect has found."""

import os
from dataclasses import dataclass, field

from voxfeed.volume.volume import Volume

Source = str | tuple[str, ...]


@dataclass
class Item:
    """One image. It has a `volume` or an `error` once it has been surveyed."""

    source: Source
    label_source: Source | None = None
    is_label_guessed: bool = False
    is_wanted: bool = True  # False for a file that merely lies in a folder, and may be no image at all
    name: str = ""
    volume: Volume | None = None
    label: Volume | None = None
    error: str | None = None

    @property
    def path(self) -> str:
        return path_of(self.source)


@dataclass
class Found:
    items: list[Item]
    notes: list[str] = field(default_factory=list)
    patterns: dict[str, str] = field(default_factory=dict)  # the user's own, for from_files
    ignored: list[str] = field(default_factory=list)


def path_of(source: Source) -> str:
    return source if isinstance(source, str) else os.path.commonpath(source)
