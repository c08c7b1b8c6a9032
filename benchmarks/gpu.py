"""The share of its time that a small 3D U-Net waits for batches, under voxfeed and under torch's DataLoader."""

import argparse
import itertools
import math
import platform
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import voxfeed as vf
from benchmarks.data import noisy, smooth
from benchmarks.peers import CORES
from benchmarks.report import table

COUNT, BATCH, DEGREES = 4, 4, 15


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs), nn.ReLU())

        pairs = list(itertools.pairwise(widths))
        self.first, self.last = block(1, widths[0]), nn.Conv3d(widths[0], 2, 1)
        self.down = nn.ModuleList([block(narrow, wide, 2) for narrow, wide in pairs])
        self.up = nn.ModuleList([block(narrow + wide, narrow) for narrow, wide in reversed(pairs)])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [self.first(image)]
        for step in self.down:
            levels.append(step(levels[-1]))
        features = levels.pop()
        for step in self.up:
            features = step(torch.cat([levels.pop(), functional.interpolate(features, scale_factor=2)], dim=1))
        return self.last(features)


class RotatedPatches:
    """By hand: from lasting maps, a crop just large enough for the turn, and `grid_sample`."""

    def __init__(self, folder: Path, size: int, length: int) -> None:
        self.folder, self.size, self.length = folder, size, length
        self.maps: dict[int, list[np.ndarray]] = {}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if (number := index % COUNT) not in self.maps:
            self.maps[number] = [np.load(self.folder / f"{key}{number}.npy", "r") for key in ("image", "label")]
        a, b, c = np.radians(np.random.uniform(-DEGREES, DEGREES, 3))
        turn = torch.matrix_exp(torch.tensor([[0, a, b], [-a, 0, c], [-b, -c, 0]], dtype=torch.float32))
        reach = math.ceil(self.size * turn.abs().sum(1).max())
        corner = np.random.randint(np.subtract(self.maps[number][0].shape, reach) + 1)
        image, label = (torch.tensor(each[tuple(map(slice, corner, corner + reach))]) for each in self.maps[number])
        matrix = functional.pad(turn * self.size / reach, (0, 1))[None]
        grid = functional.affine_grid(matrix, [1, 1, *[self.size] * 3], align_corners=False)
        image = functional.grid_sample(image[None, None].float(), grid, align_corners=False)[0].div_(300)
        label = functional.grid_sample(label[None, None].float(), grid, "nearest", align_corners=False)[0]
        return {"image": image, "label": label.byte()}


def loaders(folder: Path, size: int, steps: int, device: torch.device) -> dict[str, Iterable[dict]]:
    rng, per_volume = np.random.default_rng(0), math.ceil(steps * BATCH / COUNT)
    for number in range(COUNT):
        anatomy = smooth(rng, (2 * size, 3 * size, 3 * size), size // 4)
        np.save(folder / f"image{number}.npy", noisy(rng, 300 * anatomy, 20, np.int16))
        np.save(folder / f"label{number}.npy", (anatomy > 0.6).astype(np.uint8))
    scans = vf.from_files({"image": "image{id}.npy", "label": "label{id}.npy"}, root=folder, label_maps=["label"])
    patches = scans.patches(size, per_volume).map(vf.RandomAffine(DEGREES), vf.Scale(1 / 300))
    by_hand, pins = RotatedPatches(folder, size, per_volume * COUNT), device.type == "cuda"
    return {
        "torch's DataLoader": torch.utils.data.DataLoader(
            by_hand, BATCH, shuffle=True, num_workers=CORES, pin_memory=pins, persistent_workers=True
        ),
        "voxfeed": vf.DataLoader(patches, BATCH, shuffle=True, memory="1GiB", device=device),
    }


def steps_a_second(batches: Iterable[dict], device: torch.device) -> float:
    """Of the second pass. The device is only waited for at its ends, as in a real loop."""
    model = UNet().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        started, steps = time.perf_counter(), 0
        for batch in batches:
            image, label = (batch[key].to(device, non_blocking=True) for key in ("image", "label"))
            with torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
                loss = functional.cross_entropy(model(image), label[:, 0].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
        loss.item()
    return steps / (time.perf_counter() - started)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", type=int, default=96, help="the side of a patch, a multiple of 4")
    parser.add_argument("--steps", type=int, default=200, help="in each of the two passes")
    options = parser.parse_args(arguments)
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. Install a build for CUDA, or give --device")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sides = loaders(Path(folder), options.size, options.steps, device)
        rates = {name: steps_a_second(loader, device) for name, loader in sides.items()}
        alone = steps_a_second([next(iter(sides["voxfeed"]))] * options.steps, device)
        sides["voxfeed"].close()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, {CORES} cores, {platform.platform()}, torch {torch.__version__}; {BATCH} x {options.size}^3\n")
    rows = [[side, f"{rate:.1f}", f"{1 - rate / alone:.0%}"] for side, rate in rates.items()]
    print(table([["Loader", "Steps/s", "Waits"], *rows, ["none: one batch, reused", f"{alone:.1f}", ""]], True))


if __name__ == "__main__":
    main()
