"""Dataset: what sample `i` is, as a pure function of the seed, the epoch and `i`."""

import contextlib
import dataclasses
import importlib
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from voxfeed.datasets.cache.stage import CacheStage
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.opening import Opening, with_like_annotations
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import Record, SeedKey, Stage
from voxfeed.datasets.stages.batched import BatchStage
from voxfeed.datasets.stages.classes import ClassesStage, encoded
from voxfeed.datasets.stages.consecutive import ConsecutiveStage
from voxfeed.datasets.stages.cutter import Cutting
from voxfeed.datasets.stages.expanding import UnbatchStage
from voxfeed.datasets.stages.files import FilesStage, TableStage
from voxfeed.datasets.stages.grid import GridStage
from voxfeed.datasets.stages.join import joined
from voxfeed.datasets.stages.labels import CocoStage, RunsStage
from voxfeed.datasets.stages.lazy_code import ApplyStage, LazyStage
from voxfeed.datasets.stages.mapping import ListStage, OpenStage, TransformStage
from voxfeed.datasets.stages.patches import PatchStage
from voxfeed.datasets.stages.selection import concatenated, filtered, selected
from voxfeed.datasets.stages.slices import SliceStage
from voxfeed.datasets.stages.splitting import folds, split
from voxfeed.datasets.stages.time_points import TimePointStage
from voxfeed.datasets.stages.user_code import Call, UserStage
from voxfeed.errors import OutOfRangeError, UsageError, VoxfeedError
from voxfeed.transforms.annotations import MinVisibility
from voxfeed.transforms.apply import Apply
from voxfeed.transforms.base import Transform
from voxfeed.util.warning import once_among
from voxfeed.volume.opening import forget_opened, open
from voxfeed.volume.samples import rendered
from voxfeed.volume.volume import Volume

Count = int | Callable[[Record], int]


