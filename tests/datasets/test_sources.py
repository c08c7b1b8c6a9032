"""Optional fields, options by field, and where a table's paths start."""

import json

import h5py
import numpy as np
import pytest
from PIL import Image

import voxfeed as vf
from tests.formats.remote.servers import Web

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")
VOXELS = np.arange(6 * 8 * 8, dtype="u2").reshape(6, 8, 8)
PATTERNS = {"ct": "{id}.npy", "pet": "{id}_pet.npy", "label": "masks/{id}.npy"}
OPTIONAL = {"optional": ["pet", "label"], "label_maps": "label"}


@pytest.fixture
def folder(tmp_path):
    """Of a, b and c, only b has all three."""
    (tmp_path / "masks").mkdir()
    for name in ("a", "b", "c", "b_pet", "c_pet", "masks/b"):
        np.save(tmp_path / f"{name}.npy", VOXELS)
    return tmp_path


@pytest.fixture(params=["files", "table", "cells", "list", "server"])
def scans(request, folder, monkeypatch):
    if request.param == "files":
        return vf.from_files(PATTERNS, root=folder, **OPTIONAL)
    if request.param in ("table", "server"):
        root = folder
        if request.param == "server":
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            request.addfinalizer((server := Web(folder)).close)
            root = server.url
        return vf.from_table({"id": list("abc")}, PATTERNS, root=root, **OPTIONAL)
    if request.param == "cells":
        (folder / "t.csv").write_text("ct,pet,label\na.npy,,\nb.npy,b_pet.npy,masks/b.npy\nc.npy,c_pet.npy,NA\n")
        return vf.from_table(folder / "t.csv", {key: f"{{{key}}}" for key in PATTERNS}, **OPTIONAL)
    items = [
        {"ct": VOXELS, "label": float("nan")},
        {"ct": VOXELS, "pet": folder / "b_pet.npy", "label": VOXELS},
        {"ct": VOXELS, "pet": VOXELS, "label": folder / "masks/c.npy"},
    ]
    return vf.Dataset(items, volumes=["ct", "pet"], **OPTIONAL)


def test_a_missing_partner_is_none_through_steps_caches_and_batches(scans, tmp_path_factory):
    assert [(s["pet"] is None, s["label"] is None) for s in scans] == [(True, True), (False, False), (False, True)]
    patches = (
        scans.map(vf.Scale(2, keys="pet"), vf.MapLabels({1: 2}), vf.Scale(1, keys=["ct", "pet"]))
        .cache(tmp_path_factory.mktemp("cache"))
        .patches(4, 1, foreground="label", within="label")
        .map(vf.RandomFlip(), dict, vf.RandomRotate90(keys=["ct", "pet", "label"]))
    )
    for _ in range(2):
        (batch,) = vf.DataLoader(patches, batch_size=3, num_workers=0)
        assert batch["ct"].shape == (3, 1, 4, 4, 4) and batch["pet"][0] is batch["label"][2] is None
        assert all(batch["pet"][k].equal(2 * batch["ct"][k]) for k in (1, 2))
    assert [batch["pet"] for batch in vf.DataLoader(patches.select([0]), num_workers=0)] == [[None]]
    assert len(scans.slices(foreground="label")) == 6 and len(scans.grid(4)) == 24


def test_a_partner_that_arrives_later_is_not_hidden_by_the_cache(folder):
    def pet():
        return vf.from_files(PATTERNS, root=folder, **OPTIONAL).cache(folder / "cache").sample(0)["pet"]

    assert pet() is None
    np.save(folder / "a_pet.npy", VOXELS)
    np.testing.assert_array_equal(pet()[0], VOXELS)


def test_missing_boxes_are_no_boxes(folder):
    (folder / "b.csv").write_text("x1,y1,x2,y2,label\n1,2,3,4,7\n")
    files = vf.from_files({"image": "{id}.npy", "boxes": "{id}.csv"}, root=folder, optional="boxes").select([0, 1])
    items = [{"image": VOXELS}, {"image": VOXELS, "boxes": vf.Boxes([[1, 2, 3, 4]], label=[7])}]
    for dataset in (files, vf.Dataset(items, volumes="image", optional="boxes")):
        first, second = dataset
        assert first["boxes"].shape == (0, 4) and first["boxes_label"].dtype == second["boxes_label"].dtype
        assert second["boxes"].tolist() == [[1, 2, 3, 4]]


