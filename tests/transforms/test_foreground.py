"""CropForeground, beside MONAI's."""

import numpy as np
import pytest
import zarr
from monai.transforms import CropForegroundd

import voxfeed as vf
from voxfeed.transforms import foreground


@pytest.fixture
def fetched(monkeypatch):
    """The voxels of each block that a scan reads."""
    sizes, fetch = [], foreground.fetch

    def counted(*arguments):
        sizes.append((block := fetch(*arguments)).size)
        return block

    monkeypatch.setattr(foreground, "fetch", counted)
    return sizes


@pytest.mark.parametrize("seed", range(8))
def test_the_box_is_monais(seed):
    rng = np.random.default_rng(seed)
    shape = (2, 20, 130, 140) if seed % 2 else (3, 700, 500)
    image, label = rng.integers(-9, 6, shape, np.int16), rng.integers(0, 3, (1, *shape[1:]), np.uint8)
    image[tuple(rng.integers(0, n, 3) for n in shape)] = 6
    margin = rng.integers(0, 9, len(shape) - 1).tolist()
    theirs = CropForegroundd(["image", "label"], "image", lambda x: x > 5, margin=margin, allow_smaller=True)(
        {"image": image, "label": label}
    )
    axes = "czyx" if seed % 2 else "cyx"
    sample = {"image": vf.open(image, axes=axes), "label": vf.open(label, axes=axes, label_map=True)}
    for key, cropped in vf.CropForeground("image", 5, margin)(sample).items():
        assert np.array_equal(cropped.read(), theirs[key])


def test_geometry_points_and_the_way_back():
    voxels = np.zeros((6, 8, 9), np.float32)
    voxels[2:4, 1:6, 5:], voxels[0, 0, 0] = 3, np.nan
    image = vf.open(voxels, affine=np.diag([1, 2, 3, 1]))
    cropped = vf.CropForeground("image")({"image": image, "marks": vf.Points([[6, 2, 3], [0, 0, 0]])})
    assert cropped["image"].affine[:3, 3].tolist() == [5, 2, 6]
    assert cropped["marks"].xyz.tolist() == [[1, 1, 1]]
    assert np.array_equal(vf.Resample(like=image)(cropped["image"]).read()[0], np.nan_to_num(voxels))
    assert vf.CropForeground("image")(image).shape == (1, 2, 5, 4)


def test_a_2d_source_keeps_every_slice_and_keys_choose_what_is_cropped():
    sample = {"image": vf.open(np.ones((4, 6, 7))), "mask": vf.open(np.pad(np.ones((2, 3)), 2), label_map=True)}
    cropped = vf.CropForeground("mask", keys=["image"])(sample)
    assert (cropped["image"].shape, cropped["mask"].shape) == ((1, 4, 2, 3), (1, 6, 7))


def test_statistics_follow_the_box_and_not_the_step():
    image = vf.open(np.arange(8.0).repeat(2).reshape(8, 2))
    for rows in slice(0, 2), slice(3, 8):
        mask = np.zeros((8, 2))
        mask[rows] = 1
        cropped = vf.CropForeground("mask")({"image": image, "mask": vf.open(mask)})["image"]
        assert vf.Rescale()(cropped)[0, :, 0][[0, -1]].tolist() == [0, 1]


def test_a_volume_larger_than_the_budget_is_scanned_once_and_counted(tmp_path, fetched):
    voxels = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint8, (96, 512, 512))
    voxels[40:44, 100:108, 7:19] = 1
    voxels.flush()
    cropped = vf.Dataset([{"image": vf.open(tmp_path / "large.npy")}]).map(vf.CropForeground("image"))
    by_function = vf.Dataset([cropped.records()[0]]).map(lambda sample: vf.CropForeground("image")(sample), lazy=True)
    for dataset in cropped, by_function:
        with vf.DataLoader(dataset, memory="400KiB") as loader, pytest.raises(vf.MemoryBudgetError):
            list(loader)
    with vf.DataLoader(cropped, memory="16MiB") as loader:
        assert [batch["image"].shape for _ in range(3) for batch in loader] == [(1, 1, 4, 8, 12)] * 3
    assert (sum(fetched), max(fetched)) == (voxels.size, 1 << 18)


def test_a_sparse_store_costs_what_is_stored(tmp_path, fetched):
    store = zarr.create_array(tmp_path / "sparse.zarr", shape=(2048,) * 3, chunks=(64,) * 3, dtype="u1")
    store[70, 1000, 2000] = store[900, 1001, 30] = 1
    assert vf.CropForeground("image")(vf.open(tmp_path / "sparse.zarr")).shape == (1, 831, 2, 1971)
    assert sum(fetched) < 3 * 64**3


def test_without_foreground_it_warns_and_keeps_all():
    with pytest.warns(vf.VoxfeedWarning, match="no voxel of .* exceeds 1"):
        assert vf.CropForeground("image", 1)({"image": vf.open(np.ones((3, 4)))})["image"].shape == (1, 3, 4)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.CropForeground(np.ones(9)), r'CropForeground\("image"\)'),
        (lambda: vf.CropForeground("a", above=lambda x: x > 0), "above=-500"),
        (lambda: vf.CropForeground("a", margin=-1), r"margin=\(2, 10, 10\)"),
        (lambda: vf.CropForeground("b")({"a": vf.open(np.ones((3, 4)))}), r"not among.*\['a'\]"),
        (
            lambda: vf.CropForeground("b", keys="a")({k: vf.open(np.ones((n, 4))) for k, n in (("a", 3), ("b", 9))}),
            "'b'",
        ),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()


@pytest.mark.parametrize("is_flat", [False, True])
def test_mask_fills_the_chosen_channels_of_images_in_every_patch(is_flat):
    rng = np.random.default_rng(0)
    image, mask = rng.integers(1, 99, (3, 9, 20, 22), np.int16), rng.integers(-1, 2, (9, 20, 22)[is_flat:], np.int8)
    cases = vf.Dataset([{"image": image, "mask": mask}], volumes=["image"], label_maps=["mask"], axes={"image": "CZYX"})
    step = vf.Mask("mask", above=-1, fill=-0.5, channels=[0, 2])
    expected = np.where((mask > -1) | (np.arange(3) == 1)[:, None, None, None], image, -0.5)
    whole = cases.map(step).sample(0)
    assert whole["image"].dtype == np.float32 and (whole["image"] == expected).all() and (whole["mask"] == mask).all()
    assert (cases.map(step, vf.Channels([2])).sample(0)["image"] == expected[2:]).all()
    for patches in (cases.map(step).patches(5, 6), cases.patches(5, 6).map(step)):
        for batch in vf.DataLoader(patches, batch_size=3, num_workers=0):
            for patch, (z, y, x) in zip(batch["image"].numpy(), batch["corner"].tolist(), strict=True):
                assert (patch == expected[:, z : z + 5, y : y + 5, x : x + 5]).all()


def test_mask_refuses_a_mask_that_does_not_fit():
    image = vf.open(np.ones((2, 4, 8, 8)))
    for mask, step, message in [
        (image, vf.Mask("mask"), "has 2 channels. Make them one"),
        (vf.open(np.ones((4, 8, 8))), vf.Mask("mask", channels=[2]), "has 2 channels"),
        (vf.open(np.ones((2, 8, 8))), vf.Mask("mask", keys="image"), "shape"),
        (image, vf.Mask("other"), "'other' is not among"),
    ]:
        with pytest.raises(vf.VoxfeedError, match=message):
            step({"image": image, "mask": mask})
    assert vf.Mask("mask")({"image": image, "mask": None})["image"].read().all()