class Dataset:
    """Samples of Volumes, Boxes, Points and plain values. Every method returns a new Dataset.

    items: any object with `len` and indexing, such as a list of dicts or a torch Dataset.
    volumes, label_maps, targets: the fields, arrays or paths, to open.
    optional: the fields that an item may lack. They are then None.
    options: those of `vf.open`, each for all fields or as a dict by field.
    """

    def __init__(
        self,
        items: Any,
        *,
        volumes: Any = (),
        label_maps: Any = (),
        targets: Any = (),
        optional: Any = (),
        **options: Any,
    ) -> None:
        opening = Opening.of(volumes, label_maps, targets, _begin_source(options), optional)
        if type(items).__name__ == "DataFrame":
            raise UsageError(
                'Indexing a frame does not give samples. Write vf.from_table(frame, {"image": "{column_of_paths}"}).'
            )
        if isinstance(items, Volume | str | os.PathLike | dict) or not (
            hasattr(items, "__len__") and hasattr(items, "__getitem__")
        ):
            raise UsageError(
                f"Dataset takes an object with len and indexing, not a {type(items).__name__}. Write "
                'vf.Dataset([{"image": volume}]), or use vf.from_files for a pattern.'
            )
        self._stage: Stage
        if isinstance(items, Dataset):
            self._stage = OpenStage(items._stage, opening)
        elif type(items) in (list, tuple):
            self._stage = ListStage(with_like_annotations(items, opening.optional), opening)
        else:
            self._stage = UserStage(None, Call(items, opening, is_source=True))

    @staticmethod
    def _of(stage: Stage) -> "Dataset":
        dataset = Dataset.__new__(Dataset)
        dataset._stage = stage
        return dataset

    def __len__(self) -> int:
        return len(self._stage)

    def __repr__(self) -> str:
        chain = [self._stage]
        while len(chain[-1].parents) == 1:
            chain.append(chain[-1].parents[0])
        # Counting grids and slices reads files and may run the user's code, which printing must not.
        uncounted = any(
            isinstance(s, GridStage | SliceStage | TimePointStage) and "_starts" not in vars(s)
            for s in self._stage.walk()
        )
        length = "not counted yet" if uncounted else f"{len(self)} sample{'s' * (len(self) != 1)}"
        return f"<Dataset, {length}: {'.'.join(map(repr, reversed(chain)))}>"

    def lazy(self, index: int, seed: int = 0, epoch: int = 0) -> Any:
        """Sample `index`, with its Volumes unread."""
        try:
            position, draw = operator.index(index), SeedKey(operator.index(seed), operator.index(epoch))
        except TypeError:
            raise UsageError(
                f"A sample's index, seed and epoch are ints, not {index!r}, {seed!r} and {epoch!r}. For part of a "
                "dataset, use .filter, .split or .select."
            ) from None
        if not -len(self) <= position < len(self):
            raise OutOfRangeError(f"There is no sample {index} in a dataset of {len(self)}.")
        with _naming_sample(position):
            sample = self._stage.deliver(position % len(self), draw, Runner())
        return dict(sample) if type(sample) is dict else sample

    def sample(self, index: int, seed: int = 0, epoch: int = 0) -> Any:
        """Sample `index` with NumPy arrays: what a loader with this seed gives in this epoch."""
        sample = self.lazy(index, seed, epoch)
        with _naming_sample(operator.index(index)), once_among(self._stage.warned):
            return rendered(sample)

    def __getitem__(self, index: int) -> Any:
        """A sample whose seed is drawn from torch's generator, so that it is fresh under torch's own DataLoader."""
        import torch

        return self.sample(index, seed=int(torch.empty((), dtype=torch.int64, device="cpu").random_()))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: "Dataset") -> "Dataset":
        if not isinstance(other, Dataset):
            raise UsageError(
                f"Only a Dataset can be added to a Dataset. Wrap the {type(other).__name__} in vf.Dataset."
            )
        return self._of(concatenated(self._stage, other._stage))

    @property
    def classes(self) -> list[Any]:
        """The classes of the latest `encode_classes`, in the order of their numbers."""
        for stage in self._stage.walk():
            if isinstance(stage, ClassesStage):
                return list(stage.classes)
        raise AttributeError("This dataset has no classes. Call .encode_classes(field) first.")

    def join(
        self,
        table: Any,
        on: Any,
        boxes: str | None = None,
        *,
        points: str | None = None,
        world: str | None = None,
        unit: str | None = None,
        keep: bool = False,
        rows: str | None = None,
        text: Any = (),
    ) -> "Dataset":
        """Adds the columns of each sample's one row. With `boxes=` or `points=`, all its rows become that field.

        `world` is "RAS" or "LPS" for physical coordinates, in `unit` or else the image's. `keep` is as in `vf.Points`.
        `rows` names the list inside a JSON file. `text` names columns that stay text, though they look like numbers.
        """
        return self._of(joined(self._stage, table, on, boxes, points, world, unit, keep, rows, text))

    def join_rle(
        self,
        table: Any,
        on: Any,
        runs: str,
        *,
        order: str,
        like: str = "image",
        into: str = "mask",
        label: str | None = None,
        z: str | None = None,
    ) -> "Dataset":
        """Adds a lazy label map on the grid of `like`, from the column `runs` of each sample's rows, however many.

        `order` is as in `vf.from_rle`. `label` names a column of class numbers, and `z` one that orders the slices.
        """
        return self._of(RunsStage(self._stage, table, on, runs, order, like, into, label, z))

    def filter(self, fn: Callable[[Record], Any]) -> "Dataset":
        """Keeps the samples whose record passes. No voxel is read."""
        return self._of(filtered(self._stage, fn))

    def split(self, fractions: Any, by: Any = None, stratify: Any = None, seed: int = 0) -> list["Dataset"]:
        """Random parts. Samples that agree in `by` stay together, and each part gets its share of each `stratify`."""
        return [self._of(part) for part in split(self._stage, fractions, by, stratify, seed)]

    def folds(self, k: int, by: Any = None, stratify: Any = None, seed: int = 0) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs of (train, held out), in which each sample is held out once. The rest is as in `split`."""
        return [(self._of(train), self._of(held_out)) for train, held_out in folds(self._stage, k, by, stratify, seed)]

    def select(self, indices: Any) -> "Dataset":
        """The samples with these numbers, in this order. A slice, or a bool for each sample, serves too."""
        return self._of(selected(self._stage, indices))

    def records(self) -> list[Any]:
        """Each sample's record, as `filter` sees it: its plain fields, and the paths of its files."""
        records = map(self._stage.record, range(len(self)))
        return [dict(record) if isinstance(record, dict) else record for record in records]

    def encode_classes(self, field: str, classes: Iterable[Any] | None = None) -> "Dataset":
        """Replaces a field by its position in `classes`, which by default are the sorted values."""
        return self._of(encoded(self._stage, field, classes))

    def consecutive(self, n: int, by: Any = None, order: Any = None) -> "Dataset":
        """Runs of `n` neighbours in the natural order of `order`, never across the groups of `by`."""
        return self._of(ConsecutiveStage(self._stage, n, by, order))

    def map(
        self,
        *steps: Any,
        volumes: Any = (),
        label_maps: Any = (),
        targets: Any = (),
        lazy: bool = False,
        keys: Any = None,
    ) -> "Dataset":
        """Adds transforms, or functions `fn(sample)` or `fn(sample, rng)` of a dict with NumPy arrays.

        `volumes`, `label_maps` and `targets` name new fields to open once the last function has run.
        lazy: the functions get unread Volumes, and run on the loader's threads.
        keys: the only Volumes, boxes and points that the functions get. It also serves transforms without their own.
        """
        if bad := [
            step for step in steps if not callable(step) or (isinstance(step, type) and issubclass(step, Transform))
        ]:
            raise UsageError(f"map takes transforms and functions, as in .map(vf.Normalize(), fn), not {bad[0]!r}.")
        stage, opening = self._stage, Opening.of(volumes, label_maps, targets)
        keys = keys if keys is None else (keys,) if isinstance(keys, str | int) else tuple(keys)
        functions = [position for position, step in enumerate(steps) if not isinstance(step, Transform)]
        if not functions and opening.keys:
            stage = OpenStage(stage, opening)
        for position, step in enumerate(steps):
            if isinstance(step, Transform):
                step = step if keys is None or step.keys is not None else dataclasses.replace(step, keys=keys)
                stage = ApplyStage(stage, step) if isinstance(step, Apply) else TransformStage(stage, step)
                continue
            call = Call.of_function(step, opening if position == functions[-1] else Opening(), keys)
            if lazy and call.library:
                raise UsageError(
                    f"{call!r}: {call.library} needs voxels. Give it a .map of its own, without lazy=True."
                )
            stage = LazyStage(stage, call) if lazy else UserStage(stage, call)
        return self._of(stage)

    def patches(
        self,
        size: Any,
        per_volume: Count,
        *,
        foreground: Any = None,
        foreground_share: float = 1.0,
        classes: Mapping[Any, float] | Sequence[Any] | None = None,
        within: Any = None,
        on: Any = None,
        jitter: Any = 0,
        overhang: bool = False,
        fill: Any = 0,
        label_fill: Any = None,
        min_visibility: float = 0,
    ) -> "Dataset":
        """Random patches, each with its `"corner"`. A volume smaller than the patch is padded with fill at the end.

        `foreground_share` of them are centred on a voxel, box or point of `foreground`, whose labels `classes`
        weighs, and then shifted to lie inside. `within` names a mask that the centres stay in.
        `jitter` lets that voxel lie off the centre: at 1, anywhere in the patch.
        `overhang` leaves such a patch where it reaches past the far end of an axis, as nnU-Net does.
        `on` names the field whose voxels measure the patch. Others are cut on their own grids, over the same extent.
        `min_visibility` drops the boxes of which the patch shows a smaller share.
        """
        placing = foreground, foreground_share, classes, within, jitter, overhang
        cutting = Cutting(size, on, fill, label_fill, "patches")
        return self._of(PatchStage(self._stage, cutting, per_volume, *placing))._with_min_visibility(min_visibility)

    def grid(
        self,
        size: Any,
        overlap: Any = 0,
        *,
        on: Any = None,
        within: Any = None,
        cover: float = 0,
        fill: Any = 0,
        label_fill: Any = None,
        min_visibility: float = 0,
    ) -> "Dataset":
        """Patches that cover each volume, each with its `"corner"`. `overlap` is in voxels, or a share if below 1.

        `within` keeps the tiles that touch that mask, and have at least the share `cover` inside it.
        The rest is as in `patches`.
        """
        stage = GridStage(self._stage, Cutting(size, on, fill, label_fill, "grid"), overlap, within, cover)
        return self._of(stage)._with_min_visibility(min_visibility)

    def _with_min_visibility(self, share: float) -> "Dataset":
        step = MinVisibility(share)
        return self.map(step) if share else self

    def slices(self, axis: str = "z", context: int = 0, foreground: Any = None) -> "Dataset":
        """2D samples, each with its `"slice"`. Images get `context` neighbours to each side in C.

        `foreground` keeps only the slices in which that field is not all 0. `axis="t"` gives time points instead.
        """
        if axis == "t":
            return self._of(TimePointStage(self._stage, context, foreground))
        return self._of(SliceStage(self._stage, axis, context, foreground))

    def unbatch(self, count: Count) -> "Dataset":
        """For items that are each a list of `count` samples."""
        return self._of(UnbatchStage(self._stage, count))

    def map_batch(self, fn: Callable[[Any], Any], *, batch_size: int = 32, device: Any = "auto") -> "Dataset":
        """Runs `fn` on collated tensors on the device, in the training process, in eval mode without gradients."""
        return self._of(BatchStage(self._stage, fn, batch_size, device))

    def cache(self, directory: Any = None, *, version: Any = None, max_size: int | str | None = None) -> "Dataset":
        """Keeps what comes before on disk, still readable by window. Behind your own code it needs a `version`."""
        return self._of(CacheStage(self._stage, directory, version, max_size))

    def fill_cache(
        self, num_workers: int | None = None, *, memory: int | str = "auto", workers: str = "caller"
    ) -> "Dataset":
        """Stores every sample that the cache lacks, in a loader's pass with these arguments. Returns this dataset."""
        importlib.import_module("voxfeed.loading.filling").fill(self._stage, num_workers, memory, workers)
        return self

    def to_ray(self, *, seed: int = 0, epoch: int = 0) -> Any:
        """A Ray Data dataset whose row `i` is `sample(i, seed, epoch)`, with read tasks that follow volumes."""
        return importlib.import_module("voxfeed.cluster.reading").to_ray(self, seed=seed, epoch=epoch)


