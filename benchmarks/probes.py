"""The measurements behind `benchmarks.overheads`. Each runs in a process of its own, and prints its figures as JSON."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.peers import CORES, torch_loader
from benchmarks.workload import Batch
from benchmarks.workloads import WORKLOADS, scroll, volumes

STEP_SECONDS, ROUNDS, STEPS, LEAD_IN = 0.075, 3, 7, 3
SPY_RATE, SPY_SECONDS = 1000, 4
TORCH_DATASETS = {
    "scroll": (scroll.MappedPatches, scroll.BATCH),
    "volumes": (volumes.simpleitk_patches, volumes.BATCH),
}


def _voxfeed(name: str, **options: int) -> Iterable[Batch]:
    return WORKLOADS[name].named_sides["voxfeed"](WORKLOADS[name].data.folder(), **options)


def _after_first_epoch(loader: Iterable[Batch]) -> Iterator[Batch]:
    for _ in loader:
        pass
    return itertools.chain.from_iterable(itertools.repeat(loader))


def first_batch(name: str) -> float:
    start = time.perf_counter()
    batches = iter(_voxfeed(name))
    next(batches)
    return time.perf_counter() - start


def _pure_python(count: int) -> None:
    """Gives up the GIL only when it is made to."""
    total = 0
    for _ in range(count):
        total = (total * 31 + 7) % 1009


def _small_torch_ops(count: int) -> None:
    """Gives up the GIL in every operation, and must get it back."""
    values = torch.ones(64)
    for _ in range(count):
        values = (values * 0.5).add_(1).tanh()


STEP_KINDS = {"pure Python": _pure_python, "small torch ops": _small_torch_ops}


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def slowdown(step: Callable[[], None], batches: Iterator[Batch]) -> dict[str, float]:
    """How much longer a step and the wait for its batch take than the step alone, and the share spent waiting.

    Rounds alternate between the two, so that drift cancels.
    """
    slower, waiting = [], []
    for _ in range(ROUNDS):
        for _ in range(LEAD_IN):  # the loader fills its read-ahead, and goes idle
            step()
        alone = sum(_seconds(step) for _ in range(STEPS))
        # The lead-in uses up what was read ahead, if the loader cannot keep up.
        times = [(_seconds(next, batches), _seconds(step)) for _ in range(LEAD_IN + STEPS)][LEAD_IN:]
        waits, steps = map(sum, zip(*times, strict=True))
        slower.append((waits + steps) / alone - 1)
        waiting.append(waits / (waits + steps))
    return {"slower": median(slower), "waiting": median(waiting)}


def step_beside(name: str, side: str) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    counts = {}
    for kind, work in STEP_KINDS.items():
        counts[kind] = round(5000 * STEP_SECONDS / min(_seconds(work, 5000) for _ in range(3)))
    spare = max(CORES - 1, 1)
    if side == "voxfeed":
        loader = _voxfeed(name, num_workers=spare)
    else:
        dataset, batch_size = TORCH_DATASETS[name]
        loader = torch_loader(dataset(WORKLOADS[name].data.folder()), batch_size, num_workers=spare)
    batches = _after_first_epoch(loader)
    return {kind: slowdown(partial(STEP_KINDS[kind], count), batches) for kind, count in counts.items()}


def gil_during(work: Callable[[], int]) -> dict[str, float]:
    """Repeats `work`, which returns the samples that it made, while py-spy looks at whether the GIL is held."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format=raw"]
        command += [f"--pid={os.getpid()}", f"--rate={SPY_RATE}", f"--duration={SPY_SECONDS}", f"--output={folder}/raw"]
        with open(f"{folder}/log", "w+") as log:
            spy = subprocess.Popen(command, stdout=log, stderr=log)
            samples, start, cpu_start = 0, time.perf_counter(), time.process_time()
            while spy.poll() is None:
                samples += work()
            wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            log.seek(0)
            said = log.read()
    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", said)):
        raise RuntimeError(f"py-spy could not watch this process: {' '.join(said.split())}")
    # An error is a stack that changed while it was read, so its thread held the GIL.
    held = wall * sum(map(int, counts.groups())) / (SPY_RATE * SPY_SECONDS)
    return {"share": held / cpu, "seconds": held / samples}


def gil(name: str) -> dict[str, float]:
    """With one worker, so that py-spy has a core and no thread waits for the GIL."""
    batches = _after_first_epoch(_voxfeed(name, num_workers=1))
    return gil_during(lambda: len(next(batches)["image"]))


def calls(name: str) -> float:
    """Of Python and C functions, for each sample of an epoch after the first."""
    loader, events = _voxfeed(name, num_workers=0), Counter[str]()
    samples = sum(len(batch["image"]) for batch in loader)
    sys.setprofile(lambda frame, event, _: events.update([event]))
    for _ in loader:
        pass
    sys.setprofile(None)
    return (events["call"] + events["c_call"]) / samples


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (first_batch, step_beside, gil, calls)}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
