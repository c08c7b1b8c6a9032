"""Servers that redirect, throttle, compress or are replicated."""

import asyncio
import email.utils
import gzip
import itertools
import pickle
import time
import zlib

import numpy as np
import pytest
import tensorstore
import torch

import voxfeed as vf
from tests.formats.remote import samples
from tests.formats.remote.samples import VALUES
from tests.formats.test_zarr_codecs import random_codecs
from voxfeed.errors import ReadError
from voxfeed.io.remote import objects, retrying

KINDS = pytest.mark.parametrize("write", [samples.zarr_v3, samples.sharded, samples.tiff])
TIME = "Mon, 01 Jan 2024 00:00:00 GMT"


def reads_right(url):
    volume = vf.open(url)
    np.testing.assert_array_equal(volume[0, 1:5, 20:140, 100:160], VALUES[1:5, 20:140, 100:160])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(volume)).read()[0], VALUES)


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(retrying, "sleep", lambda seconds: asyncio.sleep(0, taken.append(seconds)))
    return taken


@KINDS
@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_followed_with_its_signature_as_it_came(web, write, status):
    (web.folder / "new é").mkdir()
    name, web.query = write(web.folder / "new é"), "until=00%3A00&signature=a%2Fb%2bc%3D%7E"

    def moved(path):
        if path.startswith("/old/"):
            return status, {"Location": f"/new é/{path[5:]}?{web.query}".encode().decode("latin-1")}
        return None

    web.fault = moved
    reads_right(f"{web.url}/old/{name}")


def test_a_loop_of_redirects_is_an_error(web):
    volume = vf.open(f"{web.url}/{samples.zarr_v3(web.folder)}")
    web.fault = lambda path: (302, {"Location": path}) if "/c/" in path else None
    with pytest.raises(ReadError, match=r"a\.zarr.*TooManyRedirects"):
        volume.read()


@pytest.mark.parametrize("write", [samples.zarr_v3, samples.tiff])
@pytest.mark.parametrize("is_s3", [False, True])
@pytest.mark.parametrize(("asked", "seconds"), [("7", 7), ("86400", 20), ("date", 10), ("soon", 0), ("-3", 0)])
def test_retry_after_is_kept_up_to_the_timeout(web, monkeypatch, pauses, write, is_s3, asked, seconds):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    (web.folder / "scans").mkdir()
    volume = vf.open(f"{'s3:/' if is_s3 else web.url}/scans/{write(web.folder / 'scans', VALUES[:1, :50, :50])}")
    asked = email.utils.formatdate(time.time() + 10.5, usegmt=True) if asked == "date" else asked
    web.fail_first(1, (503, {"Retry-After": asked}), r"/c/|\.tif")
    np.testing.assert_array_equal(volume.read()[0], VALUES[:1, :50, :50])
    assert pauses == [pytest.approx(seconds, abs=3 if seconds == 10 else 0.01)]


def test_a_server_that_stays_busy_is_named_with_its_pause(web, pauses):
    web.fault = lambda path: (429, {"Retry-After": 3600})
    with pytest.raises(ReadError, match=r"a\.tif.*3600 s.*VOXFEED_TIMEOUT"):
        vf.open(f"{web.url}/a.tif")
    assert max(pauses) < 21


def in_two_members(data):
    return gzip.compress(data[:9], mtime=0) + gzip.compress(data[9:], 1, mtime=0)


@KINDS
@pytest.mark.parametrize(("coding", "encode"), [("gzip", in_two_members), ("deflate", zlib.compress), ("utf-8", bytes)])
def test_objects_with_a_content_encoding(web, write, coding, encode):
    web.encode, web.edit = encode, lambda headers: headers | {"Content-Encoding": coding}
    reads_right(f"{web.url}/{write(web.folder)}")


@KINDS
def test_objects_that_were_uploaded_with_a_content_encoding(bucket, write):
    name = write(bucket.folder)
    for path in filter(lambda path: path.is_file(), bucket.folder.rglob("*")):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    reads_right(f"{bucket.upload(ContentEncoding='gzip')}/{name}")


@pytest.mark.parametrize("encode", [bytes, in_two_members])
def test_a_gz_file_whose_encoding_is_its_own_or_a_second_one(web, encode):
    vf.open(VALUES).save(web.folder / "a.nii.gz")
    web.encode, web.edit = encode, lambda headers: headers | {"Content-Encoding": "gzip"}
    reads_right(f"{web.url}/a.nii.gz")


