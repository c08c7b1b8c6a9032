"""nnU-Net's training patches for thick slices, which it turns and scales in their plane."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data
from benchmarks.peers import torch_loader
from benchmarks.results import MIB
from benchmarks.targets import faster, smaller
from benchmarks.workload import Batch, Workload
from benchmarks.workloads import spleen

SIZE = (100, 384, 384)
PATCH, PER_VOLUME, BATCH, BUDGET = (40, 192, 192), 16, 2, 128 * MIB
FOREGROUND_SHARE = 0.33


def prepared(folder: Path) -> Any:
    import voxfeed as vf

    return spleen.scans(folder).map(
        vf.CropForeground("image", above=-500),
        vf.Clip(-200, 350),
        vf.Normalize(100, 120),
        vf.Resize(SIZE, order=(0, 3, 3), label_order=(0, 1, 1)),
    )


def write(folder: Path, rng: np.random.Generator) -> None:
    """The peer's preprocessed cases, with their lists of foreground voxels. Raw arrays are quicker than its Blosc2."""
    (folder / "raw").mkdir()
    spleen.write(folder / "raw", rng)
    for number, case in enumerate(prepared(folder / "raw")):
        for key in spleen.KEYS:
            np.save(folder / f"{key}_{number}.npy", case[key])
        np.save(folder / f"foreground_{number}.npy", rng.choice(np.argwhere(case["label"][0]), 10_000))


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    cached = prepared(folder / "raw").cache()
    patches = cached.patches(PATCH, PER_VOLUME, foreground="label", foreground_share=FOREGROUND_SHARE, jitter=0.5).map(
        vf.RandomAffine(degrees={"z": 180}, p=0.2),
        vf.RandomAffine(scale=(0.7, 1.4), axes="yx", p=0.2),
        vf.RandomNoise((0, 0.1), p=0.1),
        vf.RandomBlur((0.5, 1), p=0.1),
        vf.RandomBrightness(0.25, p=0.15),
        vf.RandomContrast(0.25, p=0.15),
        vf.RandomLowResolution((0.5, 1), axes="yx", p=0.125),
        vf.RandomGamma((0.7, 1.5), invert=True, keep_stats=True, p=0.1),
        vf.RandomGamma((0.7, 1.5), keep_stats=True, p=0.3),
        vf.RandomFlip(),
    )
    return vf.DataLoader(patches, batch_size=BATCH, shuffle=True, memory=BUDGET)


def _augmentation() -> Any:
    """nnUNetTrainer's, but that labels take the nearest voxel, which is quicker."""
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    spatial = SpatialTransform(
        PATCH[1:],
        patch_center_dist_from_border=0,
        random_crop=False,
        p_rotation=0.2,
        rotation=(-math.pi, math.pi),
        p_scaling=0.2,
        scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
        mode_seg="nearest",
    )
    chances = [
        (GaussianNoiseTransform((0, 0.1)), 0.1),
        (GaussianBlurTransform((0.5, 1.0), benchmark=True), 0.1),
        (MultiplicativeBrightnessTransform((0.75, 1.25), synchronize_channels=False), 0.15),
        (ContrastTransform((0.75, 1.25), preserve_range=True, synchronize_channels=False), 0.15),
        (SimulateLowResolutionTransform((0.5, 1), False, True, ignore_axes=(0,)), 0.125),
        (GammaTransform((0.7, 1.5), 1, False, p_per_channel=1, p_retain_stats=1), 0.1),
        (GammaTransform((0.7, 1.5), 0, False, p_per_channel=1, p_retain_stats=1), 0.3),
    ]
    in_plane = [Convert3DTo2DTransform(), spatial, Convert2DTo3DTransform()]
    return ComposeTransforms([*in_plane, *[RandomTransform(*pair) for pair in chances], MirrorTransform((0, 1, 2))])


class PreprocessedCases:
    """Crops as much more than the patch as nnU-Net does, from memory maps that stay open."""

    def __init__(self, folder: Path) -> None:
        self.augment = _augmentation()
        self.cases = [
            [np.asarray(np.load(folder / f"{key}_{number}.npy", "r")) for key in (*spleen.KEYS, "foreground")]
            for number in range(spleen.COUNT)
        ]
        self.size = np.array([PATCH[0], *[int(length / 0.85) for length in PATCH[1:]]])

    def __len__(self) -> int:
        return spleen.COUNT * PER_VOLUME

    def __getitem__(self, index: int) -> Batch:
        image, label, foreground = self.cases[index % spleen.COUNT]
        corner = np.random.randint(SIZE - self.size + 1)
        if np.random.random() < FOREGROUND_SHARE:
            corner = np.clip(foreground[np.random.randint(len(foreground))] - self.size // 2, 0, SIZE - self.size)
        window = (slice(None), *map(slice, corner, corner + self.size))
        image, label = (torch.from_numpy(array[window].copy()) for array in (image, label))
        sample = self.augment(image=image, segmentation=label)
        return {"image": sample["image"], "label": sample["segmentation"]}


def batchgenerators(folder: Path) -> Iterable[Batch]:
    return torch_loader(PreprocessedCases(folder), BATCH)


WORKLOAD = Workload(
    name="nnunet",
    summary="8 CT, resized by cubic splines to 100x384x384; 40x192x192 with nnU-Net's augmentation; batch 2.",
    data=Data("nnunet", write),
    unit="patches",
    batch={"image": ("float32", (BATCH, 1, *PATCH)), "label": ("uint8", (BATCH, 1, *PATCH))},
    sides=[voxfeed, batchgenerators],
    targets=[faster(4, "batchgenerators"), smaller(1, "batchgenerators")],
    budget=BUDGET,
    warm_cache=["voxfeed"],
)
