import pickle

import numpy as np
import pytest
from PIL import Image

import voxfeed as vf
from tests.datasets.folders import marks, samples, values, write_image, write_images, write_text
from tests.platforms import FEATURES, needs

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def test_fields_are_texts_in_natural_order_and_clutter_is_ignored(tmp_path):
    root = tmp_path / ("data [v2] {x} 100%" + "*" * FEATURES["any character in a file's name"])
    write_images(root, "b/10.tif", "b/9.tif", "a/007.tif", "a/._007.tif", "__MACOSX/1.tif", ".git/1.tif")
    dataset = vf.from_files({"image": "{label}/{name}.tif"}, root=root)
    assert [(each["label"], each["name"]) for each in samples(dataset)] == [("a", "007"), ("b", "9"), ("b", "10")]
    assert marks(pickle.loads(pickle.dumps(dataset))) == [[2], [1], [0]]


@pytest.mark.parametrize("pattern", ["s/{id}/*", "s/{id}/*.tif", "s/{id}", "s/{id}/", "s/{id}/z*.tif", "**/{id}/z*"])
def test_a_stack(tmp_path, pattern):
    write_images(tmp_path / "s", "1/z9.tif", "1/z10.tif", "1/z11.tif", "2/z1.tif", "2/z2.tif")
    assert marks(vf.from_files({"image": pattern}, root=tmp_path)) == [[0, 1, 2], [3, 4]]


def test_a_note_beside_the_samples_is_no_sample(tmp_path):
    write_images(tmp_path, "1/z1.tif", "2.txt/z1.tif")
    write_text(tmp_path / "grades.csv", "id\n1\n")
    assert values(vf.from_files({"image": "{id}"}, root=tmp_path), "id") == ["1", "2.txt"]


def test_a_suffix_in_the_other_case_is_reported(tmp_path):
    write_images(tmp_path, "a/1.tif", "a/2.TIF")
    with pytest.warns(vf.VoxfeedWarning, match=r"leaves out .*a.2\.TIF.*'\.\*'"):
        assert marks(vf.from_files({"image": "{label}/{id}.tif"}, root=tmp_path)) == [[0]]
    assert marks(vf.from_files({"image": "{label}/{id}.*"}, root=tmp_path)) == [[0], [1]]


def test_stacks_in_one_folder_do_not_take_each_others_slices(tmp_path):
    write_images(tmp_path, "c_1_0.tif", "c_1_1.tif", "c_1_2_0.tif", "c_1_2_1.tif")
    dataset = vf.from_files({"image": "{id}_*.tif"}, root=tmp_path)
    assert values(dataset, "id") == ["c_1", "c_1_2"]
    assert marks(dataset) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("pattern", ["{id}/*", "{id}/*.tif", "{id}/{id}_*.tif"])
def test_a_hole_in_a_stack_is_caught(tmp_path, pattern):
    write_images(tmp_path, *(f"a/a_{z}.tif" for z in (0, 1, 2, 4, 5)))
    with pytest.raises(vf.VoxfeedError, match="missing"):
        vf.from_files({"image": pattern}, root=tmp_path).sample(0)


def test_a_mask_among_the_slices_is_not_stacked(tmp_path):
    write_images(tmp_path, "a/z0.tif", "a/z1.tif", "a/mask.tif")
    with pytest.raises(vf.VoxfeedError, match=r"mask\.tif' for one of its slices"):
        vf.from_files({"image": "{id}/*.tif", "mask": "{id}/mask.tif"}, root=tmp_path, label_maps=["mask"])
    with pytest.warns(vf.VoxfeedWarning, match="for one of its slices"):
        vf.from_files({"image": "{id}/*.tif", "mask": "{id}/mask.tif"}, root=tmp_path)
    assert marks(vf.from_files({"image": "{id}/z*.tif", "mask": "{id}/mask.tif"}, root=tmp_path)) == [[0, 1]]


