"""The fields of any stage's records, as whole columns."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from voxfeed.datasets.records.columns import Column, blocks_of, plain, plain_column
from voxfeed.datasets.records.tables.table import find_name, lower_name, unknown_name
from voxfeed.datasets.stage import Record, Stage
from voxfeed.datasets.wording import counted, listed
from voxfeed.errors import UsageError


class RecordStage(Stage):
    """A stage that works on records and leaves the voxels as they are."""

    def column(self, name: str) -> Column:
        """One field of every record. Stages that hold it whole answer without making the records."""
        return _collected(self, name)


def fields_of(stage: Stage, index: int) -> Record:
    """A copy of the record. An item that is no dict, such as a tuple, has no fields."""
    record = stage.record(index)
    return dict(record) if isinstance(record, Mapping) else {}


def column(stage: Stage, name: str) -> Column:
    return stage.column(name) if isinstance(stage, RecordStage) else _collected(stage, name)


def _collected(stage: Stage, name: str) -> Column:
    def values(records: list[Any]) -> Iterable[Any]:
        if set(map(type, records)) == {dict}:
            return map(dict.get, records, itertools.repeat(name))
        return (record.get(name) if isinstance(record, Mapping) else None for record in records)

    blocks = blocks_of(map(stage.record, range(len(stage))))
    return plain_column(itertools.chain.from_iterable(map(values, blocks)), plain)


def filled_column(stage: Stage, field: str, step: str) -> Column:
    """The field's column, refused if a sample has no value in it."""
    values = column(stage, field)
    empty = [index for index, value in enumerate(values) if value is None or (type(value) is str and not value.strip())]
    if empty:
        raise UsageError(
            f"{step}: {field!r} is empty in {counted(len(empty), 'sample')}: "
            f"{listed((describe(stage, index) for index in empty), len(empty), '; ')}. Fill it in, or leave them "
            f"out first with .filter(lambda record: record[{field!r}] is not None)."
        )
    return values


def names_in(argument: str | Iterable[str] | None) -> list[str]:
    if argument is None:
        return []
    names = list(argument) if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"Expected the name of a field, or a list of names, not {argument!r}.")
    return names


def find_fields(stage: Stage, names: Sequence[str], step: str) -> list[str]:
    """The names as the records spell them."""
    found, problems = look_for_fields(stage, names)
    if problems:
        raise UsageError(f"{step}: " + "\n".join(problems))
    return found


def look_for_fields(stage: Stage, names: Sequence[str]) -> tuple[list[str], list[str]]:
    if not len(stage) or not names:
        return list(names), []
    known = fields_of(stage, 0)
    found = [find_name(name, known) for name in names]
    unknown = [name for name, field in zip(names, found, strict=True) if field is None]
    problems = [f"The records have {unknown_name(name, known, 'field')}" for name in unknown]
    return [field for field in found if field is not None], problems


def spellings(stage: Stage, field: str) -> list[str]:
    """The field, and its twin where a table's header gave it two names."""
    record = fields_of(stage, 0) if len(stage) else {}
    alike = [name for name in record if isinstance(name, str) and lower_name(name) == lower_name(field)]
    return [name for name in alike if name == field or (record[name] == record[field]) is True]


def describe(stage: Stage, index: int) -> str:
    """A sample's number and its first few plain fields, for a message."""
    fields = [f"{name}={value!r}" for name, value in fields_of(stage, index).items() if isinstance(value, str | int)]
    return f"sample {index} ({', '.join(fields[:3])})" if fields else f"sample {index}"


def as_dict(sample: Any, step: str) -> Record:
    """A copy, since the parent's sample may be shared."""
    if not isinstance(sample, Mapping):
        raise UsageError(f"{step} needs samples that are dicts, not {type(sample).__name__}. Return a dict before it.")
    return dict(sample)
