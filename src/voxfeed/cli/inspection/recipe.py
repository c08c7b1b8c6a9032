"""The lines of Python that load what was inspected. A pattern is printed only after it has been tried."""

import itertools
import math
import os
import pprint
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import voxfeed as vf
from voxfeed.cli.inspection.items import CUT, Found, Item, Part, Source
from voxfeed.cli.inspection.naming import suffix_of, words_of
from voxfeed.datasets.records.patterns import Pattern
from voxfeed.datasets.wording import printable
from voxfeed.errors import VoxfeedError
from voxfeed.io.paths import common_path, is_url, relative_path, split_mark
from voxfeed.memory.sizes import MIB

_MOST_LISTED, _MOST_SPELLED_OUT = 20, 4
_WHOLE_BYTES = 64 * MIB
_TOKEN = re.compile(r"[^\W_]+|[\W_]")
Patterns = dict[str, list[str]]
Names = dict[tuple[str, ...], str]  # of the fields, by their values


def recipe(found: Found, options: dict[str, Any]) -> str:
    items = [item for item in found.items if not item.error]
    if not items:
        return ""
    arguments = "".join(f", {name}={value!a}" for name, value in options.items())
    volumes = [item.volume for item in items if item.volume is not None]
    lines = ["import voxfeed as vf", ""]
    if len(found.items) == 1 and not found.patterns:
        has_label = items[0].label is not None
        lines += _assumed(items[0], has_label)
        lines.append(f"image = {_opened(items[0].parts, arguments, items[0].finest)}")
        if has_label:
            lines.append(f"label = {_opened(items[0].label_parts, ', label_map=True')}")
        lines.append("dataset = vf.Dataset([{'image': image" + ", 'label': label" * has_label + "}])")
        lines += _label_following(items, has_label)
    else:
        # A set's options would apply to its label maps too, which were opened without them.
        has_label = not options and _is_mostly_labelled(items)
        source, has_label = _source_lines(items, found.patterns, has_label, options, arguments)
        lines += source
    return "\n".join([*lines, *_loader_lines(volumes, [item.label for item in items] if has_label else [])])


def _is_mostly_labelled(items: list[Item]) -> bool:
    """A test set is often larger than the training set, and comes without labels."""
    root = common_path([os.path.dirname(item.path) for item in items])
    counted = [i for i in items if i.label or {"ts", "test"}.isdisjoint(words_of(relative_path(i.path, root)))]
    return 2 * sum(item.label is not None for item in counted) >= max(1, len(counted))


def _assumed(first: Item, has_label: bool) -> list[str]:
    said = []
    if len(first.parts) > 1:
        said.append(f"the files named {', '.join(part.name for part in first.parts)} are an image's channels")
    if first.finest:
        said.append(f"they lie on different grids, and all goes on that of {first.finest.name}, by the affines")
    if "*" in first.parts[0].cut and not isinstance(first.parts[0].source, str):
        said.append("the files that differ at * are its slices")
    if has_label and len(first.label_parts) > 1:
        said.append(f"each of an image's {len(first.label_parts)} label maps is one channel of its label")
    if has_label and first.is_label_guessed:
        said.append("images and label maps go together by their names")
    return [f"# {printable(first.assumed)}"] * bool(first.assumed) + [f"# Assumed: {clause}." for clause in said]


def _loader_lines(images: list[vf.Volume], labels: list[vf.Volume | None]) -> list[str]:
    fields = [images, [label for label in labels if label is not None]]
    lines = []
    ragged = "pad" if any(len({volume.shape for volume in field}) > 1 for field in fields) else None
    if any(len({(volume.ndim, volume.shape[0], volume.dtype) for volume in field}) > 1 for field in fields):
        ragged = "list"
    largest = max(4 * math.prod(image.shape) for field in fields for image in field)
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
    relative = relative_path(path, os.getcwd())
    return path if is_url(path) or relative.startswith(("..", "~")) else relative


def _typed(source: Source) -> str:
    if isinstance(source, str) and split_mark(source)[1]:  # its password or query is never printed
        return f"input({f'The full URL of {split_mark(source)[0]}: '!r})"
    return repr(_short(source) if isinstance(source, str) else [_short(path) for path in source])


def _opened(parts: Sequence[Part], arguments: str, finest: Part | None = None) -> str:
    if len(parts) == 1:
        return f"vf.open({_typed(parts[0].source)}{arguments})"
    each, sources = f"vf.open(source{arguments})", ", ".join(_typed(part.source) for part in parts)
    if finest:
        each = f"vf.Resample(like={_opened([finest], arguments)})({each})"
    return f"vf.concat([{each} for source in [{sources}]])"


