"""Two ways to learn from scans without labels: two views of one patch, and super-resolution pairs at two scales.

    python examples/self_supervised.py [FOLDER]

FOLDER holds sarcoma_ID/MR_T1_image.nii.gz.
"""

import common
import generated
import torch
from torch import nn
from torch.nn import functional

import voxfeed as vf

options = common.arguments(__doc__, generated.sarcomas, epochs=3)
scans = vf.from_files({"image": "sarcoma_{id}/MR_T1_image.nii.gz"}, root=options.folder).map(vf.Normalize())


def augmentation(key: str) -> tuple:
    """A step draws once for all of its fields, so each view gets steps of its own."""
    return vf.RandomAffine(degrees=20, scale=0.1, axes="yx", keys=key), vf.RandomFlip(keys=key), vf.RandomBlur(keys=key)


def contrastive_loss(batch: dict) -> torch.Tensor:
    """Each view has to find the other view of its patch."""
    ours, theirs = (functional.normalize(encoder(batch[key])) for key in ("image", "other"))
    return functional.cross_entropy(ours @ theirs.T / 0.2, torch.arange(len(ours), device=ours.device))


views = scans.patches((8, 24, 24), per_volume=32).map(
    vf.Copy("image", into="other"), *augmentation("image"), *augmentation("other")
)
encoder = nn.Sequential(common.network(3, channels=1, classes=16), nn.AdaptiveAvgPool3d(1), nn.Flatten())
with vf.DataLoader(views, batch_size=8, shuffle=True, device=common.DEVICE) as loader:
    common.train(encoder, loader, contrastive_loss, options.epochs)

pairs = (
    scans.map(vf.Resample((None, 1, 1)), vf.Copy("image", into="high", target=True))  # the noise below spares a target
    .map(vf.Resample((None, 2, 2), antialias=True, keys="image"))
    .patches((4, 16, 16), per_volume=32, on="image")  # "high" is cut on its own grid, as (4, 32, 32)
    .map(vf.RandomRotate90(), vf.RandomFlip(), vf.RandomNoise(std=(0, 0.05)))
)
upscaler = nn.Sequential(nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"), common.network(3, 1, 1))
with vf.DataLoader(pairs, batch_size=8, shuffle=True, device=common.DEVICE) as loader:
    common.train(upscaler, loader, lambda b: functional.l1_loss(upscaler(b["image"]), b["high"]), options.epochs)
