"""Where a loader stands: its seed, its epoch and its batch. That is all there is to its state.

Frameworks reach it by roundabout ways, which are here too.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from voxfeed.datasets.stage import SeedKey
from voxfeed.errors import UsageError
from voxfeed.loading.order import VERSION, Order

if TYPE_CHECKING:
    from voxfeed.loading.loader import DataLoader


class Position:
    def __init__(self, seed: int) -> None:
        self.seed, self.epoch, self.batch = seed, 0, 0
        self.version = VERSION  # of the order. A run that began under an earlier one stays with it.
        self._owner: object | None = None  # the pass that has begun here, finished or not

    def next_pass(self) -> tuple[SeedKey, int]:
        """The draw and first batch of the pass that would begin now. An abandoned pass counts as an epoch."""
        if self._owner is None:
            return SeedKey(self.seed, self.epoch), self.batch
        return SeedKey(self.seed, self.epoch + 1), 0

    def begin(self, owner: object, first: int | None = None) -> tuple[SeedKey, int]:
        """Starts the next pass, at its own batch or at `first`."""
        if owner is not self._owner:
            draw, batch = self.next_pass()
            self.batch = batch if first is None else first
            self.epoch, self._owner = draw.epoch, owner
        return SeedKey(self.seed, self.epoch), self.batch

    def move(self, owner: object, batch: int) -> None:
        if owner is self._owner:
            self.batch = batch

    def finish(self, owner: object) -> None:
        if owner is self._owner:
            self.epoch, self.batch, self._owner = self.epoch + 1, 0, None

    def set_epoch(self, epoch: int) -> None:
        """A restored position within that very epoch is kept, since training loops call this after restoring."""
        epoch = operator.index(epoch)
        if self._owner is not None or epoch != self.epoch:
            self.epoch, self.batch, self._owner = epoch, 0, None

    def state(self, signature: Mapping[str, Any]) -> dict[str, Any]:
        """`signature` is everything else that the order depends on."""
        return {"version": self.version, "seed": self.seed, "epoch": self.epoch, "batch": self.batch, **signature}

    def restore(self, state: Any, signature: Mapping[str, Any], batches: int | None) -> None:
        """`batches` is the length of an epoch, where that is certain."""
        numbers = ("version", "seed", "epoch", "batch")
        if not isinstance(state, Mapping) or not all(type(state.get(name)) is int for name in numbers):
            raise UsageError("This is not the state of a vf.DataLoader. Pass what its state_dict() returned.")
        if not 1 <= state["version"] <= VERSION:
            raise UsageError(
                f"The state has format version {state['version']}, and this voxfeed reads 1 to {VERSION}. Upgrade it."
            )
        differences = [
            f"{name} is {state.get(name)!r} in the state and {value!r} here"
            for name, value in signature.items()
            if state.get(name) != value
        ]
        if not differences and not 0 <= state["batch"] <= (state["batch"] if batches is None else batches):
            differences.append(f"an epoch has no batch {state['batch']}")
        if differences:
            raise UsageError(
                f"The state does not fit this loader: {'; '.join(differences)}. Build the "
                f"loader as it was, or start the next epoch afresh with set_epoch({state['epoch'] + 1})."
            )
        self.seed, self.epoch, self.batch, self._owner = state["seed"], state["epoch"], state["batch"], None
        self.version = state["version"]


class EpochSampler:
    """The loader's order, or the user's sampler, for frameworks, which call `set_epoch` here and not on the loader."""

    def __init__(self, position: Position, order: Callable[[], Order], given: Any = None) -> None:
        self._position, self._order, self._given = position, order, given

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._order() if self._given is None else self._given)

    def __iter__(self) -> Iterator[int]:
        """The indices of the next pass."""
        return self._order().indices(self._position.next_pass()[0]) if self._given is None else iter(self._given)


def is_skipping(reader: FrameType) -> bool:
    """Whether Accelerate's `skip_first_batches`, by which a Trainer resumes, is reading. It offers no other hook."""
    code = reader.f_code
    return code.co_qualname.startswith("skip_first_batches") and reader.f_globals["__name__"].startswith("accelerate.")


def shell_setting(loader: "DataLoader", name: str) -> Any:
    """An attribute as `skip_first_batches` sees it, or AttributeError where torch's default is right.

    That function builds a torch DataLoader from these, whose batch sampler leaves out the first batches. Built on the
    user's dataset, that one would have other random draws, no padding, no device and no budget. So it is made an empty
    shell: its "indices" are batch numbers, and its "dataset" hands on the batches of the real loader.
    """
    settings = {
        "dataset": _Batches(loader),
        "batch_sampler": _BatchNumbers(loader),
        "sampler": None,
        "collate_fn": _unchanged,
        "prefetch_factor": None,
        "generator": torch.Generator(),  # or torch's loader would draw from the trainer's
    }
    if name not in settings:
        raise AttributeError(name)
    return settings[name]


class _BatchNumbers:
    """Never ends by itself: the real loader knows when the epoch does."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[int, Iterator[Any]]]:
        """Each number comes with the pass that makes its batch, which has not begun before the first is asked for."""
        return zip(itertools.count(), itertools.repeat(iter(self._loader)))


class _Batches:
    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getitems__(self, asked: tuple[int, Any]) -> Any:
        number, batches = asked
        batches.start_at(number)
        return next(batches)


def _unchanged(batch: Any) -> Any:
    return batch
