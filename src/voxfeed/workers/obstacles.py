"""What keeps the user's code out of worker processes, or out of forked ones, as far as can be seen beforehand."""

import multiprocessing
import sys
from types import FunctionType, ModuleType
from typing import Any

import torch

from voxfeed.formats import tensorstores
from voxfeed.util.introspect import is_users, names_used, references

# Their threads are missing in a fork, where using them hangs or aborts.
_BREAK_IN_A_FORK = ("polars", "jax", "tensorflow")
_ON_A_DEVICE = (torch.Tensor, torch.Generator, torch.UntypedStorage, torch.Stream)
_CUDA_ONLY = (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph)


def start_method_of(context: Any) -> str | None:
    """The method that `multiprocessing_context` names, if any."""
    return context if context is None or isinstance(context, str) else context.get_start_method()


def torch_would_fork(method: str | None) -> bool:
    methods = multiprocessing.get_all_start_methods()  # the default comes first
    return "fork" in methods and (method or multiprocessing.get_start_method(allow_none=True) or methods[0]) == "fork"


def fork_breakers(reached: list[Any]) -> dict[str, bool]:
    """The loaded libraries that break in a fork, and for each whether the code is seen to use it."""
    packages = {_package_of(item) for item in reached}
    loaded = [name for name in _BREAK_IN_A_FORK if sys.modules.get(name)]
    if tensorstores.has_started() or "tensorstore" in packages:
        loaded.append("tensorstore")
    for function in _users_functions(reached) if loaded else ():
        packages.update(names_used(function.__code__))  # an import in its body
        packages.update(_package_of(reference.value) for reference in references(function))
    return {name: name in packages for name in loaded}


def device_use(reached: list[Any]) -> str | None:
    """Why the code seems to use a GPU. A `torch.device` among settings does not count unless the code mentions it."""
    for item in reached:
        if type(item) is not torch.device and (reason := device_state(item)):
            return reason
    if not any(map(device_state, reached)):
        return None
    names = {name for function in _users_functions(reached) for name in names_used(function.__code__)}
    for item in reached:
        for _, key, value, _ in references(item, sample_data=True):
            is_setting = type(key) is str and key not in names and not isinstance(item, FunctionType)
            if not is_setting and (reason := device_state(value)):
                return reason
    return None


def device_state(item: Any) -> str | None:
    kind = type(item)
    if issubclass(kind, _CUDA_ONLY) or str(kind.__module__).partition(".")[0] == "cupy":
        return f"it holds CUDA state (a {kind.__module__}.{kind.__name__})"
    device = item if kind is torch.device else item.device if issubclass(kind, _ON_A_DEVICE) else None
    if device is None or device.type in ("cpu", "meta"):
        return None
    what = f'torch.device("{device}")' if item is device else f"a {kind.__name__} on {device}"
    return f"it holds {device.type.upper()} state ({what})"


def is_cuda_in_a_fork(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    return "CUDA" in text and ("forked subprocess" in text or "initialization error" in text)


def _users_functions(reached: list[Any]) -> list[FunctionType]:
    return [item for item in reached if type(item) is FunctionType and is_users(item)]


def _package_of(item: Any) -> str:
    if type(item) is ModuleType:
        return item.__name__.partition(".")[0]
    return str((item if issubclass(type(item), type | FunctionType) else type(item)).__module__).partition(".")[0]
