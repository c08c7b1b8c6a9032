"""Segments BraTS's three overlapping tumour regions, and writes NIfTI label maps in each scan's own geometry.

    python examples/brats.py [FOLDER] [--out predictions]

FOLDER holds CASE/CASE_flair.nii.gz, _t1, _t1ce, _t2 and _seg, with the labels 1, 2 and the rare 4.
"""

import common
import generated
import numpy as np
from torch.nn import functional

import voxfeed as vf

PATCH, SEQUENCES = (16, 24, 24), ["flair", "t1", "t1ce", "t2"]
REGIONS = {"core": (1, 4), "whole": (1, 2, 4), "enhancing": (4,)}

options = common.arguments(__doc__, generated.brains, epochs=5, out="predictions")

patterns = {name: f"{{case}}/{{case}}_{name}.nii.gz" for name in [*SEQUENCES, "seg"]}
scans = vf.from_files(patterns, root=options.folder, label_maps=["seg"])
cases = scans.map(
    vf.Concat(SEQUENCES, into="image"),
    vf.Normalize(keep_zeros=True),  # the skull is stripped, so zeros are no tissue
    vf.Reorient("RAS"),
)
training, held_out = cases.split([0.8, 0.2], by="case")

patches = (
    # Two patches in three are centred on the tumour, most of them on its rarest class.
    training.patches(PATCH, per_volume=16, foreground="seg", foreground_share=0.67, classes={1: 1, 2: 1, 4: 4})
    .map(vf.RandomAffine(degrees=15, scale=0.1), vf.RandomFlip(), vf.Regions(list(REGIONS.values())))
    .map(vf.RandomBrightness(0.1, per_channel=True), vf.RandomShift(0.1, per_channel=True))
)
model = common.network(3, channels=len(SEQUENCES), classes=len(REGIONS))


def loss_of(batch):
    logits, truth = model(batch["image"]), batch["seg"].float()
    guess, axes = logits.sigmoid(), (0, 2, 3, 4)
    overlap = (2 * (truth * guess).sum(axes) + 1) / ((truth + guess).sum(axes) + 1)
    return functional.binary_cross_entropy_with_logits(logits, truth) + 1 - overlap.mean()


loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="1GB", device=common.DEVICE)
common.train(model, loader, loss_of, options.epochs)

for index, record in enumerate(held_out.records()):
    original = vf.open(record["seg"], label_map=True)
    regions = vf.predict(model, held_out.lazy(index)["image"], PATCH, reduce=0.0, like=original)
    # The first channel that is set wins, so the innermost region goes first.
    labels = vf.MapLabels({1: 4, 2: 1, 3: 2})(vf.Argmax(background=True)(vf.Channels([2, 0, 1])(regions)))
    labels.save(path := options.out / f"{record['case']}.nii.gz")
    guess, truth = labels.read(), original.read()
    scores = [f"{name} Dice {common.dice(np.isin(guess, n), np.isin(truth, n)):.3f}" for name, n in REGIONS.items()]
    print(f"wrote {path}: {', '.join(scores)}")
