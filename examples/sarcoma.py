"""Learns to segment a soft-tissue sarcoma from one MR scan, and gives the Dice score on the others.

    python examples/sarcoma.py [FOLDER]

FOLDER holds sarcoma_ID/MR_T1_image.nii.gz and sarcoma_ID/MR_T1_mask.nii.gz. One scan is far too little for a good
model; the point is the path from files to a score.

Real scans in this layout: https://github.com/theibsi/data_sets, ibsi_validation/nifti/STS_002 and STS_003, CC-BY-3.0.
They are the Image Biomarker Standardisation Initiative validation set, prepared by Alex Zwanenburg from the
Soft-tissue-Sarcoma collection: Vallières, Freeman, Skamene, El Naqa (2015), The Cancer Imaging Archive,
doi:10.7937/K9/TCIA.2015.7GO2GSKS; Phys. Med. Biol., doi:10.1088/0031-9155/60/14/5471; Clark et al. (2013),
doi:10.1007/s10278-013-9622-7.
"""

import common
import generated

import voxfeed as vf

PATCH = (16, 32, 32)

options = common.arguments(__doc__, generated.sarcomas, epochs=10)

scans = vf.from_files(
    {"image": "sarcoma_{id}/MR_T1_image.nii.gz", "label": "sarcoma_{id}/MR_T1_mask.nii.gz"},
    root=options.folder,
    label_maps=["label"],
)
coarse = scans.map(vf.Normalize(), vf.Resample((3.3, 3, 3)))
first = scans.lazy(0)["id"]
patches = (
    coarse.filter(lambda record: record["id"] == first)
    .patches(PATCH, per_volume=64, foreground="label", foreground_share=0.5)
    .map(vf.RandomAffine(degrees=15, scale=0.2, axes="yx"), vf.RandomFlip())
)
model = common.network(3, channels=1, classes=2)
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="256MiB", device=common.DEVICE)
common.train(
    model, loader, lambda batch: common.segmentation_loss(model(batch["image"]), batch["label"]), options.epochs
)

for index in range(len(scans)):
    scan = scans.lazy(index)
    chances = vf.predict(model, coarse.lazy(index)["image"], PATCH, activation="softmax")
    tumour = vf.Resample(like=scan["label"])(chances)[1] > 0.5
    role = "trained on" if scan["id"] == first else "held out"
    print(f"scan {scan['id']}, {role}: Dice {common.dice(tumour, scan['label'][0] > 0):.3f}")
