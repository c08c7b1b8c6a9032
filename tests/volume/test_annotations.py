"""Boxes and points against the voxels that they mark."""

import pickle

import numpy as np
import pytest
from scipy import ndimage

import voxfeed as vf
from voxfeed.volume import annotations

SIZE = (20, 28, 36)
STEPS = {
    "crop": lambda: vf.Crop(z=(2, 15), x=(5, 30)),
    "pad": lambda: vf.Pad(((1, 2), 3, (4, 0))),
    "flip": lambda: vf.RandomFlip(),
    "turn": lambda: vf.RandomRotate90("zx"),
    "resize": lambda: vf.Resize((30, 21, 50)),
    "resample": lambda: vf.Resample(1.3),
    "reorient": lambda: vf.Reorient("SLA"),
    "like": lambda: vf.Resample(like=vf.open(np.zeros((25, 25, 25), np.uint8), affine=tilted())),
    "affine": lambda: vf.RandomAffine(30, 0.2, 3),
    "elastic": lambda: vf.RandomElastic(magnitude=1.5, wavelength=40),
}


def tilted():
    return np.array([[0.9, 0, 0.3, 2], [0, 1.1, 0, 1], [-0.3, 0, 0.9, 9], [0, 0, 0, 1]])


def ramps(size=SIZE):
    """Each voxel holds its own x, y, z, so the value under a moved point says where it came from."""
    return vf.open(np.indices(size, np.float32)[::-1].copy(), axes="CZYX" if len(size) == 3 else "CYX")


def scattered(count, size=SIZE, seed=0, margin=0):
    return np.random.default_rng(seed).uniform(margin - 0.5, np.array(size[::-1]) - 0.5 - margin, (count, len(size)))


def assert_on_their_voxels(sample, xyz):
    points, image = sample["points"], sample["image"]
    inner = ((points >= 1) & (points <= np.array(image.shape[:0:-1]) - 2)).all(axis=1)  # a resize repeats the edge
    found = np.array([ndimage.map_coordinates(c, points[inner].T[::-1], order=1) for c in image]).T
    whole = ndimage.map_coordinates(sample["ones"][0], points[inner].T[::-1], order=1) > 1 - 1e-5
    np.testing.assert_allclose(found[whole], xyz[sample["points_id"][inner]][whole], atol=0.15)
    return whole.sum()


def marked(xyz, size=SIZE, **options):
    ones = np.pad(np.ones([n - 2 for n in size], np.float32), 1)
    affine = {"affine": np.diag([1.0, 1, 1.5, 1])} if len(size) == 3 else {}
    return {
        "image": vf.open(ramps(size), **affine),
        "ones": vf.open(ones, **affine),
        "points": vf.Points(xyz, id=np.arange(len(xyz)), **options),
    }


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("in_patches", [False, True])
def test_points_stay_on_their_voxels(name, in_patches):
    xyz = scattered(600)
    dataset = vf.Dataset([marked(xyz)])
    dataset = (dataset.patches((16, 20, 32), 1) if in_patches else dataset).map(STEPS[name](), vf.RandomFlip())
    for seed in range(3):
        assert assert_on_their_voxels(dataset.sample(0, seed), xyz) > 20


def test_points_in_2d_follow_too():
    xyz = scattered(300, (40, 50))
    steps = vf.RandomAffine(40, 0.2), vf.RandomElastic(1.5, 40), vf.RandomRotate90()
    sample = vf.Dataset([marked(xyz, (40, 50))]).patches(24, 1).map(*steps).sample(0)
    assert sample["points"].shape[1] == 2 and assert_on_their_voxels(sample, xyz) > 20


@pytest.mark.parametrize("name", STEPS)
def test_a_3d_box_is_the_extent_of_its_mask(name):
    mask = np.zeros(SIZE, np.uint8)
    mask[7:13, 9:18, 12:24] = 1
    label = vf.open(mask, label_map=True, affine=np.diag([1.0, 1, 1.5, 1]))
    dataset = vf.Dataset([{"label": label, "boxes": vf.Boxes([[12, 9, 7, 24, 18, 13]])}]).map(STEPS[name]())
    for seed in range(3):
        sample = dataset.sample(0, seed)
        voxels = np.argwhere(sample["label"][0])[:, ::-1]
        slack = {"affine": 1.6, "elastic": 1.1, "like": 1.1, "resize": 0.5, "resample": 0.5}.get(name, 0)
        np.testing.assert_allclose(sample["boxes"][0], [*voxels.min(axis=0), *voxels.max(axis=0) + 1], atol=slack)


