"""Embeds pictures once with a frozen, pretrained ResNet-18, and trains a small classifier on the cached features.

Each picture is cut into 3 x 3 tiles, and each tile gives 512 numbers. The pictures are drawn here: stripes and dots.

    pip install huggingface_hub safetensors
    python examples/features.py [--folder features-example] [--pictures 32] [--tile 224] [--epochs 5]

A second run finds the features on disk, and does not run the network at all.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import voxfeed as vf

WEIGHTS = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Without its classifier. The attributes are named as the published weights are."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))


def pretrained() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    model = ResNet18()
    model.load_state_dict({name: value for name, value in weights.items() if not name.startswith("fc.")})
    return model.eval()


def draw_pictures(folder: Path, count: int) -> None:
    """Pictures that exist are left alone, since a new modification time would be a miss."""
    for number in range(count):
        label = ("dots", "stripes")[number % 2]
        path = folder / "train" / label / f"{number}.jpg"
        if path.exists():
            continue
        rng = np.random.default_rng(number)
        y, x = np.mgrid[: rng.integers(300, 500), : rng.integers(300, 500)] / rng.uniform(4, 8)
        angle = rng.uniform(0, np.pi)
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        inked = np.sin(along) > 0 if label == "stripes" else np.sin(along) + np.sin(across) > 1
        colours = np.where(inked[..., None], rng.integers(0, 100, 3), rng.integers(156, 256, 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(colours.astype(np.uint8)).save(path)


def features_of(folder: Path, model: nn.Module, tile: int) -> vf.Dataset:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)

    def embed_tiles(pictures: torch.Tensor) -> torch.Tensor:
        tiles = pictures.reshape(-1, 3, 3, tile, 3, tile).permute(0, 2, 4, 1, 3, 5)
        return model(tiles.reshape(-1, 3, tile, tile)).reshape(-1, 9, 512)

    size = (3 * tile, 3 * tile)
    return (
        vf.from_files({"image": "train/{label}/{name}.jpg"}, root=folder, channels=3)
        .encode_classes("label")
        .map(vf.CenterSquare(), vf.Resize(size, antialias=True), vf.Scale(1 / 255), vf.Normalize(MEAN, STD))
        .map_batch(lambda b: {"features": embed_tiles(b["image"]), "label": b["label"]}, batch_size=16, device=device)
        .cache(folder / "cache", version="resnet18")
    )


def main(folder: Path, pictures: int, tile: int, epochs: int) -> float:
    """Returns the accuracy on the pictures that were held out."""
    draw_pictures(folder, pictures)
    features = features_of(folder, pretrained(), tile)
    started = time.perf_counter()
    features.fill_cache()
    print(f"The features of {len(features)} pictures were ready in {time.perf_counter() - started:.2f} s.")

    train, held_out = features.split([0.75, 0.25], stratify="label")
    torch.manual_seed(0)
    head = nn.Linear(512, len(features.classes))
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    with vf.DataLoader(train, batch_size=4, shuffle=True) as loader:
        for epoch in range(epochs):
            for batch in loader:
                loss = functional.cross_entropy(head(batch["features"].mean(1)), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"Epoch {epoch}: loss {loss.item():.4f}")

    with vf.DataLoader(held_out, batch_size=16) as loader, torch.no_grad():
        right = sum((head(b["features"].mean(1)).argmax(1) == b["label"]).sum().item() for b in loader)
    print(f"{right} of {len(held_out)} held-out pictures are classified correctly.")
    return right / len(held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("features-example"))
    parser.add_argument("--pictures", type=int, default=32)
    parser.add_argument("--tile", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=5)
    main(**vars(parser.parse_args()))
