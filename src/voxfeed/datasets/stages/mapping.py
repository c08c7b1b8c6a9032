"""The stages without user code: a list of records, and a built-in transform."""

from collections.abc import Hashable, Sequence
from typing import Any

from voxfeed.datasets.opening import Opening
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Inputs, Record, SampleBlock, SeedKey, Stage
from voxfeed.datasets.stages.templates import Template, outline_of
from voxfeed.transforms.base import Transform
from voxfeed.transforms.foreground import CropForeground
from voxfeed.transforms.geometry import Geometry
from voxfeed.util.tags import Tag
from voxfeed.util.warning import once_among
from voxfeed.volume.room import reading_in
from voxfeed.volume.samples import volumes_in

_MOST_TEMPLATES = 512


class ListStage(Stage):
    _tag = Tag("ListStage")

    def __init__(self, items: Sequence[Any], opening: Opening) -> None:
        self.items, self.opening = list(items), opening
        # An array opened again would be a new volume, whose statistics and foreground would be found again.
        self._of_arrays: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self.items)

    def record(self, index: int) -> Record:
        return self.items[index]

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        if index in self._of_arrays:
            return self._of_arrays[index]
        sample = self.opening.lazy(self.items[index])
        if sample is not self.items[index] and not any(v._plan.sources()[0].reader.files for v in volumes_in(sample)):
            self._of_arrays[index] = sample
        return sample

    def __repr__(self) -> str:
        return f"Dataset(list of {len(self)})"

    def parameters(self) -> Any:
        return self.opening

    def trace(self, index: int, inputs: Inputs) -> None:
        inputs.add_record(self, index, self.opening.keys)


class OpenStage(Stage):
    """Opens fields that an earlier stage left as arrays or paths."""

    may_part_pairs = True
    _tag = Tag("OpenStage")

    def __init__(self, parent: Stage, opening: Opening) -> None:
        self.parents, self.opening = (parent,), opening

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        return self.opening.lazy(self.parents[0].make(index, draw, runner))

    def __repr__(self) -> str:
        targets = f", targets={list(self.opening.targets)}" * bool(self.opening.targets)
        return f"map(volumes={list(self.opening.volumes)}, label_maps={list(self.opening.label_maps)}{targets})"

    def parameters(self) -> Any:
        return {"opening": self.opening}

    def trace(self, index: int, inputs: Inputs) -> None:
        self.parents[0].trace(index, inputs)
        if not self.follows_user_code():
            inputs.add_record(self, index, self.opening.keys)


class TransformStage(Stage):
    _tag = Tag("TransformStage")

    def __init__(self, parent: Stage, transform: Transform) -> None:
        self.parents, self.transform = (parent,), transform
        self.is_random = transform.is_random
        self.draws = int(transform.is_random)
        self._salt = parent.draws_so_far()
        moves_some = isinstance(transform, Geometry | CropForeground) and transform.keys is not None
        self.may_part_pairs = parent.may_part_pairs or moves_some
        self._earlier: list[TransformStage] = []  # the fixed steps just before it
        if isinstance(parent, TransformStage) and not parent.is_random:
            self._earlier = [*parent._earlier, parent]
        self._templates: dict[Hashable, Template] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_templates": {}}

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        """The last of a run of fixed steps does the work of all."""
        if self.is_random:
            rng = draw.rng(self._salt, index)
            return self._applied(self.parents[0].make(index, draw, runner), rng, runner)
        stages = [*self._earlier, self]
        sample = first = stages[0].parents[0].make(index, draw, runner)
        outline = outline_of(first)
        known = self._templates.get(outline)
        if known:
            sample, stages = known.applied(first), stages[len(known.transforms) :]
        is_new = known is None and outline is not None
        template = growing = Template((), {}) if is_new else None
        for stage in stages:
            before, sample = sample, stage._applied(sample, None, runner)
            growing = growing and growing.extended(stage.transform, first, before, sample)
            template = growing or template
        if template:
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates = {}
            self._templates[outline] = template
        return sample

    def _applied(self, sample: Any, rng: Any, runner: Runner) -> Any:
        with once_among(self.warned), reading_in(runner.workspace):
            return self.transform(sample, rng)

    def make_block(self, indices: list[int], draw: SeedKey, runner: Runner) -> SampleBlock | None:
        block = self.parents[0].make_block(indices, draw, runner)
        if block is None or not self.transform._takes_blocks(block.sample):
            return None
        streams: Any = draw.streams(self._salt, indices) if self.is_random else None
        with once_among(self.warned):
            return SampleBlock(self.transform(block.sample, streams), block.own)

    def __repr__(self) -> str:
        return f"map({self.transform!r})"

    def parameters(self) -> Any:
        return {"draws": self.draws, "is_random": self.is_random, "transform": self.transform}
