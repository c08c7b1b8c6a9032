"""The sigma-clipped difference of consecutive Parquet frames, with their boxes."""

import csv
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.limit import BareLoop
from benchmarks.peers import torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload

GROUPS = list(itertools.product(["2024-03-01", "2024-03-02"], ["north", "south"]))
FRAMES, SIDE = 48, 1024
BATCH, BUDGET = 4, 128 * MIB
SIGMA, MAX_ITERS = 3, 5
CORNERS = ("x1", "y1", "x2", "y2")
PEERS = ("polars-numpy", "polars-numpy-sorted")


def write(folder: Path, rng: np.random.Generator) -> None:
    import polars

    for day, sensor in GROUPS:
        for kind in ("data", "labels"):
            (folder / kind / day / sensor).mkdir(parents=True)
        sky = 3000 + 400 * smooth(rng, (SIDE, SIDE), 128)
        for frame in range(FRAMES):
            scene, rows = sky.copy(), [",".join(CORNERS)]
            for x, y in rng.integers(SIDE - 12, size=(rng.integers(6), 2)):
                scene[y : y + 8, x : x + 12] += rng.uniform(500, 20000)
                rows.append(f"{x},{y},{x + 12},{y + 8}")
            table = polars.DataFrame(noisy(rng, scene, 30, np.uint16), orient="row")
            table.write_parquet(folder / "data" / day / sensor / f"{frame}.parquet")
            (folder / "labels" / day / sensor / f"{frame}_match.csv").write_text("\n".join(rows) + "\n")


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    patterns = {"image": "data/{day}/{sensor}/{frame}.parquet", "boxes": "labels/{day}/{sensor}/{frame}_match.csv"}
    changes = (
        vf.from_files(patterns, root=folder)
        .consecutive(2, by=["day", "sensor"], order="frame")
        .map(vf.Difference(), vf.SigmaClip())
    )
    return vf.DataLoader(changes, batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


def bounds_by_masking(values: np.ndarray) -> tuple[float, float]:
    """Sigma clipping as it is defined: a median, a deviation and a mask in each round."""
    for _ in range(MAX_ITERS):
        centre, reach = np.median(values), SIGMA * values.std()
        kept = values[(values >= centre - reach) & (values <= centre + reach)]
        if kept.size == values.size:
            break
        values = kept
    return centre - reach, centre + reach


def bounds_by_sorting(values: np.ndarray) -> tuple[float, float]:
    """The same bounds from one sort, after which the median is a look-up and the mask a slice."""
    values = np.sort(values)
    for _ in range(MAX_ITERS):
        centre, reach = (values[(values.size - 1) // 2] + values[values.size // 2]) / 2, SIGMA * values.std()
        kept = values[values.searchsorted(centre - reach) : values.searchsorted(centre + reach, "right")]
        if kept.size == values.size:
            break
        values = kept
    return centre - reach, centre + reach


class Changes:
    def __init__(self, folder: Path, bounds: Callable[[np.ndarray], tuple[float, float]]) -> None:
        self.folder, self.bounds = folder, bounds
        self.pairs = [(Path(*group), frame) for group in GROUPS for frame in range(FRAMES - 1)]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Batch:
        import polars  # first in the worker: its thread pool does not survive a fork

        group, first = self.pairs[index]
        frames, boxes = [], []
        for frame in (first, first + 1):
            frames.append(polars.read_parquet(self.folder / "data" / group / f"{frame}.parquet").to_numpy())
            with open(self.folder / "labels" / group / f"{frame}_match.csv", newline="") as table:
                boxes += [[float(row[corner]) for corner in CORNERS] for row in csv.DictReader(table)]
        change = np.subtract(frames[1], frames[0], dtype=np.float32)
        change.clip(*self.bounds(change.ravel("K")), out=change)
        return {"image": torch.from_numpy(change)[None], "boxes": torch.tensor(boxes).reshape(-1, 4)}


def _collate(samples: list[Batch]) -> Batch:
    images = torch.utils.data.default_collate([sample["image"] for sample in samples])
    return {"image": images, "boxes": [sample["boxes"] for sample in samples]}


def _polars_loader(dataset: Changes) -> Iterable[Batch]:
    os.environ["POLARS_MAX_THREADS"] = "1"
    return torch_loader(dataset, BATCH, _collate)


def polars_numpy(folder: Path) -> Iterable[Batch]:
    return _polars_loader(Changes(folder, bounds_by_masking))


def polars_numpy_sorted(folder: Path) -> Iterable[Batch]:
    return _polars_loader(Changes(folder, bounds_by_sorting))


def limit(folder: Path) -> Iterable[Batch]:
    """Each frame is decoded once an epoch and thrown away, so the batches stay blank."""
    import pyarrow.parquet

    def decode(index: int, image: np.ndarray) -> None:
        group, first = divmod(index, FRAMES - 1)
        for frame in (first + 1,) if first else (0, 1):
            data = Path(folder, "data", *GROUPS[group], f"{frame}.parquet").read_bytes()
            table = pyarrow.parquet.ParquetReader()  # under ParquetFile, which adds Python work for each column
            table.open(pyarrow.BufferReader(data), pre_buffer=False)
            for left in range(0, SIDE, 128):  # quicker than all columns at once
                table.read_all(range(left, left + 128), use_threads=False)

    return BareLoop(decode, len(GROUPS) * (FRAMES - 1), image=np.zeros((BATCH, 1, SIDE, SIDE), np.float32))


WORKLOAD = Workload(
    name="frames",
    summary="192 Parquet frames of 1024x1024 uint16 with CSV boxes; sigma-clipped difference of neighbours; batch 4.",
    data=Data("frames", write),
    unit="pairs",
    batch={"image": ("float32", (BATCH, 1, SIDE, SIDE))},
    sides=[voxfeed, polars_numpy, polars_numpy_sorted, limit],
    targets=[faster(2, *PEERS), aim(faster(4, *PEERS))],
    budget=BUDGET,
)
