"""Predicts a radiation dose from CT and PET. All three lie on different grids, and some patients have no PET.

    python examples/pet_ct.py [FOLDER] [--out doses]

FOLDER holds ID/CT.nii.gz, ID/dose.nii.gz in Gy and, for most, ID/SUV.nii.gz.
"""

import common
import generated
import numpy as np
from torch.nn import functional

import voxfeed as vf

PATCH, FULL_DOSE = (16, 24, 24), 70

options = common.arguments(__doc__, generated.pet_ct, epochs=4, out="doses")

patients = vf.from_files(
    {"ct": "{id}/CT.nii.gz", "pet": "{id}/SUV.nii.gz", "dose": "{id}/dose.nii.gz"},
    root=options.folder,
    targets=["dose"],  # interpolated like an image, but left alone by intensity steps
    optional=["pet"],
)
prepare = (
    vf.Window([(40, 400)], keys="ct"),
    vf.Scale(1 / 10, keys="pet"),
    vf.Resample(like="ct"),  # only the voxels that a patch needs
    vf.Concat(["ct", "pet"], into="image"),  # a missing PET is a channel of zeros
)
training, held_out = patients.split([0.7, 0.3], by="id")
patches = (
    training.map(*prepare)
    .patches(PATCH, per_volume=12, foreground="dose", foreground_share=0.7, jitter=0.5)
    .map(vf.RandomAffine(degrees=10, axes="yx"), vf.RandomFlip(), vf.RandomNoise(std=(0, 0.02)))
)
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="256MiB", device=common.DEVICE)
model = common.network(3, channels=2, classes=1)
common.train(
    model, loader, lambda batch: functional.mse_loss(model(batch["image"]), batch["dose"] / FULL_DOSE), options.epochs
)

for index in range(len(held_out)):
    patient = held_out.lazy(index)
    shares = vf.predict(model, held_out.map(*prepare).lazy(index)["image"], PATCH, like=patient["dose"])
    (dose := vf.Scale(FULL_DOSE)(shares)).save(path := options.out / f"{patient['id']}.nii.gz")
    error = np.abs(dose.read() - patient["dose"].read()).mean()
    print(f"wrote {path}, {'without' if patient['pet'] is None else 'with'} PET: mean error {error:.2f} Gy")
