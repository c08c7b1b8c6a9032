"""At ten times the size, a loader holds no more, and does at most ten times the work."""

import gc
import os
import sys
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf
from tests.soak.length import SECONDS, rounds
from tests.soak.test_scheduler import Ramp
from voxfeed.memory.spill import SpillFile
from voxfeed.volume.opening import from_reader


def deep_volumes(folder, size):
    np.save(folder / "a.npy", np.resize(np.arange(999, dtype=np.int16), (4 * size, 128, 128)))
    return vf.Dataset([{"image": folder / "a.npy"}], volumes=["image"]).map(vf.Normalize()).grid((4, 128, 128)), {}


def many_files(folder, size):
    for number in range(size):
        np.save(folder / f"{number}.npy", np.full((4, 64, 64), number, np.int16))
    return vf.from_files({"image": "{id}.npy"}, root=folder).map(vf.RandomFlip()), {}


def many_cached_files(folder, size):
    (folder / "data").mkdir()
    for number in range(size):
        np.save(folder / f"data/{number}.npy", np.full((4, 64, 64), number, np.int16))
    return vf.from_files({"image": "data/{id}.npy"}, root=folder).cache(folder / "cache", max_size="1GB"), {}


def many_records(folder, size):
    (folder / "a.csv").write_text("id,grade\n" + "".join(f"{n},{n % 5}\n" for n in range(4 * size)))
    return vf.Dataset([{"id": n} for n in range(4 * size)]).join(folder / "a.csv", on="id"), {}


def ramps(count):
    return vf.Dataset([{"image": from_reader(Ramp(n, 4, "whole", 0, False), object(), False)} for n in range(count)])


def many_patches(folder, size):
    return ramps(2).patches((2, 32, 32), size).map(vf.RandomFlip()), {}


def many_spilled_volumes(folder, size):
    return ramps(size).patches((4, 96, 96), 2), {"mix": "all", "memory": "1MB"}


def epoch(dataset, options):
    for _ in vf.DataLoader(dataset, 4, shuffle=True, seed=0, num_workers=0, **{"memory": "8MB"} | options):
        pass


def lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cpu_seconds(function):
    started = time.process_time()
    function()
    return time.process_time() - started


# Bytes a unit of size: the order's tables, and what is known of each file or open volume. A sample has 32,000 or more.
@pytest.mark.parametrize(
    ("build", "allowance"),
    [
        (deep_volumes, 500),
        (many_files, 6000),
        (many_cached_files, 6000),
        (many_records, 800),
        (many_patches, 500),
        (many_spilled_volumes, 8000),
    ],
)
def test_ten_times_the_size(tmp_path, build, allowance):
    def measured(measure, size):
        folder = tmp_path / str(len(os.listdir(tmp_path)))
        folder.mkdir()
        work = build(folder, size)
        return measure(lambda: epoch(*work))

    size = rounds(12, 200)
    measured(cpu_seconds, size)  # loads the kernels
    assert measured(lines_run, 10 * size) <= 11 * measured(lines_run, size)
    most = measured(peak_bytes, size) + 9 * size * allowance
    # A table of the whole process, such as that of interned strings, may happen to double during one run.
    assert any(measured(peak_bytes, 10 * size) <= most for _ in range(2))
    if SECONDS:
        assert measured(cpu_seconds, 10 * size) <= 20 * measured(cpu_seconds, size)


def test_the_scratch_file_takes_no_longer_for_being_full():
    def fill_and_empty(count):
        spill = SpillFile()
        for offset in [spill.write(np.zeros(8, np.uint8)) for _ in range(count)]:
            spill.free(offset)

    fill_and_empty(1)
    assert lines_run(lambda: fill_and_empty(2000)) <= 11 * lines_run(lambda: fill_and_empty(200))


@given(st.lists(st.tuples(st.integers(1, 20_000), st.integers(0, 4)), max_size=30))
def test_the_scratch_file_reuses_its_room_and_overwrites_nothing(steps):
    spill, stored = SpillFile(), {}
    for value, (size, place) in enumerate(steps):
        if place in stored:
            spill.free(stored.pop(place)[0])
        stored[place] = spill.write(np.full(size, value, np.uint8)), size, value
        assert stored[place][0] <= 10 * 65_536
        for offset, size, value in stored.values():
            spill.read(offset, (1, 1, 1, size), (slice(None),) * 4, out := np.empty((1, 1, 1, size), np.uint8))
            assert (out == value).all()
