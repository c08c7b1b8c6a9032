"""What a worker sees of the trainer's code and settings."""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import operator
import os
import sys
import threading
import warnings
from pathlib import Path
from random import randint

import numpy as np
import psutil
import pytest
import torch
from numpy.random import rand

from tests.platforms import needs
from tests.workers.waiting import has_ended, wait_until
from voxfeed.datasets.seeding import globals_restored, seed_globals
from voxfeed.errors import WorkerError
from voxfeed.formats import opening
from voxfeed.formats.reader import Reader
from voxfeed.workers.package import UserCode
from voxfeed.workers.pickling import NotPortable

GPU = torch.device("cuda")
USER_MODULE = """
import threading
import user_settings

LOCK = threading.Lock()
MISSING = object()
ROWS = []
DEVICE = None
UNUSED = [None]
HANDLE = None

def helper():
    return "original"

def connect(worker):
    global HANDLE
    HANDLE = worker + 10

def reader():
    return lambda _: HANDLE

class Dataset:
    scale = 1

    def __call__(self, _, default=MISSING):
        with LOCK:
            return ROWS, user_settings.SIZE, self.scale, helper(), default is MISSING, DEVICE
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source, old=True):
        path = tmp_path / f"{name}.py"
        path.write_text(source)
        if old:
            os.utime(path, (0, 1e9))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def user_module(write_module):
    write_module("user_settings", "SIZE = (1, 1)")
    return write_module("user_data", USER_MODULE)


def test_changes_to_an_imported_module_arrive(run, user_module):
    user_module.ROWS.append(5)
    user_module.user_settings.SIZE = (2, 3)
    user_module.Dataset.scale = 4
    user_module.helper = lambda: "patched"
    user_module.UNUSED[0] = GPU
    assert run(user_module.Dataset()) == ([5], (2, 3), 4, "patched", True, None)
    user_module.Dataset.__call__ = lambda self, _: "replaced"
    assert run(user_module.Dataset()) == "replaced"


def test_defaults_stay_the_same_objects_as_globals(run, write_module):
    source = """
import functools
class Unset: pass
UNSET, OPTIONS = Unset(), {"size": 1}
@functools.cache
def step(_, first=UNSET, *, options=OPTIONS):
    return first is UNSET, options["size"]
