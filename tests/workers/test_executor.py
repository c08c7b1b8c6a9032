"""Where the user's code runs when a fork will not do, and the warnings about it."""

import os
import subprocess
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch

import voxfeed as vf
from voxfeed.workers import launcher, process

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="torch does not fork here")


class Items:
    def __init__(self, make, length=4):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def values(make, length=4, **options):
    return list(vf.DataLoader(Items(make, length), batch_size=None, **{"num_workers": 2} | options))


def is_forked(_=None):
    """No library is sent, so only a fork has the mark."""
    return hasattr(threading, "mark")


@pytest.fixture(autouse=True)
def marked(monkeypatch):
    """As in a new process, whatever earlier tests have loaded."""
    monkeypatch.setattr(threading, "mark", None, raising=False)
    monkeypatch.setattr("voxfeed.workers.obstacles._BREAK_IN_A_FORK", ("breaks_in_a_fork",))
    monkeypatch.setattr("voxfeed.formats.tensorstores.has_started", lambda: False)


@needs_fork
def test_workers_are_forked_unless_the_context_or_a_library_forbids_it(monkeypatch):
    assert values(is_forked) == [True] * 4
    assert values(is_forked, multiprocessing_context=torch.multiprocessing.get_context("spawn")) == [False] * 4
    monkeypatch.setitem(sys.modules, "breaks_in_a_fork", types.ModuleType("breaks_in_a_fork"))
    assert values(is_forked) == [False] * 4
    assert values(is_forked, multiprocessing_context="fork") == [True] * 4
    lock = threading.Lock()
    with pytest.warns(vf.VoxfeedWarning, match="forked although breaks_in_a_fork .* lock cannot be sent"):
        assert values(lambda _: is_forked(lock)) == [True] * 4


@needs_fork
@pytest.mark.parametrize(("fail", "cause"), [("_exit", "exit code 9"), ("hang", "did no work")])
def test_a_fork_that_fails_on_its_first_call_gives_way_to_clean_workers(monkeypatch, fail, cause):
    def read(index):
        if is_forked():
            os._exit(9) if fail == "_exit" else threading.Event().wait()
        return index, os.getpid()

    if fail == "hang":
        monkeypatch.setattr(process, "_SECONDS_TO_HANG", 0.3)
    loader = vf.DataLoader(Items(read, 6), 2, num_workers=2)
    with pytest.warns(vf.VoxfeedWarning, match=f"started clean.*{cause}") as caught:
        indices, pids = map(torch.cat, zip(*loader, *loader, strict=True))
    assert indices.tolist() == [*range(6)] * 2 and os.getpid() not in pids and ours(caught) == 1


@needs_fork
def test_code_that_can_be_neither_forked_nor_sent_runs_here(monkeypatch):
    lock, trainer = threading.Lock(), os.getpid()
    monkeypatch.setattr(process, "_SECONDS_TO_HANG", 0.3)
    with pytest.warns(vf.VoxfeedWarning, match="your own thread.*did no work.*lock cannot be sent"):
        assert values(lambda i: i if os.getpid() == trainer else lock.acquire() and lock.acquire()) == [0, 1, 2, 3]


@needs_fork
def test_code_that_starts_cuda_runs_here():
    def read(index, trainer=os.getpid()):  # noqa: B008
        if os.getpid() != trainer:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return index

    with pytest.warns(vf.VoxfeedWarning, match="your own thread.*uses CUDA"):
        assert values(read) == [0, 1, 2, 3]
    assert values(read, num_workers=None) == [0, 1, 2, 3]  # none were asked for


@needs_fork
def test_a_script_that_has_used_polars_gets_workers_that_can_use_it():
    pytest.importorskip("polars")
    script = """
import os, polars, voxfeed as vf
table = polars.DataFrame({"x": range(1000)}).sort("x", descending=True)
class Rows:
    def __len__(self): return 2
    def __getitem__(self, i): return table.filter(polars.col("x") <= i + 3).sort("x")["x"].sum(), os.getpid()
print([(total, pid != os.getpid()) for total, pid in vf.DataLoader(Rows(), batch_size=None, num_workers=1)])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("[(6, True), (10, True)]\n", "")


def ours(caught):
    """From 3.12 on, Python itself warns of any fork beside threads."""
    return sum(each.category is vf.VoxfeedWarning for each in caught)


def test_workers_that_are_each_a_new_interpreter(monkeypatch):
    """As on Windows and macOS."""
    monkeypatch.setattr(launcher, "USES_CLEAN_SERVER", False)
    table, visits = np.arange(3e6).reshape(3, -1), torch.zeros(3).share_memory_()

    def read(index):
        if index == 3:
            os._exit(7)
        return table[index], table[index, ::2], visits[index].add_(1), os.getpid()

    with vf.DataLoader(Items(read), batch_size=None, num_workers=1, multiprocessing_context="spawn") as loader:
        batches = iter(loader)
        for row in table:
            whole, half, _, pid = next(batches)
            assert np.array_equal(whole, row) and np.array_equal(half, row[::2]) and pid != os.getpid()
        with pytest.raises(vf.VoxfeedError, match="exit code 7 during sample 3"):
            next(batches)
    assert visits.tolist() == [1, 1, 1]


def test_a_call_that_passes_the_budget_is_reported_with_its_size():
    with pytest.warns(vf.VoxfeedWarning, match=r"Dataset\(Items\) took (19|20)\d(\.\d)? MiB.* budget of 64") as caught:
        values(lambda _: int(np.ones(200 << 20, np.uint8).max()), num_workers=1, memory="64MiB")
    assert ours(caught) == 1


def test_a_leak_in_the_callers_thread_is_reported_with_its_rate():
    kept = []
    with pytest.warns(
        vf.VoxfeedWarning, match=r"Dataset\(Items\) keeps about (3\.9|4(\.[01])?) MiB a sample"
    ) as caught:
        values(lambda _: kept.append(np.ones(4 << 20, np.uint8)) or 0, 40, num_workers=0, memory="64MiB")
    assert ours(caught) == 1


def test_what_the_trainer_keeps_is_no_leak_of_the_datasets():
    with warnings.catch_warnings(action="error"):
        assert len(values(lambda _: np.ones(4 << 20, np.uint8), 40, num_workers=0, memory="64MiB")) == 40
