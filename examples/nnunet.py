"""nnU-Net's preprocessing and augmentation for MR in thick slices, straight from the raw files.

    python examples/nnunet.py [FOLDER]

FOLDER holds imagesTr/CASE_0000.nii.gz and labelsTr/CASE.nii.gz, as a dataset in nnUNet_raw does.
"""

import common
import generated
import numpy as np

import voxfeed as vf

PATCH, SPACING = (8, 40, 40), (4, 1.4, 1.4)

options = common.arguments(__doc__, generated.nnunet_raw, epochs=5)


def resample(case: dict) -> dict:
    """nnU-Net keeps the extent, and so rounds the spacing. It does not blend slices that are thick."""
    image = case["image"]
    size = np.round(np.multiply(image.shape[1:], image.spacing) / SPACING).astype(int)
    is_thick = image.spacing[0] > 3 * min(image.spacing)
    return vf.Resize(size, order=(0, 3, 3) if is_thick else 3, label_order=(0, 1, 1) if is_thick else 1)(case)


cases = vf.from_files(
    {"image": "imagesTr/{case}_0000.nii.gz", "label": "labelsTr/{case}.nii.gz"},
    root=options.folder,
    label_maps=["label"],
)
prepared = cases.map(vf.CropForeground("image"), vf.Normalize()).map(resample, lazy=True)
training, held_out = prepared.folds(5)[0]

# With .cache() before .patches, each case is resampled once and kept on disk.
patches = training.patches(PATCH, per_volume=16, foreground="label", foreground_share=0.33, jitter=0.5).map(
    vf.RandomAffine(degrees={"z": 180}, p=0.2),
    vf.RandomAffine(scale=(0.7, 1.4), axes="yx", p=0.2),  # in the same interpolation as the turn
    vf.RandomNoise((0, 0.1), p=0.1),
    vf.RandomBlur((0.5, 1), p=0.1, per_channel=True),
    vf.RandomBrightness(0.25, p=0.15, per_channel=True),
    vf.RandomContrast(0.25, p=0.15, per_channel=True),
    vf.RandomLowResolution((0.5, 1), axes="yx", p=0.125, per_channel=True),
    vf.RandomGamma((0.7, 1.5), invert=True, keep_stats=True, p=0.1, per_channel=True),
    vf.RandomGamma((0.7, 1.5), keep_stats=True, p=0.3, per_channel=True),
    vf.RandomFlip(),
)
model = common.network(3, channels=1, classes=2)
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="1GB", device=common.DEVICE)
common.train(
    model, loader, lambda batch: common.segmentation_loss(model(batch["image"]), batch["label"]), options.epochs
)

for index in range(len(held_out)):
    case = held_out.lazy(index)
    organ = vf.predict(model, case["image"], PATCH, overlap=0.5, flips="zyx", reduce="argmax")
    print(f"{case['case']}, held out: Dice {common.dice(organ[0] > 0, case['label'][0] > 0):.3f}")