def from_files(
    patterns: Any, *, root: Any = ".", label_maps: Any = (), targets: Any = (), optional: Any = (), **options: Any
) -> Dataset:
    """One sample for each distinct set of `{fields}` in the first pattern.

    `optional` names the patterns whose files a sample may lack. `options` are those of `vf.open`, each for all
    patterns or as a dict by pattern.
    """
    return Dataset._of(FilesStage(patterns, root, label_maps, targets, optional, _begin_source(options)))


def from_table(
    table: Any,
    patterns: Any,
    *,
    root: Any = None,
    label_maps: Any = (),
    targets: Any = (),
    optional: Any = (),
    rows: str | None = None,
    text: Any = (),
    **options: Any,
) -> Dataset:
    """One sample a row. Columns become fields, and fill in the patterns. The rest is as in `from_files`.

    Without `root`, the files are looked for in the current folder and in the table's.
    `rows` names the list inside a JSON file. `text` names columns that stay text, though they look like numbers.
    """
    return Dataset._of(
        TableStage(table, patterns, root, label_maps, targets, optional, _begin_source(options), rows, text)
    )


def from_coco(path: Any, root: Any, **options: Any) -> Dataset:
    """The images of a COCO file, found under `root`, with `"boxes"` and, if it has outlines, an instance `"mask"`."""
    return Dataset._of(CocoStage(path, root, _begin_source(options)))


@contextlib.contextmanager
def _naming_sample(index: int) -> Iterator[None]:
    try:
        yield
    except VoxfeedError as error:
        name_origin(error, f"in sample {index}")
        raise


def _begin_source(options: dict[str, Any]) -> dict[str, Any]:
    """Every source begins here, and sees files as they are now."""
    forget_opened()
    known = [name for name in inspect.signature(open).parameters if name not in ("source", "label_map", "target")]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"{unknown} are not among the options for opening, which are {known}.")
    return options
