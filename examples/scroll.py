"""Resizes a stack of TIFF slices that is too large to load, and cuts training patches from another.

    python examples/scroll.py [FOLDER]

FOLDER holds train/1/surface_volume/*.tif, train/1/inklabels.png and test/a/surface_volume/*.tif.
"""

import common
import generated

import voxfeed as vf

options = common.arguments(__doc__, generated.scroll, epochs=1)

volume = vf.open(options.folder / "test/a/surface_volume")  # reads headers only
height, width = (round(length * 0.3755) for length in volume.shape[2:])  # 2727 x 6330 becomes 1024 x 2377
small = vf.Resize((None, height, width), antialias=True)(vf.Crop(z=(8, 58))(volume)).tensor()
print(f"{volume.shape} {volume.dtype} became {tuple(small.shape)} {small.dtype}")

ink = vf.open(options.folder / "train/1/inklabels.png", label_map=True)
train = (
    vf.Dataset([{"image": vf.open(options.folder / "train/1/surface_volume"), "ink": ink}])
    .patches((16, 256, 256), per_volume=800, foreground="ink", foreground_share=0.5)
    .map(vf.Scale(1 / 65535), vf.RandomFlip(axes="yx"))
)
loader = vf.DataLoader(train, batch_size=8, shuffle=True, memory="512MB")
for epoch in range(options.epochs):
    for batch in loader:
        images, inks = batch["image"], batch["ink"]  # your training step goes here
    print(f"epoch {epoch}: {len(loader)} batches of {tuple(images.shape)} {images.dtype} and {tuple(inks.shape)}")
print(loader.report())
