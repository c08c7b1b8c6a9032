import asyncio
import base64
import logging
import pickle
import subprocess
import sys
import traceback

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import voxfeed as vf
from tests.formats.remote import samples
from tests.formats.remote.samples import VALUES
from tests.formats.samples import save_without_separator
from voxfeed.errors import MissingFileError, ReadError, UsageError
from voxfeed.io.remote import retrying, rows

WINDOW = np.s_[0, 1:5, 20:140, 100:160]
BOTH_CLIENTS = pytest.mark.parametrize("write", [samples.zarr_v3, samples.tiff])
VOXELS = r"/c/|\.tif"


def with_login(web, name):
    web.query = "X-Amz-Credential=HUSH1%2Fa&X-Amz-Signature=HUSH2"
    web.authorization = "Basic " + base64.b64encode(b"HUSH3:HUSH4@").decode()
    return f"{web.url.replace('//', '//HUSH3:HUSH4%40@')}/{name}?{web.query}"


@pytest.mark.parametrize(
    ("version", "separator", "blank"), [("0.1", "/", 0), ("0.2", ".", 0), ("0.2", "/", 2), ("0.4", ".", 2)]
)
def test_zarr_v2_that_does_not_name_its_separator(web, version, separator, blank):
    array = VALUES.copy()
    array[:blank] = 0
    multiscale = {"version": version, "axes": list("zyx"), "datasets": [{"path": "0"}]}
    zarr.open_group(web.folder / "a.zarr", zarr_format=2, attributes={"multiscales": [multiscale]})
    save_without_separator(web.folder / "a.zarr/0", array, separator)
    np.testing.assert_array_equal(vf.open(with_login(web, "a.zarr")).read()[0], array)


@pytest.mark.parametrize("write", samples.ZARRS + samples.FILES)
def test_each_format_reads_as_it_was_written(web, write):
    name = write(web.folder)
    volume, local = vf.open(with_login(web, name)), vf.open(web.folder / name)
    np.testing.assert_array_equal(volume[WINDOW], VALUES[WINDOW[1:]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(volume)).read(dtype="float32")[0], VALUES)
    assert (volume.spacing, volume.meta) == (local.spacing, local.meta)


@pytest.mark.parametrize("suffix", ["tif", "png", "npy"])
def test_a_list_of_urls_is_a_stack_whose_requests_overlap(web, suffix):
    for z, plane in enumerate(VALUES):
        path = web.folder / f"{z}.{suffix}"
        np.save(path, plane) if suffix == "npy" else Image.fromarray(plane).save(path)
    together = web.gather(3, r"/[124]\.")  # the others are looked at beforehand, to tell the format
    volume = vf.open([f"{web.url}/{z}.{suffix}" for z in range(6)])
    assert together.is_set()
    together = web.gather(6)
    np.testing.assert_array_equal(vf.Scale(2)(volume)[0, :, 10:90], 2 * VALUES[:, 10:90])
    assert together.is_set()


def test_only_the_chunks_of_picked_channels_are_fetched(web):
    array = VALUES.reshape(3, 2, 1, 150, 170)
    samples.zarr_v3(web.folder, array, chunks=(2, 1, 1, 150, 170))
    np.testing.assert_array_equal(vf.open(f"{web.url}/a.zarr", c=1).read(), array[:, 1])
    assert sorted(path.partition("/c/")[2] for path in web.paths if "/c/" in path) == ["0/1/0/0/0", "1/1/0/0/0"]


def test_an_unpickled_tiff_fetches_its_directories_once(web):
    copy = pickle.loads(pickle.dumps(vf.open(f"{web.url}/{samples.tiled_tiff(web.folder)}")))
    web.reset()
    np.testing.assert_array_equal(copy.read()[0], VALUES)
    assert len(web.paths) < 6 * 9 + 15  # 9 tiles a page


