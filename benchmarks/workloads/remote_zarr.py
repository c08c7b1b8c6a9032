"""Patches from a Zarr store on a distant server. The store is several times the budget, so most chunks are fetched."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.server import SlowServer
from benchmarks.targets import Target, faster
from benchmarks.workload import Batch, Workload

SHAPE, CHUNK, PATCH = (512, 1024, 2048), 64, 64
PATCHES, BATCH, BUDGET = 240, 4, 256_000_000
LATENCY = 0.03
# Patches that overlap and do not line up with the chunks. The budget holds the chunks of one layer of them.
GRID_PATCH, GRID_OVERLAP, GRID_BUDGET = 96, 16, 512_000_000


def write(folder: Path, rng: np.random.Generator) -> None:
    import zarr.codecs

    store = zarr.create_array(
        folder / "scroll.zarr",
        shape=SHAPE,
        chunks=(CHUNK,) * 3,
        dtype="uint8",
        compressors=zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle"),
    )
    slab = noisy(rng, 120 + 40 * smooth(rng, (CHUNK, SHAPE[1], SHAPE[2] // 4), 16), 4, np.uint8)
    for z in range(0, SHAPE[0], CHUNK):
        store[z : z + CHUNK] = np.tile(np.roll(slab, z, axis=1), 4)


class Served:
    """A loader, and the server that lasts as long."""

    def __init__(self, loader: Any, server: SlowServer) -> None:
        self.loader, self.server = loader, server

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.loader)

    def close(self) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()
        self.server.close()


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    server = SlowServer(folder, LATENCY)
    patches = vf.Dataset([{"image": vf.open(f"{server.url}/scroll.zarr")}]).patches((PATCH,) * 3, per_volume=PATCHES)
    return Served(vf.DataLoader(patches, batch_size=BATCH, shuffle=True, memory=BUDGET), server)


class Patches(torch.utils.data.Dataset):
    def __init__(self, url: str) -> None:
        self.url, self.store = url, None

    def __len__(self) -> int:
        return PATCHES

    def __getitem__(self, index: int) -> Batch:
        import zarr

        if self.store is None:  # once in each worker
            self.store = zarr.open_array(self.url, mode="r")
        corner = np.random.default_rng().integers(np.array(SHAPE) - PATCH + 1).tolist()
        return {"image": self.store[tuple(slice(start, start + PATCH) for start in corner)][None]}


def zarr_python(folder: Path) -> Iterable[Batch]:
    server = SlowServer(folder, LATENCY)
    torch.set_num_threads(1)
    patches = Patches(f"{server.url}/scroll.zarr")
    return Served(torch.utils.data.DataLoader(patches, BATCH, num_workers=2, persistent_workers=True), server)


@functools.cache
def fetched_by_a_grid_pass() -> float:
    """The bytes that the server sends, over those stored. It is a count, so it needs no process of its own."""
    import voxfeed as vf

    folder = WORKLOAD.data.folder()
    with contextlib.closing(SlowServer(folder, LATENCY)) as server:
        volume = vf.open(f"{server.url}/scroll.zarr")
        grid = vf.Dataset([{"image": volume}]).grid((GRID_PATCH,) * 3, overlap=GRID_OVERLAP)
        with vf.DataLoader(grid, batch_size=BATCH, memory=GRID_BUDGET) as loader:
            for _ in loader:
                pass
        return server.bytes_sent / sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


WORKLOAD = Workload(
    name="remote-zarr",
    summary="A 1 GiB uint8 Zarr store in 64³ chunks, over HTTP with 30 ms of latency; 240 patches of 64³; batch 4.",
    data=Data("remote-zarr", write),
    unit="patches",
    batch={"image": ("uint8", (BATCH, 1, PATCH, PATCH, PATCH))},
    sides=[voxfeed, zarr_python],
    targets=[
        faster(3, "zarr-python"),
        Target(
            "voxfeed: bytes of a grid pass over bytes stored",
            ("voxfeed",),
            lambda _: fetched_by_a_grid_pass(),
            at_most=1.2,
        ),
    ],
    budget=BUDGET,
)
