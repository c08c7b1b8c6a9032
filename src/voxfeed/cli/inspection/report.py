"""The findings as plain data: what --json prints, and what the terminal and the page show."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

from voxfeed.cli.inspection.facts import CHECKED_BYTES, bytes_on_disk
from voxfeed.cli.inspection.items import Found, Item
from voxfeed.datasets.wording import counted
from voxfeed.memory.sizes import format_size
from voxfeed.volume.volume import Volume

Report = dict[str, Any]
_MOST_ODD_SHARE = 1 / 3
_PLACES = {"C": 0, "Z": -3, "Y": -2, "X": -1}


def spacing_text(spacing: list[float] | tuple[float, ...]) -> str:
    return " x ".join(f"{step:.4g}" for step in spacing)


# Each completes "3 of 435 have ...", or is None where it does not apply.
_TRAITS: list[Callable[[Volume, Item], str | None]] = [
    lambda volume, _: f"{volume.ndim - 1} dimensions",
    lambda volume, _: counted(volume.shape[0], "channel"),
    lambda volume, _: counted(volume.shape[1], "slice") if volume.ndim == 4 else None,
    lambda volume, _: f"{volume.shape[-2]} x {volume.shape[-1]} pixels",
    lambda volume, _: f"dtype {volume.dtype}",
    lambda volume, _: f"spacing {spacing_text(volume.spacing)}",
    lambda volume, _: f"format {volume.meta.get('format')}",
    lambda volume, _: _orientation(volume),
    lambda _, item: "no label map" if item.label is None else "a label map",
]


def _orientation(volume: Volume) -> str | None:
    if volume.affine is None or volume.ndim == 3:
        return None
    nearest = [(int(abs(column).argmax()), column) for column in volume.affine[:3, :3].T]
    return "orientation " + "".join(("LR", "PA", "IS")[axis][int(column[axis] > 0)] for axis, column in nearest)


def odd_ones(items: list[Item]) -> list[Report]:
    """The rare values of each trait that most images agree in."""
    odd = []
    for trait in _TRAITS:
        groups: dict[str, list[str]] = {}
        for item in items:
            if item.volume is not None and not item.error and (value := trait(item.volume, item)):
                groups.setdefault(value, []).append(item.name)
        total = sum(map(len, groups.values()))
        ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
        if ranked and total - len(ranked[0][1]) <= _MOST_ODD_SHARE * total:
            for value, names in ranked[1:]:
                text = f"{len(names):,} of {total:,} {'has' if len(names) == 1 else 'have'} {value}"
                odd.append({"text": text, "usual": ranked[0][0], "names": names})
    return odd


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _described(item: Item, volume: Volume) -> Report:
    return {
        "name": item.name,
        "path": item.path,
        "format": volume.meta.get("format", "unnamed"),
        "shape": [int(length) for length in volume.shape],
        "dtype": str(volume.dtype),
        "spacing": _plain(volume.spacing),
        "affine": None if volume.affine is None else _plain(volume.affine.tolist()),
        "disk_bytes": bytes_on_disk(item.path, volume),
        "float32_bytes": 4 * int(math.prod(volume.shape)),
        "label": None if item.label is None else item.label_parts[0].path,
        "meta": _plain(volume.meta),
    }


def report_of(target: str, found: Found, is_checked: bool, python: str) -> Report:
    good = [_described(item, item.volume) for item in found.items if item.volume is not None and not item.error]
    shapes = Counter(tuple(image["shape"]) for image in good)
    notes = list(found.notes)
    if not is_checked:
        notes.append(
            f"Only headers were read. --check reads every voxel, as is the default up to {format_size(CHECKED_BYTES)}."
        )
    if found.ignored:
        notes.append(f"Left out {counted(len(found.ignored), 'file')} of no image format, such as {found.ignored[0]}.")
    return {
        "target": target,
        "count": len(good),
        "disk_bytes": sum(image["disk_bytes"] for image in good),
        "float32_bytes": sum(image["float32_bytes"] for image in good),
        "voxels_checked": is_checked,
        "shapes": [{"shape": list(shape), "count": count} for shape, count in shapes.most_common()],
        "odd": odd_ones(found.items),
        "failed": [{"name": item.name, "path": item.path, "error": item.error} for item in found.items if item.error],
        "notes": notes,
        "python": python,
        "images": good,
    }


def shape_text(shape: list[int]) -> str:
    return f"{tuple(shape)}"


def overview(report: Report) -> list[tuple[str, str]]:
    """The facts of one image, or their spread over a set."""
    images = report["images"]
    if not images:
        return []

    def counted_by(key: str) -> str:
        counts = Counter(str(image[key]) for image in images).most_common()
        return ", ".join(value if len(counts) == 1 else f"{value} ({count:,})" for value, count in counts)

    def spread(key: str, letters: str, digits: str) -> str:
        parts = []
        for letter in letters:
            values = [
                float(image[key][_PLACES[letter]]) for image in images if letter != "Z" or len(image["shape"]) == 4
            ]
            if values and min(values) == max(values):
                parts.append(f"{letter} {values[0]:{digits}}")
            elif values:
                low, middle, high = (f"{pick(values):{digits}}" for pick in (min, statistics.median_low, max))
                parts.append(f"{letter} {low} to {high} (median {middle})")
        return ",  ".join(parts)

    first = images[0]
    is_one_shape = len(report["shapes"]) == 1
    axes = "(C, Z, Y, X)" if len(first["shape"]) == 4 else "(C, Y, X)"
    labelled = [image["label"] for image in images if image["label"]]
    rows = [
        ("format", counted_by("format")),
        ("shape", f"{shape_text(first['shape'])}, as {axes}" if is_one_shape else spread("shape", "CZYX", ".0f")),
        ("dtype", counted_by("dtype")),
        ("spacing", spread("spacing", "ZYX", ".4g")),
        ("on disk", format_size(report["disk_bytes"])),
        ("as float32", format_size(report["float32_bytes"])),
    ]
    if len(images) > 1:
        largest = format_size(max(image["float32_bytes"] for image in images))
        rows[-1] = ("as float32", f"{rows[-1][1]}; the largest is {largest}")
    if labelled:
        rows.append(("label map", labelled[0] if len(images) == 1 else f"for {len(labelled):,}, such as {labelled[0]}"))
    return rows


def headline(report: Report) -> str:
    failed = len(report["failed"])
    return counted(report["count"], "image") + (f", and {failed:,} that failed" if failed else "")
