"""One sweep over a volume: reads the patches, runs the model, and gives the blended scores cell by cell."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from voxfeed.datasets.dataset import Dataset
from voxfeed.errors import UsageError, VoxfeedWarning
from voxfeed.formats.reader import Header
from voxfeed.io.chunks import ChunkCache
from voxfeed.loading.loader import DataLoader
from voxfeed.memory.budget import Budget
from voxfeed.memory.buffers import capacity
from voxfeed.memory.sizes import MIB
from voxfeed.training.predict_blend import Axis, Blender
from voxfeed.training.predict_model import Run
from voxfeed.training.predict_output import header_of
from voxfeed.training.predict_patches import Sweep
from voxfeed.util.progress import with_progress
from voxfeed.util.windows import Shape, Window, whole
from voxfeed.volume.plan.execute import working_bytes
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.volume import Volume


class Cell(NamedTuple):
    window: Window  # (Z, Y, X)
    scores: torch.Tensor  # (C, Z, Y, X), which may be overwritten, and are valid until the next cell
    inside: np.ndarray | None  # where the mask is, in a shape that broadcasts to (Z, Y, X)


class Scores(NamedTuple):
    header: Header
    steps: tuple[float, ...]  # the size of their voxels in the input's, as (z, y, x)
    starts: list[list[int]]  # where cells begin along Z, Y and X
    cells: Iterator[Cell]


class _Patch(NamedTuple):
    place: tuple[int, ...]
    values: torch.Tensor  # (C, Z, Y, X), in the order of the sweep's axes
    inside: np.ndarray | None  # (Z, Y, X), with one slice for a 2D mask


@dataclasses.dataclass(frozen=True)
class Slider:
    run: Run
    volume: Volume
    mask: Volume | None
    batch_size: int
    budget: int
    progress: bool

    @contextlib.contextmanager
    def over(self, sweep: Sweep) -> Iterator[Scores]:
        """Runs the first batch, which shows what the model gives. The others run as the cells are asked for."""
        with contextlib.ExitStack() as stack:
            patches, room = stack.enter_context(self._reading(sweep))
            first = next(patches)
            channels, *size = first.values.shape
            is_flat = size[0] == 1 < sweep.size[0]
            if is_flat:
                self._check_flat(sweep, channels)
            steps = [n / m for n, m in zip(sweep.size, size, strict=True)]
            steps[0] = 1 if is_flat else steps[0]
            if (aligned := sweep.aligned(steps)) != sweep:
                del first
                stack.close()
                sweep = aligned
                patches, room = stack.enter_context(self._reading(sweep))
                first = next(patches)

            axes = [Axis.of(*along) for along in zip(sweep.corners, sweep.size, sweep.space, size, strict=True)]
            if is_flat:  # patches at all depths fall on the one slice, and count alike
                axes[0] = Axis.of([0] * sweep.counts[0], 1, 1, 1)
            blender = Blender(axes, channels, room, first.values.device)
            stack.callback(blender.close)
            cells = _cells(itertools.chain(iter([first]), patches), blender, sweep)
            del first  # or one batch's output would live on while the next is made

            zyx_axes, zyx_steps = sweep.as_zyx(axes), sweep.as_zyx(steps)
            header = _header(self.volume, (channels, *(axis.length for axis in zyx_axes)), zyx_steps, is_flat)
            yield Scores(header, zyx_steps, [sorted(set(axis.corners)) for axis in zyx_axes], cells)

    @contextlib.contextmanager
    def _reading(self, sweep: Sweep) -> Iterator[tuple[Iterator[_Patch], int]]:
        """The model's output for each patch, and the part of the budget that reading leaves."""
        fields, numbers = {"image": self.volume}, np.arange(len(sweep))
        if self.mask is not None:
            fields["within"], numbers = self.mask, _touching(self.mask, sweep, self.budget)
        dataset = sweep.patches(fields, numbers)
        share = _reading_share(dataset, self.batch_size, self.budget)
        with (
            _loader(dataset, self.batch_size, share) as loader,
            contextlib.closing(self._predicted(loader, sweep, numbers)) as patches,
        ):
            yield patches, self.budget - share

    def _predicted(self, loader: DataLoader, sweep: Sweep, numbers: np.ndarray) -> Generator[_Patch, None, None]:
        places = map(sweep.place, map(int, numbers))
        batches: Iterator[Any] = with_progress(loader, len(loader), "Predicting") if self.progress else iter(loader)
        layout = None
        for batch in batches:
            output = self.run(batch["image"], sweep)
            if (shape := tuple(output.shape[1:])) != (layout := layout or shape):
                raise UsageError(f"predict: the model's output changed from {layout} to {shape}.")
            for at, place in enumerate(itertools.islice(places, len(output))):
                inside = None
                if "within" in batch:
                    inside = batch["within"][at].numpy().any(axis=0).reshape(-1, *sweep.size[1:])
                    inside = _rescaled(inside, sweep.size, shape[1:])
                yield _Patch(place, output[at], inside)
            del batch, output
        loader.close()

    def _check_flat(self, sweep: Sweep, channels: int) -> None:
        if self.mask is not None and not self.mask._planar:
            raise UsageError(f"predict: the model gives a 2D map, so within= must be 2D too, not {self.mask}.")
        if channels == sweep.size[0] < sweep.space[0]:
            warnings.warn(
                f"The model's output has {channels} planes for patches of {channels} slices, and they are taken as the "
                "channels of a 2D map. If they are slices, keep the channel axis, as in output[:, None].",
                VoxfeedWarning,
                stacklevel=6,
            )


