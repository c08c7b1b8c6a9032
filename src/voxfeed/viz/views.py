"""Which slices of a scene are drawn, and drawing each as a panel."""

import colorsys
import math
import numbers
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from voxfeed.errors import OutOfRangeError, UsageError
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import whole
from voxfeed.viz.planes import label_codes, read_plane, read_window
from voxfeed.viz.scenes import Scene
from voxfeed.volume.volume import Volume

_AXES = "zyx"
_MOST_CHANNELS = 4
_LARGEST_SIZE = 4096
_MOST_DECODED = 512 * MIB
_TINT = 0.3
_POINT_RADIUS = 3
_COLOURS = [(255, 69, 58), (48, 209, 88), (64, 156, 255), (255, 214, 10), (191, 90, 242), (90, 220, 230)]


class Panel(NamedTuple):
    image: Image.Image
    caption: str


@dataclass(frozen=True)
class View:
    axis: str | None = None
    index: Any = None
    channel: int | None = None
    window: tuple[float, float] | None = None
    size: int = 256

    def __post_init__(self) -> None:
        if self.axis is not None and not (isinstance(self.axis, str) and self.axis and set(self.axis) <= set(_AXES)):
            raise UsageError(f'show: axis={self.axis!r} must be "z", "y", "x" or several, as in "zy".')
        if self.index is not None and not (np.size(self.index) and np.asarray(self.index).dtype.kind in "iu"):
            raise UsageError(f"show: index={self.index!r} must be an int or a list of ints.")
        if self.window is not None and not (np.shape(self.window) == (2,) and self.window[0] < self.window[1]):
            raise UsageError(f"show: window={self.window!r} must be (low, high), with low below high.")
        if not isinstance(self.size, numbers.Integral) or not 16 <= self.size <= _LARGEST_SIZE:
            raise UsageError(f"show: size={self.size!r} must be an int from 16 to {_LARGEST_SIZE}.")


def colour_of(code: float) -> tuple[int, ...]:
    """A label has one colour in every picture. 255, the usual mark of a binary mask, has that of 1."""
    number = 1 if code == 255 else math.ceil(code)
    if 1 <= number <= len(_COLOURS):
        return _COLOURS[number - 1]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.75, 1))


def panels_of(scene: Scene, view: View, alone: bool) -> list[Panel]:
    panels = []
    for position, (key, volume) in enumerate((scene.images or scene.labels).items()):
        fitting = {name: label for name, label in scene.labels.items() if label.shape[-2:] == volume.shape[-2:]}
        overlays = list(fitting.items()) if scene.images else [(key, volume)]
        groups = _channel_groups(volume, view.channel) if scene.images else [None]
        # Several label maps each get a panel, as they would hide one another.
        layers: list[tuple[Any, Volume | None]] = [*(overlays if position == 0 else overlays[:1])] or [("", None)]
        for axis, index in _slices(volume, [label for _, label in overlays], scene, view, alone):
            for channels in groups:
                for name, label in layers:
                    is_one_of_several = channels and channels.stop - channels.start == 1 < volume.shape[0]
                    parts = [
                        scene.title,
                        key if len(scene.images) > 1 else "",
                        name if len(overlays) > 1 else "",
                        f"c={channels.start}" if channels and is_one_of_several else "",
                        f"{_AXES[axis]}={index}" if volume.ndim == 4 else "",
                    ]
                    picture = _draw(volume, channels, label, axis, index, view)
                    _draw_annotations(picture, scene, volume, axis, index)
                    panels.append(Panel(picture, "  ".join(str(part) for part in parts if part != "")))
    return panels


def _channel_groups(volume: Volume, channel: int | None) -> list[slice | None]:
    count = volume.shape[0]
    if channel is not None:
        if not isinstance(channel, numbers.Integral) or not -count <= channel < count:
            raise OutOfRangeError(f"{volume._name}: there is no channel {channel!r} among {count}.")
        return [slice(channel % count, channel % count + 1)]
    if (count == 3 and volume.ndim == 3) or (count in (3, 4) and volume.dtype == np.uint8):
        return [slice(0, 3)]
    return [slice(c, c + 1) for c in range(min(count, _MOST_CHANNELS))]


def _slices(volume: Volume, labels: list[Volume], scene: Scene, view: View, alone: bool) -> list[tuple[int, int]]:
    lengths, grain = volume._plan.shape[1:], volume._plan.grain
    if volume.ndim == 3:
        return [(0, 0)]
    # Cutting across planes that are decoded whole would decode them all.
    is_dear = grain is not None and grain[1] < lengths[0] and grain[3] == lengths[2] and volume.nbytes > _MOST_DECODED
    letters = view.axis or ("zyx" if alone and view.index is None and lengths[0] > 1 and not is_dear else "z")
    chosen = []
    for axis in map(_AXES.index, letters):
        length = lengths[axis]
        for index in [_telling(labels, scene, axis, length)] if view.index is None else np.ravel(view.index).tolist():
            if not -length <= index < length:
                raise OutOfRangeError(f"{volume._name}: there is no slice {index} among {length} along {_AXES[axis]}.")
            chosen.append((axis, index % length))
    return chosen


