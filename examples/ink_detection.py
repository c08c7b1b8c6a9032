"""Finds ink in X-ray scans of papyrus: 2.5D patches within a mask, a held-out region, and a submission file.

    python examples/ink_detection.py [FOLDER] [--out submission.csv]

FOLDER holds train/ID/ and test/ID/, each with surface_volume/*.tif and mask.png; train/ID/ also has inklabels.png.
"""

import common
import generated
import numpy as np
from torch import nn
from torch.nn import functional

import voxfeed as vf

SLICES, PATCH = (24, 40), (16, 64, 64)
HELD_OUT = 0.3  # the share of each fragment's rows, at its foot, that training never sees

options = common.arguments(__doc__, generated.scroll, epochs=3, out="submission.csv")


def fragments(part: str, **more: str) -> list[dict]:
    """Their Volumes are unread."""
    masks = {"mask": part + "/{id}/mask.png", **more}
    found = vf.from_files({"image": part + "/{id}/surface_volume/*", **masks}, root=options.folder, label_maps=[*masks])
    found = found.map(vf.Crop(z=SLICES), vf.Normalize(mean=25000, std=8000))
    return [found.lazy(index) for index in range(len(found))]


def ink_in(fragment: dict) -> np.ndarray:
    chances = vf.predict(model, fragment["image"], PATCH, activation="sigmoid", within=fragment["mask"], memory="1GB")
    return chances[0] > 0.5


def run_lengths(picture: np.ndarray) -> str:
    """Pairs of a start and a length. Pixels are numbered from 1, row by row."""
    edges = np.flatnonzero(np.diff(picture.ravel(), prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


# A Crop is a wall: not even a rotated patch can see the rows behind it.
seen, held_out = [], []
for fragment in fragments("train", ink="train/{id}/inklabels.png"):
    height = fragment["mask"].shape[1]
    border = round(height * (1 - HELD_OUT))
    seen.append(vf.Crop(y=(0, border))(fragment))
    held_out.append(vf.Crop(y=(border, height))(fragment))

patches = (
    vf.Dataset(seen)
    .patches(PATCH, per_volume=160, within="mask", foreground="ink", foreground_share=0.5)
    .map(vf.RandomAffine(degrees=30, axes="yx"), vf.RandomFlip(axes="yx"))
)
loader = vf.DataLoader(patches, batch_size=8, shuffle=True, memory="512MB", device=common.DEVICE)

# 2.5D: the slices become the channels of a 2D network. Its output has no Z, so vf.predict gives a 2D map.
model = nn.Sequential(nn.Flatten(1, 2), common.network(2, channels=PATCH[0], classes=1))
common.train(
    model,
    loader,
    lambda batch: functional.binary_cross_entropy_with_logits(model(batch["image"]), (batch["ink"] > 0).float()),
    options.epochs,
)

for fragment in held_out:
    print(f"fragment {fragment['id']}, held out: Dice {common.dice(ink_in(fragment), fragment['ink'][0] > 0):.3f}")

rows = [f"{fragment['id']},{run_lengths(ink_in(fragment))}\n" for fragment in fragments("test")]
options.out.write_text("Id,Predicted\n" + "".join(rows))
print(f"wrote {options.out}")
