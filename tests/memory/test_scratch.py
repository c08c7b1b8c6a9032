import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from voxfeed.memory.scratch import call_allocating

LARGE = 300 << 20


def test_large_calls_share_as_many_threads_as_run_at_once():
    used, two_at_once, all_started = set(), threading.Semaphore(2), threading.Barrier(16)

    def decode():
        used.add(threading.current_thread())
        time.sleep(0.001)

    def load(_):
        all_started.wait()
        for _ in range(4):
            with two_at_once:
                call_allocating(LARGE, decode)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(load, range(16)))
    assert 1 <= len(used) <= 2
    for thread in used:  # they end with the threads that used them
        thread.join(5)
        assert not thread.is_alive()


def test_an_error_reaches_the_caller_and_nothing_of_a_call_is_kept():
    def load():
        with pytest.raises(ZeroDivisionError):
            call_allocating(LARGE, lambda: 1 / 0)
        buffer = np.zeros(4)
        call_allocating(LARGE, buffer.sort)
        held = weakref.ref(buffer)
        del buffer
        return held()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(load).result() is None