def _telling(labels: list[Volume], scene: Scene, axis: int, length: int) -> int:
    """The most labelled slice, where finding it reads no file. Of equals, the one nearest the middle."""
    label = next((label for label in labels if label._plan.shape[1 + axis] == length), None)
    if label is None or label.nbytes > 64 * MIB or label._meta.get("format") != "array":
        centres = [rows._centre_voxels()[:, axis] for rows, _ in scene.annotations if rows._axes == 3]
        slices = np.concatenate([np.zeros(0, int), *centres])
        counts = np.bincount(slices[(slices >= 0) & (slices < length)], minlength=length)
    else:
        codes = label_codes(read_window(label, whole(label._plan.shape)))
        counts = np.count_nonzero(codes, axis=tuple(other for other in range(3) if other != axis))
    best = np.flatnonzero(counts == counts.max())
    return int(best[np.abs(best - length // 2).argmin()])


def _draw(volume: Volume, channels: slice | None, label: Volume | None, axis: int, index: int, view: View) -> Any:
    height, width = (volume._plan.shape[1 + at] * volume._spacing[at] for at in range(3) if at != axis)
    size = tuple(max(1, round(view.size * side / max(height, width))) for side in (width, height))
    pixels = np.zeros((size[1], size[0], 3), np.float32)
    if channels is not None:
        grey = _brightness(read_plane(volume, channels, axis, index, 2 * view.size), view.window)
        if volume._meta.get("photometric_interpretation") == "MONOCHROME1":
            grey = 255 - grey
        picture = Image.fromarray(np.moveaxis(grey, 0, -1) if len(grey) == 3 else grey[0]).convert("RGB")
        shrinks = picture.width > size[0] or picture.height > size[1]
        method = Image.Resampling.BOX if shrinks else Image.Resampling.NEAREST
        pixels[...] = np.asarray(picture.resize((size[0], size[1]), method))
    if label is not None and (axis == 0 or label.ndim == 4):
        at = index if label._plan.shape[1 + axis] > 1 else 0
        codes = label_codes(read_plane(label, slice(0, label.shape[0]), axis, at, 2 * view.size))
        rows, columns = ((2 * np.arange(n) + 1) * m // (2 * n) for n, m in zip(size[::-1], codes.shape, strict=True))
        _overlay(pixels, codes[np.ix_(rows, columns)], _TINT if channels is not None else 1.0)
    return Image.fromarray(pixels.round().astype(np.uint8))


def _brightness(plane: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    values = plane.astype(np.float64)
    finite = values[np.isfinite(values)]
    if window is not None:
        low, high = window
    elif len(plane) == 3 and plane.dtype == np.uint8:
        low, high = 0, 255
    elif not finite.size:
        low, high = 0, 1
    else:
        low, high = np.percentile(finite, [0.5, 99.5])
        if low == high:  # a few bright voxels on an even ground
            low, high = finite.min(), finite.max()
    scaled = np.nan_to_num((values - low) / ((high - low) or 1))
    return (np.clip(scaled, 0, 1) * 255).round().astype(np.uint8)


def _overlay(pixels: np.ndarray, codes: np.ndarray, tint: float) -> None:
    """Tints each labelled region, and draws its rim in full colour."""
    found, inverse = np.unique(codes, return_inverse=True)
    colours = np.array([colour_of(code) for code in found.tolist()], np.float32)[inverse.reshape(codes.shape)]
    around = np.pad(codes, 1, mode="edge")
    neighbours = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    rim = np.any([neighbour != codes for neighbour in neighbours], axis=0)
    pixels += (np.where(rim, 1.0, tint) * (codes != 0))[..., None] * (colours - pixels)


def _draw_annotations(picture: Image.Image, scene: Scene, volume: Volume, axis: int, index: int) -> None:
    """Those that reach into the slice. A row without extent is a ring, and has only its name's colour."""
    pen, across = ImageDraw.Draw(picture), [other for other in (2, 1, 0) if other != axis]
    scale = np.divide(picture.size, [volume._plan.shape[1 + other] for other in across])
    for rows, names in scene.annotations:
        firsts, lasts = (ends + 0.5 for ends in rows._extents())
        if rows._axes == 2:
            firsts, lasts = (np.insert(ends, 0, index, axis=1) for ends in (firsts, lasts))
        reaches = (firsts[:, axis] < index + 1) & ((lasts[:, axis] > index) | (firsts[:, axis] == index))
        corners = np.hstack([firsts[:, across] * scale, lasts[:, across] * scale]).clip(-9, 2 * _LARGEST_SIZE).round()
        for row in np.flatnonzero(reaches & (rows._axes == 3 or axis == 0)).tolist():
            (x1, y1, x2, y2), name = corners[row].tolist(), names[row]
            colour = colour_of(1 + zlib.crc32(ascii(name).encode()) % 24) if name else _COLOURS[3]
            if (firsts[row] == lasts[row]).all():
                ring = (x1 - _POINT_RADIUS, y1 - _POINT_RADIUS, x1 + _POINT_RADIUS - 1, y1 + _POINT_RADIUS - 1)
                pen.ellipse(ring, outline=colour)
            else:
                pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour)
                pen.text((x1 + 2, y1), legible(name[:24]), fill=colour)


def legible(text: str) -> str:
    """Pillow's own font has little beyond ASCII."""
    return "".join(character if " " <= character <= "~" else ascii(character)[1:-1] for character in text)
