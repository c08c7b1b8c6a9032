"""Finds ink in X-ray scans of papyrus: slices as channels, tiles inside a mask, a held-out region, and a submission.

    python examples/ink_detection.py [FOLDER] [--out submission.csv]

FOLDER holds train/ID/ and test/ID/, each with surface_volume/*.tif and mask.png; train/ID/ also has inklabels.png.
"""

import common
import generated
from torch.nn import functional

import voxfeed as vf

FIRST_SLICE, USUAL_FIRST_SLICE, SLICES = {"a": 30}, 24, 16  # the surface lies at another depth in each fragment
TILE = 64
SEEN = 0.7  # the share of each fragment's rows that training sees

options = common.arguments(__doc__, generated.scroll, epochs=3, out="submission.csv")


def surface(fragment: dict) -> dict:
    first = FIRST_SLICE.get(fragment["id"], USUAL_FIRST_SLICE)
    return vf.Crop(z=(first, first + SLICES))(fragment)


def rows(fragments: vf.Dataset, start: float, stop: float) -> vf.Dataset:
    """A Crop is a wall: not even a rotated tile can see the rows behind it."""

    def cropped(fragment: dict) -> dict:
        height = fragment["mask"].shape[1]
        return vf.Crop(y=(round(start * height), round(stop * height)))(fragment)

    return fragments.map(cropped, lazy=True)


def fragments_in(part: str, **more: str) -> vf.Dataset:
    masks = {"mask": part + "/{id}/mask.png", **more}
    found = vf.from_files({"image": part + "/{id}/surface_volume/*", **masks}, root=options.folder, label_maps=[*masks])
    return found.map(surface, lazy=True).map(vf.ZToChannels(), vf.Normalize(mean=25000, std=8000))


def ink_in(fragment: dict) -> vf.Volume:
    return vf.predict(model, fragment["image"], TILE, activation="sigmoid", reduce=0.5, within=fragment["mask"])


training = fragments_in("train", ink="train/{id}/inklabels.png")
tiles = (
    rows(training, 0, SEEN)
    .grid(TILE, overlap=0.75, within="mask", cover=0.5)
    .map(vf.RandomAffine(degrees=30), vf.RandomFlip())
)
loader = vf.DataLoader(tiles, batch_size=8, shuffle=True, memory="256MiB", device=common.DEVICE)
model = common.network(2, channels=SLICES, classes=1)
common.train(
    model,
    loader,
    lambda batch: functional.binary_cross_entropy_with_logits(model(batch["image"]), (batch["ink"] > 0).float()),
    options.epochs,
)

for fragment in map(rows(training, SEEN, 1).lazy, range(len(training))):
    print(f"fragment {fragment['id']}, held out: Dice {common.dice(ink_in(fragment)[0], fragment['ink'][0] > 0):.3f}")

test = fragments_in("test")
lines = [f"{each['id']},{vf.to_rle(ink_in(each), order='rows')}\n" for each in map(test.lazy, range(len(test)))]
options.out.write_text("Id,Predicted\n" + "".join(lines))
print(f"wrote {options.out}")
