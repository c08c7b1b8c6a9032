"""The one-line swap where a sample costs almost nothing, so that only the loader's own overhead shows."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import Data
from benchmarks.peers import CORES, torch_loader
from benchmarks.targets import faster
from benchmarks.workload import Batch, Workload

COUNT, SHAPE, BATCH = 32768, (1, 28, 28), 64


def write(folder: Path, rng: np.random.Generator) -> None:
    np.save(folder / "images.npy", rng.random((COUNT, *SHAPE), dtype=np.float32))


class Tiny(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.images = torch.from_numpy(np.load(folder / "images.npy"))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Batch:
        return {"image": self.images[index], "label": index % 10}


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(Tiny(folder), batch_size=BATCH, shuffle=True, num_workers=CORES, persistent_workers=True)


def dataloader(folder: Path) -> Iterable[Batch]:
    return torch_loader(Tiny(folder), BATCH)


WORKLOAD = Workload(
    name="swap-tiny",
    summary="A Dataset of 32,768 float32 images of 28x28 in memory, under each loader with workers; batch 64.",
    data=Data("tiny", write),
    unit="samples",
    batch={"image": ("float32", (BATCH, *SHAPE)), "label": ("int64", (BATCH,))},
    sides=[voxfeed, dataloader],
    targets=[faster(1, "dataloader")],
)
