"""From what the user typed to a list of images: one volume, or a set of them."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import voxfeed as vf
from voxfeed.cli.inspection.grouping import by_folder, group, what_was_joined
from voxfeed.cli.inspection.items import Found, Item, Part, Source, files_in
from voxfeed.cli.inspection.naming import label_words, suffix_of
from voxfeed.cli.inspection.pairing import labels_near, pair, usual_names
from voxfeed.cli.inspection.radiographs import apart
from voxfeed.datasets.records.locating import discover, locate
from voxfeed.datasets.records.patterns import Pattern, list_folder
from voxfeed.datasets.wording import counted, listed
from voxfeed.errors import MissingFileError, ReadError, UsageError, VoxfeedError
from voxfeed.formats.dicom.finding import holds_dicom
from voxfeed.formats.numbering import name_pattern
from voxfeed.formats.sources import source_at
from voxfeed.formats.stack import is_note
from voxfeed.formats.zarr_tree import is_store
from voxfeed.io.listing import is_clutter, natural_key, visible_files, visible_folders
from voxfeed.io.paths import absolute, is_url

_FIELD = re.compile(r"\{[^{}]+\}")
_PROBES, _LEAST_SET = 5, 8
_AS_SLICES = "The 2D files of a folder were taken as the slices of one volume. If they are separate images, add --each."


def find(targets: list[str], label: str | None, options: dict[str, Any], each: bool) -> Found:
    targets = [os.path.expanduser(target) for target in targets]
    if len(targets) == 1 and _has_fields(targets[0]):
        found = _by_pattern(targets[0], label if label and _has_fields(label) else None)
    elif label and _has_fields(label):
        raise UsageError(f"--label {label} has fields, so give the images as a pattern too, as in 'images/{{id}}.nii'.")
    else:
        found = _Search(options, each).run(targets)
    if not found.items:
        raise ReadError(f"{targets[0]}: holds no image. Check the path.")
    fitting: list[Item] = []
    if label is None:
        fitting = pair(found.items, _possible_labels(found.items, each), guessing=True)
    elif not _has_fields(label):
        labels = _Search({}, each).run([os.path.expanduser(label)]).items
        if len(found.items) == len(labels) == 1:
            found.items[0].label_parts = labels[0].parts
        else:
            pair(found.items, labels, guessing=False)
            if not any(item.label_parts for item in found.items):
                raise UsageError(f"No name in --label {label} fits an image's. Give both as patterns with {{fields}}.")
    _leave_out_labels(found, fitting)
    _leave_out_strays(found)
    _agree_on_channels(found)
    _agree_on_structures(found)
    found.notes += dict.fromkeys(item.assumed for item in found.items if item.assumed)
    return found


def _possible_labels(items: list[Item], each: bool) -> list[Item]:
    known = {path for item in items for path in files_in(item.parts)}
    near = [path for path in labels_near(items) if path not in known]
    joined = [] if each else group(list(by_folder(near).values()), {})[0]
    known = {path for item in joined for path in files_in(item.parts)}
    return items + joined + [Item.of(path) for path in near if path not in known]


def _leave_out_labels(found: Found, fitting: list[Item]) -> None:
    """They are no images, and neither is a folder of them that looked like a stack."""
    used = {path for item in found.items if item.label_parts != item.parts for path in files_in(item.label_parts)}
    others = {path for label in fitting for path in files_in(label.parts)} - used
    folders = set(map(os.path.dirname, used))
    if spare := sorted(path for path in others - folders if os.path.dirname(path) not in used):
        found.notes.append(f"There are further label maps, such as {spare[0]}. --label picks one.")
    labels = used | others
    found.items = [
        item
        for item in found.items
        if labels.isdisjoint(files_in(item.parts)) and (item.label_parts or item.path not in folders)
    ]


def _leave_out_strays(found: Found) -> None:
    """Where names tell label maps from images, those whose image is missing are no images either."""
    guessed = [label_words(item.path) for item in found.items if item.label_parts and item.is_label_guessed]
    most = max(guessed, default=math.inf)
    if strays := [item.path for item in found.items if label_words(item.path) > most]:
        found.notes.append(f"Left out {counted(len(strays), 'label map')} without an image, such as {strays[0]}.")
        found.items = [item for item in found.items if label_words(item.path) <= most]


def _agree_on_channels(found: Found) -> None:
    """A channel must mean the same in every sample. A folder of several images may be a set of its own."""
    joined = [item for item in found.items if item.parts[0].name]
    counts = Counter(os.path.dirname(item.path) for item in joined)
    sets: dict[str, list[Item]] = {}
    for item in joined:
        folder = os.path.dirname(item.path)
        sets.setdefault(folder if counts[folder] >= _LEAST_SET else "", []).append(item)
    spare = set()
    for items in sets.values():
        names = usual_names([item.parts for item in items])
        for item in items if names else ():
            if missing := _missing(item.parts, names):
                item.error = f"unlike most images, it has no file for {missing}. Add it, or give --each."
            else:
                spare |= {part.name for part in item.parts} - set(names)
                item.parts = tuple(part for part in item.parts if part.name in names)
    if note := next(filter(None, (what_was_joined(item) for item in found.items if not item.error)), None):
        found.notes.append(note)
    if spare:
        found.notes.append(f"Left out the channels that few images have: {listed(sorted(spare), len(spare))}.")


def _agree_on_structures(found: Found) -> None:
    labelled = [item for item in found.items if item.label_parts]
    names = usual_names([item.label_parts for item in labelled])
    spare = set()
    for item in labelled:
        if not item.label_parts[0].name and not names:
            continue
        spare |= {part.name for part in item.label_parts} - {"", *names}
        if missing := _missing(item.label_parts, names):
            found.notes.append(f"{item.path} has no label map for {missing}, so it counts as unlabelled.")
        item.label_parts = () if missing else tuple(part for part in item.label_parts if part.name in names)
    if len(names) > 1:
        found.notes.append(
            f"An image's {counted(len(names), 'label map')} were taken for one structure each, and are the channels of "
            f"its label, in this order: {listed(sorted(names, key=natural_key), len(names))}."
        )
    if spare:
        found.notes.append(f"Left out the label maps that few images have: {listed(sorted(spare), len(spare))}.")


def _missing(parts: tuple[Part, ...], names: list[str]) -> str:
    missing = sorted(set(names) - {part.name for part in parts})
    return listed(missing, len(missing))


def _has_fields(text: str) -> bool:
    return bool(_FIELD.search(text)) and not os.path.lexists(text)


def _by_pattern(text: str, label: str | None) -> Found:
    root = os.path.join(os.getcwd(), "")
    pattern = Pattern(text, root)
    columns = discover(pattern)
    count = min(map(len, columns.values()), default=1)
    located, missing = locate(pattern, columns, count)
    found = Found([Item.of(located[at], error=missing.get(at)) for at in range(count)], patterns={"image": text})
    if label:
        partner = Pattern(label, root)
        if unknown := [name for name in partner.fields if name not in columns]:
            raise UsageError(f"--label {label} has the fields {unknown}, which {text} lacks.")
        found.patterns["label"] = label
        located, missing = locate(partner, columns, count)
        for at, item in enumerate(found.items):
            if at in missing:
                item.error = f"its label map is missing: {missing[at]}"
            else:
                item.label_parts = (Part(located[at]),)
    return found


class _Search:
    def __init__(self, options: dict[str, Any], each: bool) -> None:
        self.options, self.each = options, each
        self.found = Found([])
        self._seen: set[str] = set()

    def run(self, targets: list[str]) -> Found:
        paths = list(dict.fromkeys(path for target in targets for path in _expanded(target)))
        files = tuple(path for path in paths if not os.path.isdir(path))
        groups = [folder for path in paths if os.path.isdir(path) for folder in self._walk(path)]
        if len(files) == 1:
            self.found.items.append(Item.of(files[0]))
        elif files:  # what a glob matches within each folder may be a stack
            groups += [(self._narrowed(folder, own, targets), own) for folder, own in by_folder(files).items()]
        self._settle(groups)
        self.found.items.sort(key=lambda item: natural_key(item.path))
        return self.found

    @staticmethod
    def _narrowed(folder: str, files: list[str], targets: list[str]) -> Source:
        """The folder, if these files are all of its images. Otherwise the glob, or the files themselves."""
        if {path for path in visible_files(folder) if not is_note(path)} <= set(files):
            return folder
        is_one_glob = len(targets) == 1 and os.path.dirname(os.path.abspath(targets[0])) == folder
        return targets[0] if is_one_glob else tuple(files)

    def _walk(self, folder: str) -> Iterator[tuple[Source, Sequence[str]]]:
        """Each folder with its own files."""
        if (real := os.path.realpath(folder)) in self._seen:  # links may form a loop
            return
        self._seen.add(real)
        if is_store(folder):
            self.found.items.append(Item.of(folder))
            return
        try:
            files, names = visible_files(folder), list_folder(folder)
        except ReadError as error:
            self.found.items.append(Item.of(folder, error=str(error)))
            return
        yield folder, files
        for name in names:
            if os.path.isdir(inner := os.path.join(folder, name)):
                yield from self._walk(inner)

    def _settle(self, groups: list[tuple[Source, Sequence[str]]]) -> None:
        """Decides for each group of files which images they make."""
        others, numbered = [], []
        for source, paths in groups:
            files = [path for path in paths if not is_note(path) and os.path.basename(path).upper() != "DICOMDIR"]
            if self.each:
                self._add_files(files)
            elif files and holds_dicom(files):
                self._add_dicom(source, files)
            else:
                others.append((source, files))
        joined, notes = group([files for _, files in others], self.options)
        self.found.items += joined
        self.found.notes += notes
        taken = {path for item in joined for path in files_in(item.parts)}
        for source, files in others:
            if taken.isdisjoint(files) and self._looks_like_slices(files, alone=len(groups) == 1):
                numbered.append((source, files))
            else:
                self._add_files([path for path in files if path not in taken])
        # Folders of one set are of one kind, so a broken stack among good ones is reported as a broken stack.
        errors = [self._refusal(source) for source, _ in numbered[:: 1 + len(numbered) // (_PROBES + 1)]]
        are_stacks = 2 * errors.count(None) >= len(errors)
        for source, files in numbered:
            if are_stacks:
                self.found.items.append(Item.of(source, assumed=_AS_SLICES))
            else:
                self._add_files(files, f"Taken one by one, as they do not stack: {next(filter(None, errors))}")

    def _add_dicom(self, source: Source, files: list[str]) -> None:
        if items := apart(files):
            self.found.items += items
            return
        # Opening a folder takes in the folders below it, which are listed by themselves here.
        has_folders = isinstance(source, str) and os.path.isdir(source) and bool(visible_folders(source))
        self.found.items.append(Item.of(tuple(files) if has_folders else source))

    def _add_files(self, files: list[str], assumed: str = "") -> None:
        self.found.items += [Item.of(path, is_wanted=False, assumed=assumed) for path in files]

    def _looks_like_slices(self, files: list[str], alone: bool) -> bool:
        """Mostly 2D files that are named alike. Folders of JPEGs side by side are classes of photographs."""
        kinds = [(name_pattern(os.path.basename(path)), suffix_of(path)) for path in files]
        usual = kinds[len(kinds) // 2] if kinds else ("", "")
        if kinds.count(usual) < max(2, 0.7 * len(files)) or (not alone and usual[1] in (".jpg", ".jpeg")):
            return False
        for path in [path for path, kind in zip(files, kinds, strict=True) if kind == usual][:3]:
            try:
                volume = vf.open(path, **self.options)
            except VoxfeedError:
                continue
            return volume.ndim == 3 or volume.shape[1] == 1 or len(volume._plan.sources()[0].reader.files) >= len(files)
        return False

    def _refusal(self, source: Source) -> str | None:
        try:
            vf.open(source, **self.options)
        except VoxfeedError as error:
            return str(error)
        return None


def _expanded(target: str) -> list[str]:
    if is_url(target) or os.path.lexists(target):
        return [absolute(target)]
    matches = [path for path in glob.glob(target, recursive=True) if not is_clutter(path.rstrip("/"))]
    if matches:
        return sorted(map(os.path.abspath, matches), key=natural_key)
    source = source_at(target)  # raises the error that fits, or finds what lies under a folder with brackets
    if not (source.paths or source.folder):
        raise MissingFileError(f"{target}: no such file or folder. Check the path.")
    return [source.folder] if source.folder else list(source.paths)
