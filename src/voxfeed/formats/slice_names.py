"""Pairs masks with the DICOM slices that they are named after. Z follows the slices' positions, not their names."""

import os
import re
from collections.abc import Sequence

_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]{0,4})+$")
_NUMBER = re.compile(r"[0-9]+")


def named_after(slices: Sequence[str], masks: Sequence[str]) -> list[str] | None:
    """The mask of each slice: by whole names, or else by the numbers in them. None unless they pair one to one."""
    if len(slices) != len(masks):
        return None
    stems = [[_SUFFIXES.sub("", os.path.basename(path).lower()) for path in paths] for paths in (slices, masks)]
    for wanted, offered in (stems, map(_counts, stems)):
        by_name = dict(zip(offered, masks, strict=True))
        if len(by_name) == len(masks) and by_name.keys() == set(wanted):
            return [by_name[name] for name in wanted]
    return None


def _counts(stems: list[str]) -> list:
    """The numbers in each name, without those that all names share."""
    numbers = [tuple(map(int, _NUMBER.findall(stem))) for stem in stems]
    if len(set(map(len, numbers))) > 1:
        return numbers
    varying = [at for at, column in enumerate(zip(*numbers, strict=True)) if len(set(column)) > 1]
    return [tuple([own[at] for at in varying]) for own in numbers]
