"""What a running loader uses stays level, and what an abandoned one used is given back."""

import contextlib
import gc
import json
import sys
import threading

import psutil
import pytest

from tests.children import started, workers
from tests.soak.length import SECONDS, rounds
from tests.soak.pipelines import KINDS, loader_of
from tests.workers.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="descriptors are followed through /proc")

MIB = 2**20
# How far the late median may lie above the early maximum. Objects are the blocks of Python's allocator.
SLACK = {"rss": 12 * MIB, "descriptors": 1, "threads": 2, "files": 0, "file_bytes": MIB, "objects": 2500}


@pytest.fixture(scope="module")
def soaked(files, tmp_path_factory):
    output = tmp_path_factory.mktemp("soaked")
    with started("soaking", files, output, scratch=output / "temporary") as child:
        return output, child.communicate()[1]


def flatness(output, errors, kind):
    """The report, and for each quantity its early maximum and late median. The first quarter is warming up."""
    assert (output / kind / "report.json").exists(), errors
    readings = [json.loads(line) for line in (output / kind / "readings.jsonl").read_text().splitlines()]
    quarter = len(readings) // 4
    early, late = readings[quarter : 2 * quarter], readings[-quarter:]
    levels = {name: (max(r[name] for r in early), sorted(r[name] for r in late)[quarter // 2]) for name in SLACK}
    return json.loads((output / kind / "report.json").read_text()), levels


def test_every_kind_of_pipeline_stays_flat(soaked, record_property):
    faults = []
    for kind in KINDS:
        report, levels = flatness(*soaked, kind)
        row = {"pipeline": kind, "batches": f"{report['batches']:,}", "spills": f"{report['spills']:,}"}
        for name, (early, late) in levels.items():
            heading, unit, digits = {"rss": ("RSS MiB", MIB, 1), "file_bytes": ("file MiB", MIB, 1)}.get(
                name, (name, 1, 0)
            )
            row[heading] = f"{early / unit:.{digits}f} > {late / unit:.{digits}f}"
            early = max(early, name == "files")  # the one scratch file is opened at the first spill, whenever that is
            faults += [f"{kind}: {name} rose from {early:,} to {late:,}"] * (late > early + SLACK[name])
        record_property("soak", row)
        faults += [f"{kind}: over its budget"] * (report["peak_bytes"] > report["budget_bytes"])
        faults += [f"{kind}: nothing spilled"] * (kind == "spilled_volumes" and not report["spills"])
        faults += [f"{kind}: left {path}" for path in (soaked[0] / kind / "scratch").iterdir()]
    assert not faults


def abandon(number, files, output):
    """Lets go of a loader before, at or after its first batch, or in its second epoch."""
    kind = list(KINDS)[number % len(KINDS)]
    has_processes = number % 50 < 6 if not SECONDS else number % 50 < 24
    options = {"workers": "auto" if has_processes else "threads", "num_workers": 1 + number % 2}
    loader = loader_of(kind, files, output, batch_size=1, mix=1 + 4 * (kind == "spilled_volumes"), **options)
    steps = [0, 1, 0, 3, 0, 0, 0][number % 7] if not SECONDS else [0, 1, 3, 8, 1, 2, 50][number % 7]
    if number % 11:
        batches = iter(loader)
        for _ in zip(range(steps), batches, strict=False):
            pass
        if number % 11 == 1:
            loader.cycle = batches  # which leaves it to the collector
        with contextlib.suppress(ZeroDivisionError), loader if number % 11 == 2 else contextlib.nullcontext():
            raise ZeroDivisionError


@pytest.mark.filterwarnings("ignore:.*has reached its max_size")
def test_a_thousand_abandoned_loaders_leave_nothing_behind(files, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_SCRATCH", str(tmp_path))
    process = psutil.Process()

    def settled():
        gc.collect()
        wait_until(lambda: not any(thread.name.startswith("voxfeed") for thread in threading.enumerate()))
        wait_until(lambda: not workers())
        gc.collect()
        return process.num_fds(), threading.active_count(), sys.getallocatedblocks(), process.memory_info().rss

    for number in range(rounds(60, 500)):
        abandon(number, files, tmp_path)
    before = settled()
    for number in range(rounds(1000, 2000)):
        abandon(number, files, tmp_path)
    descriptors, threads, objects, rss = (now - then for now, then in zip(settled(), before, strict=True))
    assert descriptors <= 0 and threads <= 0
    assert objects < 4000 and rss < 48 * MIB
    assert [path.name for path in tmp_path.iterdir()] == ["cache"] and not list(tmp_path.rglob("*.part"))
