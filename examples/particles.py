"""Picks particles in tomograms, by heat maps that exist only for the patches that are read.

    python examples/particles.py [FOLDER]

FOLDER holds EXPERIMENT/denoised.zarr (OME-Zarr), and picks.csv: experiment, particle_type and x, y, z in ångströms.
"""

import common
import generated
from torch.nn import functional

import voxfeed as vf

options = common.arguments(__doc__, generated.tomograms, epochs=10)

tomograms = vf.from_files({"image": "{experiment}/denoised.zarr"}, root=options.folder)
tomograms = tomograms.join(options.folder / "picks.csv", on="experiment", points="points", world="RAS", unit="angstrom")
tomograms = tomograms.encode_classes("points_particle_type").map(vf.Normalize())
train, held_out = tomograms.folds(3)[0]

heatmap = vf.Heatmap("points", "image", sigma=2, into="heat")  # after the zoom, so that all peaks are equally wide
patches = train.patches(24, per_volume=16, foreground="points", jitter=1)
patches = patches.map(vf.RandomAffine(degrees=180, scale=0.1, axes="yx"), vf.RandomFlip(), heatmap)
loader = vf.DataLoader(patches, batch_size=8, shuffle=True, device=common.DEVICE)
print(f"heat maps of {tuple(next(iter(loader))['heat'].shape)} for {tomograms.classes}")

model = common.network(3, channels=1, classes=len(tomograms.classes))
common.train(model, loader, lambda batch: functional.mse_loss(model(batch["image"]), batch["heat"]), options.epochs)

sample = heatmap(held_out.lazy(0))
scores = vf.predict(model, sample["image"], 32).tensor()
peaks = (scores == functional.max_pool3d(scores, 7, 1, 3)) & (scores > scores.amax((1, 2, 3), keepdim=True) / 2)
hits = [sample["heat"][*peak] > 0.3 for peak in peaks.nonzero().tolist()]
print(f"{len(hits)} picks for {len(sample['points'])} particles, held out: precision {sum(hits) / len(hits):.2f}")
