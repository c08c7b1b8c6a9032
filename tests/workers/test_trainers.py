"""Whole training processes: a script without a guard, one that is killed, and a notebook."""

import os
import signal
import subprocess
import sys

import pytest

from tests.children import running
from tests.platforms import needs
from tests.workers.waiting import has_ended, wait_until

PRELUDE = """
import collections, operator, os, threading, time, torch
from voxfeed.workers.package import UserCode
from voxfeed.workers.pool import ProcessPool
def start(code, size=1):
    return ProcessPool(UserCode(code), size, fork=FORK)
def run(code, argument=None):
    return start(code).call(operator.call, argument).value
"""

SCRIPT = """
import contextlib, pickle, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
print("top of script", flush=True)
Patch = collections.namedtuple("Patch", "image index")
pool = start(lambda index: Patch(torch.full((80, 80), index), index), 2)
kept = [pool.call(operator.call, index).value for index in range(5000)]
assert all(type(patch) is Patch and patch.image[-1, -1] == index for index, patch in enumerate(kept))
assert run(lambda data: Patch(*pickle.loads(data)), pickle.dumps(Patch(1, 2))) == (1, 2)
for _ in range(25):
    start(None).close()
run(lambda _: os.write(1, b"from C\\n"))

server, worker = pool.call(lambda *_: (os.getppid(), os.getpid()), None).value
if (child := os.fork()) == 0:
    os._exit(run(lambda _: os.getppid()) == server)
assert os.waitpid(child, 0)[1] == 0
assert pool.call(lambda *_: os.getpid(), None).value == worker
def stay_busy():
    with contextlib.suppress(Exception):
        pool.call(lambda *_: time.sleep(600), None)
threading.Thread(target=stay_busy, daemon=True).start()
print(server, worker)
"""

BUSY_IN_C = """
import subprocess
def spin(_):
    print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    sum(range(10**15))
pool = start(spin)
if os.fork() == 0:  # like a worker of torch's own loader, which outlives its trainer for a while
    os.read(0, 1)
    os._exit(0)
pool.call(operator.call, None)
"""

CELL = """
Pair = collections.namedtuple("Pair", "a b")
class Refused(Exception):
    pass
class Dataset:
    def __call__(self, index):
        print("reading", index)
        if index < 0:
            raise Refused("negative")
        return Pair(index * SCALE, os.getpid())
SCALE = 2
"""


@pytest.fixture
def prelude(fork):
    return f"FORK = {fork}{PRELUDE}"


@needs("fork", "resource limits")
def test_a_script_without_a_guard_under_96_descriptors(tmp_path, prelude):
    (tmp_path / "train.py").write_text(prelude + SCRIPT)
    (tmp_path / "scratch").mkdir()
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    *printed, pids = done.stdout.splitlines()
    assert printed == ["top of script", "from C"]
    assert all(has_ended(int(pid)) for pid in pids.split())
    assert not list((tmp_path / "scratch").iterdir())


@needs("fork")
def test_nothing_outlives_a_killed_trainer(prelude):
    with running("-c", prelude + BUSY_IN_C, stdin=subprocess.PIPE, stderr=None) as trainer:
        pids = [int(pid) for pid in trainer.stdout.readline().split()]
        assert len(pids) == 3 and not any(map(has_ended, pids))
        trainer.kill()
        wait_until(lambda: all(map(has_ended, pids)))


def test_a_real_jupyter_kernel(tmp_path, monkeypatch, prelude):
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, client = manager.start_new_kernel(startup_timeout=120, cwd=tmp_path)

    def execute(cell):
        outputs = []
        client.execute_interactive(cell, timeout=120, output_hook=lambda message: outputs.append(message["content"]))
        return "".join(output.get("text", "") + "".join(output.get("traceback", ())) for output in outputs)

    try:
        execute(prelude + CELL)
        assert execute("pair = run(Dataset(), 3); print(type(pair) is Pair, pair.a)") == "reading 3\nTrue 6\n"
        assert execute("SCALE = 5; print(run(Dataset(), 3).a)") == "reading 3\n15\n"
        caught = execute("try: run(Dataset(), -1)\nexcept Refused as error: print(error.__cause__)")
        assert 'raise Refused("negative")' in caught
        worker = int(execute("print(pair.b)"))
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    wait_until(lambda: has_ended(worker))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the server has to notice by itself")
def test_even_a_server_that_cannot_react_ends_with_its_trainer(prelude):
    script = (
        prelude
        + "import psutil; pool = start(None); print(psutil.Process().children()[0].pid, flush=True); time.sleep(600)"
    )
    with running("-c", script, stderr=None) as trainer:
        server = int(trainer.stdout.readline())
        os.kill(server, signal.SIGSTOP)
        trainer.kill()
        wait_until(lambda: has_ended(server))