def _cells(patches: Iterator[_Patch], blender: Blender, sweep: Sweep) -> Iterator[Cell]:
    back = sweep.as_zyx(range(3))
    for place, values, inside in patches:
        window, blended = blender.add(place, values)
        del values
        if blended.numel():
            inside = None if inside is None else inside[whole(blended.shape[1:])].transpose(back)
            yield Cell(sweep.as_zyx(window), blended.permute(0, *(1 + axis for axis in back)), inside)


def _rescaled(inside: np.ndarray, size: Shape, output: Shape) -> np.ndarray:
    """A patch of the mask on the output's grid. A coarser voxel is inside if any part of it is."""
    for axis, (n, m) in enumerate(zip(size, output, strict=True)):
        if inside.shape[axis] == n < m:
            inside = inside.repeat(m // n, axis)
        elif inside.shape[axis] == n > m:
            inside = np.logical_or.reduceat(inside, range(0, n, n // m), axis)
    return inside


def _header(volume: Volume, shape: Shape, steps: tuple[float, ...], is_flat: bool) -> Header:
    """The scores' grid shares its first edges with the volume's."""
    scaling = np.diag([*steps[::-1], 1.0])
    scaling[:3, 3] = (np.diag(scaling)[:3] - 1) / 2
    own = header_of(volume, shape[0])
    spacing = tuple(np.multiply(own.spacing, steps).tolist())
    affine = None if own.affine is None else own.affine @ scaling
    return dataclasses.replace(own, shape=shape, planar=is_flat or own.planar, spacing=spacing, affine=affine)


def _loader(dataset: Dataset, batch_size: int, memory: int) -> DataLoader:
    """In order, whole on every rank, and without drawing from torch's generator."""
    return DataLoader(dataset, batch_size, sampler=range(len(dataset)), memory=memory, seed=0, shard=False)


def _reading_share(dataset: Dataset, batch_size: int, budget: int) -> int:
    """Half of the budget, or more if reading needs it: what waits to be blended can always go to disk."""
    volumes, chunks = volumes_in(dataset.lazy(0)), ChunkCache(Budget(budget))
    batch = sum(capacity(volume.nbytes * batch_size) for volume in volumes)
    scratch = sum(working_bytes(volume._plan, volume._plan.shape, MIB, chunks) for volume in volumes)
    return min(budget, max(budget // 2, 2 * batch + scratch))


def _touching(mask: Volume, sweep: Sweep, budget: int) -> np.ndarray:
    """The patches that have a voxel in the mask. If none has, the first, to learn the shape of the output."""
    depths = sweep.counts[0] if mask._planar else 1
    dataset = sweep.patches({"within": mask}, np.arange(len(sweep) // depths))
    batch_size = min(max(min(budget // 8, 4 * MIB) // dataset.lazy(0)["within"].nbytes, 1), 64)
    with _loader(dataset, batch_size, budget) as loader:
        touches = np.concatenate([b["within"].numpy().reshape(len(b["within"]), -1).any(axis=1) for b in loader])
    return np.flatnonzero(np.tile(touches, depths)) if touches.any() else np.zeros(1, np.int64)
