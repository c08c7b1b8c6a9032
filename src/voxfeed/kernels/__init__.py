"""Numba loops over plain arrays. All release the GIL.

Importing Numba takes longer than the rest of voxfeed, so a kernel's module is imported on first use:
write `kernels.copy.convert(...)` after `from voxfeed import kernels`.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from voxfeed.kernels import colours, copy, foreground, outlines, pread, resample, rescale, runs, statistics, voxels

__all__ = ["colours", "copy", "foreground", "outlines", "pread", "resample", "rescale", "runs", "statistics", "voxels"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