"""
    module = write_module("defaults", source)
    module.OPTIONS["size"] = 2
    assert run(module.step) == (True, 2)


@needs("fork")
def test_a_managers_dict_is_still_shared(run):
    with multiprocessing.get_context("fork").Manager() as manager:
        cache = manager.dict()
        run(lambda key: cache.update({key: 1}), "a")
        assert dict(cache) == {"a": 1}


def test_a_lambda_shares_the_globals_of_its_module(make_pool, user_module):
    pool = make_pool(UserCode(user_module.reader(), worker_init_fn=user_module.connect))
    assert pool.call(operator.call, None).value == 10


@pytest.mark.parametrize("opening", ["open({!r}, 'w')", "logging.FileHandler({!r}, 'w')"])
def test_a_log_that_an_imported_module_opens_is_not_opened_again(run, write_module, tmp_path, opening):
    journal = write_module("journal", "import logging\nLOG = " + opening.format(str(tmp_path / "log")))
    steps = write_module("steps", "import journal\nGAIN = 1\ndef step(x): return x * GAIN")
    steps.GAIN, stream = 4, getattr(journal.LOG, "stream", journal.LOG)
    with contextlib.closing(journal.LOG), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("journal"), "handlers", [journal.LOG] * (stream is not journal.LOG))
        print("epoch 1", file=stream, flush=True)
        assert run(steps.step, 2) == 8
    assert (tmp_path / "log").read_text() == "epoch 1\n"


def test_a_worker_runs_the_trainers_version_of_an_edited_file(run, write_module):
    module = write_module("edited", "def step(_): return 'first'")
    write_module("edited", "def step(_): return 'the second'", old=False)
    assert run(module.step) == "first"
    importlib.reload(module)
    assert run(module.step) == "the second"


def test_a_new_file_with_a_global_lock_is_sent(run, write_module):
    source = "import threading\nLOCK = threading.Lock()\ndef step(_): return LOCK.locked()"
    assert run(write_module("fresh", source, old=False).step) is False


def test_a_module_that_cannot_be_imported_goes_by_value(run, write_module):
    module = write_module("vanished", "OFFSET = 2\ndef step(x): return x + OFFSET")
    os.remove(module.__file__)
    assert run(module.step, 1) == run(lambda x: module.step(x), 1) == 3


def test_registered_readers_arrive(run, monkeypatch):
    class Mine(Reader):
        pass

    monkeypatch.setattr(opening, "_registered", [])
    opening.register_reader(Mine)
    assert run(lambda _: opening._registered) == [Mine]


@pytest.mark.parametrize("fork", [False])
def test_what_cannot_be_pickled_is_named(make_pool, write_module):
    module = write_module("tuned", "import types\nCFG = types.SimpleNamespace(gain=1)\ndef step(_): return CFG.gain")
    module.CFG.outputs = {"rows": (row for row in ())}
    with pytest.raises(NotPortable, match=r"CFG\.outputs\['rows'\] cannot be sent.*generator"):
        make_pool(module.step)


@pytest.mark.parametrize("fork", [False])
def test_code_that_cannot_be_pickled_or_unpickled(run):
    class Breaks:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(NotPortable, match=r"cannot be sent.*lock"):
        run(threading.Lock())
    with pytest.raises(NotPortable, match=r"cannot be unpickled.*ValueError"):
        run(Breaks())
    assert run(abs, -1) == 1


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_cached_functions_and_properties(run):
    class Dataset:
        @functools.cached_property
        def table(self):
            return fibonacci(50)

    assert run(lambda _: Dataset().table) == 12_586_269_025


def test_functions_imported_from_random_modules_follow_the_seed(run):
    def draw(number):
        seed_globals(number)
        return randint(0, 10**9), rand(), torch.rand(1, generator=generator).item()

    generator = torch.default_generator
    with globals_restored():
        assert run(draw, 3) == draw(3)


class Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, _):
        info = torch.utils.data.get_worker_info()
        facts = [info.id, info.num_workers, info.seed, info.dataset is self, self.mark, torch.get_num_threads()]
        return [*facts, randint(0, 10**9), rand(), torch.rand(1).item()]


def mark(worker):
    torch.utils.data.get_worker_info().dataset.mark = worker + randint(0, 10**9)


@needs("fork")
def test_workers_are_seeded_and_described_as_torch_does(make_pool):
    dataset = Probe()
    expected = list(
        torch.utils.data.DataLoader(dataset, None, num_workers=2, worker_init_fn=mark, multiprocessing_context="fork")
    )
    pool = make_pool(UserCode(dataset, dataset, mark, expected[0][2]), 2)
    assert [pool.call(operator.getitem, 0, worker=worker).value for worker in (0, 1)] == expected


def test_a_failing_worker_init_fn_raises_each_time(make_pool):
    pool = make_pool(UserCode(abs, worker_init_fn=lambda worker: 1 / worker))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            pool.call(operator.call, 1)


def test_settings_are_those_of_when_the_pool_was_made(make_pool, run, tmp_path):
    from PIL import ImageFile

    def look(_):
        return os.getcwd(), os.environ.get("A_SETTING"), torch.ones(1).dtype, ImageFile.LOAD_TRUNCATED_IMAGES

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("A_SETTING", "on")
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        torch.set_default_dtype(torch.float64)
        try:
            pool = make_pool(look)
        finally:
            torch.set_default_dtype(torch.float32)
    assert pool.call(operator.call, None).value == (str(tmp_path), "on", torch.float64, True)
    assert run(look) == look(None)


@needs("memfd_create", "/proc")
@pytest.mark.parametrize("fork", [False])
def test_large_arrays_are_shared_until_written_and_freed_on_close(make_pool):
    array, tensor = np.ones(30_000_000, np.uint8), torch.ones(10_000_000)
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(1_000_000), 100_000)

    def read(write):
        array[0] += write
        return int(array.sum()), int(tensor.sum()), int(windows[7, 9]), os.getpid()

    pool = make_pool(read, 2)
    assert pool.call(operator.call, 1, worker=0).value[:3] == (30_000_001, 10_000_000, 16)
    *sums, pid = pool.call(operator.call, 0, worker=1).value
    assert sums == [30_000_000, 10_000_000, 16]
    (shared,) = (each for each in psutil.Process(pid).memory_maps() if "voxfeed-code" in each.path)
    assert shared.rss > 70e6 and shared.anonymous < 1e6
    held = sum("voxfeed-code" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    pool.close()
    assert held == 1 and not any("voxfeed-code" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    wait_until(lambda: has_ended(pid))
    with pytest.raises(WorkerError, match="closed"):
        pool.call(operator.call, 0, worker=1)


@needs("replacing a file that is mapped")
def test_a_memory_mapped_file_is_reopened_not_copied(make_pool, run, tmp_path):
    np.save(tmp_path / "data.npy", np.arange(600_000).reshape(600, 1000))
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r+")
    views = [mapped[5:0:-2, 7], np.asarray(mapped).T[3]]
    pool = make_pool(lambda _: [view.tolist() for view in views])
    mapped[3] = -1
    assert pool.call(operator.call, None).value == [view.tolist() for view in views]
    np.save(tmp_path / "other.npy", np.zeros((600, 1000), int))
    os.replace(tmp_path / "other.npy", tmp_path / "data.npy")
    assert run(lambda _: int(mapped[4, 2])) == 4002


@pytest.mark.parametrize("strategy", [pytest.param("file_descriptor", marks=needs("file descriptors")), "file_system"])
def test_a_tensor_in_shared_memory_stays_shared(make_pool, monkeypatch, strategy):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    counts = torch.zeros(4).share_memory_()[1:]
    pool = make_pool(lambda _: counts.add_(1).tolist())
    counts[0] = 5
    assert pool.call(operator.call, None).value == counts.tolist() == [6, 1, 1]


def test_prints_warnings_and_logs_reach_the_trainer(run, capsys, caplog, monkeypatch):
    class Blurry(UserWarning):
        pass

    def noisy(_):
        print("é", end="")
        print("oops", file=sys.stderr)
        logging.getLogger("mine").info("read %d", 3)
        warnings.warn("blurry scan", Blurry, stacklevel=1)

    caplog.set_level(logging.INFO, "mine")
    with pytest.warns(Blurry, match="blurry scan"):
        run(noisy)
    assert capsys.readouterr() == ("é", "oops\n")
    assert caplog.messages == ["read 3"]
    with warnings.catch_warnings(action="error"), pytest.raises(Blurry):
        run(noisy)
