"""Damage, crashes, full disks, caps, and company."""

import os
import shutil
import sys
import time

import numpy as np
import pytest

import voxfeed as vf
from tests.datasets.cache.helpers import bytes_in, entries, misses, output, scans, start
from voxfeed.datasets.cache import clear, default_folder, usage

SHAPE = (10, 100, 100)
ENTRY_BYTES = 400_000


@pytest.fixture
def arrays(tmp_path):
    return scans(tmp_path / "data", shape=SHAPE)


def scaled(root, factor=2, **options):
    return vf.from_files({"image": "data/{id}.npy"}, root=root).map(vf.Scale(factor)).cache(root / "cache", **options)


def assert_right(dataset, arrays, factor=2):
    for index, array in enumerate(arrays):
        np.testing.assert_array_equal(dataset.sample(index)["image"][0], array * factor)


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:20], lambda d: d[:-1], lambda d: d + b"x", *map(flipped, (7, 15, 70, 200_000))],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, arrays, damage):
    dataset = scaled(tmp_path).fill_cache()
    path = entries(tmp_path)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert (misses(dataset), misses(dataset)) == (1, 0)
    assert_right(dataset, arrays)


def test_a_copied_cache_hits_and_a_removed_one_is_made_again(tmp_path, arrays):
    dataset = scaled(tmp_path).fill_cache()
    (tmp_path / "cache").rename(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "cache", copy_function=shutil.copyfile)
    assert misses(dataset) == 0
    shutil.rmtree(tmp_path / "cache")
    assert (misses(dataset), misses(dataset)) == (4, 0)


def test_an_unwritable_folder_warns_once(tmp_path, arrays):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(vf.VoxfeedWarning, match="cannot be written") as caught:
        assert_right(scaled(tmp_path), arrays)
    assert len(caught) == 1


WRITER = """
import os, sys, warnings, voxfeed as vf
root, mode = sys.argv[1:]
data = vf.from_files({"image": "data/{id}.npy"}, root=root).map(vf.Scale(2))
data.sample(0)["image"].sum()
data = data.cache(root + "/cache", max_size=1_300_000 if mode == "capped" else None)
if mode == "full":
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
if mode == "crash":
    os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(sum(int(data.sample(i % 4)["image"].sum(dtype=float)) for i in range(8)), len(caught))
"""


def writer(root, mode):
    (root / f"{mode}.py").write_text(WRITER)
    return lambda: start(root / f"{mode}.py", root, mode)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of a process's files")
def test_a_write_that_fails_leaves_nothing_and_warns_once(tmp_path, arrays):
    assert output(writer(tmp_path, "full")()) == f"{4 * np.sum(arrays)} 1"
    assert bytes_in(tmp_path / "cache") == 0


def test_a_crash_leaves_no_entry_and_its_remains_are_swept(tmp_path, arrays):
    process = writer(tmp_path, "crash")()
    process.communicate()
    assert abs(process.returncode) == 9
    assert not entries(tmp_path)
    assert len(list(tmp_path.rglob("*.part"))) == 1
    assert_right(scaled(tmp_path), arrays)
    assert not list(tmp_path.rglob("*.part"))


def test_processes_share_a_capped_cache(tmp_path, arrays):
    begin = writer(tmp_path, "capped")
    for process in [begin() for _ in range(3)]:
        assert output(process).split()[0] == str(4 * np.sum(arrays))
    assert ENTRY_BYTES < bytes_in(tmp_path / "cache") <= 1_300_000


@pytest.mark.filterwarnings("ignore:.*max_size")
def test_the_cap_evicts_other_recipes_but_not_from_under_a_reader(tmp_path, arrays):
    cap = int(2.5 * ENTRY_BYTES)
    (tmp_path / "cache").mkdir()
    first = scaled(tmp_path, max_size=cap)
    with pytest.warns(vf.VoxfeedWarning, match="max_size"):
        assert misses(first) == 4
    assert misses(first) == 2
    unread = first.lazy(0)["image"]
    assert_right(scaled(tmp_path, 3, max_size=cap), arrays, 3)
    assert clear(tmp_path / "cache") == 0
    np.testing.assert_array_equal(unread.read()[0], arrays[0] * 2)
    del unread
    second = scaled(tmp_path, 3, max_size=cap)
    assert (misses(second), misses(second)) == (4, 2)
    assert bytes_in(tmp_path / "cache") <= cap
    assert misses(scaled(tmp_path, 3, max_size=ENTRY_BYTES * 1.5)) == 3


