"""Patches from a Zarr store that is far larger than memory and mostly empty."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.peers import SpdlLoader
from benchmarks.workload import Batch, Workload

SIDE, CHUNK, BLOBS = 4096, 64, 128
PATCH = 128
PATCHES, BATCH, BUDGET = 400, 4, 256_000_000


def write(folder: Path, rng: np.random.Generator) -> None:
    import zarr.codecs

    store = zarr.create_array(
        folder / "sparse.zarr",
        shape=(SIDE,) * 3,
        chunks=(CHUNK,) * 3,
        dtype="uint8",
        compressors=zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle"),
    )
    blob = noisy(rng, 120 + 40 * smooth(rng, (2 * CHUNK,) * 3, 16), 4, np.uint8)
    for corner in rng.integers(SIDE // CHUNK - 1, size=(BLOBS, 3)) * CHUNK:
        store[tuple(slice(start, start + 2 * CHUNK) for start in corner.tolist())] = blob


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    patches = vf.Dataset([{"image": vf.open(folder / "sparse.zarr")}]).patches((PATCH,) * 3, per_volume=PATCHES)
    return vf.DataLoader(patches, batch_size=BATCH, shuffle=True, memory=BUDGET)


class StoreBatches:
    def __init__(self, path: Path) -> None:
        import tensorstore as ts

        self.store = ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()

    def __len__(self) -> int:
        return PATCHES // BATCH

    def __getitem__(self, index: int) -> Batch:
        import tensorstore as ts

        image = np.empty((BATCH, 1, PATCH, PATCH, PATCH), np.uint8)
        corners = np.random.default_rng().integers(SIDE - PATCH + 1, size=(BATCH, 3)).tolist()
        for slot, corner in zip(image, corners, strict=True):
            window = self.store[tuple(slice(start, start + PATCH) for start in corner)]
            ts.array(slot[0], copy=False, write=True).write(window.translate_to[0]).result()
        return {"image": torch.from_numpy(image)}


def tensorstore(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(StoreBatches(folder / "sparse.zarr"), None)


WORKLOAD = Workload(
    name="sparse-zarr",
    summary="A 4096³ uint8 Zarr store with 0.4% of its 64³ chunks written; 400 patches of 128³; batch 4.",
    data=Data("sparse-zarr", write),
    unit="patches",
    batch={"image": ("uint8", (BATCH, 1, PATCH, PATCH, PATCH))},
    sides=[voxfeed, tensorstore],
    budget=BUDGET,
)
