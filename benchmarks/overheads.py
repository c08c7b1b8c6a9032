"""Measures what voxfeed costs beside its work: to a training step, in starting up, and in holding the GIL."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.probes import TORCH_DATASETS
from benchmarks.report import describe_machine, outcome_rows, table
from benchmarks.runner import TIMEOUT, compile_voxfeed
from benchmarks.targets import Outcome
from benchmarks.workloads import WORKLOADS

NAMES = ("scroll", "tiles", "chunks", "photos", "volumes", "knees", "frames")
MOST_CALLS = {"scroll": 200, "tiles": 50, "volumes": 200}  # the workloads of raw patches
TIME_IMPORT = "import time, numpy; start = time.perf_counter(); import voxfeed; print(time.perf_counter() - start)"


def _figures_of(*arguments: str, **environment: str) -> Any:
    """What a fresh interpreter prints last, with an empty VOXFEED_CACHE."""
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=Path(__file__).parents[1],
            env=os.environ | environment | {"VOXFEED_CACHE": cache},
            stdout=subprocess.PIPE,
            timeout=TIMEOUT,
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def _probe(*arguments: str, **environment: str) -> Any:
    print(*arguments, file=sys.stderr)
    return _figures_of("-m", "benchmarks.probes", *arguments, **environment)


def _at_most(name: str, most: float, value: float, template: str, remark: str = "") -> Outcome:
    return Outcome(name, f"at most {template.format(most)}", value, template.format(value) + remark, value <= most)


def importing() -> Outcome:
    seconds = median(_figures_of("-c", TIME_IMPORT) for _ in range(5))
    return _at_most("import voxfeed, beyond NumPy", 0.3, seconds, "{:.2f} s")


def starting(name: str) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as kernels:
        empty, *warm = [_probe("first_batch", name, NUMBA_CACHE_DIR=kernels) for _ in range(4)]
    yield _at_most(f"{name}: first batch, Numba's cache warm", 1.5, median(warm), "{:.2f} s")
    yield _at_most(f"{name}: first batch, Numba's cache empty", 10, empty, "{:.2f} s")


def stepping(name: str) -> Iterator[Outcome]:
    for side in ("voxfeed", "torch's DataLoader") if name in TORCH_DATASETS else ():
        for kind, figures in _probe("step_beside", name, side).items():
            label, remark = f"{name}: step of {kind} beside {side}", f" (waits {figures['waiting']:.1%})"
            outcome = _at_most(label, 0.1, figures["slower"], "{:+.1%}", remark)
            yield outcome if side == "voxfeed" and kind != "pure Python" else replace(outcome, goal="", met=None)


def holding_the_gil(name: str) -> Iterator[Outcome]:
    figures = _probe("gil", name)
    remark = f" ({figures['share']:.0%} of the CPU time)"
    outcome = _at_most(f"{name}: GIL a sample", 100, figures["seconds"] * 1e6, "{:,.0f} µs", remark)
    yield outcome if name in MOST_CALLS else replace(outcome, goal="", met=None)


def calling(name: str) -> Iterator[Outcome]:
    if name in MOST_CALLS:
        yield _at_most(f"{name}: calls a patch", MOST_CALLS[name], _probe("calls", name), "{:,.0f}")


PARTS = {"start": starting, "step": stepping, "gil": holding_the_gil, "calls": calling}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(NAMES)} (default: all)")
    parser.add_argument("--only", action="append", choices=PARTS, help="measure only this; repeatable")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in NAMES]:
        parser.error(f"{unknown[0]} is not measured here; choose from {', '.join(NAMES)}")

    compile_voxfeed()
    machine, parts = describe_machine(), options.only or list(PARTS)
    print(machine, end="\n\n", flush=True)
    outcomes, failed = [importing()] if "start" in parts else [], False
    for name in options.workloads or NAMES:
        WORKLOADS[name].data.fill_page_cache()
        for part in parts:
            try:
                outcomes += PARTS[part](name)
            except subprocess.SubprocessError as error:
                print(f"{name}: {part} failed: {error}", file=sys.stderr)
                failed = True
    print(table(outcome_rows(outcomes), options.markdown))
    if options.json:
        record = {"machine": machine, "overheads": {outcome.name: asdict(outcome) for outcome in outcomes}}
        options.json.write_text(json.dumps(record, indent=2))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
