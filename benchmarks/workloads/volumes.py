"""Rotated and scaled patches from labelled .npy volumes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data, noisy, smooth
from benchmarks.limit import BareLoop
from benchmarks.peers import SpdlLoader, torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster
from benchmarks.workload import Batch, Workload

COUNT, SHAPE = 10, (72, 580, 640)
PATCH = (32, 128, 128)
PER_VOLUME, BATCH, BUDGET = 20, 4, 128 * MIB
DEGREES, SCALE = 15, 0.1
RADIANS = math.radians(DEGREES)
PEERS = ("simpleitk", "batchgenerators")


def write(folder: Path, rng: np.random.Generator) -> None:
    import nibabel

    y, x = (np.linspace(-1, 1, length) for length in SHAPE[1:])
    padding = np.hypot(y[:, None], x) > 0.95  # CT is constant outside the reconstructed circle
    for number in range(COUNT):
        anatomy = smooth(rng, SHAPE, 36)
        label = (anatomy > 0.6).astype(np.uint8) + (anatomy > 1.1)
        image = noisy(rng, 300 * anatomy + 150 * label.astype(np.float32), 20, np.int16)
        image[:, padding], label[:, padding] = -1024, 0
        for name, array in ("image", image), ("label", label):
            np.save(folder / f"{name}_{number}.npy", array)
            nibabel.Nifti1Image(array.T, np.eye(4)).to_filename(folder / f"{name}_{number}.nii.gz")


def files(folder: Path, suffix: str) -> list[dict[str, Path]]:
    return [{name: folder / f"{name}_{number}{suffix}" for name in ("image", "label")} for number in range(COUNT)]


def rotated_patches(folder: Path, suffix: str) -> Any:
    import voxfeed as vf

    samples = [
        {"image": vf.open(paths["image"]), "label": vf.open(paths["label"], label_map=True)}
        for paths in files(folder, suffix)
    ]
    return (
        vf.Dataset(samples)
        .map(vf.Normalize())
        .patches(PATCH, per_volume=PER_VOLUME)
        .map(vf.RandomAffine(degrees=DEGREES, scale=SCALE))
    )


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    return vf.DataLoader(rotated_patches(folder, ".npy"), batch_size=BATCH, shuffle=True, memory=BUDGET, **options)


class MappedVolumes:
    """Memory maps whose statistics are found once. `cut(image, label, mean, std)` makes a patch from one."""

    def __init__(self, folder: Path, cut: Callable[[np.ndarray, np.ndarray, float, float], Batch]) -> None:
        self.cut = cut
        self.volumes = []
        for paths in files(folder, ".npy"):
            image, label = (np.asarray(np.load(path, mmap_mode="r")) for path in paths.values())
            mean = float(image.mean())
            variance = np.mean([np.square(plane - np.float32(mean)).mean() for plane in image])
            self.volumes.append((image, label, mean, math.sqrt(variance)))

    def __len__(self) -> int:
        return COUNT * PER_VOLUME

    def __getitem__(self, index: int) -> Batch:
        return self.cut(*self.volumes[index % COUNT])


def simpleitk_patches(folder: Path) -> MappedVolumes:
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    size, extent = np.array(PATCH[::-1]), np.array(SHAPE[::-1])  # SimpleITK counts x, y, z
    half = (size - 1) / 2
    corners = np.array(list(itertools.product(*zip(-half, half, strict=True))))

    def cut(image: np.ndarray, label: np.ndarray, mean: float, std: float) -> Batch:
        rng = np.random.default_rng()
        rotation = sitk.Euler3DTransform((0, 0, 0), *rng.uniform(-RADIANS, RADIANS, 3)).GetMatrix()
        matrix = np.reshape(rotation, (3, 3)) * rng.uniform(1 - SCALE, 1 + SCALE)
        centre = rng.integers(extent - size + 1) + half
        # Only the box that the patch reaches is handed to SimpleITK, which copies what it is given.
        reach = (corners @ matrix.T).max(axis=0)
        low = np.maximum(np.floor(centre - reach), 0).astype(int)
        window = tuple(map(slice, low, np.ceil(centre + reach).astype(int) + 1))[::-1]
        transform = sitk.AffineTransform(matrix.ravel().tolist(), (centre - low - matrix @ half).tolist())

        def resample(array: np.ndarray, interpolator: int, fill: float, pixel_type: int) -> Any:
            source = sitk.GetImageFromArray(array[window])
            return sitk.Resample(
                source, size.tolist(), transform, interpolator, defaultPixelValue=fill, outputPixelType=pixel_type
            )

        moved = resample(image, sitk.sitkLinear, mean, sitk.sitkFloat32)
        patch = sitk.GetArrayViewFromImage(moved) - np.float32(mean)
        patch /= np.float32(std)
        labels = sitk.GetArrayFromImage(resample(label, sitk.sitkNearestNeighbor, 0, sitk.sitkUInt8))
        return {"image": torch.from_numpy(patch)[None], "label": torch.from_numpy(labels)[None]}

    return MappedVolumes(folder, cut)


def simpleitk(folder: Path) -> Iterable[Batch]:
    return SpdlLoader(simpleitk_patches(folder), BATCH)


def batchgenerators_loader(folder: Path, then: Callable[..., Batch] = dict, **elastic: Any) -> Iterable[Batch]:
    """As nnU-Net does it: an oversized crop of a memory map, from which SpatialTransform samples the patch."""
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    margin = 28
    width = PATCH[1] + 2 * margin
    spatial = SpatialTransform(
        PATCH,
        patch_center_dist_from_border=(PATCH[0] // 2, width // 2, width // 2),
        random_crop=True,
        p_rotation=1,
        rotation=(-RADIANS, RADIANS),
        p_scaling=1,
        scaling=(1 - SCALE, 1 + SCALE),
        p_synchronize_scaling_across_axes=1,
        mode_seg="nearest",
        **elastic,
    )

    def cut(image: np.ndarray, label: np.ndarray, mean: float, std: float) -> Batch:
        y, x = (np.random.randint(length - width + 1) for length in SHAPE[1:])
        window = np.s_[None, :, y : y + width, x : x + width]
        crop = np.subtract(image[window], mean, dtype=np.float32)
        sample = spatial(image=torch.from_numpy(crop), segmentation=torch.from_numpy(label[window].copy()))
        sample["image"] /= std
        sample = then(**sample)
        return {"image": sample["image"], "label": sample["segmentation"]}

    return torch_loader(MappedVolumes(folder, cut), BATCH)


def batchgenerators(folder: Path) -> Iterable[Batch]:
    return batchgenerators_loader(folder)


@functools.cache
def _resampler() -> Callable[..., None]:
    import numba

    @numba.njit(nogil=True, fastmath=True)
    def resample(
        pairs: np.ndarray, label: np.ndarray, matrix: np.ndarray, patch: np.ndarray, labels: np.ndarray
    ) -> None:
        """Each row in three passes, so that all but the fetching are vectorised."""
        one, length, classes = np.float32(1), patch.shape[2], label.ravel()
        strides = (label.shape[1] * label.shape[2], label.shape[2], 1)
        down, deeper = np.uint32(strides[1]), np.uint32(strides[0])
        firsts, nearest = np.empty(length, np.uint32), np.empty(length, np.uint32)
        shares, corners = np.empty((3, length), np.float32), np.empty((4, length), np.int32)
        for z, y in np.ndindex(patch.shape[:2]):
            firsts[:], nearest[:] = 0, 0
            for axis in range(3):
                start = np.float32(matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 3])
                step, last, stride = np.float32(matrix[axis, 2]), np.float32(label.shape[axis] - 1), strides[axis]
                for x in range(length):
                    at = min(max(start + step * np.float32(np.int32(x)), np.float32(0)), last)
                    below = np.int32(min(at, last - one))
                    shares[axis, x] = at - np.float32(below)
                    firsts[x] += below * stride
                    nearest[x] += np.int32(at + np.float32(0.5)) * stride
            for x in range(length):
                first = firsts[x]
                corners[0, x], corners[1, x] = pairs[first], pairs[first + down]
                corners[2, x], corners[3, x] = pairs[first + deeper], pairs[first + deeper + down]
                labels[z, y, x] = classes[nearest[x]]
            for x in range(length):
                total = np.float32(0)
                for corner in range(4):
                    left, right = (
                        np.float32(np.int16(corners[corner, x])),
                        np.float32(np.int16(corners[corner, x] >> 16)),
                    )
                    by_z = shares[0, x] if corner & 2 else one - shares[0, x]
                    by_y = shares[1, x] if corner & 1 else one - shares[1, x]
                    total += by_z * by_y * (left + shares[2, x] * (right - left))
                patch[z, y, x] = total

    return resample


def bare_sampler(image: np.ndarray, label: np.ndarray) -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    """`sample(matrix, patch, labels)`: trilinear and nearest, from an int16 volume in memory. Edges are held."""
    pairs = np.ndarray(image.size - 1, np.int32, image, strides=(2,))  # one load gets two neighbours along X
    return functools.partial(_resampler(), pairs, label)


def limit(folder: Path, before: Callable[[int], None] = lambda index: None) -> Iterable[Batch]:
    """voxfeed's kernels on volumes in memory, without reading, statistics, or fill beyond the edges."""
    from scipy.spatial.transform import Rotation

    samplers = [bare_sampler(*map(np.load, paths.values())) for paths in files(folder, ".npy")]
    rng, half = np.random.default_rng(0), np.subtract(PATCH, 1) / 2
    matrices = np.tile(np.eye(4), (COUNT * PER_VOLUME, 1, 1))
    for matrix in matrices:
        rotation = Rotation.from_euler("xyz", rng.uniform(-RADIANS, RADIANS, 3)).as_matrix()
        matrix[:3, :3] = rotation * rng.uniform(1 - SCALE, 1 + SCALE)
        matrix[:3, 3] = rng.integers(np.subtract(SHAPE, PATCH) + 1) + half - matrix[:3, :3] @ half

    def fill(index: int, image: np.ndarray, label: np.ndarray) -> None:
        before(index)
        samplers[index // PER_VOLUME](matrices[index], image[0], label[0])

    shape = (BATCH, 1, *PATCH)
    return BareLoop(fill, len(matrices), image=np.zeros(shape, np.float32), label=np.zeros(shape, np.uint8))


WORKLOAD = Workload(
    name="volumes",
    summary="10 labelled int16 .npy of 72x580x640; z-score, 20 patches of 32x128x128 each, ±15°, ±10%; batch 4.",
    data=Data("volumes", write),
    unit="patches",
    batch={"image": ("float32", (BATCH, 1, *PATCH)), "label": ("uint8", (BATCH, 1, *PATCH))},
    sides=[voxfeed, simpleitk, batchgenerators, limit],
    targets=[faster(4, *PEERS), aim(faster(6, *PEERS))],
    budget=BUDGET,
)
