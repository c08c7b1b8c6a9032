"""Label maps that are stored as shapes, and painted window by window."""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from voxfeed.formats.reader import Header, Reader
from voxfeed.io.files import File
from voxfeed.util.windows import Window


class Shapes(Protocol):
    """Polygons or runs."""

    values: np.ndarray  # the label of each
    digest: str  # equal for those that paint alike

    def scratch(self, width: int) -> int:
        """The most bytes that painting an image this wide allocates."""

    def paint(self, window: Window, out: np.ndarray) -> None:
        """Paints a contiguous (Z, Y, X) window over what `out` holds."""


class DrawnReader(Reader):
    """Each channel is zeros, with its layers of shapes painted in order."""

    def __init__(
        self, name: str, header: Header, channels: Sequence[Sequence[Shapes]], files: tuple[File, ...] = ()
    ) -> None:
        self.name, self.header, self.files, self._channels = name, header, files, tuple(channels)
        self.digest = digest_of([header.shape, [[layer.digest for layer in layers] for layers in channels]])

    def fill(self, window: Window, out: np.ndarray) -> None:
        out.fill(0)
        for layers, channel in zip(self._channels[window[0]], out, strict=True):
            for layer in layers:
                layer.paint(window[1:], channel)


def digest_of(plain: object, *arrays: np.ndarray) -> str:
    """It goes into the keys of caches, so its form is fixed."""
    digest = hashlib.blake2b(repr((plain, [array.shape for array in arrays])).encode(), digest_size=16)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return digest.hexdigest()
