"""The volumes workload, from .nii.gz files."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import CORES, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import faster
from benchmarks.workload import Batch
from benchmarks.workloads import volumes
from benchmarks.workloads.volumes import BATCH, COUNT, DEGREES, PATCH, PER_VOLUME, RADIANS, SCALE

MIX, BUDGET = 5, 640 * MIB
KEYS = ("image", "label")


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    patches = volumes.rotated_patches(folder, ".nii.gz")
    return vf.DataLoader(patches, batch_size=BATCH, shuffle=True, mix=MIX, memory=BUDGET)


def monai(folder: Path) -> Iterable[Batch]:
    """Every volume stays decoded in memory, and only the patch is rotated."""
    from monai import transforms
    from monai.data import CacheDataset, set_track_meta

    set_track_meta(False)
    steps = [
        transforms.LoadImaged(KEYS, dtype=None),
        transforms.Lambdad(KEYS, lambda array: array.permute(2, 1, 0)[None]),
        transforms.NormalizeIntensityd("image"),
        transforms.CastToTyped("label", np.uint8),
        transforms.RandSpatialCropd(KEYS, PATCH),
        transforms.RandAffined(
            KEYS,
            PATCH,
            prob=1,
            rotate_range=[RADIANS] * 3,
            scale_range=[SCALE] * 3,
            mode=("bilinear", "nearest"),
            padding_mode="zeros",
            cache_grid=True,
        ),
        transforms.CastToTyped("label", np.uint8),
    ]
    records = volumes.files(folder, ".nii.gz")
    cached = CacheDataset(records, transforms.Compose(steps), num_workers=CORES, progress=False, copy_cache=False)
    return torch_loader(torch.utils.data.Subset(cached, list(range(COUNT)) * PER_VOLUME), BATCH)


def queue_loader(
    subjects: Any, patch: tuple[int, int, int], mix: int, finish: Callable[[Any], Batch]
) -> torch.utils.data.DataLoader:
    """TorchIO's Queue over `mix` volumes at a time. `finish` makes a sample of each patch, in the training process."""
    import torchio as tio

    queue = tio.Queue(subjects, mix * PER_VOLUME, PER_VOLUME, tio.UniformSampler(patch), num_workers=CORES)
    return torch.utils.data.DataLoader(
        queue, BATCH, collate_fn=lambda patches: torch.utils.data.default_collate([finish(one) for one in patches])
    )


def torchio_queue(folder: Path) -> Iterable[Batch]:
    import torchio as tio

    def z_score(subject: Any) -> Any:  # cheaper than tio.ZNormalization, which masks and copies
        image = subject["image"].data.float()
        subject["image"].set_data(image.sub_(image.mean()).div_(image.std()))
        return subject

    subjects = [
        tio.Subject(image=tio.ScalarImage(paths["image"]), label=tio.LabelMap(paths["label"]))
        for paths in volumes.files(folder, ".nii.gz")
    ]
    dataset = tio.SubjectsDataset(subjects, z_score)
    affine = tio.RandomAffine(scales=SCALE, degrees=DEGREES, default_pad_value=0, copy=False)

    def rotate(patch: Any) -> Batch:
        moved = affine(patch)
        image, label = (moved[key].data.permute(0, 3, 2, 1) for key in KEYS)
        return {"image": image, "label": label.to(torch.uint8)}

    return queue_loader(dataset, PATCH[::-1], MIX, rotate)


def limit(folder: Path) -> Iterable[Batch]:
    """The limit of the volumes workload, and inflating once an epoch the files that the budget cannot keep decoded."""
    from isal import igzip

    records, voxels = volumes.files(folder, ".nii.gz"), math.prod(volumes.SHAPE)
    kept = BUDGET // (3 * voxels)  # an int16 image and a uint8 label
    buffers = defaultdict(lambda: bytearray(2 * voxels + MIB))  # with room for the header

    def inflate(index: int) -> None:
        number, patch = divmod(index, PER_VOLUME)
        if number >= kept and patch == 0:
            for path in records[number].values():
                with igzip.open(path) as file:
                    file.readinto(buffers[threading.get_ident()])

    return volumes.limit(folder, before=inflate)


WORKLOAD = replace(
    volumes.WORKLOAD,
    name="nifti",
    summary="The volumes workload from .nii.gz, with five volumes mixed at a time.",
    sides=[voxfeed, monai, torchio_queue, limit],
    targets=[faster(4, "monai")],
    budget=BUDGET,
)
