"""Patches from a full, compressed Zarr store that is three times the budget."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.limit import BareLoop
from benchmarks.peers import SpdlLoader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload

SHAPE, CHUNK, PATCH = (768, 1024, 1024), 64, 96
PATCHES, BATCH, BUDGET = 400, 4, 256 * MIB
STORE = "scan.zarr"


def write(folder: Path, rng: np.random.Generator) -> None:
    import zarr.codecs

    store = zarr.create_array(
        folder / STORE,
        shape=SHAPE,
        chunks=(CHUNK,) * 3,
        dtype="uint8",
        compressors=zarr.codecs.BloscCodec(cname="zstd", clevel=3, shuffle="bitshuffle"),
    )
    for z in range(0, SHAPE[0], CHUNK):  # about 1.5 to 1, as micro-CT compresses
        store[z : z + CHUNK] = noisy(rng, 120 + 40 * smooth(rng, (CHUNK, *SHAPE[1:]), 32), 4, np.uint8)


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    patches = vf.Dataset([{"image": vf.open(folder / STORE)}]).patches((PATCH,) * 3, per_volume=PATCHES)
    return vf.DataLoader(patches, batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


def windows(rng: np.random.Generator, count: int) -> list[tuple[slice, ...]]:
    corners = rng.integers(np.subtract(SHAPE, PATCH) + 1, size=(count, 3)).tolist()
    return [tuple(slice(start, start + PATCH) for start in corner) for corner in corners]


def open_store(folder: Path, cache_bytes: int) -> Any:
    import tensorstore as ts

    return ts.open(
        {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": str(folder / STORE)},
            "context": {"cache_pool": {"total_bytes_limit": cache_bytes}},
            "recheck_cached_data": False,  # or each hit would ask the file system whether the chunk has changed
        },
        read=True,
    ).result()


class StoreBatches:
    """Each item is a batch, whose patches are all begun at once and decoded straight into it."""

    def __init__(self, folder: Path) -> None:
        self.store = open_store(folder, BUDGET)

    def __len__(self) -> int:
        return PATCHES // BATCH

    def __getitem__(self, index: int) -> Batch:
        import tensorstore as ts

        image = np.empty((BATCH, 1, PATCH, PATCH, PATCH), np.uint8)
        reads = [
            ts.array(slot[0], copy=False, write=True).write(self.store[window].translate_to[0])
            for slot, window in zip(image, windows(np.random.default_rng(), BATCH), strict=True)
        ]
        for read in reads:
            read.result()
        return {"image": torch.from_numpy(image)}


def tensorstore(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(StoreBatches(folder), None)


def chunks_under(window: tuple[slice, ...]) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(part.start // CHUNK, (part.stop - 1) // CHUNK + 1) for part in window)))


def fewest_misses(uses: Sequence[Hashable], room: int) -> list[bool]:
    """Which uses miss a cache of `room` entries that always drops the one needed last, which none can better."""
    upcoming: dict[Hashable, int] = {}
    next_use = [0] * len(uses)
    for position in reversed(range(len(uses))):
        next_use[position] = upcoming.get(uses[position], len(uses))
        upcoming[uses[position]] = position
    held: set[Hashable] = set()
    latest_first: list[tuple[int, int]] = []  # a use that has passed sorts behind every one that is to come
    misses = []
    for position, key in enumerate(uses):
        misses.append(key not in held)
        held.add(key)
        heapq.heappush(latest_first, (-next_use[position], position))
        if len(held) > room:
            held.remove(uses[heapq.heappop(latest_first)[1]])
    return misses


def limit(folder: Path) -> Iterable[Batch]:
    """Reads and decodes the chunks that a perfect cache of the budget's size misses. Patches come from memory."""
    import imagecodecs

    drawn = windows(np.random.default_rng(0), 3 * PATCHES)  # the middle epoch has a warm cache and a future
    uses = [(index - PATCHES, chunk) for index, window in enumerate(drawn) for chunk in chunks_under(window)]
    missed: list[list[Path]] = [[] for _ in range(PATCHES)]
    for index, chunk in itertools.compress(uses, fewest_misses([chunk for _, chunk in uses], BUDGET // CHUNK**3)):
        if 0 <= index < PATCHES:
            missed[index].append(folder.joinpath(STORE, "c", *map(str, chunk)))
    whole = open_store(folder, 0).read().result()

    def fill(index: int, image: np.ndarray) -> None:
        for path in missed[index]:
            imagecodecs.blosc_decode(path.read_bytes(), numthreads=1, out=image.reshape(-1)[: CHUNK**3].data)
        image[0] = whole[drawn[PATCHES + index]]

    return BareLoop(fill, PATCHES, image=np.zeros((BATCH, 1, PATCH, PATCH, PATCH), np.uint8))


WORKLOAD = Workload(
    name="chunks",
    summary="A full 768x1024x1024 uint8 Zarr store in 64³ Blosc zstd chunks; 400 patches of 96³; batch 4.",
    data=Data("chunks", write),
    unit="patches",
    batch={"image": ("uint8", (BATCH, 1, PATCH, PATCH, PATCH))},
    sides=[voxfeed, tensorstore, limit],
    targets=[faster(1.8, "tensorstore"), aim(faster(3, "tensorstore"))],
    budget=BUDGET,
)
