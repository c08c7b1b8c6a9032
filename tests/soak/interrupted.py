"""`python -m tests.soak.interrupted catch|exit FILES OUTPUT` loads batches while its parent sends it SIGINT."""

import itertools
import signal
import sys
import warnings
from pathlib import Path

from tests.soak.length import rounds
from tests.soak.pipelines import KINDS, loader_of, plain_batches, same

is_armed = False


def interrupt(number, frame):
    """Python's own handler, except that it spares the code that checks the batches."""
    global is_armed
    if is_armed:
        is_armed = False
        raise KeyboardInterrupt


def epoch_of(loader, most):
    """An epoch's batches, and how many interrupts were caught meanwhile."""
    global is_armed
    batches, taken, caught = iter(loader), [], 0
    while True:
        try:
            is_armed = caught < most
            for batch in batches:
                taken.append(batch)
            is_armed = False
            return taken, caught
        except KeyboardInterrupt:
            caught += 1


def catch(loaders):
    signal.signal(signal.SIGINT, interrupt)
    for loader in loaders:
        list(loader)  # an import that is interrupted cannot be repeated
    print("running", flush=True)
    total = 0
    for epoch in itertools.count(1):
        for loader in loaders:
            taken, caught = epoch_of(loader, most=4)
            assert same(taken, list(plain_batches(loader, epoch))), (loader.dataset, epoch)
            total += caught
        if total >= rounds(30, 600):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            print(total)
            return


def run_until_interrupted(loaders):
    for loader in loaders:
        list(plain_batches(loader, 0))  # nor does the compiler heed an interrupt
    print("running", flush=True)
    while True:
        for _ in zip(*loaders, strict=False):
            pass


if __name__ == "__main__":
    mode, files, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    warnings.filterwarnings("ignore", ".*has reached its max_size")
    (catch if mode == "catch" else run_until_interrupted)([loader_of(kind, files, output) for kind in KINDS])
