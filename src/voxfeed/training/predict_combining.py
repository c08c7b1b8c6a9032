"""Scores that need a second look before they are reduced: those of several sweeps, or those for another grid.

Each sweep's scores gather in a scratch file, which is opened as a Volume. Blocks of those are resampled and averaged.
"""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch

from voxfeed.errors import UsageError
from voxfeed.memory.sizes import MIB
from voxfeed.training.predict_output import Scratch, described, header_of, placed
from voxfeed.training.predict_patches import Sweep
from voxfeed.training.predict_sliding import Cell, Scores, Slider
from voxfeed.transforms.geometry import Crop
from voxfeed.transforms.resample import Resample
from voxfeed.transforms.resize import Resize
from voxfeed.util.windows import Shape, cells, whole
from voxfeed.volume.opening import open as open_volume
from voxfeed.volume.volume import Volume

_LARGEST_BLOCK = 16 * MIB


@contextlib.contextmanager
def combined(slider: Slider, sweeps: list[Sweep], like: Volume | None, marks_inside: bool) -> Iterator[Scores]:
    """As `Slider.over`, and as early: only the first batch has run when this gives its scores.

    With `marks_inside`, one more channel goes along that is 1 where there is a score, to tell no score from a 0.
    """
    with (
        contextlib.ExitStack() as files,
        contextlib.closing(_gathered(slider, sweeps, like, marks_inside, files)) as each,
    ):
        first = next(each)
        header = header_of(first, channels=first.shape[0] - marks_inside)
        space = header.shape[1:]
        block = _block(space, min(slider.budget // 8, _LARGEST_BLOCK) // (4 * first.shape[0]))

        def averaged() -> Iterator[Cell]:
            volumes = [first, *each]
            for window in cells(whole(space), block):
                where = (slice(None), *window[header.planar :])
                total = volumes[0][where]
                for volume in volumes[1:]:
                    total += volume[where]
                total = total[:, None] if header.planar else total
                total /= len(volumes)
                if marks_inside:  # beside the mask's edge, only the scores inside it count
                    total, share = total[:-1], total[-1]
                    total /= np.maximum(share, 0.5)
                yield Cell(window, torch.from_numpy(total), share >= 0.5 if marks_inside else None)

        starts = [list(range(0, length, step)) for length, step in zip(space, block, strict=True)]
        yield Scores(header, (1, 1, 1), starts, averaged())


def _gathered(
    slider: Slider, sweeps: list[Sweep], like: Volume | None, marks_inside: bool, files: contextlib.ExitStack
) -> Generator[Volume, None, None]:
    """Each sweep's scores on the result's grid. A Volume is filled only when the next is asked for."""
    for sweep in sweeps:
        with slider.over(sweep) as scores:
            if like is None and set(scores.steps) != {1}:
                raise UsageError(
                    "predict: the model changes the size of its slices, so each axis gives scores on another grid. Add "
                    "like=volume to average them on the volume's."
                )
            channels, *space = scores.header.shape
            scratch = Scratch((channels + marks_inside, *space), np.dtype(np.float32), scores.starts)
            files.callback(scratch.close)
            volume = described(open_volume(scratch, axes="CZYX"), scores.header, f"the scores of {slider.volume._name}")
            volume = placed(volume, slider.volume, scores.steps)
            yield volume if like is None else Resample(like=like)(_trimmed(volume, scores.steps, slider.volume, like))
            for window, values, inside in scores.cells:
                stored = values.cpu().numpy()
                if marks_inside:
                    stored = np.concatenate([stored, np.ones_like(stored[:1])])
                scratch.put(window, stored if inside is None else np.where(inside, stored, np.float32(0)))


def _trimmed(scores: Volume, steps: tuple[float, ...], source: Volume, like: Volume) -> Volume:
    """Without affines, grids are aligned by their edges. So a coarse last voxel may not reach past the source's end."""
    if scores.affine is not None and like.affine is not None:
        return scores
    axes = scores.ndim - 1
    lengths = source.shape[-axes:]
    spans = [round(n * step) for n, step in zip(scores.shape[1:], steps[-axes:], strict=True)]
    if tuple(spans) == lengths:
        return scores
    ends: dict[str, Any] = {name: (0, n) for name, n in zip("zyx"[-axes:], lengths, strict=True)}
    return Crop(**ends)(Resize(tuple(spans))(scores))


def _block(space: Shape, voxels: int) -> Shape:
    """Near to a cube, since the cells of each axis's sweep are thin in another direction."""
    block = list(space)
    while math.prod(block) > max(voxels, 1):
        longest = block.index(max(block))
        block[longest] = -(-block[longest] // 2)
    return tuple(block)