def test_no_image_is_opened_at_construction(tmp_path):
    write_text(tmp_path / "1.tif", "not an image")
    dataset = vf.from_files({"image": "{id}.tif"}, root=tmp_path)
    seen = []
    dataset.filter(seen.append)
    assert seen == [{"id": "1", "image": str(tmp_path / "1.tif")}]
    with pytest.raises(vf.VoxfeedError, match=r"1\.tif"):
        dataset.sample(0)


def test_repeated_fields_lists_of_patterns_and_label_maps(tmp_path):
    write_images(tmp_path, "p1/p1_t1.tif", "p1/p1_t2.tif", "p1/p1_seg.tif", "p1/p2_t1.tif")
    patterns = {"image": ["{id}/{id}_t1.tif", tmp_path / "{id}" / "{id}_t2.tif"], "seg": "{id}/{id}_seg.tif"}
    dataset = vf.from_files(patterns, root=tmp_path, label_maps="seg").map(vf.Scale(10))
    assert (marks(dataset), marks(dataset, "seg")) == ([[0, 10]], [[2]])


def test_absolute_and_relative_patterns_outlive_a_change_of_folder(tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.tif", "b/1.tif")
    monkeypatch.chdir(tmp_path / "a")
    dataset = vf.from_files({"image": tmp_path / "a/{id}.tif", "other": "../b/{id}.tif"})
    monkeypatch.chdir(tmp_path)
    assert (marks(dataset), marks(dataset, "other")) == ([[0]], [[1]])


def test_channels_are_for_the_pictures_only(tmp_path):
    Image.new("L", (6, 4), 9).save(tmp_path / "1.png")
    Image.new("L", (6, 4), 1).save(tmp_path / "1_mask.png")
    patterns = {"image": "{id}.png", "mask": "{id}_mask.png"}
    (sample,) = samples(vf.from_files(patterns, root=tmp_path, label_maps=["mask"], channels=3))
    assert (sample["image"].shape, sample["mask"].shape) == ((3, 4, 6), (1, 4, 6))


@pytest.mark.parametrize("partner", ["m/{id}.tif", "m/{id:03d}.tif"])
def test_a_partner_may_pad_its_id_otherwise(tmp_path, partner):
    write_images(tmp_path, "i/7.tif", "i/00012.tif", "m/007.tif", "m/012.tif")
    assert marks(vf.from_files({"image": "i/{id}.tif", "mask": partner}, root=tmp_path), "mask") == [[2], [3]]


@needs("symbolic links")
def test_any_depth_ends_at_a_link_that_loops(tmp_path):
    write_images(tmp_path, "1.tif", "a/b/2.tif")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert marks(vf.from_files({"image": "**/{id}.tif"}, root=tmp_path)) == [[0], [1]]


def test_one_name_at_two_depths_is_not_stacked(tmp_path):
    write_images(tmp_path, "train/1.tif", "test/1.tif")
    with pytest.raises(vf.VoxfeedError, match=r"test.1\.tif or .*train.1\.tif"):
        vf.from_files({"image": "**/{id}.tif"}, root=tmp_path)


def test_missing_partners_are_listed_together(tmp_path):
    write_images(tmp_path, "i/1.tif", "i/2.tif", "i/3.tif", "m/2.tif", "w/1.tif", "w/3.tif")
    with pytest.raises(FileNotFoundError) as caught:
        vf.from_files({"image": "i/{id}.tif", "mask": "m/{id}.tif", "weight": "w/{id}.tif"}, root=tmp_path)
    message = str(caught.value).replace("\\", "/")
    named = [name for name in ("m/1", "m/2", "m/3", "w/1", "w/2") if f"{name}.tif is missing" in message]
    assert named == ["m/1", "m/3", "w/2"]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"image": "subject/{id}/*"}, "Nothing fits 'subject' in .* holds subjects.\\."),
        ({"image": "subjects/{id}/*.png"}, r"Nothing fits '\*.png' in .*subjects.7.?, which holds a.tif"),
        ({"image": "subjects/{id}/a.tif", "mask": "subjects/{id}/b.tif"}, "which holds a.tif"),
        ({"image": "subjects/{id}/*", "mask": "{side}.tif"}, "'side'.* lacks"),
        ({"id": "subjects/{id}/*"}, "both a pattern and"),
        ({"image": "subjects/{id/*"}, "malformed"),
        ({"image": "subjects/{}/*"}, "needs a name"),
        ("subjects/{id}/*", "as a dict"),
    ],
)
def test_a_bad_pattern_shows_what_is_near(tmp_path, patterns, message):
    write_images(tmp_path, "subjects/7/a.tif")
    with pytest.raises(vf.VoxfeedError, match=message):
        vf.from_files(patterns, root=tmp_path)


