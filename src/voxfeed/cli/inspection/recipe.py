"""The lines of Python that load what was inspected. A pattern is printed only after it has been tried."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import voxfeed as vf
from voxfeed.cli.inspection.items import Found, Item, Source, path_of
from voxfeed.cli.inspection.pairing import suffix_of
from voxfeed.datasets.records.patterns import Pattern
from voxfeed.errors import VoxfeedError
from voxfeed.io.paths import is_url, split_mark
from voxfeed.memory.sizes import MIB

_MOST_LISTED = 20
_WHOLE_BYTES = 64 * MIB
_TOKEN = re.compile(r"[^\W_]+|[\W_]")
Patterns = dict[str, str]


def recipe(found: Found, options: dict[str, Any]) -> str:
    items = [item for item in found.items if not item.error]
    if not items:
        return ""
    arguments = "".join(f", {name}={value!a}" for name, value in options.items())
    volumes = [item.volume for item in items if item.volume is not None]
    lines = ["import voxfeed as vf", ""]
    if len(found.items) == 1 and not found.patterns:
        has_label = items[0].label is not None
        lines.append(f"image = vf.open({_typed(items[0].source)}{arguments})")
        if has_label:
            lines.append(f"label = vf.open({_typed(items[0].label_source)}, label_map=True)")
        lines.append("dataset = vf.Dataset([{'image': image" + ", 'label': label" * has_label + "}])")
    else:
        # A set's options would apply to its label maps too, which were opened without them.
        has_label = not options and 2 * sum(item.label is not None for item in items) >= len(items)
        source, has_label = _source_lines(items, found.patterns, has_label, options, arguments)
        lines += source
    return "\n".join([*lines, *_loader_lines(volumes, [item.label for item in items] if has_label else [])])


def _loader_lines(images: list[vf.Volume], labels: list[vf.Volume | None]) -> list[str]:
    fields = [images, [label for label in labels if label is not None]]
    lines = []
    ragged = "pad" if any(len({volume.shape for volume in field}) > 1 for field in fields) else None
    if any(len({(volume.ndim, volume.shape[0], volume.dtype) for volume in field}) > 1 for field in fields):
        ragged = "list"
    largest = max(4 * math.prod(image.shape) for image in images)
    if len({image.ndim for image in images}) == 1 and (largest > _WHOLE_BYTES or len(images) == 1):
        most = (32, 128, 128) if images[0].ndim == 4 else (256, 256)
        size = tuple(map(min, most, *(image.shape[1:] for image in images)))
        foreground = ", foreground='label', foreground_share=0.5" if labels else ""
        lines.append(f"dataset = dataset.patches({size}, per_volume=20{foreground})")
        ragged = ragged if ragged == "list" else None
    ragged_text = f", ragged={ragged!r}" if ragged else ""
    return [*lines, f"loader = vf.DataLoader(dataset, batch_size=2, shuffle=True{ragged_text})"]


def _short(path: str) -> str:
    """Relative where that is below the current folder, and cannot be taken for a home folder."""
    relative = os.path.relpath(path)
    return path if is_url(path) or relative.startswith(("..", "~")) else relative


def _typed(source: Source | None) -> str:
    if isinstance(source, str) and split_mark(source)[1]:  # its password or query is never printed
        return f"input({f'The full URL of {split_mark(source)[0]}: '!r})"
    return repr(_short(source) if isinstance(source, str) else [_short(path) for path in source or ()])


def _source_lines(
    items: list[Item], given: Patterns, has_label: bool, options: dict[str, Any], arguments: str
) -> tuple[list[str], bool]:
    """Tries a pattern for all, then a list if that is short, then a pattern for the commonest layout."""
    chosen = [item for item in items if item.label is not None or not has_label]
    layouts = [(item.path.count(os.sep), suffix_of(item.path)) for item in chosen]
    commonest = max(set(layouts), key=lambda layout: (layouts.count(layout), layout))
    alike = [item for item, layout in zip(chosen, layouts, strict=True) if layout == commonest]
    attempts = [(chosen, has_label)] + [(alike, has_label), (alike, False)] * (len(chosen) > _MOST_LISTED)
    for part, labelled in attempts:
        candidates = list(_candidates(part, given, labelled))
        # With the label's pattern first, images without one are not found at all.
        candidates += [(dict(reversed(patterns.items())), root) for patterns, root in candidates if labelled]
        for patterns, root in candidates:
            if (extras := _extras(patterns, root, part, options)) is not None:
                where = f", root={_short(root)!r}" * (_short(root) != ".") + ", label_maps=['label']" * labelled
                lines = [f"patterns = {patterns!r}", f"dataset = vf.from_files(patterns{where}{arguments})"]
                if extras:
                    fields = _fields(patterns)
                    lines.append(f"left_out = {[extra if len(fields) > 1 else extra[0] for extra in extras]!r}")
                    key = ", ".join(f"record[{field!r}]" for field in fields)
                    key = f"({key})" if len(fields) > 1 else key
                    lines.append(f"dataset = dataset.filter(lambda record: {key} not in left_out)")
                comments = _coverage(part, items) + ["# No one pattern fits the label maps."] * (labelled < has_label)
                return comments + lines, labelled
    part = chosen[:_MOST_LISTED]
    rows = [
        f"    {{'image': {_typed(i.source)}" + f", 'label': {_typed(i.label_source)}" * has_label + "}," for i in part
    ]
    opening = "volumes=['image']" + ", label_maps=['label']" * has_label + arguments
    return [*_coverage(part, items), "files = [", *rows, "]", f"dataset = vf.Dataset(files, {opening})"], has_label


def _coverage(part: list[Item], items: list[Item]) -> list[str]:
    return [f"# This covers {len(part):,} of the {len(items):,} images."] * (len(part) < len(items))


def _fields(patterns: Patterns) -> list[str]:
    return Pattern(patterns["image"], "").fields


def _extras(patterns: Patterns, root: str, items: list[Item], options: dict[str, Any]) -> list[tuple] | None:
    """The fields of what the patterns find beyond the items. None if they miss an item, or find too much."""

    def normal(source: Any) -> Any:
        return source and os.path.normpath(path_of(source))

    wanted = {(normal(item.source), normal(item.label_source) if "label" in patterns else None) for item in items}
    try:
        with warnings.catch_warnings(action="ignore"):
            stage = vf.from_files(patterns, root=root, **options)._stage
    except VoxfeedError:
        return None
    extras, fields = [], _fields(patterns)
    for record in map(stage.record, range(len(stage))):
        if (normal(record["image"]), normal(record.get("label") if "label" in patterns else None)) not in wanted:
            extras.append(tuple(record[field] for field in fields))
    return extras if len(stage) - len(extras) == len(items) and len(extras) <= _MOST_LISTED else None


def _candidates(items: list[Item], given: Patterns, has_label: bool) -> Iterator[tuple[Patterns, str]]:
    if given and ("label" in given) >= has_label:
        yield {key: text for key, text in given.items() if key == "image" or has_label}, os.getcwd()
    sources = {"image": [item.source for item in items]}
    if has_label:
        sources["label"] = [item.label_source or "" for item in items]
    if not all(isinstance(source, str) and not is_url(source) for column in sources.values() for source in column):
        return
    root = os.path.commonpath([os.path.dirname(str(path)) for column in sources.values() for path in column])
    names: dict[tuple[str, ...], str] = {}
    patterns = {}
    for key, column in sources.items():
        parts = [os.path.relpath(str(path), root).split(os.sep) for path in column]
        if len(set(map(len, parts))) > 1:
            return
        patterns[key] = "/".join(_generalised(segment, names) for segment in zip(*parts, strict=True))
    yield patterns, root


def _generalised(segment: tuple[str, ...], names: dict[tuple[str, ...], str]) -> str:
    """One level of the paths, with a field for what varies. Parts that vary alike share a field."""

    def literal(text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}")

    if len(set(segment)) == 1:
        return literal(segment[0])
    for values, name in names.items():
        before, _, after = segment[0].partition(values[0])
        if all(text == before + value + after for text, value in zip(segment, values, strict=True)):
            return f"{literal(before)}{{{name}}}{literal(after)}"
    tokens = [_TOKEN.findall(text) for text in segment]
    spare = min(map(len, tokens)) - 1  # a field is never empty
    tail = min(spare, _shared([each[::-1] for each in tokens]))
    head = min(spare - tail, _shared(tokens))
    values = tuple("".join(each[head : len(each) - tail]) for each in tokens)
    name = names[values] = f"id{len(names) + 1}" if names else "id"
    before, after = "".join(tokens[0][:head]), "".join(tokens[0][len(tokens[0]) - tail :])
    return f"{literal(before)}{{{name}}}{literal(after)}"


def _shared(sequences: list[list[str]]) -> int:
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))
