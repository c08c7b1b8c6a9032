"""Running a model over a whole volume, patch by patch, inside a memory budget."""

import contextlib
import dataclasses
import math
import numbers
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from voxfeed.errors import UsageError, VoxfeedWarning
from voxfeed.formats.array import is_tensor
from voxfeed.formats.reader import Header
from voxfeed.memory.limits import auto_budget
from voxfeed.memory.sizes import parse_size
from voxfeed.training.predict_combining import combined
from voxfeed.training.predict_model import running
from voxfeed.training.predict_output import InMemory, ToFile, placed
from voxfeed.training.predict_patches import Sweep
from voxfeed.training.predict_sliding import Cell, Slider
from voxfeed.volume.grids import common_grid
from voxfeed.volume.opening import open as open_volume
from voxfeed.volume.volume import Volume

Model = Callable[[torch.Tensor], Any]
Reduce = str | float | None


def predict(
    model: Model | Sequence[Model],
    volume: Any,
    patch_size: Any,
    *,
    overlap: Any = 0.25,
    batch_size: int = 4,
    activation: str | Callable[[Any], torch.Tensor] | None = None,
    reduce: Reduce = None,
    within: Any = None,
    out: str | os.PathLike[str] | None = None,
    memory: int | str = "auto",
    device: Any = "auto",
    axis: str | None = None,
    context: int = 0,
    progress: bool = True,
    flips: str | None = None,
    like: Any = None,
) -> Volume:
    """Runs a model over a volume, in eval mode without gradients, and blends its patches with a Gaussian window.

    The result is float32, with the input's geometry. A model whose output has no Z gives a 2D map, and one whose output
    is a whole factor smaller or larger gives a coarser or finer grid. The scores of a list of models are averaged.

    overlap: a share of the patch, or voxels from 1 up; one value, or one for each axis.
    activation: "sigmoid", "softmax" or a function, applied to the model's output before averaging and blending.
    reduce: "argmax" gives a label map, and a number gives 1 where a channel's score is above it.
    within: a mask. Patches that miss it are skipped, and the result is 0 outside it.
    out: a file to stream the result to, which appears whole or not at all.
    memory: bounds what is being read and blended. The model's own tensors and a result in memory come on top.
    device: "auto" is where the model's weights are.
    axis, context: run a 2D model on each slice along "z", "y" or "x", with `context` neighbours to each side in C.
        Several axes, as in "zyx", are averaged.
    progress: show a bar once it takes long.
    flips: axes, as in "zyx". Each patch is mirrored in every combination of them, and the scores are averaged.
    like: a Volume on whose grid the result lies. Scores are resampled before they are reduced.
    """
    if isinstance(reduce, numbers.Real) and not isinstance(reduce, bool) and math.isfinite(reduce):
        reduce = float(reduce)
    elif not (reduce is None or (isinstance(reduce, str) and reduce == "argmax")):
        raise UsageError(f'predict: reduce={reduce!r} must be "argmax", a number as a threshold, or None.')
    if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise UsageError(f"predict: batch_size={batch_size!r} must be a positive int.")
    if not (out is None or isinstance(out, str | os.PathLike)):
        raise UsageError(f'predict: out= takes a path such as "prediction.nii.gz", not a {type(out).__name__}.')
    budget = auto_budget() if memory == "auto" else parse_size(memory)

    with contextlib.ExitStack() as stack:
        run = stack.enter_context(running(model, activation, device, _axes(flips, "flips", "for no mirroring")))
        _warn_of_a_batch(volume)
        volume, like = open_volume(volume), None if like is None else open_volume(like)
        axes: Sequence[int | None] = _axes(axis, "axis", "for a 3D model") or [None]
        sweeps = [Sweep.over(volume, patch_size, overlap, each, context) for each in axes]
        slider = Slider(run, volume, _mask_for(volume, within, sweeps), batch_size, budget, progress)

        if like is None and len(sweeps) == 1:
            scores = stack.enter_context(slider.over(sweeps[0]))
        else:
            passes_zero = isinstance(reduce, float) and reduce < 0
            scores = stack.enter_context(combined(slider, sweeps, like, within is not None or passes_zero))
        header = _reduced_header(scores.header, reduce)
        output = InMemory(header) if out is None else ToFile(header, out, scores.starts)
        stack.callback(output.close)

        undefined = 0
        for cell in scores.cells:
            values, nans = _reduced(cell, reduce)
            output.put(cell.window, values.astype(header.dtype, copy=False))
            undefined += nans
        if undefined:
            message = f"The model gave NaN for {undefined:,} voxels of {volume._name}. They have the label 0."
            warnings.warn(message, VoxfeedWarning, stacklevel=2)
        return placed(output.finish(), like or volume, scores.steps)


