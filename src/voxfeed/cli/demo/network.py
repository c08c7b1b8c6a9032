"""A tiny 3D segmentation network, and the classes that it learns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from voxfeed.viz.planes import label_codes

UNKNOWN = -100  # cross_entropy leaves these voxels out
_MOST_CLASSES = 16
_WIDTH = 8


class Network(nn.Module):
    """Works at half size. A 2D image is a volume of one slice; for a 2D label, the result is averaged over Z."""

    def __init__(self, channels: int, classes: int, is_flat: bool) -> None:
        super().__init__()
        kernel, padding, stride = ((1, 3, 3), (0, 1, 1), (1, 2, 2)) if is_flat else ((3, 3, 3), (1, 1, 1), (2, 2, 2))
        self.layers = nn.Sequential(
            nn.Conv3d(channels, _WIDTH, (4 - 3 * is_flat, 4, 4), stride, padding),
            nn.BatchNorm3d(_WIDTH),
            nn.LeakyReLU(0.1),
            nn.Conv3d(_WIDTH, _WIDTH, kernel, 1, padding),
            nn.BatchNorm3d(_WIDTH),
            nn.LeakyReLU(0.1),
            nn.Conv3d(_WIDTH, _WIDTH, kernel, 1, padding),
            nn.BatchNorm3d(_WIDTH),
            nn.LeakyReLU(0.1),
            nn.ConvTranspose3d(_WIDTH, classes, stride, stride),
        )

    def forward(self, image: torch.Tensor, label_is_2d: bool) -> torch.Tensor:
        logits = self.layers(image.nan_to_num(0, 0, 0) if image.ndim == 5 else image.nan_to_num(0, 0, 0)[:, :, None])
        return logits.mean(dim=2) if label_is_2d else logits


def codes_of(batch: dict[str, Any]) -> np.ndarray:
    """One label a voxel. Without a label map, the bright voxels are 1."""
    if "label" not in batch:
        return (batch["image"].mean(dim=1) > 0.5).numpy().astype(np.uint8)
    return label_codes(batch["label"].numpy().swapaxes(0, 1))


class Classes:
    """Numbers the labels that were seen from 0 up. Very many, as in a map of instances, count as one foreground."""

    def __init__(self, seen: Iterable[float]) -> None:
        values = sorted({0, *seen})
        self.is_merged = len(values) > _MOST_CLASSES or len(values) == 1
        self.values = np.array([0, 1] if self.is_merged else values)

    def target(self, batch: dict[str, Any]) -> torch.Tensor:
        codes = codes_of(batch)
        if self.is_merged:
            return torch.from_numpy(codes != 0).long()
        numbers = np.full(codes.shape, UNKNOWN, np.int64)
        for number, value in enumerate(self.values.tolist()):
            numbers[codes == value] = number
        return torch.from_numpy(numbers)
