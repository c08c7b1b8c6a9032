"""The one-line swap as a first tutorial writes it: a folder of JPEGs, and no argument about workers or memory."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch
from benchmarks.workloads import photos


class Folder(torch.utils.data.Dataset):
    """What torchvision's ImageFolder does with Resize, CenterCrop, ToTensor and Normalize."""

    def __init__(self, folder: Path) -> None:
        self.paths = photos.photo_files(folder)
        self.classes = sorted({path.parent.name for path in self.paths})
        self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in (photos.MEAN, photos.STD))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Batch:
        from PIL import Image

        path = self.paths[index]
        with Image.open(path) as photo:
            square = photos.centre_square(photo.height, photo.width)
            small = photo.convert("RGB").resize((photos.SIDE, photos.SIDE), Image.Resampling.BILINEAR, square)
        image = torch.from_numpy(np.array(small)).permute(2, 0, 1).contiguous().float().div(255)
        return {"image": image.sub(self.mean).div(self.std), "label": self.classes.index(path.parent.name)}


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(Folder(folder), batch_size=photos.BATCH, shuffle=True)


def voxfeed_no_workers(folder: Path) -> Iterable[Batch]:
    """torch's default, which is not voxfeed's."""
    import voxfeed as vf

    return vf.DataLoader(Folder(folder), batch_size=photos.BATCH, shuffle=True, num_workers=0)


def dataloader(folder: Path) -> Iterable[Batch]:
    return torch.utils.data.DataLoader(Folder(folder), batch_size=photos.BATCH, shuffle=True)


WORKLOAD = replace(
    photos.WORKLOAD,
    name="swap-defaults",
    summary="The JPEGs of the photos workload in a Pillow Dataset, under each loader's default arguments; batch 32.",
    sides=[voxfeed, voxfeed_no_workers, dataloader],
    targets=[faster(1, "dataloader"), smaller(1.25, "dataloader")],
    budget=None,
)
