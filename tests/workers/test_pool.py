"""Lending workers, and what happens when they die, hang or grow."""

import ctypes
import mmap
import operator
import os
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.platforms import needs
from tests.workers.waiting import has_ended, wait_until
from voxfeed.errors import VoxfeedWarning, WorkerError
from voxfeed.memory.sizes import MIB
from voxfeed.workers.package import UserCode
from voxfeed.workers.pool import ProcessPool


def pid(_):
    return os.getpid()


def test_threads_get_their_own_results_and_pinned_calls_their_worker(make_pool):
    pool = make_pool(lambda n: (np.full(n * 100, n), os.getpid()), 3)

    def call(n):
        return pool.call(operator.call, n, worker=n % 3 if n % 2 else None).value

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call, range(300)))
    assert all(np.array_equal(array, np.full(n * 100, n)) for n, (array, _) in enumerate(results))
    pinned = {(n % 3, worker) for n, (_, worker) in enumerate(results) if n % 2}
    assert len(pinned) == len({worker for _, worker in results}) == 3


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        pytest.param(lambda _: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", marks=needs("signals")),
        pytest.param(lambda _: ctypes.string_at(0), "SIGSEGV", marks=needs("signals")),
        (lambda _: sys.exit(3), "exit code 3"),
        # Its child holds the connection open.
        pytest.param(lambda _: (os.fork() or time.sleep(600), os._exit(4)), "exit code 4", marks=needs("fork")),
    ],
)
def test_a_dead_worker_is_an_error_that_names_the_sample_and_the_cause(make_pool, die, cause):
    pool = make_pool(lambda value: value or die(None))
    with pytest.raises(WorkerError, match=f"{cause}.* during sample 7"):
        pool.call(operator.call, None, label="sample 7")
    assert pool.call(operator.call, 1).value == 1


@needs("signals")
def test_a_worker_killed_while_idle_is_reported(make_pool):
    pool = make_pool(pid)
    os.kill(worker := pool.call(operator.call, None).value, signal.SIGKILL)
    wait_until(lambda: has_ended(worker))
    with pytest.raises(WorkerError, match="SIGKILL"):
        pool.call(operator.call, None)


def test_a_call_past_the_timeout_ends_its_worker_even_if_it_prints(make_pool):
    def chatter(_):
        while True:
            print("still here")

    pool = make_pool(None, timeout=1.0)
    for code in (time.sleep, chatter):
        worker = pool.call(lambda *_: os.getpid(), None).value
        with pytest.raises(WorkerError, match="timed out after 1 seconds on sample 7"):
            pool.call(lambda _, code: code(600), code, label="sample 7")
        wait_until(lambda worker=worker: has_ended(worker))


def test_close_ends_running_and_waiting_calls(make_pool, tmp_path):
    pool = make_pool(lambda path: (path.touch(), time.sleep(600)) if path else os.getpid())
    worker = pool.call(operator.call, None).value
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(pool.call, operator.call, tmp_path / "busy") for _ in range(2)]
        wait_until((tmp_path / "busy").exists)
        pool.close()
        pool.close()
    assert all(isinstance(call.exception(), WorkerError) and "closed" in str(call.exception()) for call in calls)
    wait_until(lambda: has_ended(worker))


def test_close_lets_a_short_call_finish_what_it_is_writing(make_pool, tmp_path):
    pool = make_pool(lambda path: (path.touch(), time.sleep(0.1), path.write_text("whole")))
    with ThreadPoolExecutor(1) as threads:
        threads.submit(pool.call, operator.call, tmp_path / "file")
        wait_until((tmp_path / "file").exists)
        pool.close()
    assert (tmp_path / "file").read_text() == "whole"


def test_a_forgotten_pool_takes_its_workers_with_it(fork):
    worker = ProcessPool(UserCode(pid), 1, fork=fork).call(operator.call, None).value
    wait_until(lambda: has_ended(worker))


@needs("signals")
def test_workers_ignore_ctrl_c(run):
    assert run(lambda _: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.01), "alive"))[2] == "alive"


@needs("fork")
@pytest.mark.parametrize("fork", [False])
def test_clean_pools_share_one_server_which_is_restarted_if_it_dies(make_pool):
    def family(_):
        return os.getppid(), os.getpid()

    first = make_pool(family)
    server, worker = first.call(operator.call, None).value
    assert make_pool(family).call(operator.call, None).value[0] == server != os.getpid()
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: has_ended(server))
    assert make_pool(family).call(operator.call, None).value[0] != server
    assert first.call(operator.call, None).value[1] == worker
    first.close()
    wait_until(lambda: has_ended(worker))


def test_peak_bytes_sees_memory_that_was_freed_again(make_pool):
    pool = make_pool(lambda size: int(np.ones(size, np.uint8).sum()))
    assert 95 * MIB < pool.call(operator.call, 100 * MIB).peak_bytes < 110 * MIB
    assert pool.call(operator.call, 10).peak_bytes < 5 * MIB


def keeper():
    """Its memory is new to the process. malloc would first use up what a fork has inherited."""
    kept = []

    def keep(size):
        kept.append(np.frombuffer(mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY), np.uint8))
        kept[-1].fill(1)
        return size, len(kept)

    return keep


def test_a_leaking_worker_is_replaced_with_one_warning_about_the_right_step(make_pool):
    pool, kept = make_pool(keeper(), growth_limit=40 * MIB), []
    with pytest.warns(VoxfeedWarning, match=r"about 2\.[456] MiB a sample, in map\(leaky\)") as caught:
        for index in range(40):
            assert pool.call(operator.call, index, step="map(clean)").value[0] == index
            kept.append(pool.call(operator.call, 5 * MIB, step="map(leaky)", samples=2).value[1] // 2)
    assert len(caught) == 1
    assert pool.replaced in (3, 4) and max(kept) <= 11


def test_a_replacement_has_the_code_as_it_was_at_the_start(make_pool):
    settings, keep = {"gain": 2}, keeper()
    pool = make_pool(lambda size: keep(size) and settings["gain"], growth_limit=20 * MIB)
    settings["gain"] = 3
    with pytest.warns(VoxfeedWarning):
        assert {pool.call(operator.call, 5 * MIB).value for _ in range(14)} == {2}
    assert pool.replaced


def test_one_off_growth_and_large_results_are_not_leaks(make_pool):
    pool = make_pool(keeper(), growth_limit=20 * MIB)
    with warnings.catch_warnings(action="error"):
        for size in [50 * MIB, 1, 1, 30 * MIB, 1, 1, 30 * MIB, *[1] * 20]:
            pool.call(operator.call, size)
        for size in range(1, 8):
            pool.call(lambda _, size: np.ones(size), size * MIB)
    assert pool.replaced == 0


def test_a_worker_with_irreplaceable_state_stays(make_pool):
    pool = make_pool(keeper(), growth_limit=10 * MIB)
    counts = [pool.call(operator.call, 5 * MIB, replaceable=index > 0).value[1] for index in range(10)]
    assert counts == list(range(1, 11))
