"""Results as text or Markdown."""

import os
import platform
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.results import MIB, Failure, Result
from benchmarks.workload import Workload, is_ours

Results = Mapping[str, Result | Failure]
LIBRARIES = ("voxfeed", "torch", "numpy", "numba", "spdl", "monai", "torchio", "batchgeneratorsv2", "simpleitk")


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {cpu}, {memory:.0f} GiB; Python {platform.python_version()}, {versions}"


def report(workload: Workload, results: Results, markdown: bool) -> str:
    budget = f" Budget: {workload.budget / MIB:.0f} MiB." if workload.budget else ""
    parts = [f"### {workload.name}" if markdown else f"== {workload.name} ==", workload.summary + budget]
    tables = (_side_rows(workload, results), _target_rows(workload, results))
    parts += [_table(rows, markdown) for rows in tables if len(rows) > 1]
    parts += [f"{side} failed: {result.reason}" for side, result in results.items() if isinstance(result, Failure)]
    return "\n\n".join(parts) + "\n"


def _side_rows(workload: Workload, results: Results) -> list[list[str]]:
    columns: dict[str, Callable[[Result], str]] = {
        f"{workload.unit}/s": lambda result: f"{result.rate:,.{0 if result.rate >= 100 else 2}f}",
        "First epoch": lambda result: f"{result.first_epoch:.2f} s",
        "First batch": lambda result: f"{result.first_batch:.2f} s",
        "Peak": lambda result: f"{result.peak / MIB:,.0f} MiB",
        "Peak RSS": lambda result: f"{result.peak_rss / MIB:,.0f} MiB",
    }
    if workload.step_seconds:
        columns["Trainer waits"] = lambda result: f"{result.waiting_share:.1%}"
    if workload.distinct:
        columns[f"Distinct {workload.distinct}s a batch"] = lambda result: f"{result.distinct:.2f}"
    ours = results.get("voxfeed")
    rows = [["Side", *columns, "voxfeed's rate over it"]]
    for side, result in results.items():
        if isinstance(result, Failure):
            rows.append([side, "failed", *[""] * len(columns)])
        else:
            ratio = f"{ours.rate / result.rate:.2f}x" if isinstance(ours, Result) and not is_ours(side) else ""
            rows.append([side, *(show(result) for show in columns.values()), ratio])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _target_rows(workload: Workload, results: Results) -> list[list[str]]:
    rows = [["Target", "Goal", "Measured", "Met"]]
    for target in workload.all_targets:
        value = target.value(results)
        if value is None:
            rows.append([target.name, target.goal, "not measured", ""])
        else:
            met = "yes" if target.is_met_by(value) else "NO"
            rows.append([target.name, target.goal, target.template.format(value), met])
    return rows


def _table(rows: list[list[str]], markdown: bool) -> str:
    if markdown:
        rule = ["---", *["---:"] * (len(rows[0]) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows)
