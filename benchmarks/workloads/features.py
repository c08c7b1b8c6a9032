"""A frozen ResNet-18 as a preprocessing step, over 3x3 tiles of each picture."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.data import Data, noisy, smooth
from benchmarks.targets import faster
from benchmarks.workload import Batch, Epochs, Workload

COUNT, TILE, BATCH = 32, 224, 16
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write(folder: Path, rng: np.random.Generator) -> None:
    from PIL import Image

    for number in range(COUNT):
        label = folder / "train" / ("cat", "dog")[number % 2]
        label.mkdir(parents=True, exist_ok=True)
        scene = np.stack([smooth(rng, (768, 1024), feature) for feature in (90, 60, 12)], axis=-1)
        Image.fromarray(noisy(rng, 128 + 50 * scene, 8, np.uint8)).save(label / f"{number}.jpg", quality=90)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    """Without its classifier. Random weights take the same time as trained ones."""
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    model: Any = nn.Sequential(*stem, *map(_Block, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model.eval().to(memory_format=torch.channels_last)


def _embedder() -> Callable[[Batch], Batch]:
    model = resnet18()

    def embed_tiles(batch: Batch) -> Batch:
        pictures = batch["image"].reshape(-1, 3, 3, TILE, 3, TILE).permute(0, 2, 4, 1, 3, 5)
        features = torch.stack([model(tiles.reshape(9, 3, TILE, TILE)) for tiles in pictures])
        return {"features": features, "label": batch["label"]}

    return embed_tiles


def _features(folder: Path) -> Any:
    import voxfeed as vf

    size = (3 * TILE, 3 * TILE)
    return (
        vf.from_files({"image": "train/{label}/{name}.jpg"}, root=folder, channels=3)
        .encode_classes("label")
        .map(vf.CenterSquare(), vf.Resize(size, antialias=True), vf.Scale(1 / 255), vf.Normalize(MEAN, STD))
        .map_batch(_embedder(), batch_size=BATCH, device="cpu")
    )


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(_features(folder), batch_size=BATCH)


def voxfeed_cached(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    directory = Path(os.environ.get("VOXFEED_CACHE") or tempfile.mkdtemp(), "features")
    return vf.DataLoader(_features(folder).cache(directory, version="resnet18"), batch_size=BATCH, shuffle=True)


def bare_model(folder: Path) -> Iterable[Batch]:
    embed_tiles = torch.no_grad()(_embedder())
    ready = {"image": torch.randn(BATCH, 3, 3 * TILE, 3 * TILE), "label": torch.zeros(BATCH, dtype=torch.int64)}
    return Epochs(lambda: (embed_tiles(ready) for _ in range(COUNT // BATCH)))


WORKLOAD = Workload(
    name="features",
    summary="32 JPEGs of 1024x768, squared, resized to 672x672 and embedded as 3x3 tiles by ResNet-18 on the CPU.",
    data=Data("pictures", write),
    unit="pictures",
    batch={"features": ("float32", (BATCH, 9, 512)), "label": ("int64", (BATCH,))},
    sides=[voxfeed, voxfeed_cached, bare_model],
    targets=[faster(0.9, "bare-model"), faster(20, "bare-model", side="voxfeed-cached")],
)
