"""Child processes that a test starts, and ends whatever happens."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil


@contextlib.contextmanager
def running(*arguments, **options):
    """Runs Python. `Popen` alone would wait for good for a child that a failed test leaves running."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                for process in [*descendants(child.pid), child]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def started(module, *arguments, scratch):
    """Runs a module of tests/soak. Its temporary and scratch files go to `scratch`."""
    scratch.mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(scratch), "VOXFEED_SCRATCH": str(scratch)}
    return running("-m", f"tests.soak.{module}", *arguments, cwd=Path(__file__).parents[1], env=environment)


def errors_after_ctrl_c(child):
    """The child must end at the first interrupt, unless Python says that it dropped that one in a finalizer."""
    child.send_signal(signal.SIGINT)
    try:
        return child.communicate(timeout=30)[1]
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)
    errors = child.communicate(timeout=30)[1]
    dropped = re.search(r"(?s)Exception ignored.*?\nKeyboardInterrupt.*?\n", errors)
    assert dropped, errors
    return errors.replace(dropped[0], "", 1)


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def workers():
    """This process's workers, which are the children of its fork servers."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += child.children() if child.name() == "voxfeed-server" else []
    return found
