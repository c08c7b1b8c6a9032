import pickle

import numpy as np
import pytest
import tifffile

import voxfeed as vf
from tests.formats.remote import samples
from tests.formats.remote.samples import VALUES
from voxfeed.errors import MissingFileError, ReadError


@pytest.mark.parametrize(
    "write", [*samples.ZARRS, samples.tiled_tiff, samples.slices, samples.dicom, samples.BY_ITK[3]]
)
def test_stores_files_and_folders_read_as_they_were_written(bucket, write):
    name = write(bucket.folder)
    volume = vf.open(f"{bucket.upload()}/{name}")
    np.testing.assert_array_equal(volume[0, 1:5, 20:140, 100:160], VALUES[1:5, 20:140, 100:160])
    pickled = pickle.dumps(volume)
    np.testing.assert_array_equal(pickle.loads(pickled).read()[0], VALUES)
    assert b"dummy" not in pickled and volume.spacing == vf.open(bucket.folder / name).spacing


def test_globs_folder_marks_and_clutter(bucket):
    samples.slices(bucket.folder, name="a b/+c")
    for key in ("a b/+c/", "a b/+c/.DS_Store", "a b/+c/notes.txt"):
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"")
    url = bucket.upload()
    for name in ("a b/+c/", "a b/+c/*.tif", "**/*.tif", "a*/*"):
        np.testing.assert_array_equal(vf.open(f"{url}/{name}")[0, :, :9], VALUES[:, :9])
    np.testing.assert_array_equal(vf.open(f"{url}/a b/+c/1?.tif")[0, :, :9], VALUES[3:, :9])
    bucket.client.delete_object(Bucket=bucket.name, Key="a b/+c/9.tif")
    for name, cause in {
        "a b/+c": "a slice is missing",
        "a b": r"only folders \(\+c\)",
        "b": "no such",
        "*.png": "nothing",
    }.items():
        with pytest.raises(ReadError, match=cause):
            vf.open(f"{url}/{name}")
    with pytest.raises(MissingFileError, match="NoSuchBucket"):
        vf.open("s3://absent/a.tif")


def test_a_group_is_searched_and_a_level_finds_its_scale(bucket):
    name = samples.ome_zarr(bucket.folder / "plate")
    (bucket.folder / "plate/.zgroup").write_text('{"zarr_format": 2}')
    url = bucket.upload()
    assert vf.open(f"{url}/plate").spacing == vf.open(f"{url}/plate/{name}/0").spacing == (3, 2, 1)


def test_a_replaced_slice_is_an_error(bucket):
    samples.slices(bucket.folder)
    volume = vf.open(f"{bucket.upload()}/slices")
    tifffile.imwrite(bucket.folder / "slices/9.tif", VALUES[0], byteorder=">")
    bucket.upload("9.tif")
    with pytest.raises(ReadError, match=r"9\.tif: the object was changed"):
        volume.read()


def test_a_presigned_url_reads(bucket):
    samples.tiff(bucket.folder)
    bucket.upload()
    volume = vf.open(bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "a.tif"}))
    np.testing.assert_array_equal(volume.read()[0], VALUES)
    assert b"dummy" not in pickle.dumps(volume)