def test_a_window_of_a_raw_file_fetches_only_its_rows(web):
    values = np.random.default_rng(0).integers(0, 255, (8, 1000, 900), np.uint8)
    volume = vf.open(f"{web.url}/{samples.tiff(web.folder, values)}")
    assert web.sent < 64_000
    web.reset()
    np.testing.assert_array_equal(volume[0, 2:6, 100:400, 5:50], values[2:6, 100:400, 5:50])
    assert len(web.paths) == 4 and web.sent <= 4 * 300 * 900


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(0, 9), st.integers(1, 5), st.integers(0, 30), st.integers(1, 300))
def test_rows_land_in_place_however_the_answer_is_cut(width, gap, count, between, piece):
    stride = width + gap
    data = np.random.default_rng(0).integers(0, 256, 2000, np.uint8)

    class Pieces:
        def fetch(self, start, stop, sink):
            for at in range(start, stop, piece):
                sink(at, data[at : min(stop, at + piece)].data)

    offsets = [3 + plane * (count * stride + between) for plane in range(3)]
    out = np.zeros((3, count, width), np.uint8)
    rows.read_rows([Pieces()] * 3, offsets, stride, out)
    np.testing.assert_array_equal(out, [data[at : at + count * stride].reshape(count, -1)[:, :width] for at in offsets])


@pytest.mark.parametrize("write", [samples.zarr_v3, samples.tiff, samples.tiled_tiff])
def test_a_server_that_ignores_ranges_gives_the_same_voxels(web, write):
    web.honours_ranges = web.gives_etags = False
    np.testing.assert_array_equal(vf.open(f"{web.url}/{write(web.folder)}")[WINDOW], VALUES[WINDOW[1:]])


def test_shards_are_refused_where_ranges_are_ignored(web):
    web.honours_ranges = False
    with pytest.raises(ReadError, match="ignores Range"):
        vf.open(f"{web.url}/{samples.sharded(web.folder)}").read()


@BOTH_CLIENTS
@pytest.mark.parametrize("fault", [503, 500, 429, "drop", "cut"])
def test_passing_faults_are_retried(web, write, fault):
    web.fail_first(2, fault)
    volume = vf.open(f"{web.url}/{write(web.folder)}")
    web.fail_first(4, fault, VOXELS)
    np.testing.assert_array_equal(volume.read()[0], VALUES)


def test_pauses_between_tries_grow(web, monkeypatch):
    pauses = []
    monkeypatch.setattr(retrying, "sleep", lambda seconds: asyncio.sleep(0, pauses.append(seconds)))
    web.fault = lambda path: 503
    with pytest.raises(ReadError, match=r"after 8 tries \(HTTP 503"):
        vf.open(f"{web.url}/a.tif")
    assert len(web.paths) == 8 and pauses == sorted(pauses) and pauses[-1] > 30 * pauses[0]


