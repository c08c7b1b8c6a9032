"""Which label maps belong to which image, from their names."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from voxfeed.cli.inspection.items import Item, Part
from voxfeed.cli.inspection.naming import (
    MODALITY,
    VOLUME_SUFFIXES,
    Words,
    label_words,
    suffix_of,
    without_suffix,
    words_of,
)
from voxfeed.formats.dicom.finding import holds_dicom
from voxfeed.formats.numbering import name_pattern
from voxfeed.formats.stack import is_note
from voxfeed.formats.zarr_tree import is_store
from voxfeed.io.listing import is_clutter, natural_key
from voxfeed.io.paths import common_path, relative_path

# case_7_t1 and case_7_0000 go with case_7_seg, but case_7_2 does not.
_LAST_MODALITY = re.compile(rf"(?:_000\d|(?:^|[-_/\\])(?:{MODALITY}))$")
_SPLITS = {"tr", "ts", "va", "val", "train", "test"}


def labels_near(items: list[Item]) -> list[str]:
    """What is named like a label beside the images, or in a folder such as labels/ beside or below theirs."""
    folders = {os.path.dirname(item.path) for item in items}
    named = [path for folder in folders for path in _entries(folder) if label_words(os.path.basename(path))]
    above = [path for folder in set(map(os.path.dirname, folders)) for path in _entries(folder)]
    inside = [_entries(path) for path in {*named, *above} if label_words(os.path.basename(path))]
    return sorted({*named, *(path for paths in inside for path in paths)})


def _entries(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if not is_clutter(name) and not is_note(name)]
    except OSError:
        return []


def pair(items: list[Item], candidates: list[Item], guessing: bool) -> list[Item]:
    """Gives each image the best label map that fits it, or one for each structure. Returns all that fit any.

    A guessed one must have "label", "mask" or the like in its path, where its image has not.
    """
    image_root, label_root = _root(items), _root(candidates)
    if guessing:
        image_root = label_root = _root(items + candidates)
    owners: dict[Words, list[Item]] = {}
    for item in items:
        for key in dict.fromkeys(_keys(item, image_root)):
            owners.setdefault(key, []).append(item)
    whole: dict[Item, list[Item]] = {}
    structures: dict[Item, dict[Item, str]] = {}
    # Beside inklabels.png, mask.png marks where there is data.
    for label in sorted(candidates, key=lambda label: ("mask" in os.path.basename(label.path).lower(), label.path)):
        if guessing and not label_words(label.path):
            continue
        for name, key in _readings(words_of(relative_path(label.stem or label.path, label_root))):
            fits = [item for item in owners.get(key, ()) if not guessing or _is_label_of(label, item)]
            for item in fits:
                if not name:
                    whole.setdefault(item, []).append(label)
                elif len(label.parts) == 1:
                    structures.setdefault(item, {})[label] = name
            if fits:
                break
    fitting = []
    for item in items:
        named = _largest_family(structures.get(item, {}))
        folders = {os.path.dirname(label.path) for label in named}
        best = next((label for label in whole.get(item, ()) if label.path not in folders), None)
        if best:
            item.label_parts = best.parts
        elif named:
            parts = [label.parts[0]._replace(name=name) for label, name in named.items()]
            item.label_parts = tuple(sorted(parts, key=lambda part: natural_key(part.name)))
        item.is_label_guessed = guessing
        fitting += [*whole.get(item, ()), *structures.get(item, ())]
    return fitting


def _is_label_of(label: Item, item: Item) -> bool:
    return label_words(label.path) > label_words(item.path)


def _keys(item: Item, root: str) -> Iterator[Words]:
    for path in filter(None, [item.stem, *(part.path for part in item.parts)]):
        relative = relative_path(path, root)
        yield (words := words_of(relative))
        if modality := _LAST_MODALITY.search(without_suffix(relative).lower()):
            yield words[: -len(words_of(modality.group()))]


def _readings(words: Words) -> Iterator[tuple[str, Words]]:
    """A label's words as they are, then less each run that could name a structure, such as rib_left_4."""
    yield "", words
    for start in reversed(range(len(words))):
        for stop in range(start + 1, len(words) + 1):
            run = words[start:stop]
            if run[0].isalpha() and _SPLITS.isdisjoint(run) and (stop == len(words) or "".join(run).isalpha()):
                yield "_".join(run), words[:start] + words[stop:]


def _largest_family(named: dict[Item, str]) -> dict[Item, str]:
    """Those that lie as most do. None if they are the slices of one label map."""
    if not named:
        return {}
    depth = Counter(label.path.count(os.sep) for label in named).most_common(1)[0][0]
    family = {label: name for label, name in named.items() if label.path.count(os.sep) == depth}
    paths = [label.path for label in family]
    if suffix_of(paths[0]) in VOLUME_SUFFIXES:
        return family
    is_numbered = len(paths) > 1 and 2 * len(set(map(name_pattern, family.values()))) <= len(paths)
    return {} if is_numbered or is_store(os.path.dirname(paths[0])) or holds_dicom(paths) else family


def _root(items: list[Item]) -> str:
    return common_path([os.path.dirname(item.path) for item in items]) if items else os.sep


def usual_names(every: list[tuple[Part, ...]]) -> list[str]:
    """The names of the channels or structures that at least half have."""
    counts = Counter(part.name for parts in every for part in parts)
    return [name for name, count in counts.items() if name and 2 * count >= len(every)]
