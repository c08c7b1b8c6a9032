"""From what the user typed to a list of images: one volume, or a set of them."""

import glob
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import voxfeed as vf
from voxfeed.cli.inspection.items import Found, Item, Source
from voxfeed.cli.inspection.pairing import labels_near, pair, suffix_of
from voxfeed.datasets.records.locating import discover, locate
from voxfeed.datasets.records.patterns import Pattern, list_folder
from voxfeed.errors import MissingFileError, ReadError, UsageError, VoxfeedError
from voxfeed.formats.dicom.finding import holds_dicom
from voxfeed.formats.numbering import name_pattern
from voxfeed.formats.sources import source_at
from voxfeed.formats.stack import is_note
from voxfeed.formats.zarr_tree import is_store
from voxfeed.io.listing import is_clutter, natural_key, visible_files, visible_folders
from voxfeed.io.paths import absolute, is_url

_FIELD = re.compile(r"\{[^{}]+\}")
_PROBES = 5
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
    fitting: set[str] = set()
    if label is None:
        fitting = pair(found.items, [item.path for item in found.items] + labels_near(found.items), guessing=True)
    elif not _has_fields(label):
        labels = _Search({}, each).run([os.path.expanduser(label)]).items
        if len(found.items) == len(labels) == 1:
            found.items[0].label_source = labels[0].source
        else:
            pair(found.items, [item.path for item in labels], guessing=False)
            if not any(item.label_source for item in found.items):
                raise UsageError(f"No name in --label {label} fits an image's. Give both as patterns with {{fields}}.")
    used = {item.label_source for item in found.items if item.label_source != item.source}
    if spare := sorted(fitting - used):
        found.notes.append(f"There are further label maps, such as {spare[0]}. --label picks one.")
    found.items = [item for item in found.items if item.source not in used and item.source not in fitting]
    return found


def _has_fields(text: str) -> bool:
    return bool(_FIELD.search(text)) and not os.path.lexists(text)


def _by_pattern(text: str, label: str | None) -> Found:
    root = os.path.join(os.getcwd(), "")
    pattern = Pattern(text, root)
    columns = discover(pattern)
    count = min(map(len, columns.values()), default=1)
    located, missing = locate(pattern, columns, count)
    found = Found([Item(located[at], error=missing.get(at)) for at in range(count)], patterns={"image": text})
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
                item.label_source = located[at]
    return found


class _Search:
    def __init__(self, options: dict[str, Any], each: bool) -> None:
        self.options, self.each = options, each
        self.found = Found([])
        self._seen: set[str] = set()

    def run(self, targets: list[str]) -> Found:
        paths = list(dict.fromkeys(path for target in targets for path in _expanded(target)))
        files = tuple(path for path in paths if not os.path.isdir(path))
        groups = [group for path in paths if os.path.isdir(path) for group in self._walk(path)]
        if len(files) == 1:
            self.found.items.append(Item(files[0]))
        elif files:  # what a glob matches within each folder may be a stack
            by_folder: dict[str, list[str]] = {}
            for path in files:
                by_folder.setdefault(os.path.dirname(path), []).append(path)
            groups += [(self._narrowed(folder, own, targets), own) for folder, own in by_folder.items()]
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
            self.found.items.append(Item(folder))
            return
        try:
            files, names = visible_files(folder), list_folder(folder)
        except ReadError as error:
            self.found.items.append(Item(folder, error=str(error)))
            return
        yield folder, files
        for name in names:
            if os.path.isdir(inner := os.path.join(folder, name)):
                yield from self._walk(inner)

    def _settle(self, groups: list[tuple[Source, Sequence[str]]]) -> None:
        """Decides for each group of files whether it is one volume."""
        numbered = []
        for source, paths in groups:
            files = [path for path in paths if not is_note(path) and os.path.basename(path).upper() != "DICOMDIR"]
            if files and not self.each and holds_dicom(files):
                self._add_dicom(source, files)
            elif not self.each and self._looks_like_slices(files, alone=len(groups) == 1):
                numbered.append((source, files))
            else:
                self._add_files(files)
        # Folders of one set are of one kind, so a broken stack among good ones is reported as a broken stack.
        errors = [self._refusal(source) for source, _ in numbered[:: 1 + len(numbered) // (_PROBES + 1)]]
        are_stacks = 2 * errors.count(None) >= len(errors)
        for source, files in numbered:
            if are_stacks:
                self.found.items.append(Item(source))
            else:
                self._add_files(files)
        if numbered:
            reason = next(filter(None, errors), "")
            self.found.notes.append(_AS_SLICES if are_stacks else f"Taken one by one, as they do not stack: {reason}")

    def _add_dicom(self, source: Source, files: list[str]) -> None:
        """One series, unless each file is a series of its own, as in a folder of radiographs."""
        series = [uid for path in files[:3] + files[3:][-3:] if os.path.isfile(path) and (uid := _series_of(path))]
        if len(series) > 1 and len(set(series)) == len(series):
            self._add_files(files)
            return
        # Opening a folder takes in the folders below it, which are listed by themselves here.
        has_folders = isinstance(source, str) and os.path.isdir(source) and bool(visible_folders(source))
        self.found.items.append(Item(tuple(files) if has_folders else source))

    def _add_files(self, files: list[str]) -> None:
        self.found.items += [Item(path, is_wanted=False) for path in files]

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
            return volume.ndim == 3 or volume.shape[1] == 1 or len(volume._node.sources()[0].reader.files) >= len(files)
        return False

    def _refusal(self, source: Source) -> str | None:
        try:
            vf.open(source, **self.options)
        except VoxfeedError as error:
            return str(error)
        return None


def _series_of(path: str) -> str | None:
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
            return str(header.SeriesInstanceUID)
    except Exception:  # opening it will say what is wrong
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
