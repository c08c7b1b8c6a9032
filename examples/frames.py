"""Feeds a detector the clipped differences of consecutive frames, with the boxes of both frames.

    python examples/frames.py [FOLDER]

FOLDER holds data/DAY/SENSOR/FRAME.parquet and labels/DAY/SENSOR/FRAME_match.csv.
"""

import common
import generated

import voxfeed as vf

options = common.arguments(__doc__, generated.frames, epochs=1)

changes = (
    vf.from_files(
        {"image": "data/{day}/{sensor}/{frame}.parquet", "boxes": "labels/{day}/{sensor}/{frame}_match.csv"},
        root=options.folder,
    )
    .consecutive(2, by=["day", "sensor"], order="frame")  # never across a day or a sensor; 10 follows 9
    .map(vf.Difference(), vf.SigmaClip())
)
loader = vf.DataLoader(changes, batch_size=4, shuffle=True, memory="128MiB")

for epoch in range(options.epochs):
    count = 0
    for batch in loader:
        images, boxes = batch["image"], batch["boxes"]  # (4, 1, Y, X) float32, and a list of (N, 4) tensors
        count += sum(map(len, boxes))
    print(f"epoch {epoch}: {len(changes)} differences of {tuple(images.shape[1:])} with {count} boxes")
print(loader.report())
