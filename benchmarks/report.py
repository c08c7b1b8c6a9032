"""Results as text or Markdown."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.results import MIB, Failure, Result
from benchmarks.targets import Outcome
from benchmarks.workload import LIMIT, Workload, is_ours

Results = Mapping[str, Result | Failure]
LIBRARIES = ("voxfeed", "torch", "numpy", "numba", "spdl", "monai", "torchio", "batchgeneratorsv2", "simpleitk")


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {cpu}, {memory:.0f} GiB; Python {platform.python_version()}, {versions}"


def report(workload: Workload, results: Results, outcomes: Sequence[Outcome], markdown: bool, cold: bool) -> str:
    budget = f" Budget: {workload.budget / MIB:.0f} MiB." if workload.budget else ""
    title = workload.name + (", cold page cache" if cold else "")
    parts = [f"### {title}" if markdown else f"== {title} ==", workload.summary + budget]
    tables = (_side_rows(workload, results, cold), outcome_rows(outcomes))
    parts += [table(rows, markdown) for rows in tables if len(rows) > 1]
    parts += [f"{side} failed: {result.reason}" for side, result in results.items() if isinstance(result, Failure)]
    return "\n\n".join(parts) + "\n"


def show_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1 if rate >= 10 else 2}f}"


def _side_rows(workload: Workload, results: Results, cold: bool) -> list[list[str]]:
    columns: dict[str, Callable[[Result], str]] = {
        "First epoch": lambda result: f"{result.first_epoch:.2f} s",
        "First batch": lambda result: f"{result.first_batch:.2f} s",
        "Peak": lambda result: f"{result.peak / MIB:,.0f} MiB",
        "Peak RSS": lambda result: f"{result.peak_rss / MIB:,.0f} MiB",
    }
    ratios: dict[str, Callable[[Result, Result], float]] = {
        "Its first epoch over voxfeed's": lambda ours, theirs: theirs.first_epoch / ours.first_epoch,
        "Its first batch over voxfeed's": lambda ours, theirs: theirs.first_batch / ours.first_batch,
    }
    if not cold:
        columns = {f"{workload.unit}/s": lambda result: show_rate(result.rate), **columns}
        ratios = {"voxfeed's rate over it": lambda ours, theirs: ours.rate / theirs.rate}
        if workload.step_seconds:
            columns["Trainer waits"] = lambda result: f"{result.waiting_share:.1%}"
        if workload.distinct:
            columns[f"Distinct {workload.distinct}s a batch"] = lambda result: f"{result.distinct:.2f}"
    ours = results.get("voxfeed")
    if not isinstance(ours, Result) or all(map(is_ours, results)):
        ratios = {}
    rows = [["Side", *columns, *ratios]]
    for side, result in results.items():
        if isinstance(result, Failure):
            cells = ["failed"]
        elif side == LIMIT:  # its start and its memory are those of setting up, and mean nothing
            shares = [f"{ratio(ours, result):.0%}" for ratio in ratios.values()]
            cells = [show_rate(result.rate), *[""] * (len(columns) - 1), *shares]
        else:
            cells = [show(result) for show in columns.values()]
            cells += [f"{ratio(ours, result):.2f}x" for ratio in ratios.values() if not is_ours(side)]
        rows.append([side, *cells, *[""] * (len(columns) + len(ratios) - len(cells))])
    return rows


def outcome_rows(outcomes: Sequence[Outcome]) -> list[list[str]]:
    verdicts = {True: "yes", False: "NO", None: ""}
    rows = [[outcome.name, outcome.goal, outcome.shown, verdicts[outcome.met]] for outcome in outcomes]
    return [["Target", "Goal", "Measured", "Met"], *rows]


def table(rows: list[list[str]], markdown: bool, numbers: slice = slice(1, None)) -> str:
    if markdown:
        columns = range(len(rows[0]))
        rule = ["---:" if column in columns[numbers] else "---" for column in columns]
        return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows)
