"""Draws gallery.png from a generated phantom. Run `python docs/gallery.py`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import voxfeed as vf

SIDE, CAPTION, GAP, COLUMNS = 144, 18, 6, 6
COLOURS = {1: (255, 190, 0), 2: (0, 200, 255)}
STEPS = [
    vf.Crop(y=(10, 100), x=(20, 120)),
    vf.Resize((72, 144)),
    vf.Resample(2.0),
    vf.Reorient("LPS"),
    vf.RandomFlip("x", p=1),
    vf.RandomRotate90(),
    vf.RandomAffine(degrees=(20, 20), scale=(0.8, 0.8)),
    vf.RandomElastic(2.5, 40),
    vf.Clip(0.35, 0.6),
    vf.Rescale((30, 90)),
    vf.RandomGamma((2, 2)),
    vf.RandomContrast((0.5, 0.5)),
    vf.RandomBrightness((1.5, 1.5)),
    vf.RandomNoise(0.1),
    vf.RandomBlur(2),
    vf.RandomBiasField(0.7),
    vf.MapLabels({1: 2, 2: 1}),
]


def phantom() -> dict[str, vf.Volume]:
    rows, columns = np.indices((SIDE, SIDE))
    y, x = rows / SIDE * 2 - 1, columns / SIDE * 2 - 1
    radius = np.hypot(y / 0.92, x / 0.8)
    label = (np.hypot(y + 0.35, x + 0.25) < 0.24) + 2 * ((abs(y - 0.35) < 0.14) & (abs(x - 0.2) < 0.28))
    lines = (rows % 12 == 0) | (columns % 12 == 0)
    image = np.select([radius > 1, radius > 0.92, label > 0], [0, 1, 0.7], 0.35 + 0.1 * y + 0.2 * lines)
    return {"image": vf.open(image, affine=np.eye(4)), "label": vf.open(label, affine=np.eye(4), label_map=True)}


def picture(sample: dict[str, vf.Volume]) -> Image.Image:
    pixels = np.repeat(np.clip(sample["image"].read()[0, ..., None], 0, 1) * 255, 3, axis=-1)
    for label, colour in COLOURS.items():
        inside = sample["label"].read()[0] == label
        pixels[inside] = 0.6 * pixels[inside] + 0.4 * np.array(colour)
    return Image.fromarray(pixels.astype(np.uint8))


def main() -> None:
    sample = phantom()
    panels = [("Input", sample), *[(type(step).__name__, step(sample, rng=2)) for step in STEPS]]
    width, height = SIDE + GAP, SIDE + CAPTION + GAP
    sheet = Image.new("RGB", (COLUMNS * width + GAP, -(-len(panels) // COLUMNS) * height + GAP), "white")
    for number, (name, result) in enumerate(panels):
        left, top = GAP + number % COLUMNS * width, GAP + number // COLUMNS * height
        ImageDraw.Draw(sheet).text((left, top), name, "black", font_size=13)
        sheet.paste(picture(result), (left, top + CAPTION))
    sheet.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
