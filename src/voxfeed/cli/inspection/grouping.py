"""Files whose names say that they are the channels or planes of one image."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from voxfeed.cli.inspection.items import CUT, Item, Part, files_in, open_parts
from voxfeed.cli.inspection.naming import MODALITY, VOLUME_SUFFIXES, label_words, suffix_of, without_suffix, words_of
from voxfeed.errors import VoxfeedError
from voxfeed.formats.numbering import check_numbering
from voxfeed.io.listing import natural_key

_COLOURS = ("red", "green", "blue", "yellow", "nir")
_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A lone p is as often a patient, so it counts only as Opera writes it.
_PLANE = r"(?P<plane>(?<![a-z])(?:z|plane)[-_]?\d+|(?<=\d)p\d+(?=[-_]?ch\d))"
# What changes with the channel and names no image: ImageXpress's identifier, and Yokogawa's action.
_OTHER = rf"(?P<other>{_GUID}$(?<=w\d.{{36}})|(?<=\d)a\d+(?=z\d+c\d))"
_LEAST_SHARE, _PROBES = 0.7, 5
Images = dict[str, dict[str, list["_File"]]]  # by stem, then by channel


class _File(NamedTuple):
    path: str
    stem: str
    channel: str
    cut: str


def _is_joined(images: Images) -> bool:
    """Whether there is more to it than the one stack of a folder."""
    if 2 * sum(len(channels) > 1 for channels in images.values()) >= len(images):
        return True
    stacks = [stem for stem, channels in images.items() if any(len(files) > 1 for files in channels.values())]
    return len(stacks) > len(set(map(os.path.dirname, stacks)))


def _is_nnunet(images: Images) -> bool:
    """The same four digits also number cases and slices."""
    stem = next(iter(images))
    folder, name = os.path.split(stem)
    if 2 * sum("0000" in channels for channels in images.values()) <= len(images):
        return False
    are_cases = len({words_of(os.path.basename(stem)) for stem in images}) > 1
    if split := re.fullmatch("images(tr|ts|val?)", os.path.basename(folder), re.IGNORECASE):
        return are_cases or os.path.exists(os.path.join(os.path.dirname(folder), f"labels{split[1]}", name))
    return are_cases and suffix_of(stem) in VOLUME_SUFFIXES and max(map(len, images.values())) <= 8


class _Rule(NamedTuple):
    pattern: str
    needed: tuple[str, ...]
    holds: Callable[[Images], bool] = _is_joined


# In the order of trial. A lone c is as often a column or a well, so it counts only beside a plane.
_RULES = (
    _Rule(r"_(?P<channel>00[01]\d)$", ("channel",), _is_nnunet),
    _Rule(rf"{_PLANE}|{_OTHER}|(?<![a-z])(?P<channel>(?:channel|ch)[-_]?\d+|w\d(?={_GUID}|\D|$))", ("channel",)),
    _Rule(rf"{_PLANE}|{_OTHER}|(?<![a-z])(?P<channel>c\d+)(?!\d|.*(?<![a-z])c\d)", ("channel", "plane")),
    _Rule(rf"{_PLANE}|(?:^|[-_. ])(?P<channel>{MODALITY}|{'|'.join(_COLOURS)}|dapi|[gry]fp|cy[357])$", ("channel",)),
    _Rule(_PLANE, ("plane",)),
)


def group(folders: Sequence[Sequence[str]], options: dict[str, Any]) -> tuple[list[Item], list[str]]:
    """The images that several of these files make, and why any that seemed to were left apart."""
    items: list[Item] = []
    notes: list[str] = []
    # The files of an OME set name each other.
    folders = [[path for path in files if not suffix_of(path).startswith(".ome")] for files in folders]
    for rule in _RULES:
        images: Images = {}
        for files in folders:
            for file in _parsed_folder(rule, files):
                images.setdefault(file.stem, {}).setdefault(file.channel, []).append(file)
        if not images or not rule.holds(images):
            continue
        joined = [_item(stem, channels, options) for stem, channels in images.items()]
        errors = [_refusal(item, options) for item in joined[:: 1 + len(joined) // (_PROBES + 1)]]
        if 2 * errors.count(None) < len(errors):
            notes.append(f"Files that are named like parts of one image do not join: {next(filter(None, errors))}")
            continue
        items += joined
        taken = {path for item in joined for path in files_in(item.parts)}
        folders = [[path for path in files if path not in taken] for files in folders]
    return items, notes


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(os.path.dirname(path), []).append(path)
    return folders


def _parsed_folder(rule: _Rule, paths: Sequence[str]) -> list[_File]:
    """None of its files, unless the rule fits most, label maps aside."""
    parsed = {path: _parsed(rule, path) for path in paths}
    counted = [path for path in paths if not label_words(os.path.basename(path))] or paths
    if sum(parsed[path] is not None for path in counted) < _LEAST_SHARE * len(counted):
        return []
    return [file for file in parsed.values() if file]


def _parsed(rule: _Rule, path: str) -> _File | None:
    folder, name = os.path.split(path)
    found = list(re.finditer(rule.pattern, without_suffix(name), re.IGNORECASE))
    kinds = [str(match.lastgroup) for match in found]
    if len(set(kinds)) < len(kinds) or not set(rule.needed) <= set(kinds):
        return None
    stem = cut = channel = ""
    at = 0
    for match, kind in zip(found, kinds, strict=True):
        if kind == "channel":
            channel = text = match[kind]
        else:
            text = "*" if re.fullmatch(_GUID, match[kind], re.IGNORECASE) else match[kind].rstrip("0123456789") + "*"
        stem += name[at : match.start()]
        cut += name[at : match.start(kind)] + CUT + text + CUT
        at = match.end()
    return _File(path, os.path.join(folder, stem + name[at:]), channel, os.path.join(folder, cut + name[at:]))


def _item(stem: str, channels: dict[str, list[_File]], options: dict[str, Any]) -> Item:
    def place(name: str) -> tuple:
        return (*_COLOURS, name.lower()).index(name.lower()), natural_key(name)

    parts, error = [], None
    for name in sorted(channels, key=place):
        paths = sorted((file.path for file in channels[name]), key=natural_key)
        parts.append(Part(tuple(paths) if len(paths) > 1 else paths[0], name, channels[name][0].cut))
        try:  # a list of files is stacked as it is
            check_numbering(parts[-1].path, paths, options.get("allow_uneven", False))
        except VoxfeedError as hole:
            error = str(hole)
    return Item(tuple(parts), is_wanted=False, stem=stem, error=error)


def _refusal(item: Item, options: dict[str, Any]) -> str | None:
    try:
        open_parts(item.parts, **options)
    except VoxfeedError as error:
        return str(error)
    return None


def what_was_joined(item: Item) -> str | None:
    names, first = [part.name for part in item.parts], item.parts[0]
    ways = [f"those named {', '.join(names)} as its channels, in that order"] * (len(names) > 1)
    if first.cut and not isinstance(first.source, str):
        ways.append(f"those that fit {os.path.basename(first.path)} as its slices")
    if not ways:
        return None
    return f"Several files were taken for one image: {', and '.join(ways)}. If they are separate images, add --each."
