"""The errors of files that hold several images."""

from collections.abc import Sequence

from voxfeed.errors import ReadError

_MOST_SHOWN = 20


def choose_a_key(name: str, keys: Sequence[str | int]) -> ReadError:
    if not keys:
        return ReadError(f"{name}: holds no image: no array of numbers with two or more axes.")
    return ReadError(f"{name}: holds several images: {_shown(keys)}. Pick one, as in key={keys[0]!r}.")


def no_such_key(name: str, key: object, keys: Sequence[str | int]) -> ReadError:
    way_out = f"Its images are {_shown(keys)}." if keys else "Leave key= out."
    return ReadError(f"{name}: holds no image at key={key!r}. {way_out}")


def _shown(keys: Sequence[str | int]) -> str:
    return ", ".join(map(repr, keys[:_MOST_SHOWN])) + (" and more" if len(keys) > _MOST_SHOWN else "")
