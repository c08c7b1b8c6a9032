"""Runs a module under torchrun, on gloo over loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[3]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(arguments, environment=None, timeout=400):
    """Runs Python to its end, and then ends any of its descendants that are left."""
    environment = {**os.environ, **LOOPBACK, **(environment or {})}
    command, deadline = [sys.executable, *map(str, arguments)], time.monotonic() + timeout
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        family = {process}
        try:
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(psutil.Error):
                    family.update(process.children(recursive=True))
                time.sleep(0.2)
        finally:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        log.seek(0)
        return subprocess.CompletedProcess(command, process.wait(), log.read())


def torchrun(ranks, module, *arguments):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run(["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, "-m", module, *arguments])