def test_a_wrong_root_or_label_map_is_named(tmp_path):
    with pytest.raises(vf.VoxfeedError, match=r"absent.* is not a folder"):
        vf.from_files({"image": "{id}.tif"}, root=tmp_path / "absent")
    with pytest.raises(vf.VoxfeedError, match="Did you mean 'mask'"):
        vf.from_files({"mask": "{id}.tif"}, root=tmp_path, label_maps=["masks"])


@pytest.mark.parametrize("pattern", ["{id:05d}/a.tif", "{id}/a.tif", "{Id}/*"])
@pytest.mark.parametrize("ids", [("12", "7"), ("00012", "00007"), ("12.0", "7.0")])
def test_a_table_finds_its_files_with_or_without_zeros(tmp_path, pattern, ids):
    write_images(tmp_path, "00007/a.tif", "00012/a.tif")
    table = write_text(tmp_path / "t.csv", f"Grades\nID;Grade\n{ids[0]};3\n{ids[1]};1\n")
    dataset = vf.from_table(table, {"image": pattern}, root=tmp_path)
    assert (marks(dataset), values(dataset, "grade")) == ([[1], [0]], [3, 1])


def test_a_column_may_hold_whole_paths(tmp_path):
    write_images(tmp_path, "a/b/1.tif", "a/b/2.tif", "c/1.tif", "c/2.tif", "d/1.tif")
    table = {"image": ["d/1.tif", tmp_path / "c/2.tif"], "folder": ["a/b", tmp_path / "c"]}
    dataset = vf.from_table(table, {"image": "{image}", "stack": "{folder}/*.tif"}, root=tmp_path)
    assert (marks(dataset), marks(dataset, "stack")) == ([[4], [3]], [[0, 1], [2, 3]])


def test_paths_written_on_windows_are_found(tmp_path):
    write_images(tmp_path, "a/b/1.tif", "a/b/2.tif", "a/3.tif")
    table = {"image": [r"a\3.tif"], "folder": [r"a\b"]}
    dataset = vf.from_table(table, {"image": "{image}", "stack": "{folder}/*.tif"}, root=tmp_path)
    assert (marks(dataset), marks(dataset, "stack")) == ([[2]], [[0, 1]])


def test_the_faults_of_a_table_are_listed_together(tmp_path):
    write_images(tmp_path, "001.tif")
    table = write_text(tmp_path / "t.csv", "id,age\n1,50\n2,51\n,52\nx,53\ny,54\n")
    with pytest.raises(vf.VoxfeedError) as caught:
        vf.from_table(table, {"image": "{id:03d}.tif", "mask": "{name}.tif"}, root=tmp_path)
    for part in ("no column 'name'", "002.tif is missing", "line 4: 'id' is empty", "line 5: id='x' is not a whole"):
        assert part in str(caught.value)


def test_an_id_that_fits_two_files_is_refused(tmp_path):
    write_images(tmp_path, "07.tif", "007.tif")
    with pytest.raises(vf.VoxfeedError, match="could mean"):
        vf.from_table({"id": [7]}, {"image": "{id}.tif"}, root=tmp_path)


def test_many_records_are_small_and_right(tmp_path):
    write_image(tmp_path / "0.tif")
    count = 20_000
    table = {"id": [0] * count, "name": [f"patient_{number}" for number in range(count)], "age": np.arange(count) / 2}
    dataset = vf.from_table(table, {"image": "{id}.tif"}, root=tmp_path)
    assert len(pickle.dumps(dataset)) < 50 * count
    assert (dataset.sample(12_345)["name"], dataset.sample(12_345)["age"]) == ("patient_12345", 6172.5)
