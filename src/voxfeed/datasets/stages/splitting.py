"""Splits and folds: groups of samples are dealt to parts, so that each part has its share of every class."""

import itertools
from typing import Any

import numpy as np

from voxfeed.datasets.fields import describe, filled_column, find_fields, names_in
from voxfeed.datasets.records.columns import group_numbers
from voxfeed.datasets.stage import SeedKey, Stage
from voxfeed.datasets.stages.expanding import ExpandingStage, UnbatchStage
from voxfeed.datasets.stages.selection import SubsetStage, volumes_of
from voxfeed.datasets.wording import counted, warn
from voxfeed.errors import UsageError

_MOST_CELLS = 4_000_000
_CANDIDATES = 200
_ROUNDS = 2000


def split(parent: Stage, fractions: Any, by: Any, stratify: Any, seed: int) -> list[Stage]:
    shares = _checked_fractions(fractions)
    groups, strata = _groups_and_strata(parent, by, stratify, seed, "split", int(np.count_nonzero(shares)))
    dealt = _dealing_order(int(groups.max()) + 1, shares)
    parts = _assign_parts(groups, strata, shares, dealt, SeedKey(int(seed), 0).rng("split"))
    _warn_of_shared_volumes(parent, parts, "split")
    return [SubsetStage(parent, np.flatnonzero(parts == part)) for part in range(len(shares))]


def folds(parent: Stage, k: int, by: Any, stratify: Any, seed: int) -> list[tuple[Stage, Stage]]:
    if not isinstance(k, int | np.integer) or k < 2:
        raise UsageError(f"folds takes their number, 2 or more, as in .folds(5), not {k!r}.")
    groups, strata = _groups_and_strata(parent, by, stratify, seed, "folds", int(k))
    if (count := int(groups.max()) + 1) == k:  # each is held out alone
        parts = groups
    else:
        rng = SeedKey(int(seed), 0).rng("folds")
        parts = _assign_parts(groups, strata, np.full(k, 1 / k), np.arange(count) % k, rng)
    _warn_of_shared_volumes(parent, parts, "folds")
    return [
        (SubsetStage(parent, np.flatnonzero(parts != part)), SubsetStage(parent, np.flatnonzero(parts == part)))
        for part in range(k)
    ]


def _groups_and_strata(
    parent: Stage, by: Any, stratify: Any, seed: Any, step: str, parts: int
) -> tuple[np.ndarray, np.ndarray]:
    def codes(fields: list[str]) -> np.ndarray:
        return group_numbers([filled_column(parent, field, step) for field in fields])

    if not isinstance(seed, int | np.integer):
        raise UsageError(f"{step} needs a whole number as seed=, so that it is the same in every run, not {seed!r}.")
    fields = find_fields(parent, names_in(by) + names_in(stratify), step)
    by, stratify = fields[: len(names_in(by))], fields[len(names_in(by)) :]
    groups = codes(by) if by else np.arange(len(parent))
    strata = codes(stratify) if stratify else np.zeros(len(parent), np.int64)
    if (count := int(groups.max(initial=-1)) + 1) < parts:
        units = f"{counted(count, 'distinct value')} of {by}" if by else counted(count, "sample")
        raise UsageError(f"{step} cannot make {parts} parts from {units}. Ask for fewer parts.")
    return groups, strata


def _warn_of_shared_volumes(parent: Stage, parts: np.ndarray, step: str) -> None:
    cuts = [each for each in parent.walk() if isinstance(each, ExpandingStage) and not isinstance(each, UnbatchStage)]
    if not cuts:
        return
    _, first, volumes = np.unique(volumes_of(parent, np.arange(len(parts))), return_index=True, return_inverse=True)
    if len(strays := np.flatnonzero(parts != parts[first][volumes])):
        warn(
            f".{step} after .{cuts[0]!r} puts pieces of one volume into several parts, so what is held out has been "
            f"trained on. That holds for {counted(len(np.unique(volumes[strays])), 'volume')}, such as that of "
            f"{describe(parent, int(strays[0]))}. Put .{step} first, or give by= the field that names the volume or "
            "the patient. To hold out a region of one volume, use vf.Crop."
        )


