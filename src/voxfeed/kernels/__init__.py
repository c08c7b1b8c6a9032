"""Numba loops, and the engine that lowers plans to them and runs them. To read the engine, start at `rows.py`.

Importing Numba takes longer than the rest of voxfeed, so a kernel's module is imported on first use:
write `kernels.voxels.relabel(...)` after `from voxfeed import kernels`.
"""

import importlib
import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
