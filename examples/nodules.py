"""Patches of lung CT with 3D boxes, from LUNA16 as it is shipped. A small network learns where a patch's nodule is.

    python examples/nodules.py [FOLDER]

FOLDER holds subsetN/SERIESUID.mhd, and annotations.csv with each nodule's centre and diameter in LPS millimetres.
"""

import common
import generated
import torch
from torch.nn import functional

import voxfeed as vf

options = common.arguments(__doc__, generated.lungs, epochs=4)

scans = vf.from_files({"image": "subset{subset}/{seriesuid}.mhd"}, root=options.folder)
scans = scans.join(options.folder / "annotations.csv", on="seriesuid", boxes="boxes", world="LPS")
scans = scans.filter(lambda record: len(record["boxes"])).map(vf.Resample(1.0), vf.Window([(-300, 1400)]))
patches = scans.patches(32, per_volume=4, foreground="boxes", jitter=0.5, min_visibility=0.5)
loader = vf.DataLoader(patches.map(vf.RandomFlip()), batch_size=4, shuffle=True, device=common.DEVICE)

batch = next(iter(loader))  # a 3D detector takes these as [{"boxes": boxes} for boxes in batch["boxes"]]
print(f"{tuple(batch['image'].shape)} with boxes of {tuple(batch['boxes'][0].shape)}: x1, y1, z1, x2, y2, z2")

model = common.network(3, channels=1, classes=1)


def loss_of(batch: dict) -> torch.Tensor:
    """Which voxel is the centre of the first box?"""
    x, y, z = torch.stack([boxes[0].view(2, 3).mean(0).long() for boxes in batch["boxes"]]).T
    return functional.cross_entropy(model(batch["image"]).flatten(1), (z * 32 + y) * 32 + x)


common.train(model, loader, loss_of, options.epochs)
