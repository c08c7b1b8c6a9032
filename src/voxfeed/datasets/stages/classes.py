"""Turns a field's values into class numbers, and notices classes that are asked for and never there."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.datasets.fields import (
    RecordStage,
    as_dict,
    column,
    describe,
    fields_of,
    filled_column,
    find_fields,
    names_in,
    spellings,
)
from voxfeed.datasets.records.columns import Column, identity, plain
from voxfeed.datasets.records.tables.boxes import box_values
from voxfeed.datasets.records.tables.table import lower_name
from voxfeed.datasets.stage import Record, SeedKey, Stage
from voxfeed.datasets.wording import listed, warn
from voxfeed.errors import UsageError
from voxfeed.util.tags import Tag
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.volume import Volume

if TYPE_CHECKING:
    from voxfeed.datasets.runner import Runner


class ClassesStage(RecordStage):
    """`classes[number]` is the value that became `number`: sorted, or in the order given."""

    _tag = Tag("ClassesStage")

    def __init__(self, parent: Stage, field: str, classes: Iterable[Any] | None = None) -> None:
        self.parents = (parent,)
        (self.field,) = find_fields(parent, [field], "encode_classes")
        self.names = spellings(parent, self.field)
        self._find_classes(filled_column(parent, self.field, "encode_classes"), range(len(parent)), classes)

    def _find_classes(self, values: Column, samples: Sequence[int], classes: Iterable[Any] | None) -> None:
        """`samples` says in which sample each value is."""
        parent = self.parents[0]
        try:
            present = set(values)
            self.classes = _sorted(present, self.field) if classes is None else _checked(classes)
        except TypeError as error:
            raise UsageError(
                f"encode_classes: {self.field!r} must hold one text or one number for each sample, and not a mix "
                f"of the two ({error}). Encode it before .consecutive, or make the values alike."
            ) from error
        # A class given as 7 is also the folder "7", but a class given as "07" keeps its own number.
        by_identity = {identity(value): number for number, value in enumerate(self.classes)}
        self.numbers = {value: by_identity[identity(value)] for value in present if identity(value) in by_identity}
        self.numbers |= {value: number for number, value in enumerate(self.classes)}
        if unknown := present - self.numbers.keys():
            first = {value: samples[n] for n, value in reversed(list(enumerate(values))) if value in unknown}
            examples = (f"{value!r} in {describe(parent, index)}" for value, index in first.items())
            raise UsageError(
                f"encode_classes: {self.field!r} has values that are not in classes=: "
                f"{listed(examples, len(first), '; ')}. Add them, or .filter those samples out."
            )

    def __repr__(self) -> str:
        return f"encode_classes({self.field!r})"

    def _encoded(self, fields: Record, index: int) -> Record:
        for name in self.names:
            if name in fields:
                fields[name] = self._number_of(fields[name], index)
        return fields

    def _number_of(self, value: Any, index: int) -> int:
        try:
            return self.numbers[plain(value)]
        except (KeyError, TypeError):
            raise UsageError(
                f"encode_classes: {self.field}={value!r} in sample {index} is none of the classes found in the "
                "records. Call encode_classes before the step that changes it."
            ) from None

    def column(self, name: str) -> Column:
        if name in self.names:
            return Column.of(map(self.numbers.__getitem__, column(self.parents[0], self.field)))
        return column(self.parents[0], name)

    def record(self, index: int) -> Record:
        return self._encoded(dict(self.parents[0].record(index)), index)

    def make(self, index: int, draw: SeedKey, runner: "Runner") -> Record:
        return self._encoded(as_dict(self.parents[0].make(index, draw, runner), "encode_classes"), index)

    def parameters(self) -> Any:
        return self.names, self.classes


class AnnotationClassesStage(ClassesStage):
    """The same for a column of boxes or points, such as "boxes_label". Files of boxes are all read, but no image."""

    _tag = Tag("BoxClassesStage")

    def __init__(self, parent: Stage, key: str, name: str, classes: Iterable[Any] | None) -> None:
        self.parents, self.key, self.name = (parent,), key, name
        self.field = f"{key}_{name}"
        self.names = [self.field]
        each = [box_values(source, name) or [] for source in column(parent, key)]
        values = Column.of(itertools.chain.from_iterable(each))
        samples = np.repeat(np.arange(len(each)), list(map(len, each))).tolist()
        if values.empty.any():
            raise UsageError(
                f"encode_classes: a row of {describe(parent, samples[values.empty.argmax()])} has no {name!r}. "
                "Fill it in, or name a column that they have."
            )
        # A file whose labels all look like numbers gives them as text in the end, if another's are text.
        self._find_classes(Column.of(map(str, values)) if values.kind is object else values, samples, classes)

    def _encoded(self, fields: Record, index: int) -> Record:
        if isinstance(annotations := fields.get(self.key), Annotations):
            number_of = functools.partial(self._number_of, index=index)
            fields[self.key] = annotations._with_classes(self.name, number_of, len(self.classes))
        return fields

    def column(self, name: str) -> Column:
        return RecordStage.column(self, name) if name == self.key else column(self.parents[0], name)


def encoded(parent: Stage, field: str, classes: Iterable[Any] | None) -> ClassesStage:
    if len(names := names_in(field)) != 1:
        raise UsageError(f"encode_classes takes one field, not {field!r}. Call it once for each.")
    record = fields_of(parent, 0) if len(parent) else {}
    for key in record if names[0] not in record else ():
        if names[0].startswith(f"{key}_"):
            name = lower_name(names[0].removeprefix(f"{key}_"))
            if box_values(next((each for each in column(parent, key) if each is not None), None), name) is not None:
                return AnnotationClassesStage(parent, key, name, classes)
    return ClassesStage(parent, names[0], classes)


class ClassWatch:
    """One volume may well lack a class, so it warns when the last of `count` has been opened and none had it."""

    def __init__(self, field: Any, weights: Mapping[Any, float], count: int) -> None:
        self._field, self._classes, self._count = field, list(weights), count
        self._unmet = {label for label, weight in weights.items() if weight and label is not None}
        self._items: set[int] = set()
        self._hint = ""

    def see(self, item: int, value: Any, totals: Sequence[int]) -> None:
        """`value` is the item's field. For a mask, `totals` counts the voxels of each class."""
        if not self._unmet:
            return
        if isinstance(value, Volume):
            self._unmet.difference_update(itertools.compress(self._classes, totals))
            if value.shape[0] > 1:
                self._hint = " Classes are the values of voxels, not the numbers of channels."
        elif value is not None and (labels := value._visible()._labels()) is not None:
            self._unmet.difference_update(labels.tolist())
        self._items.add(item)
        if len(self._items) == self._count and (unmet := [plain(c) for c in self._classes if c in self._unmet]):
            warn(
                f"patches: classes= names {unmet}, but no volume's {self._field!r} has that, so no patch is centred "
                f"there.{self._hint} Correct classes=."
            )
            self._unmet.clear()


