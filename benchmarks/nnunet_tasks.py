"""Generated tasks in nnU-Net's layout, planned and preprocessed by its own commands, and trainers for them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import noisy, smooth
from benchmarks.peers import CORES

NAME = "Dataset001_Generated"
TRAINERS = Path(__file__).parents[1] / "examples/nnunet_trainer"


def write(
    folder: Path,
    rng: np.random.Generator,
    count: int,
    shape: tuple[int, ...],
    spacing: tuple[float, ...],
    channels: tuple[str, ...] = ("T1",),
    body: float = 1.15,
    **described: Any,
) -> None:
    """An organ with a lesion in a body, whose half-axes are `body` times the image's. MR is 0 outside it."""
    import nibabel

    raw = folder / "raw" / NAME
    for part in ("imagesTr", "labelsTr"):
        (raw / part).mkdir(parents=True)
    z, y, x = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in shape)]
    for number in range(count):
        centre, affine = rng.uniform(-0.3, 0.3, 3) * body, np.diag([*spacing[::-1] * rng.uniform(0.92, 1.08, 3), 1])
        distance = np.sqrt((z - centre[0]) ** 2 + (y - centre[1]) ** 2 + (x - centre[2]) ** 2, dtype=np.float32) / body
        distance += 0.04 * smooth(rng, shape, max(shape) // 10)
        label = (distance < 0.3).astype(np.uint8) + (distance < 0.15)
        if (ignored := described.get("labels", {}).get("ignore")) is not None:
            label[: shape[0] // 2] = ignored
        nibabel.Nifti1Image(label.T, affine).to_filename(raw / f"labelsTr/case_{number:02}.nii.gz")
        for channel, kind in enumerate(channels):
            tissue = 600 + 50 * smooth(rng, shape, max(shape) // 8) + 120 * (distance < 0.3) + 120 * (distance < 0.15)
            image = np.where(z**2 + y**2 + x**2 < body**2, noisy(rng, tissue, 60, np.int16), np.int16(0))
            image -= 700 * (kind == "CT")
            nibabel.Nifti1Image(image.T, affine).to_filename(raw / f"imagesTr/case_{number:02}_{channel:04}.nii.gz")
    described = {"labels": {"background": 0, "organ": 1, "lesion": 2}} | described
    described |= {"channel_names": dict(enumerate(channels)), "numTraining": count, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(described))


def environment(folder: Path) -> dict[str, str]:
    paths = {f"nnUNet_{part}": str(folder / part) for part in ("raw", "preprocessed", "results")}
    cores = dict.fromkeys(["nnUNet_n_proc_DA", "nnUNet_def_n_proc"], str(CORES))
    return paths | cores | {"nnUNet_extTrainer": str(TRAINERS), "nnUNet_compile": "false"}


def run(folder: Path, command: str, *arguments: object) -> None:
    program = Path(sys.executable).with_name(f"nnUNetv2_{command}")
    subprocess.run([program, *map(str, arguments)], env=os.environ | environment(folder), check=True, stdout=sys.stderr)


def prepare(folder: Path, *configurations: str) -> None:
    """With no configuration, it only plans."""
    wanted = ["-c", *configurations, "-np", CORES] if configurations else ["--no_pp"]
    run(folder, "plan_and_preprocess", "-d", 1, "-npfp", CORES, *wanted)


def trainer(folder: Path, name: str, configuration: str = "3d_fullres") -> Any:
    """On fold 0. It sets nnU-Net's variables for this process."""
    os.environ |= environment(folder)
    sys.path.append(str(TRAINERS))
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    kind = nnUNetTrainer if name == "nnUNetTrainer" else getattr(__import__("voxfeed_trainer"), name)
    plans, described = (
        json.loads((folder / "preprocessed" / NAME / f"{file}.json").read_text()) for file in ("nnUNetPlans", "dataset")
    )
    made = kind(plans | {"continue_training": False}, configuration, 0, described, torch.device("cpu"))
    made._set_batch_size_and_oversample()
    return made


def statistics(batches: Any, count: int) -> dict[str, np.ndarray]:
    """For each sample of that many batches: figures that augmentation and sampling decide."""
    rows = []
    for _ in range(count):
        batch = next(batches)
        for data, label in zip(batch["data"], batch["target"][0], strict=True):
            organ = label[0] > 0
            roughness, zeros = data.diff(dim=-1).abs().mean(), (data == 0).float().mean()
            rows.append([organ.float().mean(), organ.any(), data.mean(), data.std(), roughness, zeros])
    names = "foreground share", "patches with foreground", "mean", "deviation", "roughness", "share of zeros"
    return dict(zip(names, np.array(rows, float).T, strict=True))
