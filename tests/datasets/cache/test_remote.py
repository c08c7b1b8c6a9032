"""Sources on servers that the tests start."""

import numpy as np
import pytest
import zarr

import voxfeed as vf
from tests.datasets.cache.helpers import bytes_in, counts, entries, misses, rewritten
from tests.formats.remote import conftest

only_loopback, web, s3_endpoint, bucket = conftest.only_loopback, conftest.web, conftest.s3_endpoint, conftest.bucket


def test_a_changed_object_or_chunk_in_a_bucket_misses(bucket, tmp_path, tmp_path_factory):
    np.save(tmp_path / "a.npy", np.ones((2, 4, 4), np.uint8))
    stored = zarr.create_array(tmp_path / "b.zarr", shape=(2, 4, 4), chunks=(1, 4, 4), dtype="uint8")
    stored[:] = 1
    url = bucket.upload()
    dataset = vf.Dataset([{"image": f"{url}/{name}"} for name in ("a.npy", "b.zarr")], volumes=["image"])
    dataset = dataset.cache(tmp_path_factory.mktemp("cache"))
    assert (misses(dataset), misses(dataset)) == (2, 0)
    np.save(tmp_path / "a.npy", np.full((2, 4, 4), 3, np.uint8))
    stored[1] = 5
    bucket.upload("a.npy"), bucket.upload("c/1/0/0")
    assert [sample["image"].mean() for sample in dataset] == [3, 3]


def test_a_signed_url_hits_under_a_new_signature_which_is_never_stored(web, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 4, 4), np.uint8))

    def signed(signature):
        url = f"{web.url}/a.npy?X-Amz-Signature={signature}"
        return vf.Dataset([{"image": url}], volumes=["image"]).cache(tmp_path / "cache")

    assert (misses(signed("first-secret")), misses(signed("second-secret"))) == (1, 0)
    assert bytes_in(tmp_path / "cache") > 0
    assert not any(b"-secret" in path.read_bytes() for path in entries(tmp_path))
    rewritten(tmp_path / "a.npy", lambda path: np.save(path, np.zeros((2, 4, 4), np.uint8)))
    assert not signed("third-secret").sample(0)["image"].any()


def test_a_store_that_cannot_be_listed_warns(web, tmp_path):
    zarr.create_array(tmp_path / "b.zarr", shape=(2, 4, 4), dtype="uint8")[:] = 1
    dataset = vf.Dataset([{"image": f"{web.url}/b.zarr"}], volumes=["image"]).cache(tmp_path / "cache")
    with pytest.warns(vf.VoxfeedWarning, match="cannot tell when its chunks change"):
        assert [dataset.sample(0)["image"].mean() for _ in range(2)] == [1, 1]
    assert counts(dataset) == {"misses": 1, "hits": 1}
