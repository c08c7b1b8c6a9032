"""Patches and tiles of fields that lie on different grids."""

import tracemalloc

import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import voxfeed as vf
from tests.datasets.test_patches import centres, every
from tests.datasets.test_placing import assert_blocks_equal_samples
from voxfeed.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")
LOW = np.arange(1, 1 + 12 * 20 * 24, dtype=np.int32).reshape(12, 20, 24)


def enlarged(array, factors):
    return np.kron(array, np.ones(factors, array.dtype))


def pairs(factors=(2, 2, 2), **options):
    return vf.Dataset([{"low": LOW, "high": enlarged(LOW, factors)}], volumes=["low", "high"], **options)


def assert_match(dataset, factors=(2, 2, 2)):
    for sample in every(dataset):
        np.testing.assert_array_equal(sample["high"], enlarged(sample["low"], (1, *factors)))


@pytest.mark.parametrize(("on", "size"), [("low", (4, 5, 6)), ("high", (4, 15, 12))])
def test_pairs_span_one_extent_whichever_measures_them(on, size):
    patches = pairs((1, 3, 2)).patches(size, 30, on=on)
    assert_match(patches, (1, 3, 2))
    for sample in every(patches):
        z, y, x = sample["corner"] // (1 if on == "low" else np.array([1, 3, 2]))
        np.testing.assert_array_equal(sample["low"][0], LOW[z : z + 4, y : y + 5, x : x + 6])
    assert len({tuple(corner) for corner in centres(patches, 0)}) > 25


def test_a_grid_of_pairs_is_padded_alike_and_warns_of_split_voxels():
    tiles = pairs().grid((16, 8, 8), 2, on="low", fill=-1)
    assert len(tiles) == 12 and (tiles.sample(0)["high"][0, 24:] == -1).all()
    assert_match(tiles)
    with pytest.warns(vf.VoxfeedWarning, match="on='low'") as caught:
        every(pairs().grid(24, 3, on="high"))
    assert len(caught) == 1


EXACT = [
    vf.RandomFlip(),
    vf.RandomRotate90(),
    vf.RandomRotate90("zx"),
    vf.Crop(x=(1, None)),
    vf.Pad(y=(2, 1), fill=7),
    vf.CropOrPad(5),
    vf.CenterSquare(),
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(EXACT), min_size=1, max_size=3))
def test_exact_steps_keep_pairs_exact(steps):
    assert_match(pairs().patches((4, 6, 8), 3, on="low").map(*steps))


def ramps(shape, factor):
    """Each channel holds one coordinate of the voxel's centre, in voxels of the coarse grid."""
    return ((np.indices(np.multiply(shape, factor)) + 0.5) / factor).astype(np.float32)


@pytest.mark.parametrize("on", ["low", "high"])
@pytest.mark.parametrize(
    "steps",
    [
        [vf.RandomAffine(degrees=30, scale=0.2, translate=2, fill=np.nan)],
        [
            vf.RandomFlip(),
            vf.RandomElastic(1.0, 24, fill=np.nan),
            vf.RandomRotate90(),
            vf.RandomAffine(10, fill=np.nan),
        ],
        [vf.Resize(3), vf.RandomAffine(20, p=0.5, fill=np.nan)],
    ],
)
def test_warps_take_both_fields_from_the_same_places(on, steps):
    data = vf.Dataset([{"low": ramps((24, 24, 24), 1), "high": ramps((24, 24, 24), 3)}], volumes=["low", "high"])
    patches = data.patches(6 if on == "low" else 18, 6, on=on).map(*steps)
    gaps = []
    for sample in every(patches):
        low, high = sample["low"], sample["high"][:, 1::3, 1::3, 1::3]  # those whose centres are the coarse ones
        gaps += np.abs(low - high)[:, ((high > 1) & (high < 23)).all(axis=0)].ravel().tolist()
    assert len(gaps) > 6 and np.max(gaps) < 1e-3
    assert_blocks_equal_samples(patches)


def test_steps_with_keys_part_the_fields_and_resampling_joins_them():
    patches = pairs().patches(4, 2, on="low")
    with pytest.raises(UsageError, match="treats 'low'"):
        patches.map(vf.Crop(x=(0, 4), keys="high"), vf.RandomFlip()).sample(0)
    assert patches.map(vf.Resize(2, keys="low"), vf.RandomFlip(p=1)).sample(0)["low"].shape == (1, 2, 2, 2)
    joined = patches.map(vf.Resample(like="high"), vf.Crop(x=(1, 4))).sample(0)
    assert joined["low"].shape == joined["high"].shape == (1, 8, 8, 3)
    assert_match(pairs().patches((2, 4, 8), 2, on="low").map(vf.Resize((2, 8, 8), fit=True)))
    joined = pairs(spacing={"low": (2, 2, 2), "high": (1, 1, 1)}).patches(4, 1, on="low").map(vf.Resample(0.5)).lazy(0)
    assert joined["low"].shape == joined["high"].shape == (1, 16, 16, 16)


