"""Pieces of the messages about datasets."""

import itertools
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from voxfeed.errors import VoxfeedWarning

SHOWN = 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def listed(items: Iterable[str], count: int, separator: str = ", ") -> str:
    """The first of `count` items, and how many more there are. Only those shown are computed."""
    shown = separator.join(itertools.islice(items, SHOWN))
    return shown if count <= SHOWN else f"{shown}{separator}and {count - SHOWN:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """A user's text, with control characters spelled out so that a terminal shows them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def warn(message: str) -> None:
    """Warns at the user's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, VoxfeedWarning, stacklevel=level)
