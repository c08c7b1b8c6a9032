"""Ctrl-C at any moment: the process ends cleanly or, if it catches it, goes on with the right batches."""

import gc
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import voxfeed as vf
from tests.children import descendants, errors_after_ctrl_c, started
from tests.platforms import needs
from tests.soak.length import rounds
from tests.soak.pipelines import plain_batches, same
from tests.soak.test_scheduler import Ramp, negated
from tests.workers.waiting import has_ended, wait_until
from voxfeed.errors import UsageError
from voxfeed.util.warning import warned_topics
from voxfeed.volume.opening import from_reader
from voxfeed.volume.plan.workspace import common_cache
from voxfeed.volume.room import current_room, plain_room

# Python reports, and then ignores, an interrupt that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Moment:
    """Raises KeyboardInterrupt at the nth place where Python looks for signals: as a call begins, or returns from C."""

    def __init__(self, number):
        self.left, self.has_come = number, False

    def _look(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if self.left < 0 and not _is_starting_a_thread(frame):
                self.has_come = True
                raise KeyboardInterrupt

    def during(self, function):
        # Held here: Python 3.11 drops a hook that raises in a finalizer, though the call it broke into still uses it.
        hook = self._look
        sys.setprofile(hook)
        try:
            function()
        except KeyboardInterrupt:
            assert self.has_come
        finally:
            sys.setprofile(None)


def _is_starting_a_thread(frame):
    """`Thread.start` does not itself survive every interrupt."""
    while frame and frame.f_code.co_filename == threading.__file__:
        if frame.f_code is threading.Thread.start.__code__:
            return True
        frame = frame.f_back
    return False


def moments(function, count):
    """About `count` moments, spread over a run of the function."""
    whole = Moment(10**9)
    whole.during(function)
    total = 10**9 - whole.left
    return [Moment(number) for number in sorted(random.Random(0).sample(range(total), min(count, total)))]


def ramps(storage="whole"):
    return vf.Dataset([{"image": from_reader(Ramp(n, 4, storage, 0, False), object(), False)} for n in range(3)])


@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        (lambda data: data.patches((4, 96, 96), 2), {"num_workers": 0, "memory": "500kB"}),
        (lambda data: data.patches((4, 96, 96), 2), {"num_workers": 2, "memory": "500kB"}),
        (lambda data: data.map(negated), {"num_workers": 1, "workers": "threads", "persistent_workers": True}),
        (lambda data: data, {"num_workers": 1, "batch_transform": lambda batch: dict(batch)}),
    ],
    ids=["in the caller", "on threads", "code", "batch_transform"],
)
def test_a_pass_goes_on_or_resumes_after_an_interrupt_at_any_call(pipeline, options):
    def make():
        return vf.DataLoader(dataset, 2, shuffle=True, seed=0, **options)

    def take(batches, taken):
        for batch in batches:
            taken.append(batch)

    dataset = pipeline(ramps())
    expected = list(plain_batches(make(), 0))
    take(make(), [])
    for number, moment in enumerate(moments(lambda batches=iter(make()): take(batches, []), rounds(80, 1500))):  # noqa: B008
        with make() as loader:
            batches, taken = iter(loader), []
            moment.during(lambda: take(batches, taken))  # noqa: B023
            state = loader.state_dict()
            assert (warned_topics.get(), current_room.get()) == (None, plain_room)
            assert (state["epoch"], state["batch"]) in [(0, len(taken)), (1, len(expected) - len(taken))]
            if number % 4 == 0 and not state["epoch"]:
                loader.load_state_dict(state)
                batches = iter(loader)
            take(batches, taken)
            assert same(taken, expected) and loader.state_dict()["epoch"] == 1
    wait_until(lambda: not any(thread.name == "voxfeed" for thread in threading.enumerate()))


def test_a_sampler_that_was_interrupted_does_not_end_the_epoch_quietly():
    def sampler():
        yield from (0, 1)
        raise KeyboardInterrupt

    batches = iter(vf.DataLoader(ramps(), sampler=sampler(), num_workers=0))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(UsageError, match=r"interrupted.*sampler"):
        list(batches)


def test_a_volume_can_be_read_after_an_interrupt_at_any_call():
    def fresh():
        return from_reader(Ramp(0, 2, "chunks", 0, False), object(), False)

    expected = fresh().read()
    for moment in moments(fresh().read, 10_000):
        volume = fresh()
        moment.during(volume.read)
        assert np.array_equal(volume.read(), expected)
    gc.collect()
    budget = common_cache.chunks.budget
    assert budget.used == budget.evictable  # or else bytes are lost to the cache for good


@needs("signals")
def test_real_signals_at_random_moments_lose_no_batch(files, tmp_path):
    rng = random.Random(0)
    with started("interrupted", "catch", files, tmp_path, scratch=tmp_path / "scratch") as child:
        assert child.stdout.readline() == "running\n", child.stderr.read()
        while child.poll() is None:
            child.send_signal(signal.SIGINT)
            time.sleep(rng.expovariate(50))
        output, errors = child.communicate()
    assert child.returncode == 0, errors
    assert int(output) >= rounds(30, 600)
    assert not list((tmp_path / "scratch").iterdir()) and not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize("seed", range(rounds(1, 6)))
@needs("signals")
def test_an_uncaught_interrupt_ends_everything_promptly(files, tmp_path, seed):
    with started("interrupted", "exit", files, tmp_path, scratch=tmp_path / "scratch") as child:
        assert child.stdout.readline() == "running\n", child.stderr.read()
        time.sleep(random.Random(seed).uniform(0, 3))  # from starting the workers to the thick of an epoch
        others = descendants(child.pid)
        errors = errors_after_ctrl_c(child)
    assert child.returncode == -signal.SIGINT and errors.rstrip().endswith("KeyboardInterrupt"), errors
    wait_until(lambda: all(has_ended(process.pid) for process in others))
    assert not list((tmp_path / "scratch").iterdir()) and not list(tmp_path.rglob("*.part"))
