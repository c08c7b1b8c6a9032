"""Values that a plain cast would get wrong: those out of a dtype's range, and labels just beside whole numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voxfeed.formats.array import as_numpy
from voxfeed.util.tree import leaves
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Window
from voxfeed.volume.plan.functions import NEARLY_WHOLE, Function, saturate, snap

_LOOKED_AT = 1 << 15  # values of one array


class Narrowing(Function):
    """To integers: drops fractions as NumPy does, but not those of nearly whole labels, and never wraps around."""

    is_pointwise = True
    scratch_per_voxel = 36

    def __init__(self, is_label_map: bool) -> None:
        self._is_label_map = is_label_map
        self.outlier: Any = None  # a value that did not fit

    def __call__(self, source: np.ndarray, box: Window, out: np.ndarray, window: Window, numbers: np.ndarray) -> None:
        if source.dtype.kind == "f":
            source = np.trunc(snap(source) if self._is_label_map else source)
        limits = np.iinfo(out.dtype)
        for end in (source.min().item(), source.max().item()):
            self.outlier = self.outlier if limits.min <= end <= limits.max else end
        saturate(source, out)

    def warn(self, name: str, dtype: np.dtype) -> None:
        if self.outlier is not None:
            warn_once(
                "a dtype too narrow",
                f"{name}: holds {self.outlier}, which {dtype} cannot, so such values became the nearest that it can, "
                "and NaN 0. Read a wider dtype, scale them first with vf.Rescale, or confirm it with vf.Cast.",
            )


def warn_of_nearly_whole(name: str, labels: np.ndarray) -> None:
    """Of float labels. Soft ones, which also lie far from whole numbers, are left alone."""
    values = labels.flat[:: labels.size // _LOOKED_AT | 1]
    with np.errstate(invalid="ignore"):
        whole = np.rint(values)
        errors = np.abs(values - whole)
    if errors.any() and errors.max() < NEARLY_WHOLE and (errors := errors * (whole != 0)).any():
        at = errors.argmax()
        warn_once(
            "nearly whole labels",
            f"{name}: its labels lie just beside whole numbers. {values[at]} is not the class {whole[at]:.0f}, and "
            '.long() rounds down. Round them with vf.Cast("int16", keys=...).',
        )


def check_delivered_labels(sample: Any, batch: Any) -> None:
    """`batch` has the arrays of the lazy `sample`, and maybe of others."""
    for key, value in sample.items() if isinstance(sample, dict) and isinstance(batch, Mapping) else ():
        if getattr(value, "_label_map", False) is True and value.dtype.kind == "f":
            for array in leaves(batch.get(key)):
                if isinstance(array := as_numpy(array), np.ndarray):
                    warn_of_nearly_whole(f"The label map {key!r}", array)