@BOTH_CLIENTS
@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "HTTP 503"), (403, "denied"), ("drop", "8 tries"), ("stall", "timed out")]
)
def test_lasting_faults_name_the_url_and_no_secret(web, write, fault, cause, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    name = write(web.folder, VALUES[:1, :50])
    volume = vf.open(with_login(web, name))
    monkeypatch.setenv("VOXFEED_TIMEOUT", "0.2" if fault == "stall" else "")
    web.fail_first(10**6, fault, VOXELS)
    with pytest.raises(ReadError, match=cause) as caught:
        volume.read()
    assert f"{web.url}/{name}" in str(caught.value)
    shown = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert "HUSH" not in shown and web.authorization[6:] not in shown


def test_a_parser_cannot_hide_a_failed_request(web):
    for plane in VALUES:
        tifffile.imwrite(web.folder / "a.tif", plane, append=True, metadata=None)
    web.fault = lambda path: 403 if len(web.paths) > 3 else None
    with pytest.raises(ReadError, match="denied"):
        vf.open(f"{web.url}/a.tif")


def test_only_a_missing_chunk_is_fill(web):
    url = f"{web.url}/{samples.zarr_v3(web.folder, fill_value=7)}"
    (web.folder / "a.zarr/c/0/1/1").unlink()
    expected = VALUES.copy()
    expected[:, 128:, 128:] = 7
    np.testing.assert_array_equal(vf.open(url).read()[0], expected)
    web.missing = 403
    with pytest.raises(ReadError, match="denied"):
        vf.open(url).read()


def test_a_store_that_has_gone_is_not_fill(web):
    volume = vf.open(f"{web.url}/{samples.zarr_v3(web.folder)}")
    (web.folder / "a.zarr").rename(web.folder / "b.zarr")
    with pytest.raises(MissingFileError, match=r"a\.zarr"):
        volume.read()


@pytest.mark.parametrize("gives_etags", [True, False])
def test_a_changed_object_is_an_error(web, gives_etags):
    web.gives_etags = gives_etags
    volume = vf.open(f"{web.url}/{samples.tiff(web.folder)}")
    samples.tiff(web.folder, VALUES + 1 if gives_etags else VALUES[:5])
    with pytest.raises(ReadError, match=r"a\.tif: the object was changed"):
        volume[0, 0, :2, :2]


def test_a_changed_chunk_is_an_error(web):
    volume = vf.open(f"{web.url}/{samples.zarr_v3(web.folder)}")
    volume.read()
    samples.zarr_v3(web.folder, VALUES + 1)
    with pytest.raises(ReadError, match="a chunk was changed"):
        volume.read()


@BOTH_CLIENTS
def test_secrets_stay_in_their_process(web, write):
    url = with_login(web, write(web.folder))
    volume = vf.open(url)
    pickled = pickle.dumps(volume)
    assert b"HUSH" not in pickled and "HUSH" not in f"{volume!r} {volume.meta} {volume._key}"
    script = f"""
import pickle, sys, voxfeed as vf
volume = pickle.load(sys.stdin.buffer)
try:
    volume.read()
except vf.VoxfeedError as error:
    print(error)
vf.open({url!r})
print(volume.read().sum())
"""
    done = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True, check=True)
    assert b"never leaves the process" in done.stdout and done.stdout.split()[-1] == b"%d" % VALUES.sum()
    assert not done.stderr


@BOTH_CLIENTS
def test_a_url_signed_anew_is_the_same_volume(web, write):
    url = f"{web.url}/{write(web.folder)}?Expires=1&Signature="
    first = vf.open(url + "old")
    first.read()
    web.query = "Expires=1&Signature=new"
    assert vf.open(url + "new")._key == first._key
    np.testing.assert_array_equal(first.read()[0], VALUES)


def test_urls_that_differ_in_their_query_are_different_files(web):
    url = f"{web.url}/{samples.tiff(web.folder)}"
    volumes = [vf.open(url + query) for query in ("", "?id=1", "?id=2")]
    assert len({volume._key for volume in volumes}) == 3
    web.query = "id=1"
    volumes[1].read()
    for volume in volumes[::2]:
        with pytest.raises(ReadError, match="denied"):
            volume.read()


def test_refusals_say_what_to_do(web, monkeypatch):
    import h5py

    samples.slices(web.folder)
    (web.folder / "empty.tif").touch()
    (web.folder / "login.tif").write_text("<!DOCTYPE html><p>Log in")
    with h5py.File(web.folder / "linked.h5", "w") as file:
        file["image"] = h5py.ExternalLink(samples.hdf5(web.folder), "other")
        file["other"] = VALUES[:2]
    for name, cause in {
        "slices/": "cannot list a folder",
        "b.tif": r"b\.tif.*no such object",
        "empty.tif": "is empty",
        "login.tif": "HTML page",
    }.items():
        with pytest.raises(ReadError, match=cause):
            vf.open(f"{web.url}/{name}")
    with pytest.raises(ReadError, match=r"other files|no .*image"):
        vf.open(f"{web.url}/linked.h5", key="image")
    for url in ("s3://key:HUSH@bucket/a.tif", "http://user:HU/SH@127.0.0.1/a.tif"):
        with pytest.raises(UsageError) as caught:
            vf.open(url)
        assert "HU" not in str(caught.value)
    monkeypatch.setenv("VOXFEED_TIMEOUT", "soon")
    with pytest.raises(UsageError, match="VOXFEED_TIMEOUT"):
        vf.open(f"{web.url}/a.h5")


def test_importing_voxfeed_imports_no_client():
    script = "import sys, voxfeed; print(*sys.modules)"
    modules = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "voxfeed" in modules
    assert not modules & {"voxfeed.io.remote", "aiohttp", "s3fs", "botocore", "tensorstore"}