def _axes(letters: Any, name: str, none_means: str) -> list[int]:
    if letters is None:
        return []
    if (
        not isinstance(letters, str)
        or len(letters) != len(set(letters) & set("zyx"))
        or not (letters or name == "flips")
    ):
        raise UsageError(
            f'predict: {name}={letters!r} must be "z", "y" or "x", or several as in "zyx", or None {none_means}.'
        )
    return ["zyx".index(letter) for letter in letters]


def _warn_of_a_batch(source: Any) -> None:
    if (isinstance(source, np.ndarray) or is_tensor(source)) and source.ndim == 5 and len(source) > 1:
        count, channels = source.shape[:2]
        warnings.warn(
            f"predict takes one volume, so this array of shape {tuple(source.shape)} counts as one of "
            f"{count * channels} channels. If it is a batch, predict each of its {count} volumes. If its first two "
            'axes are time and channels, say so with vf.open(array, axes="TCZYX").',
            VoxfeedWarning,
            stacklevel=3,
        )


def _mask_for(volume: Volume, within: Any, sweeps: list[Sweep]) -> Volume | None:
    if within is None:
        return None
    mask = open_volume(within, label_map=True)
    if (volume._planar and not mask._planar) or (mask._planar and any(sweep.axes[0] for sweep in sweeps)):
        raise UsageError(f"predict: within= of shape {mask.shape} does not line up with the slices of {volume}.")
    common_grid({"volume": volume, "within": mask}, "predict")
    return mask


def _reduced_header(scores: Header, reduce: Reduce) -> Header:
    channels, *space = scores.shape
    dtype: Any = np.float32 if reduce is None else np.uint8
    if reduce == "argmax":
        if channels == 1:
            raise UsageError(
                "predict: the argmax of the model's one channel is 0 everywhere. Give a threshold, as in activation="
                '"sigmoid", reduce=0.5.'
            )
        channels, dtype = 1, np.uint8 if channels <= 256 else np.int32
    meta = {**scores.meta, "label_map": reduce is not None}
    return dataclasses.replace(scores, shape=(channels, *space), dtype=np.dtype(dtype), meta=meta)


def _reduced(cell: Cell, reduce: Reduce) -> tuple[np.ndarray, int]:
    """A cell's values, and how many of its labels stand for NaN. Overwrites its scores."""
    scores, keep = cell.scores, np.True_ if cell.inside is None else cell.inside
    if reduce is None:
        values = scores.cpu().numpy()
        return values if cell.inside is None else np.where(keep, values, np.float32(0)), 0
    best, count = scores.amax(0, keepdim=True), len(scores)
    nans = np.isnan(best.cpu().numpy()) & keep
    if isinstance(reduce, float):
        return (scores > reduce).cpu().numpy() & keep, int(np.count_nonzero(nans))
    # The first channel that equals the best. On a CPU these passes are vectorised, and torch's argmax is not.
    countdown = torch.arange(count, 0, -1, dtype=torch.float32, device=best.device).view(-1, 1, 1, 1)
    labels = count - scores.eq_(best).mul_(countdown).amax(0, keepdim=True).cpu().numpy()
    return labels * (keep & ~nans), int(np.count_nonzero(nans))
