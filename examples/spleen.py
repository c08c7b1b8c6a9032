"""MONAI's spleen tutorial: trains on four of five folds, and saves each prediction on its scan's own grid.

    python examples/spleen.py [FOLDER] [--out predictions]

FOLDER is a task of the Medical Segmentation Decathlon, with its dataset.json.
"""

from pathlib import Path

import common
import generated

import voxfeed as vf

PATCH = (32, 32, 32)  # the tutorial's are 96 wide

options = common.arguments(__doc__, generated.spleens, epochs=5, out="predictions")

scans = vf.from_table(
    options.folder / "dataset.json", {"image": "{image}", "label": "{label}"}, rows="training", label_maps=["label"]
)
training, held_out = scans.folds(5)[0]
prepare = (
    vf.Window([(53.5, 221)]),  # -57 to 164 HU
    vf.CropForeground("image"),
    vf.Reorient("RAS"),
    vf.Resample((2, 1.5, 1.5), align="first"),  # MONAI's grid
)

# With .cache() before .patches, each scan is prepared once and kept on disk.
patches = training.map(*prepare).patches(PATCH, per_volume=8, foreground="label", foreground_share=0.5)
model = common.network(3, channels=1, classes=2)
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, memory="1GB", device=common.DEVICE)
common.train(
    model, loader, lambda batch: common.segmentation_loss(model(batch["image"]), batch["label"]), options.epochs
)

for index, record in enumerate(held_out.records()):
    scan, prepared = held_out.lazy(index), held_out.map(*prepare).lazy(index)
    path = options.out / Path(record["image"]).name
    spleen = vf.predict(model, prepared["image"], PATCH, like=scan["image"], reduce="argmax", out=path)
    print(f"wrote {path}: Dice {common.dice(spleen[0] > 0, scan['label'][0] > 0):.3f}")
