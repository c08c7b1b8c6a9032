"""Datasets whose samples are found by path patterns: from_files and from_table."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import RecordStage, names_in
from voxfeed.datasets.opening import check_roles, checked_options, is_missing, open_field, opening_order
from voxfeed.datasets.records.columns import Column
from voxfeed.datasets.records.locating import Columns, Located, Source, as_discovered, discover, locate
from voxfeed.datasets.records.patterns import Pattern
from voxfeed.datasets.records.tables.boxes import (
    BoxForm,
    has_box_suffix,
    is_box_file,
    read_box_file,
    survey_box_files,
)
from voxfeed.datasets.records.tables.reading import read_table
from voxfeed.datasets.records.tables.table import (
    Wanted,
    as_fields,
    find_name,
    lower_name,
    unknown_name,
    warn_of_empty_cells,
)
from voxfeed.datasets.stage import Inputs, Record, SeedKey
from voxfeed.datasets.viewing import check_as_viewed
from voxfeed.datasets.wording import counted, listed, warn
from voxfeed.errors import MissingFileError, ReadError, UsageError
from voxfeed.io.paths import is_url
from voxfeed.util.tags import Tag, unless_default
from voxfeed.util.threads import overlapped
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.opening import as_target, concat

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner

PathLike = str | os.PathLike[str]
Patterns = Mapping[str, PathLike | Sequence[PathLike]]
Problems = list[tuple[str, Pattern, dict[int, str]]]  # with the key, and why each sample fails

_ROWS_THAT_CHOOSE_A_ROOT = 8


class _PatternStage(RecordStage):
    """Plain fields in columns, and for each key the files to open."""

    columns: Columns
    count: int
    source_name: str

    def __init__(
        self, patterns: Patterns, root: PathLike, label_maps: Any, targets: Any, optional: Any, options: dict[str, Any]
    ) -> None:
        if not isinstance(patterns, Mapping) or not patterns:
            raise UsageError(f"Give the patterns as a dict, such as {{'image': 'scans/{{id}}.nii'}}, not {patterns!r}.")
        self.patterns = _rooted(patterns, root)
        self.label_maps, self.targets, self.optional = names_in(label_maps), names_in(targets), names_in(optional)
        check_roles(self.label_maps, self.targets)
        for argument, keys in (("label_maps", self.label_maps), ("targets", self.targets), ("optional", self.optional)):
            if unknown := [key for key in keys if key not in patterns]:
                raise UsageError(f"{argument}: there is {unknown_name(unknown[0], patterns, 'pattern')}")
        self.options = checked_options(options, patterns)
        self._warned: set[str] = set()
        self.sources: dict[str, list[Located]] = {}
        self.box_forms: dict[str, BoxForm] = {}

    def __repr__(self) -> str:
        return f"{self.source_name}({list(self.patterns)})"

    def __len__(self) -> int:
        return self.count

    def column(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else super().column(name)

    def record(self, index: int) -> Record:
        record = {name: column[index] for name, column in self.columns.items()}
        for key in self.sources:
            sources = self._sources(key, index)
            record[key] = sources if len(sources) > 1 else next(iter(sources), None)
        return record

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        sample: Record = dict.fromkeys(self.sources)
        order = opening_order(self.sources, self.label_maps, self.options)
        for key in sorted(order, key=self.box_forms.__contains__):  # boxes are measured against their image
            sample[key] = self._open(key, self._sources(key, index), sample)
        check_as_viewed(sample, self._warned)
        return sample | {name: column[index] for name, column in self.columns.items()}

    def _sources(self, key: str, index: int) -> list[Source]:
        return [each[index] for each in self.sources[key] if not each.lacks(index)]

    def _open(self, key: str, sources: list[Source], opened: Record) -> Any:
        if key in self.optional and is_missing(sources):  # an HTTP server is not asked before this
            return self.box_forms[key].no_boxes() if key in self.box_forms else None
        if key in self.box_forms:
            boxes = [read_box_file(_box_path(source), self.box_forms[key], opened) for source in sources]
            return boxes[0] if len(boxes) == 1 else Boxes.concat(boxes)
        volumes = [
            open_field(key, source, key in self.label_maps, self.options, self._warned, opened) for source in sources
        ]
        volume = volumes[0] if len(volumes) == 1 else concat(volumes)
        return as_target(volume) if key in self.targets else volume

    def _locate(self, columns: Columns, discovered: Pattern | None = None) -> Problems:
        """Sets the sources of each pattern whose fields are all in `columns`."""
        problems = []
        for key, patterns in self.patterns.items():
            self.sources[key] = []
            for pattern in patterns:
                if pattern is discovered and pattern.is_exact:
                    self.sources[key].append(as_discovered(pattern, columns, self.count))
                elif all(field in columns for field in pattern.fields):
                    located, missing = locate(pattern, columns, self.count)
                    self.sources[key].append(located)
                    if missing:
                        problems.append((key, pattern, missing))
        return problems

    def _report(self, problems: Problems, name: Callable[[int], str], remedy: str) -> list[str]:
        """An optional key may lack all of its files. With some of them, channels would change places."""
        reports = []
        for key, pattern, missing in problems:
            if key in self.optional:
                faults = {
                    index: why
                    for index, why in missing.items()
                    if not all(each.lacks(index) for each in self.sources[key])
                }
                if not faults and len(missing) == self.count:
                    near = "" if pattern.matches_anything() else f" {pattern.near()}"
                    warn(f"No sample has the optional {key!r}, {pattern.text!r}.{near}")
                if not (missing := faults):
                    continue
            lines = listed((f"{name(index)}: {why}" for index, why in missing.items()), len(missing), "\n  ")
            near = pattern.near() if len(missing) == self.count and not pattern.matches_anything() else remedy
            if near is remedy and key not in self.optional and len(self.patterns) > 1:
                near += f" If samples may lack it, write optional=[{key!r}]."
            reports.append(f"{pattern.text!r} fails for {counted(len(missing), 'sample')}:\n  {lines}\n{near}")
        return reports

    def _check_stacks(self) -> None:
        """A mask that lies among the slices would become one more slice. The first sample stands for the layout."""
        every = [(key, each) for key, located in self.sources.items() for each in located if not each.lacks(0)]
        for stack in (each for _, each in every if each.pattern.is_wild):
            paths = stack.matched(0)
            suffixes = [os.path.splitext(path)[1] for path in paths]
            for key, path in ((key, each[0]) for key, each in every if each is not stack):
                if isinstance(path, str) and path in paths and suffixes.count(os.path.splitext(path)[1]) > 1:
                    message = (
                        f"The pattern {stack.pattern.text!r} takes {path!r} for one of its slices, but that file is "
                        f"the sample's {key!r}. To leave it out, narrow the pattern, as in 'slice_*.png'."
                    )
                    if key in self.label_maps:
                        raise UsageError(message)
                    warn(message)

    def _survey_boxes(self) -> None:
        problems = [problem for key in self.sources for problem in self._survey(key)]
        if problems:
            raise ReadError(listed(problems, len(problems), "\n"))

    def _survey(self, key: str) -> list[str]:
        """Learns the columns, if the key's files hold boxes."""
        located = self.sources[key]
        pattern, rows = located[0].pattern, np.arange(self.count)
        if key in self.optional:
            rows = np.flatnonzero([not located[0].lacks(row) for row in range(self.count)])
            if pattern.is_web and has_box_suffix(pattern.text):
                rows = rows[np.logical_not(overlapped(is_missing, map(located[0].__getitem__, rows.tolist())))]
        if not len(rows):
            self.box_forms |= {key: BoxForm({})} if has_box_suffix(pattern.text) else {}
            return []

        def source(number: int) -> Source:
            return located[number // len(rows)][rows.item(number % len(rows))]

        if not is_box_file(first if isinstance(first := source(0), str) else first[0]):
            return []
        self.box_forms[key], unreadable = survey_box_files(lambda n: _box_path(source(n)), len(rows) * len(located))
        return unreadable

    def parameters(self) -> Any:
        options = self.options | unless_default(optional=(self.optional, []), targets=(self.targets, []))
        return list(self.patterns), self.label_maps, options, {key: form.kinds for key, form in self.box_forms.items()}

    def trace(self, index: int, inputs: Inputs) -> None:
        inputs.add_record(self, index, self.patterns)


class FilesStage(_PatternStage):
    """One sample for each distinct set of fields in the first pattern."""

    source_name = "from_files"
    _tag = Tag("FilesStage")

    def __init__(
        self, patterns: Patterns, root: PathLike, label_maps: Any, targets: Any, optional: Any, options: dict[str, Any]
    ) -> None:
        super().__init__(patterns, root, label_maps, targets, optional, options)
        if (key := next(iter(self.patterns))) in self.optional:
            raise UsageError(f"optional: the first pattern, {key!r}, finds the samples. Put one that all have first.")
        first, *partners = (pattern for patterns in self.patterns.values() for pattern in patterns)
        for pattern in partners:
            if unknown := [field for field in pattern.fields if field not in first.fields]:
                raise UsageError(
                    f"The pattern {pattern.text!r} has the fields {unknown}, which the first one, {first.text!r}, "
                    "lacks. Put the pattern with the most fields first, or write * for the part that varies."
                )
        if doubled := [field for field in first.fields if field in self.patterns]:
            raise UsageError(f"{doubled[0]!r} names both a pattern and one of its fields. Rename one of them.")
        self._take(discover(first))
        problems = self._locate(self.columns, first)
        if problems and len(kept := self._without_partners(problems)) < self.count:
            self._take({name: column.take(kept) for name, column in self.columns.items()})
            problems = self._locate(self.columns, first)
        remedy = "Add the files, correct the pattern, or list the samples to use with vf.from_table."
        if reports := self._report(problems, self._name, remedy):
            raise MissingFileError("\n".join(reports))
        self._check_stacks()
        self._survey_boxes()

    def _take(self, columns: Columns) -> None:
        self.columns = columns
        self.count = min(map(len, columns.values()), default=1)

    def _name(self, index: int) -> str:
        return ", ".join(f"{name}={column[index]!r}" for name, column in self.columns.items()) or "the sample"

    def _without_partners(self, problems: Problems) -> np.ndarray:
        """The pattern "{id}.png" also matches 7_mask.png, which is a partner and not a sample that lacks one."""
        first, *others = (each for located in self.sources.values() for each in located)
        suspects = {first[index]: index for _, _, missing in problems for index in missing}
        kept = np.ones(self.count, bool)
        for partner in others:
            for index in range(self.count):
                found = suspects.get(partner[index], index)
                kept[found] &= found == index
        return np.flatnonzero(kept)


class TableStage(_PatternStage):
    """One sample for each row of a table."""

    source_name = "from_table"
    _tag = Tag("TableStage")

    def __init__(
        self,
        table: Any,
        patterns: Patterns,
        root: PathLike | None,
        label_maps: Any,
        targets: Any,
        optional: Any,
        options: dict[str, Any],
        rows: str | None = None,
        text: Any = (),
    ) -> None:
        roots = _likely_roots(table) if root is None else [root]
        super().__init__(patterns, roots[0], label_maps, targets, optional, options)
        fields = dict.fromkeys(field for each in self.patterns.values() for one in each for field in one.fields)
        table = read_table(table, Wanted.all_of(fields), rows, names_in(text))
        self.count = len(table.lines)
        if not self.count:
            raise ReadError(f"{table.name} has no rows, so there are no samples. Check that it was saved in full.")
        titles = {field: find_name(field, table.columns) for field in fields}
        unknown = [table.no_column(field) for field, title in titles.items() if title is None]
        columns = {field: table.columns[title] for field, title in titles.items() if title is not None}
        if len(roots) > 1 and not unknown:
            choices = (_rooted(patterns, each) for each in roots)
            self.patterns = next((each for each in choices if self._finds_any(each, columns)), self.patterns)
        problems = self._locate(columns)
        remedy = "Add the files, correct the pattern or the root, or remove those rows."
        reports = self._report(problems, lambda row: f"{table.name}, {table.place(row)}", remedy)
        if unknown or reports:
            raise (UsageError if unknown else MissingFileError)("\n".join(unknown + reports))
        # A column that holds a key's paths gives way to the key.
        plain = {title: cells for title, cells in table.columns.items() if lower_name(title) not in self.patterns}
        self.columns = {name: cells for name, cells in as_fields(plain).items() if name not in self.patterns}
        if hidden := [title for title in table.columns if title not in plain and title not in titles.values()]:
            warn(f"{table.name}: the columns {hidden} are left out, since patterns have their names. Rename either.")
        warn_of_empty_cells(table, plain, np.arange(self.count))
        self._check_stacks()
        self._survey_boxes()

    def _finds_any(self, patterns: dict[str, list[Pattern]], columns: Columns) -> bool:
        rows = np.arange(min(self.count, _ROWS_THAT_CHOOSE_A_ROOT))
        first = {field: column.take(rows) for field, column in columns.items()}
        required = [pattern for key in patterns if key not in self.optional for pattern in patterns[key]]
        return all(len(locate(pattern, first, len(rows))[1]) < len(rows) for pattern in required)


def _likely_roots(table: Any) -> list[PathLike]:
    """A JSON file, such as Decathlon's, gives paths from its own folder."""
    if not isinstance(table, str | os.PathLike) or is_url(table):
        return [os.curdir]
    roots: list[PathLike] = [os.getcwd(), os.path.dirname(os.path.abspath(os.path.expanduser(table)))]
    return list(dict.fromkeys(roots[::-1] if str(table).lower().endswith((".json", ".jsonl")) else roots))


def _rooted(patterns: Patterns, root: PathLike) -> dict[str, list[Pattern]]:
    if not isinstance(root, str | os.PathLike):
        raise UsageError(f"root= must be the path of a folder, not {root!r}.")
    root = os.fspath(root) if "://" in str(root) else os.path.abspath(os.path.expanduser(root))
    return {
        key: [Pattern(text, os.path.join(root, "")) for text in _one_or_more(texts)] for key, texts in patterns.items()
    }


def _one_or_more(texts: Any) -> list[Any]:
    return list(texts) if isinstance(texts, list | tuple) and texts else [texts]


def _box_path(source: Source) -> str:
    if not isinstance(source, str) or ("*" in source and not os.path.exists(source)):
        raise ReadError(f"{source!r}: several tables of boxes match one sample. Give a list of patterns, one for each.")
    return source
