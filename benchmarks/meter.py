"""Samples the memory of a process tree from outside, through Linux's /proc."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from glob import glob

MIN_INTERVAL = 0.01
# The share of one core that sampling may take from the side being measured.
MAX_LOAD = 0.02


@dataclass(frozen=True)
class Usage:
    # Anonymous plus shared memory, each page counted once: what the system cannot drop.
    held: int
    # The sum of what `top` shows, which includes mapped files.
    rss: int


def watch(process: subprocess.Popen, timeout: float) -> list[Usage]:
    """Samples until the process ends. Past `timeout`, raises TimeoutError and leaves it running."""
    deadline = time.monotonic() + timeout
    samples, members = [], {process.pid}
    while process.poll() is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"still running after {timeout:.0f} s")
        start = time.thread_time()
        usage = usage_of(members)
        before, members = members, tree_of(members)
        # A fork or an exit between two reads moves the shares of shared pages, so that sample is dropped.
        if usage is not None and members == before:
            samples.append(usage)
        pause = max(MIN_INTERVAL, (time.thread_time() - start) / MAX_LOAD)
        time.sleep(pause)
    return samples


def tree_of(roots: set[int]) -> set[int]:
    """The living among `roots` and their descendants. Passing the last answer back in keeps orphans in sight."""
    living, pending = set(), list(roots)
    while pending:
        pid = pending.pop()
        if pid not in living and "VmRSS" in _sizes(pid, "status"):  # a zombie has no such line
            living.add(pid)
            for path in glob(f"/proc/{pid}/task/*/children"):
                pending += map(int, _read(path).split())
    return living


def usage_of(pids: set[int]) -> Usage | None:
    """None if one of the processes has ended."""
    # Proportional sizes cost a walk of the page tables. One process shares with nobody, so its counters will do.
    file, names = ("status", ("RssAnon", "RssShmem", "VmRSS"))
    if len(pids) > 1:
        file, names = ("smaps_rollup", ("Pss_Anon", "Pss_Shmem", "Rss"))
    sizes = [_sizes(pid, file) for pid in pids]
    if not sizes or not all(names[0] in found for found in sizes):
        return None
    anonymous, mapped_shared, rss = (sum(found[name] for found in sizes) for name in names)
    return Usage(anonymous + max(mapped_shared, _shared_behind_descriptors(pids)), rss)


def _shared_behind_descriptors(pids: set[int]) -> int:
    """A batch on its way from one of torch's workers is mapped by no process: only a descriptor holds it."""
    files = {}
    for pid in pids:
        for path in glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):  # closed meanwhile
                if os.readlink(path).startswith(("/dev/shm/", "/memfd:")):
                    status = os.stat(path)
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(files.values())


def _sizes(pid: int, file: str) -> dict[str, int]:
    lines = (line.split() for line in _read(f"/proc/{pid}/{file}").splitlines() if line.endswith(" kB"))
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines}


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:  # the process or thread has ended
        return ""
