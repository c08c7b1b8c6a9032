"""Runs one side in this process, without the memory meter: the thing to profile."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.timing import time_epochs
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("side")
    parser.add_argument("--seconds", type=float, default=4, help="the least time to measure after the first epoch")
    parser.add_argument("--one-epoch", action="store_true", help="stop after the first epoch")
    parser.add_argument("--cold", action="store_true", help="first drop the workload's files from the page cache")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here as well")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    if options.side not in workload.named_sides:
        parser.error(f"the sides of {workload.name} are {', '.join(workload.named_sides)}")

    side, folder = workload.named_sides[options.side], workload.data.folder()
    if options.cold:
        workload.data.drop_page_cache()
    result = time_epochs(workload, lambda: side(folder), None if options.one_epoch else options.seconds)
    print(f"first batch {result.first_batch:.2f} s, first epoch {result.first_epoch:.2f} s")
    if result.epochs:
        print(f"then {result.rate:.1f} {workload.unit}/s over {result.epochs} epochs")
    if options.json:
        options.json.write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    main()
