"""Segments brain tumours from several MR sequences, and writes NIfTI label maps in each scan's own geometry.

    python examples/multimodal.py [FOLDER] [--out predictions]

FOLDER holds CASE/CASE_flair.nii.gz, _t2, _t1ce and _seg, with the labels 1, 2 and the rare 4.
"""

import common
import generated

import voxfeed as vf

PATCH, SPACING = (16, 24, 24), 1.5

options = common.arguments(__doc__, generated.brains, epochs=5, out="predictions")

cases = vf.from_files(
    {
        "image": ["{case}/{case}_flair.nii.gz", "{case}/{case}_t2.nii.gz", "{case}/{case}_t1ce.nii.gz"],  # channels
        "label": "{case}/{case}_seg.nii.gz",
    },
    root=options.folder,
    label_maps=["label"],
)
training, held_out = cases.split([0.8, 0.2], by="case")
prepare = (vf.Normalize(nonzero=True), vf.Reorient("RAS"), vf.Resample(SPACING))

patches = (
    training.map(*prepare, vf.MapLabels({4: 3}))
    # Two patches in three are centred on the tumour, most of them on its rarest class.
    .patches(PATCH, per_volume=16, foreground="label", foreground_share=0.67, classes={1: 1, 2: 1, 3: 4})
    .map(vf.RandomAffine(degrees=15, scale=0.1), vf.RandomFlip())
)
model = common.network(3, channels=3, classes=4)
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="1GB", device=common.DEVICE)
common.train(
    model, loader, lambda batch: common.segmentation_loss(model(batch["image"]), batch["label"]), options.epochs
)

for index in range(len(held_out)):
    case = held_out.lazy(index)
    labels = vf.predict(model, held_out.map(*prepare).lazy(index)["image"], PATCH, reduce="argmax")
    labels = vf.MapLabels({3: 4})(vf.Resample(like=case["image"])(labels))  # back to the scan's grid and labels
    labels.save(path := options.out / f"{case['case']}.nii.gz")
    guess, truth = labels.read(), case["label"].read()
    scores = ", ".join(f"label {n} Dice {common.dice(guess == n, truth == n):.3f}" for n in (1, 2, 4))
    print(f"wrote {path}: {scores}")