@pytest.mark.parametrize("seed", range(6))
def test_looking_rows_up_gives_what_moving_all_of_them_does(seed, monkeypatch):
    size = (40, 200, 300)[seed % 2 :]
    xyz = scattered(3000, size, seed, margin=-20)
    sides = np.random.default_rng(seed).uniform(0.1, 9, xyz.shape)
    fields = {"points": vf.Points(xyz), "boxes": vf.Boxes(np.hstack([xyz, xyz + sides])[:300], id=np.arange(300))}
    steps = [vf.RandomAffine(45, (0.6, 1.4), 4), vf.RandomFlip(), vf.RandomElastic(2, 30), vf.RandomAffine(20)]
    dataset = vf.Dataset([{"image": vf.open(np.zeros(size, np.uint8))} | fields]).patches(40, 1).map(*steps[: 2 + seed])
    looked_up = dataset.lazy(0, seed)
    expected = {key: looked_up[key].fields(key) for key in fields}
    monkeypatch.setattr(annotations, "_FEW", 10**9)
    for key in fields:
        np.testing.assert_equal(dataset.lazy(0, seed)[key].fields(key), expected[key])
    assert len(looked_up["points"]) > 10


def test_each_point_lies_in_one_tile_even_on_a_border_and_after_a_flip():
    xyz = np.array([(x, y) for x in (-0.5, 0, 7.5, 8, 15.49) for y in (-0.5, 7.5, 15)])
    tiles = vf.Dataset([marked(xyz, (16, 16))]).grid(8).map(vf.RandomFlip(p=1), vf.CropOrPad(8))
    samples = [tiles.sample(i) for i in range(4)]
    assert sorted(np.concatenate([sample["points_id"] for sample in samples])) == list(range(len(xyz)))
    for sample in samples:
        np.testing.assert_allclose(7 - sample["points"] + sample["corner"][::-1], xyz[sample["points_id"]], atol=1e-6)


def test_kept_points_say_whether_they_are_visible(tmp_path):
    xyz = scattered(200)
    kept, dropped = (vf.Dataset([marked(xyz, keep=keep)]) for keep in (True, False))
    kept = kept.map(lambda sample: sample).cache(tmp_path, version=1)
    kept, dropped = (each.grid(16).map(vf.Resize(10)).sample(3) for each in (kept, dropped))
    assert kept["points"].shape == (200, 3) and kept["points_visible"].dtype == bool
    np.testing.assert_array_equal(np.flatnonzero(kept["points_visible"]), dropped["points_id"])
    np.testing.assert_allclose(kept["points"][kept["points_visible"]], dropped["points"], atol=1e-5)


def test_a_point_behind_a_wall_stays_hidden_and_own_flags_are_kept():
    points = vf.Points([(2, 2), (3, 3), (9, 2)], keep=True, visible=[2, 0, 1])
    sample = vf.Pad(x=8)(vf.Crop(x=(0, 6))({"image": ramps((8, 12)), "points": points}))
    assert sample["points"].xyz.tolist() == [[10, 2], [11, 3], [17, 2]]
    assert sample["points"].columns["visible"].tolist() == [2, 0, 0]


@pytest.mark.parametrize("axis", "zyx")
def test_slices_keep_what_reaches_into_them(axis):
    mask = np.zeros(SIZE, np.uint8)
    mask[7:13, 9:18, 12:24] = 1
    xyz = scattered(30).round().clip(0, None)
    fields = marked(xyz) | {"boxes": vf.Boxes([[12, 9, 7, 24, 18, 13]]), "mask": vf.open(mask, label_map=True)}
    dataset = vf.Dataset([fields])
    by_boxes, by_mask = (dataset.slices(axis, foreground=key) for key in ("boxes", "mask"))
    assert [s["slice"] for s in by_boxes] == [s["slice"] for s in by_mask]
    for sample in by_boxes:
        pixels = np.argwhere(sample["mask"][0])[:, ::-1]
        assert sample["boxes"].tolist() == [[*pixels.min(axis=0), *pixels.max(axis=0) + 1]]
    seen = []
    for sample in dataset.slices(axis, foreground="points"):
        x, y = sample["points"].astype(int).T
        assert len(x) and np.array_equal(sample["image"][:, y, x].T, xyz[sample["points_id"]])
        seen += sample["points_id"].tolist()
    assert sorted(seen) == list(range(30))


def test_patches_are_centred_on_points_and_3d_boxes_by_class():
    points = vf.Points([(10, 10, 5), (25.4, 17.6, 12), (99, 0, 0)], label=["a", "b", "b"], keep=True)
    boxes = vf.Boxes([[12, 9, 7, 24, 18, 13]])
    dataset = vf.Dataset([{"image": ramps(), "points": points, "boxes": boxes}])
    for sample in dataset.patches(7, 8, foreground="points", classes=["b"]):
        assert sample["image"][:, 3, 3, 3].tolist() == [25, 18, 12]
    assert dataset.patches(7, 1, foreground="boxes").sample(0)["image"][:, 3, 3, 3].tolist() == [18, 13, 10]
    mask = np.zeros(SIZE, np.uint8)
    mask[:8] = 1
    limited = vf.Dataset([dataset.lazy(0) | {"mask": vf.open(mask)}]).patches(7, 8, foreground="points", within="mask")
    assert {tuple(sample["image"][:, 3, 3, 3]) for sample in limited} == {(10, 10, 5)}


