"""What calls change makes no miss, and what anything else changes does."""

import collections
import functools
import gc
import importlib
import json
import os
import re
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch

import voxfeed as vf
from tests.datasets.cache.helpers import misses, rewritten
from voxfeed.datasets.cache import entry


@pytest.fixture
def cached(tmp_path):
    return lambda step: vf.Dataset([{"x": 1}, {"x": 2}]).map(step).cache(tmp_path / "cache", version=1)


class Filling:
    def __init__(self, **options):
        self.options = options

    def __call__(self, sample):
        self.options.setdefault("bias", 0)
        self.options.setdefault("more", {"power": 1})
        return (sample["x"] * self.options["gain"] + self.options["bias"]) ** self.options["more"]["power"]


def test_an_option_that_was_filled_in_counts_once_the_user_sets_it(cached):
    dataset = cached(step := Filling(gain=2))
    assert [misses(dataset), misses(dataset), misses(cached(Filling(gain=2)))] == [2, 0, 0]
    assert cached(Filling(gain=3)).sample(1) == 6
    step.options["bias"] = 1
    assert dataset.sample(1) == 5
    step.options["more"]["power"] = 2
    assert dataset.sample(1) == 25


class Lazy:
    def __init__(self, gain):
        self.gain, self.model = gain, None

    def __call__(self, sample):
        if self.model is None:
            self.model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
            self.model.weight.data[:] = self.gain
        return self.model(torch.ones(1)).item() * sample["x"]


def test_a_table_from_earlier_settings_is_not_stored_as_the_new_ones(cached):
    dataset = cached(step := Lazy(1))
    assert misses(dataset) == 2
    step.gain = 5
    assert (dataset.sample(1), misses(dataset), misses(dataset)) == (2, 1, 0)
    assert cached(Lazy(5)).sample(1) == 10


def test_new_weights_in_a_model_that_a_call_made_count(cached):
    dataset = cached(step := Lazy(1))
    assert [misses(dataset), misses(dataset)] == [2, 0]
    step.model.weight.data[:] = 4
    assert dataset.sample(1) == 8


def test_a_model_that_a_call_made_is_not_kept_alive(cached):
    misses(cached(step := Lazy(1)))
    model = weakref.ref(step.model)
    del step
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("table", [False, True])
def test_steps_that_share_what_they_write_to_both_hit(cached, table):
    calls, seen = collections.Counter(), {}

    def scaling(gain):
        def scale(sample):
            calls[gain] += 1
            if table:
                seen[gain, sample["x"]] = "yes"
            return sample["x"] * gain

        return scale

    assert [misses(cached(scaling(gain))) for gain in (1, 2, 3) * 2] == [2, 2, 2, 0, 0, 0]
    assert calls == {1: 2, 2: 2, 3: 2}


def test_a_setting_changed_between_batches_is_not_taken_for_the_codes_doing(cached):
    settings = {"gain": 1, "calls": 0}

    def scale(sample):
        settings["calls"] += 1
        return sample["x"] * settings["gain"]

    loader = vf.DataLoader(cached(scale), num_workers=0)
    for _ in loader:
        settings["gain"] = 10
    assert [int(batch) for batch in loader] == [10, 20]


