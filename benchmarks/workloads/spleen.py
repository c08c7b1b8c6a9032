"""The training patches of MONAI's spleen tutorial, from scans that are prepared once."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.peers import CORES
from benchmarks.results import MIB
from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch, Workload

COUNT, SHAPE, SPACING = 8, (90, 512, 512), (5, 0.8, 0.8)
PATCH, BATCH, BUDGET = (96, 96, 96), 8, 256 * MIB
PER_VISIT, VISITS = 4, 4  # so that an epoch is as long as the tutorial's, which has 32 scans
LOW, HIGH, NEW_SPACING = -57, 164, (2, 1.5, 1.5)
KEYS = ("image", "label")


def write(folder: Path, rng: np.random.Generator) -> None:
    import nibabel

    z, y, x = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in SHAPE)]
    affine = np.diag([*SPACING[::-1], 1]) * [-1, -1, 1, 1]
    for paths in files(folder):
        height, side = rng.uniform(-0.4, 0.4, 2)
        label = ((z - height) ** 2 + (y - side / 2) ** 2 + (x - 0.4) ** 2 < 0.2**2).astype(np.uint8)
        tissue = 120 * smooth(rng, SHAPE, 24) + 100 * label
        image = noisy(rng, np.where(np.hypot(x / 0.9, y / 0.7) < 1, tissue, np.float32(-1000)), 15, np.int16)
        for key, array in zip(KEYS, (image, label), strict=True):
            nibabel.Nifti1Image(array.T, affine).to_filename(paths[key])


def files(folder: Path) -> list[dict[str, Path]]:
    return [{key: folder / f"{key}_{number}.nii.gz" for key in KEYS} for number in range(COUNT)]


def scans(folder: Path) -> Any:
    import voxfeed as vf

    return vf.from_files({key: f"{key}_{{number}}.nii.gz" for key in KEYS}, root=folder, label_maps=["label"])


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    prepared = scans(folder).map(
        vf.Window([((LOW + HIGH) / 2, HIGH - LOW)]),
        vf.CropForeground("image"),
        vf.Reorient("RAS"),
        vf.Resample(NEW_SPACING, align="first"),
    )
    patches = prepared.cache().patches(PATCH, PER_VISIT * VISITS, foreground="label", foreground_share=0.5)
    return vf.DataLoader(patches, batch_size=BATCH, shuffle=True, memory=BUDGET)


def _monai(folder: Path, more: list[Any], sampling: dict[str, Any], **caching: Any) -> Any:
    from monai import transforms
    from monai.data import CacheDataset

    steps = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.ScaleIntensityRanged("image", LOW, HIGH, 0, 1, clip=True),
        transforms.CropForegroundd(KEYS, "image", allow_smaller=True),
        transforms.Orientationd(KEYS, "RAS", labels=None),
        transforms.Spacingd(KEYS, NEW_SPACING[::-1], mode=("bilinear", "nearest")),
        transforms.CastToTyped("label", np.uint8),
        *more,
        transforms.RandCropByPosNegLabeld(KEYS, "label", PATCH, pos=1, neg=1, num_samples=PER_VISIT, **sampling),
    ]
    cached = CacheDataset(files(folder), transforms.Compose(steps), num_workers=CORES, progress=False, **caching)
    return torch.utils.data.Subset(cached, list(range(COUNT)) * VISITS)


def monai(folder: Path) -> Iterable[Batch]:
    """As the tutorial has it, but with lasting workers and labels of one byte."""
    from monai.data import DataLoader

    dataset = _monai(folder, [], {"image_key": "image", "image_threshold": 0})
    return DataLoader(dataset, CORES, batch_size=BATCH // PER_VISIT, shuffle=True, persistent_workers=True)


def monai_tuned(folder: Path) -> Iterable[Batch]:
    """As MONAI's guide to fast training has it: plain tensors, cached lists of voxels, no copies, and threads."""
    from monai import transforms
    from monai.data import ThreadDataLoader, set_track_meta

    more = [
        transforms.EnsureTyped(KEYS, track_meta=False),
        transforms.FgBgToIndicesd("label", "_fg", "_bg", image_key="image"),
    ]
    dataset = _monai(folder, more, {"fg_indices_key": "label_fg", "bg_indices_key": "label_bg"}, copy_cache=False)
    set_track_meta(False)

    def collate(visits: list[list[Batch]]) -> Batch:  # MONAI's own would stack the lists of voxels too
        return {key: torch.stack([patch[key] for visit in visits for patch in visit]) for key in KEYS}

    return ThreadDataLoader(dataset, batch_size=BATCH // PER_VISIT, shuffle=True, collate_fn=collate, buffer_size=2)


WORKLOAD = Workload(
    name="spleen",
    summary="8 CT .nii.gz of 90x512x512; window, crop to the body, RAS, 2x1.5x1.5 mm; 96³, half on the organ; batch 8.",
    data=Data("spleen", write),
    unit="patches",
    batch={"image": ("float32", (BATCH, 1, *PATCH)), "label": ("uint8", (BATCH, 1, *PATCH))},
    sides=[voxfeed, monai, monai_tuned],
    targets=[faster(4, "monai"), faster(4, "monai-tuned"), smaller(1, "monai"), smaller(1, "monai-tuned")],
    budget=BUDGET,
    warm_cache=["voxfeed"],
)
