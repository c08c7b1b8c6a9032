"""Measures the CPU time and memory in which the order of a huge epoch starts. Run `python -m benchmarks.order`."""

import itertools
import sys
import time
import tracemalloc

import numpy as np

from benchmarks.report import describe_machine
from voxfeed.datasets.stage import SeedKey
from voxfeed.loading.order import Order

MOST_SECONDS, MOST_BYTES = 1.0, 100e6
# Patches, volumes, mix, ranks, and the share of the epoch that is already done. The goals hold where that is 0.
CASES = [
    (10**8, 1, 16, 1, 0),
    (10**8, 10**3, 16, 1, 0),
    (10**8, 10**5, 16, 1, 0),
    (10**8, 10**6, 16, 1, 0),
    (10**8, 10**5, "all", 1, 0),
    (10**9, 10**6, 16, 1024, 0),
    (10**8, 10**5, 16, 1, 0.5),
    (10**8, 16, 16, 1, 0.5),
]


def first_indices(order: Order, done: float) -> tuple[float, itertools.chain]:
    began = time.process_time()
    indices = order.rest(SeedKey(0, 0), int(done * len(order))).indices
    first = next(indices)
    return time.process_time() - began, itertools.chain([first], indices)


def main() -> int:
    print(describe_machine(), end="\n\n")
    print("| Patches | Volumes | mix | Ranks | From | First index | Peak | Each later index |\n" + "|---" * 8 + "|")
    failed = False
    for patches, volumes, mix, ranks, done in CASES:
        order = Order(patches, np.linspace(0, patches, volumes + 1, dtype=np.int64), True, mix, ranks // 2, ranks)
        seconds, indices = first_indices(order, done)
        began = time.process_time()
        count = sum(1 for _ in itertools.islice(indices, 500_000))
        each = (time.process_time() - began) / count
        tracemalloc.start()  # apart from the timing, which it would slow
        first_indices(order, done)
        peak = tracemalloc.get_traced_memory()[1] + order.starts.nbytes
        tracemalloc.stop()
        missed = not done and (seconds > MOST_SECONDS or peak > MOST_BYTES)
        failed |= missed
        figures = f"{seconds * 1000:.0f} ms | {peak / 1e6:.0f} MB | {each * 1e6:.2f} µs"
        print(f"| {patches:,} | {volumes:,} | {mix} | {ranks:,} | {done:.0%} | {figures} |{' MISSED' * missed}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
