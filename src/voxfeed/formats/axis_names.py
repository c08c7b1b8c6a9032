"""From the names that a file gives its axes to the letters of `Axes`, and the doubts where it gives none."""

from collections.abc import Sequence
from typing import Any

from voxfeed.util.warning import warn_once

_MOST_CHANNELS, _LEAST_SIDE = 8, 16
_LETTERS = {"X": "X", "Y": "Y", "Z": "Z", "T": "T", "TIME": "T"}


def letters_of(names: Any, rank: int) -> str | None:
    """None unless there is one name an axis, and they tell X from Y."""
    if not isinstance(names, list | tuple | str) or len(names) != rank:
        return None
    letters = "".join([_LETTERS.get(name, "C") for name in map(str.upper, map(str, names))])
    return letters if letters.count("X") == letters.count("Y") == 1 and letters.count("Z") <= 1 else None


def warn_of_channels_last(name: str, shape: Sequence[int]) -> None:
    """For axes without names, of which the last is taken for X."""
    if (
        len(shape) in (3, 4)
        and 1 < shape[-1] <= _MOST_CHANNELS
        and min(shape[-3:-1]) >= max(_LEAST_SIDE, 4 * shape[-1])
    ):
        channels, space = "ZYXC"[-len(shape) :], "CZYX"[-len(shape) :]
        warn_once(
            "channels last",
            f'{name}: its last axis, of {shape[-1]}, is taken for X. If it holds channels, give axes="{channels}"; '
            f'if not, axes="{space}".',
        )


def warn_of_colours_first(name: str, shape: Sequence[int]) -> None:
    """For an array without names, whose three planes are as likely a picture as torch holds it."""
    if len(shape) == 3 and shape[0] == 3 and min(shape[1:]) >= _LEAST_SIDE:
        warn_once(
            "colours first",
            f"{name}: is taken for three slices, which steps along Z will flip, cut and blend. If they are colours, "
            'give axes="CYX"; if not, axes="ZYX".',
        )
