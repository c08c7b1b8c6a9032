"""Running a model over a whole volume, patch by patch, inside a memory budget."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.progress import with_progress
from voxfeed.errors import UsageError, VoxfeedWarning
from voxfeed.formats.chunks import ChunkCache
from voxfeed.formats.reader import Header
from voxfeed.loading.loader import DataLoader
from voxfeed.memory.budget import Budget
from voxfeed.memory.buffers import capacity
from voxfeed.memory.limits import auto_budget
from voxfeed.memory.sizes import MIB, parse_size
from voxfeed.training.predict_blend import Axis, Blender
from voxfeed.training.predict_model import Run, running
from voxfeed.training.predict_output import InMemory, ToFile
from voxfeed.training.predict_patches import Sweep
from voxfeed.util.windows import whole
from voxfeed.volume.grids import common_grid
from voxfeed.volume.opening import open as open_volume
from voxfeed.volume.render import working_bytes
from voxfeed.volume.samples import volumes_in
from voxfeed.volume.volume import Volume


class _Patch(NamedTuple):
    place: tuple[int, ...]
    values: torch.Tensor  # (C, Z, Y, X)
    inside: np.ndarray | None  # (Z, Y, X), with one slice for a 2D mask


def predict(
    model: Callable[[torch.Tensor], Any],
    volume: Any,
    patch_size: Any,
    *,
    overlap: Any = 0.25,
    batch_size: int = 4,
    activation: str | Callable[[Any], torch.Tensor] | None = None,
    reduce: str | None = None,
    within: Any = None,
    out: str | os.PathLike[str] | None = None,
    memory: int | str = "auto",
    device: Any = "auto",
    axis: str | None = None,
    context: int = 0,
    progress: bool = True,
) -> Volume:
    """Runs a model over a volume, in eval mode without gradients, and blends its patches with a Gaussian window.

    The result is float32, with the input's geometry. A model whose output has no Z gives a 2D map.

    overlap: a share of the patch, or voxels from 1 up; one value, or one for each axis.
    activation: "sigmoid", "softmax" or a function, applied to the model's output before blending.
    reduce: "argmax" gives a label map.
    within: a mask. Patches that miss it are skipped, and the result is 0 outside it.
    out: a file to stream the result to, which appears whole or not at all.
    memory: bounds what is being read and blended. The model's own tensors and a result in memory come on top.
    device: "auto" is where the model's weights are.
    axis, context: run a 2D model on each slice along "z", "y" or "x", with `context` neighbours to each side in C.
    progress: show a bar once it takes long.
    """
    if reduce not in (None, "argmax"):
        raise UsageError(f'predict: reduce={reduce!r} must be "argmax" or None.')
    if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise UsageError(f"predict: batch_size={batch_size!r} must be a positive int.")
    if not (out is None or isinstance(out, str | os.PathLike)):
        raise UsageError(f'predict: out= takes a path such as "prediction.nii.gz", not a {type(out).__name__}.')
    budget = auto_budget() if memory == "auto" else parse_size(memory)

    with contextlib.ExitStack() as stack:
        run = stack.enter_context(running(model, activation, device))
        fields = {"image": (volume := open_volume(volume))}
        sweep = Sweep.over(volume, patch_size, overlap, axis, context)
        numbers = np.arange(len(sweep))
        if within is not None:
            fields["within"] = _mask_for(volume, within, sweep)
            numbers = _touching(fields["within"], sweep, budget)
        dataset = sweep.patches(fields, numbers)
        for_reading = _reading_share(dataset, batch_size, budget)
        loader = stack.enter_context(_loader(dataset, batch_size, for_reading))
        patches = stack.enter_context(contextlib.closing(_predicted(run, loader, sweep, numbers, progress)))

        patch = next(patches)
        channels, is_flat = len(patch.values), patch.values.shape[1] != sweep.size[0]
        if is_flat and within is not None and not fields["within"]._planar:
            raise UsageError(f"predict: the model gives a 2D map, so within= must be 2D too, not {fields['within']}.")
        if is_flat and channels == sweep.size[0] < sweep.space[0]:
            warnings.warn(
                f"The model's output has {channels} planes for patches of {channels} slices, and they are taken as the "
                "channels of a 2D map. If they are slices, keep the channel axis, as in output[:, None].",
                VoxfeedWarning,
                stacklevel=2,
            )
        axes = [Axis.of(*along) for along in zip(sweep.corners, sweep.size, sweep.space, strict=True)]
        if is_flat:  # patches at all depths fall on the one slice, and count alike
            axes[0] = Axis.of([0] * sweep.counts[0], 1, 1)
        blender = Blender(axes, channels, budget - for_reading, patch.values.device)
        stack.callback(blender.close)

        back = [sweep.axes.index(a) for a in range(3)]
        header = _header(volume, channels, is_flat, reduce)
        starts = [sorted(set(axes[a].corners)) for a in back]
        output = InMemory(header) if out is None else ToFile(header, out, starts)
        stack.callback(output.close)

        undefined = 0
        while True:
            cell, blended = blender.add(patch.place, patch.values)
            if blended.numel():
                values, nans = _finished(blended, patch.inside, reduce)
                values = values.astype(header.dtype, copy=False).transpose(0, *(1 + a for a in back))
                output.put(tuple(cell[a] for a in back), values)
                undefined += nans
            del patch  # or one batch's output would live on while the next is made
            if (following := next(patches, None)) is None:
                break
            patch = following
            del following
        if undefined:
            message = f"The model gave NaN for {undefined:,} voxels of {volume._name}. They have the label 0."
            warnings.warn(message, VoxfeedWarning, stacklevel=2)
        loader.close()
        return output.finish()


def _loader(dataset: Dataset, batch_size: int, memory: int) -> DataLoader:
    """In order, whole on every rank, and without drawing from torch's generator."""
    return DataLoader(dataset, batch_size, sampler=range(len(dataset)), memory=memory, seed=0, shard=False)


