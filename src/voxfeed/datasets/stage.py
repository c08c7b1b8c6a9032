"""A Dataset is a chain of stages, each of which makes its samples by asking the stage before it."""

import abc
import functools
import hashlib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from voxfeed.transforms.streams import Streams
from voxfeed.util.warning import once_among
from voxfeed.volume.grids import check_labels

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner

Record = dict[str, Any]


class SeedKey(NamedTuple):
    """All that a sample's randomness depends on, beside its index. `repeat` counts its earlier uses this epoch."""

    seed: int
    epoch: int
    repeat: int = 0

    def number(self, *context: object) -> int:
        """A 63-bit hash of this key and some ints or strings."""
        digest = hashlib.blake2b(repr((*self, *context)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def streams(self, salt: int, indices: Sequence[int]) -> Streams:
        """For each index, the numbers of `rng(salt, index)`."""
        if len(indices) == 1:
            return Streams(self.rng(salt, indices[0]))
        form, digest = repr((*self, salt)).encode()[:-1] + b", %d)", hashlib.blake2b
        digests = b"".join([digest(form % index, digest_size=8).digest() for index in indices])
        return Streams((np.frombuffer(digests, "<u8") >> 1).astype(np.int64))

    def rng(self, *context: object) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.number(*context)))


FIXED_SEED_KEY = SeedKey(0, 0)  # under which a cache makes its samples


class SampleBlock(NamedTuple):
    """Samples that were planned at once. Each Volume of `sample` stands for that field of them all.

    `own` has the plain fields that differ, with a value for each sample. In `sample` they are the first's.
    """

    sample: dict[Any, Any]
    own: dict[Any, Any]

    @classmethod
    def of(cls, sample: dict[Any, Any], **own: Any) -> "SampleBlock":
        return cls({**sample, **{key: values[0] for key, values in own.items()}}, own)


class Inputs(Protocol):
    """Collects what one sample depends on, for its name in a cache."""

    draws: bool  # whether the user's code takes random numbers, whose seeds depend on the index

    def add(self, value: Any) -> None: ...

    def add_record(self, stage: "Stage", index: int, opened: Collection[Any]) -> None:
        """A record of a stage that opens the fields `opened`, and the state of their files."""

    def shared(self, stage: "Stage", items: range) -> str:
        """A digest of these samples of the stage's parent, which is found once for all that share them."""


class Stage(abc.ABC):
    """Immutable and picklable. The defaults are those of a stage that turns one sample into one sample.

    A cache knows it by its `_tag`, `parameters`, `trace` and `user_code` alone.
    """

    parents: tuple["Stage", ...] = ()
    is_random = False  # a built-in step whose result changes with the draw
    runs_user_code = False
    draws = 0  # how many streams of random numbers it takes

    def __len__(self) -> int:
        return len(self.parents[0])

    @abc.abstractmethod
    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Any:
        """The sample, with its Volumes unread. The caller may not change it, since it may be shared."""

    def deliver(self, index: int, draw: SeedKey, runner: "Runner") -> Any:
        """`make`, for whoever takes the sample out of the dataset."""
        sample = self.make(index, draw, runner)
        if self.may_part_pairs:
            with once_among(self.warned):
                check_labels(sample)
        return sample

    @functools.cached_property
    def may_part_pairs(self) -> bool:
        """Whether a label map may be off its image. Patches were checked with their volume, and need no check each."""
        return not self.parents or any(parent.may_part_pairs for parent in self.parents)

    @functools.cached_property
    def warned(self) -> set[str]:
        """The topics of its warnings so far."""
        return set()

    def make_block(self, indices: list[int], draw: SeedKey, runner: "Runner") -> SampleBlock | None:
        """What `make` gives for several samples of one group, for about the cost of one. None where it cannot."""
        return None

    def record(self, index: int) -> Record:
        """The sample's fields as far as they are known without opening a file."""
        return self.parents[0].record(index)

    def group_starts(self) -> np.ndarray | None:
        """Where each run of samples that share upstream work starts, then the length. None if all stand alone."""
        return self.parents[0].group_starts() if self.parents else None

    def open_group(self, index: int, draw: SeedKey, runner: "Runner") -> None:
        """Does, ahead of need, the work that this sample shares with its group."""
        if self.parents:
            self.parents[0].open_group(index, draw, runner)

    def parameters(self) -> Any:
        """What it does to every sample, the user's code aside. None if it only chooses samples or adds to each.

        Stored keys hold this, so its form is fixed. A new parameter joins it through `unless_default`.
        """
        raise NotImplementedError(f"{self!r} does not declare its parameters to the cache.")

    def trace(self, index: int, inputs: Inputs) -> None:
        """Adds what sample `index` depends on beside the parameters. Its form is fixed too."""
        self.parents[0].trace(index, inputs)

    def user_code(self) -> list[Any]:
        return []

    @property
    def takes_rng(self) -> bool:
        """Whether the user's code is handed a generator."""
        return False

    def walk(self) -> list["Stage"]:
        """This stage and all before it."""
        return [self, *(stage for parent in self.parents for stage in parent.walk())]

    def draws_so_far(self) -> int:
        """Sets the next stage's random numbers apart. Adding a stage that draws none does not change them."""
        return sum(stage.draws for stage in self.walk())

    def follows_user_code(self) -> bool:
        return any(stage.runs_user_code for stage in self.walk())
