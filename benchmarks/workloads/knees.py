"""DICOM series of unequal length with grades from a table, rescaled, resized and padded into batches."""

import csv
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.limit import BareLoop
from benchmarks.peers import torch_loader
from benchmarks.results import MIB
from benchmarks.targets import aim, faster, first_epoch_within
from benchmarks.workload import Batch, Workload
from benchmarks.workloads import dicom

SIZE = (256, 256)
BATCH, BUDGET = 2, 256 * MIB
PEERS = ("pydicom-opencv", "pydicom-raw-opencv", "monai")


def voxfeed(folder: Path, **options: Any) -> Iterable[Batch]:
    import voxfeed as vf

    knees = (
        vf.from_files({"image": "subjects/{id}/*"}, root=folder)
        .join(folder / "KL_grade.csv", on="id")
        .map(vf.Rescale(per_slice=True), vf.Resize((None, *SIZE)))
    )
    return vf.DataLoader(knees, batch_size=BATCH, shuffle=True, ragged="pad", memory=BUDGET, **options)


def records(folder: Path) -> list[dict]:
    with open(folder / "KL_grade.csv", newline="") as table:
        grades = {int(row["id"]): int(row["grade"]) for row in csv.DictReader(table, delimiter=";")}
    return [{"image": series, "grade": grades[int(series.name)]} for series in dicom.series_folders(folder)]


class Knees(torch.utils.data.Dataset):
    def __init__(self, folder: Path, raw: bool = False) -> None:
        self.records, self.raw = records(folder), raw

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Batch:
        import cv2

        cv2.setNumThreads(1)
        record = self.records[index]
        slices = dicom.read_slices(record["image"], self.raw)
        image = np.empty((1, len(slices), *SIZE), np.float32)
        for plane, pixels in zip(image[0], slices, strict=True):
            cv2.resize(cv2.normalize(pixels, None, 0, 1, cv2.NORM_MINMAX, cv2.CV_32F), SIZE[::-1], dst=plane)
        return {"image": torch.from_numpy(image), "grade": record["grade"]}


def pad_collate(samples: list[Batch]) -> Batch:
    """Pads straight into shared memory, as torch's own collate stacks into it, to save a copy."""
    shape = (len(samples), 1, max(sample["image"].shape[1] for sample in samples), *SIZE)
    images = torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))).view(shape)
    for slot, sample in zip(images, samples, strict=True):
        depth = sample["image"].shape[1]
        slot[:, :depth], slot[:, depth:] = sample["image"], 0
    return {"image": images, "grade": torch.tensor([sample["grade"] for sample in samples])}


def pydicom_opencv(folder: Path, raw: bool = False) -> Iterable[Batch]:
    import cv2  # noqa: F401  (imported before the fork, so that the workers share it)
    import pydicom  # noqa: F401

    return torch_loader(Knees(folder, raw), BATCH, pad_collate)


def pydicom_raw_opencv(folder: Path) -> Iterable[Batch]:
    return pydicom_opencv(folder, raw=True)


def monai(folder: Path) -> Iterable[Batch]:
    from monai import transforms
    from monai.data import Dataset, set_track_meta

    set_track_meta(False)
    steps = [
        transforms.LoadImaged("image", reader="PydicomReader", swap_ij=False),
        transforms.Lambdad("image", lambda array: array.permute(2, 0, 1)),  # slices as channels
        transforms.ScaleIntensityd("image", channel_wise=True),
        transforms.Resized("image", SIZE, mode="bilinear"),
        transforms.Lambdad("image", lambda array: array[None]),
    ]
    return torch_loader(Dataset(records(folder), transforms.Compose(steps)), BATCH, pad_collate)


def bare_resizer(paths: list[Path]) -> Callable[[np.ndarray], None]:
    """`resize(out)`: reads the pixels that end each file into a reused array, and has OpenCV resize them."""
    import cv2

    cv2.setNumThreads(1)
    offsets = [path.stat().st_size - 2 * math.prod(dicom.PLANE) for path in paths]

    def resize(out: np.ndarray) -> None:
        pixels, floats = np.empty(dicom.PLANE, np.uint16), np.empty(dicom.PLANE, np.float32)
        for path, offset, plane in zip(paths, offsets, out, strict=False):
            descriptor = os.open(path, os.O_RDONLY)
            os.preadv(descriptor, [pixels.data], offset)
            os.close(descriptor)
            floats[...] = pixels
            cv2.resize(floats, SIZE[::-1], dst=plane)

    return resize


def limit(folder: Path) -> Iterable[Batch]:
    """voxfeed's kernels read the pixel bytes and resize them, without headers, each slice's extremes or padding."""
    series = [sorted(path.iterdir()) for path in dicom.series_folders(folder)]
    resizers = [bare_resizer(paths) for paths in series]
    return BareLoop(
        lambda index, image, grade: resizers[index](image[0]),
        len(series),
        image=np.zeros((BATCH, 1, max(map(len, series)), *SIZE), np.float32),
        grade=np.zeros(BATCH, np.int64),
    )


WORKLOAD = Workload(
    name="knees",
    summary="12 DICOM series of 160 or 163 x 384x384; min-max for each slice, resized to 256x256; padded batch of 2.",
    data=dicom.WORKLOAD.data,
    unit="series",
    batch={"image": ("float32", (BATCH, 1, None, *SIZE)), "grade": ("int64", (BATCH,))},
    sides=[voxfeed, pydicom_opencv, pydicom_raw_opencv, monai, limit],
    targets=[faster(5, *PEERS), aim(faster(8, *PEERS)), first_epoch_within(1, *PEERS)],
    budget=BUDGET,
)
