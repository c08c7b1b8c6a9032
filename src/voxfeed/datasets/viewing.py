"""Warns where files, read as they are stored, do not go together as they do in a viewer."""

from collections.abc import Mapping
from typing import Any

from voxfeed.formats.like import slice_files
from voxfeed.formats.slice_names import named_after
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.warning import once_among, warn_once
from voxfeed.volume.opening import header_of, reader_of
from voxfeed.volume.volume import Volume

_POLARITIES = ("MONOCHROME1", "MONOCHROME2")
_SLICE_ORDER = "masks in the order of their names"
_checked = Memo(4 * MIB)


def check_as_viewed(fields: Mapping[Any, Any], warned: set[str]) -> None:
    """`warned` also remembers the polarities that the dataset has shown so far."""
    volumes = {key: value for key, value in fields.items() if isinstance(value, Volume)}
    if not volumes:
        return
    with once_among(warned):
        for key, image in volumes.items():
            if not image._label_map:
                _check_polarity(key, image, warned)
                for label_key, label in volumes.items():
                    if label._label_map:
                        _check_turn(image, label)
                        if _SLICE_ORDER not in warned:
                            _check_slice_order(key, image, label_key, label)


def _check_polarity(key: Any, image: Volume, seen: set[str]) -> None:
    if (polarity := image._meta.get("photometric_interpretation")) in _POLARITIES:
        seen.add(f"{polarity} in {key!r}")
        if f"{(other := _POLARITIES[polarity == _POLARITIES[0]])} in {key!r}" in seen:
            warn_once(
                "polarities",
                f"{image._name}: is {polarity}, and other images under {key!r} are {other}, so they are negatives of "
                "each other. Give display=True to get them all as a viewer shows them.",
            )


def _check_turn(image: Volume, label: Volume) -> None:
    turn = image._meta.get("exif_orientation")
    if turn and turn != label._meta.get("exif_orientation"):
        warn_once(
            "a turned photo",
            f"{image._name}: viewers turn or mirror it, by its EXIF orientation {turn}, and not so {label._name}. If "
            "the mask was drawn on the upright picture, give display=True.",
        )


def _check_slice_order(key: Any, image: Volume, label_key: Any, label: Volume) -> None:
    if "file_order" not in image._meta or label._affine is not None or _checked.get((image._key, label._key)):
        return
    masks = [file.path for file in reader_of(label).files]
    if named_after(slice_files(reader_of(image), header_of(image)), masks) not in (None, masks):
        warn_once(
            _SLICE_ORDER,
            f"{label._name}: these masks are named like the slices of {image._name}, but they are stacked by name and "
            "the slices by position, which is another order here. To put each mask on the slice of its name, give "
            f"like={{{label_key!r}: {key!r}}}, or vf.open(masks, like=image).",
        )
    else:
        _checked.put((image._key, label._key), True, 0)
