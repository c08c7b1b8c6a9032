"""Which label map belongs to which image, from their names."""

import os
import re

from voxfeed.cli.inspection.items import Item
from voxfeed.formats.stack import is_note
from voxfeed.io.listing import is_clutter

_SUFFIX = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{0,6}(\.gz)?$")
_LABEL = re.compile(
    r"(?<![a-z])(?:(?:ink)?labels?|seg(?:mentation)?s?|gt|ground_?truth|annotations?|masks?)(tr|ts)?(?![a-z])"
)
_IMAGE = re.compile(r"(?<![a-z])(?:images?|imgs?|imaging|(?:surface_)?volumes?|scans?|raw)(tr|ts)?(?![a-z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_FIRST_MODALITY = re.compile(r"_000\d$")  # as nnU-Net names them
Key = tuple[str, ...]


def suffix_of(path: str) -> str:
    found = _SUFFIX.search(path.lower())
    return found.group() if found else ""


def _words(path: str) -> Key:
    """What is left of a path without its suffix and the words for "image" and "label"."""
    stem = _SUFFIX.sub("", path.lower())
    return tuple(_WORD.findall(_IMAGE.sub(r"\1", _LABEL.sub(r"\1", stem))))


def _label_words(path: str) -> int:
    return len(_LABEL.findall(path.lower()))


def labels_near(items: list[Item]) -> list[str]:
    """What is named like a label beside the images, or in a folder such as labels/ beside or below theirs."""
    folders = {os.path.dirname(item.path) for item in items}
    named = [path for folder in folders for path in _entries(folder) if _label_words(os.path.basename(path))]
    above = [path for folder in set(map(os.path.dirname, folders)) for path in _entries(folder)]
    inside = [_entries(path) for path in {*named, *above} if _label_words(os.path.basename(path))]
    return sorted({*named, *(path for paths in inside for path in paths)})


def _entries(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if not is_clutter(name) and not is_note(name)]
    except OSError:
        return []


def pair(items: list[Item], candidates: list[str], guessing: bool) -> set[str]:
    """Gives each image the best label map that fits it, and returns all that fit any.

    A guessed one must have "label", "mask" or the like in its path, where its image has not.
    """

    def key(path: str) -> Key:
        return _words(path if guessing else os.path.relpath(path, roots[path in wanted]))

    wanted = set(candidates)
    roots = [_root([item.path for item in items]), _root(candidates)]
    by_key: dict[Key, list[str]] = {}
    # Beside inklabels.png, mask.png marks where there is data.
    for path in sorted(wanted, key=lambda path: ("mask" in os.path.basename(path).lower(), path)):
        if not guessing or _label_words(path):
            by_key.setdefault(key(path), []).append(path)
    fitting: set[str] = set()
    for item in items:
        own = key(item.path) if guessing else _words(os.path.relpath(item.path, roots[0]))
        stem = _SUFFIX.sub("", item.path.lower())
        # case_7_t1 and case_7_0000 go with case_7_seg, but case_7_2 does not.
        has_modality = _FIRST_MODALITY.search(stem) or re.search(
            r"[-_/](t[12][a-z]{0,2}|flair|ct|mri?|pet|adc|dwi)$", stem
        )
        keys = [own, own[: -len(_WORD.findall(has_modality.group()))]] if has_modality else [own]
        for path in (path for each in keys for path in by_key.get(each, ())):
            if not guessing or _label_words(path) > _label_words(item.path):
                item.label_source, item.is_label_guessed = item.label_source or path, guessing
                fitting.add(path)
    return fitting


def _root(paths: list[str]) -> str:
    return os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else os.sep