def _label_following(items: list[Item], has_label: bool) -> list[str]:
    return ["dataset = dataset.map(vf.Resample(like='image'))"] * (has_label and any(item.finest for item in items))


def _source_lines(
    items: list[Item], given: dict[str, str], has_label: bool, options: dict[str, Any], arguments: str
) -> tuple[list[str], bool]:
    """Tries a pattern for all, then a list if that is short, then a pattern for the commonest layout."""
    chosen = [item for item in items if item.label is not None or not has_label]
    layouts = [(item.path.count(os.sep), suffix_of(item.path), len(item.parts)) for item in chosen]
    commonest = max(set(layouts), key=lambda layout: (layouts.count(layout), layout))
    alike = [item for item, layout in zip(chosen, layouts, strict=True) if layout == commonest]
    attempts = [(chosen, has_label)] + [(alike, has_label), (alike, False)] * (len(chosen) > _MOST_LISTED)
    for part, labelled in attempts:
        if lines := _pattern_lines(part, given, labelled, options, arguments):
            comments = _coverage(part, items) + ["# No one pattern fits the label maps."] * (labelled < has_label)
            return comments + _assumed(part[0], labelled) + lines, labelled
    part = chosen[:_MOST_LISTED]

    def field(parts: Sequence[Part], arguments: str, finest: Part | None = None) -> str:
        return _typed(parts[0].source) if len(parts) == 1 else _opened(parts, arguments, finest)

    rows = []
    for item in part:
        label = f", 'label': {field(item.label_parts, '')}" if has_label else ""
        rows.append(f"    {{'image': {field(item.parts, arguments, item.finest)}{label}}},")
    opening = "volumes=['image']" + ", label_maps=['label']" * has_label + arguments
    comments = _coverage(part, items) + _assumed(part[0], has_label)
    lines = [*comments, "files = [", *rows, "]", f"dataset = vf.Dataset(files, {opening})"]
    return lines + _label_following(part, has_label), has_label


def _pattern_lines(
    items: list[Item], given: dict[str, str], has_label: bool, options: dict[str, Any], arguments: str
) -> list[str] | None:
    for patterns, root, names in _candidates(items, given, has_label):
        rest = f", root={_short(root)!r}" * (_short(root) != ".") + ", label_maps=['label']" * has_label + arguments
        fields = Pattern(patterns["image"][0], "").fields
        # With the label's pattern first, images without one are not found at all.
        for ordered in [patterns] + [dict(reversed(patterns.items()))] * has_label:
            extras = _extras(partial(vf.from_files, ordered, root=root, **options), fields, items, has_label)
            if extras is not None:
                return _spelled(
                    ordered, items, [f"dataset = vf.from_files(patterns{rest})", *_filter_lines(extras, fields)]
                )
        # from_files refuses a set in which one image lacks a channel or a structure.
        rows = {name: list(values) for values, name in names.items()}
        from_table = partial(vf.from_table, rows, patterns, root=root, **options)
        if rows and max(map(len, patterns.values())) > 1 and _extras(from_table, fields, items, has_label) == []:
            source = [f"dataset = vf.from_table(rows, patterns{rest})"]
            return [f"rows = {_wrapped(rows)}", *_spelled(patterns, items, source)]
    return None


def _wrapped(value: Any) -> str:
    return pprint.pformat(value, width=100, compact=True, sort_dicts=False)


def _spelled(patterns: Patterns, items: list[Item], source: list[str]) -> list[str]:
    """The patterns, the source, and the joining of channels, of which each is a field until then.

    A long list of patterns is written as the names in which they differ.
    """
    lines, entries, names = [], [], [part.name for part in items[0].parts]
    channels = repr(names)
    for key, texts in patterns.items():
        if len(texts) > _MOST_SPELLED_OUT:
            before, words, after = _differences(texts)
            variable, each = "channels" if key == "image" else "structures", f"{before!r} + name + {after!r}"
            lines.append(f"{variable} = {_wrapped(list(words))}")
            if key == "image":
                names, channels = list(words), variable
                entries.append(f"**{{name: {each} for name in {variable}}}")
            else:
                entries.append(f"{key!r}: [{each} for name in {variable}]")
        elif key == "image" and len(texts) > 1:
            entries += [f"{name!r}: {text!r}" for name, text in zip(names, texts, strict=True)]
        else:
            entries.append(f"{key!r}: {texts[0] if len(texts) == 1 else texts!r}")
    lines += [f"patterns = {{{', '.join(entries)}}}", *source]
    if len(names) == 1:
        return lines
    finest = next((names[item.parts.index(item.finest)] for item in items if item.finest), None)
    resampling = f"vf.Resample(like={finest!r}), " * (finest is not None)
    return [*lines, f"dataset = dataset.map({resampling}vf.Concat({channels}, into='image'))"]


