"""Random permutations that are computed only where they are looked at.

Stored states rely on these exact numbers, so this is plain integer arithmetic: NumPy's generators may change.
"""

from typing import Any

import numpy as np

_ROUNDS = 12  # the shortest ranges need this many to come out even
_GOLDEN = 0x9E3779B97F4A7C15


def hashed(values: Any, key: Any) -> np.ndarray:
    """64 well-mixed bits for each value, by the finaliser of SplitMix64."""
    mixed = np.atleast_1d(values).astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(key, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)


def permuted(values: np.ndarray, lengths: Any, keys: Any) -> np.ndarray:
    """Where the key's permutation of `range(length)` takes each value. Each may have a length and key of its own."""
    lengths, keys = (np.broadcast_to(np.asarray(each, np.uint64), values.shape) for each in (lengths, keys))
    result = _scrambled(values.astype(np.uint64), lengths, keys)
    while (outside := np.flatnonzero(result >= lengths)).size:  # each step stays on the value's own cycle
        result[outside] = _scrambled(result[outside], lengths[outside], keys[outside])
    return result.astype(np.int64)


def _scrambled(values: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A Feistel network on the rows and columns of a near-square table with at least `length` cells."""
    width = np.ceil(np.sqrt(lengths)).astype(np.uint64)
    height = (lengths + width - np.uint64(1)) // width
    row, column = np.divmod(values, width)
    for number in range(_ROUNDS):
        shift = hashed(column, keys + np.uint64(number)) >> np.uint64(1)
        row, column, height, width = column, (row + shift) % height, width, height
    return row * width + column
