"""Torch's own DataLoader forks a process in which voxfeed has been, or is being, used."""

import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch

import voxfeed as vf
from tests.children import started
from tests.platforms import FEATURES, needs
from tests.soak.length import rounds
from tests.soak.pipelines import KINDS, loader_of, plain_batches, same
from tests.soak.test_scheduler import Ramp
from voxfeed.datasets.cache.shelves import Lock
from voxfeed.volume.opening import from_reader

pytestmark = [needs("fork"), pytest.mark.filterwarnings("ignore:.*has reached its max_size", "ignore:.*fork")]
FORKS = multiprocessing.get_context("fork" if FEATURES["fork"] else None)


class Plain:
    """The samples of epoch 0."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __getitem__(self, index):
        return self.dataset.sample(index) if isinstance(self.dataset, vf.Dataset) else self.dataset[index]


def forked_batches(loader):
    """Epoch 0 of the loader, as a worker of torch's gives it."""
    order = list(vf.DataLoader(loader.dataset, shuffle=True, seed=0).sampler)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 100}
    return list(torch.utils.data.DataLoader(Plain(loader.dataset), loader.batch_size, sampler=order, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_during_and_after_a_pass_is_right_on_both_sides(files, tmp_path, kind):
    for number in range(rounds(1, 6)):
        with loader_of(kind, files, tmp_path / str(number)) as loader:
            batches = iter(loader)
            ours = [next(batches)]
            during = forked_batches(loader)
            ours += batches
        expected = list(plain_batches(loader, 0))
        assert same(ours, expected) and same(during, expected) and same(forked_batches(loader), expected)


class Guarded(Ramp):
    """Stands for a library that reads under a lock of its own."""

    lock = threading.Lock()

    def fill(self, window, out):
        with self.lock:
            super().fill(window, out)


def test_a_fork_inherits_no_lock_from_a_thread_that_reads_ahead():
    dataset = vf.Dataset([{"image": from_reader(Guarded(n, 1, "raw", 0.1, False), object(), False)} for n in range(4)])
    with vf.DataLoader(dataset, shuffle=True, seed=0, num_workers=2) as loader:
        batches = iter(loader)
        ours = [next(batches)]
        while not Guarded.lock.locked():
            time.sleep(0.001)
        assert same(forked_batches(loader), [batch["image"] for batch in [*ours, *batches]])


def test_a_fork_as_a_process_begins_to_read(files, tmp_path):
    with started("forking", files, scratch=tmp_path) as child:
        output, errors = child.communicate()
    assert output == "right\n", errors


@pytest.mark.parametrize("kind", ["spilled_volumes", "map_batch_and_cache"])
def test_a_pass_that_has_begun_goes_on_in_a_fork(files, tmp_path, kind):
    def finish():
        torch.set_num_threads(1)  # as torch's workers do, since its thread pool does not survive a fork
        os._exit(not same(list(batches), expected[1:]))

    with loader_of(kind, files, tmp_path, batch_size=1, num_workers=1) as loader:
        expected, batches = list(plain_batches(loader, 0)), iter(loader)
        assert np.array_equal(next(batches)["image"], expected[0])
        child = FORKS.Process(target=finish, daemon=True)
        child.start()
        assert same(list(batches), expected[1:])
        child.join(100)
        child.kill()
        assert child.exitcode == 0


def test_a_fork_does_not_keep_the_lock_of_a_cache(tmp_path):
    lock, child = Lock(str(tmp_path / "ledger")), FORKS.Process(target=time.sleep, args=[100])
    assert lock.take(alone=True)
    child.start()
    try:
        lock.release()
        assert Lock(str(tmp_path / "ledger")).take(alone=True, wait=False)
    finally:
        child.kill()
        child.join()
