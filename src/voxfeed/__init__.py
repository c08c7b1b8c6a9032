"""Feed PyTorch from images and volumes, inside a memory budget."""

from voxfeed.errors import MemoryBudgetError, VoxfeedError, VoxfeedWarning
from voxfeed.formats.opening import register_reader
from voxfeed.formats.reader import Header, Reader
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.opening import concat, open
from voxfeed.volume.volume import Volume

__all__ = [
    "Boxes",
    "Header",
    "MemoryBudgetError",
    "Reader",
    "Volume",
    "VoxfeedError",
    "VoxfeedWarning",
    "concat",
    "open",
    "register_reader",
]
