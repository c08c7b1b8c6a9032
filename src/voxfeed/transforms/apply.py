"""The user's own function of an array, as a step of the plan."""

import functools
import math
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import as_numpy
from voxfeed.transforms.base import Transform, per_axis
from voxfeed.transforms.fields import EachVolume
from voxfeed.util.tags import Tag
from voxfeed.util.windows import Shape, Window, relative
from voxfeed.volume.plan.functions import Function, saturate
from voxfeed.volume.plan.steps import filtered
from voxfeed.volume.volume import Volume


def name_of(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__name__", type(code).__name__)


@dataclass(frozen=True, repr=False)
class Apply(EachVolume):
    """Calls `fn(array)` on each window that is read, with all channels and `halo` more voxels to each side.

    `fn` returns an array of the same shape, in which a voxel depends on nothing further away than `halo`. It runs on
    the loader's threads. The result has the input's dtype, or is rounded and saturated to `dtype`.
    """

    fn: Any
    halo: Any = 0
    dtype: Any = field(default=None, kw_only=True)
    # What is remembered of a volume, such as a statistic, holds for this step alone: functions cannot be compared.
    _token: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, compare=False)
    _tag = Tag("Apply", "fn")

    def __repr__(self) -> str:
        given = {"halo": self.halo or None, "dtype": self.dtype, "keys": self.keys}
        options = "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)
        return f"Apply({name_of(self.fn)}{options})"

    def _check(self) -> None:
        if not callable(self.fn) or isinstance(self.fn, Transform):
            self._refuse("it takes a function of an array, as in Apply(lambda values: values * 2)")
        halos = self.halo if isinstance(self.halo, tuple) else (self.halo,)
        if not all(type(halo) is int and halo >= 0 for halo in halos):
            self._refuse("halo is in voxels: an int from 0 up, or one for each axis, as in halo=4 or halo=(0, 4, 4)")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", self._dtype_of(self.dtype))

    @property
    def _step(self) -> Hashable:
        return self._token

    def _changed(self, volume: Volume) -> Volume:
        halo = tuple([reach or 0 for reach in per_axis(self.halo, volume, self, "halo")])
        plan, function = volume._plan, _OnWindows(self, volume, halo)
        return volume._changed(
            filtered(plan, function, np.dtype(self.dtype or plan.dtype), plan.shape[0], halo), self._step
        )


class _OnWindows(Function):
    mixes_channels = True
    scratch_per_voxel = 16  # a guess: its result and one more array, both of float64

    def __init__(self, step: Apply, volume: Volume, halo: Shape) -> None:
        self._step, self._name, self._planar, self._halo = step, volume._name, volume._planar, halo
        self._channels = volume.shape[0]

    def scratch(self, size: Shape) -> int:
        box = [length + 2 * reach for length, reach in zip(size[1:], self._halo, strict=True)]
        return self._channels * math.prod(box) * self.scratch_per_voxel

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        given = source[:, 0] if self._planar else source
        try:
            returned = self._step.fn(given)
        except Exception as error:
            error.add_note(f"[in {self._step!r}, on a window of shape {given.shape} of {self._name}]")
            raise
        result = np.asarray(as_numpy(returned))
        if result.shape != given.shape or result.dtype.kind not in "biuf":
            found = "None" if returned is None else f"{result.dtype} of shape {result.shape}"
            raise UsageError(
                f"{self._step!r} was given shape {given.shape} of {self._name}, and returned {found}. It must return "
                "numbers of the same shape, C included. To change a shape, use the function in .map without Apply."
            )
        values = result.reshape(source.shape)[relative(window, box)]
        if self._step.dtype is None and not _holds(out.dtype, values):
            wider = "float32" if values.dtype.kind == "f" else values.dtype.name
            raise UsageError(
                f"{self._step!r} returned {values.dtype}, which the {out.dtype} of {self._name} cannot hold. Say what "
                f'the result is to be, as in Apply({name_of(self._step.fn)}, dtype="{wider}").'
            )
        saturate(values, out)


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    if dtype.kind == "f" or np.can_cast(values.dtype, dtype):
        return True
    return values.dtype.kind != "f" and np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max