def test_any_edits_and_calls_give_what_a_copy_without_a_cache_gives(cached):
    class Step:
        def __init__(self):
            self.options, self.log, self.calls, self.scales = {"gain": 1}, [], 0, np.ones(2)

        def __call__(self, sample):
            self.calls += 1
            self.log.append(sample["x"])
            return self.result(self.options.setdefault("bias", 0), sample["x"])

        def result(self, bias, x):
            return x * self.options["gain"] * self.scales.sum() + bias

    rng, step = np.random.default_rng(0), Step()
    dataset = cached(step)
    edits = [
        lambda n: step.options.update(gain=n),
        lambda n: step.options.update(bias=n),
        lambda n: step.options.pop("bias", None),
        lambda n: step.scales.fill(n),
        lambda n: step.log.clear(),
    ]
    for _ in range(80):
        edits[rng.integers(len(edits))](int(rng.integers(3)))
        index = int(rng.integers(2))
        assert dataset.sample(index) == step.result(step.options.get("bias", 0), index + 1)
        calls = step.calls
        dataset.sample(index)
        assert step.calls == calls


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a module as `pip install .` would."""
    (about := tmp_path / "site-packages/my_project-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: my_project\nVersion: 1\n")
    (about / "RECORD").write_text("my_project.py,,\n")
    (about / "direct_url.json").write_text(json.dumps({"url": tmp_path.as_uri(), "dir_info": {}}))
    monkeypatch.syspath_prepend(about.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (about.parent / "my_project.py").write_text(source)
        sys.modules.pop("my_project", None)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("my_project", None)


def test_an_installed_project_counts(cached, project):
    for gain in (2, 3):
        project(f"def scale(sample): return sample['x'] * {gain}")
        assert cached(importlib.import_module("my_project").scale).sample(0) == gain


def test_a_module_that_a_function_imports_counts(cached, project):
    def scale(sample):
        from my_project import GAIN

        return sample["x"] * GAIN

    project("GAIN = 2")
    dataset = cached(scale)
    assert [misses(dataset), misses(dataset)] == [2, 0]
    sys.modules["my_project"].GAIN = 3
    assert dataset.sample(0) == 3


class Folder:
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return int(np.load(f"{self.root}/{index}.npy"))


@pytest.mark.parametrize("holder", ["Dataset", "field"])
def test_a_folder_with_a_plain_name_counts(tmp_path, monkeypatch, holder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    np.save("scans/0.npy", 1)
    by_field = vf.Dataset([{"folder": "scans"}]).map(lambda sample: int(np.load(sample["folder"] + "/0.npy")))
    dataset = (by_field if holder == "field" else vf.Dataset(Folder("scans"))).cache("cache", version=1)
    assert [misses(dataset), misses(dataset)] == [1, 0]
    rewritten("scans/0.npy", lambda path: np.save(path, 2))
    assert dataset.sample(0) == 2


def test_a_label_that_names_the_samples_folder_does_not_tie_it_to_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cat").mkdir()
    for name in "ab":
        np.save(f"cat/{name}.npy", np.ones((2, 2)))
        assert misses(vf.from_files({"image": "{label}/{id}.npy"}).map(dict).cache("cache", version=1)) == 1


class Location(os.PathLike):
    def __fspath__(self):
        return "somewhere"


HOLDERS = {
    "a tensor": lambda: torch.zeros(1),
    "an array": lambda: np.zeros(1).view(type("Array", (np.ndarray,), {})),
    "a partial function": lambda: functools.partial(int),
    "a path": Location,
    "a set": type("Names", (set,), {}),
    "a module": lambda: types.ModuleType("settings"),
    "a class": lambda: type("Settings", (), {}),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_setting_counts_whatever_holds_it(cached, name):
    for gain, expected in ((1, 2), (2, 2), (1, 0)):
        holder = HOLDERS[name]()
        holder.gain = gain
        dataset = cached(lambda sample, holder=holder: holder.gain)
        assert (misses(dataset), dataset.sample(0)) == (expected, gain)


def test_a_setting_counts_at_the_end_of_a_long_chain_or_pattern(cached):
    def last(sample, link):
        while hasattr(link, "next"):
            link = link.next
        return link.pattern[-1]

    for digit in "12":
        link = re.compile("a" * 300 + digit)
        for _ in range(400):
            link = types.SimpleNamespace(next=link)
        assert cached(functools.partial(last, link=link)).sample(0) == digit


def test_a_global_that_is_looked_up_by_its_text_counts(cached, project):
    for gain in (2, 3):
        project(f"def large(): return {gain}\ndef scale(sample, kind='large'): return globals()[kind]()")
        assert cached(importlib.import_module("my_project").scale).sample(0) == gain


class Notes:
    def __init__(self, root, name):
        self.root, self.name = root, name

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with open(f"{self.root}/calls.txt", "a") as log, open(f"{self.root}/{self.name}") as notes:
            log.write("x")
            return notes.read()


@pytest.mark.parametrize("name", ["labels.json", "cat.txt", "IM0001", "a.xml"])
def test_annotations_in_a_datasets_folder_count_and_its_log_does_not(tmp_path, name):
    (root := tmp_path / "data").mkdir()
    np.save(root / "cat.npy", 1)
    dataset = vf.Dataset(Notes(root, name)).cache(tmp_path / "cache", version=1)
    for text, expected in (("a", 1), ("a", 0), ("b", 1)):
        (root / name).write_text(text)
        assert (misses(dataset), dataset.sample(0)) == (expected, text)


def test_an_entry_with_no_note_of_a_settings_file_holds_until_that_changes(cached, tmp_path, monkeypatch):
    (path := tmp_path / "settings.yaml").write_text("a")
    dataset, draft = cached(lambda sample: path.read_text()), entry.Draft.__init__
    with monkeypatch.context() as patch:
        patch.setattr(entry.Draft, "__init__", lambda self, sample, notes: draft(self, sample, {"depends": {}}))
        assert misses(dataset) == 2
    assert misses(dataset) == 0
    path.write_text("b")
    os.utime(path, (time.time() + 10,) * 2)
    assert (misses(dataset), misses(dataset), dataset.sample(0)) == (2, 0, "b")
