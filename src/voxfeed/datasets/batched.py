"""The stage that runs a function, such as a frozen network, on collated blocks of samples."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import Opening, kinds_of
from voxfeed.datasets.runner import Runner, render_into, whole_reads
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.datasets.stage import Draw, Stage
from voxfeed.datasets.user_code import name_of
from voxfeed.errors import UsageError
from voxfeed.formats.array import as_numpy, is_tensor
from voxfeed.volume.samples import replaced


class BatchStage(Stage):
    """Blocks are runs of the parent's indices, so a sample's result never depends on the order of loading."""

    runs_user_code = True
    draws = 1

    def __init__(self, parent: Stage, function: Callable[[Any], Any], batch_size: int, device: Any) -> None:
        if not callable(function):
            raise UsageError(f"map_batch takes a function of a batch, not {function!r}.")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UsageError(f"map_batch: batch_size={batch_size!r} must be a positive int.")
        self.parents, self.function, self.batch_size, self._device = (parent,), function, batch_size, device
        self._salt = parent.draws_so_far()

    def __repr__(self) -> str:
        return f"map_batch({name_of(self.function)})"

    @functools.cached_property
    def _parent_starts(self) -> np.ndarray | None:
        """Whole groups of the parent, short ones joined so that blocks are not short too."""
        starts = self.parents[0].group_starts()
        if starts is None:
            return None
        return starts[np.unique(starts.searchsorted([*range(0, len(self), self.batch_size), len(self)]))]

    def group_starts(self) -> np.ndarray:
        if self._parent_starts is not None:
            return self._parent_starts
        return np.append(np.arange(0, len(self), self.batch_size), len(self))

    def _block_of(self, index: int) -> range:
        """A block stays within one group, so that no volume is opened twice."""
        first, stop = 0, len(self)
        if self._parent_starts is not None:
            group = int(self._parent_starts.searchsorted(index, side="right"))
            first, stop = self._parent_starts[group - 1 : group + 1].tolist()
        start = index - (index - first) % self.batch_size
        return range(start, min(start + self.batch_size, stop))

    def open_group(self, index: int, draw: Draw, runner: Runner) -> None:
        self.make(index, draw, runner)

    def make(self, index: int, draw: Draw, runner: Runner) -> Any:
        block = self._block_of(index)
        return runner.shared((id(self), block, draw), lambda: self._run(block, draw, runner))[index - block.start]

    def _run(self, block: range, draw: Draw, runner: Runner) -> list[Any]:
        from voxfeed.batching.collate import Layout
        from voxfeed.batching.ragged import Ragged

        with runner.apart() if self._parent_starts is None else contextlib.nullcontext(runner) as upstream:
            samples = [self.parents[0].make(index, draw, upstream) for index in block]
            layout = Layout(samples, block, Ragged())
            with runner.workspace(whole_reads(samples), sum(layout.sizes)) as work:
                assembly = layout.bind([np.empty(size, np.uint8) for size in layout.sizes])
                for number in range(len(block)):
                    assembly.write(number, functools.partial(render_into, work))
                results = runner.in_caller(repr(self), functools.partial(self._call, assembly.batch, block, draw))
                del assembly
        lazy = [Opening().lazy(result, kinds_of(sample)) for result, sample in zip(results, samples, strict=True)]
        return runner.own(lazy)

    def _call(self, batch: Any, block: range, draw: Draw) -> list[Any]:
        import torch

        from voxfeed.batching.collate import uncollate
        from voxfeed.batching.device import move

        try:
            with globals_restored(), torch.no_grad(), modules_in_eval_mode():
                seed_globals(draw.number(self._salt, block.start))
                result = move(self.function(move(batch, self._device)), "cpu")
            return replaced(uncollate(result, len(block)), _own_array)
        except Exception as error:
            name_origin(error, f"in {self!r}, on items {block[0]} to {block[-1]}")
            raise


def _own_array(value: Any) -> Any:
    """A copy, so that one sample does not keep its whole block alive."""
    return np.array(as_numpy(value))[()] if is_tensor(value) or isinstance(value, np.ndarray) else value


@contextlib.contextmanager
def modules_in_eval_mode() -> Iterator[None]:
    """Any module that this thread calls runs in eval mode, so BatchNorm learns nothing; then its mode is put back."""
    import torch

    thread, switched = threading.get_ident(), []

    def switch(module: torch.nn.Module, arguments: Any) -> None:
        if getattr(module, "training", False) and threading.get_ident() == thread:
            for part in module.modules():
                if part.training:
                    part.training = False
                    switched.append(part)

    hook = torch.nn.modules.module.register_module_forward_pre_hook(switch)
    try:
        yield
    finally:
        hook.remove()
        for part in switched:
            part.training = True
