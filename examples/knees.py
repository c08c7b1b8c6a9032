"""Grades knees from DICOM series of unequal lengths, with a batch of 16 on a device that holds fewer.

    python examples/knees.py [FOLDER]

FOLDER holds a series in each subjects/ID/, and KL_grade.csv with the columns id and grade (0 to 4).
"""

import common
import generated
import torch
from torch import nn

import voxfeed as vf

options = common.arguments(__doc__, generated.knees, epochs=10)

knees = (
    vf.from_files({"image": "subjects/{id}/*"}, root=options.folder)
    .join(options.folder / "KL_grade.csv", on="id")  # the id 7 finds the folder 00007
    .map(vf.Rescale(per_slice=True), vf.Resize((None, 256, 256)))
)
loader = vf.DataLoader(knees, batch_size=16, shuffle=True, ragged="pad", device=common.DEVICE)

# No BatchNorm: it would see only the part of the batch that vf.accumulate gives it.
model = nn.Sequential(
    *(nn.AvgPool3d((1, 8, 8)), nn.Conv3d(1, 8, 3, padding=1), nn.ReLU()),
    *(nn.AdaptiveAvgPool3d((1, 8, 1)), nn.Flatten(), nn.Linear(64, 5)),
).to(common.DEVICE)
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 0.02)

print(f"{len(knees)} knees")
for epoch in range(options.epochs):
    total = 0.0
    for batch in loader:
        optimizer.zero_grad()
        loss = vf.accumulate(lambda part: criterion(model(part["image"]), part["grade"]), batch, size="auto")
        optimizer.step()
        total += float(loss) * len(batch["grade"])
    print(f"epoch {epoch}: loss {total / len(knees):.3f}, last batch {tuple(batch['image'].shape)}")
