"""Rewrites the figures in docs/benchmarks.md, and draws docs/benchmarks.png, from the JSON of runs."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.report import Results, show_rate, table
from benchmarks.results import MIB, Failure, Result, median_of
from benchmarks.targets import Outcome
from benchmarks.workload import LIMIT, is_ours
from benchmarks.workloads import WORKLOADS

START, END = "<!-- figures: start -->", "<!-- figures: end -->"
CHARTED = ("scroll-roomy", "tiles", "chunks", "photos", "volumes", "nifti", "knees")
COLUMNS = ("Workload", "Work", "voxfeed", "Fastest peer", "Ratio", "Floor, aim", "Of the limit", "Peak, MiB")
COLUMNS += ("Peer's peak (RSS)", "Other figures")

# For each section of a record, its entries by name.
Merged = dict[str, dict[str, dict[str, Any]]]


def merge(records: Iterable[dict[str, Any]]) -> Merged:
    """A later entry replaces an earlier one whole, since sides are comparable only within one run."""
    merged: Merged = {"workloads": {}, "overheads": {}}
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
    """One table, with a row for each workload."""
    entries = {name: merged["workloads"][name] for name in WORKLOADS if name in merged["workloads"]}
    machines: dict[str, list[str]] = {}
    for name, entry in entries.items():
        machines.setdefault(entry["machine"], []).append(name)
    lines = [
        f"Measured on {machine}{' (' + ', '.join(names) + ')' if len(machines) > 1 else ''}."
        for machine, names in machines.items()
    ]
    rows = [_row(name, entry, merged) for name, entry in entries.items()]
    return "\n\n".join([*lines, table([list(COLUMNS), *rows], markdown=True, numbers=slice(2, -1))])


def _row(name: str, entry: dict[str, Any], merged: Merged) -> list[str]:
    workload, cells = WORKLOADS[name], dict.fromkeys(COLUMNS, "")
    results = results_of(entry)
    ran = {side: result for side, result in results.items() if isinstance(result, Result)}
    outcomes = [Outcome(**target) for target in entry["targets"]]
    cells["Workload"], cells["Work"] = f"`{name}`", workload.summary
    if ours := next((result for side, result in ran.items() if is_ours(side)), None):
        cells["voxfeed"], cells["Peak, MiB"] = f"{show_rate(ours.rate)} {workload.unit}/s", f"{ours.peak / MIB:,.0f}"
        cells["Peak, MiB"] += f" of {workload.budget / MIB:,.0f}" if workload.budget else ""
        if peers := [side for side in ran if not is_ours(side) and side != LIMIT]:
            best = max(peers, key=lambda side: ran[side].rate)
            cells["Fastest peer"], cells["Ratio"] = best, f"{ours.rate / ran[best].rate:.2f}x"
            cells["Peer's peak (RSS)"] = f"{ran[best].peak / MIB:,.0f} ({ran[best].peak_rss / MIB:,.0f})"
            names = [f"voxfeed: rate over {peer}{end}" for peer in (best, "the best peer") for end in ("", " (aim)")]
            goals = [outcome for outcome in outcomes if outcome.name in names]
            cells["Floor, aim"] = ", ".join(_marked(goal.goal.removeprefix("at least "), goal) for goal in goals)
            outcomes = [outcome for outcome in outcomes if outcome not in goals]
        cells["Of the limit"] = f"{ours.rate / ran[LIMIT].rate:.0%}" if LIMIT in ran else ""
    others = [outcome for outcome in outcomes if not (outcome.met and "(budget + " in outcome.name)]
    for label, overhead in merged["overheads"].items():
        if label.partition(": ")[0] == name:
            others.append(Outcome(**{key: value for key, value in overhead.items() if key != "machine"}))
    notes = [_note(outcome, name) for outcome in others]
    notes += [f"{side} failed: {result.reason}" for side, result in results.items() if isinstance(result, Failure)]
    cells["Other figures"] = "; ".join(notes)
    return list(cells.values())


def _marked(text: str, outcome: Outcome) -> str:
    return f"**{text}**" if outcome.met is False else text


def _note(outcome: Outcome, workload: str) -> str:
    name = outcome.name.removeprefix("voxfeed: ").removeprefix(f"{workload}: ")
    return f"{name}: {outcome.shown}" + (f" ({_marked(outcome.goal, outcome)})" if outcome.goal else "")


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
