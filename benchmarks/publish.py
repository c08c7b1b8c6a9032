"""Rewrites the figures in docs/benchmarks.md, and draws docs/benchmarks.png, from the JSON of runs."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.report import Results, outcome_rows, report, table
from benchmarks.results import Failure, Result, median_of
from benchmarks.targets import Outcome
from benchmarks.workloads import WORKLOADS

START, END = "<!-- figures: start -->", "<!-- figures: end -->"
CHARTED = ("scroll", "volumes", "nifti", "knees", "frames")

# For each section of a record, its entries by name.
Merged = dict[str, dict[str, dict[str, Any]]]


def merge(records: Iterable[dict[str, Any]]) -> Merged:
    """A later entry replaces an earlier one whole, since sides are comparable only within one run."""
    merged: Merged = {"workloads": {}, "cold": {}, "overheads": {}}
    for record in records:
        for section, entries in merged.items():
            entries |= {name: entry | {"machine": record["machine"]} for name, entry in record.get(section, {}).items()}
    return merged


def results_of(entry: dict[str, Any]) -> Results:
    return {
        side: median_of([Failure(**run) if "reason" in run else Result(**run) for run in runs])
        for side, runs in entry["sides"].items()
    }


def figures(merged: Merged) -> str:
    machines: dict[str, list[str]] = {}
    outcomes, reports = [], []
    for cold in (False, True):
        entries = merged["cold" if cold else "workloads"]
        for name in filter(entries.__contains__, WORKLOADS):
            entry, label = entries[name], name + ", cold" * cold
            machines.setdefault(entry["machine"], []).append(label)
            outcomes += [_labelled(Outcome(**target), label) for target in entry["targets"]]
            reports.append(report(WORKLOADS[name], results_of(entry), [], markdown=True, cold=cold))
    parts = ["### Targets", table(outcome_rows(outcomes), markdown=True)] if outcomes else []
    if overheads := [dict(entry) for entry in merged["overheads"].values()]:
        for machine in dict.fromkeys([entry.pop("machine") for entry in overheads]):
            machines.setdefault(machine, []).append("overheads")
        parts += ["### Overheads", table(outcome_rows([Outcome(**entry) for entry in overheads]), markdown=True)]
    lines = [
        f"Measured on {machine}{' (' + '; '.join(labels) + ')' if len(machines) > 1 else ''}."
        for machine, labels in machines.items()
    ]
    return "\n\n".join(part.strip() for part in (*lines, *parts, *reports))


def _labelled(outcome: Outcome, label: str) -> Outcome:
    return replace(outcome, name=f"{label}: {outcome.name.removeprefix('voxfeed: ')}")


def between_markers(page: str, text: str) -> str:
    before, _, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"the page needs the lines {START} and {END}, in that order")
    return f"{before}{START}\n\n{text}\n\n{END}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json", help="later files replace earlier ones")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs", help="where the page is")
    options = parser.parse_args()
    merged = merge(json.loads(path.read_text()) for path in options.files)
    page = options.docs / "benchmarks.md"
    page.write_text(between_markers(page.read_text(), figures(merged)))
    print(f"Wrote {page}")
    if missing := [name for name in CHARTED if name not in merged["workloads"]]:
        print(f"The chart is left as it was: it needs {', '.join(missing)} too.")
        return
    from benchmarks.chart import draw

    entries = {name: merged["workloads"][name] for name in CHARTED}
    machines = dict.fromkeys(entry["machine"].partition(";")[0] for entry in entries.values())
    draw({name: results_of(entry) for name, entry in entries.items()}, "; ".join(machines), page.with_suffix(".png"))
    print(f"Wrote {page.with_suffix('.png')}")


if __name__ == "__main__":
    main()
