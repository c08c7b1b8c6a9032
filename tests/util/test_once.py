import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from voxfeed.errors import Cancelled
from voxfeed.util.once import Once, this_thread


def test_threads_that_ask_together_share_one_result():
    once, calls = Once(), []

    def make():
        calls.append(1)
        time.sleep(0.02)
        return object()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: once.get("key", make), range(32)))
    assert len(calls) == 1 and len(set(results)) == 1


@pytest.mark.parametrize(("keep", "results", "errors"), [("all", 1, 1), ("results", 1, 2), ("nothing", 2, 2)])
def test_what_is_kept(keep, results, errors):
    once, calls = Once(keep), []

    def fail():
        calls.append("error")
        raise OSError("a bad sector")

    for _ in range(2):
        assert once.get(1, lambda: calls.append("result")) is None
        with pytest.raises(OSError, match="a bad sector"):
            once.get(2, fail)
    assert (calls.count("result"), calls.count("error")) == (results, errors)


def test_a_waiting_thread_takes_over_from_one_that_is_cancelled():
    once, has_begun = Once(), threading.Event()

    def cancelled():
        has_begun.set()
        time.sleep(0.05)
        raise Cancelled

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(once.get, "key", cancelled)
        has_begun.wait()
        assert once.get("key", lambda: 2) == 2
    assert isinstance(first.exception(), Cancelled)


def test_another_teams_work_is_not_awaited_since_it_may_wait_for_this_thread():
    once, has_begun, has_answer = Once(), threading.Event(), threading.Event()

    class Team:
        def notify(self):
            pass

        def wait_until(self, happened):
            assert happened()

    def in_a_team():
        this_thread.team = Team()
        return once.get("key", lambda: has_begun.set() or has_answer.wait())

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(in_a_team)
        has_begun.wait()
        assert once.get("key", lambda: "mine") == "mine"
        has_answer.set()
        assert other.result() is True


def test_a_result_that_was_under_way_does_not_outlive_clear():
    once = Once()
    assert once.get("key", lambda: once.clear() or "old") == "old"
    assert once.get("key", lambda: once.get("key", lambda: "new")) == "new"
