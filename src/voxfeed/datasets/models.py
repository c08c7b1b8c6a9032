"""The torch modules behind the user's function: where they are, what they take, and running them in eval mode."""

import contextlib
import inspect
import itertools
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from voxfeed.batching.device import resolve_device
from voxfeed.datasets.seeding import reachable
from voxfeed.util import compat


class Models:
    """The modules that some code can reach, also by way of methods other than `forward`.

    own: the code itself if it is a module, or the module whose method it is.
    dtype: that of their weights, or None if they have none or differ.
    """

    def __init__(self, code: Any) -> None:
        found = list(reachable(code))
        self._modules = [item for item in found if issubclass(type(item), torch.nn.Module)]
        self._is_compiled = any(compat.is_compiled(item) for item in found if type(item) is types.FunctionType)

        owner = code.__self__ if inspect.ismethod(code) else code
        self.own = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        weights = _first_weights([self.own]) or _first_weights(self._modules)
        self._devices = [weight.device for weight in weights]
        dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else None

    def device(self, asked: Any) -> torch.device:
        """For "auto", where the weights are. Of several places an accelerator wins, and with none the best device."""
        if asked != "auto" or not self._devices:
            return resolve_device(asked)
        return next((device for device in self._devices if device.type != "cpu"), self._devices[0])

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """These, and any others that this thread calls, so BatchNorm learns nothing; then their modes are put back."""
        thread, switched = threading.get_ident(), []

        def switch(module: torch.nn.Module, arguments: Any = None) -> None:
            if getattr(module, "training", False) and threading.get_ident() == thread:
                for part in module.modules():
                    if part.training:
                        part.training = False
                        switched.append(part)

        with contextlib.ExitStack() as stack:
            if not self._is_compiled:  # or each new hook would have it compiled again
                stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(switch))
            try:
                for module in self._modules:
                    switch(module)
                yield
            finally:
                for part in switched:
                    part.training = True


def _first_weights(modules: list[torch.nn.Module]) -> list[torch.Tensor]:
    """A weight of each whole model, floating if possible. Buffers count only if there are no parameters at all."""
    parts = {id(part) for module in modules for part in module.children()}
    wholes = [module for module in modules if id(module) not in parts]
    weights = []
    for whole in [whole for whole in wholes if next(whole.parameters(), None) is not None] or wholes:
        tensors = list(itertools.chain(whole.parameters(), whole.buffers()))
        weights += sorted(tensors, key=lambda tensor: not tensor.is_floating_point())[:1]
    return weights
