"""Blends overlapping patches as they come, holding only the overlaps that still wait for a neighbour.

The window is a product of one curve for each axis, so blending goes axis by axis. A patch adds what its neighbour
before it along X left behind, leaves its own tail for the next, and does the same with the rest along Y, then Z.
What remains, the cell from its corner to the next corners, is finished.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from voxfeed.memory.spill import SpillFile
from voxfeed.util.windows import Shape, Window, whole

_SIGMA = 0.125  # of the patch's length, as in nnU-Net and MONAI


@dataclass(frozen=True)
class Axis:
    """Where patches lie along one axis of the result. Their `weights` add up to 1 at every position."""

    corners: list[int]
    length: int
    weights: list[np.ndarray]

    @classmethod
    def of(cls, corners: list[int], patch: int, length: int, size: int) -> "Axis":
        """From the input's corners, patch and length, where the model turns `patch` voxels into `size`."""
        corners, length = [corner * size // patch for corner in corners], -(-length * size // patch)
        nearest = (2 * np.arange(size) + 1) * patch // (2 * size)
        curve = np.exp(-0.5 * ((nearest - (patch - 1) / 2) / (_SIGMA * patch)) ** 2)[:length]
        total = np.zeros(length)
        for corner in corners:
            total[corner : corner + size] += curve
        return cls(corners, length, [(curve / total[corner : corner + size]).astype(np.float32) for corner in corners])

    def cell(self, at: int) -> slice:
        """The positions for which this patch is the last."""
        return slice(self.corners[at], self.corners[at + 1] if at + 1 < len(self.corners) else self.length)


@dataclass(frozen=True)
class _Tail:
    awaits: tuple[int, ...]  # the place of the patch that adds it
    shape: Shape
    values: np.ndarray | int  # or their offset in the scratch file


class Blender:
    """Takes patches in C order. Tails beyond `room` bytes wait on disk.

    Patches may be left out. Then the result is right wherever none of those lay.
    """

    def __init__(self, axes: list[Axis], channels: int, room: int, device: torch.device) -> None:
        self.axes = axes
        shape = (channels, *(len(axis.weights[0]) for axis in axes))
        self._patch = torch.empty(shape, dtype=torch.float32, device=device)
        self._room = room - self._patch.nbytes
        self._tails: list[deque[_Tail]] = [deque() for _ in axes]  # each in the order in which they are needed
        self._spill = SpillFile()

    def add(self, place: tuple[int, ...], values: torch.Tensor) -> tuple[Window, torch.Tensor]:
        """Returns the (Z, Y, X) cell that a (C, Z, Y, X) patch finishes, and its values, valid until the next call."""
        z, y, x = (axis.weights[at] for axis, at in zip(self.axes, place, strict=True))
        window = torch.from_numpy((z[:, None] * y)[:, :, None] * x).to(self._patch.device)
        rest = torch.mul(values[:, : len(z), : len(y), : len(x)].float(), window, out=self._patch)
        cell = tuple(axis.cell(at) for axis, at in zip(self.axes, place, strict=True))
        for axis in (2, 1, 0):
            if (earlier := self._take(axis, place)) is not None:
                rest.narrow(axis + 1, 0, earlier.shape[axis + 1]).add_(torch.from_numpy(earlier).to(rest.device))
            finished = cell[axis].stop - cell[axis].start
            rest, tail = rest.split_with_sizes([finished, rest.shape[axis + 1] - finished], axis + 1)
            if tail.numel():
                self._leave(axis, (*place[:axis], place[axis] + 1, *place[axis + 1 :]), tail, earlier)
        return cell, rest

    def close(self) -> None:
        for tails in self._tails:
            while tails:
                self._release(tails.popleft())

    def _leave(self, axis: int, awaits: tuple[int, ...], tail: torch.Tensor, spare: np.ndarray | None) -> None:
        values = spare if spare is not None and spare.shape == tail.shape else np.empty(tail.shape, np.float32)
        torch.from_numpy(values).copy_(tail)
        # The slowest axis has the longest wait, so it leaves room for the others.
        fits = self._room >= values.nbytes + (0 if axis else 4 * self._patch.nbytes)
        self._room -= values.nbytes * fits
        self._tails[axis].append(_Tail(awaits, values.shape, values if fits else self._spill.write(values)))

    def _take(self, axis: int, place: tuple[int, ...]) -> np.ndarray | None:
        tails = self._tails[axis]
        while tails and tails[0].awaits < place:  # their patches were left out
            self._release(tails.popleft())
        if not tails or tails[0].awaits != place:
            return None
        tail = tails.popleft()
        if isinstance(tail.values, np.ndarray):
            values = tail.values
        else:
            values = np.empty(tail.shape, np.float32)
            self._spill.read(tail.values, tail.shape, whole(tail.shape), values)
        self._release(tail)
        return values

    def _release(self, tail: _Tail) -> None:
        if isinstance(tail.values, np.ndarray):
            self._room += tail.values.nbytes
        else:
            self._spill.free(tail.values)