def test_pairs_still_move_together_behind_a_function_and_a_cache(tmp_path):
    tiles = pairs().grid(10, on="low").map(dict).cache(tmp_path, version=1).map(vf.RandomFlip(), vf.Crop(x=(1, 4)))
    for _ in range(2):
        assert_match(tiles)
    assert tiles.sample(0)["high"].shape == (1, 20, 20, 6)


def world_image(path, shape, affine):
    """Its three channels hold the world coordinates of each voxel."""
    places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    nibabel.save(nibabel.Nifti1Image(places.astype(np.float32), affine), path)
    return path


def test_fields_are_found_through_their_affines(tmp_path):
    ct = np.diag([-0.9, 0.9, 2.5, 1])
    pet = np.array([[0, 4.07, 0, -70], [-4.07, 0, 0, 66], [0, 0, 3, 8], [0, 0, 0, 1]])  # turned, wider and shorter
    item = {"ct": world_image(tmp_path / "ct.nii", (60, 60, 20), ct)}
    item["pet"] = world_image(tmp_path / "pet.nii", (20, 22, 14), pet)
    patches = vf.Dataset([item], volumes=["ct", "pet"]).patches((6, 20, 27), 20, on="ct", fill={"pet": np.nan})
    outside = 0
    for index, sample in enumerate(every(patches)):
        assert sample["pet"].shape == (3, 5, 4, 6)
        known, affine = ~np.isnan(sample["pet"][0]), patches.lazy(index)["pet"].affine
        places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices((6, 4, 5)), 0, -1)).T
        np.testing.assert_allclose(sample["pet"][:, known], places[:, known], atol=1e-3)
        assert (np.abs(places.mean((1, 2, 3)) - sample["ct"].mean((1, 2, 3))) <= (2.04, 2.04, 1.51)).all()
        assert places[0, 0, 0, 0] > places[0, 0, 0, 1] and (known == (places[2] > 7)).all()
        outside += not known.all()
    assert 0 < outside < 20
    assert_blocks_equal_samples(patches.map(vf.RandomAffine(degrees=10), vf.RandomFlip()))


def test_a_field_that_was_made_from_the_other_knows_its_place():
    high = vf.open(enlarged(LOW, (2, 2, 2)))
    low = vf.Resize((10, 15, 24))(vf.Crop(z=(4, None), y=(2, 32))(high))
    assert_match(vf.Dataset([{"low": low, "high": high}]).patches(4, 9, on="low"))


def test_identity_affines_say_nothing_and_a_crop_of_one_field_is_noticed():
    with pytest.warns(vf.VoxfeedWarning, match="identity"):
        assert_match(pairs(affine=np.eye(4)).patches(4, 3, on="low"))
    with pytest.warns(vf.VoxfeedWarning, match="steps have cropped"):
        pairs().map(vf.Crop(z=(0, 12), keys="high")).patches(4, 1, on="low").sample(0)
    assert_match(pairs().map(vf.Crop(z=(4, 12), keys="high"), vf.Crop(z=(2, 6), keys="low")).patches(4, 3, on="low"))


def test_spacings_in_different_units(tmp_path):
    for name, values, unit, size in ("low", LOW, "mm", 0.002), ("high", enlarged(LOW, (2, 2, 2)), "micron", 1):
        metadata = {"axes": "ZYX", "unit": unit, "spacing": size}
        tifffile.imwrite(
            tmp_path / f"a_{name}.tif", values.astype("u2"), imagej=True, resolution=(1 / size,) * 2, metadata=metadata
        )
    assert_match(
        vf.from_files({k: "{id}_" + k + ".tif" for k in ("low", "high")}, root=tmp_path).patches(4, 5, on="low")
    )


def slide(mask, factor, **more):
    """Its image takes no memory."""
    image = vf.open(np.broadcast_to(np.uint8(1), np.multiply(mask.shape, factor).astype(int)))
    return vf.Dataset([{"image": image, "tissue": vf.open(mask, label_map=True), **more}])


