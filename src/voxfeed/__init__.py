"""Feed PyTorch from images and volumes, inside a memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

from voxfeed.datasets.dataset import Dataset, from_coco, from_files, from_table
from voxfeed.errors import MemoryBudgetError, VoxfeedError, VoxfeedWarning
from voxfeed.formats.opening import register_reader
from voxfeed.formats.reader import Header, Reader
from voxfeed.transforms.affine import RandomAffine
from voxfeed.transforms.annotations import Heatmap
from voxfeed.transforms.apply import Apply
from voxfeed.transforms.elastic import RandomElastic
from voxfeed.transforms.fields import Argmax, Cast, Channels, Concat, Copy, Regions, Threshold, ZToChannels
from voxfeed.transforms.foreground import CropForeground, Mask
from voxfeed.transforms.geometry import CenterSquare, Crop, CropOrPad, Pad, RandomFlip, RandomRotate90
from voxfeed.transforms.intensity import Clip, Difference, Normalize, Rescale, Scale, SigmaClip, Window
from voxfeed.transforms.labels import MapLabels
from voxfeed.transforms.one_of import OneOf
from voxfeed.transforms.orientation import Reorient, Transpose
from voxfeed.transforms.random_intensity import (
    RandomBiasField,
    RandomBlur,
    RandomBrightness,
    RandomContrast,
    RandomErase,
    RandomGamma,
    RandomLowResolution,
    RandomNoise,
    RandomShift,
)
from voxfeed.transforms.resample import Resample
from voxfeed.transforms.resize import Resize
from voxfeed.viz import show
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.label_maps import from_rle, rasterize, to_rle
from voxfeed.volume.opening import concat, open
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.batching.ragged import padding_mask
    from voxfeed.loading.loader import DataLoader
    from voxfeed.training.accumulate import accumulate
    from voxfeed.training.predict import predict

__all__ = [
    "Apply",
    "Argmax",
    "Boxes",
    "Cast",
    "CenterSquare",
    "Channels",
    "Clip",
    "Concat",
    "Copy",
    "Crop",
    "CropForeground",
    "CropOrPad",
    "DataLoader",
    "Dataset",
    "Difference",
    "Header",
    "Heatmap",
    "MapLabels",
    "Mask",
    "MemoryBudgetError",
    "Normalize",
    "OneOf",
    "Pad",
    "Points",
    "RandomAffine",
    "RandomBiasField",
    "RandomBlur",
    "RandomBrightness",
    "RandomContrast",
    "RandomElastic",
    "RandomErase",
    "RandomFlip",
    "RandomGamma",
    "RandomLowResolution",
    "RandomNoise",
    "RandomRotate90",
    "RandomShift",
    "Reader",
    "Regions",
    "Reorient",
    "Resample",
    "Rescale",
    "Resize",
    "Scale",
    "SigmaClip",
    "Threshold",
    "Transpose",
    "Volume",
    "VoxfeedError",
    "VoxfeedWarning",
    "Window",
    "ZToChannels",
    "accumulate",
    "concat",
    "from_coco",
    "from_files",
    "from_rle",
    "from_table",
    "open",
    "padding_mask",
    "predict",
    "rasterize",
    "register_reader",
    "show",
    "to_rle",
]

# These import torch, which takes seconds, so they are imported when first used.
_LAZY = {
    "DataLoader": "voxfeed.loading.loader",
    "accumulate": "voxfeed.training.accumulate",
    "padding_mask": "voxfeed.batching.ragged",
    "predict": "voxfeed.training.predict",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'voxfeed' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
