"""Segments nuclei in a time-lapse: channels by name, one time point a sample, and image and label from one store.

    python examples/timelapse.py [FOLDER]

FOLDER holds an OME-Zarr store ID.zarr for each movie, with the channels H2B and tubulin and the labels "nuclei".
"""

import common
import generated

import voxfeed as vf

options = common.arguments(__doc__, generated.movies, epochs=4)

frames = vf.from_files(
    {"image": "{id}.zarr", "label": "{id}.zarr"},
    root=options.folder,
    label_maps=["label"],
    key={"label": "nuclei"},
    c=["H2B", "tubulin"],  # the chunks of other channels are never read
).slices("t")
frames = frames.map(vf.Normalize())  # after the slices, so that bleaching is evened out
train, held_out = frames.folds(3, by="id")[0]
patches = train.patches((8, 24, 24), per_volume=8, foreground="label", foreground_share=0.5).map(vf.RandomFlip())
loader = vf.DataLoader(patches, batch_size=4, shuffle=True, device=common.DEVICE)
print(f"{len(frames)} time points of {frames.sample(0)['image'].shape}")

model = common.network(3, channels=2, classes=2)
common.train(
    model, loader, lambda batch: common.segmentation_loss(model(batch["image"]), batch["label"].bool()), options.epochs
)

last = held_out.lazy(len(held_out) - 1)
guess = vf.predict(model, last["image"], (8, 64, 64), reduce="argmax")
dice = common.dice(guess.read() > 0, last["label"].read() > 0)
print(f"time point {last['time_point']}, held out: Dice {dice:.2f}")