def test_optional_hides_no_fault(folder):
    with pytest.raises(vf.VoxfeedError, match=r"optional=\['label'\]"):
        vf.from_files(PATTERNS, root=folder, optional="pet")
    with pytest.raises(vf.VoxfeedError, match=r"optional=\['pet'\]"):
        vf.Dataset([{"pet": None}], volumes="pet").sample(0)
    for optional, words in [("ct", "first pattern"), ("pett", "'pett'")]:
        with pytest.raises(vf.VoxfeedError, match=words):
            vf.from_files(PATTERNS, root=folder, optional=optional)
    table = {"id": list("abc")}
    with pytest.raises(vf.VoxfeedError, match=r"masks/c\.npy is missing"):
        both = {"ct": "{id}.npy", "two": ["{id}_pet.npy", "masks/{id}.npy"]}
        vf.from_table(table, both, root=folder, optional="two")
    with pytest.warns(vf.VoxfeedWarning, match="No sample has the optional 'pet'.*Nothing fits"):
        vf.from_table(table, {"ct": "{id}.npy", "pet": "{id}_PT.npy"}, root=folder, optional="pet")
    (folder / "c_pet.npy").write_bytes(b"damaged")
    with pytest.raises(vf.VoxfeedError, match="c_pet"):
        vf.from_files(PATTERNS, root=folder, **OPTIONAL).sample(2)


def test_options_by_field(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["seg"] = VOXELS, VOXELS % 2
    options = {"key": {"image": "raw", "label": "seg"}, "spacing": {"image": 2}, "label_maps": "label"}
    patterns, item = ({"image": name, "label": name} for name in ("{id}.h5", tmp_path / "a.h5"))
    for dataset in (vf.from_files(patterns, root=tmp_path, **options), vf.Dataset([item], volumes="image", **options)):
        sample = dataset.lazy(0)
        assert (sample["image"].spacing, sample["label"].spacing) == ((2, 2, 2), (1, 1, 1))
        assert (sample["image"].read().max(), sample["label"].read().max()) == (VOXELS.max(), 1)
    for key, most in [("raw", VOXELS.max()), ("seg", 1)]:
        dataset = vf.from_files({"image": "{id}.h5"}, root=tmp_path, key={"image": key}).cache(tmp_path / "cache")
        assert dataset.sample(0)["image"].max() == most
    with pytest.raises(vf.VoxfeedError, match=r"key= names \['mask'\]"):
        vf.from_files(patterns, root=tmp_path, key={"mask": "seg"})


def test_channels_reach_a_label_map_only_by_name(tmp_path):
    Image.new("L", (4, 4), 3).save(tmp_path / "a.png")
    for channels, counts in [(3, [3, 1]), ({"label": 3}, [1, 3])]:
        patterns = {"image": "{id}.png", "label": "{id}.png"}
        sample = vf.from_files(patterns, root=tmp_path, label_maps="label", channels=channels).sample(0)
        assert [len(sample[key]) for key in patterns] == counts


def test_a_table_s_paths_start_from_its_own_folder(tmp_path, monkeypatch):
    for value, place in enumerate(["task", "here"]):
        (tmp_path / place / "imagesTr").mkdir(parents=True)
        np.save(tmp_path / place / "imagesTr/a.npy", np.full((4, 4), value))
    described = {"labels": {"0": "background"}, "training": [{"image": "./imagesTr/a.npy"}], "test": []}
    (tmp_path / "task/dataset.json").write_text(json.dumps(described))
    (tmp_path / "task/t.csv").write_text("image\nimagesTr/a.npy\n")

    def value(name, **options):
        return vf.from_table(tmp_path / "task" / name, {"image": "{image}"}, **options).sample(0)["image"].max()

    assert value("dataset.json", rows="training") == value("t.csv") == 0
    monkeypatch.chdir(tmp_path / "here")
    assert (value("dataset.json"), value("t.csv"), value("dataset.json", root=".")) == (0, 1, 1)


def test_json_that_was_edited_by_hand(tmp_path):
    rows, samples = '{"id": 1, "weight": 7}\n{"id": 2, "weight": "n/a"}\n', vf.Dataset([{"id": 1}])
    (table := tmp_path / "t.jsonl").write_text(rows)
    with pytest.warns(vf.VoxfeedWarning, match="line 2, column 'weight': 'n/a' is a text among numbers"):
        samples.join(table, on="id")
    assert samples.join(table, on="id", text="weight").records() == [{"id": 1, "weight": "7"}]
    for above in ("```json\n", "// exported\n"):
        table.write_text(above + rows)
        with pytest.raises(vf.VoxfeedError, match=r"not valid JSON.*line 1 "):
            samples.join(table, on="id")
