"""Label maps that were saved as colour pictures."""

import os
import threading

import numpy as np

from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import tiles, whole
from voxfeed.volume.volume import Volume

_PICTURES = ("png", "jpeg", "bmp", "webp", "pillow")
_TILE_PIXELS = 256 * KIB
_known_grey = Memo(4 * MIB)
_reading: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is held


def _has_colours(volume: Volume) -> bool:
    meta, count = volume.meta, volume.shape[0]
    return count > 1 if meta.get("format") in _PICTURES else count in (3, 4) and meta.get("photometric") == "RGB"


def warn_of_alpha(volume: Volume) -> None:
    if volume.shape[0] in (2, 4) and _has_colours(volume) and volume.meta["format"] != "jpeg":
        warn_once(
            "alpha in a label map",
            f"{volume._name}: the last channel of this label map is the picture's alpha, so all that is opaque counts "
            "as labelled. Give channels=1 if it is black and white, or open it with vf.open(channels=3) if its "
            "colours are classes.",
        )


def is_grey_in_colour(volume: Volume) -> bool:
    """Whether one channel would say all that a colour picture's say. Only its pixels can tell, so they are read."""
    if not _has_colours(volume):
        return False
    if (is_grey := _known_grey.get(volume._key)) is None:
        # No budget counts this read, so there is one at a time. Indexing would leave a whole picture in the cache.
        with _reading.setdefault(os.getpid(), threading.Lock()):
            pixels = volume.read() if volume.meta["format"] in _PICTURES else volume
            parts = (pixels[(slice(None), *tile)] for tile in tiles(whole(volume.shape[1:]), _TILE_PIXELS))
            _known_grey.put(volume._key, is_grey := all(map(_is_grey, parts)), 0)
    return is_grey


def _is_grey(pixels: np.ndarray) -> bool:
    colours, alpha = (pixels, pixels[:0]) if len(pixels) == 3 else (pixels[:-1], pixels[-1:])
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    # What is transparent must be black too, or the label is in the alpha.
    return bool((colours == colours[0]).all() and ((alpha == opaque) | ((alpha > 0) == (colours[0] > 0))).all())
