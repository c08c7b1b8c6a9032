"""Where patches and tiles lie: jitter, grids inside a mask, and what is beyond the volume."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import voxfeed as vf
from tests.datasets.test_patches import NUMBERED, SHAPE, centres, every, labelled
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import SeedKey
from voxfeed.datasets.stages import coverage, foreground


def assert_blocks_equal_samples(dataset):
    indices = list(range(len(dataset)))
    assert dataset._stage.make_block(indices, SeedKey(3, 0), Runner()) is not None
    [batch] = vf.DataLoader(dataset, batch_size=len(dataset), seed=3)
    for index, sample in enumerate(every(dataset, seed=3)):
        for key, value in sample.items():
            np.testing.assert_array_equal(batch[key][index], value, key)


def one_voxel(*voxel):
    label = np.zeros(SHAPE, np.uint8)
    label[voxel] = 1
    return labelled(label)


def test_full_jitter_puts_the_voxel_anywhere_in_the_patch_alike():
    patches = one_voxel(9, 70, 100).patches((2, 3, 4), 600, foreground="label", jitter=1)
    [batch] = vf.DataLoader(patches, batch_size=600, seed=0)
    counts = batch["label"].sum(0).ravel()
    assert counts.sum() == 600 and counts.min() > 0 and stats.chisquare(counts).pvalue > 0.001


def test_overhang_keeps_a_patch_centred_at_the_far_end_but_shifts_it_at_the_start():
    label = np.zeros((6, 20, 20), np.uint8)
    label[5, 1, 18] = 1
    dataset = vf.Dataset([{"image": label + 1, "label": label}], volumes=["image"], label_maps=["label"])
    patches = dataset.patches((4, 8, 9), 200, foreground="label", foreground_share=0.5, overhang=True, fill=7)
    [batch] = vf.DataLoader(patches, batch_size=200, seed=0)
    is_centred = (batch["corner"].numpy() == (3, 0, 14)).all(axis=1)
    assert 70 < is_centred.sum() < 130 and batch["corner"][~is_centred].amax(0).tolist() == [2, 12, 11]
    expected = np.pad(label + 1, (0, 9), constant_values=7)[3:7, :8, 14:23]
    assert (batch["image"][is_centred].numpy() == expected).all()


def test_jitter_by_axis_and_at_the_border():
    dataset = one_voxel(9, 70, 1).patches(9, 150, foreground="label", jitter=(0, 0.5, 1))
    z, y, x = centres(dataset, 0).T
    assert (set(z), set(y), set(x)) == ({5}, {64, 65, 66, 67, 68}, {0, 1})
    assert stats.chisquare(list(Counter(x).values())).pvalue > 0.001


def test_jitter_keeps_centres_within_the_mask_and_leaves_z_uniform_for_a_2d_one():
    assert (
        centres(one_voxel(9, 70, 50).patches(16, 5, foreground="label", within="label", jitter=1), 16) == (9, 70, 50)
    ).all()
    flat = np.zeros(SHAPE[1:], np.uint8)
    flat[70, 50] = 1
    z = centres(labelled(flat).patches(16, 300, foreground="label", jitter=1), 0)[:, 0]
    assert len(set(z)) == 5 and stats.chisquare(list(Counter(z).values())).pvalue > 0.001


@settings(max_examples=40)
@given(
    shape=st.tuples(*[st.integers(1, 12)] * 3),
    size=st.integers(3, 6),
    overlap=st.sampled_from([0, 2]),
    cover=st.sampled_from([0, 0.1, 1 / 3, 0.5, 1]),
    density=st.sampled_from([0, 0.02, 0.5, 0.99]),
    flat=st.booleans(),
)
def test_a_grid_keeps_the_tiles_inside_the_mask(shape, size, overlap, cover, density, flat):
    mask = np.random.default_rng(0).random(shape[flat:]) < density
    dataset = vf.Dataset([{"image": vf.open(np.zeros(shape)), "mask": vf.open(mask, label_map=True)}])
    expected = [
        tile["corner"].tolist()
        for tile in every(dataset.grid(size, overlap))
        if tile["mask"].any() and tile["mask"].mean() >= cover
    ]
    with pytest.MonkeyPatch.context() as patch:  # so that tiles lie across blocks, and there are several bands
        patch.setattr(coverage, "BLOCK_VOXELS", 7)
        patch.setattr(foreground, "BLOCK_VOXELS", 50)
        assert centres(dataset.grid(size, overlap, within="mask", cover=cover), 0).tolist() == expected


def test_a_missing_mask_keeps_every_tile_and_an_empty_one_none():
    items = [{"image": NUMBERED[0], "mask": mask} for mask in (NUMBERED[0] * 0, None, NUMBERED[0] == 299)]
    tiles = vf.Dataset(items, volumes=["image"], label_maps=["mask"], optional=["mask"]).grid(150, within="mask")
    assert centres(tiles, 0).tolist() == [[0, 0], [0, 150], [0, 150]]


def test_the_cache_tells_grids_inside_a_mask_apart(tmp_path):
    dataset = labelled((NUMBERED % 300 > 140).astype(np.uint8))
    grids = [dataset.grid((20, 150, 100), **o) for o in ({}, {"within": "label"}, {"within": "label", "cover": 1})]
    assert [grid.cache(tmp_path).sample(0)["image"].min() for grid in grids] == [0, 100, 200]


@pytest.mark.parametrize(
    ("options", "image", "label"),
    [
        ({"fill": -7}, {"constant_values": -7}, {}),
        ({"fill": 9, "label_fill": 255}, {"constant_values": 9}, {"constant_values": 255}),
        ({"fill": {"label": 3}}, {}, {"constant_values": 3}),
        ({"fill": "edge", "label_fill": 0}, {"mode": "edge"}, {}),
        ({"fill": {"image": "edge"}}, {"mode": "edge"}, {}),
    ],
)
def test_a_small_volume_is_padded_with_fill_and_the_dtype_is_that_of_all(options, image, label):
    small = NUMBERED[:2, :3, :9].astype(np.uint8)
    items = [{"image": array, "label": array % 2} for array in (small, NUMBERED[:4, :5, :9].astype(np.uint8))]
    data = vf.Dataset(items, volumes=["image"], label_maps=["label"])
    for dataset in data.patches((4, 5, 9), 1, **options), data.grid((4, 5, 9), **options):
        padded, whole = every(dataset)
        np.testing.assert_array_equal(padded["image"][0], np.pad(small.astype(int), [(0, 2), (0, 2), (0, 0)], **image))
        np.testing.assert_array_equal(padded["label"][0], np.pad(small % 2, [(0, 2), (0, 2), (0, 0)], **label))
        assert padded["image"].dtype == whole["image"].dtype


@pytest.mark.parametrize(
    "cut",
    [
        lambda data: data.patches(6, 20, foreground="label", foreground_share=0.7, jitter=0.8),
        lambda data: data.patches((24, 8, 8), 9, fill="reflect"),
        lambda data: data.grid((10, 50, 50), within="label", cover=0.3),
    ],
)
def test_blocks_give_what_single_samples_do(cut):
    assert_blocks_equal_samples(cut(labelled((NUMBERED % 300 > 220).astype(np.uint8))).map(vf.RandomFlip()))


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        (lambda data: data.patches(4, 1, jitter=8), "jitter=1"),
        (lambda data: data.patches(4, 1, jitter=(1, 1)), "jitter has 2 entries"),
        (lambda data: data.grid(4, within="label", cover=50), "cover=0.5"),
        (lambda data: data.patches(4, 1, fill="wrap"), '"edge" or "reflect"'),
        (lambda data: data.grid(4, cover=0.5), 'within="mask"'),
        (lambda data: data.grid(4, within="tissue"), "'image', 'label'"),
    ],
)
def test_bad_arguments_show_the_way_out(cut, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        cut(labelled(NUMBERED)).sample(0)
