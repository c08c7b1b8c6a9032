"""Tiles of a pyramid slide, each with the mask of its GeoJSON outlines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.peers import batch_tensor, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import faster
from benchmarks.workload import Batch, Workload

SIDE, STORED_TILE, TILE = 32_768, 256, 256
TILES, BATCH, BUDGET = 1024, 32, 256 * MIB
REGIONS, GLANDS = 20, 10_000
SLIDE, OUTLINES = "slide.svs", "slide.geojson"
LABELS = {"Tumor": 1, "Gland": 2}
PEERS = ("openslide", "tiffslide")


def blob(rng: np.random.Generator, side: int, radius: float, points: int) -> np.ndarray:
    """A closed outline somewhere in a square image."""
    angles = np.linspace(0, 2 * np.pi, points)
    radii = radius * (1 + 0.25 * np.sin(3 * angles + rng.uniform(0, 7)) + 0.1 * np.sin(8 * angles))
    return (rng.uniform(0, side, 2) + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])).round(2)


def write(folder: Path, rng: np.random.Generator) -> None:
    """An Aperio file. Its tiles are drawn from 256 pictures, each about 12 to 1, as scanners compress."""
    import imagecodecs
    import tifffile

    def stained() -> bytes:
        shape = (STORED_TILE, STORED_TILE)
        density = smooth(rng, shape, 24) + 0.6 * smooth(rng, shape, 5)
        pixels = noisy(rng, np.array([200, 150, 190]) - density[..., None] * [30, 40, 20], 5, np.uint8)
        return imagecodecs.jpeg8_encode(pixels, level=75, subsampling="420")

    pictures = [stained() for _ in range(256)]

    def tiles(side: int) -> Iterator[bytes]:
        return (pictures[number] for number in rng.integers(len(pictures), size=(side // STORED_TILE) ** 2))

    with tifffile.TiffWriter(folder / SLIDE) as tiff:
        for side in (SIDE, SIDE // 4, SIDE // 16):
            tiff.write(
                tiles(side),
                shape=(side, side, 3),
                dtype="uint8",
                tile=(STORED_TILE, STORED_TILE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=f"Aperio Image Library v12.0.0\n{side}x{side} JPEG/RGB Q=75|AppMag = 20|MPP = 0.5",
                metadata=None,
            )
            if side == SIDE:
                tiff.write(np.zeros((512, 512, 3), np.uint8), description="Aperio Image Library", metadata=None)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [blob(rng, SIDE, radius, points).tolist()]},
            "properties": {"classification": {"name": name}},
        }
        for name, count, radius, points in (("Tumor", REGIONS, 2500, 2000), ("Gland", GLANDS, 60, 40))
        for _ in range(count)
    ]
    (folder / OUTLINES).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    image = vf.open(folder / SLIDE)
    slides = vf.Dataset([{"image": image, "label": vf.rasterize(folder / OUTLINES, image, LABELS)}])
    tiles = slides.patches((TILE, TILE), per_volume=TILES)
    return vf.DataLoader(tiles, batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


class SlideBatches:
    """Each item is a batch, filled in place. OpenCV paints only the outlines whose bounds meet the tile."""

    def __init__(self, folder: Path, library: str) -> None:
        self.path, self.library, self.slide = folder / SLIDE, library, None
        features = json.loads((folder / OUTLINES).read_text())["features"]
        self.values = [LABELS[feature["properties"]["classification"]["name"]] for feature in features]
        self.rings = [np.array(feature["geometry"]["coordinates"][0]).astype(np.int32) for feature in features]
        self.bounds = np.array([[*ring.min(axis=0), *ring.max(axis=0)] for ring in self.rings]).T.copy()

    def __len__(self) -> int:
        return TILES // BATCH

    def pixels(self, x: int, y: int) -> np.ndarray:
        """The slide is opened in the worker, and stays open."""
        if self.library == "openslide":
            from openslide import OpenSlide

            self.slide = self.slide or OpenSlide(self.path)
            return np.asarray(self.slide.read_region((x, y), 0, (TILE, TILE)))[..., :3]
        from tiffslide import TiffSlide

        self.slide = self.slide or TiffSlide(self.path)
        return self.slide.read_region((x, y), 0, (TILE, TILE), as_array=True)

    def fill(self, x: int, y: int, image: np.ndarray, mask: np.ndarray) -> None:
        import cv2

        image[...], mask[...] = self.pixels(x, y).transpose(2, 0, 1), 0
        left, top, right, bottom = self.bounds
        for number in np.flatnonzero((left < x + TILE) & (top < y + TILE) & (right >= x) & (bottom >= y)):
            cv2.fillPoly(mask[0], [self.rings[number]], self.values[number], offset=(-x, -y))

    def __getitem__(self, index: int) -> Batch:
        image, label = (batch_tensor((BATCH, channels, TILE, TILE), torch.uint8) for channels in (3, 1))
        corners = np.random.default_rng().integers(SIDE - TILE + 1, size=(BATCH, 2)).tolist()
        for corner, pixels, mask in zip(corners, image.numpy(), label.numpy(), strict=True):
            self.fill(*corner, pixels, mask)
        return {"image": image, "label": label}


def openslide(folder: Path) -> Iterable[Batch]:
    return torch_loader(SlideBatches(folder, "openslide"), None)


def tiffslide(folder: Path) -> Iterable[Batch]:
    return torch_loader(SlideBatches(folder, "tiffslide"), None)


WORKLOAD = Workload(
    name="slide",
    summary="A 32,768² slide in 256² JPEG tiles, with 10,020 outlines; 1,024 tiles of 256² and their masks; batch 32.",
    data=Data("slide", write),
    unit="tiles",
    batch={"image": ("uint8", (BATCH, 3, TILE, TILE)), "label": ("uint8", (BATCH, 1, TILE, TILE))},
    sides=[voxfeed, openslide, tiffslide],
    targets=[faster(2, *PEERS)],
    budget=BUDGET,
)
