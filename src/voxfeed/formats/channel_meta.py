"""What C is made of, as `meta["sizes"]` and `meta["channel_names"]` say it, and what `c=` and `t=` pick from it.

"sizes" has the length of each axis that joins in C, outermost first. "T" is time. The others together are the channels
of one time point, which `c=` counts and "channel_names" names. Time alone, with no "C" beside it, is an axis that
files also use for other things, as NIfTI's fourth holds modalities: `c=` counts it too.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.errors import ReadError, UsageError

Picks = tuple[int | str, ...] | slice | None
Names = Mapping[str, Sequence[Any]]  # of the places along some axes, by letter

_KEYS = ("sizes", "channel_names")
_MOST_SHOWN = 12


class ByPlane(list):
    """A value of `meta` with an entry for each plane, Z fastest, which is picked along with the channels."""


class Picked(NamedTuple):
    """Places along C, and the meta of an image that is made of just those."""

    numbers: list[int]
    meta: dict[str, Any]


def fourth_axis_meta(length: int) -> dict[str, Any]:
    """For one that is time by its standard, and as often holds modalities. With no "C" beside it, c= counts it."""
    return {"sizes": {"T": length}} if length > 1 else {}


def channel_meta(axes: Iterable[tuple[str, int]], names: Names | None = None) -> dict[str, Any]:
    """`axes` has the letter and length of each stored axis, in order. One channel with no name has nothing to say."""
    sizes: dict[str, int] = {}
    for letter, length in axes:
        if letter not in ("Z", "Y", "X") and length > 1:
            if letter == next(reversed(sizes), None):
                sizes[letter] *= int(length)
            else:
                sizes[next(key for n in itertools.count() if (key := f"{letter}{n or ''}") not in sizes)] = int(length)
    if set(sizes) <= {"T"}:
        sizes["C"] = 1
    named = {
        letter: ["" if name is None else str(name) for name in found]
        for letter, found in (names or {}).items()
        if letter in sizes and len(found) == sizes[letter] and any(found)
    }
    if not named:
        return {} if sizes == {"C": 1} else {"sizes": sizes}
    labels = [named.get(key) or [f"{key}{n}" for n in range(length)] for key, length in sizes.items() if key != "T"]
    return {"sizes": sizes, "channel_names": [" ".join(filter(None, parts)) for parts in itertools.product(*labels)]}


def joined_channel_meta(parts: Sequence[tuple[int, Mapping[str, Any]]]) -> dict[str, Any]:
    """Of images that follow each other along C, each given as its count of channels and its meta."""
    if len(parts) == 1:
        return {key: value for key, value in parts[0][1].items() if key in _KEYS}
    sizes = [dict(meta.get("sizes") or {"C": count}) for count, meta in parts]
    names = [list(meta.get("channel_names") or ()) for _, meta in parts]
    times = sizes[0].get("T", 1)
    # Time must be the innermost axis of each, or the whole has no one stride for it.
    if any(own.get("T", 1) != times or not _is_time_innermost(own) for own in sizes):
        return {}
    counts = [count // times for count, _ in parts]
    joined = [name for own, count in zip(names, counts, strict=True) for name in own or [""] * count]
    described: dict[str, Any] = {"sizes": {"C": sum(counts)} | ({"T": times} if "T" in sizes[0] else {})}
    return described | {"channel_names": joined} if any(joined) else described if times > 1 else {}


def _is_time_innermost(sizes: Mapping[str, int]) -> bool:
    return sizes.get("T", 1) == 1 or [letter for letter, length in sizes.items() if length > 1][-1] == "T"


def time_points(count: int, meta: Mapping[str, Any]) -> int | None:
    """None if nothing says that any of its `count` channels are time."""
    sizes = meta.get("sizes") or {}
    return sizes.get("T") if math.prod(sizes.values()) == count else None


def without_channel_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """For an image whose C is no longer the one that `meta` describes."""
    return {key: value for key, value in meta.items() if key not in _KEYS}


def picks_of(option: str, given: Any) -> Picks:
    """What the user gave for `c=` or `t=`, in one form, since it goes into the keys of caches."""
    if given is None:
        return None
    try:
        if isinstance(given, slice):
            given.indices(0)
            return slice(*[None if n is None else operator.index(n) for n in (given.start, given.stop, given.step)])
        items = given.tolist() if hasattr(given, "tolist") else given
        picks = [_pick_of(option, item) for item in (items if isinstance(items, list | tuple | range) else [items])]
    except (TypeError, ValueError):
        picks = []
    if not picks:
        kinds = "a channel's number or name" if option == "c" else "a time point's number"
        raise UsageError(f"{option}={given!r} picks nothing. Give {kinds}, a list of them, or a slice.")
    return tuple(picks)


def _pick_of(option: str, item: Any) -> int | str:
    if isinstance(item, bool):
        raise TypeError
    return str(item) if option == "c" and isinstance(item, str) else operator.index(item)


def pick_channels(name: str, count: int, meta: Mapping[str, Any], c: Any = None, t: Any = None) -> Picked:
    """What `c=` and `t=` mean for an image with `count` places along C. None picks all."""
    c, t = picks_of("c", c), picks_of("t", t)
    sizes = dict(meta.get("sizes") or {})
    if math.prod(sizes.values()) != count:
        if t is not None:
            raise ReadError(
                f"{name}: nothing says which of its {count} channels are time points, so t= cannot pick any. "
                'Use c=, or name the axes, as in axes="TZYX".'
            )
        sizes = {}
    if list(sizes) == ["T"] and t is None and c is not None:
        sizes = {}
    sizes = sizes or {"C": count}
    numbers = np.arange(count).reshape(list(sizes.values()))
    time = list(sizes).index("T") if "T" in sizes else None
    names = list(meta.get("channel_names") or ())
    names = names if len(names) * sizes.get("T", 1) == count else []
    if t is not None:
        times = _places(name, "t", t, sizes.get("T", 1), [])
        if time is None:
            numbers, sizes, time = numbers[None], {"T": 1} | sizes, 0
        numbers, sizes["T"] = numbers.take(times, time), len(times)
    if c is not None:
        by_time = numbers.reshape(1, -1) if time is None else np.moveaxis(numbers, time, 0).reshape(sizes["T"], -1)
        channels = _places(name, "c", c, by_time.shape[1], names)
        numbers, names = by_time[:, channels], names and [names[at] for at in channels]
        if time and time == len(sizes) - 1:  # time stays innermost
            numbers, sizes = numbers.T, {"C": len(channels), "T": sizes["T"]}
        else:
            sizes = ({} if time is None else {"T": sizes["T"]}) | {"C": len(channels)}
    described = without_channel_meta(meta) | {"sizes": sizes} | ({"channel_names": names} if names else {})
    chosen, samples = numbers.ravel().tolist(), (meta.get("sizes") or {}).get("S", 1)
    for key, planes in meta.items():
        if isinstance(planes, ByPlane) and (depth := len(planes) * samples // count):
            starts = [number // samples * depth for number in chosen[:: sizes.get("S", 1)]]
            described[key] = ByPlane([entry for start in starts for entry in planes[start : start + depth]])
    return Picked(chosen, described)


def _places(name: str, option: str, picks: tuple[int | str, ...] | slice, count: int, names: list[str]) -> list[int]:
    def refusal(problem: str) -> ReadError:
        kind = "channel" if option == "c" else "time point"
        held = f"It has one {kind}, number 0" if count == 1 else f"Its {kind}s are 0 to {count - 1}"
        shown = ", ".join(map(repr, names[:_MOST_SHOWN])) + (" and more" if len(names) > _MOST_SHOWN else "")
        return ReadError(f"{name}: {problem}. {held}{f', named {shown}' if names else ''}.")

    places = list(range(count)[picks]) if isinstance(picks, slice) else []
    for pick in () if isinstance(picks, slice) else picks:
        if isinstance(pick, str):
            if names.count(pick) != 1:
                several = f"has several channels named {pick!r}, so give c= a number"
                raise refusal(several if pick in names else f"has no channel named {pick!r}")
            places.append(names.index(pick))
        elif -count <= pick < count:
            places.append(pick % count)
        else:
            raise refusal(f"has no {option}={pick}")
    if not places:
        raise refusal(f"{option}={picks} picks nothing")
    return places
