"""Checks that the names of slice files count through one volume."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from voxfeed.errors import ReadError
from voxfeed.io.listing import some_names
from voxfeed.io.paths import common_path

_DIGITS = re.compile(r"[0-9]+")
_DECIMALS = re.compile(r"[0-9]+\.[0-9]+")
_SUFFIX = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{0,6}(\.gz)?$")
_PICK = "Pick the slices with a glob, or pass the list of files in their order."


def name_pattern(path: str) -> str:
    """A name without its numbers, its suffix and its case."""
    return _DIGITS.sub("#", _SUFFIX.sub("", path.casefold()))


def _rises_steadily(numbers: Sequence[Any]) -> bool:
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    return len(steps) == 1 and steps.pop() > 0


def check_numbering(name: str, paths: Sequence[str], allow_uneven: bool) -> None:
    """`paths` are in natural order. Names without any number are taken as they come."""
    if len(paths) < 2:
        return
    root = len(common_path(paths))
    stems = [_SUFFIX.sub("", path[root:].casefold()) for path in paths]
    numbers = [[int(digits) for digits in _DIGITS.findall(stem)] for stem in stems]
    if not any(numbers):
        return
    patterns = [_DIGITS.sub("#", stem) for stem in stems]
    usual = Counter(patterns).most_common(1)[0][0]
    if odd := [path for path, pattern in zip(paths, patterns, strict=True) if pattern != usual]:
        raise ReadError(
            f"{name}: {some_names(odd)} is not named like {os.path.basename(paths[patterns.index(usual)])}, so its "
            f"place is unknown. It may be a doubled slice or part of another image. {_PICK}"
        )
    decimals = list(zip(*[map(Decimal, _DECIMALS.findall(stem)) for stem in stems], strict=True))
    # Beside the slice number there may be others, such as a time stamp.
    if any(map(_rises_steadily, [*zip(*numbers, strict=True), *decimals])):
        return
    if any(_rises_steadily(sorted(field)) for field in decimals):
        raise ReadError(
            f"{name}: its slices are numbered with decimals of unequal length, which natural order does not sort by "
            f"value ({some_names(paths)}). Pass the list of files in their order."
        )
    fields = [[b - a for a, b in itertools.pairwise(field)] for field in zip(*numbers, strict=True)]
    steps = next((steps for steps in fields if any(steps)), fields[-1])
    if (step := min(steps)) <= 0:
        twins = paths[steps.index(step) :][:2]
        raise ReadError(f"{name}: a slice number is doubled: {' and '.join(map(os.path.basename, twins))}. {_PICK}")
    if not allow_uneven:
        holes = [at for at, found in enumerate(steps) if found != step]
        before, after = map(os.path.basename, paths[holes[0] :][:2])
        others = f", and {len(holes) - 1} more" if len(holes) > 1 else ""
        raise ReadError(
            f"{name}: a slice is missing: the numbering has a hole between {before} and {after}{others}. Restore it, "
            "or stack the slices as they are with allow_uneven=True or by passing the list of files."
        )
