"""Reads files in a child process, so that a crash, a hang or a vast allocation is an answer like any other."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from voxfeed.memory.sizes import GIB

FINE = ("read", "refused")
_MOST_CPU_SECONDS = 10  # a file takes milliseconds, and a busy machine does not change CPU time
_MOST_SECONDS = 120
_MOST_RSS = 2 * GIB


class Child:
    def __init__(self):
        self._process = None

    def read(self, path, options, trusted=False):
        """The kind of outcome, and its details. A trusted file may take long: libraries load and kernels compile."""
        if self._process is None:
            self._start()
        self._log.seek(0)
        self._log.truncate()
        print(json.dumps([str(path), options, trusted]), file=self._process.stdin, flush=True)
        kind, detail = self._answer(_MOST_SECONDS if trusted else _MOST_CPU_SECONDS)
        if kind in ("crash", "hang", "allocation"):
            self.close()
        return kind, detail

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._log.close()
            self._process = None

    def _start(self):
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.fuzz.reading"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def _answer(self, cpu_seconds):
        process = psutil.Process(self._process.pid)
        end, cpu_end = time.monotonic() + _MOST_SECONDS, sum(process.cpu_times()[:2]) + cpu_seconds
        while not select.select([self._process.stdout], [], [], 0.1)[0]:
            if process.memory_info().rss > _MOST_RSS:
                return self._ended("allocation")
            if time.monotonic() > end or sum(process.cpu_times()[:2]) > cpu_end:
                return self._ended("hang")
        line = self._process.stdout.readline()
        return json.loads(line) if line else self._ended("crash")

    def _ended(self, kind):
        """The child writes where it was as it dies."""
        self._process.terminate()
        status = self._process.wait(_MOST_SECONDS)
        self._log.seek(0)
        return kind, f"status {status}\n{self._log.read()[-6000:]}"