def test_an_encoded_object_is_fetched_once_and_its_change_is_noticed(web):
    web.encode, web.edit = in_two_members, lambda headers: headers | {"Content-Encoding": "gzip"}
    volume = vf.open(f"{web.url}/{samples.tiled_tiff(web.folder)}")
    web.reset()
    np.testing.assert_array_equal(volume[0, :3], VALUES[:3])
    assert web.sent < 100
    objects._copies.clear()
    samples.tiff(web.folder, VALUES + 1, compression="zlib", tile=(64, 64))
    with pytest.raises(ReadError, match="was changed"):
        volume[0, 3:]


def test_encodings_that_cannot_be_read_are_refused_by_name(web, monkeypatch):
    url = f"{web.url}/{samples.tiff(web.folder)}"
    for coding, encode, cause in [
        ("br", bytes, "Content-Encoding is br"),
        ("gzip", lambda data: in_two_members(data)[:-9], "ended early"),
    ]:
        web.encode, web.edit = encode, lambda headers, coding=coding: headers | {"Content-Encoding": coding}
        with pytest.raises(ReadError, match=cause):
            vf.open(url)
    web.encode = in_two_members
    monkeypatch.setattr(objects, "_ROOM_FOR_COPIES", 1000)
    with pytest.raises(ReadError, match="fetched whole, and the limit"):
        vf.open(url)


@KINDS
@pytest.mark.parametrize("count", [2, 5])
def test_replicas_with_their_own_etags_are_no_change(web, write, count):
    rng = np.random.default_rng(0)
    replicas = iter(rng.integers(2, size=10**4)) if count == 2 else itertools.cycle(range(count))
    web.edit = lambda headers: {**headers, "ETag": f'"{next(replicas)}"', "Last-Modified": TIME}
    reads_right(f"{web.url}/{write(web.folder)}")


def test_a_change_among_replicas_is_refused(web):
    replicas = itertools.cycle("ab")
    web.edit = lambda headers: {**headers, "ETag": next(replicas) + headers["ETag"], "Last-Modified": TIME}
    volume = vf.open(f"{web.url}/{samples.tiff(web.folder)}")
    np.testing.assert_array_equal(volume[0, :2], VALUES[:2])
    samples.tiff(web.folder, VALUES + 1)
    with pytest.raises(ReadError, match="was changed"):
        volume[0, 2:]


def test_a_replica_that_has_a_newer_object_gives_no_voxels(web):
    np.save(web.folder / "a.npy", VALUES)
    volume, turns = vf.open(f"{web.url}/a.npy"), itertools.cycle([True, False])
    web.encode = lambda data: data[:128] + bytes(len(data) - 128) if next(turns) else data
    for z in range(len(VALUES)):
        np.testing.assert_array_equal(volume[0, z], VALUES[z])


@KINDS
def test_ranges_without_the_total_size(web, write):
    web.edit = lambda headers: {
        k: v.partition("/")[0] + "/*" if k == "Content-Range" else v for k, v in headers.items()
    }
    reads_right(f"{web.url}/{write(web.folder)}")


def test_a_damaged_or_changed_shard_is_named(web):
    url = f"{web.url}/{samples.sharded(web.folder)}"
    volume = vf.open(url)
    volume[0, 0, :1, :1]
    for path in filter(lambda path: path.is_file(), web.folder.glob("a.zarr/c/**/*")):
        path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ReadError, match=r"a\.zarr/c/.*(was changed|cannot be read)"):
        volume.read()
    with pytest.raises(ReadError, match=r"a\.zarr/c/.*cannot be read"):
        vf.open(url).read()


@KINDS
def test_torch_can_fork_after_a_store_was_read(web, write):
    volume = vf.open(f"{web.url}/{write(web.folder)}")
    volume[0, 0, :1, :1]
    loader = torch.utils.data.DataLoader(vf.Dataset([{"image": volume}]), num_workers=1, timeout=60)
    np.testing.assert_array_equal(next(iter(loader))["image"][0, 0], VALUES)


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_codecs_and_shards_reads_from_a_server(web, seed):
    rng = np.random.default_rng(seed)
    metadata = {
        "shape": [9, 10, 11],
        "data_type": "uint16",
        "fill_value": 5,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 8, 8]}},
        "codecs": random_codecs(rng, [4, 8, 8], seed % 3),
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{web.folder}/a.zarr", "metadata": metadata}
    store = tensorstore.open(spec, create=True).result()
    store[5:, 3:] = VALUES[:4, :7, :11]
    np.testing.assert_array_equal(vf.open(f"{web.url}/a.zarr").read()[0], store.read().result())