@pytest.mark.parametrize("argument", ["within", "foreground"])
def test_centres_lie_anywhere_in_the_voxels_of_a_coarse_mask(argument):
    mask = np.zeros((20, 30), np.uint8)
    mask[5, 7] = mask[11, 20] = 1
    patches = slide(mask, 8).patches(32, 200, on="image", **{argument: "tissue"})
    drawn = centres(patches, 32)
    assert mask[tuple(drawn.T // 8)].all() and len(set(map(tuple, drawn))) > 80
    assert patches.sample(0)["tissue"].shape == (1, 4, 4)
    assert_blocks_equal_samples(patches.map(vf.RandomRotate90(), vf.RandomAffine(degrees=20)))


@pytest.mark.parametrize(("coarse", "fine"), [("within", "foreground"), ("foreground", "within")])
def test_two_masks_on_different_grids(coarse, fine):
    tissue, tumour = np.zeros((10, 10), np.uint8), np.zeros((5, 80, 80), np.uint8)
    tissue[2:5, 2:8] = tumour[3, 32:64, 8:24] = 1
    data = vf.Dataset([{"tumour": vf.open(tumour, label_map=True), "tissue": vf.open(tissue, label_map=True)}])
    z, y, x = centres(data.patches((1, 8, 8), 80, on="tumour", **{coarse: "tissue", fine: "tumour"}), (1, 8, 8)).T
    assert (set(z), set(y), set(x)) == ({3}, set(range(32, 40)), set(range(16, 24)))


def test_a_2d_field_measures_patches_of_all_slices():
    data = vf.Dataset([{"low": LOW[0], "high": enlarged(LOW, (1, 2, 2))}], volumes=["low", "high"])
    for sample in every(data.patches(5, 4, on="low").map(vf.RandomFlip("yx"), vf.RandomRotate90())):
        assert sample["high"].shape == (1, 12, 10, 10)
        np.testing.assert_array_equal(sample["high"][0, 0], enlarged(sample["low"][0], (2, 2)))


@settings(max_examples=25)
@given(st.sampled_from([0.5, 2.5, 4, 9]), st.integers(3, 7), st.sampled_from([0, 0.3, 0.5, 1]), st.integers(0, 9))
def test_tiles_count_the_area_of_a_coarse_or_fine_mask(factor, size, cover, seed):
    mask = np.random.default_rng(seed).random((6, 8)) < 0.4
    data, halves = slide(mask, factor), enlarged(mask, (int(2 * factor),) * 2)
    shares = {
        (y, x): halves[2 * y : 2 * (y + size), 2 * x : 2 * (x + size)].sum() / (2 * size) ** 2
        for y, x in centres(data.grid(size, 1, on="image"), 0).tolist()
    }
    kept = centres(data.grid(size, 1, on="image", within="tissue", cover=cover), 0).tolist()
    assert kept == [list(corner) for corner, share in shares.items() if share and share >= cover]


def test_millions_of_tiles_are_listed_in_little_memory():
    y, x = np.ogrid[-500:500, -750:750]
    disc = x * x + y * y < 450**2
    tiles = slide(disc, 128).grid(64, on="image", within="tissue", cover=1)
    tracemalloc.start()
    count, (_, peak) = len(tiles), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4 * disc.sum() and peak < 20e6
    assert (tiles.sample(count - 1)["corner"] == np.argwhere(disc)[-1] * 128 + 64).all()


def test_what_cannot_be_laid_over_is_refused_or_warned_of():
    def cut(other, **options):
        return vf.Dataset([{"a": vf.open(LOW, **options), "b": other}]).patches(4, 2, on="a")

    turned = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3))
    with pytest.raises(UsageError, match=r"tilted.*Resample"):
        cut(vf.open(LOW, affine=turned), affine=np.diag([2.0, 2, 2, 1])).sample(0)
    with pytest.raises(UsageError, match="spans"):
        cut(vf.open(LOW[:6], spacing=(3, 2, 2)), spacing=(2, 2, 2)).sample(0)
    for other in np.pad(LOW, (0, 2)), LOW[::2, ::2, ::2].swapaxes(1, 2)[..., :6]:
        with pytest.warns(vf.VoxfeedWarning, match="spacing=") as caught:
            every(cut(vf.open(other)))
        assert len(caught) == 1
    with pytest.raises(UsageError, match="on='low'"):
        pairs().patches(4, 1).sample(0)
    with pytest.raises(UsageError, match="'low', 'high'"):
        pairs().grid(4, on="small").sample(0)
