"""The one-line swap on a Dataset that holds many Python objects, of which no worker may get a copy of its own."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import Data
from benchmarks.targets import Target, faster, smaller
from benchmarks.workload import Batch, Workload

COUNT, BOXES, BATCH, WORKERS = 200_000, 3, 64, 8


def write(folder: Path, rng: np.random.Generator) -> None:
    np.save(folder / "boxes.npy", rng.random((COUNT, BOXES, 4)))


class Records(torch.utils.data.Dataset):
    """A list of dicts, as a COCO file gives."""

    def __init__(self, folder: Path) -> None:
        self.records = [
            {"path": f"images/{number:08}.jpg", "label": number % 1000, "boxes": boxes.tolist()}
            for number, boxes in enumerate(np.load(folder / "boxes.npy"))
        ]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Batch:
        record = self.records[index]
        return {"boxes": torch.tensor(record["boxes"]), "label": record["label"], "path": record["path"]}


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(Records(folder), batch_size=BATCH, shuffle=True, num_workers=WORKERS)


def dataloader(folder: Path) -> Iterable[Batch]:
    return torch.utils.data.DataLoader(Records(folder), batch_size=BATCH, shuffle=True, num_workers=WORKERS)


WORKLOAD = Workload(
    name="swap-records",
    summary="A Dataset of 200,000 dicts in memory, under each loader with 8 workers that start at each pass; batch 64.",
    data=Data("records", write),
    unit="samples",
    batch={"boxes": ("float32", (BATCH, BOXES, 4)), "label": ("int64", (BATCH,))},
    sides=[voxfeed, dataloader],
    targets=[
        faster(1, "dataloader"),
        smaller(2, "dataloader"),
        Target(
            "voxfeed: first batch after dataloader's",
            ("voxfeed", "dataloader"),
            lambda ours, theirs: ours.first_batch - theirs.first_batch,
            "{:.2f} s",
            at_most=1,
        ),
    ],
)
