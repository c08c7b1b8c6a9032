"""Finds the slices of head CT that show a haemorrhage, from three windows, their neighbours and two tags.

    python examples/head_ct.py [FOLDER]

FOLDER holds a DICOM series in each PATIENT/STUDY/, and labels.csv with the columns SOPInstanceUID and bleed (0 or 1).
It needs albumentations.
"""

import csv

import albumentations as A
import common
import generated
import numpy as np
import torch
from torch import nn

import voxfeed as vf

WINDOWS = [(40, 80), (80, 200), (600, 2800)]  # brain, subdural and bone

options = common.arguments(__doc__, generated.heads, epochs=8)
with (options.folder / "labels.csv").open() as table:
    bleeds = {row["SOPInstanceUID"]: float(row["bleed"]) for row in csv.DictReader(table)}


def describe(sample):
    meta = sample["ct"].meta  # no voxel is read for this
    age = int(meta["PatientAge"][:3]) if meta["PatientAge"] else 50
    sample["features"] = np.float32([age / 100, meta["PatientSex"] == "F"])
    sample["bleed"] = bleeds[meta["SOPInstanceUID"][sample["slice"]]]
    return sample


def prepared(studies):
    return (
        studies.slices("z", context=1)
        .map(describe, lazy=True)
        .map(vf.Channels([1]), vf.Window(WINDOWS), keys=["ct"])  # the middle slice
        .map(vf.Concat(["ct", "shown"], into="image"), vf.Resize(48, fit=True, antialias=True))
    )


# Each series is opened twice: in Hounsfield units, and as a viewer shows it.
studies = vf.from_files(
    dict.fromkeys(["ct", "shown"], "{patient}/{study}/*.dcm"),
    root=options.folder,
    display={"shown": True},
    tags={"ct": ["SOPInstanceUID", "PatientAge", "PatientSex"]},
)
training, held_out = studies.folds(4, by="patient")[0]
augment = A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-10, 10)), A.RandomBrightnessContrast(0.05, 0.05)])

body = nn.Sequential(common.network(2, channels=6, classes=4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
model = nn.ModuleList([body, nn.Linear(4 + 2, 1)]).to(common.DEVICE)


def logits_of(batch):
    return model[1](torch.cat([body(batch["image"]), batch["features"]], dim=1))[:, 0]


def loss_of(batch):
    return nn.functional.binary_cross_entropy_with_logits(logits_of(batch), batch["bleed"].float())


loader = vf.DataLoader(prepared(training).map(augment), batch_size=6, shuffle=True, device=common.DEVICE)
common.train(model, loader, loss_of, options.epochs)

model.eval()
with torch.no_grad(), vf.DataLoader(prepared(held_out), batch_size=32, device=common.DEVICE) as batches:
    right = torch.cat([(logits_of(batch) > 0) == batch["bleed"] for batch in batches])
print(f"held out: accuracy {right.float().mean():.3f} on {len(right)} slices")
