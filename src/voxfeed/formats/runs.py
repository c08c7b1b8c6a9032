"""Run-length masks: from text to edges, from edges to a window, and back.

A mask's edges are the 0-based start and stop of each run, in one ascending array.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.errors import ReadError
from voxfeed.formats.array import as_numpy
from voxfeed.formats.drawn import digest_of
from voxfeed.util.windows import Shape, Window

_SEPARATORS = str.maketrans("[](),", "     ")
_NO_COUNT = re.compile(r"[^0-9 \t\r\n]|[0-9]{19}")
_NUMBERS_AT_ONCE = 65536


class Runs:
    """Masks on a (Z, Y, X) grid. Each counts from the start of its slice in `planes`, and may run on into the next.

    A later mask is painted over an earlier one.
    """

    def __init__(
        self, masks: Sequence[np.ndarray], shape: Shape, by_columns: bool, values: Any = 1, planes: Any = 0
    ) -> None:
        self._by_columns = by_columns
        self._lines, self._length = shape[:0:-1] if by_columns else shape[1:]
        self.values = np.broadcast_to(np.asarray(values, np.int64), len(masks)).copy()
        self._firsts = np.cumsum([0, *map(len, masks)])
        self._edges = np.concatenate([np.empty(0, np.int64), *masks])
        self._bounds = np.zeros((len(masks), 6), np.int64)  # the starts and then the stops of (z, line, place)
        for number, z in enumerate(np.broadcast_to(planes, len(masks)).tolist()):
            if len(edges := self._edges[self._firsts[number] : self._firsts[number + 1]]):
                edges += z * self._lines * self._length
                self._bounds[number] = self._around(edges)
        self.digest = digest_of(("runs", by_columns), self._firsts, self.values, self._edges)

    def _around(self, edges: np.ndarray) -> list[int]:
        (z0, top), (z1, bottom) = (divmod(int(at) // self._length, self._lines) for at in (edges[0], edges[-1] - 1))
        if z0 < z1:
            top, bottom = 0, self._lines - 1
        return [z0, top, 0, z1 + 1, bottom + 1, self._length]

    def scratch(self, width: int) -> int:
        return 0

    def paint(self, window: Window, out: np.ndarray) -> None:
        z, y, x = (part.start for part in window)
        corner, lines = ((z, x, y), out.swapaxes(1, 2)) if self._by_columns else ((z, y, x), out)
        masks = (self._edges, self._firsts, self._bounds, self.values)
        kernels.runs.paint_runs(*masks, self._lines, self._length, np.array(corner), lines)


def edges_of_pairs(runs: Any, size: int, place: str) -> np.ndarray:
    """From 1-based starts and lengths, as text or numbers. None and NaN, an empty cell, are no runs."""
    numbers = _numbers(runs, place)
    if len(numbers) % 2:
        raise ReadError(
            f"{place}: has {len(numbers):,} numbers, so the last start, {numbers[-1]}, has no length. Runs are pairs "
            "of a start and a length. A spreadsheet cuts a cell off at 32,767 characters: use the original table."
        )
    pairs = numbers.reshape(-1, 2)

    def refuse(wrong: np.ndarray, fault: str) -> None:
        if wrong.any():
            start, length = pairs[run := int(wrong.argmax())].tolist()
            raise ReadError(f"{place}: run {run + 1} (start {start}, length {length}) {fault}")

    refuse(pairs[:, 1] < 0, "has a negative length. Correct it.")
    refuse((pairs[:, 0] < 1) & (pairs[:, 1] > 0), "starts before the first pixel, which is 1. Add 1 to each start.")
    refuse(pairs[:, 0] > size + 1 - pairs[:, 1], f"ends past the last pixel, {size}. Give the shape of its own image.")
    order = np.flatnonzero(pairs[:, 1])
    order = order[np.argsort(pairs[order, 0], kind="stable")]
    edges = pairs[order]
    edges[:, 0] -= 1
    edges[:, 1] += edges[:, 0]
    overlaps = np.zeros(len(pairs), bool)
    overlaps[order[1:]] = edges[1:, 0] < edges[:-1, 1]
    refuse(overlaps, "overlaps another. If starts count from the run before, add them up. Give several masks apart.")
    return edges.reshape(-1)


def _numbers(runs: Any, place: str) -> np.ndarray:
    if runs is None or (isinstance(runs, float) and runs != runs):
        return np.empty(0, np.int64)
    if isinstance(runs, str | bytes):
        text = (runs if isinstance(runs, str) else runs.decode("latin-1")).translate(_SEPARATORS).strip()
        if found := _NO_COUNT.search(text):
            word = text[text.rfind(" ", 0, found.start()) + 1 :][:40].split(" ")[0]
            raise ReadError(f"{place}: {word!r} is no start or length. Runs are whole numbers, as in '1 3 10 5'.")
        return np.fromstring(text, np.int64, sep=" ")
    numbers = _whole(runs)
    if numbers is None or numbers.shape[1:] not in ((), (2,)):
        raise ReadError(f"{place}: runs are whole numbers, as in '1 3 10 5' or [(1, 3), (10, 5)], not {runs!r:.80}.")
    return numbers.reshape(-1)


def _whole(values: Any) -> np.ndarray | None:
    try:
        numbers = np.asarray(as_numpy(values))
    except ValueError:
        return None
    if numbers.dtype.kind not in "iuf" or not ((np.abs(numbers) < 1e18).all() and (numbers % 1 == 0).all()):
        return None
    return numbers.astype(np.int64, copy=False)


def edges_of_counts(counts: Any, size: int, place: str) -> np.ndarray:
    """From COCO's lengths of gaps and runs in turn, as a list or as its compressed text."""
    lengths = _decompressed(counts) if isinstance(counts, str) else _whole(counts)
    if lengths is None or lengths.ndim != 1 or (lengths < 0).any() or (lengths > size).any() or lengths.sum() != size:
        raise ReadError(
            f"{place}: its counts, {counts!r:.60}, are not lengths that add up to the image's {size:,} pixels. "
            "Encode the mask again."
        )
    return np.cumsum(lengths)[: len(lengths) // 2 * 2]


def _decompressed(text: str) -> np.ndarray | None:
    """A signed number is groups of 5 bits, the lowest first, each plus 48, and plus 32 if another follows.

    From the fourth on, a number is the difference from the length two before.
    """
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] > 31:
        return None
    lasts = np.flatnonzero(codes < 32)
    groups = np.diff(lasts, prepend=-1)
    if groups.max() > 10:
        return None
    firsts = lasts + 1 - groups
    lengths = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(firsts, groups)), firsts)
    lengths -= (codes[lasts] >> 4) << 5 * groups
    lengths[1::2], lengths[2::2] = np.cumsum(lengths[1::2]), np.cumsum(lengths[2::2])
    return lengths


