"""Whether nnU-Net sees and learns the same under voxfeed: statistics of its batches, and Dice for three seeds."""

import argparse
import contextlib
import functools
import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import nnunet_tasks
from benchmarks.data import Data
from benchmarks.report import table

TRAINERS = ("nnUNetTrainer", "VoxfeedTrainer", "VoxfeedRawTrainer")
SEEDS, EPOCHS, STEPS = 3, 5, 50


def write(shape: tuple[int, ...], folder: Path, rng: np.random.Generator) -> None:
    """With small patches and a narrow network, as nnU-Net's manual says to set them, so that a CPU can train it."""
    nnunet_tasks.write(folder, rng, 15, shape, (1, 1, 1))
    nnunet_tasks.prepare(folder, "3d_fullres")
    path = folder / "preprocessed" / nnunet_tasks.NAME / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    plan = plans["configurations"]["3d_fullres"]
    plan["patch_size"], plan["batch_size"], network = [32, 32, 32], 2, plan["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [count // 4 for count in network["features_per_stage"]]
    path.write_text(json.dumps(plans))


SAMPLED = Data("nnunet-sampling", functools.partial(write, (56, 64, 64)))
# Every patch of these holds the organ. In one without, instance norm makes a briefly trained network see one.
TRAINED = Data("nnunet-training", functools.partial(write, (40, 44, 44)))


def batch_statistics(folder: Path, name: str, batches: int) -> dict[str, str]:
    training, validation = nnunet_tasks.trainer(folder, name).get_dataloaders()
    figures = nnunet_tasks.statistics(training, batches)
    for loader in (training, validation):
        loader._finish() if name == "nnUNetTrainer" else loader.close()
    return {key: f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}" for key, values in figures.items()}


def dice(folder: Path, name: str, seed: int) -> float:
    """nnU-Net's own figure for the held-out cases. The seed is the network's; nnU-Net seeds no loader."""
    torch.manual_seed(seed)
    trainer = nnunet_tasks.trainer(folder, name)
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = EPOCHS, STEPS, 2
    trainer.run_training()
    trainer.inference_allowed_mirroring_axes = None
    trainer.perform_actual_validation()
    return json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())["foreground_mean"]["Dice"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nnunet_training", description=__doc__)
    parser.add_argument("--batches", type=int, default=2000, help="how many the statistics are taken over")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        columns = {name: batch_statistics(SAMPLED.folder(), name, options.batches) for name in TRAINERS}
        for name, column in columns.items():
            column["Dice"] = ", ".join(f"{dice(TRAINED.folder(), name, seed):.3f}" for seed in range(options.seeds))
    rows = [[key, *[column[key] for column in columns.values()]] for key in columns[TRAINERS[0]]]
    print(table([["", *TRAINERS], *rows], markdown=True))


if __name__ == "__main__":
    main()
