"""Child processes that a test starts, and ends whatever happens."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil


@contextlib.contextmanager
def started(module, *arguments, scratch):
    """Runs a module of this folder. Its temporary and scratch files go to `scratch`."""
    scratch.mkdir(exist_ok=True)
    with subprocess.Popen(
        [sys.executable, "-m", f"tests.soak.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(scratch), "VOXFEED_SCRATCH": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                for process in [*descendants(child.pid), child]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def workers():
    """This process's workers, which are the children of its fork server."""
    servers = [child for child in psutil.Process().children() if "voxfeed.loading.workers" in _command(child)]
    return [worker for server in servers for worker in server.children()]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
