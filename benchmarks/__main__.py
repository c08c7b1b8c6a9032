"""Runs voxfeed and its peers on generated data, and prints a table for each workload."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.report import describe_machine, report
from benchmarks.results import Failure, median_of
from benchmarks.runner import compile_voxfeed, run_workload
from benchmarks.workload import LIMIT
from benchmarks.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--only", action="append", metavar="SIDE", help="sides whose names start so; repeatable")
    parser.add_argument("--seconds", type=float, default=4, help="the least time to measure after the first epoch")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="give medians of N interleaved rounds")
    parser.add_argument("--cold", action="store_true", help="time first epochs, with the files not in the page cache")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's figures here")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if not any(Path("/proc/self/task").glob("*/children")):
        parser.error("the memory meter needs Linux's /proc, with its lists of child processes")
    chosen = {
        name: [
            side
            for side in WORKLOADS[name].named_sides
            if side.startswith(tuple(options.only or [""])) and not (options.cold and side == LIMIT)
        ]
        for name in options.workloads or [name for name, each in WORKLOADS.items() if find_spec(each.needs or "torch")]
    }
    if not any(chosen.values()):
        sides = sorted({side for name in chosen for side in WORKLOADS[name].named_sides})
        parser.error(f"--only matches no side; choose from {', '.join(sides)}")

    compile_voxfeed()
    section = "cold" if options.cold else "workloads"
    record: dict[str, Any] = {"machine": describe_machine(), section: {}}
    print(record["machine"], end="\n\n", flush=True)
    failed = False
    for name, sides in chosen.items():
        if not sides:
            continue
        runs = run_workload(WORKLOADS[name], sides, options.seconds, options.repeat, options.cold)
        results = {side: median_of(runs[side]) for side in sides}
        failed |= any(isinstance(result, Failure) for result in results.values())
        outcomes = [target.outcome(results) for target in WORKLOADS[name].all_targets(options.cold)]
        print(report(WORKLOADS[name], results, outcomes, options.markdown, options.cold), flush=True)
        record[section][name] = {
            "sides": {side: [asdict(run) for run in runs[side]] for side in sides},
            "targets": [asdict(outcome) for outcome in outcomes],
        }
        if options.json:
            options.json.write_text(json.dumps(record, indent=2))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
