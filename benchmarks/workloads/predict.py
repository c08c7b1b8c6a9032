"""Sliding-window prediction of many classes, with a model so light that the blending is what is timed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, smooth
from benchmarks.results import MIB
from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch, Epochs, Workload

SHAPE, CLASSES = (320, 192, 192), 32
PATCH, OVERLAP, BATCH, BUDGET = (32, 64, 64), 0.25, 4, 256 * MIB


def write(folder: Path, rng: np.random.Generator) -> None:
    np.save(folder / "image.npy", smooth(rng, SHAPE, 24))


def _model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Conv3d(1, CLASSES, 1).eval()


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    model = _model()

    def run() -> Iterable[Batch]:
        volume = vf.open(folder / "image.npy")
        labels = vf.predict(
            model, volume, PATCH, overlap=OVERLAP, batch_size=BATCH, reduce="argmax", memory=BUDGET, device="cpu"
        )
        yield {"labels": labels.tensor(dtype=torch.uint8)}

    return Epochs(run)


def monai(folder: Path) -> Iterable[Batch]:
    from monai.inferers import sliding_window_inference

    model = _model()

    def run() -> Iterable[Batch]:
        image = torch.from_numpy(np.load(folder / "image.npy"))[None, None]
        with torch.inference_mode():
            logits: Any = sliding_window_inference(image, PATCH, BATCH, model, overlap=OVERLAP, mode="gaussian")
            labels = logits.max(dim=1).indices.to(torch.uint8)  # on the CPU, faster than argmax
        yield {"labels": labels}

    return Epochs(run)


WORKLOAD = Workload(
    name="predict",
    summary="The argmax of 32 classes over 320x192x192 (1.4 GiB of logits), from Gaussian-blended 32x64x64 patches.",
    data=Data("predict", write),
    unit="volumes",
    batch={"labels": ("uint8", (1, *SHAPE))},
    sides=[voxfeed, monai],
    targets=[faster(1, "monai"), smaller(0.25, "monai")],
    budget=BUDGET,
)
