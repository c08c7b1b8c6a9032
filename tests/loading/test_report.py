import json
import threading
import time
from html.parser import HTMLParser

import numpy as np
import pytest
from rich.console import Console

import voxfeed as vf
from tests.platforms import needs

DELAY = 0.15
STEPS = {
    "read": "reading and built-in steps",
    "dataset": "Dataset(Scans)",
    "first": "map(first)",
    "second": "map(second)",
    "model": "map_batch(model)",
    "batch_transform": "batch_transform",
    "trainer": "trainer",
}


class Stored:
    shape, dtype = (4, 4, 4), np.dtype("f4")

    def __init__(self, delay):
        self.delay = delay

    def __getitem__(self, window):
        time.sleep(self.delay)
        return np.zeros(self.shape, self.dtype)[window]


class Scans:
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(self.delay)
        return {"image": np.zeros((1, 4, 4, 4), "f4")}


def pausing(name, delay):
    def step(value):
        time.sleep(delay)
        return value

    step.__name__ = name
    return step


def report_with_delay_in(slow, **options):
    delays = {name: DELAY * (name == slow) for name in STEPS}
    first, second, model, transform, trainer = (pausing(name, delays[name]) for name in list(STEPS)[2:])
    source = [{"image": vf.open(Stored(DELAY))} for _ in range(8)] if slow == "read" else Scans(delays["dataset"])
    dataset = vf.Dataset(source).map(first, second).map_batch(model, batch_size=1, device="cpu")
    with vf.DataLoader(dataset, num_workers=2, batch_transform=transform, **options) as loader:
        for batch in loader:
            trainer(batch)
    return loader.report()


@pytest.mark.parametrize(("slow", "workers"), [*((slow, "threads") for slow in STEPS), ("second", "processes")])
def test_the_delay_is_found(slow, workers):
    report = report_with_delay_in(slow, workers=workers)
    assert report["bottleneck"] == STEPS[slow] and STEPS[slow] in report["advice"], report
    seconds = {**report["step_seconds"], "trainer": report["trainer_seconds"]}
    assert seconds.pop(STEPS[slow]) >= 8 * DELAY > 2 * max(seconds.values())
    assert slow == "trainer" or report["waited_seconds"] >= 3 * DELAY
    assert (report["batches"], report["code_runs_in"]) == (8, workers)
    assert json.loads(json.dumps(report, allow_nan=False)) == report


def test_functions_of_one_name_are_told_apart():
    loader = vf.DataLoader(vf.Dataset(Scans(0)).map(pausing("f", 0), pausing("f", 0.05)), num_workers=0)
    list(loader)
    assert loader.report()["bottleneck"] == "map(f) #2"
    assert "since num_workers=0" in str(loader.report())


def test_a_torch_dataset_that_cannot_be_sent():
    dataset = Scans(0.05)
    dataset.lock = threading.Lock()
    loader = vf.DataLoader(dataset, num_workers=2, multiprocessing_context="spawn")
    assert loader.report()["bottleneck"] is None and "No batch" in str(loader.report())
    with pytest.warns(vf.VoxfeedWarning, match=r"Scans\.lock"):
        list(loader)
    report = loader.report()
    assert report["bottleneck"] == "Dataset(Scans)" and "cannot be sent" in report["advice"]
    assert "lock" in report["code_runs_there_because"]


def test_caches_spills_and_memory(tmp_path):
    for number in range(4):
        vf.open(np.full((32, 128, 128), number, "f4")).save(tmp_path / f"{number}.nii.gz")
    scans = vf.from_files({"image": "{id}.nii.gz"}, root=tmp_path)
    loader = vf.DataLoader(scans.patches(32, 20), shuffle=True, memory="6MiB", num_workers=0)
    list(loader)
    report = loader.report()
    assert report["chunk_decodes"] == 4 and report["spilled_bytes"] == report["spills"] * 2**21 > 0
    assert sum(report["peak_bytes_by_use"].values()) == report["peak_bytes"] <= report["budget_bytes"] == 6 * 2**20
    assert "raise memory=" in report["advice"]
    loader = vf.DataLoader(scans.cache(tmp_path / "cache"), num_workers=0)
    for _ in range(3):
        list(loader)
    assert (loader.report()["cache_hits"], loader.report()["cache_misses"]) == (8, 4)
    assert "8 hits, 4 computed" in str(loader.report())


@needs("any character in a file's name")
def test_skipped_files_are_listed_as_text(tmp_path):
    name = "[red]<b>&:smile:\x1b[2J.npy"
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.zeros((2, 2, 2)))
    (tmp_path / name).write_bytes((tmp_path / "0.npy").read_bytes()[:-8])
    dataset = vf.Dataset([{"image": str(path)} for path in sorted(tmp_path.iterdir())], volumes=["image"])
    loader = vf.DataLoader(dataset, on_error="skip", seed=0, num_workers=0)
    with pytest.warns(vf.VoxfeedWarning, match="Skipped"):
        list(loader)
    report, shown = loader.report(), name.replace("\x1b", "\\x1b")
    assert list(report["skipped"]) == ["4"] and name in report["skipped"]["4"]

    terminal = Console(force_terminal=True, width=1000)
    with terminal.capture() as capture:
        terminal.print(report)
    assert shown in capture.get() and "\x1b[2J" not in capture.get()
    assert shown in "".join(str(report).split()) and "\x1b" not in str(report)

    page, tags, texts = HTMLParser(), set(), []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(report._repr_html_())
    assert tags == {"div", "table", "tr", "th", "td", "p"} and shown in "".join(texts)


def test_starting_workers_for_each_epoch_is_found():
    loader = vf.DataLoader(Scans(0), batch_size=4, num_workers=1, worker_init_fn=pausing("init", 4 * DELAY))
    for _ in range(2):
        list(loader)
    assert loader.report()["bottleneck"] == "starting epochs", loader.report()


def test_chunks_that_are_decoded_over_and_over_call_for_memory(tmp_path):
    vf.open(np.random.default_rng(0).integers(0, 255, (64, 512, 512), "u1")).save(tmp_path / "scan.zarr")
    patches = vf.from_files({"image": "{id}.zarr"}, root=tmp_path).patches(32, per_volume=200)
    for memory, is_short in [("256MiB", False), ("4MiB", True)]:
        with vf.DataLoader(patches, 4, shuffle=True, seed=0, num_workers=0, memory=memory) as loader:
            list(loader)
            assert ("raise memory=" in loader.report()["advice"]) == is_short
