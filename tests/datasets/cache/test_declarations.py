"""Every stage, transform and parameter is declared to the cache."""

import dataclasses
import inspect

import numpy as np
import pytest

import voxfeed as vf
from tests.datasets.cache.helpers import misses, scans
from voxfeed.datasets.cache.fingerprint import digest_of
from voxfeed.datasets.stage import Stage
from voxfeed.transforms.base import Transform
from voxfeed.util.tags import Tag, tag_of

NEVER_CACHED = {"FreshStage", "_SweepStage", "_Storing"}


def kinds(base):
    found = [each for kind in base.__subclasses__() for each in (kind, *kinds(kind))]
    return [kind for kind in found if kind.__module__.startswith("voxfeed.")]


def concrete(base):
    return [kind for kind in kinds(base) if not inspect.isabstract(kind) and not kinds(kind)]


def test_each_transform_has_a_tag_of_its_own():
    assert [kind for kind in concrete(Transform) if not tag_of(kind)] == []
    assert len({tag_of(kind).name for kind in concrete(Transform)}) == len(set(concrete(Transform)))


def test_each_stage_declares_itself():
    for kind in concrete(Stage):
        if not kind.is_random and kind.__name__ not in NEVER_CACHED:
            assert kind.parameters is not Stage.parameters, kind
            assert tag_of(kind) or inspect.signature(kind.parameters).return_annotation is None, kind
            assert kind.trace is not Stage.trace or kind.__len__ is Stage.__len__, f"{kind} renumbers its samples"


def test_a_key_outlives_new_names_and_parameters():
    @dataclasses.dataclass
    class Before:
        size: int
        _tag = Tag("Step", "size")

    @dataclasses.dataclass
    class After:
        extent: int
        order: int = 1
        names: list = dataclasses.field(default_factory=list)
        _memo: int = 0
        _tag = Tag("Step", size="extent")

    assert digest_of(Before(3)) == digest_of(After(3)) == digest_of(After(3, _memo=5))
    assert len({digest_of(step) for step in (After(3), After(4), After(3, 3), After(3, True), After(3, 1, [0]))}) == 5


def test_a_subclass_counts_by_all_that_it_holds():
    @dataclasses.dataclass(frozen=True)
    class Mine(vf.Scale):
        _by: int = 0

    assert len({digest_of(step) for step in (vf.Scale(2), Mine(2), Mine(2, _by=1))}) == 3


def same(sample):
    return sample


def other(sample):
    return dict(sample)


# For each method: some arguments, and for each parameter another value that gives other samples.
VARIANTS = {
    "grid": (
        {"size": (5, 8, 8), "within": "image"},
        {"size": (5, 8, 9), "overlap": 2, "on": "image", "within": None, "cover": 0.1, "fill": 3, "label_fill": 2}
        | {"min_visibility": 0.5},
    ),
    "slices": ({}, {"axis": "y", "context": 1, "foreground": "image"}),
    "encode_classes": ({"field": "id"}, {"field": "site", "classes": list("3210")}),
    "consecutive": ({"n": 2}, {"n": 3, "by": "site", "order": "rank"}),
    "map_batch": ({"fn": same}, {"fn": other, "batch_size": 2, "device": NotImplemented}),
    "cache": ({}, {"version": 2, "directory": NotImplemented, "max_size": NotImplemented}),
}
# These only choose samples or give them fields, which each entry's name covers, or are tested with the user's code.
OTHERS = {"join", "join_rle", "filter", "split", "folds", "select", "unbatch", "map", "patches", "fill_cache"}


def test_each_parameter_of_a_stage_has_a_variant():
    for name, method in inspect.getmembers(vf.Dataset, inspect.isfunction):
        if inspect.signature(method).return_annotation == "Dataset" and name[0] != "_" and name not in OTHERS:
            assert set(VARIANTS[name][1]) == set(inspect.signature(method).parameters) - {"self"}, name


@pytest.mark.parametrize("method", VARIANTS)
def test_each_variant_misses(tmp_path, monkeypatch, method):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "inner"))
    scans(tmp_path / "data")
    (tmp_path / "t.csv").write_text("id,site,rank\n0,a,3\n1,a,2\n2,b,1\n3,b,0\n")
    files = vf.from_table(tmp_path / "t.csv", {"image": "data/{id}.npy"}, root=tmp_path)
    arguments, variants = VARIANTS[method]
    for change in [{}, *({name: value} for name, value in variants.items() if value is not NotImplemented)]:
        dataset = getattr(files, method)(**arguments | change)
        cached = dataset.cache(tmp_path / "cache", version=1)
        assert misses(cached) == len(dataset), change
        np.testing.assert_equal(cached.sample(-1)["image"], dataset.sample(-1)["image"])
