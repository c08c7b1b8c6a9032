"""A large stack, cropped and resized into one tensor."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import CORES
from benchmarks.targets import peak_within
from benchmarks.workload import Batch, Epochs, Workload
from benchmarks.workloads import scroll

START, STOP = 8, 58
SIZE = (1024, 2377)
RESULT = (1, STOP - START, *SIZE)


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    def read() -> Iterable[Batch]:
        volume = vf.open(folder / "surface_volume")
        yield {"image": vf.Resize((None, *SIZE))(vf.Crop(z=(START, STOP))(volume)).tensor()}

    return Epochs(read)


def list_and_stack(folder: Path) -> Iterable[Batch]:
    import tifffile

    def read() -> Iterable[Batch]:
        paths = scroll.slice_files(folder)[START:STOP]
        stack = torch.stack([torch.from_numpy(tifffile.imread(path)).float() for path in paths])
        yield {"image": torch.nn.functional.interpolate(stack[None], SIZE, mode="bilinear")}

    return Epochs(read)


def opencv_by_slice(folder: Path) -> Iterable[Batch]:
    import cv2
    import tifffile

    cv2.setNumThreads(1)

    def resize_into(plane: np.ndarray, path: Path) -> None:
        cv2.resize(tifffile.memmap(path, mode="r").astype(np.float32), SIZE[::-1], dst=plane)

    def read() -> Iterable[Batch]:
        result = np.empty(RESULT, np.float32)
        with ThreadPoolExecutor(CORES) as threads:
            list(threads.map(resize_into, result[0], scroll.slice_files(folder)[START:STOP]))
        yield {"image": torch.from_numpy(result)}

    return Epochs(read)


WORKLOAD = Workload(
    name="resize",
    summary="50 of the scroll's slices, resized to one float32 tensor of 50x1024x2377 (464 MiB).",
    data=scroll.WORKLOAD.data,
    unit="stacks",
    batch={"image": ("float32", RESULT)},
    sides=[voxfeed, list_and_stack, opencv_by_slice],
    targets=[peak_within(1.3 * 4 * math.prod(RESULT), "1.3x the result")],
)
