"""What an examination means, each finding with its fix."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from voxfeed.cli.doctor.examination import Exam, Field
from voxfeed.memory.sizes import KIB, MIB, format_size

_SLOW_SECONDS = 0.05
_LEAK_BYTES, _LEAK_BYTES_IN_ALL = 16 * KIB, MIB
_LARGE_SAMPLE = 256 * MIB


class Finding(NamedTuple):
    check: str
    is_problem: bool
    text: str
    fix: str


def findings_of(exam: Exam) -> list[Finding]:
    found = [*_of_dataset(exam), *(f for name, own in exam.fields.items() for f in _of_field(exam, name, own))]
    return sorted(found, key=lambda finding: not finding.is_problem)


def _examples(first_seen: dict) -> str:
    return ", ".join(f"{value} in sample {index}" for value, index in list(first_seen.items())[:3])


def _of_field(exam: Exam, name: str, own: Field) -> Iterator[Finding]:
    if name in exam.listed:
        own = dataclasses.replace(own, shapes={}, is_foreign=False, present=exam.taken)
    must_stack = not exam.collates_itself  # a collate_fn of the user's may well deal with these
    if len(own.shapes) > 1 and not exam.may_differ_in_shape:
        can_pad = len(set(map(len, own.shapes))) == 1 and "list" not in own.types
        yield Finding(
            "shapes",
            must_stack,
            f"{name} has {len(own.shapes)} shapes, which will not stack: {_examples(own.shapes)}.",
            'Use vf.DataLoader(dataset, ragged="pad"), or "bucket" or "list"; or give all one size with vf.CropOrPad.'
            if can_pad
            else 'Give all the same axes and lengths, or keep them apart with vf.DataLoader(dataset, ragged="list").',
        )
    if own.is_foreign:
        yield Finding(
            "types",
            must_stack,
            f"{name} holds what torch cannot collate: {_examples(own.types)}.",
            "Return tensors, numeric arrays, numbers or strings, or pass a collate_fn.",
        )
    elif len(own.types) > 1:
        yield Finding("types", False, f"{name} changes its type: {_examples(own.types)}.", "Cast it to one dtype.")
    if (absent := exam.taken - own.present) and "[:]" not in name:
        yield Finding(
            "fields",
            must_stack,
            f"{name} is in sample {min(own.present)} and not in sample {min(absent)}.",
            "Give every sample the same fields, with a placeholder where there is no value.",
        )
    if own.not_finite:
        yield Finding(
            "nan",
            True,
            f"{name} holds NaN or infinity in {len(own.not_finite)} of {len(exam.taken)} samples, such as "
            f"{sorted(own.not_finite)[:5]}.",
            "Look for a division by a range or deviation of 0 (vf.Rescale and vf.Normalize avoid it), or replace "
            "such values with nan_to_num.",
        )


def _of_dataset(exam: Exam) -> Iterator[Finding]:
    if not exam.seconds:
        yield Finding("empty", True, "The dataset has no samples.", "Check the paths and filters that it is made from.")
    if exam.errors:
        index = min(exam.errors)
        yield Finding(
            "errors",
            True,
            f"{len(exam.errors)} of {len(exam.seconds)} samples failed, such as {sorted(exam.errors)[:5]}. "
            f"Sample {index} raised {exam.errors[index]}",
            'Mend them or leave them out. vf.DataLoader(dataset, on_error="skip") warns and carries on.',
        )
    growth = exam.growth or 0
    if growth >= _LEAK_BYTES and growth * len(exam.memory) >= _LEAK_BYTES_IN_ALL:
        epoch = f", which is {format_size(growth * exam.length)} an epoch in each worker" if exam.length else ""
        yield Finding(
            "growth",
            True,
            f"Memory grows by {format_size(growth)} a sample{epoch}.",
            "Look for a list, dict or lru_cache that keeps samples. To keep results, put them on disk with "
            'vf.Dataset(dataset).cache(version="1").',
        )
    on_cuda = [name for name, own in exam.fields.items() if own.is_on_cuda]
    if on_cuda or exam.uses_cuda:
        yield Finding(
            "cuda",
            True,
            (f"{', '.join(on_cuda)} is on a CUDA device" if on_cuda else "Making a sample uses CUDA")
            + ", which fails in forked workers and with pin_memory.",
            'Return CPU tensors and pass device="cuda" to vf.DataLoader. Run a network on batches with .map_batch(fn).',
        )
    if exam.usual_seconds >= _SLOW_SECONDS:
        yield Finding(
            "time",
            False,
            f"A sample takes {1000 * exam.usual_seconds:.0f} ms, so one worker gives "
            f"{1 / exam.usual_seconds:.3g} a second.",
            'Keep the slow part with vf.Dataset(dataset).cache(version="1"), or cut many patches from each result '
            "with .patches(size, per_volume=20).",
        )
    if exam.largest_bytes >= _LARGE_SAMPLE:
        yield Finding(
            "size",
            False,
            f"A sample holds up to {format_size(exam.largest_bytes)}, and each worker keeps several batches ready.",
            'Bound that with vf.DataLoader(dataset, memory="2GB"), or read only patches with vf.open and .patches.',
        )