def _checked_fractions(fractions: Any) -> np.ndarray:
    try:
        shares = np.array(fractions, np.float64)
    except (TypeError, ValueError):
        shares = np.array([np.nan])
    if shares.ndim == 0:
        shares = np.array([shares, 1 - shares])
    if shares.ndim != 1 or not (shares >= 0).all() or abs(shares.sum() - 1) > 1e-6:
        raise UsageError(
            f"split takes fractions that add up to 1, such as (0.8, 0.1, 0.1), or one such as 0.8, not {fractions!r}."
        )
    return shares


def _assign_parts(
    groups: np.ndarray, strata: np.ndarray, shares: np.ndarray, dealt: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The part of each sample. Groups and strata are numbered from 0, and `dealt` has a part for each group."""
    count, classes = int(groups.max()) + 1, int(strata.max()) + 1
    stratum_of_group = np.empty(count, np.int64)
    stratum_of_group[groups] = strata
    order = np.lexsort([rng.random(count), rng.permutation(classes)[stratum_of_group]])
    parts = np.empty(count, np.int64)
    parts[order] = dealt
    # Among very many groups chance evens out their sizes, and their table would be large.
    if count < len(groups) and count * classes <= _MOST_CELLS:
        contents = np.bincount(groups * classes + strata, minlength=count * classes).reshape(count, classes)
        _even_out(parts, contents, shares, rng)
    return parts[groups]


def _dealing_order(count: int, shares: np.ndarray) -> np.ndarray:
    """Part numbers, spread so evenly that any stretch of them has about the right shares."""
    sizes = np.maximum(np.floor(shares * count + 1e-9).astype(np.int64), shares > 0)
    while sizes.sum() < count:
        sizes[np.argmax(shares * count - sizes)] += 1
    while sizes.sum() > count:
        sizes[np.argmax(sizes)] -= 1
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    return np.repeat(np.arange(len(sizes)), sizes)[np.argsort(places, kind="stable")]


def _even_out(parts: np.ndarray, contents: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> None:
    """Moves and swaps groups while that lowers the chi-squared distance from the wanted counts."""
    contents = np.column_stack([contents, contents.sum(axis=1)])
    weighted = contents / np.sqrt(contents.sum(axis=0))
    excess = np.array([weighted[parts == part].sum(axis=0) for part in range(len(shares))])
    excess -= np.outer(shares, weighted.sum(axis=0))
    pairs = list(itertools.combinations(np.flatnonzero(shares).tolist(), 2))
    for _ in range(_ROUNDS):
        improved = False
        for one, other in pairs:
            (ours, giving), (theirs, taking) = (_offers(parts == part, weighted, rng) for part in (one, other))
            # Half the change in the two parts' squared excess, if giving[i] goes one way and taking[j] the other.
            gap = excess[one] - excess[other]
            change = ((giving - gap) * giving).sum(axis=1)[:, None] + ((taking + gap) * taking).sum(axis=1)
            change -= 2 * giving @ taking.T
            change = change.round(9)  # So that no machine's last digits decide between equals.
            if len(ours) == 1:
                change[:, -1] = 0
            if len(theirs) == 1:
                change[-1] = 0
            i, j = divmod(int(change.argmin()), change.shape[1])
            if change[i, j] < 0:
                parts[ours[i : i + 1]], parts[theirs[j : j + 1]] = other, one
                excess[one] -= giving[i] - taking[j]
                excess[other] += giving[i] - taking[j]
                improved = True
        if not improved:
            return


def _offers(inside: np.ndarray, weighted: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Some of a part's groups, and their contents followed by a row for offering nothing."""
    members = np.flatnonzero(inside)
    members = rng.choice(members, min(len(members), _CANDIDATES), replace=False)
    return members, np.vstack([weighted[members], np.zeros(weighted.shape[1])])
