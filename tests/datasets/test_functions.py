"""Apply, lazy functions and keys=."""

import threading

import numpy as np
import pytest
from scipy import ndimage

import voxfeed as vf

IMAGE = np.random.default_rng(0).normal(size=(2, 20, 40, 44)).astype(np.float32)
LABEL = (IMAGE[:1] > 1).astype(np.uint8)
AFFINE = np.diag([1.0, 2.0, 3.0, 1.0])
FACTOR = 2
pytestmark = pytest.mark.filterwarnings("ignore:The label map")  # a small one stands beside the large image


@pytest.fixture
def scans(tmp_path):
    vf.open(IMAGE, affine=AFFINE).save(tmp_path / "a_image.nii")
    vf.open(LABEL, affine=AFFINE).save(tmp_path / "a_label.nii")
    return vf.from_files({"image": "{id}_image.nii", "label": "{id}_label.nii"}, root=tmp_path, label_maps=["label"])


@pytest.fixture
def large(tmp_path):
    """32 MiB of zeros, with a number in each slice's first voxel."""
    values = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint8, (128, 512, 512))
    values[:, 0, 0] = range(128)
    values.flush()
    return vf.Dataset([{"image": tmp_path / "large.npy", "label": LABEL}] * 4, volumes=["image"], label_maps=["label"])


def smooth(values):
    return ndimage.uniform_filter(values, (1, 3, 5, 5), output=np.float64) - values[::-1]


def test_apply_gives_each_window_its_part_of_the_whole(scans):
    shapes = []

    def noted(values):
        shapes.append(values.shape)
        return smooth(values)

    applied = scans.map(vf.Apply(noted, halo=(1, 2, 2))).lazy(0)
    assert not shapes and np.array_equal(applied["image"].affine, AFFINE)
    np.testing.assert_allclose(applied["image"][1, 5:8, 0:4, 9:19], smooth(IMAGE)[1, 5:8, 0:4, 9:19], atol=1e-6)
    assert shapes == [(2, 5, 6, 14)]
    np.testing.assert_allclose(applied["image"].read(), smooth(IMAGE), atol=1e-6)
    np.testing.assert_array_equal(applied["label"].read(), LABEL)


@pytest.mark.parametrize("memory", ["256KiB", "64MiB"])
def test_a_patch_stays_a_view_through_apply(scans, memory):
    turn, whole = (
        vf.RandomAffine(degrees=30),
        vf.Dataset([{"image": vf.open(np.float32(smooth(IMAGE)), affine=AFFINE)}]),
    )
    ours = scans.patches(8, 4).map(vf.Apply(smooth, 2), turn)
    batches = [next(iter(vf.DataLoader(d, 4, seed=1, memory=memory))) for d in (ours, whole.patches(8, 4).map(turn))]
    np.testing.assert_allclose(batches[0]["image"], batches[1]["image"], atol=1e-5)


def test_apply_keeps_the_dtype_or_says_why_not():
    picture = vf.open(np.array([[4, 9], [16, 200]], np.uint8))
    assert vf.Apply(lambda values: values > 9)(picture).read().tolist() == [[[0, 0], [1, 1]]]
    assert vf.Apply(np.sqrt, dtype="float32")(picture)[0, 0].tolist() == [2, 3]
    assert vf.Apply(lambda values: values * 1.4, dtype="uint8")(picture).read().tolist() == [[[6, 13], [22, 255]]]
    for fn, words in [(np.sqrt, 'dtype="float32"'), (lambda v: v * np.int16([2]), "int16"), (np.squeeze, "same shape")]:
        with pytest.raises(vf.VoxfeedError, match=words):
            vf.Apply(fn)(picture).read()
    with pytest.raises(vf.VoxfeedError, match="halo=4"):
        vf.Apply(np.sqrt, halo=-1)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_function_counts_for_the_cache_key(scans, tmp_path, monkeypatch, is_lazy):
    calls = []

    def scaled(values):
        calls.append(1)
        return values * FACTOR

    def first(fn):
        if is_lazy:
            mapped = scans.map(lambda sample: vf.Apply(fn)(sample), lazy=True).cache(tmp_path / "cache", version=1)
        else:
            mapped = scans.map(vf.Apply(fn)).cache(tmp_path / "cache")
        return next(iter(vf.DataLoader(mapped, num_workers=1)))["image"][0]

    np.testing.assert_array_equal(first(scaled), IMAGE * 2)
    count = len(calls)
    np.testing.assert_array_equal(first(scaled), IMAGE * 2)
    assert is_lazy or len(calls) == count
    monkeypatch.setitem(globals(), "FACTOR", 3)
    np.testing.assert_array_equal(first(scaled), IMAGE * 3)
    np.testing.assert_array_equal(first(lambda values: -values), -IMAGE)