def test_long_unused_entries_make_room(tmp_path, arrays):
    scaled(tmp_path).fill_cache()
    cap = bytes_in(tmp_path / "cache") + 100
    for path in entries(tmp_path):
        os.utime(path, (time.time() - 30 * 86_400,) * 2)
    if path.stat().st_atime > time.time() - 86_400:
        pytest.skip("this system does not keep the access time that a file is given")
    os.utime(tmp_path / "data/0.npy", (1, 1))
    dataset = scaled(tmp_path, max_size=cap)
    dataset.sample(0)
    assert len(entries(tmp_path)) == 4
    assert max(path.stat().st_mtime for path in entries(tmp_path)) > time.time() - 60


def test_usage_and_clear_touch_only_their_own(tmp_path, arrays):
    scaled(tmp_path, max_size="1GB").fill_cache()
    (found,) = usage(tmp_path / "cache")
    assert (found.entries, found.nbytes, found.in_use) == (4, bytes_in(found.path), False)
    assert "Scale(factor=2)" in found.description
    others = [tmp_path / "cache" / ("0" * 32 + ".entry"), found.path / "notes.entry"]
    for path in others:
        path.write_text("mine")
    assert clear(tmp_path / "cache") == found.nbytes
    assert entries(tmp_path) == sorted(others)
    assert usage(tmp_path / "absent") == []


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path))
    vf.Dataset([{"a": 1}]).cache().sample(0)
    assert [each.path.parent for each in usage()] == [default_folder()]
    assert clear() > 0
    assert list(default_folder().iterdir()) == []


def numbers(root, count, **options):
    return vf.Dataset([{"n": n, "text": "x" * options.get("version", 0)} for n in range(count)]).cache(root, **options)


@pytest.mark.filterwarnings("ignore:.*max_size")
@pytest.mark.parametrize("room", [0, 10**6])
def test_opening_and_adding_ask_for_the_status_of_few_entries(tmp_path, monkeypatch, room):
    misses(numbers(tmp_path, 200, max_size="1GB"))
    cap, asked, lstat = bytes_in(tmp_path) + room, [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **options: asked.append(path) or lstat(path, **options))
    assert misses(numbers(tmp_path, 201, max_size=cap)) == 1
    assert len(asked) <= 16
    assert len(entries(tmp_path)) == 200 + bool(room)
    entries(tmp_path)[0].unlink()
    numbers(tmp_path, 201, max_size=cap).sample(0)
    assert len(asked) >= 199


@pytest.mark.filterwarnings("ignore:.*max_size")
def test_the_cap_holds_whatever_happened_to_the_folder(tmp_path):
    rng, ledger = np.random.default_rng(0), tmp_path / ".voxfeed-size"
    events = [
        lambda: misses(numbers(tmp_path, 10, version=int(rng.integers(900)))),
        lambda: [path.unlink() for path in entries(tmp_path)[::2]],
        lambda: ledger.write_bytes(bytes(8)),
        lambda: clear(tmp_path),
    ]
    for step in range(30):
        events[rng.integers(len(events))]()
        dataset = numbers(tmp_path, 6, version=1000 + step, max_size=12_000)
        assert (misses(dataset), misses(dataset)) == (6, 0)
        assert bytes_in(tmp_path) <= 12_000


def test_an_entry_that_another_program_has_open_is_read_or_replaced(tmp_path, arrays):
    dataset = scaled(tmp_path, max_size="1GB").fill_cache()
    path = entries(tmp_path)[0]
    path.write_bytes(path.read_bytes()[:-1])
    with path.open("rb"):
        assert_right(dataset, arrays)
        clear(tmp_path / "cache")
    assert_right(dataset, arrays)
    assert misses(dataset) == 0
