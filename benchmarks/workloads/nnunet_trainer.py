"""The training batches of the real nnunetv2 package, from its own loader and from the trainers of the example."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from benchmarks import nnunet_tasks
from benchmarks.data import Data
from benchmarks.results import MIB
from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch, Epochs, Workload

BUDGET, BATCHES = 384 * MIB, 20


def write(folder: Path, rng: np.random.Generator) -> None:
    nnunet_tasks.write(folder, rng, 10, (176, 240, 240), (1, 1, 1))
    nnunet_tasks.prepare(folder, "3d_fullres")


def _training_batches(folder: Path, name: str) -> Iterable[Batch]:
    os.environ["VOXFEED_MEMORY"] = str(BUDGET)
    torch.set_num_threads(1)  # as nnUNetv2_train does beside a GPU
    batches, validation = nnunet_tasks.trainer(folder, name).get_dataloaders()
    if name == "nnUNetTrainer":
        validation._finish()  # only the training loader is compared
    return Epochs(lambda: ({**batch, "target": batch["target"][0]} for batch in itertools.islice(batches, BATCHES)))


def voxfeed(folder: Path) -> Iterable[Batch]:
    return _training_batches(folder, "VoxfeedTrainer")


def voxfeed_raw(folder: Path) -> Iterable[Batch]:
    return _training_batches(folder, "VoxfeedRawTrainer")


def nnunet(folder: Path) -> Iterable[Batch]:
    return _training_batches(folder, "nnUNetTrainer")


WORKLOAD = Workload(
    name="nnunet-trainer",
    summary="nnU-Net's own plan for 10 MR of 176x240x240, from its preprocessed files or from the raw ones; batch 2.",
    data=Data("nnunet-trainer", write),
    unit="patches",
    batch={"data": ("float32", (2, 1, None, None, None)), "target": ("int16", (2, 1, None, None, None))},
    sides=[voxfeed, voxfeed_raw, nnunet],
    targets=[faster(4, "nnunet"), faster(4, "nnunet", side="voxfeed-raw"), smaller(1, "nnunet")],
    min_samples=200,
    needs="nnunetv2",
)
