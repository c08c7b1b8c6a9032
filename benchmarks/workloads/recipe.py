"""An nnU-Net-style augmentation recipe on the patches of the volumes workload."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.targets import faster
from benchmarks.workload import Batch
from benchmarks.workloads import volumes

# Every patch is rotated and scaled. These are the chances of the other steps.
ELASTIC, NOISE, BLUR, BRIGHTNESS, CONTRAST, GAMMA = 0.2, 0.1, 0.2, 0.15, 0.15, 0.3


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    augmented = volumes.rotated_patches(folder, ".npy").map(
        vf.RandomElastic(p=ELASTIC),
        vf.RandomNoise(p=NOISE),
        vf.RandomBlur(p=BLUR),
        vf.RandomBrightness(p=BRIGHTNESS),
        vf.RandomContrast(p=CONTRAST),
        vf.RandomGamma(p=GAMMA),
        vf.RandomFlip(),
    )
    return vf.DataLoader(augmented, batch_size=volumes.BATCH, shuffle=True, memory=volumes.BUDGET)


def batchgenerators(folder: Path) -> Iterable[Batch]:
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    gamma = GammaTransform((0.7, 1.5), p_invert_image=0, synchronize_channels=False, p_per_channel=1, p_retain_stats=0)
    steps = [
        RandomTransform(GaussianNoiseTransform((0, 0.1)), NOISE),
        RandomTransform(GaussianBlurTransform((0.5, 1.0), benchmark=True), BLUR),
        RandomTransform(MultiplicativeBrightnessTransform((0.75, 1.25), synchronize_channels=False), BRIGHTNESS),
        RandomTransform(ContrastTransform((0.75, 1.25), preserve_range=True, synchronize_channels=False), CONTRAST),
        RandomTransform(gamma, GAMMA),
        MirrorTransform((0, 1, 2)),
    ]
    return volumes.batchgenerators_loader(
        folder,
        ComposeTransforms(steps),
        p_elastic_deform=ELASTIC,
        elastic_deform_scale=(0.1, 0.2),
        elastic_deform_magnitude=(2, 6),
    )


WORKLOAD = replace(
    volumes.WORKLOAD,
    name="recipe",
    summary="The volumes workload, then at random elastic, noise, blur, brightness, contrast, gamma and flips.",
    sides=[voxfeed, batchgenerators],
    targets=[faster(3, "batchgenerators")],
)
