"""Deals groups of samples to the parts of a split, so that each part has its share of every class."""

import itertools
from typing import Any

import numpy as np

from voxfeed.errors import UsageError

_MOST_CELLS = 4_000_000
_CANDIDATES = 200
_ROUNDS = 2000


def checked_fractions(fractions: Any) -> np.ndarray:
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


def assign_parts(groups: np.ndarray, strata: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The part of each sample. Groups and strata are numbered from 0."""
    count, classes = int(groups.max()) + 1, int(strata.max()) + 1
    stratum_of_group = np.empty(count, np.int64)
    stratum_of_group[groups] = strata
    order = np.lexsort([rng.random(count), rng.permutation(classes)[stratum_of_group]])
    parts = np.empty(count, np.int64)
    parts[order] = _dealing_order(count, shares)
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
