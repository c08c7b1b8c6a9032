"""Accelerate's `skip_first_batches`, with which a Hugging Face Trainer resumes in mid-epoch.

That function reads a loader's attributes and builds a torch DataLoader from them, whose batch sampler leaves out the
first batches. Built on the user's dataset, that one would have other random draws, no padding, no device and no budget.
So it is shown attributes that make torch's loader an empty shell: its "indices" are batch numbers, and its "dataset"
hands on the batches of the real loader.
"""

import itertools
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from voxfeed.loading.loader import DataLoader


def is_skipping(reader: FrameType) -> bool:
    """Whether that function is what reads an attribute. It offers a loader no other hook."""
    code = reader.f_code
    return code.co_qualname.startswith("skip_first_batches") and reader.f_globals["__name__"].startswith("accelerate.")


def shell_setting(loader: "DataLoader", name: str) -> Any:
    """Raises AttributeError where torch's default is right, which Accelerate then takes."""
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