def test_both_clients_take_a_profile_with_its_endpoint(bucket, monkeypatch, tmp_path_factory):
    samples.zarr_v3(bucket.folder)
    url, home = bucket.upload(), tmp_path_factory.mktemp("aws")
    (home / "credentials").write_text("[lab]\naws_access_key_id = dummy-key\naws_secret_access_key = dummy-secret\n")
    (home / "config").write_text(f"[profile lab]\nregion = us-east-1\nendpoint_url = {bucket.endpoint}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    np.testing.assert_array_equal(vf.open(f"{url}/a.zarr").read()[0], VALUES)  # moto denies unsigned requests


def test_without_credentials_only_public_objects_read(bucket, monkeypatch):
    samples.zarr_v3(bucket.folder)
    url = bucket.upload(ACL="public-read")
    bucket.client.put_object_acl(Bucket=bucket.name, Key="a.zarr/c/0/1/1", ACL="private")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    volume = vf.open(f"{url}/a.zarr")
    np.testing.assert_array_equal(volume[0, :, :128], VALUES[:, :128])
    with pytest.raises(ReadError, match=r"a\.zarr: access is denied"):
        volume.read()


@pytest.mark.parametrize("write", [samples.zarr_v3, samples.tiff])
@pytest.mark.parametrize("fault", [503, "drop", "cut", "stall"])
def test_an_endpoint_s_faults_are_retried_and_then_reported(web, monkeypatch, write, fault):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    (web.folder / "scans").mkdir()
    url = f"s3://scans/{write(web.folder / 'scans', VALUES[:2, :50, :50])}"
    volume = vf.open(url)
    if fault == "stall":
        monkeypatch.setenv("VOXFEED_TIMEOUT", "0.2")
    else:
        web.fail_first(3, fault, r"/c/|\.tif")
        np.testing.assert_array_equal(volume.read()[0], VALUES[:2, :50, :50])
    web.fail_first(10**6, "drop" if fault == "cut" else fault, r"/c/|\.tif")
    with pytest.raises(ReadError, match=f"{url}: (timed out|cannot be read after 8 tries)"):
        volume.read()


@pytest.fixture
def cases(bucket):
    for number in (10, 2):
        samples.slices(bucket.folder, VALUES[:2, :9, :9] + number, f"cases/{number}/image")
        tifffile.imwrite(bucket.folder / f"cases/{number}/mask.tif", np.full((9, 9), number, np.uint8))
    return bucket.upload()


@pytest.mark.parametrize("stack", ["image", "image/*", "image/*.tif"])
@pytest.mark.parametrize("rooted", [True, False])
def test_from_files_lists_a_bucket(cases, stack, rooted):
    start, root = ("", f"{cases}/cases") if rooted else (f"{cases}/cases/", ".")
    dataset = vf.from_files({"image": start + "{id}/" + stack, "mask": start + "{id}/mask.tif"}, root=root)
    assert len(dataset) == 2
    for index, number in enumerate((2, 10)):
        sample = dataset.sample(index)
        assert sample["id"] == str(number) and (sample["mask"] == number).all()
        np.testing.assert_array_equal(sample["image"][0], VALUES[:2, :9, :9] + number)


def test_what_a_bucket_lacks_is_found_before_any_read(bucket, cases):
    bucket.client.delete_object(Bucket=bucket.name, Key="cases/10/mask.tif")
    with pytest.raises(MissingFileError, match=r"cases/10/mask\.tif is missing"):
        vf.from_files({"image": "cases/{id}/image", "mask": "cases/{id}/mask.tif"}, root=cases)
    with pytest.raises(MissingFileError, match=r"Nothing fits 'case' .* holds cases/"):
        vf.from_files({"image": cases + "/case/{id}/image"})
    (table := bucket.folder / "t.csv").write_text("path\ncases/2/mask.tif\n")
    assert vf.from_table(table, {"mask": "{path}"}, root=cases).sample(0)["mask"].max() == 2


def test_tables_and_boxes_come_from_the_bucket_too(bucket, cases):
    (bucket.folder / "grades.csv").write_text("id;grade\n2;4\n10;1\n")
    for number in (2, 10):
        (bucket.folder / f"cases/{number}/boxes.csv").write_text(f"x1,y1,x2,y2\n0,0,{number},3\n")
    bucket.upload("*.csv")
    dataset = vf.from_files({"image": "{id}/mask.tif", "boxes": "{id}/boxes.csv"}, root=f"{cases}/cases")
    samples = list(dataset.join(f"{cases}/grades.csv", on="id"))
    assert [(s["grade"], s["boxes"].tolist()) for s in samples] == [(4, [[0, 0, 2, 3]]), (1, [[0, 0, 10, 3]])]
