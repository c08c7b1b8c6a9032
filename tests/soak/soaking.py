"""`python -m tests.soak.soaking FILES OUTPUT` runs every kind of pipeline, each in a process of its own.

Each writes what it used in each epoch to `OUTPUT/<kind>/readings.jsonl`.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch

from tests.children import descendants
from tests.soak.length import SECONDS
from tests.soak.pipelines import KINDS, loader_of, plain_batches

_LEAST_READINGS = 16


def reading(output):
    """Of the whole process tree. Scratch files have no name, so they are found through descriptors."""
    totals = {"rss": 0, "descriptors": 0, "threads": 0}
    sizes = {path: path.stat().st_size for path in output.glob("cache/*/*.entry")}
    sizes |= dict.fromkeys((output / "scratch").iterdir(), 0)
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.Error, OSError):
            totals["rss"] += process.memory_info().rss
            totals["descriptors"] += process.num_fds()
            totals["threads"] += process.num_threads()
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if (target := os.readlink(link)).startswith((str(output / "scratch"), "/memfd:", "/dev/shm/")):
                        sizes[target] = link.stat().st_size
    gc.collect()
    return totals | {"files": len(sizes), "file_bytes": sum(sizes.values()), "objects": sys.getallocatedblocks()}


def soak(kind, files, output):
    """Every fifth pass is abandoned. A pass that is measured is also compared with the plain loop."""
    (output / "scratch").mkdir(parents=True)
    os.environ["VOXFEED_SCRATCH"] = str(output / "scratch")
    warnings.filterwarnings("ignore", ".*has reached its max_size")
    torch.set_num_threads(1)
    with loader_of(kind, files, output) as loader, open(output / "readings.jsonl", "w") as log:
        list(plain_batches(loader, 0))  # compiles, and fills the cache that serves the plain loop
        began, epoch, readings, due = time.monotonic(), 0, 0, 0.0
        while readings < _LEAST_READINGS or time.monotonic() < began + SECONDS:
            is_measured = time.monotonic() >= due
            for step, batch in enumerate(loader):
                if is_measured and step == 0:
                    assert np.array_equal(batch["image"], next(plain_batches(loader, epoch))), f"epoch {epoch}"
                if is_measured and step == len(loader) // 2:
                    print(json.dumps(reading(output) | {"batches": loader.report()["batches"]}), file=log)
                    readings, due = readings + 1, time.monotonic() + SECONDS / 200
                if epoch % 5 == 4 and step == len(loader) // 2:
                    break
            epoch += 1
        report = loader.report()
    names = ("batches", "spills", "peak_bytes", "budget_bytes")
    (output / "report.json").write_text(json.dumps({name: report[name] for name in names}))


if __name__ == "__main__":
    files, output = map(Path, sys.argv[1:])
    gc.freeze()  # so that a collection takes no time
    forks = multiprocessing.get_context("fork")  # nothing has run yet, and torch is imported once for all
    processes = [forks.Process(target=soak, args=(kind, files, output / kind), name=kind) for kind in KINDS]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
