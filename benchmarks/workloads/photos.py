"""JPEGs in class folders, prepared as for an ImageNet classifier."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.limit import BareLoop
from benchmarks.peers import batch_tensor, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload

COUNT, CLASSES, SHAPE = 512, 8, (375, 500)
SIDE, BATCH, BUDGET = 224, 32, 128 * MIB
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GAIN = (1 / (255 * np.reshape(STD, (3, 1, 1)))).astype(np.float32)
OFFSET = (-np.divide(MEAN, STD).reshape(3, 1, 1)).astype(np.float32)


def write(folder: Path, rng: np.random.Generator) -> None:
    from PIL import Image

    for number in range(COUNT):
        # As in a photograph: detail at every scale and sharp edges, nearly all of it in the brightness.
        light = sum(weight * smooth(rng, SHAPE, feature) for feature, weight in [(120, 35), (30, 20), (8, 10), (2, 7)])
        light += 30 * np.sign(smooth(rng, SHAPE, 50))
        colour = np.stack([25 * smooth(rng, SHAPE, 70) for _ in range(3)], axis=-1)
        path = folder / f"class{number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(noisy(rng, 120 + light[..., None] + colour, 3, np.uint8)).save(path, quality=90)


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    photos = (
        vf.from_files({"image": "{label}/{name}.jpg"}, root=folder, channels=3)
        .encode_classes("label")
        .map(vf.CenterSquare(), vf.Resize((SIDE, SIDE), antialias=True), vf.Scale(1 / 255), vf.Normalize(MEAN, STD))
    )
    return vf.DataLoader(photos, batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


def photo_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.jpg"))


def centre_square(height: int, width: int) -> tuple[int, int, int, int]:
    """Left, top, right and bottom."""
    side = min(height, width)
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def normalise(pixels: np.ndarray, out: np.ndarray) -> None:
    """From channels last. Whole planes are scaled in place, while they are in the CPU's cache."""
    out[...] = pixels.transpose(2, 0, 1)
    out *= GAIN
    out += OFFSET


class PillowPhotos:
    """torch asks for a batch at a time, which is filled in place."""

    def __init__(self, folder: Path) -> None:
        self.paths = photo_files(folder)
        self.labels = torch.from_numpy(np.unique([path.parent.name for path in self.paths], return_inverse=True)[1])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitems__(self, indices: list[int]) -> Batch:
        from PIL import Image

        batch = batch_tensor((len(indices), 3, SIDE, SIDE), torch.float32)
        for slot, index in zip(batch.numpy(), indices, strict=True):
            with Image.open(self.paths[index]) as photo:
                coloured = photo if photo.mode == "RGB" else photo.convert("RGB")
                square = centre_square(photo.height, photo.width)
                normalise(np.asarray(coloured.resize((SIDE, SIDE), Image.Resampling.BILINEAR, square)), slot)
        return {"image": batch, "label": self.labels[indices]}


def pillow(folder: Path) -> Iterable[Batch]:
    return torch_loader(PillowPhotos(folder), BATCH, collate_fn=dict)


def prepare_bare(path: Path, out: np.ndarray) -> None:
    """The quickest decoder and the quickest antialiased resize at hand: imagecodecs, and torch on uint8."""
    import imagecodecs

    pixels = imagecodecs.jpeg8_decode(path.read_bytes())
    left, top, right, bottom = centre_square(*pixels.shape[:2])
    square = torch.from_numpy(np.ascontiguousarray(pixels[None, top:bottom, left:right])).permute(0, 3, 1, 2)
    small = torch.nn.functional.interpolate(square, (SIDE, SIDE), mode="bilinear", antialias=True)
    normalise(small[0].permute(1, 2, 0).numpy(), out)


def limit(folder: Path) -> Iterable[Batch]:
    torch.set_num_threads(1)
    paths = photo_files(folder)
    return BareLoop(
        lambda index, image, label: prepare_bare(paths[index], image),
        len(paths),
        image=np.zeros((BATCH, 3, SIDE, SIDE), np.float32),
        label=np.zeros(BATCH, np.int64),
    )


WORKLOAD = Workload(
    name="photos",
    summary="512 JPEGs of 500x375 in class folders; squared, antialiased to 224x224, normalised; batch 32.",
    data=Data("photos", write),
    unit="photos",
    batch={"image": ("float32", (BATCH, 3, SIDE, SIDE)), "label": ("int64", (BATCH,))},
    sides=[voxfeed, pillow, limit],
    targets=[faster(2, "pillow"), aim(faster(3, "pillow"))],
    budget=BUDGET,
)
