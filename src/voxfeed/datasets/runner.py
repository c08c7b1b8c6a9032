"""What stages ask of whoever runs them. This plain runner does it all at once; the loader's keeps a budget."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from voxfeed.datasets.opening import kinds_of
from voxfeed.datasets.seeding import globals_restored
from voxfeed.formats.array import ArrayReader
from voxfeed.util.once import Once
from voxfeed.util.tree import replaced
from voxfeed.util.windows import Shape, whole
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.plan.execute import fill
from voxfeed.volume.plan.sources import Source
from voxfeed.volume.plan.steps import from_source
from voxfeed.volume.plan.workspace import Workspace
from voxfeed.volume.room import plain_room
from voxfeed.volume.samples import rendered, volumes_in
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.datasets.stage import SeedKey
    from voxfeed.datasets.stages.user_code import Calls

T = TypeVar("T")


class Runner:
    """Lives as long as one group of samples that share upstream work, or as one sample that stands alone."""

    _is_gathering = False

    def __init__(self) -> None:
        self._shared = Once(keep="results")

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which runs once for the group."""
        return self._shared.get(key, make)

    def once_a_pass(self, key: Hashable, make: Callable[[], T]) -> T:
        """As `shared`, for all samples of a pass. The result is not counted, so it must be small."""
        return self.shared(key, make)

    def once_a_sending(self, key: Hashable, make: Callable[[], T]) -> T:
        """As `once_a_pass`, for as long as workers keep the code that they were sent."""
        return self.shared(key, make)

    @contextlib.contextmanager
    def apart(self) -> Iterator["Runner"]:
        """A runner for samples that are needed only within the block."""
        yield Runner()

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Around making several samples before any is read. The user's code may return each in the same array."""
        before, self._is_gathering = self._is_gathering, True
        try:
            yield
        finally:
            self._is_gathering = before

    def keep_open(self, sample: Any) -> None:
        """Says that many windows of the sample's volumes will be read."""

    def own(self, sample: T) -> T:
        """Takes charge of a sample whose arrays exist only in memory, and returns what to use in its place."""
        return sample

    def set_aside(self, samples: T) -> T:
        """Lets the plain arrays of owned samples be spilled while they wait. Each must be `taken_up` before use."""
        return samples

    def taken_up(self, sample: T) -> T:
        return sample

    def workspace(self, reads: list[tuple[Volume, Shape]], nbytes: int = 0) -> AbstractContextManager[Workspace]:
        """Room for `nbytes`, and to read windows of these sizes one at a time. Ask for nothing else meanwhile."""
        return plain_room(reads, nbytes)

    def call(self, calls: "Calls", index: int, draw: "SeedKey", given: Any) -> Any:
        """Runs the user's code on the lazy sample `given`, and returns a lazy sample."""
        arrays = rendered(given)
        with globals_restored(calls.generators()):
            sample = calls.run(index, draw, arrays, kinds_of(given))[0]
        return replaced(sample, detached) if self._is_gathering else sample

    @contextlib.contextmanager
    def reading(self, step: str) -> Iterator[Callable[[Any], Any]]:
        """Around the user's code that reads Volumes in this thread. Gives `own`, for what that code returns."""
        yield self.own

    def in_caller(self, step: str, function: Callable[[], T]) -> T:
        """Runs a function in the thread that asks for batches, where the user's device and models are safe to use."""
        return function()


def detached(value: Any) -> Any:
    """A copy of what the user's code returned, which it may still have and overwrite in its next call."""
    if array_behind(value):
        copy = ArrayReader(value._with_z(value.read()))
        return value._but(plan=from_source(Source(copy, None)), key=None)
    return value if isinstance(value, Volume | Annotations) else rendered(value)


def array_behind(value: Any) -> ArrayReader | None:
    """The reader of a Volume that is just an array."""
    reader = value._plan.reader if isinstance(value, Volume) else None
    return reader if isinstance(reader, ArrayReader) else None


def whole_reads(sample: Any) -> list[tuple[Volume, Shape]]:
    return [(volume, volume._plan.shape) for volume in volumes_in(sample)]


def render_into(work: Workspace, volume: Volume, out: np.ndarray | None = None) -> np.ndarray:
    out = np.empty(volume.shape, volume.dtype) if out is None else out
    fill(volume._plan, whole(volume._plan.shape), volume._with_z(out), work)
    return out