def test_a_lazy_function_gets_unread_volumes_on_the_loaders_threads(large):
    def prepare(sample):
        sample["thread"], sample["depth"] = threading.current_thread().name, int(sample["image"][0, 3, 0, 0])
        sample["label"] = sample["label"].read() + 1
        return vf.Crop(z=(1, sample["depth"]), keys="image")(sample)

    prepared = large.map(prepare, lazy=True)
    assert prepared.lazy(0)["label"].label_map
    loader = vf.DataLoader(prepared, num_workers=2, memory="4MiB")
    for batch in loader:
        assert batch["thread"] == ["voxfeed"] and batch["image"][0, 0, :, 0, 0].tolist() == [1, 2]
        np.testing.assert_array_equal(batch["label"][0], LABEL + 1)
    assert loader.report()["code_runs_in"] is None and not loader.report()["overshoot_bytes"]


def test_what_a_lazy_function_reads_is_counted(large):
    def by_slabs(sample):
        return {"total": sum(int(sample["image"][:, z : z + 16].sum()) for z in range(0, 128, 16))}

    def hoarding(sample):
        return {"count": len([sample["image"][:, z : z + 16] for z in range(0, 128, 16)])}

    loader = vf.DataLoader(large.map(by_slabs, lazy=True), num_workers=2, memory="6MiB")
    assert [int(batch["total"]) for batch in loader] == [sum(range(128))] * 4
    assert loader.report()["peak_bytes_by_use"]["the user's code"] >= 4 << 20 and not loader.report()["overshoot_bytes"]
    with pytest.raises(vf.MemoryBudgetError, match="hoarding"):
        list(vf.DataLoader(large.map(hoarding, lazy=True), num_workers=2, memory="6MiB"))


def test_random_steps_in_a_lazy_function_repeat(scans):
    def twice(sample, rng):
        return {"a": vf.RandomNoise(1)(sample["image"]), "b": vf.RandomNoise(1)(sample["image"]), "n": rng.random()}

    noisy = scans.patches(4, 6).map(twice, lazy=True)
    [batch] = vf.DataLoader(noisy, 6, seed=5, num_workers=2)
    assert not np.array_equal(batch["a"], batch["b"]) and len(set(batch["n"].tolist())) == 6
    for key in "abn":
        np.testing.assert_array_equal(batch[key], [noisy.sample(index, seed=5)[key] for index in range(6)])


def clean(sample):
    return {**sample, "label": 1 - sample["label"], "got": " ".join(sample)}


def test_keys_passes_only_those_volumes(large, scans, tmp_path):
    cleaned = large.map(clean, keys=["label"]).map(vf.Crop(z=(2, 4)), keys="image")
    batch = next(iter(vf.DataLoader(cleaned, num_workers=1, memory="8MiB")))
    assert list(batch) == ["image", "label", "got"] and batch["got"] == ["label"]
    assert batch["image"][0, 0, :, 0, 0].tolist() == [2, 3] and np.array_equal(batch["label"][0], 1 - LABEL)
    cached = [scans.map(clean, keys=keys).cache(tmp_path / "cache", version=1).sample(0) for keys in ("label", None)]
    assert [sample["got"] for sample in cached] == ["label id", "image label id"]
    with pytest.raises(vf.VoxfeedError, match=r"names \['mask'\]"):
        scans.map(clean, keys="mask").sample(0)


def test_a_function_that_reads_too_much_is_told_the_ways_out(large, scans):
    ways = r"(?s)map\(clean\).*keys=.*lazy=True.*Apply"
    with pytest.raises(vf.MemoryBudgetError, match=ways):
        list(vf.DataLoader(large.map(clean), num_workers=0, memory="16MiB"))
    for dataset, is_told in [(scans.map(clean).patches(4, 2), True), (scans.map(clean), False)]:
        list(loader := vf.DataLoader(dataset, num_workers=0, memory="64MiB"))
        assert all((word in loader.report()["advice"]) == is_told for word in ("lazy=", "keys=", "Apply"))