def _filter_lines(extras: list[tuple], fields: list[str]) -> list[str]:
    if not extras:
        return []
    key = ", ".join(f"record[{field!r}]" for field in fields)
    return [
        f"left_out = {[extra if len(fields) > 1 else extra[0] for extra in extras]!r}",
        f"dataset = dataset.filter(lambda record: {f'({key})' if len(fields) > 1 else key} not in left_out)",
    ]


def _coverage(part: list[Item], items: list[Item]) -> list[str]:
    why = ": those that have a label map" * (part == [item for item in items if item.label is not None])
    return [f"# This covers {len(part):,} of the {len(items):,} images{why}."] * (len(part) < len(items))


def _extras(make: Callable[[], Any], fields: list[str], items: list[Item], has_label: bool) -> list[tuple] | None:
    """The fields of what a dataset holds beyond the items. None if it misses an item, or holds too much."""

    def normal(source: Source) -> Source:
        return os.path.normpath(source) if isinstance(source, str) else source

    def listed(value: Any) -> list[Source]:
        return value if isinstance(value, list) else [value]

    # A stack goes by its files, its glob or its folder.
    wanted = [item.parts + item.label_parts * has_label for item in items]
    spellings = [[{normal(part.source), normal(part.path)} for part in parts] for parts in wanted]
    by_first = {first: each for each in spellings for first in each[0]}
    try:
        with warnings.catch_warnings(action="ignore"):
            stage = make()._stage
    except VoxfeedError:
        return None
    extras = []
    for record in map(stage.record, range(len(stage))):
        sources = list(map(normal, listed(record["image"]) + (listed(record["label"]) if has_label else [])))
        expected = by_first.get(sources[0], [])
        if len(expected) != len(sources) or not all(map(set.__contains__, expected, sources)):
            extras.append(tuple(record[field] for field in fields))
    return extras if len(stage) - len(extras) == len(items) and len(extras) <= _MOST_LISTED else None


def _candidates(items: list[Item], given: dict[str, str], has_label: bool) -> Iterator[tuple[Patterns, str, Names]]:
    if given and ("label" in given) >= has_label:
        yield {key: [text] for key, text in given.items() if key == "image" or has_label}, os.getcwd(), {}
    rows = {"image": [item.parts for item in items]} | ({"label": [i.label_parts for i in items]} if has_label else {})
    every = [part for column in rows.values() for parts in column for part in parts]
    if any(is_url(part.source) or not (part.cut or isinstance(part.source, str)) for part in every):
        return
    if any(len(set(map(len, column))) > 1 for column in rows.values()):
        return
    root = common_path([os.path.dirname(part.path) for part in every])
    names: Names = {}
    patterns: Patterns = {key: [] for key in rows}
    for key, column in rows.items():
        for parts in zip(*column, strict=True):
            levels = [(part.cut or part.path)[len(root) :].lstrip(os.sep).split(os.sep) for part in parts]
            pieces = [[name.split(CUT) for name in path] for path in levels]
            if len({tuple(map(len, path)) for path in pieces}) > 1:
                return
            segments = (zip(*level, strict=True) for level in zip(*pieces, strict=True))
            patterns[key].append("/".join("".join(_generalised(texts, names) for texts in one) for one in segments))
    yield patterns, root, names


def _generalised(texts: tuple[str, ...], names: Names) -> str:
    """One piece of the paths, with a field for what varies. Pieces that vary alike share a field."""

    def literal(text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}")

    if len(set(texts)) == 1:
        return literal(texts[0])
    for values, name in names.items():
        before, _, after = texts[0].partition(values[0] or CUT)
        if all(text == before + value + after for text, value in zip(texts, values, strict=True)):
            return f"{literal(before)}{{{name}}}{literal(after)}"
    before, values, after = _differences(texts)
    name = names.setdefault(values, f"id{len(names) + 1}" if names else "id")
    return f"{literal(before)}{{{name}}}{literal(after)}"


def _differences(texts: Sequence[str]) -> tuple[str, tuple[str, ...], str]:
    """The words with which all start, what each has between, and the words with which all end."""
    tokens = [_TOKEN.findall(text) for text in texts]
    spare = max(0, min(map(len, tokens)) - 1)  # a field is never empty
    tail = min(spare, _shared([each[::-1] for each in tokens]))
    head = min(spare - tail, _shared(tokens))
    values = tuple("".join(each[head : len(each) - tail]) for each in tokens)
    return "".join(tokens[0][:head]), values, "".join(tokens[0][len(tokens[0]) - tail :])


def _shared(sequences: list[list[str]]) -> int:
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))
