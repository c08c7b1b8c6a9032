"""Heat maps against the formula, evaluated at every voxel."""

import pickle

import numpy as np
import pytest

import voxfeed as vf

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def formula(xyz, size, sigma):
    heat = np.zeros(size)
    for point in xyz:
        lines = [
            (np.arange(n) - c) / s for n, c, s in zip(size, point[::-1], np.broadcast_to(sigma, len(size)), strict=True)
        ]
        heat = np.maximum(heat, np.exp(-sum(line**2 for line in np.ix_(*lines)) / 2))
    return heat


def sample_of(size, count=200, seed=0, **options):
    rng = np.random.default_rng(seed)
    xyz, labels = rng.uniform(0, np.array(size[::-1]) - 1, (count, len(size))), rng.choice(["b", "c", "a"], count)
    image = vf.open(np.zeros(size, np.uint8), spacing=2)
    return {"image": image, "points": vf.Points(xyz, label=labels, **options)}, xyz, labels


@pytest.mark.parametrize(("size", "sigma"), [((20, 50, 60), 1.5), ((20, 50, 60), (1, 2, 3)), ((150, 200), 2.5)])
def test_each_label_has_its_channel_and_a_window_is_that_part(size, sigma):
    sample, xyz, labels = sample_of(size)
    heat = vf.Heatmap("points", "image", sigma, "heat")(sample)["heat"]
    whole = heat.read()
    np.testing.assert_allclose(whole, [formula(xyz[labels == label], size, sigma) for label in "abc"], atol=5e-6)
    assert heat.target and heat.dtype == np.float32 and heat.spacing == sample["image"].spacing
    assert heat.meta["channel_names"] == ["a", "b", "c"]
    assert np.array_equal(pickle.loads(pickle.dumps(heat))[1:, 7:19, ..., 33:41], whole[1:, 7:19, ..., 33:41])


@pytest.mark.parametrize("keep", [False, True])
def test_before_or_after_patches_it_is_the_same_and_a_turn_shows_the_surroundings(keep):
    dataset, step = vf.Dataset([sample_of((30, 60, 60), keep=keep)[0]]), vf.Heatmap("points", "image", 1.5, "heat")
    dataset = dataset.map(vf.Pad(9))  # so that no tail reaches beyond the image
    before, after = (
        dataset.map(step).patches(16, 4, foreground="points"),
        dataset.patches(16, 4, foreground="points").map(step),
    )
    for steps in (), (vf.RandomAffine(45, 0.3), vf.RandomNoise(), vf.Normalize()):
        ours, theirs = (next(iter(vf.DataLoader(each.map(*steps), batch_size=4, seed=1))) for each in (before, after))
        assert ours["heat"].shape == (4, 3, 16, 16, 16) and 0.5 < ours["heat"].max() <= 1
        np.testing.assert_allclose(ours["heat"], theirs["heat"], atol=1e-5)


def test_after_a_deformation_the_peaks_are_the_moved_points():
    sample = vf.Dataset([sample_of((90, 90), 40)[0]]).map(vf.RandomAffine(30, 0.2), vf.RandomElastic(2))
    sample = sample.map(vf.Heatmap("points", "image", 2, "heat", classes=["c", "a"])).sample(0)
    expected = [formula(sample["points"][sample["points_label"] == label], (90, 90), 2) for label in "ca"]
    np.testing.assert_allclose(sample["heat"], expected, atol=1e-5)


def test_hidden_points_have_no_peak():
    sample = {"image": vf.open(np.zeros((9, 9), np.uint8)), "p": vf.Points([(2, 2), (6, 6)], keep=True, visible=[1, 0])}
    heat = vf.Heatmap("p", "image", 1, "heat")(sample)["heat"].read()
    np.testing.assert_allclose(heat[0], formula([(2, 2)], (9, 9), 1), atol=5e-6)


def unchanged(sample):
    return sample


def test_channels_mean_the_same_in_every_sample_of_a_list_or_a_table(tmp_path):
    image, rows = (
        vf.open(np.zeros((9, 9), np.uint8)),
        {"id": [0, 1, 1], "x": [1, 2, 3], "y": [4] * 3, "label": [7, 3, 5]},
    )
    points = [vf.Points([(1, 4)], label=[7]), vf.Points([(2, 4), (3, 4)], label=[3, 5]), vf.Points([])]
    listed = vf.Dataset([{"image": image, "p": each} for each in points])
    joined = vf.Dataset([{"image": image, "id": number} for number in range(3)]).join(rows, "id", points="p")
    for dataset in listed, joined, joined.encode_classes("p_label"), joined.map(unchanged).cache(tmp_path, version=1):
        (batch,) = vf.DataLoader(dataset.map(vf.Heatmap("p", "image", 1, "heat")), batch_size=3)
        assert (batch["heat"] == 1).nonzero().tolist() == [[0, 2, 4, 1], [1, 0, 4, 2], [1, 1, 4, 3]]
    step = vf.Heatmap("p", "image", 1, "heat")
    step({"image": image, "p": points[0]})
    with pytest.warns(vf.VoxfeedWarning, match="classes="):
        step({"image": image, "p": points[1]})


def test_it_is_cached_and_a_new_sigma_misses(tmp_path):
    sample, xyz, labels = sample_of((40, 40), 30)
    for sigma in 1, 2, 2:
        heat = vf.Dataset([sample]).map(vf.Heatmap("points", "image", sigma, "heat")).cache(tmp_path).lazy(0)["heat"]
        assert heat.target
        np.testing.assert_allclose(heat[0], formula(xyz[labels == "a"], (40, 40), sigma), atol=5e-6)


def test_a_window_of_a_huge_heat_map_touches_only_the_points_near_it(monkeypatch):
    image, xyz = vf.rasterize([], (200_000, 200_000)), np.random.default_rng(0).uniform(0, 200_000, (100_000, 2))
    tiles = vf.Dataset([{"image": image, "p": vf.Points(xyz)}]).patches(256, 8, foreground="p")
    tiles = tiles.map(vf.RandomAffine(30), vf.Heatmap("p", "image", 3, "heat"))
    counts, carried = [], vf.Points._carried
    monkeypatch.setattr(vf.Points, "_carried", lambda self, xy, move: counts.append(len(xy)) or carried(self, xy, move))
    (batch,) = vf.DataLoader(tiles, batch_size=8, memory="64MiB")
    assert (batch["heat"].flatten(1).amax(1) > 0.97).all() and 0 < max(counts) < 200


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("points", "image", 0, "heat"), {}, "above 0"),
        (("points", "image", (1, 2, 3), "heat"), {}, "sigma has 3 entries"),
        (("image", "image", 1, "heat"), {}, r"\['points'\]"),
        (("points", "picture", 1, "heat"), {}, "like='picture'"),
        ((vf.Points([]), "image", 1, "heat"), {}, "names of fields"),
        (("points", "stack", 1, "heat"), {}, "are 2D"),
        (("points", "image", 1, "heat"), {"classes": range(3)}, "none of the classes"),
        (("points", "image", 1, "heat"), {"classes": 3}, "must be a list"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        vf.Heatmap(*arguments, **options)(sample_of((9, 9))[0] | {"stack": vf.open(np.zeros((9, 9, 9), np.uint8))})
