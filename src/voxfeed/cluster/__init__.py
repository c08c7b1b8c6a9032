"""Datasets on a Ray cluster. This needs the `ray` extra."""

import importlib.util

from voxfeed.errors import UsageError

if importlib.util.find_spec("ray") is None:
    missing = ModuleNotFoundError("No module named 'ray'", name="ray")
    raise UsageError('This needs Ray, which is not installed. Run: pip install "voxfeed[ray]"') from missing

from voxfeed.cluster.filling import fill_cache

__all__ = ["fill_cache"]
