"""Tiles of pyramid slides inside their tissue, at 1 µm a pixel, with masks that are painted tile by tile.

    python examples/slides.py [FOLDER]

FOLDER holds ID.svs, and ID.geojson with outlines of the class Tumor, as QuPath exports them.
"""

from pathlib import Path

import common
import generated

import voxfeed as vf

MICROMETRES = 1.0

options = common.arguments(__doc__, generated.slides, epochs=2)


def sample_of(path: Path) -> dict:
    """Only the smallest level is read here."""
    full = vf.open(path)
    levels = [vf.open(path, level=level) for level in range(full.meta["levels"])]
    nearest = [level for level in levels if level is levels[0] or level.spacing[-1] <= MICROMETRES][-1]
    image = vf.Resample(MICROMETRES, antialias=True)(nearest)
    label = vf.rasterize(path.with_suffix(".geojson"), image, {"Tumor": 1}, scale=full.spacing[-1] / MICROMETRES)
    tissue = vf.open(levels[-1].read().min(axis=0) < 220, label_map=True, spacing=levels[-1].spacing)
    return {"image": image, "label": label, "tissue": tissue, "id": path.stem}


slides = vf.Dataset([sample_of(path) for path in sorted(options.folder.glob("*.svs"))])
tiles = slides.grid(128, on="image", within="tissue", cover=0.5).map(vf.Scale(1 / 255), vf.RandomFlip())
loader = vf.DataLoader(tiles, batch_size=8, shuffle=True, memory="256MiB", device=common.DEVICE)
first = tiles.lazy(0)["image"]
print(f"{len(tiles)} tiles of {first.shape} at {first.spacing} {first.meta['unit']}")

model = common.network(2, channels=3, classes=2)
common.train(model, loader, lambda b: common.segmentation_loss(model(b["image"]), b["label"]), options.epochs)
