"""A slow transform of whole volumes, run once for 20 patches, behind a training step."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import CORES
from benchmarks.targets import Target
from benchmarks.workload import Batch, Workload
from benchmarks.workloads import nifti, volumes
from benchmarks.workloads.volumes import BATCH, PER_VOLUME

PATCH = (32, 64, 64)
MIX, BUDGET = 4, 2_000_000_000


class Scans(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = [paths["image"] for paths in volumes.files(folder, ".npy")]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": np.load(self.paths[index])[None], "volume": index}


def expensive(sample: dict[str, Any]) -> dict[str, Any]:
    time.sleep(0.5)
    return {**sample, "image": sample["image"].astype(np.float32)}


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    mixed = vf.Dataset(Scans(folder), volumes=["image"]).map(expensive).patches(PATCH, per_volume=PER_VOLUME)
    return vf.DataLoader(
        mixed, batch_size=BATCH, shuffle=True, num_workers=CORES, persistent_workers=True, mix=MIX, memory=BUDGET
    )


def torchio_queue(folder: Path) -> Iterable[Batch]:
    import torchio as tio

    scans = Scans(folder)

    def load(subject: Any) -> Any:
        sample = expensive(scans[subject["volume"]])
        return tio.Subject(image=tio.ScalarImage(tensor=torch.from_numpy(sample["image"])), volume=sample["volume"])

    def finish(patch: Any) -> Batch:
        return {"image": patch["image"].data, "volume": patch["volume"]}

    # TorchIO wants an image in every subject; the transform replaces it.
    empty = tio.ScalarImage(tensor=torch.zeros(1, 1, 1, 1))
    subjects = [tio.Subject(image=empty, volume=index) for index in range(len(scans))]
    return nifti.queue_loader(tio.SubjectsDataset(subjects, load), PATCH, MIX, finish)


WORKLOAD = Workload(
    name="slow-volumes",
    summary="10 volumes of 72x580x640, a transform that sleeps 0.5 s, 20 patches each; batch 4, a 100 ms step, mix 4.",
    data=volumes.WORKLOAD.data,
    unit="patches",
    batch={"image": ("float32", (BATCH, 1, *PATCH)), "volume": ("int64", (BATCH,))},
    sides=[voxfeed, torchio_queue],
    targets=[
        Target("voxfeed: the trainer waits", ("voxfeed",), lambda ours: ours.waiting_share, "{:.1%}", at_most=0.05)
    ],
    budget=BUDGET,
    step_seconds=0.1,
    distinct="volume",
)
