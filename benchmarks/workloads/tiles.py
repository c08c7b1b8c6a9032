"""Many small 2D patches of .npy volumes, where the work for each sample counts more than its bytes."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.limit import BareLoop
from benchmarks.peers import SpdlLoader, batch_tensor, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload
from benchmarks.workloads import volumes

SIDE = 64
PATCH = (1, SIDE, SIDE)
PER_VOLUME, BATCH, BUDGET = 1280, 64, 1024 * MIB
TILES = volumes.COUNT * PER_VOLUME
FACTOR = np.float32(1 / 1024)
PEERS = ("maps-threads", "maps-processes")


def image_files(folder: Path) -> list[Path]:
    return [paths["image"] for paths in volumes.files(folder, ".npy")]


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    tiles = (
        vf.Dataset([{"image": vf.open(path)} for path in image_files(folder)])
        .patches(PATCH, per_volume=PER_VOLUME)
        .map(vf.Scale(float(FACTOR)), vf.RandomFlip(axes="yx"))
    )
    return vf.DataLoader(tiles, batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


def draw(rng: np.random.Generator, count: int) -> list[list[int]]:
    """Each tile's volume, its corner, and its steps along Y and X, which are -1 for a flip."""
    places = rng.integers([volumes.COUNT, *np.subtract(volumes.SHAPE, PATCH) + 1], size=(count, 4))
    return np.hstack([places, rng.choice([1, -1], (count, 2))]).tolist()


class MappedTiles:
    """Lasting memory maps. Each item is a batch: drawn at once, filled in place and scaled in one call."""

    def __init__(self, folder: Path) -> None:
        self.maps = [np.asarray(np.load(path, mmap_mode="r")) for path in image_files(folder)]

    def __len__(self) -> int:
        return TILES // BATCH

    def __getitem__(self, index: int) -> Batch:
        batch = batch_tensor((BATCH, 1, *PATCH), torch.float32)
        planes, tiles = batch.numpy()[:, 0, 0], draw(np.random.default_rng(), BATCH)
        for plane, (number, z, y, x, down, across) in zip(planes, tiles, strict=True):
            plane[...] = self.maps[number][z, y : y + SIDE, x : x + SIDE][::down, ::across]
        planes *= FACTOR
        return {"image": batch}


def maps_threads(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(MappedTiles(folder), None)


def maps_processes(folder: Path) -> Iterable[Batch]:
    return torch_loader(MappedTiles(folder), None)


def tile_copier(maps: list[np.ndarray]) -> Callable[[np.ndarray, np.ndarray], None]:
    """A compiled `copy(tiles, planes)`, which fills a plane for each row of `draw`, without its flips."""
    import numba

    @numba.njit(nogil=True)
    def copy(maps: Any, tiles: np.ndarray, planes: np.ndarray) -> None:
        for slot in range(len(tiles)):
            number, z, y, x = tiles[slot, :4]
            source = maps[number][z]
            for row in range(SIDE):
                given, target = source[y + row, x : x + SIDE], planes[slot, row]
                for column in range(SIDE):
                    target[column] = np.float32(given[column]) * FACTOR

    return functools.partial(copy, numba.typed.List(maps))


def limit(folder: Path) -> Iterable[Batch]:
    copy, tiles = tile_copier(MappedTiles(folder).maps), np.array(draw(np.random.default_rng(0), TILES))
    return BareLoop(
        lambda first, image: copy(tiles[first : first + BATCH], image.reshape(BATCH, SIDE, SIDE)),
        TILES,
        whole_batches=True,
        image=np.zeros((BATCH, 1, *PATCH), np.float32),
    )


WORKLOAD = Workload(
    name="tiles",
    summary="10 int16 .npy of 72x580x640; 1,280 patches of 1x64x64 each, scaled, flipped; batch 64.",
    data=volumes.WORKLOAD.data,
    unit="tiles",
    batch={"image": ("float32", (BATCH, 1, *PATCH))},
    sides=[voxfeed, maps_threads, maps_processes, limit],
    targets=[faster(1, *PEERS), aim(faster(2, *PEERS))],
    budget=BUDGET,
)
