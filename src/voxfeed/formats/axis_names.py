"""From the names that a file gives its axes to the letters of `Axes`."""

from typing import Any


def letters_of(names: Any, rank: int) -> str | None:
    """None unless there is one name an axis, and they tell X from Y."""
    if not isinstance(names, list | tuple | str) or len(names) != rank:
        return None
    letters = "".join([name if name in ("X", "Y", "Z") else "C" for name in map(str.upper, map(str, names))])
    return letters if letters.count("X") == letters.count("Y") == 1 and letters.count("Z") <= 1 else None