def edges_of_bands(bands: Iterable[np.ndarray], shape: Shape, by_columns: bool) -> np.ndarray:
    """From a (Y, X) mask that comes as bool bands of whole rows, whatever the order of the runs."""
    height, width = shape
    found, top, before = [], 0, np.zeros((1, width if by_columns else 1), bool)
    for band in bands:
        # By rows, the band is one long column. Either way, an edge is where a value differs from that above it.
        lines = band if by_columns else band.reshape(-1, 1)
        y, x = np.divmod(np.flatnonzero(lines[1:] != lines[:-1]), lines.shape[1])
        found += [np.flatnonzero(lines[:1] != before) * height + top, x * height + top + y + 1]
        top, before = top + len(lines), lines[-1:].copy()
    edges = np.concatenate([*found, np.flatnonzero(before) * height + top])
    del found
    edges.sort()
    joints = np.flatnonzero(edges[1:] == edges[:-1])  # where a run goes on in the next column
    return np.delete(edges, np.concatenate([joints, joints + 1]))


def text_of_edges(edges: np.ndarray) -> str:
    def text(block: np.ndarray) -> str:
        pairs = np.column_stack([block[::2] + 1, block[1::2] - block[::2]])
        return " ".join(map(str, pairs.reshape(-1).tolist()))

    return " ".join([text(edges[at : at + _NUMBERS_AT_ONCE]) for at in range(0, len(edges), _NUMBERS_AT_ONCE)])
