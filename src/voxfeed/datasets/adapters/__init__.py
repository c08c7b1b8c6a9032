"""Calling other libraries' transforms with what each of them expects. None of them is imported unless it is in use."""

from collections.abc import Callable
from typing import Any

from voxfeed.datasets.adapters.albumentations import call_albumentations
from voxfeed.datasets.adapters.medical import call_monai, call_torchio
from voxfeed.datasets.opening import Kinds

Adapter = Callable[[Any, dict[Any, Any], Kinds], Any]  # from a transform, a rendered sample and its kinds, to a sample
ADAPTERS: dict[str, Adapter] = {"monai": call_monai, "torchio": call_torchio, "albumentations": call_albumentations}


def library_of(code: Any) -> str | None:
    """The library whose transform it is, or derives from."""
    packages = (kind.__module__.partition(".")[0] for kind in type(code).__mro__)
    return next((package for package in packages if package in ADAPTERS), None)
