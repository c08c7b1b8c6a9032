import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from voxfeed.memory.spill import SpillFile


def test_a_read_beside_a_write_leaves_both_whole(monkeypatch):
    def as_on_windows(descriptor, *arguments, **options):
        os.lseek(descriptor, 0, os.SEEK_SET)
        return mapping(descriptor, *arguments, **options)

    def round_trip(value):
        offset, out = spill.write(np.full(shape, value, np.int16)), np.empty(shape, np.int16)
        spill.read(offset, shape, (slice(None),) * 4, out)
        return np.unique(out).tolist()

    spill, shape, mapping = SpillFile(), (1, 2, 8, 8), mmap.mmap
    monkeypatch.setattr(mmap, "mmap", as_on_windows)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(3000))) == [[value] for value in range(3000)]
