"""The one-line swap, on the pydicom Dataset of the knees workload."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import CORES
from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch
from benchmarks.workloads import knees

BUDGET = 2_000_000_000


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(
        knees.Knees(folder),
        batch_size=knees.BATCH,
        shuffle=True,
        num_workers=CORES,
        persistent_workers=True,
        ragged="pad",
        memory=BUDGET,
    )


def dataloader(folder: Path) -> Iterable[Batch]:
    return knees.pydicom_opencv(folder)


WORKLOAD = replace(
    knees.WORKLOAD,
    name="swap",
    summary="The pydicom and OpenCV Dataset of the knees workload, unchanged, under each loader.",
    sides=[voxfeed, dataloader],
    targets=[faster(1, "dataloader"), smaller(1, "dataloader")],
    budget=BUDGET,
)
