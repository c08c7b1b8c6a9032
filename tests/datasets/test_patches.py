from collections import Counter

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import voxfeed as vf

SHAPE = (20, 150, 300)
NUMBERED = np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE)


def labelled(label, **more):
    return vf.Dataset([{"image": vf.open(NUMBERED), "label": vf.open(label, label_map=True), **more}])


def every(dataset, **draw):
    return [dataset.sample(i, **draw) for i in range(len(dataset))]


def centres(dataset, size):
    return np.array([dataset.lazy(i)["corner"] + np.array(size) // 2 for i in range(len(dataset))])


def test_a_patch_is_the_window_at_its_corner_and_a_pure_function():
    dataset = labelled((NUMBERED % 7).astype(np.uint8), name="a").patches((4, 8, 16), 30)
    for sample in every(dataset):
        z, y, x = sample["corner"]
        assert np.array_equal(sample["image"][0], NUMBERED[z : z + 4, y : y + 8, x : x + 16])
        assert np.array_equal(sample["label"], sample["image"] % 7) and sample["name"] == "a"
    draws = [(0, 0), (0, 0), (1, 0), (0, 1)]
    assert len({dataset.sample(3, seed, epoch)["image"].tobytes() for seed, epoch in draws}) == 3


def test_uniform_corners_reach_both_ends():
    corners = centres(vf.Dataset([{"image": vf.open(np.zeros((5, 6)))}]).patches(4, 600), (0, 0))
    counts = Counter(map(tuple, corners))
    assert len(counts) == 6 and stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("voxel", [(0, 0, 0), (19, 149, 299), (0, 149, 256)])
def test_one_foreground_voxel_in_a_corner_is_sampled(voxel):
    label = np.zeros(SHAPE, np.uint8)
    label[voxel] = 1
    assert [s["label"].sum() for s in every(labelled(label).patches(8, 10, foreground="label"))] == [1] * 10


def test_an_empty_mask_gives_uniform_patches():
    dataset = labelled(np.zeros(SHAPE, np.uint8)).patches(8, 20, foreground="label")
    assert len({tuple(sample["corner"]) for sample in every(dataset)}) == 20


def test_foreground_voxels_are_drawn_uniformly_and_at_their_share():
    label = np.zeros(SHAPE, np.uint8)
    label[5, 10, 250:260] = label[12, 100, 40] = label[13, 63:65, 40] = 1
    drawn = centres(labelled(label).patches(3, 1500, foreground="label", foreground_share=0.6), 3)
    counts = Counter(tuple(centre) for centre in drawn if label[tuple(centre)])
    assert len(counts) == 13 and stats.chisquare(list(counts.values())).pvalue > 0.001
    assert counts.total() / 1500 == pytest.approx(0.6, abs=0.04)


def test_classes_in_quotes_are_refused_for_a_mask():
    with pytest.raises(vf.VoxfeedError, match="without quotes"):
        labelled(np.ones((20, 150, 300), np.uint8)).patches(2, 1, foreground="label", classes={"1": 1}).sample(0)


@pytest.mark.filterwarnings("ignore:patches. classes= names")
def test_classes_are_weighed_whatever_their_size():
    label = np.zeros(SHAPE, np.uint8)
    label[2:18, 10:100, 10:100], label[2:18, 110:140, 10:100], label[9, 70, 200] = 1, 2, 3
    dataset = labelled(label).patches(3, 500, foreground="label", classes={1: 1, 3: 4, 9: 100})
    counts = Counter(label[tuple(centre)] for centre in centres(dataset, 3))
    assert set(counts) == {1, 3} and counts[3] / 500 == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("flat", [False, True])
def test_centres_stay_within_the_mask(flat):
    region, label = np.zeros(SHAPE, np.uint8), np.zeros(SHAPE, np.uint8)
    region[:, :30, :40] = label[:, 20:, 30:] = region[:, -2:] = 1
    dataset = labelled(label, region=vf.open(region[0] if flat else region, label_map=True))
    drawn = centres(
        dataset.patches((4, 10, 10), 200, foreground="label", foreground_share=0.5, within="region"), (4, 10, 10)
    )
    assert region[tuple(drawn.T)].all() and 0.4 < label[tuple(drawn.T)].mean() < 0.7
    assert len(set(drawn[:, 0])) == 17
    with pytest.raises(vf.VoxfeedError, match="is empty"):
        labelled(label * 0).patches(4, 1, within="label").sample(0)


def test_patches_centre_on_boxes():
    record = {"image": vf.open(NUMBERED[0]), "boxes": vf.Boxes([[100, 50, 104, 54], [0, 0, 2, 2]], label=["a", "b"])}
    for sample in every(vf.Dataset([record]).patches(20, 5, foreground="boxes", classes=["a"])):
        assert sample["boxes"].tolist() == [[8, 8, 12, 12]]


def test_the_same_mask_gives_the_same_patches_in_any_format(tmp_path):
    label = (np.random.default_rng(0).random(SHAPE) < 0.01).astype(np.uint8)
    tifffile.imwrite(tmp_path / "mask.tif", label, tile=(32, 48), compression="zlib")
    a, b = (centres(labelled(mask).patches(4, 20, foreground="label"), 4) for mask in (label, tmp_path / "mask.tif"))
    assert np.array_equal(a, b)


def test_a_small_volume_is_padded_and_counts_may_vary():
    records = [{"image": NUMBERED[:2, :3, :9] + 1, "n": n} for n in (2, 0, 3)]
    dataset = vf.Dataset(records, volumes=["image"]).patches((4, 4, 9), lambda record: record["n"])
    assert [sample["n"] for sample in every(dataset)] == [2, 2, 3, 3, 3]
    assert np.array_equal(dataset.sample(-1)["image"][0], np.pad(records[0]["image"], [(0, 2), (0, 1), (0, 0)]))
    with pytest.raises(IndexError):
        dataset.sample(5)


@given(st.tuples(*[st.integers(1, 14)] * 3), st.integers(3, 8), st.sampled_from([0, 2, 0.5]))
def test_a_grid_covers_the_volume(shape, size, overlap):
    array = np.arange(1, np.prod(shape) + 1).reshape(shape)
    rebuilt = np.zeros(np.maximum(shape, size), array.dtype)
    for sample in every(vf.Dataset([{"image": vf.open(array)}]).grid(size, overlap)):
        rebuilt[tuple(slice(start, start + size) for start in sample["corner"])] = sample["image"][0]
    assert np.array_equal(rebuilt[tuple(map(slice, shape))], array)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_with_context(axis):
    image = NUMBERED[:4, :5, :6]
    record = {"image": vf.open(image), "label": vf.open(image % 3, label_map=True)}
    planes = np.moveaxis(image, axis, 0)
    samples = every(vf.Dataset([record]).slices("zyx"[axis], context=1))
    assert len(samples) == len(planes)
    for at, sample in enumerate(samples):
        assert np.array_equal(sample["image"], planes.take([at - 1, at, at + 1], axis=0, mode="clip"))
        assert np.array_equal(sample["label"], planes[at][None] % 3) and sample["slice"] == at


def test_slices_with_foreground_can_be_cut_further():
    label = np.zeros(SHAPE, np.uint8)
    label[[3, 17], 80, 90] = 1
    dataset = labelled(label).slices(foreground="label").patches(8, 2, foreground="label")
    assert [(s["slice"], s["label"].shape, s["label"].sum()) for s in every(dataset)] == [
        (z, (1, 8, 8), 1) for z in (3, 3, 17, 17)
    ]


def test_it_is_fresh_and_repeatable_under_torchs_own_loader():
    loader = torch.utils.data.DataLoader(labelled(NUMBERED).map(vf.Normalize()).patches(4, 8), 8, num_workers=1)
    epochs = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        epochs.append(next(iter(loader))["corner"].tolist())
    assert epochs[0] == epochs[2] != epochs[1]


@pytest.mark.parametrize("step", [lambda dataset: dataset.patches(2, 1), lambda dataset: dataset.map(vf.RandomFlip())])
def test_volumes_inside_a_list_are_refused_rather_than_left_behind(step):
    with pytest.raises(vf.VoxfeedError, match="'masks' holds volumes"):
        step(labelled(NUMBERED, masks=[vf.open(NUMBERED)])).sample(0)


def test_one_file_as_an_image_and_as_a_label_map(tmp_path):
    np.save(tmp_path / "mask.npy", (np.random.default_rng(0).random((40, 40)) < 0.05).astype(np.uint8))
    for label_map in (False, True):
        dataset = vf.Dataset([{"mask": vf.open(tmp_path / "mask.npy", label_map=label_map)}]).map(vf.Resize(55))
        assert all(sample["mask"].item() for sample in every(dataset.patches(1, 50, foreground="mask")))


def test_a_long_sum_keeps_its_order_and_draws_apart():
    parts = [vf.Dataset([{"image": vf.open(NUMBERED), "part": n}]).patches(2, 1) for n in range(600)]
    samples = every(sum(parts[1:], parts[0]))
    assert [sample["part"] for sample in samples] == list(range(600))
    assert len({tuple(sample["corner"]) for sample in samples}) > 595