def _reading_share(dataset: Dataset, batch_size: int, budget: int) -> int:
    """Half of the budget, or more if reading needs it: what waits to be blended can always go to disk."""
    volumes, chunks = volumes_in(dataset.lazy(0)), ChunkCache(Budget(budget))
    batch = sum(capacity(volume.nbytes * batch_size) for volume in volumes)
    scratch = sum(working_bytes(volume._node, volume._node.shape, MIB, chunks) for volume in volumes)
    return min(budget, max(budget // 2, 2 * batch + scratch))


def _mask_for(volume: Volume, within: Any, sweep: Sweep) -> Volume:
    mask = open_volume(within, label_map=True)
    if (volume._planar and not mask._planar) or (mask._planar and sweep.axes[0]):
        raise UsageError(f"predict: within= of shape {mask.shape} does not line up with the slices of {volume}.")
    common_grid({"volume": volume, "within": mask}, "predict")
    return mask


def _touching(mask: Volume, sweep: Sweep, budget: int) -> np.ndarray:
    """The patches that have a voxel in the mask. If none has, the first, to learn the shape of the output."""
    depths = sweep.counts[0] if mask._planar else 1
    dataset = sweep.patches({"within": mask}, np.arange(len(sweep) // depths))
    batch_size = min(max(min(budget // 8, 4 * MIB) // dataset.lazy(0)["within"].nbytes, 1), 64)
    with _loader(dataset, batch_size, budget) as loader:
        touches = np.concatenate([b["within"].numpy().reshape(len(b["within"]), -1).any(axis=1) for b in loader])
    return np.flatnonzero(np.tile(touches, depths)) if touches.any() else np.zeros(1, np.int64)


def _predicted(
    run: Run, loader: DataLoader, sweep: Sweep, numbers: np.ndarray, progress: bool
) -> Generator[_Patch, None, None]:
    places = map(sweep.place, map(int, numbers))
    batches: Iterator[Any] = with_progress(loader, len(loader), "Predicting") if progress else iter(loader)
    layout = None
    for batch in batches:
        output = run(batch["image"])
        if output.shape[1:] != (layout := layout or output.shape[1:]):
            raise UsageError(f"predict: the model's output changed from {tuple(layout)} to {tuple(output.shape[1:])}.")
        for at, place in enumerate(itertools.islice(places, len(output))):
            inside = None
            if "within" in batch:
                inside = batch["within"][at].numpy().any(axis=0).reshape(-1, *sweep.size[1:])
            yield _Patch(place, output[at], inside)
        del batch, output


def _header(volume: Volume, channels: int, is_flat: bool, reduce: str | None) -> Header:
    if reduce and channels == 1:
        raise UsageError(
            'predict: the argmax of the model\'s one channel is 0 everywhere. Use activation="sigmoid" without '
            "reduce, and compare the result with a threshold."
        )
    _, depth, height, width = volume._node.shape
    shape = (1 if reduce else channels, 1 if is_flat else depth, height, width)
    dtype = np.dtype(np.float32 if not reduce else np.uint8 if channels <= 256 else np.int32)
    return Header(shape, dtype, is_flat or volume._planar, volume._spacing, volume.affine, {"label_map": bool(reduce)})


def _finished(blended: torch.Tensor, inside: np.ndarray | None, reduce: str | None) -> tuple[np.ndarray, int]:
    """A cell's values as they are stored, and how many of its labels stand for NaN. Overwrites `blended`."""
    keep = np.True_ if inside is None else inside[whole(blended.shape[1:])]
    if not reduce:
        values = blended.cpu().numpy()
        return values if inside is None else np.where(keep, values, np.float32(0)), 0
    # The first channel that equals the best. On a CPU these passes are vectorised, and torch's argmax is not.
    best, count = blended.amax(0, keepdim=True), len(blended)
    countdown = torch.arange(count, 0, -1, dtype=torch.float32, device=best.device).view(-1, 1, 1, 1)
    labels = count - blended.eq_(best).mul_(countdown).amax(0, keepdim=True).cpu().numpy()
    nans = np.isnan(best.cpu().numpy()) & keep
    return labels * (keep & ~nans), int(np.count_nonzero(nans))