def test_a_patch_drops_boxes_that_it_hardly_shows():
    boxes = vf.Boxes([[6, 0, 11, 2], [7, 2, 11, 4], [4, 4, 12, 6], [-9, 6, 2, 8]], id=range(4))
    dataset = vf.Dataset([{"image": ramps((8, 16)), "boxes": boxes}])
    tiles = dataset.grid(8, min_visibility=0.5).map(vf.RandomFlip(), vf.Resize(5))
    assert [tile["boxes_id"].tolist() for tile in tiles] == [[2, 3], [0, 1, 2]]
    zoomed_out = dataset.grid(8, min_visibility=0.9).map(vf.RandomAffine(scale=(0.4, 0.4)))
    assert zoomed_out.sample(0)["boxes_id"].tolist() == [0, 1, 2, 3]
    assert dataset.patches(8, 1, min_visibility=1).sample(0, seed=1).keys() == dataset.patches(8, 1).sample(0).keys()
    with pytest.raises(vf.VoxfeedError, match="min_visibility="):
        dataset.patches(8, 1, min_visibility=50)


def shift_points(sample):
    return sample | {"points": sample["points"] + 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_they_are_encoded_cached_sent_to_workers_and_collated(tmp_path, workers):
    items = [
        {"points": vf.Points([(1, 2, 3), (4, 5, 6)], label=["b", "a"]), "boxes": vf.Boxes([[0, 0, 0, 2, 3, 4]])},
        {"points": vf.Points([]), "boxes": vf.Boxes([])},
    ]
    dataset = vf.Dataset([{"image": ramps()} | item for item in items]).encode_classes("points_label").cache(tmp_path)
    dataset = dataset.map(shift_points, vf.RandomRotate90("zy", p=0), vf.Pad(z=(2, 0)))
    for _ in range(2):
        (batch,) = vf.DataLoader(dataset, batch_size=2, num_workers=workers)
        assert batch["points"][0].tolist() == [[2, 3, 6], [5, 6, 9]] and batch["points_label"][0].tolist() == [1, 0]
        assert batch["boxes"][0].tolist() == [[0, 0, 2, 2, 3, 6]]
        assert batch["points"][1].shape == (0, 3) and batch["boxes"][1].shape == (0, 6)


def test_a_changed_point_misses_the_cache(tmp_path):
    for x, keep in (1, False), (2, False), (2, True):
        sample = vf.Dataset([marked([(x, 2, 3)], keep=keep)]).cache(tmp_path).sample(0)
        assert sample["points"][0, 0] == x and ("points_visible" in sample) == keep


def test_a_patch_survives_pickling():
    points = vf.Dataset([marked(scattered(500))]).patches(12, 1).map(vf.RandomAffine(20)).lazy(0)["points"]
    np.testing.assert_equal(pickle.loads(pickle.dumps(points)).fields("p"), points.fields("p"))


def test_they_are_shown_in_the_slices_that_they_reach():
    sample = {"image": vf.open(np.zeros(SIZE, np.uint8)), "points": vf.Points([(9, 20, 3)])}
    sample["boxes"] = vf.Boxes([[12, 9, 7, 24, 18, 13]])

    def extent(data, **options):
        pixels = np.argwhere((np.asarray(vf.show(data, size=360, **options)) == (255, 214, 10)).all(axis=2)) - (22, 6)
        return [*pixels.min(axis=0), *pixels.max(axis=0) + 1] if len(pixels) else None

    (batch,) = vf.DataLoader(vf.Dataset([sample]))
    for data in sample, batch:
        assert extent(data, axis="z", index=3) == [202, 92, 208, 98]
        assert extent(data, axis="z", index=12) == [90, 120, 180, 240]
        assert extent(data, axis="y", index=9) == [70, 120, 130, 240]
        assert extent(data, axis="z", index=13) is None
        assert extent(data, axis="z", boxes=False) == [202, 92, 208, 98]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vf.Points([1, 2, 3]), r"\(N, 2\) or \(N, 3\)"),
        (lambda: vf.Points([(1, 2), (3, np.nan)]), "row 1"),
        (lambda: vf.Points([(1, 2)], label=[1, 2]), "column 'label'"),
        (lambda: vf.Points([(1, 2)], keep=[1]), "True or False"),
        (lambda: vf.Boxes([[1, 2, 3, 4, 5]]), r"\(N, 4\) or \(N, 6\)"),
        (lambda: vf.Points.concat([vf.Points([(1, 2)]), vf.Points([(1, 2, 3)])]), "cannot be joined"),
        (lambda: vf.Pad(1)({"image": ramps((8, 8)), "points": vf.Points([(1, 2, 0)])}), "are 3D"),
        (lambda: vf.RandomAffine(10)({"image": ramps(), "points": vf.Points([(1, 2)])}), "tilt the plane"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        make()