def require_same_classes(first: Stage, second: Stage) -> None:
    """In a sum of two datasets, a number must mean one class."""
    ours, theirs = ([stage for stage in side.walk() if isinstance(stage, ClassesStage)] for side in (first, second))
    for one, other in itertools.product(ours, theirs):
        pairs = zip(map(identity, one.classes), map(identity, other.classes), strict=False)
        if set(one.names) & set(other.names) and any(a != b for a, b in pairs):
            raise UsageError(
                f"The two datasets number the classes of {one.field!r} differently: {one.classes[:20]} and "
                f"{other.classes[:20]}. Add them first and encode the sum, or give both the same classes=."
            )


def _sorted(present: set[Any], field: str) -> list[Any]:
    classes = sorted(present)
    seen: dict[str, Any] = {}
    for value in classes:
        spelling = unicodedata.normalize("NFKC", identity(value)).casefold().rstrip(".")
        if (other := seen.setdefault(spelling, value)) != value:
            warn(f"encode_classes: {other!r} and {value!r} in {field!r} are two classes. Spell them alike if not.")
    return classes


def _checked(classes: Iterable[Any]) -> list[Any]:
    if isinstance(classes, Mapping):
        numbered = {plain(number): name for name, number in classes.items()}
        if numbered.keys() != set(range(len(classes))):
            raise UsageError(
                f"classes= as a dict must give the classes the numbers 0, 1, 2 and so on, not {classes!r}."
            )
        classes = [numbered[number] for number in range(len(numbered))]
    if isinstance(classes, set | frozenset):
        classes = sorted(classes)
    values = list(map(plain, classes)) if isinstance(classes, Iterable) and not isinstance(classes, str) else None
    if values is None or len(set(values)) < len(values):
        raise UsageError(f"classes= must be a list that names each class once, not {classes!r}.")
    return values
