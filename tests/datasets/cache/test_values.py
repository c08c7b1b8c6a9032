"""What comes back is what went in, from a hit, a miss or a cache without room."""

import collections
import datetime
import decimal
import pickle
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import voxfeed as vf
from tests.datasets.cache.helpers import counts, scans

Pair = collections.namedtuple("Pair", ["left", "right"])


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, torch.Tensor):
        assert a.dtype == b.dtype
        assert torch.equal(a, b)
    else:
        assert getattr(a, "dtype", None) == getattr(b, "dtype", None)
        assert np.shape(a) == np.shape(b)
        np.testing.assert_equal(a, b)


def three_ways(dataset, folder, after=lambda d: d, **options):
    """Sample 0 from a miss, a hit and a cache without room."""
    cached = dataset.cache(folder, **options)
    found = [after(cached).sample(0), after(cached).sample(0)]
    assert counts(cached)["hits"] >= 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vf.VoxfeedWarning)
        return [*found, after(dataset.cache(folder / "full", max_size=1, **options)).sample(0)]


def test_every_kind_of_value(tmp_path):
    sample = {
        "none": None,
        7: (True, 2**70, float("nan"), -0.0, 1j, "é\udcff", b"\0\xff", ["list", "dict"], {1, 2}),
        (1, 2): Pair(Path("a/b.txt"), collections.OrderedDict(z=[], a={})),
        "scalars": [np.float64(0.5), np.float16(2), np.uint64(2**63), np.bool_(1), np.str_("a"), np.array(3)],
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 4)), np.array([None, "a"], object)],
        "rare": [np.array(["2024-01-01"], "M8[D]"), np.zeros(2, [("a", "f4"), ("b", "u1", 3)])],
        "tensors": [torch.ones(2, 3).bfloat16().T, torch.tensor(True), torch.zeros(0), torch.arange(6)[::2][:1]],
        "times": [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3), datetime.timedelta(1.5)],
        "decimal": decimal.Decimal("1.10"),
    }
    for found in three_ways(vf.Dataset([sample]), tmp_path):
        assert_same(found, sample)


@settings(max_examples=40)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text('abc"\\é') | arrays.arrays(arrays.scalar_dtypes(), (2, 3)),
        lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text("ab"), inner),
        max_leaves=6,
    )
)
def test_any_nesting(tmp_path, value):
    assert_same(vf.Dataset([{"value": value}]).cache(tmp_path).sample(0), {"value": value})


def test_what_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(vf.VoxfeedError, match=r"cannot store sample\['a'\]\[1\], a object"):
        vf.Dataset([{"a": [1, object()]}]).cache(tmp_path).sample(0)


def test_volumes_and_boxes_keep_their_kind(tmp_path):
    voxels = np.arange(2 * 3 * 4 * 5, dtype=np.uint16).reshape(2, 3, 4, 5)
    affine = np.array([[0, 2, 0, 1], [-1, 0, 0, 2], [0, 0, 3, 0.1], [0, 0, 0, 1]])
    sample = {
        "image": vf.open(voxels, affine=affine),
        "ink": vf.open(voxels[0, 0].astype(np.uint8), label_map=True, spacing=(0.5, 0.25)),
        "boxes": vf.Boxes([[0.1, 1, 3, 4]], label=["cat"]),
    }
    found = pickle.loads(pickle.dumps(vf.Dataset([sample]).cache(tmp_path))).lazy(0)
    for key in ("image", "ink"):
        for name in ("shape", "dtype", "spacing", "affine", "label_map", "meta"):
            assert_same(getattr(found[key], name), getattr(sample[key], name))
    assert_same(pickle.loads(pickle.dumps(found["image"]))[1, 1:, 2, ::2], voxels[1, 1:, 2, ::2])
    assert_same(found["boxes"].fields("b"), sample["boxes"].fields("b"))


def test_later_steps_see_the_same_with_or_without_room(tmp_path):
    scans(tmp_path / "data")
    files = vf.from_files({"image": "data/{id}.npy"}, root=tmp_path)
    for before in (files.grid((5, 8, 8)), files.map(vf.Resize((5, 7, 9)), vf.Scale(0.1))):
        miss, hit, uncached = three_ways(before, tmp_path / "c", lambda d: d.map(vf.RandomAffine(degrees=30)))
        assert_same(miss, hit)
        np.testing.assert_allclose(uncached["image"], hit["image"], rtol=1e-6, atol=1e-4)


def test_code_before_draws_once_and_steps_after_draw_as_before(tmp_path):
    scans(tmp_path / "data")
    files = vf.from_files({"image": "data/{id}.npy"}, root=tmp_path)
    noisy = files.map(lambda s, rng: s | {"noise": rng.random() + np.random.rand()})
    plain, cached = (d.patches(4, 3).map(vf.RandomFlip()) for d in (noisy, noisy.cache(tmp_path / "a", version=1)))
    for index in range(len(plain)):
        assert_same(cached.sample(index, 5, 2)["image"], plain.sample(index, 5, 2)["image"])
    assert noisy.cache(tmp_path / "b", version=1).sample(1, seed=8)["noise"] == cached.sample(3, seed=9)["noise"]
    twice = vf.Dataset([{}, {}]).map(lambda s: {"x": np.random.rand()}).cache(tmp_path / "c", version=1)
    assert twice.sample(0) != twice.sample(1)


def test_a_large_volume_is_written_and_read_in_little_memory(tmp_path):
    voxels = np.random.default_rng(0).integers(0, 9, (12, 1000, 1100), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", voxels, tile=(256, 256), compression="zstd", photometric="minisblack")
    dataset = vf.from_files({"image": "{id}.tif"}, root=tmp_path).map(vf.Scale(2)).cache(tmp_path / "cache")
    with vf.DataLoader(dataset.patches((2, 9, 9), 2), memory="3MiB", num_workers=0) as loader:
        vf.Scale(2)(vf.open(voxels[:1])).read()  # compiles
        tracemalloc.start()
        batches = list(loader)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert loader.report()["overshoot_bytes"] == 0
    assert len(batches) == 2
    assert peak < voxels.size  # a quarter of the entry
    assert_same(dataset.sample(0)["image"][0], voxels * np.float32(2))
    assert counts(dataset) == {"misses": 1, "hits": 1}
