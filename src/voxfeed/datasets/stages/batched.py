"""The stage that runs a function, such as a frozen network, on collated blocks of samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.cache.changes import observed
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import Opening, kinds_of
from voxfeed.datasets.runner import Runner, whole_reads
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.datasets.stage import Inputs, SeedKey, Stage
from voxfeed.errors import MemoryBudgetError, UsageError, WorkerError
from voxfeed.formats.array import as_numpy, is_tensor
from voxfeed.transforms.apply import name_of
from voxfeed.util.tags import Tag
from voxfeed.util.tree import replaced

if TYPE_CHECKING:
    from voxfeed.datasets.models import Models


class BatchStage(Stage):
    """Blocks are runs of the parent's indices, so a sample's result never depends on the order of loading."""

    runs_user_code = True
    draws = 1
    _tag = Tag("BatchStage")

    def __init__(self, parent: Stage, function: Callable[[Any], Any], batch_size: int, device: Any) -> None:
        if not callable(function):
            raise UsageError(f"map_batch takes a function of a batch, not {function!r}.")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise UsageError(f"map_batch: batch_size={batch_size!r} must be a positive int.")
        self.parents, self.function, self.batch_size, self._device = (parent,), function, int(batch_size), device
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

    def open_group(self, index: int, draw: SeedKey, runner: Runner) -> None:
        self.make(index, draw, runner)

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        block = self._block_of(index)
        draw = draw if self._salt else draw._replace(repeat=0)  # with nothing random before, a repeat is the same
        results, failures = runner.shared((id(self), block, draw), lambda: self._run(block, draw, runner))
        if index in failures:
            raise failures[index]
        return runner.taken_up(results[index])

    def _run(self, block: range, draw: SeedKey, runner: Runner) -> tuple[dict[int, Any], dict[int, Exception]]:
        """An item that cannot be made or read fails alone, so that skipping it does not lose the rest of its block."""
        samples: dict[int, Any] = {}
        failures: dict[int, Exception] = {}
        results = None
        with runner.apart() if self._parent_starts is None else contextlib.nullcontext(runner) as upstream:
            for index in block:
                with _noting(failures, index), upstream.gathering():
                    samples[index] = self.parents[0].make(index, draw, upstream)
            while results is None and (samples := {i: s for i, s in samples.items() if i not in failures}):
                results = self._render_and_call(samples, block, draw, runner, failures)
        lazy = {
            i: Opening().lazy(r, kinds_of(s), repr(self))
            for (i, s), r in zip(samples.items(), results or (), strict=True)
        }
        return runner.set_aside(runner.own(lazy)), failures

    def _render_and_call(
        self, samples: dict[int, Any], block: range, draw: SeedKey, runner: Runner, failures: dict[int, Exception]
    ) -> list[Any] | None:
        from voxfeed.batching.collate import Layout
        from voxfeed.batching.ragged import Ragged
        from voxfeed.datasets.models import Models

        find_models = functools.partial(runner.in_caller, repr(self), functools.partial(Models, self.function))
        models = runner.once_a_pass((id(self), "models"), find_models)
        try:
            layout = Layout(list(samples.values()), list(samples), Ragged())
        except UsageError as error:
            raise UsageError(
                f"{self!r} needs samples of one shape, whatever the loader's ragged= is. Put vf.Resize, vf.CropOrPad "
                f"or .patches before it. {str(error).partition(' Pass ragged=')[0]}"
            ) from None
        with runner.workspace(whole_reads(samples), sum(layout.sizes)) as work:
            assembly = layout.bind([np.empty(size, np.uint8) for size in layout.sizes])
            indices = list(samples)
            for number, failure in assembly.write(range(len(indices)), work).items():
                with _noting(failures, indices[number]):
                    raise failure
            if failures.keys() & samples.keys():
                return None
            call = functools.partial(self._call, models, assembly.batch, len(samples), block, draw)
            return runner.in_caller(repr(self), call)

    def _call(self, models: "Models", batch: Any, count: int, block: range, draw: SeedKey) -> list[Any]:
        import torch

        from voxfeed.batching.collate import uncollate
        from voxfeed.batching.device import called_on_device

        try:
            with observed(self.user_code()), globals_restored(), torch.no_grad(), models.in_eval_mode():
                seed_globals(draw.number(self._salt, block.start))
                result = called_on_device(self.function, batch, models.device(self._device), models.dtype)
            return replaced(uncollate(result, count), _own_array)
        except Exception as error:
            name_origin(error, f"in {self!r}, on items {block[0]} to {block[-1]}")
            raise

    def parameters(self) -> Any:
        return ()

    def trace(self, index: int, inputs: Inputs) -> None:
        block = self._block_of(index)  # the function sees all of it, so any of it may matter
        inputs.add((index if inputs.draws else index - block.start, inputs.shared(self, block)))

    def user_code(self) -> list[Any]:
        return [self.function]


@contextlib.contextmanager
def _noting(failures: dict[int, Exception], index: int) -> Iterator[None]:
    try:
        yield
    except (MemoryBudgetError, WorkerError):
        raise
    except Exception as error:
        failures[index] = error


def _own_array(value: Any) -> Any:
    """A copy, so that one sample does not keep its whole block alive."""
    return np.array(as_numpy(value))[()] if is_tensor(value) or isinstance(value, np.ndarray) else value
