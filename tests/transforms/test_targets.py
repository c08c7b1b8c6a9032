import numpy as np
import pytest
from scipy import ndimage

import voxfeed as vf

DOSE = np.random.default_rng(0).uniform(0, 70, (6, 8, 10)).astype(np.float32)
BOTH = {"image": "{id}.npy", "dose": "{id}.npy"}


def untouched(sample):
    return sample


@pytest.fixture
def sources(tmp_path):
    np.save(tmp_path / "a.npy", DOSE)
    arrays = [{"image": DOSE, "dose": DOSE}]
    return [
        vf.from_files(BOTH, root=tmp_path, targets=["dose"]),
        vf.from_table({"id": ["a"]}, BOTH, root=tmp_path, targets="dose"),
        vf.Dataset(arrays, volumes=["image"], targets=["dose"]),
        vf.Dataset(arrays).map(untouched, volumes=["image"], targets=["dose"]),
        vf.Dataset([{"image": vf.open(DOSE), "dose": vf.open(DOSE, target=True)}]),
    ]


def test_a_target_is_interpolated_and_keeps_its_values(sources, tmp_path):
    expected = ndimage.zoom(DOSE, 2, order=1, mode="nearest", grid_mode=True)
    for source in sources:
        for _ in ("stored", "loaded"):
            kept = source.map(vf.Resize((12, 16, 20))).map(untouched).cache(tmp_path / "cache", version=1)
            sample = kept.map(vf.Normalize(), vf.RandomNoise(1.0), vf.Clip(-9, 9)).sample(0)
            np.testing.assert_allclose(sample["dose"][0], expected, atol=1e-4)
            assert abs(sample["image"].mean()) < 0.2
            assert kept.lazy(0)["dose"].target and not kept.lazy(0)["image"].target


def test_a_target_stays_one_through_workers_and_gets_no_neighbouring_slices(sources):
    slices = sources[0].map(untouched).map(vf.Normalize()).slices(context=1)
    with vf.DataLoader(slices, batch_size=6, num_workers=1) as loader:
        batch = next(iter(loader))
    assert batch["image"].shape == (6, 3, 8, 10)
    np.testing.assert_array_equal(batch["dose"][:, 0], DOSE)


def test_targets_count_for_the_cache_key(sources, tmp_path):
    as_image = vf.from_files(BOTH, root=tmp_path).map(vf.Normalize()).cache(tmp_path / "cache").sample(0)
    as_target = sources[0].map(vf.Normalize()).cache(tmp_path / "cache").sample(0)
    assert abs(as_image["dose"].mean()) < 1e-3
    np.testing.assert_array_equal(as_target["dose"][0], DOSE)


def test_a_field_has_one_role():
    with pytest.raises(vf.VoxfeedError, match="not both"):
        vf.open(DOSE, label_map=True, target=True)
    with pytest.raises(vf.VoxfeedError, match="both label_maps= and targets="):
        vf.Dataset([{"dose": DOSE}], label_maps=["dose"], targets=["dose"])
    with pytest.raises(vf.VoxfeedError, match="a target to an image"):
        vf.concat([vf.open(DOSE), vf.open(DOSE, target=True)])


def test_an_images_fill_is_not_a_targets():
    padded = vf.Pad(1, fill=-1000)({"image": vf.open(DOSE), "dose": vf.open(DOSE, target=True)})
    assert (padded["image"][0, 0, 0, 0], padded["dose"][0, 0, 0, 0]) == (-1000, 0)
