import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import psutil
import pytest

from benchmarks import timing
from benchmarks.data import Data
from benchmarks.meter import Usage, tree_of, usage_of
from benchmarks.report import report
from benchmarks.results import MIB, Failure, Result, median_of
from benchmarks.runner import memory_figures, run_metered
from benchmarks.targets import faster
from benchmarks.workload import Epochs, Workload
from benchmarks.workloads import WORKLOADS, frames

linux = pytest.mark.skipif(sys.platform != "linux", reason="the meter reads /proc")

FORKS = "for _ in range(2):\n    if not os.fork(): break\n"
SHARED = "block = mmap.mmap(-1, 64 << 20)\n"
TOUCH = "block[:] = bytes(64 << 20)\n"
PRIVATE = "block = b'x' * (64 << 20)\n"


def held_by(code, processes):
    """MiB held by a script's tree, once each of its processes has run `code`."""
    script = f"import mmap, os, sys\n{code}os.write(1, b'.')\nos.read(0, 1)"
    with subprocess.Popen([sys.executable, "-S", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.read(processes) == b"." * processes
        tree = tree_of({child.pid})
        assert len(tree) == processes
        return usage_of(tree).held / MIB


@linux
@pytest.mark.parametrize(
    ("code", "processes", "expected"),
    [
        pytest.param(PRIVATE, 1, 64, id="anonymous"),
        pytest.param(SHARED + TOUCH, 1, 64, id="shared"),
        pytest.param(FORKS + PRIVATE, 3, 192, id="anonymous in each child"),
        pytest.param(PRIVATE + FORKS, 3, 64, id="inherited pages count once"),
        pytest.param(SHARED + FORKS + TOUCH, 3, 64, id="shared pages count once"),
        pytest.param("os.write(os.memfd_create('batch'), bytes(64 << 20))\n" + FORKS, 3, 64, id="mapped by nobody"),
    ],
)
def test_meter_counts_each_page_once(code, processes, expected):
    assert expected <= held_by(code, processes) < expected + 16


@linux
def test_a_peak_in_a_child_that_has_ended_is_kept():
    script = """
        import os, time
        if not os.fork():
            block = b"x" * (64 << 20)
            time.sleep(1)
            os._exit(0)
        os.wait()
        time.sleep(0.5)
    """
    samples = run_metered([sys.executable, "-S", "-c", textwrap.dedent(script)], {})
    assert 64 <= memory_figures(samples, Usage(0, 0))["peak"] / MIB < 80
    assert min(sample.held for sample in samples[-3:]) < 16 * MIB


@linux
def test_a_failed_side_gives_its_last_words():
    failure = run_metered([sys.executable, "-S", "-c", "raise KeyError('ink')"], {})
    assert failure == Failure("exit status 1. KeyError: 'ink'")


@linux
def test_a_hung_side_is_ended(tmp_path):
    script = "import os, time; open(os.environ['PID'], 'w').write(str(os.getpid())); time.sleep(100)"
    failure = run_metered([sys.executable, "-S", "-c", script], {"PID": str(tmp_path / "pid")}, timeout=2)
    assert failure == Failure("still running after 2 s")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_growth_leaves_out_start_up_and_shutdown():
    def growth(rss):
        return memory_figures([Usage(0, size) for size in rss], Usage(0, 0))["rss_growth"]

    assert growth([*range(15), *[500] * 83, 200, 0]) == 0
    assert growth(range(100)) == 60


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", type("Time", (), {"perf_counter": lambda: clock.now, "sleep": clock.sleep}))
    return clock


TOY = Workload("toy", "A toy.", Data("toy", print), "samples", {"image": ("int64", (4, None))}, sides=[])


def toy_loader(clock, batch_seconds, batch=((0,), (0,), (1,), (2,))):
    """Takes 7 s to build, then gives epochs of five batches."""
    clock.sleep(7)

    def epoch():
        for _ in range(5):
            clock.sleep(batch_seconds)
            yield {"image": np.array(batch), "volume": np.array(batch)[:, 0]}

    return Epochs(epoch)


@pytest.mark.parametrize(
    ("batch_seconds", "min_samples", "epochs"), [(0.125, 0, 7), (0.5, 0, 3), (2, 0, 2), (2, 90, 5)]
)
def test_rate_is_over_whole_epochs_after_the_first(clock, batch_seconds, min_samples, epochs):
    result = timing.time_epochs(replace(TOY, min_samples=min_samples), lambda: toy_loader(clock, batch_seconds), 4)
    assert (result.first_batch, result.first_epoch) == (7 + batch_seconds, 7 + 5 * batch_seconds)
    assert (result.rate, result.epochs) == (4 / batch_seconds, epochs)


def test_waiting_and_mixing_are_measured(clock):
    workload = replace(TOY, step_seconds=0.375, distinct="volume")
    result = timing.time_epochs(workload, lambda: toy_loader(clock, 0.125), 4)
    assert (result.waiting_share, result.distinct) == (0.25, 3)


@pytest.mark.parametrize("batch", [[[0.5]] * 4, [[0]] * 3, [[[0]]] * 4])
def test_a_side_that_yields_something_else_fails(clock, batch):
    with pytest.raises(ValueError, match=r"every side must yield int64 \(4, None\)"):
        timing.time_epochs(TOY, lambda: toy_loader(clock, 1, batch), 4)


def test_a_loader_that_runs_dry_fails(clock):
    with pytest.raises(ValueError, match="no samples"):
        timing.time_epochs(TOY, lambda: iter(toy_loader(clock, 1)), 4)


def result(rate, peak=0):
    return Result(1, 2, rate, epochs=3, samples=60, waiting_share=1, distinct=0, peak=peak * MIB)


def test_median_is_taken_for_each_figure_and_a_failure_wins():
    assert median_of([result(1, 30), result(9, 20), result(2, 10)]) == result(2, 20)
    assert median_of([result(1), Failure("no"), result(2)]) == Failure("no")


def test_report_holds_voxfeed_to_the_best_peer_and_the_budget():
    def voxfeed(folder): ...

    workload = replace(TOY, sides=[voxfeed], targets=[faster(2, "slow", "fast")], budget=128 * MIB)
    results = {"voxfeed": result(30, peak=384), "slow": result(5), "fast": result(20)}
    text = report(workload, results, markdown=True)
    assert "| voxfeed: rate over the best peer | at least 2.00x | 1.50x | NO |" in text
    assert "| at most 384 MiB | 384 MiB | yes |" in text

    text = report(workload, results | {"voxfeed": result(30, peak=385), "fast": Failure("gone")}, markdown=True)
    assert "| at least 2.00x | not measured |" in text
    assert "| 385 MiB | NO |" in text
    assert "fast failed: gone" in text


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_targets_name_real_sides(workload):
    named = {side for target in workload.all_targets for side in target.sides} | set(workload.warm_cache)
    assert named and named <= set(workload.named_sides)


@pytest.mark.parametrize("bounds", [frames.bounds_by_masking, frames.bounds_by_sorting])
def test_peers_clip_to_astropys_bounds(bounds):
    from astropy.stats import sigma_clip

    values = np.round(30 * np.random.default_rng(0).standard_t(2, 10_000)).astype(np.float32)
    assert bounds(values) == pytest.approx(sigma_clip(values, return_bounds=True)[1:], rel=1e-4)
