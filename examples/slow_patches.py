"""Wraps a torch Dataset whose slow transform must run once for 20 patches, mixed across volumes.

python examples/slow_patches.py
"""

import time

import common
import numpy as np
import torch

import voxfeed as vf

options = common.arguments(__doc__, None, epochs=2)


class MyDataset(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 6

    def __getitem__(self, index: int) -> dict:
        return {"image": torch.randn(1, 48, 128, 128), "number": index}


def expensive(sample: dict, rng: np.random.Generator) -> dict:
    time.sleep(0.5)  # stands in for registration, bias correction or the like
    sample["image"] *= rng.uniform(0.9, 1.1)
    sample["run"] = int(rng.integers(2**62))  # to count below how often this ran
    return sample


my_dataset = MyDataset()
mixed = vf.Dataset(my_dataset, volumes=["image"]).map(expensive).patches((32, 64, 64), per_volume=20)
loader = vf.DataLoader(mixed, batch_size=4, shuffle=True, memory="2GB")

for epoch in range(options.epochs):
    runs, volumes = set(), []
    for batch in loader:
        runs.update(batch["run"].tolist())
        volumes.append(len(batch["number"].unique()))
    print(f"epoch {epoch}: {len(mixed)} patches from {len(runs)} runs, {np.mean(volumes):.1f} volumes a batch")
print(loader.report())
