"""Patches from a stack of raw TIFF slices, half of them centred on a 2D mask."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.limit import BareLoop
from benchmarks.peers import SpdlLoader, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload

SHAPE = (65, 2727, 6330)
PATCH = (16, 256, 256)
PATCHES, BATCH, BUDGET = 800, 8, 128 * MIB
PEERS = ("spdl", "spdl-in-place", "dataloader")


def write(folder: Path, rng: np.random.Generator) -> None:
    import tifffile
    from PIL import Image

    (folder / "surface_volume").mkdir()
    sheet = noisy(rng, 26000 + 9000 * smooth(rng, SHAPE[1:], 40), 2500, np.uint16)
    for z in range(SHAPE[0]):  # the files are raw, so shifted copies read just as distinct slices would
        tifffile.imwrite(folder / "surface_volume" / f"{z:02d}.tif", np.roll(sheet, (z, 3 * z), axis=(0, 1)))
    Image.fromarray(smooth(rng, SHAPE[1:], 150) > 0.8).save(folder / "inklabels.png")


def slice_files(folder: Path) -> list[Path]:
    return sorted((folder / "surface_volume").glob("*.tif"))


def patch_loader(slices: Path | list[Path], mask: Path, memory: int = BUDGET, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    train = (
        vf.Dataset([{"image": vf.open(slices), "ink": vf.open(mask, label_map=True)}])
        .patches(PATCH, per_volume=PATCHES, foreground="ink", foreground_share=0.5)
        .map(vf.Scale(1 / 65535), vf.RandomFlip(axes="yx"))
    )
    return vf.DataLoader(train, batch_size=BATCH, shuffle=True, memory=memory, **options)


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    return patch_loader(folder / "surface_volume", folder / "inklabels.png", **options)


class MappedPatches:
    """Lasting memory maps. Each item is a patch, or with `leading=(n,)` a batch of n that is filled in place."""

    def __init__(self, folder: Path, leading: tuple[int, ...] = ()) -> None:
        import tifffile
        from PIL import Image

        self.slices = [np.asarray(tifffile.memmap(path, mode="r")) for path in slice_files(folder)]
        self.ink = np.asarray(Image.open(folder / "inklabels.png")).astype(np.uint8)
        self.foreground = np.flatnonzero(self.ink).astype(np.int32)
        self.leading = leading

    def __len__(self) -> int:
        return PATCHES // int(np.prod(self.leading))

    def __getitem__(self, index: int) -> Batch:
        rng = np.random.default_rng()
        image = np.empty((*self.leading, 1, *PATCH), np.float32)
        ink = np.empty((*self.leading, 1, *PATCH[1:]), np.uint8)
        for slot in np.ndindex(*self.leading, 1):
            self._cut(rng, image[slot], ink[slot])
        return {"image": torch.from_numpy(image), "ink": torch.from_numpy(ink)}

    def corner(self, rng: np.random.Generator) -> tuple[int, int, int]:
        last = np.subtract(SHAPE, PATCH)
        z, y, x = rng.integers(last + 1)
        if rng.random() < 0.5:
            centre = divmod(self.foreground[rng.integers(len(self.foreground))], SHAPE[2])
            y, x = np.clip(np.subtract(centre, np.floor_divide(PATCH[1:], 2)), 0, last[1:])
        return z, y, x

    def _cut(self, rng: np.random.Generator, image: np.ndarray, ink: np.ndarray) -> None:
        z, y, x = self.corner(rng)
        window = np.s_[y : y + PATCH[1], x : x + PATCH[2]]
        flip = tuple(slice(None, None, step) for step in rng.choice([1, -1], 2))
        for plane, source in zip(image, self.slices[z:], strict=False):
            plane[...] = source[window][flip]
        image *= np.float32(1 / 65535)
        ink[...] = self.ink[window][flip]


def spdl(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(MappedPatches(folder), BATCH)


def spdl_in_place(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(MappedPatches(folder, leading=(BATCH,)), None)


def dataloader(folder: Path) -> Iterable[Batch]:
    return torch_loader(MappedPatches(folder), BATCH)


def window_copier(slices: list[np.ndarray], mask: np.ndarray) -> Callable[..., None]:
    """A compiled `copy(z, y, x, image, ink)`, which fills a (Z, Y, X) and a (Y, X) array from that corner."""
    import numba

    @numba.njit(nogil=True)
    def copy(planes: Any, mask: np.ndarray, z: int, y: int, x: int, image: np.ndarray, ink: np.ndarray) -> None:
        depth, height, width = image.shape
        for plane in range(depth):
            source = planes[z + plane]
            for row in range(height):
                given, target = source[y + row, x : x + width], image[plane, row]
                for column in range(width):
                    target[column] = np.float32(given[column]) * np.float32(1 / 65535)
        for row in range(height):
            labels, written = mask[y + row, x : x + width], ink[row]
            for column in range(width):
                written[column] = labels[column]

    return functools.partial(copy, numba.typed.List(slices), mask)


def limit(folder: Path) -> Iterable[Batch]:
    """A compiled loop casts and scales each window from lasting maps. It does not flip."""
    mapped, rng = MappedPatches(folder), np.random.default_rng(0)
    corners, copy = [mapped.corner(rng) for _ in range(PATCHES)], window_copier(mapped.slices, mapped.ink)
    return BareLoop(
        lambda index, image, ink: copy(*corners[index], image[0], ink[0]),
        PATCHES,
        image=np.zeros((BATCH, 1, *PATCH), np.float32),
        ink=np.zeros((BATCH, 1, *PATCH[1:]), np.uint8),
    )


WORKLOAD = Workload(
    name="scroll",
    summary="65 raw TIFFs of 2727x6330 uint16 and a PNG mask; 800 patches of 16x256x256, scaled, flipped; batch 8.",
    data=Data("scroll", write),
    unit="patches",
    batch={"image": ("float32", (BATCH, 1, *PATCH)), "ink": ("uint8", (BATCH, 1, *PATCH[1:]))},
    sides=[voxfeed, spdl, spdl_in_place, dataloader, limit],
    targets=[faster(0.7, *PEERS), aim(faster(1, *PEERS))],
    budget=BUDGET,
)
